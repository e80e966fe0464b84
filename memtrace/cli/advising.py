"""Connects the advisor to a command's options and session, for `advise` and `heatmap --html`."""

import contextlib
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace

from memtrace.analysis.advice.advisor import Advice, Advisor, fields_for
from memtrace.analysis.advice.collector import DRAIN_SECONDS, AdviceCollector
from memtrace.analysis.advice.finding import Finding
from memtrace.cli import options
from memtrace.cli.companion import Companion, may_add_source, needs_timer, start_companion
from memtrace.cli.session import Session
from memtrace.model.query import Query
from memtrace.model.sources import Source
from memtrace.model.stream import Accounting, Info
from memtrace.run import Run
from memtrace.symbolize.source_text import SourceFiles

# The hardware source sees snoops and nodes directly, where the timer has to infer them.
_MEASURED_BY_HARDWARE = ("contended_line", "remote_node")


def fields_of(args: Namespace, run: Run) -> tuple[str, ...]:
    """Return the columns that the advisor needs.

    Asking a live run for allocation sites would attach uprobes, so that takes --allocations.
    """
    allocations = bool(run.target.file) or args.allocations is not None
    return fields_for(run.source, args.stacks, args.probe, allocations)


def _with_hardware(timer: Advice, hardware: Advice) -> Advice:
    """Add to the timer's advice what only the hardware source can tell."""

    def covers(one: Finding, other: Finding) -> bool:
        is_alike = (one.kind, one.pid) == (other.kind, other.pid)
        return is_alike and one.start < other.end and other.start < one.end

    kinds = {*_MEASURED_BY_HARDWARE, *timer.not_checked}
    added = [finding for finding in hardware.findings if finding.kind in kinds]
    for finding in added:  # Only the timer knows how much time a remedy would save.
        finding.saving = next((f.saving for f in timer.findings if covers(f, finding)), None)
    kept = [f for f in timer.findings if not any(covers(f, finding) for finding in added)]
    return replace(timer, findings=kept).merged(replace(hardware, findings=added))


class SessionAdvisor(AdviceCollector):
    """An AdviceCollector for a session that has started but has not been iterated yet."""

    def __init__(self, args: Namespace, session: Session, info: Info) -> None:
        super().__init__(session.run, info, session.accounting)
        self._args = args
        self._timer_advice: Advice | None = None
        self._fault_advice: Advice | None = None
        self.fault_accounting: Accounting | None = None

    def _query_for(self, source: Source) -> Query:
        args = self._args
        fields, selection = fields_for(source, args.stacks, args.probe), options.filter_of(args)
        query = Query(
            fields, selection, weight=True, places=not args.json, runtime_debug_info=False
        )
        if source.has_probes:
            return replace(query, interval=DRAIN_SECONDS, probe=True)
        # Stacks of page faults need their unwinding rules in advance, which takes seconds.
        return replace(query, callers=args.stacks)

    @contextlib.contextmanager
    def _sampling_faults(self, faults: Companion) -> Iterator[None]:
        advisor = Advisor(faults.info, churn_only=True)
        with faults.feeding(advisor.add):
            yield
        self._fault_advice, self.fault_accounting = advisor.advice(None), faults.accounting

    @contextlib.contextmanager
    def _sampling_timer(self, timer: Companion) -> Iterator[None]:
        collector = AdviceCollector(*timer)
        with collector.reading_targets(), timer.feeding(collector.add):
            yield
        self._timer_advice = collector.advice()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Iterate over the session inside this context.

        Unless the user chose the source, it also samples page faults, which alone show churn, and
        beside the hardware source it runs the timer, which alone measures waiting.
        """
        args, run = self._args, self._run
        with contextlib.ExitStack() as stack:
            faults = timer = None  # Both are compiled before any source begins to sample.
            if may_add_source(args, run) and not run.source.shows_faults:
                faults = start_companion(args, run, "faults", self._query_for, stack)
            if needs_timer(args, run):
                timer = start_companion(args, run, "timer", self._query_for, stack)
            stack.enter_context(self.reading_targets())
            if faults:
                stack.enter_context(self._sampling_faults(faults))
            if timer:
                stack.enter_context(self._sampling_timer(timer))
            yield

    def advice(self) -> Advice:
        """Return the advice of all the sources, after the run has ended."""
        advice = super().advice()
        if self._timer_advice:
            advice = _with_hardware(self._timer_advice, advice)
        if self._fault_advice:
            advice = advice.merged(self._fault_advice)
        return advice.quoting(SourceFiles.of(self._run.origin.symbolizer).text)
