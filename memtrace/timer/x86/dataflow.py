"""Which instructions of a loop wait for which, and how long that takes if no load misses."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from iced_x86 import Instruction, Mnemonic

from memtrace.model.perf.datasrc import LOAD, STORE
from memtrace.x86 import effects
from memtrace.x86.effects import DWARF_NUMBER, MemoryAccess
from memtrace.x86.registers import RSP, Register

_ROUNDS = 4  # enough for a value to have come round to every instruction that it feeds
_NAMES = {
    number: name.lower().removeprefix("v")
    for name, number in vars(Mnemonic).items()
    if name.isupper()
}
# Cycles, by how a mnemonic begins. They are about the same on the cores of Intel and of AMD.
_SLOW = {
    ("div", "idiv", "sqrt"): 15,
    ("cvt", "fm", "fnm", "pmul", "pmadd", "aes"): 4,
    ("mul", "imul", "popcnt", "crc32", "bsf", "bsr", "comis", "ucomis", "perm"): 3,
    ("adds", "addp", "subs", "subp", "min", "max"): 3,
}
_LOAD_CYCLES = 4
_LOCKED_CYCLES = 15


class Result(NamedTuple):
    """What is known of a value."""

    ready: int = 0  # the cycle in which it can be used
    loads: frozenset[int] = frozenset()  # the addresses of the loads that it depends on


@dataclass(frozen=True)
class Dataflow:
    """A loop in its steady state. Instructions are named by their addresses."""

    addresses: dict[int, Result]  # of the accesses that do not always go to one place
    conditions: dict[int, Result]  # of the conditional branches
    free_cycles: int  # as in Shape
    fed_cycles: int


def _cycles(instruction: Instruction) -> int:
    name = _NAMES[instruction.mnemonic]
    for beginnings, cycles in _SLOW.items():
        if name.startswith(beginnings):
            return cycles
    return 0 if name.startswith(("mov", "nop")) else 1


def _after(results: Sequence[Result], cycles: int = 0) -> Result:
    ready = max((each.ready for each in results), default=0)
    return Result(ready + cycles, frozenset().union(*(each.loads for each in results)))


class _Step:
    """One instruction. A place is a register, the flags, or a variable in memory."""

    def __init__(self, instruction: Instruction, changing: set[int]) -> None:
        self.instruction = instruction
        read, written = effects.registers_used(instruction)
        self.reads: set[Hashable] = set(read)
        self.writes: set[Hashable] = set(written)
        self.cycles = _cycles(instruction)
        self.moving: list[MemoryAccess] = []
        self.pointers: set[int] = set()
        if instruction.rflags_read:
            self.reads.add(Register.FLAGS)
        if instruction.rflags_modified:
            self.writes.add(Register.FLAGS)
        for access in effects.memory_accesses(instruction):
            operand = access.operand
            pointers = {DWARF_NUMBER[r] for r in (operand.base, operand.index) if r in DWARF_NUMBER}
            if access.is_locked:
                self.cycles += _LOCKED_CYCLES
            if pointers & changing - {RSP}:
                self.moving.append(access)
                self.pointers |= pointers
                continue
            if access.kind & LOAD:
                self.reads.add(operand)
            if access.kind & STORE:
                self.writes.add(operand)
                self.cycles += _LOAD_CYCLES  # until a load can have it back


def _latest(places: dict[Hashable, Result], fed: bool) -> int:
    return max((each.ready for each in places.values() if bool(each.loads) == fed), default=0)


def dataflow_of(body: Sequence[Instruction]) -> Dataflow:
    """Run a loop's instructions in order, on a core that is never short of units."""
    changing = set().union(*(effects.registers_used(each)[1] for each in body))
    steps = [_Step(instruction, changing) for instruction in body]
    places: dict[Hashable, Result] = {}
    addresses, conditions, free, fed = {}, {}, [], []
    for _ in range(_ROUNDS):
        for step in steps:
            at = step.instruction.ip
            inputs = [places.get(place, Result()) for place in step.reads]
            if step.moving:
                addresses[at] = _after([places.get(each, Result()) for each in step.pointers])
                if any(access.kind & LOAD for access in step.moving):
                    inputs.append(_after([addresses[at], Result(0, frozenset([at]))], _LOAD_CYCLES))
            if step.instruction.is_jcc_short_or_near:
                conditions[at] = _after(inputs)
            places |= dict.fromkeys(step.writes, _after(inputs, step.cycles))
        free.append(_latest(places, fed=False))
        fed.append(_latest(places, fed=True))
    return Dataflow(addresses, conditions, max(free[-1] - free[-2], 0), max(fed[-1] - fed[-2], 0))
