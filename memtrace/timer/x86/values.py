"""The value domain of the timer's symbolic execution, and its compilation into recipe steps.

A value is a linear combination of atoms. An atom is a register's initial content, an unknown
result, or a non-linear operation on two values. `compile_steps` solves the inverse problem: given
what each register holds at the sample, it finds steps that compute some earlier value from them.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from memtrace.timer.recipe import MAX_STEPS, Operation, RecipeStep
from memtrace.x86.decode import signed
from memtrace.x86.registers import PT_REGS_SLOT, Register

_NO_REGISTERS = frozenset[Register]()
_COMMUTATIVE = (Operation.MUL, Operation.AND, Operation.OR, Operation.XOR)


@dataclass(eq=False)
class Atom:
    """A term that is not a sum: `left operation right`, or opaque if it has no operation."""

    origins: frozenset[Register]  # the registers on whose initial contents it depends
    operation: Operation | None = None
    left: "SymbolicValue | None" = None
    right: "SymbolicValue | None" = None
    bits: int = 64  # All higher bits are known to be zero.


class SymbolicValue(NamedTuple):
    """A constant plus multiples of atoms, modulo 2**64."""

    terms: Mapping[Atom, int]
    constant: int = 0

    def plus(self, other: "SymbolicValue", times: int = 1) -> "SymbolicValue":
        """self + other * times."""
        if not other.terms:
            return SymbolicValue(self.terms, signed(self.constant + other.constant * times))
        terms = dict(self.terms)
        for atom, factor in other.terms.items():
            terms[atom] = signed(terms.get(atom, 0) + factor * times)
            if not terms[atom]:
                del terms[atom]
        return SymbolicValue(terms, signed(self.constant + other.constant * times))

    @property
    def origins(self) -> frozenset[Register]:
        """The registers on whose initial contents it depends."""
        return _NO_REGISTERS.union(*[atom.origins for atom in self.terms])

    @property
    def bits(self) -> int:
        """An upper bound on its width: all higher bits are known to be zero."""
        if not self.terms and self.constant >= 0:
            return self.constant.bit_length()
        if self.constant or list(self.terms.values()) != [1]:
            return 64
        return next(iter(self.terms)).bits


RegisterFile = Mapping[Register, SymbolicValue]
ZERO_VALUE = SymbolicValue({})


def number(constant: int) -> SymbolicValue:
    """A constant."""
    return SymbolicValue({}, signed(constant))


def opaque(origins: frozenset[Register]) -> SymbolicValue:
    """A value that cannot be recomputed. A recipe can use it only while a register holds it."""
    return SymbolicValue({Atom(origins): 1})


def combine(
    operation: Operation, left: SymbolicValue, right: SymbolicValue, bits: int = 64
) -> SymbolicValue:
    """The result of a non-linear operation."""
    return SymbolicValue({Atom(left.origins | right.origins, operation, left, right, bits): 1})


def truncate(value: SymbolicValue, bits: int) -> SymbolicValue:
    """The low bits of a value, zero-extended."""
    if bits >= value.bits:
        return value
    if not value.terms:
        return number(value.constant % (1 << bits))
    return combine(Operation.ZERO_EXTEND, value, number(64 - bits), bits)


def _subtract_registers(
    value: SymbolicValue, registers: RegisterFile
) -> tuple[list[RecipeStep], SymbolicValue]:
    """Split a value into steps that add multiples of registers, and a remainder."""
    additions = []
    for register, content in registers.items():
        if not value.terms:
            break
        atom, factor = next(iter(content.terms.items()))
        scale = value.terms.get(atom, 0) // factor
        if scale and all(value.terms.get(a) == f * scale for a, f in content.terms.items()):
            additions.append(RecipeStep(Operation.ADD, PT_REGS_SLOT[register], scale))
            value = value.plus(content, -scale)
    return additions, value


def _compile_atom(atom: Atom, registers: RegisterFile) -> list[RecipeStep] | None:
    """Steps that compute one operand into the accumulator, and then apply the other to it."""
    if atom.operation is None or atom.left is None or atom.right is None:
        return None
    orders = [(atom.left, atom.right), (atom.right, atom.left)]
    for left, right in orders if atom.operation in _COMMUTATIVE else orders[:1]:
        operand, rest = _subtract_registers(right, registers)
        # The operand of a step has room for one register and a constant.
        if len(operand) <= 1 and not rest.terms and (steps := _compile(left, registers)):
            _, register, scale, _ = operand[0] if operand else RecipeStep(Operation.ADD)
            return [*steps, RecipeStep(atom.operation, register, scale, rest.constant)]
    return None


def _compile(value: SymbolicValue, registers: RegisterFile) -> list[RecipeStep] | None:
    """A recipe has one accumulator, so it can recompute at most one atom that no register holds."""
    additions, rest = _subtract_registers(value, registers)
    if len(rest.terms) > 1:
        return None
    steps: list[RecipeStep] = []
    for atom, factor in rest.terms.items():
        if not (compiled := _compile_atom(atom, registers)):
            return None
        steps = compiled if factor == 1 else [*compiled, RecipeStep(Operation.MUL, constant=factor)]
    constant = rest.constant
    if not steps and not RecipeStep(Operation.ADD, constant=constant).fits:
        # A step's constant has 32 bits, so that of a `movabs` is built from two parts.
        high, constant = divmod(constant, 1 << 30)
        steps = [
            RecipeStep(Operation.ADD, constant=high),
            RecipeStep(Operation.MUL, constant=1 << 30),
        ]
    if additions:
        return [*steps, *additions[:-1], additions[-1]._replace(constant=constant)]
    if constant or not steps:
        steps.append(RecipeStep(Operation.ADD, constant=constant))
    return steps


def compile_steps(value: SymbolicValue, registers: RegisterFile) -> tuple[RecipeStep, ...]:
    """Steps that compute `value` from registers with these contents, or none if no recipe can."""
    # The search is greedy, so it first tries the registers that account for the most terms.
    longest_first = sorted(registers.items(), key=lambda pair: -len(pair[1].terms))
    steps = _compile(value, {name: content for name, content in longest_first if content.terms})
    if steps and len(steps) <= MAX_STEPS and all(step.fits for step in steps):
        return tuple(steps)
    return ()
