"""The control-flow graph (CFG) of some decoded code, with a node for each instruction.

The code is a function or a window of bytes; see `decode`. `blocks` extends the graph with basic
blocks and dominators, and `loops` finds loops in it.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable
from functools import cached_property, lru_cache
from typing import NamedTuple, TypeVar

from iced_x86 import FlowControl, Instruction, Mnemonic

from memtrace.x86.branches import (
    falls_through,
    is_direct_jump,
    is_indirect_jump,
    is_return,
    runs_other_code,
    successors,
)
from memtrace.x86.decode import MAX_INSTRUCTION_BYTES, decode_window

StateT = TypeVar("StateT")
_NEXT = FlowControl.NEXT


class FlowEdge(NamedTuple):
    """An edge into an instruction."""

    source: Instruction
    is_taken: bool  # whether `source` jumps here, as opposed to falling through


class ControlFlowGraph:
    """Instructions by their address, and the edges between them. A call has no edge to its callee.

    Edges are computed when they are asked for, since most callers look at only a few.
    """

    def __init__(self, instructions: Iterable[Instruction]) -> None:
        """`instructions` are in order of address."""
        self.instructions = {instruction.ip: instruction for instruction in instructions}
        self._incoming: dict[int, list[FlowEdge]] = {}
        self._outgoing: dict[int, list[int]] = {}

    @cached_property
    def _branches(self) -> list[Instruction]:
        """The instructions that are not sequential."""
        return [each for each in self.instructions.values() if each.flow_control != _NEXT]

    @cached_property
    def _jumps_to(self) -> dict[int, list[Instruction]]:
        jumps: dict[int, list[Instruction]] = {}
        for jump in filter(is_direct_jump, self._branches):
            jumps.setdefault(jump.near_branch_target, []).append(jump)
        return jumps

    @cached_property
    def _padding(self) -> set[int]:
        """The `nop`s that align code after a jump or a return, and never run.

        An edge from them would make the aligned instruction look like a join point.
        """
        padding = set()
        for branch in self._branches:
            address = branch.next_ip
            while (nop := self.instructions.get(address)) and nop.mnemonic == Mnemonic.NOP:
                is_reached = any(jump.ip < address for jump in self._jumps_to.get(address, ()))
                if is_reached or falls_through(branch):
                    break
                padding.add(address)
                address = nop.next_ip
        return padding

    def _is_padding(self, instruction: Instruction) -> bool:
        return instruction.mnemonic == Mnemonic.NOP and instruction.ip in self._padding

    def edges_into(self, address: int) -> list[FlowEdge]:
        """The edges into an address. One from the instruction just before it comes first."""
        if address not in self._incoming:
            nearby = map(self.instructions.get, range(address - MAX_INSTRUCTION_BYTES, address))
            edges = [
                FlowEdge(each, False)
                for each in nearby
                if each is not None and each.next_ip == address
                if falls_through(each) and not self._is_padding(each)
            ]
            edges += [FlowEdge(jump, True) for jump in self._jumps_to.get(address, ())]
            self._incoming[address] = edges
        return self._incoming[address]

    def run_before(self, instruction: Instruction, limit: int) -> list[Instruction]:
        """Up to `limit` instructions that must have run just before this one, oldest first.

        The search backwards stops at a join point or a call.
        """
        run: list[Instruction] = []
        while len(run) < limit and len(edges := self.edges_into(instruction.ip)) == 1:
            instruction = edges[0].source
            if runs_other_code(instruction):
                break
            run.append(instruction)
        return run[::-1]

    def _edges_from(self, address: int) -> list[int]:
        if address not in self._outgoing:
            instruction = self.instructions.get(address)
            can_run = instruction is not None and not self._is_padding(instruction)
            self._outgoing[address] = successors(self.instructions[address]) if can_run else []
        return self._outgoing[address]

    def shortest_path(self, start: int, end: int, limit: float = math.inf) -> list[Instruction]:
        """The instructions from `start` to `end`, both included, or none if over `limit`."""
        came_from, queue = {start: start}, deque([(start, 1)])
        while queue and end not in came_from:
            address, length = queue.popleft()
            for target in self._edges_from(address) if length < limit else ():
                if target not in came_from:
                    came_from[target] = address
                    queue.append((target, length + 1))
        if end not in came_from:
            return []
        addresses = [end]
        while addresses[-1] != start:
            addresses.append(came_from[addresses[-1]])
        return [self.instructions[address] for address in reversed(addresses)]

    def returns(self) -> list[Instruction]:
        """The `ret` instructions."""
        return list(filter(is_return, self.instructions.values()))

    def may_be_tail_call(self, instruction: Instruction) -> bool:
        """Whether it is a direct jump out of this code, or any indirect jump."""
        if is_direct_jump(instruction):
            return instruction.near_branch_target not in self.instructions
        return is_indirect_jump(instruction)

    def tail_calls(self) -> list[Instruction]:
        """The direct jumps out of this code: to another function, or to a cold part of this one."""
        jumps = filter(is_direct_jump, self.instructions.values())
        return list(filter(self.may_be_tail_call, jumps))

    def solve_forward(
        self,
        entry: int,
        initial: StateT,
        transfer: Callable[[StateT, Instruction], StateT],
        join: Callable[[StateT, StateT], StateT],
        max_steps: int,
    ) -> dict[int, StateT] | None:
        """Solve a forward dataflow problem with a worklist, lowest address first.

        `transfer` gives the state after an instruction, and `join` merges a known state with a new
        one. Neither may modify its arguments. Returns the state before each instruction that was
        reached, or None if there is no fixed point after `max_steps` instructions.
        """
        states = {entry: initial} if entry in self.instructions else {}
        worklist = set(states)
        for _ in range(max_steps):
            if not worklist:
                break
            worklist.remove(address := min(worklist))
            instruction = self.instructions[address]
            after = transfer(states[address], instruction)
            for target in filter(self.instructions.__contains__, successors(instruction)):
                merged = join(states[target], after) if target in states else after
                if merged != states.get(target):
                    states[target] = merged
                    worklist.add(target)
        return None if worklist else states


@lru_cache(16)
def graph_of_window(window: bytes, anchor: int) -> ControlFlowGraph:
    """The graph of what `decode_window` finds. The analyses of one access share it."""
    return ControlFlowGraph(decode_window(window, anchor))
