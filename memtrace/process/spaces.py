"""The address spaces of all processes over time, built from mmap, comm, fork and exit records.

A pid has a sequence of process images, since each exec and each reuse of the pid starts a new one.
A sample belongs to the image that its pid had at the sample's time.
"""

import bisect
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from operator import attrgetter

import numpy as np

from memtrace.model.groupby import groups, within
from memtrace.model.perf.records import KERNEL_PID, Comm, Exit, Fork, Mmap, Remap
from memtrace.model.samples import NA, Column, Index, Mask, Samples
from memtrace.model.text import KERNEL
from memtrace.process.binary import Binary
from memtrace.process.image import Image, Mapping, MappingHistory
from memtrace.process.sweep import StaleKeySweep
from memtrace.process.timeline import NONE

EXIT_GRACE_NS = 1_000_000_000  # a task runs on in the kernel for a while after its exit record


@dataclass
class _PidHistory:
    """The images that one pid has had, oldest first, and its running threads."""

    images: list[Image] = field(default_factory=lambda: [Image(0)])
    threads: set[int] = field(default_factory=set)
    changed: int = 0  # the time of its latest record

    def index_at(self, time: int) -> int:
        """The index in `images` of the one that was current at `time`."""
        if time >= self.images[-1].start_time:
            return len(self.images) - 1
        return max(bisect.bisect(self.images, time, key=attrgetter("start_time")) - 1, 0)


def time_ranges(samples: Samples) -> tuple[Column, Column]:
    """The times of each row's first and last sample. Without times, the latest state applies."""
    first = samples.get("time")
    return first, samples.columns.get("last_time", first)


class AddressSpaces:
    """The process images of every pid. The kernel's own mappings are those of KERNEL_PID."""

    def __init__(self, is_live: bool = False) -> None:
        """A live run also evicts the processes whose exit record was lost."""
        self._sweep = StaleKeySweep() if is_live else None
        self._processes: dict[int, _PidHistory] = {}
        self._changed: set[int] = set()
        self._exits: deque[tuple[int, int]] = deque()

    def _process(self, pid: int, time: int) -> _PidHistory:
        process = self._processes.get(pid) or self._processes.setdefault(pid, _PidHistory())
        if time > process.changed:
            process.changed = time
        self._changed.add(pid)
        if self._sweep:
            self._sweep.unmark(pid)
        return process

    def image(self, pid: int, time: int) -> Image:
        """The image that `pid` had at `time`; an empty one if the pid is unknown."""
        process = self._processes.get(pid) or _PidHistory()
        return process.images[process.index_at(time)]

    def map(self, record: Mmap, binary: Binary | None) -> Image:
        """Add a mapping, and return the image that it belongs to."""
        if record.start < record.offset and record.path.startswith(KERNEL):
            # Old perf starts the kernel at 0, and gives its true address as the offset.
            length = max(record.start + record.length - record.offset, 0)
            record = replace(record, start=record.offset, length=length)
        process = self._process(record.pid, record.time)
        image = process.images[process.index_at(record.time)]
        image.history.add(Mapping(record, binary))
        return image

    def resolve_remap(self, remap: Remap) -> list[Mmap]:
        """The mmap records that describe the result of an mremap(), the oldest source first.

        There are none if nothing is known of the old range. There can be several, because from
        Linux 6.17 a move that keeps its size may span several mappings.
        """
        old, found = remap.old_address, []
        is_plain_move = remap.offset == NA and remap.length == remap.old_length
        old_end = old + (remap.old_length if is_plain_move else 1)
        for mapping in self.image(remap.pid, remap.time).history.newest_first(remap.time):
            source = mapping.record
            low, high = max(source.start, old), min(mapping.end, old_end)
            if low >= high:
                continue
            start = remap.start + low - old
            length = high - low if is_plain_move else remap.length
            offset = source.offset + low - source.start & NA if remap.offset == NA else remap.offset
            # The kernel names these two by their addresses, so a piece that leaves loses the name.
            has_left = not source.start <= start < mapping.end
            path = "//anon" if has_left and source.path in ("[heap]", "[stack]") else source.path
            moved = replace(source, start=start, length=length, offset=offset, path=path)
            found.append(replace(moved, time=remap.time, pid=remap.pid, tid=remap.tid))
            if (low, high) == (old, old_end):  # It hides all that is older.
                break
        return found[::-1]

    def _start_image(self, process: _PidHistory, time: int, history: MappingHistory) -> None:
        at = process.index_at(time)
        history.own += process.images[at].detach_from(time)
        process.images.insert(at + 1, Image(time, history))
        process.threads.clear()

    def follow(self, record: Comm | Fork | Exit) -> None:
        """Apply a task's fork, exec or exit."""
        process = self._process(record.pid, record.time)
        if isinstance(record, Exit):
            process.threads.discard(record.tid)
            if not process.threads:
                self._exits.append((record.time, record.pid))
            return
        if isinstance(record, Comm) and record.exec:
            self._start_image(process, record.time, MappingHistory([]))
        elif isinstance(record, Fork) and record.pid == record.tid != record.ppid:
            parent = self.image(record.ppid, record.time)
            inherited = (
                parent.history_for_child(record.time)
                if record.copies_mappings
                else MappingHistory([])
            )
            self._start_image(process, record.time, inherited)
        process.threads.add(record.tid)

    def by_image(self, samples: Samples) -> Iterator[tuple[int, Image, Index | slice]]:
        """Split `samples` by process image, and yield each pid and image with its rows."""
        all_times = samples.get("time")
        for pid, rows in groups(samples["pid"]):
            images = (self._processes.get(pid) or _PidHistory()).images
            if (
                len(images) == 1
                or (times := all_times[rows])[times.argmin()] >= images[-1].start_time
            ):
                yield pid, images[-1], rows
            else:
                start_times = np.array([image.start_time for image in images[1:]], np.uint64)
                for at, chosen in groups(np.searchsorted(start_times, times, side="right")):
                    yield pid, images[at], within(rows, chosen)

    def uncovered(self, samples: Samples, column: str) -> Mask:
        """The rows whose address in `column` lies in no known mapping."""
        _, last = time_ranges(samples)
        is_unmapped = np.zeros(len(samples), bool)
        for _, image, rows in self.by_image(samples):
            times = last[rows]
            is_unmapped[rows] = image.view.find(samples[column][rows], times, times) == NONE
        return is_unmapped

    def evict_before(self, time: int) -> None:
        """Evict the mappings, images and processes that no sample from `time` on can need."""
        for pid in list(self._changed):
            process = self._processes[pid]
            del process.images[: process.index_at(time)]
            process.images[0].evict_before(time)
            if process.changed <= time:
                self._changed.remove(pid)
        while self._exits and self._exits[0][0] < time - EXIT_GRACE_NS:
            exited, pid = self._exits.popleft()
            candidate = self._processes.get(pid)
            if (
                candidate
                and not candidate.threads
                and candidate.changed <= exited
                and pid != KERNEL_PID
            ):
                del self._processes[pid]
        for pid in self._sweep.stale(self._processes, time) if self._sweep else ():
            del self._processes[pid]
            self._changed.discard(pid)
