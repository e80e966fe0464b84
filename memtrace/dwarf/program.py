"""One binary's debug information, and what it says of code by its linked addresses."""

from functools import lru_cache

from memtrace.dwarf.functions import Function
from memtrace.dwarf.libdw import Dwarf
from memtrace.dwarf.search import Search
from memtrace.dwarf.units import Units
from memtrace.typeinfer.image import Image, read_elf

KEPT_FUNCTIONS = 256


class Program:
    """A program or library that has debug information."""

    def __init__(self, binary: int, debug: int, supplement: int | None = None) -> None:
        """Each is an open file. `debug` is `binary` unless the information was split off."""
        self.image = Image(read_elf(binary), read_elf(debug))
        self.units = Units(Dwarf(debug, supplement))
        self.search = Search(self.units, self.image)
        self._function = lru_cache(KEPT_FUNCTIONS)(Function)

    def function_at(self, address: int) -> Function | None:
        """The function whose code is there."""
        die = self.units.function_at(address)
        return self._function(die) if die else None

    def frames_at(self, address: int) -> list[tuple[str, str | None]] | None:
        """Each function that some code belongs to and the line in it, innermost first.

        The last is the one that the others were inlined into. Names are those of symbols.
        """
        line = self.units.line_at(address)
        if not (function := self.function_at(address)):
            return [("", line)] if line else None
        frames = []
        for call in function.inlined_at(address):
            frames.append((call.linkage_name or call.name, line))
            line = self.units.line_of_call(call)
        return [*frames, (function.die.linkage_name or function.die.name, line)]
