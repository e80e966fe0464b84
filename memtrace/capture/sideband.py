"""The mmap, comm and task records of a live target, from one dummy event on each CPU."""

import struct
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import pairwise

import numpy as np

from memtrace.capture.bystanders import Bystanders
from memtrace.capture.mremap import MremapTracer
from memtrace.kernel import perf_event, tasks
from memtrace.kernel.features import counts_lost_records
from memtrace.kernel.record_index import RecordIndex
from memtrace.kernel.ring import Rings
from memtrace.model import records
from memtrace.model.attr import SW_DUMMY, TYPE_SOFTWARE, Attr, Flag, Sample
from memtrace.model.clock import kernel_time
from memtrace.model.records import Cgroup, Fork, Record, Remap, parse_record
from memtrace.model.samples import Mask, distinct_values
from memtrace.process.sweep import StaleKeySweep
from memtrace.symbols import procfs

_TASKS = Flag.COMM | Flag.COMM_EXEC | Flag.TASK | Flag.CGROUP
_MAPPINGS = Flag.MMAP | Flag.MMAP2 | Flag.MMAP_DATA
_FORMAT_LOST = 1 << 4
_U64 = struct.Struct("=Q")


def _are_births(index: RecordIndex) -> Mask:
    """The records of new processes, as opposed to threads."""
    births: Mask = (index.kinds == records.FORK) & (index.pids != index.parents)
    return births


def _is_repeated_remap(previous: Record, record: Record) -> bool:
    """The tracepoint fires several times for one call of mremap()."""
    return isinstance(record, Remap) and replace(record, time=previous.time) == previous


class Sideband:
    """Follows one command and its descendants; or, with no `command`, listens to every CPU."""

    def __init__(self, cpus: list[int], size: int, command: int | None, mappings: bool) -> None:
        flags = _TASKS | Flag.SAMPLE_ID_ALL | Flag.USE_CLOCKID | (_MAPPINGS if mappings else 0)
        if command:
            flags |= Flag.DISABLED | Flag.INHERIT | Flag.ENABLE_ON_EXEC
        self.attr = Attr(
            TYPE_SOFTWARE,
            config=SW_DUMMY,
            sample_type=Sample.TIME,
            read_format=_FORMAT_LOST if counts_lost_records() else 0,
            flags=flags,
            clockid=time.CLOCK_MONOTONIC,  # as bpf_ktime_get_ns
        )
        self.rings = Rings(self.attr, cpus, size, command or -1)
        self.notes: list[str] = []
        self.bystanders: Bystanders | None = None
        self.mremaps: MremapTracer | None = None
        self.listener: Callable[[list[Record]], None] | None = None
        self._ahead: list[Record] = []
        self._mappings = mappings
        self._only: set[int] | None = None
        self._sweep = StaleKeySweep(tasks.all_pids)
        self._waiting: list[Record] = []
        self._follows_command = bool(command)
        self._lost = self._lost_in_old_rings = 0

    def renew_rings(self, cpu: int) -> None:
        """Listen to a CPU that has come online. A command's events outlive a CPU's absence."""
        if not self._follows_command:
            if self.attr.read_format and cpu in self.rings.by_cpu:
                self._lost_in_old_rings += perf_event.read_lost(self.rings.by_cpu[cpu].fd)
            self.rings.renew(cpu)

    def snapshot(self, pid: int, at: int = 0) -> list[Record]:
        """What /proc says of a process now, dated `at`."""
        try:
            return procfs.snapshot(pid, time=at, mappings=self._mappings)
        except PermissionError:
            self.notes = ["some names are N/A: reading other users' maps needs CAP_SYS_PTRACE"]
            return procfs.snapshot(pid, time=at, mappings=False)

    def add(self, known: Iterable[Record]) -> None:
        """Pass on records that come from elsewhere."""
        self._waiting += known

    def describe(self, pids: Iterable[int], only: bool) -> None:
        """Add what /proc says of running processes; with `only`, ignore all others from now."""
        pids = set(pids)
        self._only = pids if only else None
        for pid in pids:
            if (parent := tasks.parent_of(pid)) in pids:  # as perf tells of a running process
                self.add([Fork(0, pid, parent, pid, parent, copies_mappings=False)])
            self.add(self.snapshot(pid))

    def _is_wanted(self, record: Record) -> bool:
        if isinstance(record, Cgroup) or record.pid == records.KERNEL_PID:
            return True
        if self._only is None:
            return record.pid != 0  # which is outside our pid namespace
        if isinstance(record, Fork) and record.pid != record.ppid:
            self._sweep.unmark(record.pid)
            (self._only.add if record.ppid in self._only else self._only.discard)(record.pid)
        return record.pid in self._only

    def read_ahead(self) -> None:
        """Tell `listener` of the records up to now, and keep them for `read`."""
        found = self._read()
        if self.listener:
            self.listener([record for record in found if not isinstance(record, Remap)])
        self._ahead += found

    def _parse(self, index: RecordIndex, rows: Mask) -> None:
        for kind, misc, body, at in index.take(rows):
            if kind == records.LOST:
                self._lost += _U64.unpack_from(body, 8)[0]
            elif record := parse_record(kind, misc, body, at):
                self._waiting.append(record)
        self._waiting.sort(key=lambda record: record.time)

    def _of_strangers(self, index: RecordIndex, now: int) -> Mask:
        """The records that are sure to be unwanted, once the births of processes are waiting."""
        if self._only is not None:
            family = set(self._only)
            for record in self._waiting:
                if isinstance(record, Fork) and record.ppid in family:
                    family.add(record.pid)
            return ~np.isin(index.pids, list(family)) & (index.times <= now)
        is_mapping: Mask = index.kinds == records.MMAP2
        strangers = [0]  # which stands for any process outside our pid namespace
        if self.bystanders:
            changed = distinct_values(
                index.pids[(index.kinds == records.COMM) | _are_births(index)]
            )
            for pid in self.bystanders.update(index.pids[is_mapping], changed.tolist()):
                self.add(self.snapshot(pid, now))
            strangers += self.bystanders.pids
        return np.isin(index.pids, strangers) & is_mapping

    def read(self) -> list[Record]:
        """The records up to now, in time order."""
        self.read_ahead()
        found, self._ahead = self._ahead, []
        return found

    def _read(self) -> list[Record]:
        # A newer one waits for the next call: its cause may be in a ring that was just read.
        now = kernel_time()
        if self.mremaps:
            self._waiting += self.mremaps.read()
        if data := b"".join(self.rings.read()):
            index = RecordIndex(data)
            always = np.isin(index.kinds, (records.LOST, records.CGROUP)) | _are_births(index)
            self._parse(index, always)
            self._parse(index, ~(always | self._of_strangers(index, now)))
        self._waiting.sort(key=lambda record: record.time)
        ready = [record for record in self._waiting if record.time <= now]
        del self._waiting[: len(ready)]
        wanted = [record for record in ready if self._is_wanted(record)]
        if self._only:
            self._only -= self._sweep.stale(self._only, now)
        return wanted[:1] + [b for a, b in pairwise(wanted) if not _is_repeated_remap(a, b)]

    def lost(self) -> int:
        """Records that found no room. A LOST record only tells once there is room again."""
        remaps = self.mremaps.lost if self.mremaps else 0
        if self.attr.read_format:
            counts = (perf_event.read_lost(ring.fd) for ring in self.rings.by_cpu.values())
            return self._lost_in_old_rings + sum(counts) + remaps
        return self._lost + remaps
