"""Opens a plan's perf events on threads or on CPUs, and attaches the BPF program to them."""

import contextlib
import errno
import os
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace

from memtrace.kernel.bpf.bcc import Module
from memtrace.kernel.perf import perf_event
from memtrace.kernel.proc import tasks
from memtrace.model.errors import MemtraceError
from memtrace.model.perf.attr import SW_DUMMY, TYPE_SOFTWARE, Attr, Flag
from memtrace.sources.plan import Plan, Trigger

_MAX_SCANS = 8
_ENABLE_PASSES = 6
_HINTS = {
    errno.EACCES: (
        "run as root, or lower the sysctl kernel.perf_event_paranoid: above 2, it takes "
        "CAP_SYS_ADMIN, and CAP_PERFMON is not enough"
    ),
    errno.EMFILE: "each thread takes a few descriptors: raise `ulimit -n`, or use --comm",
    errno.ENOSPC: "the CPU has four watchpoints, and a debugger may hold some",
}
_STILL_CLONING = (
    "the target kept making threads during the attach: if each was made by the one before, "
    "some may not be sampled (--comm and --cgroup miss none)"
)
_NOT_INHERITED = Attr(
    type=TYPE_SOFTWARE, config=SW_DUMMY, flags=Flag.DISABLED | Flag.EXCLUDE_KERNEL
)


