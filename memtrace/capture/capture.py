"""A live capture: sets up the BPF program and everything around it, and yields batches.

`Capture.start` is the place to start reading. It plans the run (planning.py), generates and loads
the BPF program (program.py), attaches it to the target (target/), and starts the thread
(collector.py) that drains the program's output (drain.py).
"""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Protocol

from memtrace.capture import pagewalk, program
from memtrace.capture.collector import Collector, in_time_order
from memtrace.capture.coverage import CpuCoverage
from memtrace.capture.drain import SampleDrain
from memtrace.capture.events import PerfEventSet
from memtrace.capture.layout import KeyLayout
from memtrace.capture.limits import Limits
from memtrace.capture.planning import plan_capture
from memtrace.capture.rate import TimerRate
from memtrace.capture.runtimes import RuntimeWatcher
from memtrace.capture.sideband.feed import RecordFeed
from memtrace.capture.state import SharedState
from memtrace.capture.target.controller import TargetController
from memtrace.kernel import privilege
from memtrace.kernel.bpf.bcc import Module
from memtrace.kernel.proc import tasks
from memtrace.kernel.topology import cpu_limit, online_cpus, read_topology
from memtrace.model.errors import MemtraceError
from memtrace.model.field import Context
from memtrace.model.fields import named_inputs
from memtrace.model.filter import Filter
from memtrace.model.machine.topology import Topology
from memtrace.model.perf.attr import Attr
from memtrace.model.program.runtimes import RUNTIME_FIELDS
from memtrace.model.query import Query, Target
from memtrace.model.samples import Mask, Samples
from memtrace.model.sources import PAGE_FIELDS
from memtrace.model.stream import Batch, Info
from memtrace.sources.choose import make_plan
from memtrace.sources.plan import Plan, Sampling
from memtrace.symbolize.symbolizer import Symbolizer

if TYPE_CHECKING:
    from memtrace.unwind.live.unwinder import Unwinder

_SHORT_RUN_SECONDS = 0.5
# Unsampled events get a warning if they exceed both this many periods and this share of all events.
_UNSAMPLED_PERIODS, _UNSAMPLED_SHARE = 4, 0.05


class _HasNotes(Protocol):
    @property
    def notes(self) -> list[str]: ...


