"""Parses a jitdump file, in which a JIT compiler logs each piece of code with a timestamp.

The format is described in perf's Documentation/jitdump-specification.txt.
"""

import os
import struct
from array import array
from collections.abc import Iterator

import numpy as np

from memtrace.elf.headers import string_at
from memtrace.files.untrusted import File
from memtrace.model.samples import NA, Column, Index
from memtrace.symbolize.jit.code_index import MAX_ENTRIES, JitCodeIndex

MAX_SIZE = 2 << 30
_BYTE_ORDERS = {b"DTiJ": "<", b"JiTD": ">"}
_HEADER_SIZE, _PREFIX_SIZE = 40, 16
_LOAD, _MOVE, _CLOSE = 0, 1, 3
# The offset of the name in a load record, and the size of a move record.
_NAME_AT, _MOVE_SIZE = 56, 64
_CYCLE_COUNTER = 1  # a header flag: timestamps are from the CPU, not CLOCK_MONOTONIC
_WINDOW = 256 << 10


class JitDump(JitCodeIndex):
    """A jitdump file, parsed incrementally as it grows. Names are read only when needed."""

    def __init__(self, file: File, monotonic_offset: int | None, uncertainty: int = 0) -> None:
        """Add `monotonic_offset` to a timestamp to get a sample time, within `uncertainty`."""
        super().__init__()
        self.file, self._monotonic_offset = file, monotonic_offset
        self._uncertainty = np.uint64(uncertainty)
        self.size = 0  # the bytes parsed so far, which end with a whole record
        self.is_too_large = False
        self.flushed_until = 0  # the runtime may still have later records in its buffer
        self._byte_order = ""
        self._names_at = array("Q")
        self._indexes = array("Q")  # each entry's code_index, by which a move record refers to it

    def _names(self, numbers: list[int]) -> list[str]:
        offsets = (self._names_at[number] for number in numbers)
        return [os.fsdecode(string_at(self.file.read(at, 4096), 0)) for at in offsets]

    def _possibly_written(self, times: Column) -> Index:
        if not self.is_timed:
            return np.full(len(times), self.count)
        return self.written.at(times + np.minimum(2 * self._uncertainty, ~times))

    def _read_header(self) -> None:
        header = self.file.read(0, _HEADER_SIZE)
        if len(header) == _HEADER_SIZE and header[:4] in _BYTE_ORDERS:
            self._byte_order = _BYTE_ORDERS[header[:4]]
            size, flags = struct.unpack(self._byte_order + "8xI20xQ", header)
            self.size = max(size, _HEADER_SIZE)
            self.is_timed = self._monotonic_offset is not None and not flags & _CYCLE_COUNTER

    def _records(self) -> Iterator[tuple[int, int, bytes]]:
        """Yield the type, time and first bytes of each new record, with `size` at its offset."""
        end, window, window_at = self.file.size, b"", 0
        self.is_too_large |= end > MAX_SIZE
        while self.size + _PREFIX_SIZE <= end and not self.is_too_large:
            if self.size + _MOVE_SIZE > window_at + len(window):
                window, window_at = self.file.read(self.size, _WINDOW), self.size
            head = window[self.size - window_at : self.size - window_at + _MOVE_SIZE]
            kind, size, time = struct.unpack_from(self._byte_order + "IIQ", head.ljust(16, b"\0"))
            if size < _PREFIX_SIZE or self.size + size > end:
                return
            yield kind, time, head[:size]
            self.size += size

    def update(self) -> None:
        """Parse the records that were appended since the last call."""
        if not self._byte_order:
            self._read_header()
        starts, sizes, times = array("Q"), array("Q"), array("Q")
        names_by_index: dict[int, int] = {}
        indexed = 0
        for kind, logged, head in self._records() if self._byte_order else ():
            time = min(max(logged + (self._monotonic_offset or 0), 0), NA >> 1)
            self.flushed_until = NA if kind == _CLOSE else max(self.flushed_until, time)
            if kind == _LOAD and len(head) > _NAME_AT:
                start, size, index = struct.unpack_from(self._byte_order + "32xQQQ", head)
                name_at = self.size + _NAME_AT
            elif kind == _MOVE and len(head) == _MOVE_SIZE:
                start, size, index = struct.unpack_from(self._byte_order + "40xQQQ", head)
                unindexed = (self._indexes[indexed:], self._names_at[indexed:])
                names_by_index.update(zip(*unindexed, strict=True))
                indexed = len(self._indexes)
                if not (name_at := names_by_index.get(index, 0)):
                    continue
            else:
                continue
            starts.append(start)
            sizes.append(size)
            times.append(time)
            self._names_at.append(name_at)
            self._indexes.append(index)
            self.is_too_large = len(self._indexes) >= MAX_ENTRIES - 1
        counts = np.arange(len(starts)) + self.count + 1
        self._add(np.frombuffer(starts, np.uint64), np.frombuffer(sizes, np.uint64))
        if self.is_timed:
            self.written.add(np.frombuffer(times, np.uint64) + self._uncertainty, counts)
