"""Finding the known bytecode positions nearest to an instruction of a compiled method.

By default HotSpot records a position only where it may have to stop or deoptimize: at calls and at
safepoint polls. A hot loop often has neither. But each of its null, range and type checks leads to
an out-of-line call, an uncommon trap, whose position is that of the checked bytecode. So the checks
are *anchors* too. positions.py searches the bytecode from there.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from iced_x86 import Decoder, Instruction, Mnemonic, OpKind, RegisterExt

from memtrace.runtimes.hotspot.code_cache import NMethod, Position
from memtrace.x86.branches import falls_through, is_call, is_direct_jump, successors

_MAX_DISTANCE = 160  # instructions that a search for an anchor visits
_MAX_RUN = 32
_COPIES = (Mnemonic.MOV, Mnemonic.MOVSXD)
_MAX_TRAP_LENGTH = 48  # instructions, which save the live values, from a check to its call


def is_poll(instruction: Instruction) -> bool:
    """Whether it has the form of a safepoint poll, `test [reg], eax`."""
    is_plain = instruction.op0_kind == OpKind.MEMORY and not instruction.memory_displacement
    return instruction.mnemonic == Mnemonic.TEST and is_plain


class Anchor(NamedTuple):
    """An instruction whose bytecode position is known."""

    instruction: Instruction
    position: Position

    @property
    def is_call(self) -> bool:
        """Whether it is a call that was not inlined. No access is moved across such a call."""
        return is_call(self.instruction)


class AnchoredCode:
    """The instructions of one compiled method, by their offset."""

    def __init__(self, nmethod: NMethod) -> None:
        self.nmethod = nmethod
        self.instructions = {each.ip: each for each in Decoder(64, nmethod.code)}
        self._anchors: dict[int, Anchor | None] = {}

    @cached_property
    def _previous(self) -> dict[int, int]:
        return dict(zip(list(self.instructions)[1:], self.instructions, strict=False))

    @cached_property
    def _jumps_to(self) -> dict[int, list[int]]:
        jumps = defaultdict(list)
        for offset, each in self.instructions.items():
            if target := each.near_branch_target:
                jumps[target].append(offset)
        return jumps

    def anchor_at(self, offset: int) -> Anchor | None:
        """The instruction at an offset, if it is an anchor."""
        if offset not in self._anchors:
            instruction = self.instructions[offset]
            described = self._described_offset(instruction)
            position = None if described is None else self.nmethod.position_at(described)
            self._anchors[offset] = Anchor(instruction, position) if position else None
        return self._anchors[offset]

    def _described_offset(self, instruction: Instruction) -> int | None:
        """The offset that has the scope for an instruction, if there is one."""
        scopes = self.nmethod.scope_offsets
        if instruction.ip in self.nmethod.null_checks:
            return self._trap_after(self.nmethod.null_checks[instruction.ip])
        if is_call(instruction):  # It is described at its return address.
            return instruction.next_ip if instruction.next_ip in scopes else None
        if instruction.is_jcc_short_or_near:
            return self._trap_after(instruction.near_branch_target)
        if instruction.ip in scopes and is_poll(instruction):
            return instruction.ip
        return None

    def _trap_after(self, offset: int) -> int | None:
        """The return address of the call that code reaches from `offset` without any decision."""
        for _ in range(_MAX_TRAP_LENGTH):
            instruction = self.instructions.get(offset)
            if instruction is None or len(following := successors(instruction)) != 1:
                return None
            if is_call(instruction):
                return instruction.next_ip if following[0] in self.nmethod.scope_offsets else None
            offset = following[0]
        return None

    def _predecessors(self, offset: int) -> list[int]:
        jumps = [
            at for at in self._jumps_to.get(offset, ()) if is_direct_jump(self.instructions[at])
        ]
        previous = self._previous.get(offset)
        if previous is not None and falls_through(self.instructions[previous]):
            return [previous, *jumps]
        return jumps

    def _successors(self, offset: int) -> list[int]:
        instruction = self.instructions[offset]
        if instruction.is_jcc_short_or_near and self.anchor_at(offset):
            return [instruction.next_ip]
        return successors(instruction)

    def _search(self, start: int, neighbours: Callable[[int], Iterable[int]]) -> Iterator[Anchor]:
        """The anchors that a breadth-first search meets, the nearest first."""
        pending, seen = deque([start]), {start}
        while pending and len(seen) < _MAX_DISTANCE:
            for offset in neighbours(pending.popleft()):
                if offset in self.instructions and offset not in seen:
                    seen.add(offset)
                    pending.append(offset)
                    if anchor := self.anchor_at(offset):
                        yield anchor

    def before(self, offset: int) -> Anchor | None:
        """The last anchor that runs before an instruction."""
        return next(self._search(offset, self._predecessors), None)

    def after(self, offset: int) -> Anchor | None:
        """The first anchor that runs after an instruction."""
        return next(self._search(offset, self._successors), None)

    def run_before(self, offset: int) -> Iterator[Instruction]:
        """The instructions that lead straight to one, the latest first, back to the last anchor."""
        for _ in range(_MAX_RUN):
            earlier = self._previous.get(offset)
            if earlier is None or not falls_through(self.instructions[earlier]):
                return
            yield self.instructions[earlier]
            if self.anchor_at(offset := earlier):
                return

    def range_check_of(self, access: Instruction) -> Anchor | None:
        """The recent range check of an array access's index, if it has one."""
        index = access.memory_index
        for each in self.run_before(access.ip):
            if RegisterExt.full_register(each.op0_register) == index:
                if each.mnemonic in _COPIES and each.op1_kind == OpKind.REGISTER:
                    index = RegisterExt.full_register(each.op1_register)
                break
        recent = islice(self._search(access.ip, self._predecessors), 4)
        return next((anchor for anchor in recent if self._checked_index(anchor) == index), None)

    def _checked_index(self, anchor: Anchor) -> int:
        """The register that a range check compares with a length; or 0 for another anchor."""
        branch = anchor.instruction
        if branch.mnemonic not in (Mnemonic.JAE, Mnemonic.JBE) or branch.ip not in self._previous:
            return 0
        compare = self.instructions[self._previous[branch.ip]]
        index = compare.op0_register if branch.mnemonic == Mnemonic.JAE else compare.op1_register
        return RegisterExt.full_register(index) if compare.mnemonic == Mnemonic.CMP else 0
