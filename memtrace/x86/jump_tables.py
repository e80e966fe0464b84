"""Recovering the jump tables of `switch` statements, which give indirect jumps their targets.

Any address that a function takes may be a table. It is accepted as one if its first entries point
at instructions of the same function.
"""

import struct
from collections.abc import Sequence
from itertools import takewhile

from iced_x86 import Instruction, Mnemonic, OpKind

from memtrace.elf.file import Elf

LOOK_BACK = 8  # the most instructions from where a table's address is taken to the jump
_MAX_CASES = 1024


class JumpTables:
    """The tables of one function."""

    def __init__(self, elf: Elf, instructions: Sequence[Instruction]) -> None:
        """`instructions` are those of the whole function, in order of address."""
        self._elf = elf
        self._targets = {each.ip for each in instructions[1:]}
        candidates = sorted({self._address_taken_by(each) for each in instructions} - {0})
        ends = [*candidates[1:], 1 << 64]
        # The targets in each table, by the table's address.
        self.cases = {
            table: cases
            for table, end in zip(candidates, ends, strict=False)
            if (cases := self._read_table(table, end))
        }

    def _address_taken_by(self, instruction: Instruction) -> int:
        """The address in `lea reg, [rip + table]` or `[table + index * 8]`, or else 0."""
        if instruction.mnemonic == Mnemonic.LEA and instruction.is_ip_rel_memory_operand:
            return instruction.memory_displacement
        if self._elf.is_fixed and instruction.memory_index and not instruction.memory_base:
            return instruction.memory_displacement
        return 0

    def _read_table(self, table: int, end: int) -> list[int]:
        """A table holds 32-bit offsets from its own start, or else 64-bit addresses.

        Its length is not recorded, so it ends at the first entry that is no valid target.
        """
        data = self._elf.read(table, min(end - table, 8 * _MAX_CASES))
        if len(data) < 8:
            return []
        if table + struct.unpack_from("<i", data)[0] in self._targets:
            entries = (table + offset for offset in struct.unpack_from(f"<{len(data) // 4}i", data))
        else:
            words = enumerate(struct.iter_unpack("<Q", data[: len(data) & ~7]))
            entries = (word or self._relocated(table + 8 * index) for index, (word,) in words)
        return list(takewhile(self._targets.__contains__, entries))

    def _relocated(self, address: int) -> int:
        relocation = self._elf.relocation(address)
        return (relocation.value or 0) if relocation else 0

    def used_by(self, code: Sequence[Instruction]) -> tuple[int, ...]:
        """The addresses of the tables that the indirect jump at the end of `code` may use.

        That is one table if its address is taken shortly before, and none if the jump looks like a
        tail call. Otherwise the address was hoisted out of a loop, and it may be any of them.
        """
        is_indexed = False
        for instruction in reversed(code):
            if (table := self._address_taken_by(instruction)) in self.cases:
                return (table,)
            if instruction.mnemonic == Mnemonic.POP:  # an epilogue
                return ()
            is_indexed = is_indexed or instruction.memory_index_scale >= 4
        return tuple(self.cases) if is_indexed or code[-1].op0_kind == OpKind.REGISTER else ()
