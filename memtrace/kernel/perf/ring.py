"""perf ring buffers, through which the kernel and BPF programs send records to user space.

A buffer is a control page followed by a power-of-two data area. The kernel advances data_head as it
writes, and we advance data_tail to release what we have copied.
"""

import contextlib
import mmap
import os
import select
import struct
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from memtrace.kernel.barrier import memory_barrier
from memtrace.kernel.perf.perf_event import open_event
from memtrace.model.errors import MemtraceError
from memtrace.model.perf import records
from memtrace.model.perf.attr import SW_BPF_OUTPUT, TYPE_SOFTWARE, Attr, Flag, Sample
from memtrace.model.structs import Struct, Structs

BPF_OUTPUT = Attr(TYPE_SOFTWARE, config=SW_BPF_OUTPUT, sample_period=1, sample_type=Sample.RAW)
_HEADER = struct.Struct("=IHH")
_DATA_HEAD, _DATA_TAIL = 128, 129  # indices of 64-bit words in perf_event_mmap_page
_RAW_START = 12  # a BPF_OUTPUT sample's payload follows the header and a 32-bit length


def _split_records(data: bytes) -> Iterator[tuple[int, int, bytes]]:
    """Yield the type, misc field and body of each record in `data`."""
    offset = 0
    while offset < len(data):
        kind, misc, size = _HEADER.unpack_from(data, offset)
        yield kind, misc, data[offset + _HEADER.size : offset + size]
        offset += size


class Ring:
    """A perf event with its mapped ring buffer.

    Here `attr.wakeup_events` is the number of bytes at which poll() wakes. The default is a quarter
    of the buffer.
    """

    def __init__(self, attr: Attr, tid: int, cpu: int, size: int, leader: int = -1) -> None:
        watermark = attr.wakeup_events or size // 4
        attr = replace(attr, flags=attr.flags | Flag.WATERMARK, wakeup_events=watermark)
        self.fd = open_event(attr, tid, cpu, leader)
        try:
            self._map = mmap.mmap(self.fd, mmap.PAGESIZE + size)
        except OSError:
            os.close(self.fd)
            raise
        self._size = size
        self._control = memoryview(self._map).cast("Q")  # for atomic 64-bit loads and stores

    @property
    def pending_bytes(self) -> int:
        """The size of the records that have not been read."""
        return self._control[_DATA_HEAD] - self._control[_DATA_TAIL]

    def read(self) -> bytes:
        """Consume and return all pending records."""
        head, tail = self._control[_DATA_HEAD], self._control[_DATA_TAIL]
        if head == tail:
            return b""
        memory_barrier()  # Read the records only after data_head, which publishes them.
        start = mmap.PAGESIZE + tail % self._size
        data = self._map[start : start + head - tail]
        data += self._map[mmap.PAGESIZE : mmap.PAGESIZE + head - tail - len(data)]
        memory_barrier()  # Finish copying before the kernel may overwrite them.
        self._control[_DATA_TAIL] = head
        return data

    def samples(self) -> list[bytes]:
        """Consume the pending records, and return the body of each sample among them."""
        return [body for kind, _, body in _split_records(self.read()) if kind == records.SAMPLE]

    def close(self) -> None:
        """Unmap the buffer and close the event."""
        self._control.release()
        self._map.close()
        os.close(self.fd)


class Rings:
    """One ring buffer on each of `cpus`, of `size` bytes, or less if RLIMIT_MEMLOCK requires."""

    def __init__(self, attr: Attr, cpus: Iterable[int], size: int, tid: int = -1) -> None:
        self.by_cpu: dict[int, Ring] = {}
        self._unread: list[bytes] = []  # data from rings that were replaced
        size = max(1 << size.bit_length() - 1, mmap.PAGESIZE)
        while not self._open(attr, cpus, size, tid):
            # Shrink to a quarter, so that rings that are opened later also fit under the limit.
            size //= 4
            if size < mmap.PAGESIZE:
                raise MemtraceError("cannot lock a perf buffer; raise `ulimit -l` or CAP_IPC_LOCK")
        self._attr, self.size, self._tid = attr, size, tid

    def _open(self, attr: Attr, cpus: Iterable[int], size: int, tid: int) -> bool:
        """Open all the rings. Returns False, with none open, if that much cannot be locked."""
        try:
            for cpu in cpus:
                self.by_cpu[cpu] = Ring(attr, tid, cpu, size)
        except OSError as error:
            self.close()
            if isinstance(error, PermissionError):
                return False
            raise
        return True

    def renew(self, cpu: int) -> bool:
        """Replace the ring of a CPU that has come online. Returns whether that succeeded."""
        if old := self.by_cpu.pop(cpu, None):
            self._unread.append(old.read())
            old.close()
        with contextlib.suppress(OSError):  # The CPU is offline again, or no more can be locked.
            self.by_cpu[cpu] = Ring(self._attr, self._tid, cpu, self.size)
        return cpu in self.by_cpu

    @property
    def pending_bytes(self) -> int:
        """The size of the records that have not been read, in all the rings."""
        return sum(map(len, self._unread)) + sum(r.pending_bytes for r in self.by_cpu.values())

    def read(self) -> list[bytes]:
        """Consume and return the pending records of each ring."""
        unread, self._unread = self._unread, []
        return unread + [ring.read() for ring in self.by_cpu.values()]

    def wake(self, poller: select.poll) -> None:
        """Register the rings with `poller`, which then wakes when one reaches its watermark."""
        for ring in self.by_cpu.values():
            poller.register(ring.fd, select.POLLIN)

    def records(self) -> Iterator[tuple[int, int, bytes]]:
        """Consume the pending records, and yield the type, misc field and body of each."""
        for data in self.read():
            yield from _split_records(data)

    def payloads(self) -> Iterator[bytes]:
        """Yield each message that a BPF program submitted, with up to 7 bytes of padding."""
        start = _RAW_START - _HEADER.size
        return (body[start:] for kind, _, body in self.records() if kind == records.SAMPLE)

    def structs(self, message: Struct) -> Structs:
        """Consume messages that are all the same struct of 64-bit words, as one array.

        Such records have a fixed size, so each run of them is read as one strided numpy view.
        """
        words = message.dtype.itemsize // 8
        size = 8 * words + 16
        runs = [np.empty((0, words), np.uint64)]
        for data in self.read():
            offset = 0
            while offset < len(data):
                kind, _, length = _HEADER.unpack_from(data, offset)
                if kind == records.SAMPLE:  # Samples follow up to the next PERF_RECORD_LOST.
                    kinds = np.ndarray(
                        (len(data) - offset) // size, np.uint32, data, offset, (size,)
                    )
                    count = int(np.argmax(kinds != kind)) or len(kinds)
                    shape, strides = (count, words), (size, 8)
                    runs.append(np.ndarray(shape, np.uint64, data, offset + _RAW_START, strides))
                    length = count * size
                offset += length
        return np.concatenate(runs).view(message.dtype)[:, 0]

    def close(self) -> None:
        """Close every ring."""
        while self.by_cpu:
            self.by_cpu.popitem()[1].close()
