"""A live capture, from its options to its batches."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from memtrace.capture import mremap, pagewalk, program
from memtrace.capture.bystanders import Bystanders
from memtrace.capture.collector import Collector
from memtrace.capture.command import Command
from memtrace.capture.coverage import Coverage
from memtrace.capture.drain import Drain
from memtrace.capture.events import Events
from memtrace.capture.execs import ExecWatcher
from memtrace.capture.family import Family
from memtrace.capture.fatal_signals import FatalSignalMonitor
from memtrace.capture.layout import Layout
from memtrace.capture.lifetime import Lifetime
from memtrace.capture.limits import Limits
from memtrace.capture.missing_records import MissingRecords
from memtrace.capture.sideband import Sideband
from memtrace.capture.state import State
from memtrace.kernel import caller, cgroups, privilege, tasks
from memtrace.kernel.bcc import Module
from memtrace.kernel.topology import cpu_limit, online_cpus, read_topology
from memtrace.model.allocations import BLOCK_FIELDS, Allocations
from memtrace.model.attr import Attr, Flag
from memtrace.model.errors import MemtraceError
from memtrace.model.field import Context
from memtrace.model.fields import named_inputs, sampled_inputs
from memtrace.model.filter import Filter, ops_filter
from memtrace.model.query import Query, Target
from memtrace.model.records import Record
from memtrace.model.samples import Mask, Samples
from memtrace.model.sources import PAGE_FIELDS
from memtrace.model.stream import Accounting, Batch, Info
from memtrace.model.topology import Topology
from memtrace.model.waiting import PROBE_INPUTS, PROBED_PARTS
from memtrace.sources.choose import make_plan
from memtrace.sources.plan import Plan, Sampling
from memtrace.symbols.kallsyms import kernel_mappings
from memtrace.symbols.namer import Namer

if TYPE_CHECKING:
    from memtrace.allocations.tracker import Tracker
    from memtrace.capture.unwinder import Unwinder

_CTRL_C_GRACE = 0.25  # seconds for a command to act on the signal that stopped us
_BRIEF_SECONDS = 0.5
_FEW_LEFT, _WORTH_A_WARNING = 4, 0.05  # periods, and a share of all events


class Capture:
    """The run.Origin for a live target."""

    progress = (0, None)
    is_cut_short = False

    def __init__(self, target: Target, sampling: Sampling, limits: Limits) -> None:
        self._target, self._sampling, self._limits = target, sampling, limits
        self._stack = ExitStack()
        self._command: Command | None = None
        self._collector: Collector | None = None
        self._sideband: Sideband | None = None
        self._coverage: Coverage | None = None
        self._drain: Drain | None = None
        self._info: Info | None = None
        self._lifetimes: list[Lifetime] = []
        self._unwinder: Unwinder | None = None
        self._tracker: Tracker | None = None
        self._deaths: FatalSignalMonitor | None = None
        self._missing: MissingRecords | None = None
        self._opening: list[Record] = []  # what was known of the target before it was sampled
        self._late_filter = Filter()  # the clauses that must wait for names
        self._own_notes: list[str] = []
        self._stopped = self._ordered = False
        self._began = 0.0
        self._thread_period = 0  # that of events which each thread counts for itself
        self.attrs: list[Attr] = []
        self.exit_status = 0
        self.namer = Namer(())
        self.followed: tuple[int, ...] = ()
        self.selects_by: tuple[str, ...] = ()
        privilege.require_sampling()
        tasks.pid_namespace()
        if offline := target.cpus - set(online_cpus()):
            raise MemtraceError(f"CPU {min(offline)} is not online; lscpu lists those that are")
        self.source = make_plan(sampling, frozenset()).source

    @property
    def notes(self) -> list[str]:
        """Warnings for the user."""
        readers = (self._sideband, self._coverage, self._drain, self._unwinder)
        parts = (*readers, self._tracker, self._deaths, self._command)
        return self._own_notes + [note for part in parts if part for note in part.notes]

    def start(self, query: Query) -> Info:
        """Compile the program, open the events, and enable them unless a command's exec will."""
        target = self._target
        if target.command:
            self._command = Command(target)  # first, so that it has none of our changed limits
            self._stack.callback(self._reap, self._command)
        caller.raise_limits(self._stack)
        self._lifetimes = lifetimes = [Lifetime(target.pids, target.tids, self._stack)]
        self._own_notes += lifetimes[0].notes
        target = replace(target, pids=(*lifetimes[0].pidfds,), tids=(*lifetimes[0].thread_fds,))
        if self._command:
            lifetimes.append(Lifetime((self._command.pid,), (), self._stack))
            if target.follows_command:
                self.followed = (self._command.pid,)
                target = replace(target, pids=self.followed)
            else:
                target = replace(target, command=())
        cgroup = cgroups.folder(target.cgroup) if target.cgroup else None

        is_prompt = query.each or not (query.probe and self.source.has_probes)
        plan, query = self._plan(query)
        self._own_notes += plan.notes
        info = Info(plan.source, plan.events, plan.fields, plan.missing, self._topology(query))
        self._info = info
        filtered_by = (*query.filter.fields, *self.selects_by)
        info.require(filtered_by)
        layout = Layout.of(query, plan.fields)
        entries = self._limits.entries(plan.per_second, cpu_limit())
        module = Module(program.program_text(plan, target, query, layout, info.topology, entries))
        self._stack.callback(module.close)
        state = State(module, info.topology, target.cpus)
        needed = program.needed_fields(plan, query, layout)
        walks, unwinds = program.walks_pages(plan, needed), program.unwinds(needed)
        is_proved = (walks or unwinds) and pagewalk.enable_walk(module, state.control)
        if walks and not is_proved:
            info.withdraw(PAGE_FIELDS, pagewalk.WALK_FAILED)
            info.require(filtered_by)
        if plan.fields >= pagewalk.FOLIO_FIELDS and not pagewalk.enable_folios(
            module, state.control
        ):
            info.withdraw(pagewalk.FOLIO_FIELDS, pagewalk.VMEMMAP_NOT_FOUND)
            info.require(filtered_by)
        if cgroup:
            fd = os.open(cgroup, os.O_RDONLY)
            self._stack.callback(os.close, fd)
            module.store_descriptor("target_cgroup", 0, fd)

        events = Events(plan, module)
        self._stack.callback(events.close)
        self._coverage = coverage = Coverage(module, state, events, self._stack)
        self._listen(module, target, query, layout, unwinds)
        if unwinds:
            self._start_unwinder(module, is_proved)
        context = Context(info.topology, query.bucket)
        self._drain = drain = Drain(
            module, state, plan, layout, self._limits, query.filter, context, self._unwinder
        )
        drain.is_prompt = is_prompt
        coverage.ring_renewers.append(drain.renew_rings)
        if self._sideband:
            coverage.ring_renewers.append(self._sideband.renew_rings)
        family = self._family(module, target) if target.pids or target.tids else None
        if family or target.comms or target.cgroup:
            named = {*target.pids, *filter(None, map(tasks.process_of, target.tids))}
            command_pid = self._command.pid if self._command else None
            self._deaths = FatalSignalMonitor(module, named, command_pid, bool(family))
            self._stack.callback(self._deaths.detach)
        if program.follows_threads(plan, target):
            self._attach_to_threads(events, target, state)
            self._thread_period = plan.period or 0
        elif family:
            self._own_notes += family.notes
            coverage.follow(family.cpus)
        else:
            coverage.cover(target.cpus)
        self.attrs = [*events.opened, *([self._sideband.attr] if self._sideband else [])]
        self._describe(target)
        self._ordered = query.ordered
        checks_count = plan.samples_all and not plan.per_cpu  # A CPU's event counts strangers too.
        self._collector = Collector(
            drain, events, coverage, self._sideband, lifetimes, checks_count
        )
        self._collector.interval = query.interval
        self._stack.callback(self._collector.close)
        # Learn of the target now, so that its files are open even if it exits at once.
        self.namer = Namer(query.fields, gather=query.recording)
        self._watch_execs(target, query)
        self._opening = self.namer.learn(self._sideband.read() if self._sideband else [])
        if self._unwinder and plan.samples_all:
            command = target.command[0] if target.command else None
            self._unwinder.preload(command, self._opening, lambda: self._stopped)
        if "alloc_size" in needed:
            info.allocations = self._track_allocations(module, drain, target)
        if not (target.command and program.follows_threads(plan, target)):
            events.enable()
        if not self._command:
            self._begin()  # The target is being sampled, however long the caller takes to iterate.
        return info

    def _begin(self) -> None:
        """Release the command, if there is one, and drain from now on."""
        assert self._collector
        assert self._info
        if self._stopped:
            self._info.why_empty = "memtrace was stopped while it was still starting"
        elif self._lifetimes[0].is_over():
            self._info.why_empty = "the target exited while memtrace was still starting"
        self._collector.stopping |= self._stopped
        if self._command and not self._stopped:
            self._command.release()
        self._began = time.monotonic()
        self._collector.start(self._target.duration, self._end_command)

    def _plan(self, query: Query) -> tuple[Plan, Query]:
        """The source's plan for just the wanted fields, and the query as the kernel runs it."""
        probes = query.probe and self.source.has_probes
        selection = program.with_cgroup_ids(query.filter)
        selection, self._late_filter = selection.split(PROBED_PARTS if probes else ())
        self.selects_by = self._late_filter.fields
        query = replace(query, fields=(*query.fields, *self.selects_by))
        if probes:  # which are judged in Python, one sample against another
            query = replace(query, fields=(*query.fields, *PROBE_INPUTS, "code_place"), each=True)
        if {"time", "period"}.intersection(self.selects_by):  # which a counted row does not have
            query = replace(query, each=True)
        if query.recording and "addr" in query.fields:
            query = replace(query, fields=(*query.fields, "heap_start"))
        if make_plan(self._sampling, frozenset()).filters_ops:
            selection &= ops_filter(self._sampling.ops)
        wanted = sampled_inputs((*query.all_fields, *selection.fields, "event", "time", "period"))
        wanted |= {"addr"} if wanted & BLOCK_FIELDS else set()
        plan = make_plan(self._sampling, wanted)
        plan = self._with_allocations(replace(plan, fields=plan.fields & wanted))
        if program.walks_pages(plan, plan.fields) and (obstacle := pagewalk.why_no_page_fields()):
            missing = plan.missing | dict.fromkeys(PAGE_FIELDS, obstacle)
            plan = replace(plan, fields=plan.fields - PAGE_FIELDS, missing=missing)
        if plan.fields >= pagewalk.FOLIO_FIELDS and (obstacle := pagewalk.why_no_folios()):
            missing = plan.missing | dict.fromkeys(pagewalk.FOLIO_FIELDS, obstacle)
            plan = replace(plan, fields=plan.fields - pagewalk.FOLIO_FIELDS, missing=missing)
        return plan, replace(query, filter=selection)

    def _with_allocations(self, plan: Plan) -> Plan:
        if not plan.fields & BLOCK_FIELDS:
            if self._sampling.allocations is not None:
                self._own_notes.append("--allocations is left off: nothing here shows its keys")
            return plan
        from memtrace.allocations.plan import with_allocations

        sizes = (self._sampling.allocations or 0, self._limits.max_blocks)
        return with_allocations(plan, self._target, *sizes)

    def _track_allocations(self, module: Module, drain: Drain, target: Target) -> Allocations:
        from memtrace.allocations.tracker import Tracker

        sizes = (self._sampling.allocations or 0, self._limits.max_blocks)
        self._tracker = drain.tracker = Tracker(module, *sizes, self._stack)
        self._tracker.start(target)
        return self._tracker.totals

    @staticmethod
    def _topology(query: Query) -> Topology:
        wants_nodes = {"node", "cpu_node", "remote"} & {*query.fields, *query.filter.fields}
        return read_topology() if wants_nodes or query.recording else Topology()

    def _start_unwinder(self, module: Module, walks_pages: bool) -> None:
        from memtrace.capture.unwinder import Unwinder

        assert self._sideband
        self._unwinder = Unwinder(module, self._sideband, walks_pages)
        self._stack.callback(self._unwinder.close)

    def _listen(
        self, module: Module, target: Target, query: Query, layout: Layout, unwinds: bool
    ) -> None:
        """Ask for records, if anything needs a name that the kernel's key does not hold."""
        named = named_inputs(query.fields).keys() - layout.key
        if named or query.recording or unwinds:
            cpus = online_cpus()
            size = self._limits.ring(16 << 20, len(cpus))
            command = target.pids[0] if target.command else None
            mappings = query.recording or unwinds or named != {"cgroup"}
            try:
                self._sideband = Sideband(cpus, size, command, mappings)
            except ProcessLookupError:
                raise MemtraceError(f"{target.command[0]} was killed before it could run") from None
            if target.comms or target.cgroup:
                self._sideband.bystanders = Bystanders(target)
            self._stack.callback(self._sideband.rings.close)
            if mappings and mremap.is_supported():
                self._sideband.mremaps = mremap.MremapTracer(module, self._stack)
            names_cgroups = "cgroup_id" in sampled_inputs(query.fields)
            self._missing = MissingRecords(self._sideband.snapshot, names_cgroups)
            if query.recording:
                self._sideband.add(kernel_mappings())

    def _watch_execs(self, target: Target, query: Query) -> None:
        """This only saves the names of very short programs, so a run can do without it."""
        if self.namer.remains and (target.command or query.recording):
            command = target.pids[0] if target.command else None
            with suppress(OSError, MemtraceError):
                self._stack.callback(ExecWatcher(online_cpus(), command, self.namer.remains).close)

    def _family(self, module: Module, target: Target) -> Family:
        family = Family(module, self._stack)
        if target.command:
            family.add_command(target.pids[0])
        else:
            family.add_threads(target.tids)
            family.add_processes(target.pids)
        return family

    def _attach_to_threads(self, events: Events, target: Target, state: State) -> None:
        if target.command:
            events.on_threads(target.pids, Flag.INHERIT | Flag.ENABLE_ON_EXEC)
        else:
            attached, state.control["echoes"] = events.on_families(target.pids)
            events.on_threads(set(target.tids) - attached)
            self._own_notes += events.notes

    def _describe(self, target: Target) -> None:
        """Learn from /proc of the processes that ran before we listened."""
        if self._sideband and not target.command:
            chosen = bool(target.pids or target.tids)
            pids = [*tasks.with_descendants(target.pids), *map(tasks.process_of, target.tids)]
            self._sideband.describe(filter(None, pids) if chosen else tasks.all_pids(), chosen)

    def batches(self) -> Iterator[Batch]:
        """Release the command, if there is one, and yield until the run ends."""
        assert self._collector
        assert self._info
        if self._command:
            self._begin()
        for batch in _in_time_order(self._collector) if self._ordered else self._collector:
            batch.records = self.namer.learn(batch.records)
            batch.records, self._opening = self._opening + batch.records, []
            self._add_missing_records(batch)
            if self._tracker and self._drain:
                self._tracker.settle(batch.samples, self.namer, self._drain.stack_code)
            if self._deaths:
                self._deaths.poll(self._stopped)
            yield batch
        self._note_short_lives()
        is_brief = time.monotonic() - self._began < _BRIEF_SECONDS and self._collector.target_ended
        is_watched = self.followed or not self._command  # A command may only set the length.
        if is_brief and is_watched and self.source.is_automatic and not self._info.why_empty:
            self._info.why_empty = "the target exited before a sample was taken; give it more work"

    def _note_short_lives(self) -> None:
        """Each thread starts a fresh period, and the one that it ends in is never sampled."""
        assert self._collector
        assert self._drain
        period, occurrences = self._thread_period, self._collector.occurrences
        left = occurrences - self._drain.occurrences * period
        if period > 1 and left > max(_FEW_LEFT * period, _WORTH_A_WARNING * occurrences):
            self._own_notes.append(
                f"{left / occurrences:.0%} of the events were in threads that ended before their "
                f"next sample, so short-lived ones are under-counted; use a -c below {period}"
            )

    def mask(self, samples: Samples) -> Mask:
        """The rows that pass the filters on names."""
        return self._late_filter.mask(samples)

    def _add_missing_records(self, batch: Batch) -> None:
        """Add the records that the kernel did not send and that `batch` turns out to need."""
        if self._missing and len(batch.samples):
            found = self._missing.find(batch.samples, self.namer)
            self.namer.learn(found)
            batch.records = sorted(batch.records + found, key=lambda record: record.time)

    def set_interval(self, seconds: float) -> None:
        """Change the length of intervals, from the current one on."""
        assert self._collector
        self._collector.interval = seconds

    def stop(self) -> None:
        """End the run soon. Safe in a signal handler or another thread, at any stage."""
        self._stopped = True
        if self._collector:
            self._collector.stopping = True

    def _end_command(self) -> None:
        if self._deaths:
            self._deaths.detach()
        if self._tracker:
            self._tracker.stop()
        if self._command:
            self._command.terminate(_CTRL_C_GRACE if self._stopped else 0)

    def _reap(self, command: Command) -> None:
        self.exit_status = command.wait(self._stopped)

    def close(self) -> None:
        """Release everything, and wait for the command."""
        self._stack.close()
        if self._deaths:
            self._deaths.poll(self._stopped)


def _in_time_order(batches: Collector) -> Iterator[Batch]:
    """Hold each sample back until no other CPU's ring can bring an earlier one."""
    held = Samples.empty()
    for batch in batches:
        if batch.time:
            samples = Samples.concatenate([held, batch.samples])
            samples = samples.take(np.argsort(samples["time"], kind="stable"))
            ready = int(np.searchsorted(samples["time"], np.uint64(batch.time)))
            batch.samples, held = samples.take(slice(ready)), samples.take(slice(ready, None))
            moved = ready - batch.accounting.counted  # each is accounted for where it is yielded
            batch.accounting.add(Accounting(seen=moved, counted=moved))
        yield batch
    yield Batch(held, accounting=Accounting(seen=len(held), counted=len(held)))
