"""The running kernel's symbols, modules and build id, from /proc/kallsyms and its neighbours."""

import os
from functools import cached_property
from pathlib import Path

import numpy as np

from memtrace.elf.headers import build_id_in
from memtrace.elf.symbol_table import SymbolTable, preferred
from memtrace.model.perf.records import KERNEL_PID, Mmap
from memtrace.model.text import KERNEL

_KALLSYMS, _NOTES = Path("/proc/kallsyms"), Path("/sys/kernel/notes")
# Kallsyms has no sizes, and a wide gap follows the last symbol of a module.
_MAX_SYMBOL_SIZE = 1 << 20
_ADDRESS, _TYPE, _NAME = slice(16), 17, slice(19, None)


def kernel_build_id() -> bytes:
    """The running kernel's build id, or empty if it is unknown."""
    return build_id_in(_NOTES.read_bytes()) if _NOTES.exists() else b""


class Kallsyms:
    """/proc/kallsyms, read on first use. Without CAP_SYSLOG it shows every address as 0."""

    @cached_property
    def _lines(self) -> list[bytes]:
        return _KALLSYMS.read_bytes().splitlines() if _KALLSYMS.exists() else []

    def _name(self, position: int) -> str:
        return os.fsdecode(self._lines[position][_NAME].partition(b"\t")[0])

    @cached_property
    def symbols(self) -> SymbolTable:
        """The symbols at their addresses in this boot. Strong global aliases are preferred."""
        digits = b"".join([line[_ADDRESS] for line in self._lines]).decode()
        starts = np.frombuffer(bytes.fromhex(digits), ">u8").astype(np.uint64)

        def rank(position: int) -> tuple[int, ...]:
            kind = chr(self._lines[position][_TYPE])
            return kind in "Ww", kind.islower(), *preferred(self._name(position))

        ends = np.where(starts >> 63, starts + np.minimum(~starts, _MAX_SYMBOL_SIZE), starts)
        return SymbolTable(starts, ends, lambda positions: self._name(min(positions, key=rank)))

    def address_of(self, name: str) -> int:
        """The address of a symbol, or 0 if it is absent or hidden."""
        wanted = os.fsencode(name)
        return next((int(line[_ADDRESS], 16) for line in self._lines if line[_NAME] == wanted), 0)


def kernel_mappings() -> list[Mmap]:
    """The kernel's text and modules, as perf describes them in a recording."""
    text = 0
    if _KALLSYMS.exists():
        with _KALLSYMS.open("rb") as lines:
            text = next((int(line[_ADDRESS], 16) for line in lines if line[_NAME] == b"_text\n"), 0)
    start = text or 1 << 63
    found = [Mmap(0, KERNEL_PID, 0, start, (1 << 64) - 1 - start, text, KERNEL + "_text")]
    modules = Path("/proc/modules")
    for line in modules.read_text().splitlines() if modules.exists() else ():
        name, size, _, _, _, address, *_ = line.split()
        if int(address, 16):
            found.append(Mmap(0, KERNEL_PID, 0, int(address, 16), int(size), 0, f"[{name}]"))
    return found
