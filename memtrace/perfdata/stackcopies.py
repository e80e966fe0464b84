"""Buffers the copies of user stacks that `perf record --call-graph dwarf` puts in its samples.

They can be unwound only once the mappings at their time are known, which is after the samples were
put in time order. Until then the `frames` column holds a handle for each copy, instead of the code
of a stack. A handle is a flag bit, the number of the block, and the row within it.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from memtrace.model.groupby import GroupBy, groups
from memtrace.model.perf.attr import Attr, Sample
from memtrace.model.perf.stackcopies import StackCopies
from memtrace.model.samples import NA, Column, Index, distinct_values
from memtrace.model.text import CUT_FRAME, RAW_STACKS

MAX_PENDING = 512 << 20  # bytes of records; past this, stacks are cut after their first user frame
_HANDLE_FLAG, _ROW_BITS = np.uint64(1 << 62), np.uint64(32)
_ABI_64 = 2
# The registers by their bit in sample_regs_user. x86-64 rejects the four unnamed ones.
_REGISTERS = [
    *("AX", "BX", "CX", "DX", "SI", "DI", "BP", "SP", "IP", "FLAGS", "CS", "SS", "", "", "", ""),
    *(f"R{number}" for number in range(8, 16)),
]


def register_names(attr: Attr) -> list[str]:
    """The user registers in an event's samples, in order; empty unless it copies x86-64 stacks."""
    mask, parts = attr.sample_regs_user, Sample.CALLCHAIN | Sample.REGS_USER | Sample.STACK_USER
    names = [name for bit, name in enumerate(_REGISTERS) if mask >> bit & 1]
    is_x86_64 = not mask >> len(_REGISTERS) and all(names) and {"IP", "SP"} <= set(names)
    return names if is_x86_64 and attr.sample_type & parts == parts else []


def _append_user_ip(codes: Column, ips: Column, end: tuple[int, ...] = ()) -> Column:
    """The codes of call chains, each extended by its user ip and then by `end`."""
    by_pair = GroupBy(codes, ips)
    pairs = zip(*(key.tolist() for key in by_pair.keys), strict=True)
    stacks = ((*(() if code == NA else RAW_STACKS[code]), ip, *end) for code, ip in pairs)
    return np.array([RAW_STACKS.code(stack) for stack in stacks], np.uint64)[by_pair.ids]


@dataclass
class _PendingBlock:
    copies: StackCopies
    rows_left: int  # the copies that have not been taken yet


class PendingStackCopies:
    """Keeps each block's copies until `take_copies` has returned all of them."""

    def __init__(self) -> None:
        self._pending: dict[int, _PendingBlock] = {}
        self._numbers = itertools.count()
        self._size = 0

    def hold(
        self, frames: Column, words: Column, attr: Attr, registers_at: Index, stack_at: Index
    ) -> Column:
        """Return `frames`, with a handle wherever a call chain lacks its user frames.

        Each sample's registers and stack start at the given positions in `words`. The caller has
        checked that they lie within their record.
        """
        names = register_names(attr)
        has_user_half = [
            c for c in distinct_values(frames).tolist() if c != NA and RAW_STACKS[c][-1] < 1 << 63
        ]
        is_wanted = (words[registers_at] != 0) & ~np.isin(
            frames, np.array(has_user_half, np.uint64)
        )
        rows = np.flatnonzero(is_wanted)
        ips = words[registers_at[rows] + 1 + names.index("IP")]
        rows, ips = rows[ips != 0], ips[ips != 0]  # A worker of io_uring runs no user code.
        frames = frames.copy()
        fits = (words[registers_at[rows]] == _ABI_64) & (self._size + words.nbytes <= MAX_PENDING)
        frames[rows[~fits]] = _append_user_ip(frames[rows[~fits]], ips[~fits], (CUT_FRAME,))
        rows, ips = rows[fits], ips[fits]
        if not len(rows):
            return frames
        registers = {name: words[registers_at[rows] + at] for at, name in enumerate(names, 1)}
        # The part holds its capacity in bytes, the data, and how many bytes the kernel filled.
        starts = stack_at[rows] + 1
        capacity = np.minimum(words[starts - 1], 1 << 16).astype(np.intp) // 8
        filled = words.take(starts + capacity, mode="clip") // np.uint64(8)
        lengths = np.minimum(filled.astype(np.intp), capacity)
        inner = _append_user_ip(frames[rows], ips)
        copies = StackCopies(registers, inner, registers["SP"], starts, lengths, words)
        number = next(self._numbers)
        self._pending[number] = _PendingBlock(copies, len(rows))
        self._size += words.nbytes
        frames[rows] = (
            _HANDLE_FLAG | np.uint64(number) << _ROW_BITS | np.arange(len(rows), dtype="u8")
        )
        return frames

    def take_copies(self, frames: Column) -> Iterator[tuple[Index, StackCopies]]:
        """Yield the rows of `frames` that hold handles, with their stack copies."""
        rows = np.flatnonzero((frames & _HANDLE_FLAG != 0) & (frames != NA))
        numbers, block_rows = np.divmod(frames[rows] - _HANDLE_FLAG, np.uint64(1) << _ROW_BITS)
        for number, chosen in groups(numbers):
            block = self._pending[number]
            yield rows[chosen], block.copies.take(block_rows[chosen].astype(np.intp))
            block.rows_left -= len(block_rows[chosen])
            if not block.rows_left:
                self._size -= self._pending.pop(number).copies.words.nbytes
