"""Finding entries by address and by name, while reading as few units as can be."""

import bisect
import os
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice
from operator import attrgetter
from typing import Generic, TypeVar

from memtrace.dwarf.constants import At, Tag
from memtrace.dwarf.libdw import Damaged, Die, Dwarf, Range, find_bytes

T = TypeVar("T")
_PLACE = attrgetter("place")
_MAX_DEPTH = 64
_MAX_MATCHES = 64


class RangeIndex(Generic[T]):
    """Values by ranges of addresses. Of those that start together, the first one given counts."""

    def __init__(self, entries: Iterable[tuple[Range, T]]) -> None:
        self._entries: dict[int, tuple[int, T]] = {}
        for (start, end), value in entries:
            if start < end:
                self._entries.setdefault(start, (end, value))
        self._starts = sorted(self._entries)

    def find(self, address: int) -> T | None:
        """The value whose range holds `address`."""
        if at := bisect.bisect(self._starts, address):
            end, value = self._entries[self._starts[at - 1]]
            if address < end:
                return value
        return None


class Units:
    """The units of one binary."""

    def __init__(self, dwarf: Dwarf) -> None:
        self._dwarf = dwarf
        self._functions: dict[int, RangeIndex[Die]] = {}
        self._children: dict[int, list[Die]] = {}
        self._scope_names: dict[int, tuple[str, ...]] = {}

    @cached_property
    def all(self) -> list[Die]:
        """The root of each."""
        return list(self._dwarf.units())

    @cached_property
    def _by_address(self) -> RangeIndex[Die]:
        return RangeIndex((extent, unit) for unit in self.all for extent in unit.ranges())

    @cached_property
    def _has_broken_root(self) -> bool:
        return any(unit.tag not in Tag.UNITS for unit in self.all)

    def unit_at(self, address: int) -> Die | None:
        """The unit that describes some code."""
        unit = self._dwarf.unit_at(address) or self._by_address.find(address)
        if not unit and self._has_broken_root:
            raise Damaged("a unit starts with another kind of entry")
        return unit

    @cached_property
    def _compiled(self) -> list[Die]:
        return [unit for unit in self.all if unit.tag == Tag.COMPILE_UNIT]

    def units_with(self, wanted: bytes) -> Iterator[Die]:
        """The units that may have some bytes in them. Nothing says where the last one ends."""
        if units := self._compiled:
            for place in islice(find_bytes(wanted, units[0], units[-1]), _MAX_MATCHES):
                yield units[bisect.bisect(units, place, key=_PLACE) - 1]
            yield units[-1]

    def function_at(self, address: int) -> Die | None:
        """The function that holds some code, not counting those inlined into it."""
        if not (unit := self.unit_at(address)):
            return None
        if unit.place not in self._functions:
            if unit.has(At.DWO_NAME) or unit.has(At.GNU_DWO_NAME):
                raise Damaged("most of it is in .dwo files; compile without -gsplit-dwarf")
            entries = ((extent, each) for each in unit.functions() for extent in each.ranges())
            self._functions[unit.place] = RangeIndex(entries)
        return self._functions[unit.place].find(address)

    def line_at(self, address: int) -> str | None:
        """As "path:line". Line 0 is a compiler's way to say that there is none."""
        unit = self.unit_at(address)
        if not unit or not (found := unit.line_at(address)) or found[1] <= 0:
            return None
        return f"{os.path.join(unit.text(At.COMP_DIR), found[0])}:{found[1]}"

    def line_of_call(self, call: Die) -> str | None:
        """The same for the place where a function was inlined."""
        unit, file, line = call.unit, call.number(At.CALL_FILE), call.number(At.CALL_LINE)
        if file is None or not line or not (path := unit.file_name(file)):
            return None
        return f"{os.path.join(unit.text(At.COMP_DIR), path)}:{line}"

    def children(self, scope: Die) -> list[Die]:
        """Those directly below a unit, namespace or type, which are read once."""
        if scope.place not in self._children:
            self._children[scope.place] = list(scope.children())
        return self._children[scope.place]

    def scope_names(self, die: Die) -> tuple[str, ...]:
        """The namespaces and types that an entry is declared in, outermost first."""
        if die.has(At.SPECIFICATION):
            die = die.refers(At.SPECIFICATION) or die
        names: list[str] = []
        scope = die.unit
        for _ in range(_MAX_DEPTH):
            children = self.children(scope)
            at = bisect.bisect(children, die.place, key=_PLACE)
            if not at or (scope := children[at - 1]).place == die.place:
                return tuple(names)
            if scope.tag in Tag.RECORDS and scope.has(At.SPECIFICATION):
                names = list(self.scope_names(scope))
            if (scope.tag == Tag.NAMESPACE or scope.tag in Tag.RECORDS) and scope.name:
                names.append(scope.name)
        raise Damaged("scopes nest without end")

    def outer_entries(self, unit: Die) -> Iterator[Die]:
        """What a unit declares outside functions and types, with what dwz moved out of it."""
        scopes, seen = [unit], {unit.place}
        while scopes:
            for child in self.children(scopes.pop()):
                if child.tag == Tag.NAMESPACE:
                    scopes.append(child)
                elif child.tag != Tag.IMPORTED_UNIT:
                    yield child
                elif (imported := child.refers(At.IMPORT)) and imported.place not in seen:
                    seen.add(imported.place)
                    scopes.append(imported)