@contextlib.contextmanager
def _context_swap_disabled(tid: int) -> Iterator[None]:
    """Prevent the kernel from swapping this thread's perf context with that of a new child.

    If one thread inherited all of another's events, a context switch between them swaps their
    contexts, which is cheaper than switching the events. A copy that was inherited before the
    program was attached could then end up on a thread that we do not visit again. While the thread
    has an event that is not inherited, its children's contexts differ from its own, and are never
    swapped.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # The real events will get this error and report it.
            stack.callback(os.close, perf_event.open_event(_NOT_INHERITED, tid))
        yield


class PerfEventSet:
    """All the open perf events of a run. They start disabled."""

    def __init__(self, plan: Plan, module: Module) -> None:
        self._plan = plan
        self._programs = {name: module.load(name) for name in {t.function for t in plan.triggers}}
        self._helpers: list[int] = []  # events that give no samples: group leaders and fault starts
        self._sampling: list[int] = []
        self._multiplexed: dict[int, Trigger] = {}  # the events that the kernel may multiplex
        self._by_cpu: dict[int, list[int]] = {}
        self._retired_count, self._retired_times = 0, (0, 0)
        self._on_threads = self._may_be_cloning = self._enabled = False
        self.opened: dict[Attr, None] = {}
        self.notes: list[str] = []

    def _open(self, trigger: Trigger, tid: int, cpu: int, flags: int) -> None:
        def open_one(attr: Attr, fds: list[int], leader: int = -1) -> int:
            attr = replace(attr, flags=attr.flags | flags | Flag.DISABLED)
            self.opened[attr] = None
            fds.append(perf_event.open_event(attr, tid, cpu, leader))
            return fds[-1]

        try:
            leader = open_one(trigger.leader, self._helpers) if trigger.leader else -1
            fds = self._helpers if trigger.event is None else self._sampling
            fd = open_one(trigger.attr, fds, leader)
            perf_event.attach_program(fd, self._programs[trigger.function])
            if trigger.attr.read_format == perf_event.READ_TIMES:
                self._multiplexed[fd] = trigger
        except OSError as error:
            if error.errno not in (errno.ESRCH, errno.ENODEV):  # The thread or CPU is gone.
                name = self._plan.events[trigger.event or 0].name
                hint = _HINTS.get(error.errno or 0, "`memtrace doctor` says what works here")
                raise MemtraceError(f"cannot open {name}: {error.strerror}; {hint}") from None

    def open_on_cpu(self, cpu: int) -> None:
        """Sample whatever runs on this CPU. Any events that it already has are replaced."""
        for fd in self._by_cpu.pop(cpu, ()):
            self._retire(fd)
        before = {*self._helpers, *self._sampling}
        for trigger in self._plan.triggers:
            if trigger.cpus is None or cpu in trigger.cpus:
                self._open(trigger, -1, cpu, 0)
        self._by_cpu[cpu] = [fd for fd in self._helpers + self._sampling if fd not in before]
        for fd in self._by_cpu[cpu] if self._enabled else ():
            perf_event.set_enabled(fd, True)

    def set_period(self, period: int) -> None:
        """Change the period of per-CPU events, by replacing them.

        PERF_EVENT_IOC_PERIOD would not do: a cpu-clock event goes on reporting its first period.
        """

        def slowed(trigger: Trigger) -> Trigger:
            flags = trigger.attr.flags & ~Flag.FREQ
            return replace(trigger, attr=replace(trigger.attr, sample_period=period, flags=flags))

        self._plan = replace(self._plan, triggers=[*map(slowed, self._plan.triggers)])
        for cpu in list(self._by_cpu):
            self.open_on_cpu(cpu)

    def _retire(self, fd: int) -> None:
        """Close an event, but keep its count and its times in the totals."""
        perf_event.set_enabled(fd, False)
        if fd in self._multiplexed:
            enabled, running = self._times_of(fd)
            self._retired_times = self._retired_times[0] + enabled, self._retired_times[1] + running
            del self._multiplexed[fd]
        if fd in self._sampling:
            self._retired_count += perf_event.read_count(fd)
            self._sampling.remove(fd)
        else:
            self._helpers.remove(fd)
        os.close(fd)

    def open_on_threads(self, tids: Iterable[int], flags: int = 0) -> None:
        """Sample these threads."""
        for tid in tids:
            self._on_threads = True
            for trigger in self._plan.triggers:
                self._open(trigger, tid, -1, flags)

    def open_on_process_trees(self, pids: Iterable[int]) -> tuple[set[int], bool]:
        """Sample all present and future threads of these processes and their descendants.

        /proc is scanned until no new thread appears. A thread that is created meanwhile may or may
        not have inherited our events, so it gets its own as well, and bpf/event.c removes the
        duplicates. Returns the threads, and whether duplicates are possible.
        """
        self._may_be_cloning = True
        tree = list(pids)
        attached: set[int] = set()
        for scan in range(_MAX_SCANS):
            tree = tasks.with_descendants(tree)
            new = [tid for pid in tree for tid in tasks.threads(pid) if tid not in attached]
            if not new:
                return attached, scan > 1
            for tid in reversed(new):  # The newest are the most likely to create more.
                with _context_swap_disabled(tid):
                    self.open_on_threads([tid], Flag.INHERIT)
            attached.update(new)
            time.sleep(0.002)  # Let a clone() that is in progress appear in /proc.
        self.notes.append(_STILL_CLONING)
        return attached, True

    def enable(self) -> None:
        """Start sampling.

        clone() copies an event's disabled state before it adds the copy to the list that the enable
        ioctl walks. A copy that is being made at that moment stays disabled, as do its descendants,
        so the ioctl is repeated a few times.
        """
        self._enabled = True
        for attempt in range(_ENABLE_PASSES if self._may_be_cloning else 1):
            time.sleep(0.0005 if attempt else 0)
            for fd in self._helpers + self._sampling:
                perf_event.set_enabled(fd, True)

    def disable(self) -> int:
        """Stop sampling, and return how often the events occurred, by the kernel's counters."""
        self._enabled = False
        for fd in self._sampling + self._helpers:
            perf_event.set_enabled(fd, False)
        return self._retired_count + sum(map(perf_event.read_count, self._sampling))

    def times(self) -> tuple[int, int]:
        """The run's time_enabled so far, and the mean time_running of its events, in ns.

        The second is smaller when the kernel multiplexes. Both are 0 for software events.
        """
        enabled, running = self._retired_times
        for own_enabled, own_running in map(self._times_of, self._multiplexed):
            enabled += own_enabled
            running += own_running
        return enabled, running

    def _times_of(self, fd: int) -> tuple[int, int]:
        """One event's contribution to `times`."""
        triggers = self._plan.triggers
        on_same_pmu = sum(trigger.cpus == self._multiplexed[fd].cpus for trigger in triggers)
        enabled, running = perf_event.read_times(fd)
        # On a hybrid CPU, a thread's event is also enabled on the cores that lack its PMU.
        enabled_together = len(triggers) if self._on_threads else on_same_pmu
        return enabled // enabled_together, running // on_same_pmu

    def close(self) -> None:
        """Close all the events, which also removes their inherited copies."""
        for fds in (self._sampling, self._helpers):
            while fds:
                os.close(fds.pop())
