"""Reads the memory of a running process, without stopping it or attaching to it.

The process chooses what its memory holds and changes it while it is read. So every read has a
bounded size, and whatever is not as expected raises BadMemory.
"""

import os
import struct
import weakref
from typing import Any

from memtrace.kernel.proc import tasks

MAX_READ = 16 << 20
_PAGE = 4096


class BadMemory(Exception):
    """The memory is not mapped, the process has gone, or what was read makes no sense."""


class ProcessMemory:
    """One address space. After an exec, or when the pid is reused, every read fails."""

    def __init__(self, pid: int) -> None:
        """Raises OSError."""
        self._fd = os.open(f"{tasks.folder(pid)}/mem", os.O_RDONLY)
        weakref.finalize(self, os.close, self._fd)

    @property
    def has_ended(self) -> bool:
        """Whether the address space is gone. Reads then return no bytes, instead of failing."""
        try:
            return not os.pread(self._fd, 1, 0)
        except OSError:
            return False

    def read(self, address: int, size: int) -> bytes:
        """Read exactly `size` bytes."""
        if not (0 <= size <= MAX_READ and 0 < address < 1 << 62):
            raise BadMemory
        try:
            data = os.pread(self._fd, size, address)
        except OSError:
            raise BadMemory from None
        if len(data) != size:
            raise BadMemory
        return data

    def unpack(self, layout: str, address: int) -> tuple[Any, ...]:
        """Read values in the format of the struct module."""
        return struct.unpack(layout, self.read(address, struct.calcsize(layout)))

    def u8(self, address: int) -> int:
        """Read a byte."""
        return self.read(address, 1)[0]

    def u16(self, address: int) -> int:
        """Read an unsigned 16-bit integer."""
        return int.from_bytes(self.read(address, 2), "little")

    def u32(self, address: int) -> int:
        """Read an unsigned 32-bit integer."""
        return int.from_bytes(self.read(address, 4), "little")

    def i32(self, address: int) -> int:
        """Read a signed 32-bit integer."""
        return int.from_bytes(self.read(address, 4), "little", signed=True)

    def u64(self, address: int) -> int:
        """Read a pointer, or an unsigned 64-bit integer."""
        return int.from_bytes(self.read(address, 8), "little")

    def string(self, address: int, limit: int = 256) -> str:
        """Read a C string of at most `limit` bytes. The page after its end need not be mapped."""
        data = b""
        while b"\0" not in data:
            if len(data) > limit:
                raise BadMemory
            at = address + len(data)
            data += self.read(at, min(_PAGE - at % _PAGE, limit + 1 - len(data)))
        return data.partition(b"\0")[0].decode(errors="backslashreplace")
