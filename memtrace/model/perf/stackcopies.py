"""Copies of user stacks that have yet to be unwound, with the registers to start from.

They come from `perf record --call-graph dwarf` or from the BPF unwinder, and `unwind` walks them.
"""

from dataclasses import dataclass

from memtrace.model.samples import Column, Index

MAX_FRAMES = 127  # the most kernel frames in a stack, and also the most user frames


@dataclass(frozen=True)
class StackCopies:
    """A row for each stack. The copied memory of all of them is in the one array `words`."""

    registers: dict[str, Column]  # by names such as IP, SP and R12
    inner_frames: Column  # codes in RAW_STACKS: the frames already known, including that of IP
    addresses: Column  # the address in the process of each copy's first word
    positions: Index  # the index of that word in `words`
    lengths: Index  # in words
    words: Column

    def __len__(self) -> int:
        return len(self.addresses)

    def take(self, rows: Index | slice) -> "StackCopies":
        """Select some rows. The result shares `words`."""
        registers = {name: column[rows] for name, column in self.registers.items()}
        columns = self.inner_frames[rows], self.addresses[rows]
        return StackCopies(
            registers, *columns, self.positions[rows], self.lengths[rows], self.words
        )
