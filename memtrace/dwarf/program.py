"""One binary's debug information: the starting point for everything that the worker looks up.

Addresses are link-time addresses, before the load bias is added.
"""

import os
from functools import lru_cache

from memtrace.dwarf.constants import DwAt
from memtrace.dwarf.folding import FoldedCode
from memtrace.dwarf.functions import DwarfFunction
from memtrace.dwarf.libdw import Die, Dwarf
from memtrace.dwarf.lines import LineTables, call_site_line
from memtrace.dwarf.search import GlobalIndex
from memtrace.dwarf.units import UnitIndex
from memtrace.elf.file import Elf

CACHED_FUNCTIONS = 256


def _frame(function: Die, line: str | None) -> tuple[str, str | None, str]:
    if file := function.declaration_file:
        file = os.path.join(function.abstract_origin.unit.string(DwAt.COMP_DIR), file)
    return function.linkage_name or function.name, line, file


class DebugInfo:
    """A program or library that has debug information."""

    def __init__(self, binary: int, debug: int, supplement: int | None = None) -> None:
        """Takes file descriptors. `debug` is the binary's unless it has a separate debug file."""
        self.elf, dwarf = Elf.from_fds(binary, debug), Dwarf(debug, supplement)
        self.units = UnitIndex(dwarf, self.elf)
        self.globals = GlobalIndex(self.units, self.elf, dwarf.sections.address_size)
        self.types = self.globals.types
        self._lines = LineTables(dwarf, self.units, self.elf)
        self.folded = FoldedCode(self.units, self._lines, self.elf)
        self._read_function = lru_cache(CACHED_FUNCTIONS)(DwarfFunction)

    def is_split(self, address: int) -> bool:
        """Whether the entries for some code are in a .dwo file, which is not read."""
        unit = self.units.unit_at(address)
        return bool(unit and (unit.has_own(DwAt.DWO_NAME) or unit.has_own(DwAt.GNU_DWO_NAME)))

    def function_entry_at(self, address: int) -> Die | None:
        """The entry of the out-of-line function at an address. Folded code has none."""
        unit = self.units.unit_at(address)
        functions = self.units.functions_at(unit, address) if unit else []
        return functions[0] if functions and not self.folded.is_folded(address) else None

    def function_at(self, address: int) -> DwarfFunction | None:
        """The same function, with its scopes and variables."""
        die = self.function_entry_at(address)
        return self._read_function(die) if die else None

    def line_at(self, address: int) -> str | None:
        """The innermost line of an address, as "path:line"."""
        if not (unit := self.units.unit_at(address)):
            return None
        if self.folded.is_folded(address):
            return self.folded.common_line(unit, address)
        return self._lines.line_at(unit, address)

    def frames_at(self, address: int) -> list[tuple[str, str | None, str]] | None:
        """The inline stack of an address: each function, the line in it and its own file.

        The innermost comes first, and the last is the one that the others were inlined into. Names
        are still mangled.
        """
        line = self.line_at(address)
        if not (function := self.function_at(address)):
            is_unknown = self.folded.is_folded(address) or self.is_split(address)
            return [("", line, "")] if line and not is_unknown else None
        frames = []
        for call in function.inlined_at(address):
            frames.append(_frame(call, line))
            line = call_site_line(call)
        return [*frames, _frame(function.die, line)]
