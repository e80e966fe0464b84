"""Every process's address spaces over time, built from records."""

import bisect
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from operator import attrgetter

import numpy as np

from memtrace.kernel import tasks
from memtrace.model.records import KERNEL_PID, Comm, Exit, Fork, Mmap, Remap
from memtrace.model.samples import NA, Column, Index, Mask, Samples, groups, within
from memtrace.model.text import KERNEL
from memtrace.process.sweep import StaleKeySweep
from memtrace.symbols.binary import Binary
from memtrace.symbols.image import History, Image, Mapping
from memtrace.symbols.timeline import NONE

AFTERLIFE_NS = 1_000_000_000  # a task runs on in the kernel for a while after its exit record


@dataclass
class _Process:
    images: list[Image] = field(default_factory=lambda: [Image(0)])
    threads: set[int] = field(default_factory=set)
    changed: int = 0  # the time of its latest record

    def position(self, time: int) -> int:
        if time >= self.images[-1].born:
            return len(self.images) - 1
        return max(bisect.bisect(self.images, time, key=attrgetter("born")) - 1, 0)


def times_of(samples: Samples) -> tuple[Column, Column]:
    """When each row began and ended. With no times at all, the latest state holds."""
    first = samples.get("time")
    return first, samples.columns.get("last_time", first)


class AddressSpaces:
    """The kernel's own mappings are those of KERNEL_PID."""

    def __init__(self, is_live: bool = False) -> None:
        """A live run also evicts the processes whose exit record was lost."""
        self._sweep = StaleKeySweep(lambda: [KERNEL_PID, *tasks.all_pids()]) if is_live else None
        self._processes: dict[int, _Process] = {}
        self._changed: set[int] = set()
        self._exits: deque[tuple[int, int]] = deque()

    def _process(self, pid: int, time: int) -> _Process:
        process = self._processes.get(pid) or self._processes.setdefault(pid, _Process())
        if time > process.changed:
            process.changed = time
        self._changed.add(pid)
        if self._sweep:
            self._sweep.unmark(pid)
        return process

    def image(self, pid: int, time: int) -> Image:
        """What `pid` was running at `time`."""
        process = self._processes.get(pid) or _Process()
        return process.images[process.position(time)]

    def map(self, record: Mmap, binary: Binary | None) -> Image:
        """Take in a mapping, and return the image that it belongs to."""
        if record.start < record.offset and record.path.startswith(KERNEL):
            # Old perf starts the kernel at 0, and gives its true address as the offset.
            length = max(record.start + record.length - record.offset, 0)
            record = replace(record, start=record.offset, length=length)
        process = self._process(record.pid, record.time)
        image = process.images[process.position(record.time)]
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

    def _begin(self, process: _Process, time: int, history: History) -> None:
        at = process.position(time)
        history.own += process.images[at].cut(time)
        process.images.insert(at + 1, Image(time, history))
        process.threads.clear()

    def follow(self, record: Comm | Fork | Exit) -> None:
        """Take in a change of a task."""
        process = self._process(record.pid, record.time)
        if isinstance(record, Exit):
            process.threads.discard(record.tid)
            if not process.threads:
                self._exits.append((record.time, record.pid))
            return
        if isinstance(record, Comm) and record.exec:
            self._begin(process, record.time, History([]))
        elif isinstance(record, Fork) and record.pid == record.tid != record.ppid:
            parent = self.image(record.ppid, record.time)
            inherited = parent.bequest(record.time) if record.copies_mappings else History([])
            self._begin(process, record.time, inherited)
        process.threads.add(record.tid)

    def by_image(self, samples: Samples) -> Iterator[tuple[int, Image, Index | slice]]:
        """Each pid and image that `samples` come from, with its rows."""
        all_times = samples.get("time")
        for pid, rows in groups(samples["pid"]):
            images = (self._processes.get(pid) or _Process()).images
            if len(images) == 1 or (times := all_times[rows])[times.argmin()] >= images[-1].born:
                yield pid, images[-1], rows
            else:
                births = np.array([image.born for image in images[1:]], np.uint64)
                for at, chosen in groups(np.searchsorted(births, times, side="right")):
                    yield pid, images[at], within(rows, chosen)

    def uncovered(self, samples: Samples, column: str) -> Mask:
        """The rows whose address in `column` lies in no mapping that we know of."""
        _, last = times_of(samples)
        strays = np.zeros(len(samples), bool)
        for _, image, rows in self.by_image(samples):
            times = last[rows]
            strays[rows] = image.view.find(samples[column][rows], times, times) == NONE
        return strays

    def forget_before(self, time: int) -> None:
        """Drop what no sample from `time` on can need."""
        for pid in list(self._changed):
            process = self._processes[pid]
            del process.images[: process.position(time)]
            process.images[0].forget_before(time)
            if process.changed <= time:
                self._changed.remove(pid)
        while self._exits and self._exits[0][0] < time - AFTERLIFE_NS:
            exited, pid = self._exits.popleft()
            gone = self._processes.get(pid)
            if gone and not gone.threads and gone.changed <= exited and pid != KERNEL_PID:
                del self._processes[pid]
        for pid in self._sweep.stale(self._processes, time) if self._sweep else ():
            del self._processes[pid]
            self._changed.discard(pid)
