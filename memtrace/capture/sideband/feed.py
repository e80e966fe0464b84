"""Gathers the records that the symbolizer needs to name a live run's samples.

They come from three places: perf's side-band events while the run lasts (reader.py), /proc for
processes that were running before it, and missing_records.py for what the kernel never reports.
"""

from collections.abc import Callable
from contextlib import ExitStack, suppress

from memtrace.capture.limits import Limits
from memtrace.capture.sideband import mremap
from memtrace.capture.sideband.execs import ExecEvents, ExecWatcher
from memtrace.capture.sideband.missing_records import MissingRecords
from memtrace.capture.sideband.reader import Sideband
from memtrace.capture.target.excluded import ExcludedProcesses
from memtrace.kernel.bpf import features
from memtrace.kernel.bpf.bcc import Module
from memtrace.kernel.proc import tasks
from memtrace.kernel.topology import online_cpus
from memtrace.model.errors import MemtraceError
from memtrace.model.fields import sampled_inputs
from memtrace.model.perf.records import Record
from memtrace.model.query import Query, Target
from memtrace.model.stream import Batch
from memtrace.symbolize.kallsyms import kernel_mappings
from memtrace.symbolize.symbolizer import Symbolizer

_RING_BUDGET = 16 << 20  # bytes, shared among the CPUs


class RecordFeed:
    """Opens the side-band events. Without `mappings`, they report only tasks and cgroups."""

    def __init__(
        self,
        module: Module,
        target: Target,
        query: Query,
        limits: Limits,
        mappings: bool,
        stack: ExitStack,
    ) -> None:
        self._target, self._is_recording, self._stack = target, query.recording, stack
        self._has_mappings = mappings
        self.execs: ExecEvents | None = None  # for the collector, which reads records after each
        self._command_pid = target.pids[0] if target.command else None
        self.initial: list[Record] = []  # what was known before the first batch
        cpus = online_cpus()
        size = limits.ring(_RING_BUDGET, len(cpus))
        try:
            self.sideband = Sideband(cpus, size, self._command_pid, mappings)
        except ProcessLookupError:
            raise MemtraceError(f"{target.command[0]} was killed before it could run") from None
        stack.callback(self.sideband.rings.close)
        if target.comms or target.cgroup:
            self.sideband.excluded = ExcludedProcesses(target)
        if mappings and features.has_maple_tree():
            self.sideband.mremaps = mremap.MremapTracer(module, stack)
        names_cgroups = "cgroup_id" in sampled_inputs(query.fields)
        self._missing = MissingRecords(self.sideband.snapshot, names_cgroups)
        if query.recording:
            self.sideband.add(kernel_mappings())

    def start(self, symbolizer: Symbolizer, is_target: Callable[[int], bool]) -> None:
        """Tell the symbolizer about the target now, so its files are open even if it exits."""
        target = self._target
        if not target.command:
            has_ids = bool(target.pids or target.tids)
            pids = [*tasks.with_descendants(target.pids), *map(tasks.process_of, target.tids)]
            self.sideband.describe(filter(None, pids) if has_ids else tasks.all_pids(), has_ids)
        # These only save the names of very short programs, so a run can do without them.
        with suppress(OSError, MemtraceError):
            if symbolizer.exec_snapshots and (target.command or self._is_recording):
                execs = ExecEvents(self._command_pid, is_target)
                self._stack.callback(ExecWatcher(execs, symbolizer.exec_snapshots).close)
            if self._has_mappings:
                self.execs = ExecEvents(self._command_pid, is_target)
        self.initial = symbolizer.apply_records(self.sideband.read())

    def update(self, batch: Batch, symbolizer: Symbolizer) -> None:
        """Pass a batch's records to the symbolizer, and add those that its samples also need."""
        batch.records, self.initial = self.initial + symbolizer.apply_records(batch.records), []
        if len(batch.samples):
            found = self._missing.find(batch.samples, symbolizer)
            symbolizer.apply_records(found)
            batch.records = sorted(batch.records + found, key=lambda record: record.time)
