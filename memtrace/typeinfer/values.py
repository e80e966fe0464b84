"""The value domain of type inference: linear combinations of symbolic terms.

The address of `items[i].price` becomes `items + 24 * i + 8`. Keeping the terms apart separates the
base pointer, whose type can be looked up, from the stride and the offset, which select a member.
Each term records how the program produced it, since that is where a pointer's type comes from.
"""

from itertools import count
from typing import NamedTuple

_serials = count()


class Term:
    """A quantity that is not a sum of others. Subclasses record where it came from."""

    __slots__ = ("serial",)
    multiple = 1  # The quantity is known to be a multiple of this.

    def __init__(self) -> None:
        self.serial = next(_serials)

    def __repr__(self) -> str:
        return f"{type(self).__name__}{self.serial}"


class IntegerTerm(Term):
    """A term that cannot be a pointer, for example because it is narrower than 64 bits."""

    __slots__ = ()


class Iteration(IntegerTerm):
    """The number of a loop's iteration, or of the branch that was taken, counted from 0."""

    __slots__ = ("skipped",)

    def __init__(self, skipped: float = 0) -> None:
        """`skipped` is the loop's first index, which is already part of the value's constant."""
        super().__init__()
        self.skipped = skipped


class AlignedTerm(Term):
    """A value whose low bits were cleared by the `and` at `ip`."""

    __slots__ = ("ip", "multiple", "value")

    def __init__(self, value: "LinearValue", ip: int, multiple: int) -> None:
        super().__init__()
        self.value, self.ip, self.multiple = value, ip, multiple

    @property
    def stays_near(self) -> bool:
        """Whether at most the tag bits of a pointer were cleared, so it is in the same object."""
        return self.multiple <= 8


class LoadedTerm(Term):
    """The word that the instruction at `ip` read from `address`."""

    __slots__ = ("address", "ip")

    def __init__(self, address: "LinearValue", ip: int) -> None:
        super().__init__()
        self.address, self.ip = address, ip


class ReturnValue(Term):
    """Word 0 (RAX) or word 1 (RDX) of the result of the call at `ip`."""

    __slots__ = ("ip", "word")

    def __init__(self, ip: int, word: int) -> None:
        super().__init__()
        self.ip, self.word = ip, word


class EntryValue(Term):
    """The content of a register on entry to the function."""

    __slots__ = ("register",)

    def __init__(self, register: int) -> None:
        super().__init__()
        self.register = register


class ExternalAddress(Term):
    """The address of a variable that another binary defines."""

    __slots__ = ("symbol",)

    def __init__(self, symbol: str) -> None:
        super().__init__()
        self.symbol = symbol


class Phi(Term):
    """A phi function, as in SSA form: one of several values, depending on the path taken.

    Each input has the address of the last instruction on its path.
    """

    __slots__ = ("inputs",)

    def __init__(self, inputs: list[tuple["LinearValue", int]]) -> None:
        super().__init__()
        self.inputs = inputs


def _serial(scaled: tuple[Term, int]) -> int:
    return scaled[0].serial


class LinearValue(NamedTuple):
    """A constant plus multiples of terms. The terms are in order of creation, so sums compare."""

    terms: tuple[tuple[Term, int], ...]
    constant: int = 0

    def shifted(self, distance: int) -> "LinearValue":
        """self + distance."""
        return LinearValue(self.terms, self.constant + distance) if distance else self

    def times(self, factor: int) -> "LinearValue":
        """self * factor."""
        if factor == 1:
            return self
        terms = tuple([(term, n * factor) for term, n in self.terms]) if factor else ()
        return LinearValue(terms, self.constant * factor)

    def plus(self, other: "LinearValue", factor: int = 1) -> "LinearValue":
        """self + other * factor."""
        if not other.terms:
            return self.shifted(other.constant * factor)
        factors = dict(self.terms)
        for term, n in other.terms:
            factors[term] = factors.get(term, 0) + n * factor
        terms = sorted([scaled for scaled in factors.items() if scaled[1]], key=_serial)
        return LinearValue(tuple(terms), self.constant + other.constant * factor)

    @property
    def bases(self) -> list[Term]:
        """The terms that may be the base pointer, to which the rest was added."""
        return [each for each, n in self.terms if n == 1 and not isinstance(each, IntegerTerm)]


def term_value(term: Term, constant: int = 0) -> LinearValue:
    """The value `term + constant`."""
    return LinearValue(((term, 1),), constant)


ZERO = LinearValue(())
# The load address of the binary, the start of its thread-local block, and the canonical frame
# address (CFA), which is the stack pointer before the call.
IMAGE, THREAD, FRAME = Term(), Term(), Term()
