"""The options --html and --pprof, and `Exports`, through which a command serves them.

An export adds its fields to the command's own query and sees the same batches. So the target is
sampled once, and the export agrees with what the command prints. Its modules are imported only if
it is asked for.
"""

import contextlib
import os
from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from memtrace.analysis.result import Result
from memtrace.cli import values
from memtrace.cli.output import Output, names_stdout, open_output, partial_result_error
from memtrace.cli.session import Session
from memtrace.cli.status import say
from memtrace.model.errors import UsageError
from memtrace.model.query import Query
from memtrace.model.stream import Batch, Info

if TYPE_CHECKING:
    from memtrace.analysis.advice.advisor import Advice
    from memtrace.analysis.stacks import StackCounts
    from memtrace.cli.advising import SessionAdvisor
    from memtrace.cli.exports.page import PageCollector
    from memtrace.cli.heat import HeatCollector

PROFILE_LABELS = (
    *("app_sym", "app_line", "type", "member", "pattern"),
    *("data_sym", "mapping", "page_size", "dso", "comm"),
)


def add_options(add: Callable[..., object], pprof: bool = False) -> None:
    """Add --html and maybe --pprof, through the `add_argument` of a group."""
    # fmt: off
    add("--html", type=values.word, metavar="FILE",
        help="write one page with the findings, hot lines, flame graph, types and heat map")
    if pprof:
        add("--pprof", type=values.word, metavar="FILE",
            help="write a pprof profile, with the data's type and member as labels")
    # fmt: on


def _paths(args: Namespace) -> dict[str, str]:
    paths = {"--html": args.html, "--pprof": getattr(args, "pprof", None)}
    return {option: path for option, path in paths.items() if path}


def claims_stdout(args: Namespace) -> bool:
    """Whether an export goes to standard output."""
    return any(map(names_stdout, _paths(args).values()))


def text_path(args: Namespace, is_requested: bool) -> str | None:
    """Check that no two outputs are one file, and return where the command's own result goes.

    It gives way to an export on standard output, unless a format `is_requested` for it.
    """
    outputs = _paths(args)
    if args.output or is_requested:
        outputs = {"-o" if args.output else "the report": args.output or "-", **outputs}
    seen: dict[str, str] = {}
    for option, path in outputs.items():
        file = "standard output" if names_stdout(path) else os.path.realpath(path)
        if file != os.devnull and seen.setdefault(file, option) != option:
            name = file if names_stdout(path) else path
            raise UsageError(f"{seen[file]} and {option} both name {name}; give each its own file")
    return args.output or (os.devnull if claims_stdout(args) else None)


class Exports:
    """The exports that the options ask for, which may be none.

    Call `widen` and `start` around the start of the session, read `batches` inside `watching`, and
    then call `write`.
    """

    def __init__(self, args: Namespace, outputs: dict[str, Output]) -> None:
        self._args, self._outputs = args, outputs
        self._session: Session
        self._heat: HeatCollector | None = None
        self._page: PageCollector | None = None
        self._profile: StackCounts | None = None
        self._labels: tuple[str, ...] = ()
        self._advising: SessionAdvisor | None = None
        self._hides_stacks = False

    @property
    def has_page(self) -> bool:
        """Whether there is a page. Its findings may run other sources beside the session's."""
        return "--html" in self._outputs

    def widen(
        self,
        session: Session,
        query: Query,
        keys: tuple[str, ...] = (),
        heat: "HeatCollector | None" = None,
    ) -> Query:
        """Add what the exports need to a query. The command's `keys` become labels in a profile."""
        self._hides_stacks = "stack" not in query.fields
        if "--pprof" in self._outputs:
            from memtrace.analysis import stacks

            labels = dict.fromkeys((*PROFILE_LABELS, *keys))
            self._labels = tuple(key for key in labels if key != "stack")
            self._profile = stacks.StackCounts(self._labels)
            fields = dict.fromkeys((*query.fields, *stacks.FIELDS, *self._labels))
            query = replace(query, fields=tuple(fields))
        if self.has_page:
            from memtrace.cli.exports.page import page_query
            from memtrace.cli.heat import HeatCollector

            self._heat = heat or HeatCollector(session.run)
            query = page_query(query, self._args, session, self._heat)
        return query

    def start(self, session: Session, info: Info, has_advice: bool = False) -> None:
        """Start collecting. A command that `has_advice` of its own passes that to `write`."""
        self._session = session
        if self._heat:
            from memtrace.cli.advising import SessionAdvisor
            from memtrace.cli.exports.page import PageCollector

            self._page = PageCollector(self._session, info, self._heat)
            self._advising = None if has_advice else SessionAdvisor(self._args, self._session, info)

    def watching(self) -> contextlib.AbstractContextManager[None]:
        """Read the batches inside this context."""
        return self._advising.watching() if self._advising else contextlib.nullcontext()

    def batches(self) -> Iterator[Batch]:
        """Yield the session's batches, after the exports have counted them."""
        for batch in self._session:
            if self._profile:
                self._profile.add(batch.samples)
            if self._page:
                self._page.add(batch)
            if self._hides_stacks:  # Findings name callers only with -g.
                batch.samples.columns.pop("stack", None)
            if self._advising:
                self._advising.add(batch.samples)
            yield batch

    def write(self, advice: "Advice | None" = None) -> None:
        """Write the files, after the run has ended."""
        run, accounting, info = self._session.run, self._session.accounting, self._session.info
        for option, output in self._outputs.items():
            if output.replaces and run.is_cut_short:
                raise partial_result_error(_paths(self._args)[option])
        if self._profile and info:
            from memtrace.render.pprof import as_pprof

            rows = self._profile.rows()
            result = Result(info, self._labels, rows, accounting, run.waiting(rows, accounting))
            self._outputs["--pprof"].write_bytes(as_pprof(result))
        advice = self._advising.advice() if self._advising else advice
        if self._page and advice:
            self._outputs["--html"].write([self._page.html(advice)])
        for output in self._outputs.values():
            output.publish()  # Do it now, because a launched command may be slow to exit.


@contextlib.contextmanager
def open_exports(args: Namespace, input_file: str | None) -> Iterator[Exports]:
    """Open the files, which fails at once if one cannot be written."""
    with contextlib.ExitStack() as stack:
        outputs = {
            option: stack.enter_context(open_output(path, input_file))
            for option, path in _paths(args).items()
        }
        if "--pprof" in outputs and outputs["--pprof"].stream.isatty():
            raise UsageError("a pprof profile is binary; name a file, or redirect the output")
        yield Exports(args, outputs)
    for path in _paths(args).values():
        if not names_stdout(path):
            say(f"wrote {path}")
