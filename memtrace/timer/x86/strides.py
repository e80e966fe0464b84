"""How far the addresses of a loop's accesses move each time round."""

from collections.abc import Sequence
from typing import NamedTuple

from iced_x86 import Instruction

from memtrace.timer.recipe import Operation
from memtrace.timer.waiting.shape import IRREGULAR, SOME_STRIDE
from memtrace.timer.x86.symbolic import SymbolicExecutor
from memtrace.timer.x86.values import Atom, SymbolicValue, number
from memtrace.x86 import effects
from memtrace.x86.registers import Register

_EXTENSIONS = (Operation.ZERO_EXTEND, Operation.SIGN_EXTEND)


class Stream(NamedTuple):
    """Accesses at fixed distances from each other have the same Stream."""

    terms: frozenset[tuple[Atom, int]]
    stride: int


def _without_wrapping(value: SymbolicValue, changing: set[Register]) -> SymbolicValue:
    """`value` as it is while no mask cuts it and no integer overflows."""
    result = number(value.constant)
    for atom, factor in value.terms.items():
        kept = SymbolicValue({atom: 1})
        if atom.left and atom.right and atom.operation in (Operation.AND, *_EXTENSIONS):
            if changing.isdisjoint(atom.right.origins):
                kept = _without_wrapping(atom.left, changing)
            elif changing.isdisjoint(atom.left.origins):
                kept = _without_wrapping(atom.right, changing)
        result = result.plus(kept, factor)
    return result


def streams_in(body: Sequence[Instruction]) -> dict[int, Stream]:
    """The Stream of each access, by its instruction's address."""
    executor = SymbolicExecutor(0)
    at_start = dict(executor.registers)
    addresses = {}
    for instruction in body:
        for access in effects.memory_accesses(instruction):
            addresses[instruction.ip] = executor.address(access.operand)
        executor.execute(instruction)
    changing = {name for name, value in at_start.items() if executor.registers[name] != value}

    steps: dict[Atom, SymbolicValue] = {}  # what is added to each register that counts
    for name in changing:
        step = _without_wrapping(executor.registers[name], changing).plus(at_start[name], -1)
        if changing.isdisjoint(step.origins):
            steps[next(iter(at_start[name].terms))] = step

    def stride_of(address: SymbolicValue) -> int:
        moved = number(0)
        for atom, factor in address.terms.items():
            if atom in steps:
                moved = moved.plus(steps[atom], factor)
            elif not changing.isdisjoint(atom.origins):
                return IRREGULAR
        if moved.terms:
            return SOME_STRIDE
        return abs(moved.constant) if abs(moved.constant) < SOME_STRIDE else IRREGULAR

    plain = {at: _without_wrapping(address, changing) for at, address in addresses.items()}
    return {
        at: Stream(frozenset(each.terms.items()), stride_of(each)) for at, each in plain.items()
    }
