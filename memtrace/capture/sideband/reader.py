"""Collects the sideband records of a live run: mmap, comm, fork, exit and cgroup.

As in perf, they come from a dummy software event with a ring buffer on each CPU. They are merged
with records synthesized from /proc and with the events of mremap, sorted by time, and reduced to
the processes of the target.
"""

import struct
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import pairwise

import numpy as np

from memtrace.capture.sideband.mremap import MremapTracer
from memtrace.capture.target.excluded import ExcludedProcesses
from memtrace.clock import kernel_time
from memtrace.kernel.bpf.features import counts_lost_records
from memtrace.kernel.perf import perf_event
from memtrace.kernel.perf.record_index import RecordIndex
from memtrace.kernel.perf.ring import Rings
from memtrace.kernel.proc import tasks
from memtrace.model.perf import records
from memtrace.model.perf.attr import SW_DUMMY, TYPE_SOFTWARE, Attr, Flag, Sample
from memtrace.model.perf.records import Cgroup, Fork, Record, Remap, parse_record
from memtrace.model.samples import Mask, distinct_values
from memtrace.process import procfs
from memtrace.process.sweep import StaleKeySweep

_TASK_FLAGS = Flag.COMM | Flag.COMM_EXEC | Flag.TASK | Flag.CGROUP
_MAPPING_FLAGS = Flag.MMAP | Flag.MMAP2 | Flag.MMAP_DATA
_FORMAT_LOST = 1 << 4
_U64 = struct.Struct("=Q")


def _is_new_process(index: RecordIndex) -> Mask:
    """Which records are forks of new processes, as opposed to threads."""
    is_new: Mask = (index.kinds == records.FORK) & (index.pids != index.parents)
    return is_new


def _is_repeated_remap(previous: Record, record: Record) -> bool:
    """The tracepoint fires several times for one call of mremap()."""
    return isinstance(record, Remap) and replace(record, time=previous.time) == previous


