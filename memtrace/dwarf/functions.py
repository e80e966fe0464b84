"""What DWARF says of one function: its scopes, inlined calls, variables and call sites."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from memtrace.dwarf.constants import DwAt, DwTag
from memtrace.dwarf.libdw import Die, Range
from memtrace.dwarf.locations import RegisterSum, VariableLocation, evaluate_pieces

_SCOPE_TAGS = (
    DwTag.INLINED_SUBROUTINE,
    DwTag.LEXICAL_BLOCK,
    DwTag.GNU_FORMAL_PARAMETER_PACK,
    DwTag.COMMON_BLOCK,
)


class LexicalScope(NamedTuple):
    """A function, a block or an inlined call, with the scopes directly inside it."""

    die: Die
    ranges: list[Range]
    children: list["LexicalScope"]


class LiveRange(NamedTuple):
    """Where a variable, or a piece of one, is kept while the code in `ranges` runs."""

    location: VariableLocation
    ranges: list[Range]
    is_whole_scope: bool  # The location is a single expression, and not from a location list.


def live_ranges(variable: Die, scope: LexicalScope) -> list[LiveRange]:
    """Every location that DWARF gives for a variable of a scope."""
    found = [
        LiveRange(location, [extent] if extent else scope.ranges, extent is None)
        for extent, operations in variable.locations(DwAt.LOCATION)
        for location in evaluate_pieces(operations)
    ]
    if found or scope.die.tag != DwTag.SUBPROGRAM:
        return found
    # When gcc turns a tail recursion into a jump, it describes a parameter only by its entry value.
    if (register := variable.entry_value_register()) is None:
        return []
    entry, location = scope.ranges[0][0], VariableLocation(RegisterSum(((register, 1),)), 0)
    return [LiveRange(location, [(entry, entry + 1)], False)]


class DwarfFunction:
    """An out-of-line function, read in full."""

    def __init__(self, die: Die) -> None:
        self.die = die
        self.variables: list[tuple[Die, LexicalScope]] = []  # including those of inlined calls
        self._call_sites: list[Die] = []
        self.scope = LexicalScope(die, die.ranges(), [])
        self._read_children(die, self.scope)

    @property
    def entry(self) -> int:
        """The address of its entry point."""
        return self.scope.ranges[0][0]

    def _read_children(self, die: Die, scope: LexicalScope) -> None:
        for child in die.children():
            if child.tag in (DwTag.VARIABLE, DwTag.FORMAL_PARAMETER):
                self.variables.append((child, scope))
            elif child.tag in (DwTag.CALL_SITE, DwTag.GNU_CALL_SITE):
                self._call_sites.append(child)
            elif child.tag in _SCOPE_TAGS:
                inner = scope
                if (ranges := child.ranges()) or child.tag == DwTag.INLINED_SUBROUTINE:
                    scope.children.append(inner := LexicalScope(child, ranges, []))
                self._read_children(child, inner)

    def inlined_at(self, address: int) -> list[Die]:
        """The inlined calls that an address belongs to, innermost first."""
        calls: list[Die] = []
        pending = list(self.scope.children)
        while pending:
            scope = pending.pop()
            # A block's ranges need not cover the calls inlined in it, so every block is searched.
            if scope.die.tag != DwTag.INLINED_SUBROUTINE:
                pending += scope.children
            elif any(start <= address < end for start, end in scope.ranges):
                calls.append(scope.die)
                pending = list(scope.children)
        return calls[::-1]

    def inlined_within(self, code: Range) -> Iterator[Die]:
        """The inlined calls that begin in a range of code, or have an instruction in it."""
        pending = list(self.scope.children)
        for scope in pending:
            is_call = scope.die.tag == DwTag.INLINED_SUBROUTINE
            overlaps = any(start < code[1] and code[0] <= end for start, end in scope.ranges)
            if is_call and overlaps:
                yield scope.die
            if overlaps or not is_call:
                pending += scope.children

    @cached_property
    def _sites_by_return_address(self) -> dict[int | None, Die]:
        return {
            site.address(DwAt.CALL_RETURN_PC if site.tag == DwTag.CALL_SITE else DwAt.LOW_PC): site
            for site in self._call_sites
        }

    def callee(self, return_address: int) -> Die | None:
        """The declaration of the function that a call leads to, if the compiler recorded it."""
        if not (site := self._sites_by_return_address.get(return_address)):
            return None
        is_standard = site.tag == DwTag.CALL_SITE
        return site.reference(DwAt.CALL_ORIGIN if is_standard else DwAt.ABSTRACT_ORIGIN)
