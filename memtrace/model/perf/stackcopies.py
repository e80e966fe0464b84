"""User stacks that have yet to be unwound: registers, and the memory above the stack pointer."""

from dataclasses import dataclass

from memtrace.model.samples import Column, Index

MAX_FRAMES = 127  # that are looked for in the kernel, and as many in user code


@dataclass(frozen=True)
class StackCopies:
    """A row for each stack. They all keep their contents in `words`."""

    registers: dict[str, Column]  # by names such as IP, SP and R12
    inner_frames: Column  # codes in text.FRAMES: the frames up to and with that of IP
    addresses: Column  # where the first word was in the process
    positions: Index  # and where it is in `words`
    lengths: Index  # in words
    words: Column

    def __len__(self) -> int:
        return len(self.addresses)

    def take(self, rows: Index | slice) -> "StackCopies":
        """Some of the stacks."""
        registers = {name: column[rows] for name, column in self.registers.items()}
        columns = self.inner_frames[rows], self.addresses[rows]
        return StackCopies(
            registers, *columns, self.positions[rows], self.lengths[rows], self.words
        )
