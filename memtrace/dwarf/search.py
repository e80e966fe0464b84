"""An index of what DWARF has no index for: static variables, and the definitions of declared types.

The index is filled lazily. The unit of the function that is being analyzed is read first, and other
units only until MAX_SEARCHED entries have been read. So a huge binary costs no more than a large
one.
"""

import bisect
import struct
from collections.abc import Iterator
from typing import NamedTuple

from memtrace.dwarf.constants import DwAt, DwOp, DwTag
from memtrace.dwarf.functions import DwarfFunction
from memtrace.dwarf.libdw import Die
from memtrace.dwarf.locations import IMAGE_BASE, TLS_BASE, VariableLocation, evaluate_pieces
from memtrace.dwarf.types import DataType, TypeReader
from memtrace.dwarf.units import UnitIndex
from memtrace.elf.file import Elf

MAX_SEARCHED = 300_000
_MAX_SYMBOLS = 8  # constructors or destructors whose units are searched for a class's definition


class StaticVariable(NamedTuple):
    """A global, static or thread-local variable, or a piece of one that the compiler split up."""

    type: DataType
    start: int  # For a piece, this is where the whole variable would start.
    end: int  # of the piece or variable


class GlobalIndex:
    """The variables and types of the units that have been read so far.

    A static variable is located by a base, which is IMAGE_BASE or TLS_BASE, and an offset from it.
    """

    def __init__(self, units: UnitIndex, elf: Elf, address_size: int) -> None:
        self._units, self._elf = units, elf
        self._dw_op_addr = struct.Struct("<BQ" if address_size == 8 else "<BI")
        self.types = TypeReader(units, self._find_definition, address_size)
        self._budget, self._units_scanned = MAX_SEARCHED, 0
        self._indexed: set[int] = set()  # the positions of units and functions
        self._searched_addresses: set[int] = set()
        self._remaining_units: Iterator[Die] | None = None
        self._records_by_name: dict[str, list[Die]] = {}
        self._pending_records: list[Die] = []  # Their names are read only if a type is looked up.
        self._declarations: dict[str, Die] = {}
        self._starts: dict[int, list[int]] = {IMAGE_BASE: [], TLS_BASE: []}
        self._variables: dict[tuple[int, int], tuple[Die, VariableLocation]] = {}

    def _is_discarded(self, variable: Die, base: int, start: int) -> bool:
        """Whether the linker removed a variable, and left a tombstone as its location."""
        if base == IMAGE_BASE:
            return not self._elf.in_section(start)
        # The tombstone 0 is also the offset of the first thread-local variable.
        names = self._elf.thread_local_names_at(0) if start == 0 else []
        return bool(names) and not any(variable.name in name for name in names)

    def _add_variable(self, variable: Die) -> None:
        if variable.has_own(DwAt.DECLARATION):
            self._declarations.setdefault(variable.linkage_name or variable.name, variable)
        for extent, operations in variable.locations(DwAt.LOCATION):
            for location in evaluate_pieces(operations) if extent is None else ():
                terms, start = location.sum
                if location.derefs != 1 or len(terms) != 1 or terms[0][0] not in self._starts:
                    continue
                key = (terms[0][0], start)
                if key not in self._variables and not self._is_discarded(variable, *key):
                    self._variables[key] = variable, location
                    bisect.insort(self._starts[key[0]], start)

    def add_unit(self, unit: Die) -> None:
        """Index what a unit declares outside its functions."""
        if unit.position not in self._indexed:
            self._indexed.add(unit.position)
            for entry in self._units.global_entries(unit):
                self._budget -= 1
                if entry.tag == DwTag.VARIABLE:
                    self._add_variable(entry)
                elif entry.tag in DwTag.RECORDS:
                    self._pending_records.append(entry)

    def _add_local_statics(self, function: DwarfFunction) -> None:
        """Index the static variables of a function, and of the functions inlined into it."""
        scopes = [function.scope]
        for scope in scopes:
            scopes += scope.children
            origin = scope.die.reference(DwAt.ABSTRACT_ORIGIN) or scope.die
            if scope.die.tag != DwTag.LEXICAL_BLOCK and origin.position not in self._indexed:
                self._indexed.add(origin.position)
                for variable, _ in DwarfFunction(origin).variables:
                    self._add_variable(variable)

    def _add_variables_at(self, address: int) -> None:
        """Index the variable that starts at an address, whatever scope it is declared in.

        Searching .debug_info for the bytes of its DW_OP_addr is far quicker than reading the units.
        """
        if address in self._searched_addresses:
            return
        self._searched_addresses.add(address)
        for entries in self._units.entries_containing(self._dw_op_addr.pack(DwOp.ADDR, address)):
            if entries[-1].tag == DwTag.VARIABLE:
                # The variables of a Fortran COMMON block share one symbol.
                is_common = entries[-2].tag == DwTag.COMMON_BLOCK
                for variable in entries[-2].children() if is_common else entries[-1:]:
                    self._add_variable(variable)
            if (IMAGE_BASE, address) in self._variables:
                self.add_unit(entries[0])
                return

    def _scan_next_unit(self) -> bool:
        self._remaining_units = self._remaining_units or iter(self._units.all)
        if self._budget <= 0 or not (unit := next(self._remaining_units, None)):
            return False
        self.add_unit(unit)
        self._units_scanned += 1
        return True

    def _scan_more_units(self) -> bool:
        """Double the number of units scanned, so that a lookup after each step stays linear."""
        return sum(self._scan_next_unit() for _ in range(self._units_scanned or 1)) > 0

    def _variable_from(self, base: int, start: int) -> StaticVariable:
        variable, location = self._variables[base, start]
        whole = self.types.type_of(variable)
        return StaticVariable(whole, start - location.offset, start + (location.size or whole.size))

    def _lookup(self, base: int, address: int) -> StaticVariable | None:
        """The variable at an address, among those that are already indexed."""
        at = bisect.bisect(self._starts[base], address)
        nearest = self._variable_from(base, self._starts[base][at - 1]) if at else None
        nearest = nearest if nearest and address < nearest.end else None
        if not (symbol := self._elf.symbol_at(address) if base == IMAGE_BASE else None):
            return nearest
        # The symbol decides, because gold gives a discarded variable a plausible address.
        end = symbol.start + symbol.size
        if (base, symbol.start) not in self._variables:
            declared = self.declared_type(symbol.name)
            return StaticVariable(declared, symbol.start, end) if declared else None
        first = self._variable_from(base, symbol.start)
        if address < first.end:
            return first
        if first.type.flexible_array or not first.type.size:  # It is larger than its type.
            return first._replace(end=end)
        return nearest  # one of several variables in the symbol, as in a COMMON block

    def declared_type(self, symbol: str) -> DataType | None:
        """The type of a variable that an indexed unit declares as `extern`."""
        variable = self._declarations.get(symbol)
        return self.types.type_of(variable) if variable else None

    def static_at(
        self, base: int, address: int, accessor: DwarfFunction | None
    ) -> StaticVariable | None:
        """The variable at an offset from a base. `accessor` is a function that uses it."""
        if base == TLS_BASE and not 0 <= address < self._elf.thread_block_size:
            return None  # It is in the C library's own data, as the stack protector's canary is.
        if accessor:
            self.add_unit(accessor.die.unit)
        found, symbol = self._lookup(base, address), self._elf.symbol_at(address)
        if found or (base == IMAGE_BASE and not symbol):
            return found
        if accessor:
            self._add_local_statics(accessor)
        if symbol and base == IMAGE_BASE:
            if not self._lookup(base, address):
                self._add_variables_at(symbol.start)
            if not self._elf.has_address_table:  # Otherwise the search misses DW_OP_addrx.
                return self._lookup(base, address)
        while not (found := self._lookup(base, address)) and self._scan_next_unit():
            pass
        return found

    def _lookup_definition(self, name: str, scopes: tuple[str, ...]) -> Die | None:
        for record in self._pending_records:
            self._records_by_name.setdefault(record.name, []).append(record)
        self._pending_records.clear()
        path = (*scopes, name)
        # Only outermost records are indexed. Try taking the first `depth` names as namespaces.
        for depth in reversed(range(len(path))):
            records = self._records_by_name.get(path[depth], [])
            for inner in path[depth + 1 :]:
                children = (child for each in records for child in self._units.children(each))
                records = [c for c in children if c.tag in DwTag.RECORDS and c.name == inner]
            for record in records:
                is_definition = not record.has_own(DwAt.DECLARATION)
                if is_definition and self._units.scope_names(record) == scopes:
                    return record
        return None

    def _find_definition(self, declaration: Die) -> Die | None:
        """The full entry of a class that a unit only declares.

        Compilers define a class only in the unit that has its virtual table or its constructor.
        So the units of its destructors and constructors, found by mangled name, are tried first.
        """
        name, scopes = declaration.name, self._units.scope_names(declaration)
        if not name:
            return None
        if found := self._lookup_definition(name, scopes):
            return found
        stem = name.partition("<")[0]
        for kind in "DC":
            for address in self._elf.addresses_named(f"{len(stem)}{stem}{kind}", _MAX_SYMBOLS):
                if unit := self._units.unit_at(address):
                    self.add_unit(unit)
                if found := self._lookup_definition(name, scopes):
                    return found
        # The standard library's strings and streams are defined in libstdc++, not in this binary.
        is_external = scopes[:1] == ("std",) and ("<" not in name or name.startswith("basic_"))
        while not is_external and self._scan_more_units():
            if found := self._lookup_definition(name, scopes):
                return found
        return None
