"""Recognizing machine code that several functions share because they were identical.

Linkers fold such functions with --icf, and compilers merge them too. A sample there may belong to
any of the functions, while the DWARF at that address describes just one. So folded code has no
types, and has a line only if all its functions agree on it, as instances of one template do.

Several symbols at one address are not proof, as they may be aliases of one function. Each tool
leaves its own evidence:

| Tool      | Symbols             | DWARF of the function that was removed                      |
|-----------|---------------------|-------------------------------------------------------------|
| lld, mold | all kept            | Its line sequence points at the shared code                 |
| gold      | local ones dropped  | Its line sequence and its entry point at the shared code    |
| gcc       | kept as aliases     | Its entry remains in the unit, with no code                 |
| rustc     | kept as aliases     | None, but Rust has no aliases of its own                    |
"""

import os
import re
from functools import lru_cache

from memtrace.dwarf.constants import DwAt, DwLang
from memtrace.dwarf.libdw import Die
from memtrace.dwarf.lines import LineTables
from memtrace.dwarf.units import UnitIndex
from memtrace.elf.file import Elf

MAX_UNITS = 16  # that are compared for one piece of code
_CACHED_FUNCTIONS = 4096
_CLONE_SUFFIX = re.compile(r"(\.(localalias|lto_priv|llvm|part|isra|constprop|cold|\d+))+$")
_STRUCTOR_VARIANT = re.compile(r"(?<=[CD])[0-5](?=[EIB])")
_RUST_HASH = re.compile(r"17h[0-9a-f]{16}E$")


def _canonical(symbol: str) -> str:
    """A name that a function's clones share, as do the variants of a constructor or destructor."""
    name = _CLONE_SUFFIX.sub("", symbol)
    return _STRUCTOR_VARIANT.sub("", name) if name.startswith("_Z") else name


def _defines(function: Die, symbol: str) -> bool:
    if linkage_name := function.linkage_name:
        return _canonical(linkage_name) == symbol
    name = function.name  # gcc gives no linkage name to a C++ function with internal linkage.
    return name == symbol or (
        symbol.startswith(("_ZL", "_ZN12_")) and f"{len(name)}{name}" in symbol
    )


class FoldedCode:
    """Finds the folded functions of one binary."""

    def __init__(self, units: UnitIndex, lines: LineTables, elf: Elf) -> None:
        self._units, self._lines, self._elf = units, lines, elf
        by_gold = b".note.gnu.gold-version" in elf.named
        self._may_lack_symbols = by_gold or not elf.has_full_symbols
        self._function_count = lru_cache(_CACHED_FUNCTIONS)(self._count_functions)

    def _symbol_names(self, address: int) -> list[str]:
        """The names of the code at an address. Static functions of two files may have the same."""
        symbol = self._elf.symbol_at(address)
        names = self._elf.names_at(symbol.start) if symbol else []
        distinct = sorted(set(map(_canonical, names)))
        return distinct + distinct[:1] * (len(names) - len(set(names)))

    def _count_functions(self, address: int) -> int:
        """How many functions share the code at an address, as far as the evidence shows."""
        names = self._symbol_names(address)
        if len(names) < 2 and not self._may_lack_symbols:
            return 1
        if not (unit := self._units.unit_at(address)):
            return 1
        if unit.constant(DwAt.LANGUAGE) == DwLang.ASSEMBLY:  # gas writes an entry for each alias.
            return 1
        sharing = self._lines.units_with_shared_sequence(address)[:MAX_UNITS]
        if len(names) > 1:
            defined = unit.functions()
            is_merged = unit.constant(DwAt.LANGUAGE) == DwLang.RUST or (
                sum(any(_defines(each, name) for each in defined) for name in set(names)) > 1
            )
            if is_merged or sum(len(self._lines.all_lines_at(u, address)) for u in sharing) > 1:
                return len(names)
        # The copies of one inline function in several units also point at the same code.
        claims = [self._units.functions_at(each, address) for each in sharing]
        identities = {
            (_canonical(die.linkage_name or die.name), die.constant(DwAt.DECL_LINE))
            for functions in claims
            for die in functions
        }
        return max(1, len(identities), *map(len, claims))

    def _count_at(self, address: int) -> int:
        symbol = self._elf.symbol_at(address)
        return self._function_count(symbol.start if symbol else address)

    def is_folded(self, address: int) -> bool:
        """Whether the code at an address belongs to more than one function."""
        return self._count_at(address) > 1

    def common_line(self, unit: Die, address: int) -> str | None:
        """The line of some folded code, if it is the same in all the functions that share it."""
        names = self._symbol_names(address)
        if len(set(names)) > 1 and len({_RUST_HASH.sub("", name) for name in names}) == 1:
            return self._lines.line_at(unit, address)  # instances of one generic function in Rust
        sharing = self._lines.units_with_shared_sequence(address)
        if len(sharing) > MAX_UNITS:
            return None
        lines = [line for each in sharing for line in self._lines.all_lines_at(each, address)]
        is_agreed = len({line and os.path.normpath(line) for line in lines}) == 1
        return lines[0] if is_agreed and len(lines) >= self._count_at(address) else None
