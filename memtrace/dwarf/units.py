"""Finding units and entries by address or by position, while reading as few units as possible.

When a linker discards code, as with --gc-sections, it leaves that code's DWARF in place and only
replaces the addresses. bfd, lld and mold write a tombstone such as 0, and gold writes the offset in
the discarded section. In a position-independent binary such ranges overlap live code, so every
range is checked against the ELF file before it is used.
"""

import bisect
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice
from operator import attrgetter

from memtrace.dwarf.constants import DwAt, DwTag
from memtrace.dwarf.libdw import Die, Dwarf, Range
from memtrace.dwarf.worker.protocol import DwarfError
from memtrace.elf.file import Elf

_POSITION = attrgetter("position")
_MAX_DEPTH = 64  # of nested entries
_MAX_MATCHES = 64  # of a byte pattern in .debug_info


class RangeIndex:
    """Entries by their address ranges. Ranges must not overlap, unless they start together."""

    def __init__(self, entries: Iterable[tuple[Range, Die]]) -> None:
        self._by_start: dict[int, list[tuple[int, Die]]] = {}
        for (start, end), die in entries:
            if start < end:
                self._by_start.setdefault(start, []).append((end, die))
        self._starts = sorted(self._by_start)

    def find(self, address: int) -> list[Die]:
        """The entries whose range holds an address, in the order in which they were given."""
        at = bisect.bisect(self._starts, address)
        entries = self._by_start[self._starts[at - 1]] if at else ()
        return [die for end, die in entries if address < end]


class UnitIndex:
    """The units of one binary. The caches are keyed by `Die.position`."""

    def __init__(self, dwarf: Dwarf, elf: Elf) -> None:
        self._dwarf, self._elf = dwarf, elf
        self._unit_ranges: dict[int, RangeIndex] = {}
        self._functions: dict[int, RangeIndex] = {}
        self._children: dict[int, list[Die]] = {}

    @cached_property
    def all(self) -> list[Die]:
        """The root entry of every unit."""
        return list(self._dwarf.units())

    def _live_ranges(self, unit: Die) -> list[tuple[Range, Die]]:
        return [(extent, unit) for extent in unit.ranges() if self._elf.in_section(extent[0])]

    @cached_property
    def _by_address(self) -> RangeIndex:
        return RangeIndex(entry for unit in self.all for entry in self._live_ranges(unit))

    def _covers(self, unit: Die, address: int) -> bool:
        if unit.position not in self._unit_ranges:
            self._unit_ranges[unit.position] = RangeIndex(self._live_ranges(unit))
        return bool(self._unit_ranges[unit.position].find(address))

    @cached_property
    def _has_invalid_root(self) -> bool:
        return any(unit.tag not in DwTag.UNITS for unit in self.all)

    def unit_at(self, address: int) -> Die | None:
        """The unit that describes the code at an address."""
        if (unit := self._dwarf.unit_in_aranges(address)) and self._covers(unit, address):
            return unit
        if units := self._by_address.find(address):
            return units[0]
        if self._has_invalid_root:
            raise DwarfError("a unit starts with another kind of entry")
        return None

    def _function_ranges(self, unit: Die) -> Iterator[tuple[Range, Die]]:
        """A live function lies in its unit's code, and does not start inside another's symbol."""
        for function in unit.functions():
            for start, end in function.ranges():
                if self._covers(unit, start):
                    symbol = self._elf.symbol_at(start)
                    if not symbol or symbol.start == start:
                        yield (start, end), function

    def functions_at(self, unit: Die, address: int) -> list[Die]:
        """The out-of-line functions of a unit that hold an address: one, unless they are folded."""
        if unit.position not in self._functions:
            self._functions[unit.position] = RangeIndex(self._function_ranges(unit))
        return self._functions[unit.position].find(address)

    def children(self, scope: Die) -> list[Die]:
        """The entries directly below a unit, namespace or type. They are read only once."""
        if scope.position not in self._children:
            self._children[scope.position] = list(scope.children())
        return self._children[scope.position]

    def _entries_around(self, unit: Die, position: int) -> Iterator[Die]:
        """The nested entries that hold a byte of .debug_info, outermost first.

        libdw has no links to parents. Entries are stored in preorder, though, so at each level the
        enclosing entry is the last one that starts at or before the byte.
        """
        scope = unit
        for _ in range(_MAX_DEPTH):
            children = self.children(scope)
            if not (at := bisect.bisect(children, position, key=_POSITION)):
                return
            yield (scope := children[at - 1])
        raise DwarfError("scopes nest without end")

    @cached_property
    def _by_position(self) -> list[Die]:
        return sorted(self.all, key=_POSITION)

    def entries_containing(self, wanted: bytes) -> Iterator[list[Die]]:
        """For each occurrence of some bytes in .debug_info: its entries, from the unit inwards."""
        for position in islice(self._dwarf.find_bytes(wanted), _MAX_MATCHES):
            if at := bisect.bisect(self._by_position, position, key=_POSITION):
                unit = self._by_position[at - 1]
                yield [unit, *self._entries_around(unit, position)]

    def scope_names(self, die: Die) -> tuple[str, ...]:
        """The namespaces and types that an entry is declared in, outermost first."""
        if die.has_own(DwAt.SPECIFICATION):
            die = die.reference(DwAt.SPECIFICATION) or die
        names: list[str] = []
        for scope in self._entries_around(die.unit, die.position):
            if scope.position == die.position:
                break
            if scope.tag in DwTag.RECORDS and scope.has_own(DwAt.SPECIFICATION):
                names = list(self.scope_names(scope))
            if (scope.tag == DwTag.NAMESPACE or scope.tag in DwTag.RECORDS) and scope.name:
                names.append(scope.name)
        return tuple(names)

    def global_entries(self, unit: Die) -> Iterator[Die]:
        """What a unit declares outside functions and types, including what dwz moved out of it."""
        scopes, seen = [unit], {unit.position}
        while scopes:
            for child in self.children(scopes.pop()):
                if child.tag in (DwTag.NAMESPACE, DwTag.MODULE, DwTag.COMMON_BLOCK):
                    scopes.append(child)
                elif child.tag != DwTag.IMPORTED_UNIT:
                    yield child
                elif (imported := child.reference(DwAt.IMPORT)) and imported.position not in seen:
                    seen.add(imported.position)
                    scopes.append(imported)
