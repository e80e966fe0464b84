"""Perf buffers: one mapped ring for each CPU, read in bulk."""

import contextlib
import mmap
import os
import select
import struct
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from memtrace.kernel.barrier import memory_barrier
from memtrace.kernel.perf_event import open_event
from memtrace.model import records
from memtrace.model.attr import SW_BPF_OUTPUT, TYPE_SOFTWARE, Attr, Flag, Sample
from memtrace.model.errors import MemtraceError
from memtrace.model.structs import Struct, Structs

BPF_OUTPUT = Attr(TYPE_SOFTWARE, config=SW_BPF_OUTPUT, sample_period=1, sample_type=Sample.RAW)
_HEADER = struct.Struct("=IHH")
_HEAD, _TAIL = 128, 129  # words of the control page
_RAW_START = 12  # a BPF_OUTPUT sample's payload follows the header and a 32-bit length


def _split_records(data: bytes) -> Iterator[tuple[int, int, bytes]]:
    """Yield the type, misc field and body of each record in `data`."""
    offset = 0
    while offset < len(data):
        kind, misc, size = _HEADER.unpack_from(data, offset)
        yield kind, misc, data[offset + _HEADER.size : offset + size]
        offset += size


class Ring:
    """The buffer of one event."""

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
        self._control = memoryview(self._map).cast("Q")  # whole-word loads and stores

    def read(self) -> bytes:
        """Take every whole record that is waiting."""
        head, tail = self._control[_HEAD], self._control[_TAIL]
        if head == tail:
            return b""
        memory_barrier()  # The records are read after the head that announces them.
        start = mmap.PAGESIZE + tail % self._size
        data = self._map[start : start + head - tail]
        data += self._map[mmap.PAGESIZE : mmap.PAGESIZE + head - tail - len(data)]
        memory_barrier()  # They are copied before the kernel may write over them.
        self._control[_TAIL] = head
        return data

    def samples(self) -> list[bytes]:
        """Consume the pending records, and return the body of each sample among them."""
        return [body for kind, _, body in _split_records(self.read()) if kind == records.SAMPLE]

    def close(self) -> None:
        """Unmap it and close its event."""
        self._control.release()
        self._map.close()
        os.close(self.fd)


class Rings:
    """A ring on each of some CPUs, as near to `size` bytes each as we may lock."""

    def __init__(self, attr: Attr, cpus: Iterable[int], size: int, tid: int = -1) -> None:
        self.by_cpu: dict[int, Ring] = {}
        self._left_over: list[bytes] = []  # from rings that were replaced
        size = max(1 << size.bit_length() - 1, mmap.PAGESIZE)
        while not self._open(attr, cpus, size, tid):
            # Take a quarter, so that the rings that are opened next find room too.
            size //= 4
            if size < mmap.PAGESIZE:
                raise MemtraceError("cannot lock a perf buffer; raise `ulimit -l` or CAP_IPC_LOCK")
        self._attr, self.size, self._tid = attr, size, tid

    def _open(self, attr: Attr, cpus: Iterable[int], size: int, tid: int) -> bool:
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
        """Give a CPU that has come online a new ring. Returns whether that could be done."""
        if old := self.by_cpu.pop(cpu, None):
            self._left_over.append(old.read())
            old.close()
        with contextlib.suppress(OSError):  # It is offline again, or we may lock no more.
            self.by_cpu[cpu] = Ring(self._attr, self._tid, cpu, self.size)
        return cpu in self.by_cpu

    def read(self) -> list[bytes]:
        """Take the whole records that wait in each ring."""
        left_over, self._left_over = self._left_over, []
        return left_over + [ring.read() for ring in self.by_cpu.values()]

    def wake(self, poller: select.poll) -> None:
        """Let `poller` return when a ring is a quarter full."""
        for ring in self.by_cpu.values():
            poller.register(ring.fd, select.POLLIN)

    def records(self) -> Iterator[tuple[int, int, bytes]]:
        """The type, misc and body of each waiting record."""
        for data in self.read():
            yield from _split_records(data)

    def payloads(self) -> Iterator[bytes]:
        """What BPF programs sent, one message at a time, with up to 7 bytes of padding."""
        start = _RAW_START - _HEADER.size
        return (body[start:] for kind, _, body in self.records() if kind == records.SAMPLE)

    def structs(self, message: Struct) -> Structs:
        """What BPF programs sent, where each message is the same struct of 64-bit words."""
        words = message.dtype.itemsize // 8
        size = 8 * words + 16
        runs = [np.empty((0, words), np.uint64)]
        for data in self.read():
            at = 0
            while at < len(data):
                kind, _, length = _HEADER.unpack_from(data, at)
                if kind == records.SAMPLE:  # then so are those after it, up to a LOST record
                    kinds = np.ndarray((len(data) - at) // size, np.uint32, data, at, (size,))
                    count = int(np.argmax(kinds != kind)) or len(kinds)
                    shape, strides = (count, words), (size, 8)
                    runs.append(np.ndarray(shape, np.uint64, data, at + _RAW_START, strides))
                    length = count * size
                at += length
        return np.concatenate(runs).view(message.dtype)[:, 0]

    def close(self) -> None:
        """Close every ring."""
        while self.by_cpu:
            self.by_cpu.popitem()[1].close()