class Sideband:
    """Follows one command and its descendants or, without `command`, every process."""

    def __init__(self, cpus: list[int], size: int, command: int | None, mappings: bool) -> None:
        flags = (
            _TASK_FLAGS
            | Flag.SAMPLE_ID_ALL
            | Flag.USE_CLOCKID
            | (_MAPPING_FLAGS if mappings else 0)
        )
        if command:
            flags |= Flag.DISABLED | Flag.INHERIT | Flag.ENABLE_ON_EXEC
        self.attr = Attr(
            TYPE_SOFTWARE,
            config=SW_DUMMY,
            sample_type=Sample.TIME,
            read_format=_FORMAT_LOST if counts_lost_records() else 0,
            flags=flags,
            clockid=time.CLOCK_MONOTONIC,  # the clock of bpf_ktime_get_ns
        )
        self.rings = Rings(self.attr, cpus, size, command or -1)
        self.notes: list[str] = []
        self.excluded: ExcludedProcesses | None = None
        self.mremaps: MremapTracer | None = None
        self.listener: Callable[[list[Record]], None] | None = None
        self.observers: list[Callable[[list[Record]], None]] = []  # These see each record at once.
        self._read_ahead: list[Record] = []
        self._wants_mappings = mappings
        self._target_pids: set[int] | None = None
        self._sweep = StaleKeySweep()
        self._pending: list[Record] = []
        self._follows_command = bool(command)
        self._lost = self._lost_in_old_rings = 0

    def renew_rings(self, cpu: int) -> None:
        """Open a ring on a CPU that came online. A command's events survive CPU hotplug."""
        if not self._follows_command:
            if self.attr.read_format and cpu in self.rings.by_cpu:
                self._lost_in_old_rings += perf_event.read_lost(self.rings.by_cpu[cpu].fd)
            self.rings.renew(cpu)

    def snapshot(self, pid: int, at: int = 0) -> list[Record]:
        """Synthesize records for a running process from /proc, with the time `at`."""
        try:
            return procfs.snapshot(pid, time=at, mappings=self._wants_mappings)
        except PermissionError:
            self.notes = ["some names are N/A: reading other users' maps needs CAP_SYS_PTRACE"]
            return procfs.snapshot(pid, time=at, mappings=False)

    def add(self, extra: Iterable[Record]) -> None:
        """Queue records that did not come from the rings."""
        self._pending += extra

    def describe(self, pids: Iterable[int], only: bool) -> None:
        """Queue records for running processes. With `only`, ignore all others from now on."""
        pids = set(pids)
        self._target_pids = pids if only else None
        for pid in pids:
            # Perf describes a running process in the same way.
            if (parent := tasks.parent_of(pid)) in pids:
                self.add([Fork(0, pid, parent, pid, parent, copies_mappings=False)])
            self.add(self.snapshot(pid))

    def _is_wanted(self, record: Record) -> bool:
        if isinstance(record, Cgroup) or record.pid == records.KERNEL_PID:
            return True
        if self._target_pids is None:
            return record.pid != 0  # Pid 0 is any process outside our pid namespace.
        if isinstance(record, Fork) and record.pid != record.ppid:
            self._sweep.unmark(record.pid)
            (
                self._target_pids.add
                if record.ppid in self._target_pids
                else self._target_pids.discard
            )(record.pid)
        return record.pid in self._target_pids

    def read_ahead(self) -> None:
        """Pass the records up to now to `listener`, and keep them for `read`."""
        found = self._read()
        for observer in self.observers:
            observer(found)
        if self.listener:
            self.listener([record for record in found if not isinstance(record, Remap)])
        self._read_ahead += found

    def _parse(self, index: RecordIndex, rows: Mask) -> None:
        for kind, misc, body, at in index.take(rows):
            if kind == records.LOST:
                self._lost += _U64.unpack_from(body, 8)[0]
            elif record := parse_record(kind, misc, body, at):
                self._pending.append(record)
        self._pending.sort(key=lambda record: record.time)

    def _certainly_unwanted(self, index: RecordIndex, now: int) -> Mask:
        """The records that need not be parsed. The forks of `index` must already be pending."""
        if self._target_pids is not None:
            targets = set(self._target_pids)
            for record in self._pending:
                if isinstance(record, Fork) and record.ppid in targets:
                    targets.add(record.pid)
            return ~np.isin(index.pids, list(targets)) & (index.times <= now)
        is_mapping: Mask = index.kinds == records.MMAP2
        ignored = [0]  # Pid 0 is any process outside our pid namespace.
        if self.excluded:
            changed = distinct_values(
                index.pids[(index.kinds == records.COMM) | _is_new_process(index)]
            )
            for pid in self.excluded.update(index.pids[is_mapping], changed.tolist()):
                self.add(self.snapshot(pid, now))
            ignored += self.excluded.pids
        return np.isin(index.pids, ignored) & is_mapping

    def read(self) -> list[Record]:
        """Take the records up to now, in time order."""
        self.read_ahead()
        found, self._read_ahead = self._read_ahead, []
        return found

    def _read(self) -> list[Record]:
        # A record newer than this waits for the next call, because an earlier record that it
        # depends on may be written to a ring just after that ring was read.
        now = kernel_time()
        if self.mremaps:
            self._pending += self.mremaps.read()
        if data := b"".join(self.rings.read()):
            index = RecordIndex(data)
            is_essential = np.isin(index.kinds, (records.LOST, records.CGROUP)) | _is_new_process(
                index
            )
            self._parse(index, is_essential)
            self._parse(index, ~(is_essential | self._certainly_unwanted(index, now)))
        self._pending.sort(key=lambda record: record.time)
        ready = [record for record in self._pending if record.time <= now]
        del self._pending[: len(ready)]
        wanted = [record for record in ready if self._is_wanted(record)]
        if self._target_pids:
            self._target_pids -= self._sweep.stale(self._target_pids, now)
        return wanted[:1] + [b for a, b in pairwise(wanted) if not _is_repeated_remap(a, b)]

    def lost(self) -> int:
        """The number of records lost to full rings.

        The kernel's counters are used if it has them, since a LOST record comes only once there is
        room again.
        """
        remaps = self.mremaps.lost if self.mremaps else 0
        if self.attr.read_format:
            counts = (perf_event.read_lost(ring.fd) for ring in self.rings.by_cpu.values())
            return self._lost_in_old_rings + sum(counts) + remaps
        return self._lost + remaps