class Capture:
    """The live implementation of run.Origin. Its counterpart for a file is replay.Replay."""

    progress = (0, None)
    is_cut_short = False

    # `start` sets these.
    _info: Info
    _drain: SampleDrain
    _events: PerfEventSet

    def __init__(self, target: Target, sampling: Sampling, limits: Limits) -> None:
        self._target, self._sampling, self._limits = target, sampling, limits
        self._stack = ExitStack()
        self._controller: TargetController | None = None
        self._collector: Collector | None = None
        self._records: RecordFeed | None = None
        self._runtimes: RuntimeWatcher | None = None
        self._late_filter = Filter()
        self._notes: list[str] = []
        self._parts: list[_HasNotes] = []  # whose warnings are reported with our own
        self._stopped = self._ordered = self._is_enabled_by_exec = False
        self._start_time = 0.0
        self._thread_period = 0  # the events' period, if each thread counts it separately
        self.attrs: list[Attr] = []
        self.exit_status = 0
        self.symbolizer = Symbolizer(())
        self.followed: tuple[int, ...] = ()
        self.selects_by: tuple[str, ...] = ()
        privilege.require_sampling()
        tasks.pid_namespace()  # This raises if /proc belongs to another namespace.
        if offline := target.cpus - set(online_cpus()):
            raise MemtraceError(f"CPU {min(offline)} is not online; lscpu lists those that are")
        self.source = make_plan(sampling, frozenset()).source

    @property
    def notes(self) -> list[str]:
        """Warnings for the user."""
        parts = filter(None, (*self._parts, self._controller))
        return self._notes + [note for part in parts for note in part.notes]

    def start(self, query: Query) -> Info:
        """Compile the program and open the events. Then `begin`, unless that has to wait."""
        stack, limits, is_held = self._stack, self._limits, query.is_held
        self._controller = controller = TargetController(self._target, stack)
        target = controller.target
        self.followed = target.pids if target.command else ()

        wants_prompt_samples = query.each or not (query.probe and self.source.has_probes)
        wants_prompt_samples &= not query.max_delay
        # A filter may keep few samples, so the rate must stay high.
        halve_at = () if query.filter.clauses else query.halve_at
        plan, query, self._late_filter = plan_capture(self._target, self._sampling, limits, query)
        self.selects_by, self._ordered = self._late_filter.fields, query.ordered
        self._notes += plan.notes
        info = Info(plan.source, plan.events, plan.fields, plan.missing, _topology_for(query))
        self._info = info
        filtered_by = (*query.filter.fields, *self.selects_by)
        info.require(filtered_by)

        layout = KeyLayout.for_query(query, plan.fields)
        entries = limits.entries(plan.per_second, cpu_limit())
        module = Module(program.program_text(plan, target, query, layout, info.topology, entries))
        stack.callback(module.close)
        state = SharedState(module, info.topology, target.cpus)
        if plan.source.shares_of == "time" and self._sampling.kernel:
            info.kernel_functions = state.kernel_profile.functions
        needed = program.needed_fields(plan, query, layout)
        can_walk = self._enable_page_walk(module, state, plan, needed)
        info.require(filtered_by)  # The page walk may have turned out not to work.

        self._events = events = PerfEventSet(plan, module)
        stack.callback(events.close)
        coverage = CpuCoverage(module, state, events, stack)
        self._parts.append(coverage)
        # Records are needed for any name that is not already in the kernel's key.
        named, unwinds = named_inputs(query.fields).keys() - layout.key, program.unwinds(needed)
        if named or query.recording or unwinds:
            mappings = query.recording or unwinds or named != {"cgroup"}
            self._records = RecordFeed(module, target, query, limits, mappings, stack)
            self._parts.append(self._records.sideband)
            coverage.on_cpu_online.append(self._records.sideband.renew_rings)
        sideband = self._records.sideband if self._records else None
        unwinder = self._start_unwinder(module, can_walk) if unwinds else None
        context = Context(info.topology, query.bucket)
        drain = SampleDrain(module, state, plan, layout, limits, query.filter, context, unwinder)
        self._drain, drain.is_prompt = drain, wants_prompt_samples
        self._parts.append(drain)
        coverage.on_cpu_online.append(drain.renew_rings)

        self.symbolizer = Symbolizer(query.fields, gather=query.recording)
        if sideband and needed & RUNTIME_FIELDS:
            self._runtimes = RuntimeWatcher(
                plan, query, module, state.control, self.symbolizer, self._is_overdue
            )
            stack.callback(self._runtimes.close)
            self._parts.append(self._runtimes)
            sideband.observers.append(self._runtimes.follow)
            coverage.on_cpu_online.append(self._runtimes.renew_rings)

        controller.attach(plan, module, state, events, coverage)
        follows_threads = program.follows_threads(plan, target)
        self._thread_period = (plan.period or 0) if follows_threads else 0
        self.attrs = [*events.opened, *([sideband.attr] if sideband else [])]
        # A per-CPU counter includes other tasks, so it cannot be compared with our samples.
        checks_count = plan.samples_all and not plan.per_cpu
        rate = None
        if plan.timer_period:
            rate = TimerRate(plan.timer_period, halve_at if plan.has_default_rate else ())
        self._collector = Collector(
            drain, events, coverage, sideband, controller.handles, checks_count, query, rate
        )
        stack.callback(self._collector.close)

        if self._records:
            self._records.start(self.symbolizer, controller.may_include)
            self._collector.execs = self._records.execs
            if self._runtimes:
                self._runtimes.prepare(target.command)
            if unwinder and (plan.samples_all or "alloc_origin" in needed):
                command = target.command[0] if target.command else None
                unwinder.preload(command, self._records.initial, lambda: self._stopped)
        if unwinder:
            unwinder.wait_until_ready()
        if "alloc_size" in needed:
            self._track_allocations(module, target)
        self._is_enabled_by_exec = bool(target.command and follows_threads)
        if not (controller.command or is_held):
            self.begin()  # The target is being sampled, however long the caller takes to iterate.
        return info

    def _enable_page_walk(
        self, module: Module, state: SharedState, plan: Plan, needed: set[str]
    ) -> bool:
        """Set up the BPF page walk if the run uses it, and return whether it works."""
        walks = program.walks_pages(plan, needed)
        works = (walks or program.unwinds(needed)) and pagewalk.enable_walk(module, state.control)
        if walks and not works:
            self._info.withdraw(PAGE_FIELDS, pagewalk.WALK_FAILED)
        wants_folios = plan.fields >= pagewalk.FOLIO_FIELDS
        if wants_folios and not pagewalk.enable_folios(module, state.control):
            self._info.withdraw(pagewalk.FOLIO_FIELDS, pagewalk.VMEMMAP_NOT_FOUND)
        return works

    def _is_overdue(self) -> bool:
        """Whether an urgent stop leaves no more time for slow work on the last samples."""
        return bool(self._collector and self._collector.backlog.deadline.has_passed())

    def _start_unwinder(self, module: Module, can_walk_pages: bool) -> "Unwinder":
        from memtrace.unwind.live.unwinder import Unwinder

        assert self._records
        unwinder = Unwinder(module, self._records.sideband, can_walk_pages, self._is_overdue)
        self._stack.callback(unwinder.close)
        self._parts.append(unwinder)
        return unwinder

    def _track_allocations(self, module: Module, target: Target) -> None:
        from memtrace.allocations.tracker import AllocationTracker

        sizes = (self._sampling.allocations or 0, self._limits.max_blocks)
        self._drain.tracker = tracker = AllocationTracker(module, *sizes, self._stack)
        self._parts.append(tracker)
        tracker.start(target)
        self._info.allocations = tracker.totals

    def begin(self) -> None:
        """Enable the events, let a command exec, and start the collector thread, all only once."""
        assert self._collector
        assert self._controller
        if self._start_time:
            return
        if not self._is_enabled_by_exec:
            self._events.enable()
        if self._stopped:
            self._info.why_empty = "memtrace was stopped while it was still starting"
            self.stop()  # again, for the parts that did not exist at the time
        elif self._controller.handles[0].have_exited():
            self._info.why_empty = "the target exited while memtrace was still starting"
        if self._controller.command and not self._stopped:
            self._controller.command.release()
        self._start_time = time.monotonic()
        self._collector.start(self._target.duration, self._on_sampling_end)

    def _on_sampling_end(self) -> None:
        assert self._controller
        if self._drain.tracker:
            self._drain.tracker.stop()
        self._controller.terminate_command()

    def batches(self) -> Iterator[Batch]:
        """Let the command exec, if there is one, and yield batches until the run ends."""
        assert self._collector
        assert self._controller
        self.begin()
        backlog = self._collector.backlog
        for batch in in_time_order(backlog) if self._ordered else backlog:
            if self._records:
                self._records.update(batch, self.symbolizer)
            if self._runtimes:
                self._runtimes.complete(batch)
            if self._drain.tracker:
                self._drain.tracker.settle(batch.samples, self.symbolizer, self._drain.stack_code)
            self._controller.check_for_deaths()
            yield batch
        self._warn_of_unsampled_events(self._collector.occurrences)
        is_short = time.monotonic() - self._start_time < _SHORT_RUN_SECONDS
        # A command that only sets the length of the run is not the target.
        target_exited = self._collector.target_ended and (self.followed or not self._target.command)
        if is_short and target_exited and self.source.is_automatic and not self._info.why_empty:
            self._info.why_empty = "the target exited before a sample was taken; give it more work"

    def _warn_of_unsampled_events(self, occurrences: int) -> None:
        """Each thread starts a fresh period, so its events after its last sample are unseen."""
        period = self._thread_period
        left = occurrences - self._drain.occurrences * period
        if period > 1 and left > max(_UNSAMPLED_PERIODS * period, _UNSAMPLED_SHARE * occurrences):
            self._notes.append(
                f"{left / occurrences:.0%} of the events were in threads that ended before their "
                f"next sample, so short-lived ones are under-counted; use a -c below {period}"
            )

    def mask(self, samples: Samples) -> Mask:
        """The rows that pass the part of the filter that BPF could not apply."""
        return self._late_filter.mask(samples)

    def set_interval(self, seconds: float) -> None:
        """Change the length of intervals, from the current one on."""
        assert self._collector
        self._collector.set_interval(seconds)

    def stop(self, is_urgent: bool = False) -> None:
        """End the run soon. Safe in a signal handler or another thread, at any stage."""
        self._stopped = True
        if self._controller:
            self._controller.was_stopped = True
            if is_urgent and self._controller.command:
                self._controller.command.shorten_kill_timeout()
        if self._collector:
            self._collector.stop(is_urgent)

    def close(self) -> None:
        """Release everything, and wait for the command."""
        self._stack.close()
        if self._controller:
            self.exit_status = self._controller.exit_status


def _topology_for(query: Query) -> Topology:
    """The NUMA topology if the run needs it, and otherwise an empty one."""
    wants_nodes = {"node", "cpu_node", "remote"} & {*query.fields, *query.filter.fields}
    return read_topology() if wants_nodes or query.recording else Topology()
