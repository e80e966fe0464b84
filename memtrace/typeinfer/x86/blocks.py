"""Deleted once its importers use memtrace.x86.blocks."""

from iced_x86 import Instruction

from memtrace.x86.blocks import MAX_FUNCTION_BYTES, BasicBlock, FunctionGraph

MAX_FUNCTION = MAX_FUNCTION_BYTES
Block = BasicBlock


class Graph(FunctionGraph):
    @property
    def tables(self) -> dict[int, list[int]]:
        return self.jump_tables.cases

    def instruction_at(self, address: int) -> Instruction | None:
        return self.instructions.get(address)
