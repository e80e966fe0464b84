"""memtrace report, and plain `memtrace`: prints a table of samples like that of `perf mem report`.

The default report opens with an overview (see first_screen.py).
"""

import importlib
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace

from memtrace.analysis.hot_instructions import HotInstructions, overview_fields
from memtrace.analysis.program_names import with_invoked_names
from memtrace.analysis.result import Result
from memtrace.analysis.summary import TopLists
from memtrace.analysis.tally import Tally
from memtrace.cli import grouped, options, values
from memtrace.cli.exports import files
from memtrace.cli.first_screen import CompanionTimer, FirstScreen
from memtrace.cli.output import Output, open_output, partial_result_error
from memtrace.cli.session import Session, session
from memtrace.model.errors import UsageError
from memtrace.model.fields import parse_keys, sampled_inputs
from memtrace.model.filter import Filter
from memtrace.model.filter_parser import parse_filter
from memtrace.model.perf.attr import Sample
from memtrace.model.query import Query
from memtrace.model.samples import Samples
from memtrace.model.sources import Source
from memtrace.model.stream import Info
from memtrace.render.summary import summary_lines
from memtrace.render.table import Style

# perf mem's default sort keys, plus the address that its Data Symbol column implies.
_LOAD_KEYS = parse_keys("weight,mem,sym,dso,data_sym,addr,mapping,snoop,tlb,locked,blocked")
_STORE_KEYS = parse_keys("mem,sym,dso,data_sym,addr,mapping,tlb,locked")
_EXAMPLES = """examples:
  memtrace report -i perf.data
  memtrace report --sort app_line,member --order wait
  sudo memtrace report --phys-data -p 1234 --duration 5
  sudo memtrace report -e faults --data-page-size -- ./program
  memtrace report --html page.html --pprof profile.pb.gz
  memtrace report -D -x, --phys-data
"""


class _DefaultTop(int):
    """Marks the default value of --top, so that it can be told from the same number typed."""


def configure(parser: ArgumentParser) -> None:
    """Add the command's options."""
    parser.epilog = _EXAMPLES + options.KEYS_HINT
    add = parser.add_argument
    # fmt: off
    add("-s", "--sort", action="append", metavar="KEY[,KEY]",
        help="the keys, in place of perf mem's")
    add("-U", "--hide-unresolved", action="store_true", help="leave out samples with no symbol")
    add("-D", "--dump-raw-samples", action="store_true", help="a line for each sample, as perf mem")
    add("-x", "--field-separator", type=values.word, dest="separator", metavar="SEP",
        help="put this between columns")
    # fmt: on
    options.add_target(parser)
    options.add_sampling(parser, short_freq=not parser.get_default("subcommand"))
    options.add_fields(parser)
    options.add_output(parser, folded=True)
    files.add_options(parser.add_argument_group("sharing").add_argument, pprof=True)
    parser.set_defaults(top=_DefaultTop(parser.get_default("top")))


def _default_keys(args: Namespace, source: Source) -> tuple[str, ...]:
    """Weight is a key only if it is a hardware latency. Faults show their mean weight instead."""
    disabled = set() if args.data else {"addr", "data_src"}
    if not args.weight or not source.weight_is_exact:
        disabled.add("local_weight")
    order = _STORE_KEYS if args.type == {"store"} else _LOAD_KEYS
    return tuple(key for key in order if not sampled_inputs([key]) & disabled)


def _requested_keys(args: Namespace) -> tuple[str, ...]:
    """The keys that the user asked for, whose columns stay even if they are all N/A."""
    stack = ("stack",) if args.stacks or args.folded else ()
    if args.sort or args.folded:
        return grouped.with_site(args, parse_keys(",".join((*(args.sort or ()), *stack))))
    flags = {
        "phys_addr": args.phys_data,
        "page_size": args.data_page_size,
        "code_page_size": args.code_page_size,
        "alloc_site": args.allocations is not None,
    }
    return (*(key for key in flags if flags[key]), *stack)


