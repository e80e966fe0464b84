"""A mapped file that may be a program or library: its layout, build id and symbols."""

import contextlib
import os
from collections.abc import Iterator
from functools import cached_property

from memtrace.model.records import PROT_EXEC, Mmap
from memtrace.model.samples import NA
from memtrace.symbols.elf import Corrupt, Elf, string_at
from memtrace.symbols.elfsymbols import is_stripped, symbol_table
from memtrace.symbols.files import File, open_regular
from memtrace.symbols.table import NO_SYMBOLS, SymbolTable

_DEBUG = "/usr/lib/debug"


def same_build(one: bytes, other: bytes) -> bool:
    """Old perf pads a short build id with zeros."""
    return bool(one) and one.ljust(20, b"\0") == other.ljust(20, b"\0")


def elf_with_build_id(file: File | None, build_id: bytes) -> Elf | None:
    """The file's headers, if it is that build."""
    with contextlib.suppress(Corrupt):
        if file and same_build((elf := Elf(file.read)).build_id, build_id):
            return elf
    return None


class Binary:
    """Nothing is read until a sample needs it. Subclasses say where the file is."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.debug_roots = ["/"]

    def _open(self) -> Elf | None:
        raise NotImplementedError

    @cached_property
    def elf(self) -> Elf | None:
        """None if the very file that was mapped cannot be had, or is not ELF."""
        try:
            return self._open()
        except Corrupt:
            return None

    @property
    def build_id(self) -> bytes:
        """Empty if unknown."""
        try:
            return self.elf.build_id if self.elf else b""
        except Corrupt:
            return b""

    def _debug_paths(self, elf: Elf) -> Iterator[str]:
        digits, folder = elf.build_id.hex(), os.path.dirname(self.path)
        yield f"{_DEBUG}/.build-id/{digits[:2]}/{digits[2:]}.debug"
        if link := elf.named.get(b".gnu_debuglink"):
            name = os.fsdecode(string_at(elf.contents(link), 0))
            yield from (f"{at}/{name}" for at in (folder, f"{folder}/.debug", _DEBUG + folder))

    @cached_property
    def debug_file(self) -> Elf | None:
        """The separate file that has a stripped one's symbols."""
        with contextlib.suppress(Corrupt):
            for path in self._debug_paths(self.elf) if self.elf and is_stripped(self.elf) else ():
                for root in self.debug_roots:
                    if debug := elf_with_build_id(open_regular(path, root), self.build_id):
                        return debug
        return None

    @cached_property
    def symbols(self) -> SymbolTable:
        """By the addresses that the linker gave."""
        try:
            return symbol_table(self.elf, self.debug_file) if self.elf else NO_SYMBOLS
        except Corrupt:
            return NO_SYMBOLS

    def load(self, record: Mmap) -> tuple[int, int, int] | None:
        """For a mapping of its code: the load bias, and the start and end of all its segments."""
        if not (record.prot & PROT_EXEC and self.elf):
            return None
        linked = self.elf.code_address(record.offset, record.length)
        if linked is None:
            return None
        bias = record.start - linked
        start = min(load.address for load in self.elf.loads)
        end = max(load.address + load.size for load in self.elf.loads)
        return bias & NA, start + bias & NA, end + bias & NA

    @property
    def file_end(self) -> int:
        """The linker's address at which the file's contents stop, and only .bss follows."""
        return max(load.address + load.file_size for load in self.elf.loads) if self.elf else 0
