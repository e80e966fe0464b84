"""Carries out `advise --try`: collapses a finding's ranges in the live process, and samples again.

This is the only analysis that changes its target. It first checks that the memory will fit, and
tells the user what it is about to do.
"""

import contextlib
import errno
import os
import select
from collections import Counter
from collections.abc import Callable, Iterable

from memtrace.analysis.advice import ranges
from memtrace.analysis.advice.advisor import AdviceReport
from memtrace.analysis.advice.finding import Finding
from memtrace.analysis.advice.huge_pages.trial import LASTING_EFFECT, Trial, TrialPhase
from memtrace.analysis.advice.spaces import is_shared_object, with_original_addresses
from memtrace.kernel import collapse, privilege
from memtrace.kernel.collapse import CollapsePlan
from memtrace.kernel.proc import smaps, tasks
from memtrace.kernel.proc.memory_limits import headroom_for
from memtrace.kernel.thp import huge_page_settings
from memtrace.model.errors import MemtraceError
from memtrace.model.groupby import groups
from memtrace.model.program.residence import SmapsEntry
from memtrace.model.units import format_size
from memtrace.timer.progress import RegisterSampler, speedup

_COLLAPSE_ERRORS = {
    errno.ENOMEM: "the kernel found no free huge page",
    errno.EBUSY: "the cgroup had no room",
    errno.EAGAIN: "the pages were in use",
    errno.EINVAL: "the kernel does not allow huge pages there",
    errno.ESRCH: "the process ended",
}
_BLOCKING_OBSTACLES = {
    "prctl": "the process has turned huge pages off, and that cannot be undone from outside",
    "nohugepage": "the range is under MADV_NOHUGEPAGE, and that cannot be undone from outside",
    "file_mapping": "it maps a file",
}


class _CannotTry(Exception):
    """The message says why a finding cannot be tried."""


def _is_collapsible(entry: SmapsEntry) -> bool:
    return "nh" not in entry.flags and (entry.is_anonymous or "sh" in entry.flags)


