"""Where a variable is, from the operations that libdw decoded."""

from collections.abc import Iterator
from typing import NamedTuple

from memtrace.dwarf.constants import Op
from memtrace.dwarf.libdw import Operation

# These stand beside DWARF's register numbers in a Sum.
FRAME_BASE, CALL_FRAME, IMAGE_BASE, THREAD_BLOCK = -1, -2, -3, -4


class Sum(NamedTuple):
    """A constant plus multiples of registers."""

    terms: tuple[tuple[int, int], ...]  # each a register and its factor
    constant: int = 0

    def times(self, factor: int) -> "Sum":
        """The same, multiplied."""
        return Sum(tuple((name, n * factor) for name, n in self.terms), self.constant * factor)

    def plus(self, other: "Sum") -> "Sum":
        """The sum of both."""
        return Sum(self.terms + other.terms, self.constant + other.constant)


class Location(NamedTuple):
    """`sum`, loaded from `loads` times, is the value of a variable's bytes from `offset` on."""

    sum: Sum
    loads: int
    offset: int = 0
    size: int | None = None  # None if it is the whole variable


def _operand(code: int, number: int) -> Sum | None:
    if Op.BREG0 <= code < Op.BREG0 + 32:
        return Sum(((code - Op.BREG0, 1),), number)
    if code == Op.FBREG:
        return Sum(((FRAME_BASE, 1),), number)
    if Op.LIT0 <= code < Op.LIT0 + 32:
        return Sum((), code - Op.LIT0)
    if Op.CONST1U <= code <= Op.CONSTS:
        return Sum((), number)
    if code == Op.ADDR:
        return Sum(((IMAGE_BASE, 1),), number)
    return Sum(((CALL_FRAME, 1),)) if code == Op.CALL_FRAME_CFA else None


def _combined(code: int, left: Sum, right: Sum) -> Sum | None:
    if code in (Op.PLUS, Op.MINUS):
        return left.plus(right if code == Op.PLUS else right.times(-1))
    if code == Op.MUL and not left.terms:
        return right.times(left.constant)
    if code == Op.MUL and not right.terms:
        return left.times(right.constant)
    if code == Op.SHL and not right.terms and 0 <= right.constant < 64:
        return left.times(1 << right.constant)
    return None


def _evaluate(operations: list[Operation]) -> Location | None:
    """None unless the expression is a sum, which may be loaded from at its end."""
    code, number = operations[0]
    if len(operations) == 1 and (Op.REG0 <= code < Op.REG0 + 32 or code == Op.REGX):
        return Location(Sum(((number if code == Op.REGX else code - Op.REG0, 1),)), 0)
    loads, end = 1, len(operations)
    if operations[-1][0] == Op.STACK_VALUE:
        loads, end = 0, end - 1
    if end and operations[end - 1][0] == Op.DEREF:
        loads, end = loads + 1, end - 1
    stack: list[Sum] = []
    for code, number in operations[:end]:
        result = _operand(code, number)
        if result is None and stack:
            top = stack.pop()
            if code == Op.PLUS_UCONST:
                result = top.plus(Sum((), number))
            elif code == Op.NEG:
                result = top.times(-1)
            elif code in (Op.FORM_TLS_ADDRESS, Op.GNU_PUSH_TLS_ADDRESS):
                result = Sum(((THREAD_BLOCK, 1),), top.constant)
            elif stack:
                result = _combined(code, stack.pop(), top)
        if result is None:
            return None
        stack.append(result)
    return Location(stack[0], loads) if len(stack) == 1 else None


def pieces(operations: list[Operation]) -> Iterator[Location]:
    """The parts of a variable that an expression places simply enough."""
    start = offset = 0
    for at, (code, size) in enumerate(operations):
        if code == Op.BIT_PIECE:
            return
        if code == Op.PIECE:
            if at > start and (location := _evaluate(operations[start:at])):
                yield Location(location.sum, location.loads, offset, size)
            start, offset = at + 1, offset + size
    if not start and (location := _evaluate(operations)):
        yield location
