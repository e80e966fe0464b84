"""Finds where the records of a byte stream start, without a Python step for each record.

Each record's size leads to the next record, which is inherently serial. But few other words look
like a record header. So numpy finds all words that do, and checks that each leads to the following
one. Python steps in only where that chain breaks: at a false header, at one of perf's own records,
or at a record whose size is not a multiple of 8.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from memtrace.model.samples import Column, Index
from memtrace.perfdata.format import RECORD_HEADER, CorruptRecording, UserRecordType

_MAX_TYPES = 128  # more than the kernel and perf have between them
_STRIDE = 1 << 15  # words examined at a time, so that temporaries stay in the cache


@dataclass
class RecordRun:
    """Consecutive whole records, each padded to a multiple of 8 bytes."""

    data: bytes | memoryview
    starts: Index  # in words


class RecordBlock:
    """Kernel records and FINISHED_ROUND records, as an array of words with columns of headers."""

    def __init__(self, runs: list[RecordRun], order: str) -> None:
        self.order = order
        self.data = runs[0].data if len(runs) == 1 else b"".join(run.data for run in runs)
        self.words: Column = np.require(np.frombuffer(self.data, order + "u8"), np.uint64, "A")
        self.starts = runs[0].starts
        if len(runs) > 1:
            offsets = np.cumsum([0] + [len(run.data) // 8 for run in runs[:-1]])
            self.starts = np.concatenate([run.starts for run in runs])
            self.starts += np.repeat(offsets, [len(run.starts) for run in runs])
        headers = np.frombuffer(self.data, np.uint64).take(self.starts).view(_header_type(order))
        self.kinds: NDArray[np.uint32] = headers["kind"]
        self.miscs: NDArray[np.uint16] = headers["misc"]
        self.sizes: NDArray[np.uint16] = headers["size"]

    def halves(self, words: Column) -> tuple[Column, Column]:
        """Split words into the two u32 that they were stored as, in the file's order."""
        low, high = words & np.uint64(0xFFFFFFFF), words >> np.uint64(32)
        return (low, high) if self.order == "<" else (high, low)


def _header_type(order: str) -> np.dtype[np.void]:
    return np.dtype([("kind", order + "u4"), ("misc", order + "u2"), ("size", order + "u2")])


class _HeaderChains:
    """The candidate headers of a buffer, among the offsets that equal `shift` modulo 8."""

    def __init__(self, buffer: bytes, shift: int, order: str) -> None:
        words = np.frombuffer(buffer, np.uint64, (len(buffer) - shift) // 8, shift)
        layout = order + RECORD_HEADER
        # In a header, the type is below _MAX_TYPES and the size is a nonzero multiple of 8.
        impossible_bits = struct.pack(layout, (1 << 32) - _MAX_TYPES, 0, 7)
        must_be_zero = np.frombuffer(impossible_bits, np.uint64)[0]
        size = np.frombuffer(struct.pack(layout, 0, 0, 0xFFFF), np.uint64)[0]
        is_candidate = np.empty(len(words), np.bool_)
        for at in range(0, len(words), _STRIDE):
            part = words[at : at + _STRIDE]
            np.logical_and(
                part & must_be_zero == 0, part & size != 0, out=is_candidate[at : at + _STRIDE]
            )
        starts = np.flatnonzero(is_candidate)
        headers = words[starts].view(_header_type(order))
        ends = starts + (headers["size"] >> 3)
        kinds = headers["kind"]
        is_kernel_record = (
            (kinds < UserRecordType.ATTR.value) | (kinds == UserRecordType.FINISHED_ROUND.value)
        ) & (ends <= len(words))
        if not is_kernel_record.all():
            starts, ends = starts[is_kernel_record], ends[is_kernel_record]
        self._starts: Index = starts
        self._ends: Index = ends
        breaks = np.flatnonzero(self._ends[:-1] != self._starts[1:])
        self._chain_ends = np.append(breaks, len(self._starts) - 1)

    def follow(self, word: int) -> tuple[Index, int]:
        """Follow the chain from the header at `word`.

        Returns the start of each record relative to `word`, and their total length, both in words.
        """
        first = self._starts.searchsorted(word)
        last = self._chain_ends[self._chain_ends.searchsorted(first)]
        return self._starts[first : last + 1] - word, int(self._ends[last]) - word


class NotARecord(CorruptRecording):
    """The bytes at the position of the next record are not a valid header."""


class RecordFramer:
    """Cuts a stream of bytes, fed in pieces of any size, into records."""

    def __init__(self, order: str) -> None:
        self._order = order
        self._header = struct.Struct(order + RECORD_HEADER)
        self.rest = b""  # a partial record, which the next piece continues
        self.skip = 0  # the bytes still to come of a payload that follows its record

    def feed(self, buffer: bytes) -> Iterator[RecordRun | bytes]:
        """Yield kernel records as runs, and each of perf's own records as bytes."""
        buffer = self.rest + buffer
        at, view = self.skip, memoryview(buffer)
        chains: dict[int, _HeaderChains] = {}
        while at + 8 <= len(buffer):
            kind, _, size = self._header.unpack_from(buffer, at)
            if size < 8 or kind >= _MAX_TYPES:
                self.rest = buffer[at:]
                raise NotARecord(f"a record has type {kind} and size {size}")
            if at + size > len(buffer):
                break
            if kind >= UserRecordType.ATTR and kind != UserRecordType.FINISHED_ROUND:
                record = buffer[at : at + size]
                size += self._trailing_size(kind, record)
                yield record
            elif size % 8:
                yield RecordRun(buffer[at : at + size] + bytes(-size % 8), np.zeros(1, np.intp))
            else:
                if at % 8 not in chains:
                    chains[at % 8] = _HeaderChains(buffer, at % 8, self._order)
                starts, length = chains[at % 8].follow(at // 8)
                size = 8 * length
                yield RecordRun(view[at : at + size], starts)
            at += size
        self.rest, self.skip = buffer[at:], max(at - len(buffer), 0)

    def _trailing_size(self, kind: int, record: bytes) -> int:
        """The size of the payload that follows a record without being counted in its header."""
        if kind == UserRecordType.TRACING_DATA:
            return int(struct.unpack_from(self._order + "I", record, 8)[0] + 7) & ~7
        if kind == UserRecordType.AUXTRACE:
            return int(struct.unpack_from(self._order + "Q", record, 8)[0])
        return 0
