"""The basic blocks of a whole function, in reverse postorder and with their dominators."""

import bisect
from collections.abc import Callable
from dataclasses import dataclass, field

from iced_x86 import Instruction, Mnemonic

from memtrace.elf.file import Elf
from memtrace.x86.branches import (
    falls_through,
    is_call,
    is_direct_jump,
    is_indirect_jump,
    is_sequential,
)
from memtrace.x86.cfg import ControlFlowGraph
from memtrace.x86.decode import decode_all
from memtrace.x86.jump_tables import LOOK_BACK, JumpTables

MAX_FUNCTION_BYTES = 256 << 10  # Callers do not analyse longer functions.


@dataclass(eq=False)
class BasicBlock:
    """Instructions that run from first to last. A call does not end a block.

    A block with no instructions is a dispatcher: all indirect jumps through the same tables lead to
    it, and it leads to their cases. This keeps the number of edges linear in an interpreter whose
    every case ends with such a jump.
    """

    instructions: list[Instruction]
    successors: list["BasicBlock"] = field(default_factory=list)
    predecessors: list["BasicBlock"] = field(default_factory=list)
    order: int = -1  # its place in reverse postorder; only a back edge does not lead to a later one
    dominator: "BasicBlock | None" = None  # the immediate dominator

    @property
    def extent(self) -> tuple[int, int]:
        """Its start and end addresses."""
        if not self.instructions:
            return 0, 0
        return self.instructions[0].ip, self.instructions[-1].next_ip


class FunctionGraph(ControlFlowGraph):
    """The control-flow graph of a function, grouped into basic blocks.

    Unlike the edges between instructions, those between blocks follow jump tables, and leave out
    the fall-through of a call that never returns.
    """

    def __init__(
        self,
        elf: Elf,
        ranges: list[tuple[int, int]],
        can_return: Callable[[Instruction], bool],
    ) -> None:
        """`ranges` are the function's addresses, the entry's first. `can_return` takes a call."""
        self._code: list[Instruction] = []
        for start, end in sorted(ranges):
            self._code += decode_all(elf.read, start, end - start)
        super().__init__(self._code)
        self._addresses = [instruction.ip for instruction in self._code]
        transfers = [each for each in self._code if not is_sequential(each)]
        has_tables = any(map(is_indirect_jump, transfers))
        self.jump_tables = JumpTables(elf, self._code if has_tables else [])
        self._block_starting = self._split(ranges, transfers)
        self._starts = sorted(self._block_starting)
        self._link(can_return)
        self.entry = self._block_starting.get(ranges[0][0])
        self.blocks = self._reverse_postorder()
        self._find_dominators()

    def _split(
        self, ranges: list[tuple[int, int]], transfers: list[Instruction]
    ) -> dict[int, BasicBlock]:
        """Start a block at each leader: the target of a jump, or the instruction after one."""
        leaders = {start for start, _ in ranges}.union(*self.jump_tables.cases.values())
        for instruction in transfers:
            if not is_call(instruction):
                leaders.update((instruction.next_ip, instruction.near_branch_target))
        blocks: dict[int, BasicBlock] = {}
        current: list[Instruction] = []
        for address, instruction in zip(self._addresses, self._code, strict=True):
            if address in leaders:
                blocks[address] = BasicBlock(current := [])
            current.append(instruction)
        return blocks

    def _link(self, can_return: Callable[[Instruction], bool]) -> None:
        blocks, cases = self._block_starting, self.jump_tables.cases
        dispatchers: dict[tuple[int, ...], BasicBlock] = {}
        for block in blocks.values():
            # Padding may follow a call that never returns.
            tail = [each for each in block.instructions[-4:] if each.mnemonic != Mnemonic.NOP]
            last = tail[-1] if tail else block.instructions[0]
            if is_indirect_jump(last):
                end = bisect.bisect(self._addresses, last.ip)
                tables = self.jump_tables.used_by(self._code[max(end - LOOK_BACK, 0) : end])
                if tables not in dispatchers:
                    targets = sorted({case for table in tables for case in cases[table]})
                    dispatchers[tables] = BasicBlock([], [blocks[target] for target in targets])
                block.successors = [dispatchers[tables]]
                continue
            targets = [last.near_branch_target] if is_direct_jump(last) else []
            if falls_through(last) and (not is_call(last) or can_return(last)):
                targets.append(block.instructions[-1].next_ip)
            block.successors = [blocks[target] for target in targets if target in blocks]

    def _reverse_postorder(self) -> list[BasicBlock]:
        """Order the blocks by depth-first search from the entry, and fill in their predecessors.

        Blocks that the entry does not reach, such as exception landing pads, come last. Their edges
        back into earlier code are dropped, so that they cannot spoil what is known there.
        """
        ordered: list[BasicBlock] = []
        seen: set[BasicBlock] = set()
        for root in filter(None, (self.entry, *self._block_starting.values())):
            if root in seen:
                continue
            seen.add(root)
            postorder, stack = [], [(root, iter(root.successors))]
            while stack:
                block = next((each for each in stack[-1][1] if each not in seen), None)
                if block:
                    seen.add(block)
                    stack.append((block, iter(block.successors)))
                else:
                    postorder.append(stack.pop()[0])
            first = len(ordered)
            for block in reversed(postorder):
                block.order = len(ordered)
                ordered.append(block)
            for block in ordered[first:]:
                block.successors = [each for each in block.successors if each.order >= first]
                for successor in block.successors:
                    successor.predecessors.append(block)
        return ordered

    def _find_dominators(self) -> None:
        """A block's immediate dominator is the nearest common dominator of its predecessors.

        One pass over the forward edges is exact unless the graph is irreducible, which means that
        some loop has two entries.
        """
        for block in self.blocks:
            earlier = [each for each in block.predecessors if each.order < block.order]
            common = earlier[0] if earlier else None
            for predecessor in earlier[1:]:
                other: BasicBlock | None = predecessor
                while common and other and common is not other:
                    if common.order > other.order:
                        common = common.dominator
                    else:
                        other = other.dominator
            block.dominator = common

    def block_at(self, address: int) -> BasicBlock:
        """The block that contains an address of the function."""
        return self._block_starting[self._starts[bisect.bisect(self._starts, address) - 1]]

    def instruction_before(self, address: int) -> Instruction | None:
        """The instruction that ends at an address."""
        previous = self._code[bisect.bisect_left(self._addresses, address) - 1]
        return previous if previous.next_ip == address else None
