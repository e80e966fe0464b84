"""Connects the advisor to a command's options and session, for `advise` and `heatmap --html`."""

import contextlib
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from memtrace.analysis.advice.advisor import fields_for
from memtrace.analysis.advice.collector import AdviceCollector
from memtrace.cli import options
from memtrace.cli.session import Session
from memtrace.cli.status import warn
from memtrace.model.errors import MemtraceError
from memtrace.model.query import Query
from memtrace.model.stream import Info
from memtrace.render.heading import loss_warnings
from memtrace.run import Run
from memtrace.sources.plan import Sampling


def fields_of(args: Namespace, run: Run) -> tuple[str, ...]:
    """Return the columns that the advisor needs.

    Asking a live run for allocation sites would attach uprobes, so that takes --allocations.
    """
    allocations = bool(run.target.file) or args.allocations is not None
    return fields_for(run.source, args.stacks, args.probe, allocations)


class Advising(AdviceCollector):
    """An AdviceCollector for a session that has started but has not been iterated yet."""

    def __init__(self, args: Namespace, session: Session, info: Info) -> None:
        super().__init__(session.run, info, session.accounting)
        self._args = args

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Iterate over the session inside this context.

        Unless the user chose the source, it samples page faults too, since only they show churn.
        """
        self.read_targets()
        args, target, source = self._args, self._run.target, self._run.source
        if target.file or options.sampling_of(args).event != "auto" or source.shows_faults:
            yield
            return
        pids = self._run.origin.followed or target.pids
        target = replace(target, pids=pids, command=(), duration=None)
        sampling = Sampling("faults", user=not args.all_kernel, kernel=not args.all_user)
        with Run(target, sampling, options.limits_of(args)) as run, ThreadPoolExecutor(1) as pool:
            fields = fields_for(run.source, args.stacks)
            query = Query(fields, options.filter_of(args), weight=True, places=not args.json)
            try:
                faults = pool.submit(self.add_faults, run, run.start(query))
            except MemtraceError as error:  # For example, the filter uses a field that faults lack.
                warn(f"faults are not sampled: {error}")
                faults = None
            try:
                yield
            finally:
                run.stop()
            for message in loss_warnings(faults.result()) if faults else ():
                warn(f"faults: {message}")