@dataclass
class _Report:
    """The report of one session, by `keys`. Columns of `defaults` are dropped if they are N/A."""

    args: Namespace
    session: Session
    output: Output
    exports: files.Exports
    defaults: tuple[str, ...]
    requested: tuple[str, ...]

    @property
    def keys(self) -> tuple[str, ...]:
        return (*self.defaults, *self.requested)

    @property
    def _counted(self) -> tuple[str, ...]:
        is_table = self.defaults and not grouped.is_machine_readable(self.args)
        return (*self.keys, "data_symoff") if is_table and self.args.data else self.keys

    def _start(self, selection: Filter, more_fields: tuple[str, ...]) -> tuple[Query, Info]:
        args = self.args
        query = Query(
            tuple(dict.fromkeys((*self._counted, *more_fields))),
            selection,
            args.weight or "local_weight" in self.keys,
            args.bucket,
            places=grouped.shows_places(args),
            probe=grouped.probes(args, (*self.requested, *selection.fields)),
        )
        widened = self.exports.widen(self.session, query, self.requested)
        info = self.session.start(widened, self.requested)
        grouped.check_order(args, self.session.run)
        self.exports.start(self.session, info)
        return query, info

    def _count(self, info: Info, visit: Callable[[Samples], Samples]) -> Result:
        """Run to the end. `visit` sees each batch, and returns the samples to count."""
        args, run = self.args, self.session.run
        tally = Tally(self._counted, args.max_rows)
        with self.exports.watching():
            for batch in self.exports.batches():
                tally.add(visit(batch.samples))
        if self.output.replaces and run.is_cut_short:
            raise partial_result_error(args.output)
        self.exports.write()
        return grouped.result_of(args, run, info, self.keys, tally.rows(), self.session.accounting)

    def _timer_beside(self, query: Query, stack: ExitStack) -> CompanionTimer | None:
        """A page runs a timer of its own, and the probes of two would disturb each other."""
        if self.exports.has_page:
            return None
        return CompanionTimer.start(self.args, self.session, query, stack)

    def print_rows(self, selection: Filter) -> None:
        """Print only the rows, in any format."""
        query, info = self._start(selection, ())
        with ExitStack() as stack:
            timer = None
            if self.args.json and not (self.args.sort or self.args.phys_data):
                timer = self._timer_beside(query, stack)
            with timer.feeding() if timer else nullcontext():
                result = self._count(info, lambda samples: samples)
            result = replace(result, waiting=timer.result().waiting) if timer else result
        grouped.show(self.args, result, self.output, Style())

    def print_with_top_lists(self, selection: Filter) -> None:
        """Print perf mem's layout for --phys-data, after lists of the top functions and pages."""
        args = self.args
        lists = TopLists(self.session.run.source, args.data, args.phys_data, args.max_rows)

        def visit(samples: Samples) -> Samples:
            lists.add(samples)
            return samples

        _, info = self._start(selection, lists.fields)
        result, style = self._count(info, visit), Style(optional=frozenset(self.defaults))
        grouped.show(
            args, result, self.output, style, summary_lines(lists, info, self.output.width)
        )

    def print_with_overview(self, selection: Filter) -> None:
        """Print the default report."""
        args, current = self.args, self.session
        recorded = current.run.origin.attrs if current.run.target.file else ()
        has_stacks = args.stacks or any(attr.sample_type & Sample.CALLCHAIN for attr in recorded)
        query, info = self._start(selection, overview_fields(args.data, has_stacks))
        with ExitStack() as stack:
            timer = self._timer_beside(query, stack)
            hottest = timer.instructions if timer else HotInstructions(current.run, args.max_rows)

            def visit(samples: Samples) -> Samples:
                samples = with_invoked_names(samples)
                if not timer:
                    hottest.add(samples)
                return samples

            with timer.feeding() if timer else nullcontext():
                table = self._count(info, visit)
            ranked, style = (
                timer.result() if timer else table,
                Style(optional=frozenset(self.defaults)),
            )
            if not (ranked.events or (ranked.waiting and ranked.waiting.has_enough_samples)):
                grouped.show(args, replace(table, waiting=ranked.waiting), self.output, style)
                return
            is_short = isinstance(args.top, _DefaultTop) and "stack" not in self.keys
            screen = FirstScreen(args, current, table, ranked, hottest)
            screen.show(self.output, style, is_short and self.output.stream.isatty())


def run(args: Namespace) -> int:
    """Count the samples, and print the report."""
    if args.dump_raw_samples:
        if args.json or args.csv or args.folded or args.sort:
            raise UsageError(
                "-D prints samples, not rows; use -x, in place of --json, --csv or --sort"
            )
        if args.html or args.pprof:
            raise UsageError("-D prints samples, not rows; drop it, or drop --html and --pprof")
        return int(importlib.import_module("memtrace.cli.rawdump").run(args))
    requested, selection = _requested_keys(args), options.filter_of(args)
    if args.hide_unresolved:
        selection &= parse_filter("sym != na")
    if args.html and args.bucket:
        raise UsageError("the findings of --html need real pages; drop --bucket")
    claims_stdout = grouped.claims_stdout(args) or files.claims_stdout(args)
    target = options.target_of(args, bool(args.subcommand), claims_stdout)
    with (
        open_output(
            files.text_path(args, grouped.is_machine_readable(args)), target.file
        ) as output,
        files.open_exports(args, target.file) as exports,
        session(args, target) as current,
    ):
        source = current.run.source
        grouped.check_weight_key(requested, source)
        grouped.lower_row_cap(args, source, bool(target.file))
        defaults = () if args.sort or args.folded else _default_keys(args, source)
        report = _Report(args, current, output, exports, defaults, requested)
        if args.sort or grouped.is_machine_readable(args):
            report.print_rows(selection)
        elif args.phys_data:
            report.print_with_top_lists(selection)
        else:
            report.print_with_overview(selection)
        output.publish()  # Do it now, because a launched command may be slow to exit.
    return current.run.exit_status
