"""The consumer of a BPF ring buffer (BPF_MAP_TYPE_RINGBUF).

Unlike a perf buffer, it is shared by all CPUs, and a program that can sleep or be preempted may
write to it.
"""

import mmap
import struct
from collections.abc import Iterator

from memtrace.kernel.barrier import memory_barrier
from memtrace.kernel.bpf import syscall as bpf

_BUSY, _DISCARDED = 1 << 31, 1 << 30  # flags in the length field of a record's header
_HEADER_SIZE = 8


class RingBuffer:
    """A mapped ring buffer. Its descriptor polls as readable while a message is waiting."""

    def __init__(self, fd: int) -> None:
        self.fd, self._size = fd, bpf.shape_of(fd).entries
        self._consumer = memoryview(mmap.mmap(fd, mmap.PAGESIZE)).cast("Q")
        # The kernel maps the data twice in a row, so that no message wraps around.
        length = mmap.PAGESIZE + 2 * self._size
        self._data = mmap.mmap(fd, length, prot=mmap.PROT_READ, offset=mmap.PAGESIZE)
        self._producer = memoryview(self._data).cast("Q")

    def messages(self) -> Iterator[bytes]:
        """Consume the messages that had been committed when the call began."""
        end = self._producer[0]
        while (position := self._consumer[0]) < end:
            memory_barrier()  # The header must be read after the position that announces it.
            at = mmap.PAGESIZE + position % self._size
            (header,) = struct.unpack_from("=I", self._data, at)
            if header & _BUSY:
                return
            length = header & ~_DISCARDED
            memory_barrier()  # The message must be read after its header.
            message = self._data[at + _HEADER_SIZE : at + _HEADER_SIZE + length]
            self._consumer[0] = position + _HEADER_SIZE + (length + 7 & ~7)
            if not header & _DISCARDED:
                yield message
