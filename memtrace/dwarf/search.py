"""Finding what DWARF has no index for: static variables, and the definitions of declared types.

The unit that asks is read first. Others are read only until MAX_SEARCHED entries have been, so a
huge binary costs no more than a large one.
"""

import bisect
import struct
from collections.abc import Iterator
from typing import NamedTuple

from memtrace.dwarf.constants import At, Op, Tag
from memtrace.dwarf.functions import Function
from memtrace.dwarf.libdw import Die
from memtrace.dwarf.types import Type, Types
from memtrace.dwarf.units import Units
from memtrace.elf.file import Symbol
from memtrace.typeinfer.image import Image
from memtrace.typeinfer.locations import IMAGE_BASE, THREAD_BLOCK, Location, pieces

MAX_SEARCHED = 300_000
_MAX_SYMBOLS = 8  # of a class, whose units are tried for its definition


class Static(NamedTuple):
    """A global, static or thread-local variable, or a piece of one that the compiler split up."""

    type: Type
    start: int  # where the whole variable would start


class Search:
    """What has been found in the units read so far."""

    def __init__(self, units: Units, image: Image) -> None:
        self._units, self._image = units, image
        self.types = Types(units, self._definition)
        self._left, self._units_read = MAX_SEARCHED, 0
        self._read: set[int] = set()
        self._sought: set[int] = set()
        self._unread: Iterator[Die] | None = None
        self._records: dict[str, list[Die]] = {}
        self._unsorted_records: list[Die] = []
        self._declared: dict[str, Die] = {}
        self._starts: dict[int, list[int]] = {IMAGE_BASE: [], THREAD_BLOCK: []}
        self._placed: dict[tuple[int, int], tuple[Die, int, int | None]] = {}

    def _note_variable(self, variable: Die) -> None:
        if variable.has(At.DECLARATION):
            self._declared.setdefault(variable.linkage_name or variable.name, variable)
        for extent, operations in variable.locations(At.LOCATION):
            for location in pieces(operations) if extent is None else ():
                self._note_static(variable, location)

    def _note_static(self, variable: Die, location: Location) -> None:
        """Take in a variable that is always in one place, if that place is no frame."""
        terms, start = location.sum
        if location.loads != 1 or len(terms) != 1 or terms[0][0] not in self._starts:
            return
        if (key := (terms[0][0], start)) not in self._placed:
            self._placed[key] = variable, location.offset, location.size
            bisect.insort(self._starts[key[0]], start)

    def read_unit(self, unit: Die) -> None:
        """Take in what a unit declares outside its functions."""
        if unit.place not in self._read:
            self._read.add(unit.place)
            for entry in self._units.outer_entries(unit):
                self._left -= 1
                if entry.tag == Tag.VARIABLE:
                    self._note_variable(entry)
                elif entry.tag in Tag.RECORDS:
                    self._unsorted_records.append(entry)

    def _read_function(self, die: Die) -> None:
        if die.place not in self._read:
            self._read.add(die.place)
            for variable, _ in Function(die).variables:
                self._note_variable(variable)

    def read_statics_of(self, function: Function) -> None:
        """Take in a function's static variables, with those of what was inlined into it."""
        scopes = [function.scope]
        for scope in scopes:
            scopes += scope.inner
            if scope.die.tag != Tag.BLOCK:
                self._read_function(scope.die.refers(At.ABSTRACT_ORIGIN) or scope.die)

    def _read_another(self) -> bool:
        self._unread = self._unread or iter(self._units.all)
        if self._left <= 0 or not (unit := next(self._unread, None)):
            return False
        self.read_unit(unit)
        self._units_read += 1
        return True

    def _read_others(self) -> bool:
        """As many units again as have been read, so that looking through them stays linear."""
        return sum(self._read_another() for _ in range(self._units_read or 1)) > 0

    def _known_static(self, base: int, address: int) -> Static | None:
        if at := bisect.bisect(self._starts[base], address):
            start = self._starts[base][at - 1]
            variable, offset, size = self._placed[base, start]
            whole = self.types.of(variable)
            if address < start + (size or whole.size):
                return Static(whole, start - offset)
        if base == IMAGE_BASE and (symbol := self._image.symbol_at(address)):
            if (placed := self._placed.get((base, symbol.start))) and not placed[2]:
                return Static(self.types.of(placed[0]), symbol.start)  # with a flexible array
            if declared := self.declared(symbol.name):
                return Static(declared, symbol.start)
        return None

    def declared(self, symbol: str) -> Type | None:
        """The type of an `extern` variable."""
        variable = self._declared.get(symbol)
        return self.types.of(variable) if variable else None

    def static_at(self, base: int, address: int, user: Function | None) -> Static | None:
        """The variable at an address from IMAGE_BASE or THREAD_BLOCK, which `user` accesses."""
        if user:
            self.read_unit(user.die.unit)
        found, symbol = self._known_static(base, address), self._image.symbol_at(address)
        if found or (base == IMAGE_BASE and not symbol):
            return found
        if user:
            self.read_statics_of(user)
        if symbol and base == IMAGE_BASE:
            self._read_units_of(symbol)
            if not self._image.has_address_table:
                return self._known_static(base, address)
        while not (found := self._known_static(base, address)) and self._read_another():
            pass
        return found

    def _read_units_of(self, variable: Symbol) -> None:
        """Those that spell its address out, which is far quicker to find than to read them all."""
        if variable.start not in self._sought:
            self._sought.add(variable.start)
            units = self._units.units_with(struct.pack("<BQ", Op.ADDR, variable.start))
            while not self._known_static(IMAGE_BASE, variable.start) and (
                unit := next(units, None)
            ):
                self.read_unit(unit)

    def _known_definition(self, name: str, scopes: tuple[str, ...]) -> Die | None:
        for record in self._unsorted_records:
            self._records.setdefault(record.name, []).append(record)
        self._unsorted_records.clear()
        path = (*scopes, name)
        for depth in reversed(range(len(path))):  # the first `depth` names are of namespaces
            records = self._records.get(path[depth], [])
            for inner in path[depth + 1 :]:
                children = (child for each in records for child in self._units.children(each))
                records = [c for c in children if c.tag in Tag.RECORDS and c.name == inner]
            for record in records:
                if not record.has(At.DECLARATION) and self._units.scope_names(record) == scopes:
                    return record
        return None

    def _definition(self, declaration: Die) -> Die | None:
        """Compilers describe a class only in the unit that has its virtual table or constructor."""
        name, scopes = declaration.name, self._units.scope_names(declaration)
        if not name:
            return None
        if found := self._known_definition(name, scopes):
            return found
        stem = name.partition("<")[0]
        for kind in "DC":  # destructors and constructors
            for address in self._image.addresses_named(f"{len(stem)}{stem}{kind}", _MAX_SYMBOLS):
                if unit := self._units.unit_at(address):
                    self.read_unit(unit)
                if found := self._known_definition(name, scopes):
                    return found
        # The units that define the standard library's strings and streams are not in the binary.
        is_elsewhere = scopes[:1] == ("std",) and ("<" not in name or name.startswith("basic_"))
        while not is_elsewhere and self._read_others():
            if found := self._known_definition(name, scopes):
                return found
        return None
