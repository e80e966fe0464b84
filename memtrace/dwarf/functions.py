"""What DWARF says of one function: what is inlined into it, its variables and its calls."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from memtrace.dwarf.constants import At, Tag
from memtrace.dwarf.libdw import Die, Range
from memtrace.typeinfer.locations import Location, Sum, pieces


class Scope(NamedTuple):
    """The function, a block in it or an inlined call, and the scopes directly inside that."""

    die: Die
    ranges: list[Range]
    inner: list["Scope"]


class Placing(NamedTuple):
    """Where a variable is while some code runs."""

    location: Location
    ranges: list[Range]
    is_fixed: bool  # it is there throughout its scope


def placings(variable: Die, scope: Scope) -> list[Placing]:
    """Each place that a variable is said to be in."""
    found = [
        Placing(location, [extent] if extent else scope.ranges, extent is None)
        for extent, operations in variable.locations(At.LOCATION)
        for location in pieces(operations)
    ]
    if found or scope.die.tag != Tag.SUBPROGRAM or (register := variable.entry_register()) is None:
        return found
    # gcc says no more than this of a function whose call to itself became a jump to its start.
    entry = scope.ranges[0][0]
    return [Placing(Location(Sum(((register, 1),)), 0), [(entry, entry + 1)], False)]


class Function:
    """A function that has code of its own."""

    def __init__(self, die: Die) -> None:
        self.die = die
        self.variables: list[tuple[Die, Scope]] = []
        self._call_sites: list[Die] = []
        self.scope = Scope(die, die.ranges(), [])
        self._walk(die, self.scope)

    @property
    def entry(self) -> int:
        """Where it is called."""
        return self.scope.ranges[0][0]

    def _walk(self, die: Die, scope: Scope) -> None:
        for child in die.children():
            if child.tag in (Tag.VARIABLE, Tag.PARAMETER):
                self.variables.append((child, scope))
            elif child.tag in (Tag.CALL_SITE, Tag.GNU_CALL_SITE):
                self._call_sites.append(child)
            elif child.tag in (Tag.INLINED, Tag.BLOCK, Tag.GNU_PARAMETER_PACK):
                inner = scope
                if (ranges := child.ranges()) or child.tag == Tag.INLINED:
                    scope.inner.append(inner := Scope(child, ranges, []))
                self._walk(child, inner)

    def inlined_at(self, address: int) -> list[Die]:
        """The inlined calls that some code belongs to, innermost first."""
        calls: list[Die] = []
        scopes = list(self.scope.inner)
        while scopes:
            scope = scopes.pop()
            holds = any(start <= address < end for start, end in scope.ranges)
            if scope.die.tag != Tag.INLINED:  # a block's ranges need not cover its calls'
                scopes += scope.inner
            elif holds:
                calls.append(scope.die)
                scopes = list(scope.inner)
        return calls[::-1]

    def inlined_within(self, code: Range) -> Iterator[Die]:
        """The inlined calls that begin in some code, or have an instruction there."""
        scopes = list(self.scope.inner)
        for scope in scopes:
            touches = any(start < code[1] and code[0] <= end for start, end in scope.ranges)
            if touches and scope.die.tag == Tag.INLINED:
                yield scope.die
            if touches or scope.die.tag != Tag.INLINED:
                scopes += scope.inner

    @cached_property
    def _calls(self) -> dict[int | None, Die]:
        return {
            site.address(At.CALL_RETURN_PC if site.tag == Tag.CALL_SITE else At.LOW_PC): site
            for site in self._call_sites
        }

    def callee(self, return_address: int) -> Die | None:
        """The declaration of the function that a call names, if the compiler noted it."""
        if not (site := self._calls.get(return_address)):
            return None
        return site.refers(At.CALL_ORIGIN if site.tag == Tag.CALL_SITE else At.ABSTRACT_ORIGIN)
