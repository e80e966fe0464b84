"""advise --try: put a finding's ranges on huge pages in the live process, and sample again."""

import contextlib
import errno
import os
import select
from argparse import Namespace
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from memtrace.cli.advising import Advised
from memtrace.cli.status import say
from memtrace.kernel import collapse, privilege, smaps, tasks
from memtrace.kernel.collapse import Blocks
from memtrace.kernel.room import room_for
from memtrace.model.errors import MemtraceError, UsageError
from memtrace.model.query import Target
from memtrace.model.residence import Area
from memtrace.model.samples import groups
from memtrace.model.units import format_size
from memtrace.reports.advice import ranges
from memtrace.reports.advice.finding import Finding
from memtrace.reports.advice.spaces import in_own_addresses
from memtrace.reports.advice.trial import LEFT, State, Trial
from memtrace.timer import progress

SECONDS = 5.0  # of each of the two runs, without --duration
_FAILURES = {
    errno.ENOMEM: "the kernel found no free huge page",
    errno.EBUSY: "the cgroup had no room",
    errno.EAGAIN: "the pages were in use",
    errno.EINVAL: "the kernel does not allow huge pages there",
    errno.ESRCH: "the process ended",
}
_IN_THE_WAY = {
    "prctl": "the process has turned huge pages off, and that cannot be undone from outside",
    "nohugepage": "the range is under MADV_NOHUGEPAGE, and that cannot be undone from outside",
    "file_mapping": "it maps a file",
}


class _Untried(Exception):
    """Why a finding cannot be tried."""


def checked(args: Namespace, target: Target) -> Target:
    """The target of both runs. Raises UsageError for options that do not go with --try."""
    others = (target.tids, target.comms, target.cgroup, target.cpus, target.command, target.file)
    if not target.pids or any(others):
        raise UsageError("--try changes a running process; name it with -p, and no other target")
    partial = args.filter or len(args.type) < 2 or args.all_user or args.all_kernel
    if partial or not args.probe or set(args.event or ["timer"]) - {"auto", "timer"}:
        raise UsageError("--try compares all of the timer's samples; drop what selects among them")
    return replace(target, duration=target.duration or SECONDS)


def _can_be_huge(area: Area) -> bool:
    return "nh" not in area.flags and (area.is_anonymous or "sh" in area.flags)


class Trying:
    """Made before the first run, so that no pid can come to mean another process."""

    def __init__(self, target: Target, stack: contextlib.ExitStack) -> None:
        privilege.require_sampling()
        self._size = smaps.huge_page_settings().size
        self._pidfds: dict[int, int] = {}
        for pid in tasks.with_descendants(target.pids):
            with contextlib.suppress(OSError):  # The run says so if the target is missing.
                self._pidfds[pid] = tasks.open_pidfd(pid)
                stack.callback(os.close, self._pidfds[pid])
        for pid in set(target.pids) & self._pidfds.keys():
            if reason := collapse.obstacle(self._pidfds[pid]):
                raise MemtraceError(f"cannot --try on pid {pid}: {reason}")
        self._odometer = progress.RegisterSampler(self._pidfds)
        stack.callback(self._odometer.close)

    def _is_alive(self, pid: int) -> bool:
        poller = select.poll()
        if pid in self._pidfds:
            poller.register(self._pidfds[pid], select.POLLIN)
        return pid in self._pidfds and not poller.poll(0)

    def _plan(self, finding: Finding) -> list[Blocks]:
        if reason := _IN_THE_WAY.get(finding.details["obstacle"]):
            raise _Untried(reason)
        rows, plan = in_own_addresses(finding.rows), []
        for pid, chosen in groups(rows["pid"]):
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                if self._is_alive(pid):
                    areas = list(filter(_can_be_huge, smaps.read(pid).areas))
                    pieces = ranges.pieces(rows.take(chosen))
                    plan.append(collapse.blocks_of(pid, areas, pieces, self._size))
        if not plan:
            raise _Untried("its processes have ended")
        if not any(blocks.starts for blocks in plan):
            raise _Untried(f"none of its mappings holds an aligned {format_size(self._size)}")
        return [blocks for blocks in plan if blocks.starts]

    def _announced(self, position: int, finding: Finding, plan: list[Blocks]) -> Trial:
        """Say what will change. Raises _Untried if it would not fit."""
        pids = [blocks.pid for blocks in plan]
        whole = max if "home" in finding.rows else sum  # A shared object is there only once.
        size = whole([len(blocks.starts) for blocks in plan]) * self._size
        added = whole([blocks.added for blocks in plan])
        room = min(map(room_for, pids))
        if added + self._size > room.size:  # A huge page is filled before the small ones are freed.
            raise _Untried(
                f"it may add {format_size(added)} of memory, and {room.where} has room for "
                f"{format_size(room.size)}"
            )
        if not finding.gain:
            raise _Untried("it has too few samples to compare with; raise --duration")
        say(
            f"--try: putting {format_size(size)} of pid {', '.join(map(str, pids))} "
            f"({finding.comm}) on huge pages, which may add {format_size(added)} to its memory. "
            "It can stall for a moment at each page."
        )
        return Trial(position, pids, size, 0, added, predicted=finding.gain)

    def _collapse(self, trial: Trial, plan: list[Blocks]) -> None:
        outcomes: Counter[int] = Counter()
        try:
            for blocks in plan:
                outcomes += collapse.collapse(self._pidfds[blocks.pid], blocks)
        except KeyboardInterrupt:
            say(f"--try: interrupted. {LEFT}")
            raise
        done = outcomes.pop(0, 0)
        trial.collapsed = trial.asked * done // (done + outcomes.total()) // self._size * self._size
        for code, _ in outcomes.most_common(1):
            trial.failure = _FAILURES.get(code, os.strerror(code))

    def _first_possible(self, findings: list[Finding]) -> tuple[Trial, list[Blocks]] | None:
        reasons = []
        for position, finding in enumerate(findings):
            try:
                if finding.kind == "huge_pages":
                    plan = self._plan(finding)
                    return self._announced(position, finding, plan), plan
            except _Untried as reason:
                reasons.append(f"finding {position + 1}: {reason}")
        if reasons:
            raise MemtraceError(f"--try changed nothing: {'; '.join(reasons)}")
        say("--try changed nothing: there is no huge_pages finding")
        return None

    def trial(self, first: Advised, sample_again: Callable[[], Advised]) -> Trial | None:
        """Try the first finding that can be tried. Raises MemtraceError if all are refused."""
        before = self._odometer.take()
        if first.was_interrupted:
            raise MemtraceError("--try changed nothing: it was interrupted")
        if not (possible := self._first_possible(first.advice.findings)):
            return None
        trial, plan = possible
        self._collapse(trial, plan)
        if not (trial.collapsed and any(map(self._is_alive, trial.pids))):
            return trial
        self._odometer.take()
        second = sample_again()
        tids = [tid for pid in trial.pids for tid in tasks.threads(pid)]
        ratio = progress.speedup(before, self._odometer.take(), tids)
        starts = {blocks.pid: blocks.starts for blocks in plan}
        if first.advice.cpu and second.advice.cpu:
            trial.conclude(
                State.of(first.pages, first.advice.cpu, starts, self._size),
                State.of(second.pages, second.advice.cpu, starts, self._size),
                ratio,
            )
        finding = first.advice.findings[trial.finding]
        finding.gain = trial.measured or finding.gain
        return trial
