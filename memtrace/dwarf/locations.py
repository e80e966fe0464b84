"""Symbolic evaluation of the DWARF location expressions that say where a variable is.

A debugger evaluates an expression with the registers of a stopped process. There is no such process
here, so the result is a formula: a linear sum of registers, which may then be dereferenced. Any
expression that is more complex than that is ignored.
"""

from collections.abc import Iterator
from typing import NamedTuple

from memtrace.dwarf.constants import DwOp
from memtrace.dwarf.libdw import Operation

# Pseudo-registers, which appear beside DWARF's register numbers in a RegisterSum: the function's
# DW_AT_frame_base, the canonical frame address, the load bias, and the start of the TLS block.
FRAME_BASE, CFA, IMAGE_BASE, TLS_BASE = -1, -2, -3, -4


class RegisterSum(NamedTuple):
    """A constant plus multiples of registers."""

    terms: tuple[tuple[int, int], ...]  # each a register and its factor
    constant: int = 0

    def times(self, factor: int) -> "RegisterSum":
        """This sum, multiplied by a constant."""
        terms = tuple((register, n * factor) for register, n in self.terms)
        return RegisterSum(terms, self.constant * factor)

    def plus(self, other: "RegisterSum") -> "RegisterSum":
        """This sum plus another."""
        return RegisterSum(self.terms + other.terms, self.constant + other.constant)


class VariableLocation(NamedTuple):
    """Dereferencing `sum` `derefs` times gives the variable's bytes from `offset` on.

    So with 0 the sum is the value itself, with 1 it is the variable's address, and with 2 it is the
    address of a pointer to the variable.
    """

    sum: RegisterSum
    derefs: int
    offset: int = 0
    size: int | None = None  # of the piece; None for the whole variable


def _pushed_value(opcode: int, operand: int) -> RegisterSum | None:
    """The result of an operation that takes nothing from the stack."""
    if DwOp.BREG0 <= opcode < DwOp.BREG0 + 32:
        return RegisterSum(((opcode - DwOp.BREG0, 1),), operand)
    if opcode == DwOp.FBREG:
        return RegisterSum(((FRAME_BASE, 1),), operand)
    if DwOp.LIT0 <= opcode < DwOp.LIT0 + 32:
        return RegisterSum((), opcode - DwOp.LIT0)
    if DwOp.CONST1U <= opcode <= DwOp.CONSTS:
        return RegisterSum((), operand)
    if opcode == DwOp.ADDR:
        return RegisterSum(((IMAGE_BASE, 1),), operand)
    return RegisterSum(((CFA, 1),)) if opcode == DwOp.CALL_FRAME_CFA else None


def _binary_result(opcode: int, left: RegisterSum, right: RegisterSum) -> RegisterSum | None:
    if opcode in (DwOp.PLUS, DwOp.MINUS):
        return left.plus(right if opcode == DwOp.PLUS else right.times(-1))
    if opcode == DwOp.MUL and not left.terms:
        return right.times(left.constant)
    if opcode == DwOp.MUL and not right.terms:
        return left.times(right.constant)
    if opcode == DwOp.SHL and not right.terms and 0 <= right.constant < 64:
        return left.times(1 << right.constant)
    return None


def _evaluate(operations: list[Operation]) -> VariableLocation | None:
    """Run an expression that has no pieces. It may dereference only at its end."""
    opcode, operand = operations[0]
    if len(operations) == 1 and (DwOp.REG0 <= opcode < DwOp.REG0 + 32 or opcode == DwOp.REGX):
        register = operand if opcode == DwOp.REGX else opcode - DwOp.REG0
        return VariableLocation(RegisterSum(((register, 1),)), 0)
    derefs, end = 1, len(operations)
    if operations[-1][0] == DwOp.STACK_VALUE:
        derefs, end = 0, end - 1
    if end and operations[end - 1][0] == DwOp.DEREF:
        derefs, end = derefs + 1, end - 1
    stack: list[RegisterSum] = []
    for opcode, operand in operations[:end]:
        result = _pushed_value(opcode, operand)
        if result is None and stack:
            top = stack.pop()
            if opcode == DwOp.PLUS_UCONST:
                result = top.plus(RegisterSum((), operand))
            elif opcode == DwOp.NEG:
                result = top.times(-1)
            elif opcode in (DwOp.FORM_TLS_ADDRESS, DwOp.GNU_PUSH_TLS_ADDRESS):
                result = RegisterSum(((TLS_BASE, 1),), top.constant)
            elif stack:
                result = _binary_result(opcode, stack.pop(), top)
        if result is None:
            return None
        stack.append(result)
    return VariableLocation(stack[0], derefs) if len(stack) == 1 else None


def evaluate_pieces(operations: list[Operation]) -> Iterator[VariableLocation]:
    """The location of the whole variable, or of each DW_OP_piece that is simple enough."""
    start = offset = 0
    for at, (opcode, size) in enumerate(operations):
        if opcode == DwOp.BIT_PIECE:
            return
        if opcode == DwOp.PIECE:
            if at > start and (location := _evaluate(operations[start:at])):
                yield VariableLocation(location.sum, location.derefs, offset, size)
            start, offset = at + 1, offset + size
    if not start and (location := _evaluate(operations)):
        yield location
