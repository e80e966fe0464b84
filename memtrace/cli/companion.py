"""A second run of a live target, with another source, beside a command's main run.

No source shows everything. Only the timer measures waiting, and only page faults show churn. So a
command that was not told which source to use adds the one that its own lacks.
"""

import contextlib
from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from memtrace.cli import options
from memtrace.cli.status import warn
from memtrace.model.errors import MemtraceError
from memtrace.model.query import LATE_HALVING_TIMES, Query
from memtrace.model.samples import Samples
from memtrace.model.sources import Source
from memtrace.model.stream import Accounting, Info
from memtrace.render.heading import loss_warnings
from memtrace.run import Run
from memtrace.sources.plan import Sampling


def may_add_source(args: Namespace, main: Run) -> bool:
    """Whether the run is live, and the user left the choice of source to memtrace."""
    return not main.target.file and options.sampling_of(args).event == "auto"


def needs_timer(args: Namespace, main: Run) -> bool:
    """Whether the timer should run beside the main source, to measure the waiting."""
    is_wanted = args.probe and not args.all_kernel
    return bool(is_wanted and main.source.uses_pmu and may_add_source(args, main))


class Companion(NamedTuple):
    """A second run that is ready to begin. `accounting` grows as its batches are read."""

    run: Run
    info: Info
    accounting: Accounting

    def _read(self, add: Callable[[Samples], None]) -> None:
        for batch in self.run:
            self.accounting.add(batch.accounting)
            add(batch.samples)

    @contextlib.contextmanager
    def feeding(self, add: Callable[[Samples], None]) -> Iterator[None]:
        """Pass its samples to `add` in another thread, while the block iterates the main run."""
        from concurrent.futures import ThreadPoolExecutor

        self.run.begin()
        with ThreadPoolExecutor(1) as pool:
            reading = pool.submit(self._read, add)
            try:
                yield
            finally:
                self.run.stop()
            reading.result()
        for message in loss_warnings(self.accounting):
            warn(f"{self.info.source.name}: {message}")


def start_companion(
    args: Namespace,
    main: Run,
    source: str,
    query_for: Callable[[Source], Query],
    stack: contextlib.ExitStack,
) -> Companion | None:
    """Start `source` on the target of `main`, which has started but has not been iterated yet.

    The new run stays open as long as `stack`. If it cannot start, the main run goes on alone.
    """
    pids = main.origin.followed or main.target.pids
    target = replace(main.target, pids=pids, command=(), duration=None)
    sampling = Sampling(source, user=not args.all_kernel, kernel=not args.all_user)
    if source == "timer":  # Faults do not tell loads from stores.
        sampling = replace(sampling, ops=args.type)
    try:
        run = stack.enter_context(Run(target, sampling, options.limits_of(args)))
        query = replace(query_for(run.source).with_backoff(LATE_HALVING_TIMES), is_held=True)
        companion = Companion(run, run.start(query), Accounting())
        main.companions.append(run)
        return companion
    except MemtraceError as error:  # For example, the filter uses a field that the source lacks.
        warn(f"the {source} source is left out: {error}")
        return None