class CollapseExperiment:
    """Create it before the first run. It holds pidfds, so a reused pid is never touched.

    `stack` closes what it opens, and `notify` shows a message to the user.
    """

    def __init__(
        self, pids: Iterable[int], stack: contextlib.ExitStack, notify: Callable[[str], None]
    ) -> None:
        privilege.require_sampling()
        self._huge_page_size, self._notify = huge_page_settings().size, notify
        self._pidfds: dict[int, int] = {}
        for pid in tasks.with_descendants(pids):
            with contextlib.suppress(OSError):  # The run itself reports a missing target.
                self._pidfds[pid] = tasks.open_pidfd(pid)
                stack.callback(os.close, self._pidfds[pid])
        for pid in set(pids) & self._pidfds.keys():
            if reason := collapse.why_unsupported(self._pidfds[pid]):
                raise MemtraceError(f"cannot --try on pid {pid}: {reason}")
        self._registers = RegisterSampler(self._pidfds)
        stack.callback(self._registers.close)

    def _is_alive(self, pid: int) -> bool:
        if pid not in self._pidfds:
            return False
        poller = select.poll()
        poller.register(self._pidfds[pid], select.POLLIN)  # It becomes readable at the exit.
        return not poller.poll(0)

    def _plans(self, finding: Finding) -> list[CollapsePlan]:
        """Return the huge pages to make in each of the finding's processes."""
        for obstacle in finding.details["obstacles"]:
            if obstacle in _BLOCKING_OBSTACLES:
                raise _CannotTry(_BLOCKING_OBSTACLES[obstacle])
        rows, plans, size = with_original_addresses(finding.rows), [], self._huge_page_size
        for pid, chosen in groups(rows["pid"]):
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                if self._is_alive(pid):
                    entries = list(filter(_is_collapsible, smaps.read(pid).areas))
                    extents = ranges.extents(rows.take(chosen))
                    plans.append(collapse.blocks_of(pid, entries, extents, size))
        if not plans:
            raise _CannotTry("its processes have ended")
        if not any(plan.starts for plan in plans):
            raise _CannotTry(f"none of its mappings holds an aligned {format_size(size)}")
        return [plan for plan in plans if plan.starts]

    def _begin_trial(self, index: int, finding: Finding, plans: list[CollapsePlan]) -> Trial:
        """Check that the change fits in memory and can be measured, and announce it."""
        pids = [plan.pid for plan in plans]
        combine = max if is_shared_object(finding.rows) else sum  # Shared pages exist only once.
        size = combine([len(plan.starts) for plan in plans]) * self._huge_page_size
        added = combine([plan.added for plan in plans])
        room = min(map(headroom_for, pids))
        # The kernel fills a huge page before it frees the base pages that it replaces.
        if added + self._huge_page_size > room.size:
            raise _CannotTry(
                f"it may add {format_size(added)} of memory, and {room.where} has room for "
                f"{format_size(room.size)}"
            )
        if not finding.gain:
            raise _CannotTry("it has too few samples to compare with; raise --duration")
        self._notify(
            f"--try: putting {format_size(size)} of pid {', '.join(map(str, pids))} "
            f"({finding.comm}) on huge pages, which may add {format_size(added)} to its memory. "
            "It can stall for a moment at each page."
        )
        return Trial(index, pids, size, 0, added, predicted=finding.gain)

    def _collapse(self, trial: Trial, plans: list[CollapsePlan]) -> None:
        errors: Counter[int] = Counter()
        try:
            for plan in plans:
                errors += collapse.collapse(self._pidfds[plan.pid], plan)
        except KeyboardInterrupt:
            self._notify(f"--try: interrupted. {LASTING_EFFECT}")
            raise
        succeeded, size = errors.pop(0, 0), self._huge_page_size
        trial.collapsed = trial.asked * succeeded // (succeeded + errors.total()) // size * size
        for code, _ in errors.most_common(1):
            trial.failure = _COLLAPSE_ERRORS.get(code, os.strerror(code))

    def _choose(self, findings: list[Finding]) -> tuple[Trial, list[CollapsePlan]] | None:
        reasons = []
        for index, finding in enumerate(findings):
            try:
                if finding.kind == "huge_pages":
                    plans = self._plans(finding)
                    return self._begin_trial(index, finding, plans), plans
            except _CannotTry as reason:
                reasons.append(f"finding {index + 1}: {reason}")
        if reasons:
            raise MemtraceError(f"--try changed nothing: {'; '.join(reasons)}")
        self._notify("--try changed nothing: there is no huge_pages finding")
        return None

    def run(self, first: AdviceReport, sample_again: Callable[[], AdviceReport]) -> Trial | None:
        """Try the first `huge_pages` finding that can be tried, and update its gain.

        Raises MemtraceError if there are such findings but none can be tried.
        """
        registers_before = self._registers.take()
        if first.was_interrupted:
            raise MemtraceError("--try changed nothing: it was interrupted")
        if not (chosen := self._choose(first.advice.findings)):
            return None
        trial, plans = chosen
        self._collapse(trial, plans)
        if not (trial.collapsed and any(map(self._is_alive, trial.pids))):
            return trial
        self._registers.take()  # Discard the samples from during the collapse.
        second = sample_again()
        tids = [tid for pid in trial.pids for tid in tasks.threads(pid)]
        progress = speedup(registers_before, self._registers.take(), tids)
        starts, size = {plan.pid: plan.starts for plan in plans}, self._huge_page_size
        if first.advice.cpu and second.advice.cpu:
            before = TrialPhase.of(first.pages, first.advice.cpu, starts, size)
            after = TrialPhase.of(second.pages, second.advice.cpu, starts, size)
            trial.conclude(before, after, progress)
        finding = first.advice.findings[trial.finding]
        finding.gain = trial.measured or finding.gain
        return trial
