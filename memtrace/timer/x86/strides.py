"""Induction-variable analysis: how far each address moves per iteration, and for how long.

One iteration is executed symbolically. A register that ends up as its initial value plus something
loop-invariant is an induction variable, and an address that is linear in such variables has a
constant stride. Where the stride or the loop's bound is in a register, as for the columns of a
matrix, the registers of samples that fell in the loop give its value.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from iced_x86 import Instruction, Mnemonic, OpKind

from memtrace.timer.recipe import Operation
from memtrace.timer.waiting.words import IRREGULAR, UNKNOWN_STRIDE
from memtrace.timer.x86.symbolic import SymbolicExecutor
from memtrace.timer.x86.values import Atom, SymbolicValue, number
from memtrace.x86 import effects
from memtrace.x86.decode import signed
from memtrace.x86.registers import Register

RegisterValues = Mapping[Register, int]
_EXTENSIONS = (Operation.ZERO_EXTEND, Operation.SIGN_EXTEND)


class AccessStream(NamedTuple):
    """Accesses that are at constant distances from each other belong to the same stream."""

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


class InductionVariables:
    """The analysis of one loop. Instructions are identified by their addresses."""

    def __init__(
        self, body: Sequence[Instruction], snapshots: Sequence[RegisterValues] = ()
    ) -> None:
        """`snapshots` has the registers of any samples that interrupted this loop."""
        executor = SymbolicExecutor(0)
        initial = dict(executor.registers)
        self._snapshots = snapshots
        self._registers = {next(iter(value.terms)): name for name, value in initial.items()}
        self._tested: list[SymbolicValue] = []  # The loop may end when one of these reaches zero.
        self.raw_addresses: dict[int, SymbolicValue] = {}
        flags_from = None
        for instruction in body:
            for access in effects.memory_accesses(instruction):
                self.raw_addresses[instruction.ip] = executor.address(access.operand)
            executor.execute(instruction)
            if instruction.rflags_modified:
                flags_from = _compared_with_zero(executor, instruction)
            elif instruction.is_jcc_short_or_near and flags_from:
                self._tested.append(flags_from)
        changing = {name for name, value in initial.items() if executor.registers[name] != value}
        self._changing = changing

        self._steps: dict[Atom, SymbolicValue] = {}  # what is added to each induction variable
        for name in changing:
            step = _without_wrapping(executor.registers[name], changing).plus(initial[name], -1)
            if changing.isdisjoint(step.origins):
                self._steps[next(iter(initial[name].terms))] = step

        plain = {at: _without_wrapping(each, changing) for at, each in self.raw_addresses.items()}
        self.addresses = plain  # as linear functions of the induction variables, where possible
        self.streams = {
            at: AccessStream(frozenset(address.terms.items()), self._stride(address))
            for at, address in plain.items()
        }
        self.offsets = {at: address.constant for at, address in plain.items()}  # within a stream

    def step_of(self, value: SymbolicValue) -> SymbolicValue | None:
        """What one iteration adds to a value, or None if that is not always the same."""
        step = number(0)
        for atom, factor in value.terms.items():
            if atom in self._steps:
                step = step.plus(self._steps[atom], factor)
            elif not self._changing.isdisjoint(atom.origins):
                if (inner := self._step_of_product(atom)) is None:
                    return None
                step = step.plus(inner, factor)
        return step

    def _step_of_product(self, atom: Atom) -> SymbolicValue | None:
        """The step of `row * width`, where the compiler has not turned it into an addition."""
        if atom.operation != Operation.MUL or not (atom.left and atom.right):
            return None
        for counter, width in ((atom.left, atom.right), (atom.right, atom.left)):
            step = self.step_of(_without_wrapping(counter, self._changing))
            if step and not step.terms and self.is_fixed(width):
                return number(0).plus(_without_wrapping(width, self._changing), step.constant)
        return None

    def is_fixed(self, value: SymbolicValue) -> bool:
        """Whether a value is the same in every iteration."""
        return self._changing.isdisjoint(value.origins)

    def values_of(self, value: SymbolicValue) -> list[int]:
        """A value in each snapshot. The list is empty unless it is a sum of registers."""
        if not all(atom in self._registers for atom in value.terms):
            return []
        terms = [(self._registers[atom], factor) for atom, factor in value.terms.items()]
        return [
            signed(value.constant + sum(snapshot[name] * factor for name, factor in terms))
            for snapshot in self._snapshots
        ]

    def _stride(self, address: SymbolicValue) -> int:
        if (step := self.step_of(address)) is None:
            return IRREGULAR
        if not step.terms:
            return abs(step.constant) if abs(step.constant) < UNKNOWN_STRIDE else IRREGULAR
        strides = {abs(each) for each in self.values_of(step)}
        return (
            min(strides.pop() or UNKNOWN_STRIDE, UNKNOWN_STRIDE)
            if len(strides) == 1
            else UNKNOWN_STRIDE
        )

    def _trips_by(self, tested: SymbolicValue) -> int | None:
        """The iterations of a loop that ends when a value reaches zero."""
        if (step := self.step_of(tested)) is None:
            return None
        pairs = zip(self.values_of(tested), self.values_of(step), strict=False)
        trips = [-distance // per_iteration for distance, per_iteration in pairs if per_iteration]
        left = [max(each, 0) for each in trips if each >= -1]  # Others have passed the bound.
        # The largest of n uniform values falls short of their limit by a factor of n / (n + 1).
        return (max(left) + 1) * (len(left) + 1) // len(left) if left else None

    def trip_count(self) -> int | None:
        """An estimate of how many times the loop repeats, from how many each snapshot had left.

        A loop over a tile has two bounds, and a checked array adds another. The nearest one counts.
        """
        counts = (self._trips_by(_without_wrapping(each, self._changing)) for each in self._tested)
        return min(filter(None, counts), default=None)


def _compared_with_zero(executor: SymbolicExecutor, last: Instruction) -> SymbolicValue | None:
    """The value that an instruction, which has just run, has set the zero flag from."""
    if last.op0_register not in effects.GPR or effects.has_memory_operand(last):
        return None
    first = executor.registers[effects.GPR[last.op0_register]]
    if last.mnemonic != Mnemonic.CMP:
        return first
    if last.op1_kind == OpKind.REGISTER:
        return first.plus(executor.registers[effects.GPR[last.op1_register]], -1)
    return first.plus(number(last.immediate(1)), -1)
