"""A mapped file that may be a program or library: its layout, build id, symbols and DWARF."""

import os
from collections.abc import Iterable
from functools import cached_property

from memtrace.model.records import PROT_EXEC, Mmap
from memtrace.model.samples import NA
from memtrace.symbols.debugfiles import DebugFiles, find_by_build_id
from memtrace.symbols.elf import MAX_SECTION, Corrupt, Elf
from memtrace.symbols.elfsymbols import symbol_table
from memtrace.symbols.files import File
from memtrace.symbols.table import NO_SYMBOLS, SymbolTable

MAX_MEMBERS, _MAX_MISSES = 256, 8
PAGE_SIZES = (64 << 10, 16 << 10, 4 << 10)  # that the machine of a recording may have had


def page_end(address: int, page_size: int) -> int:
    """Round up to a whole page."""
    return address + page_size - 1 & -page_size


class Binary:
    """Nothing is read until a sample needs it. Subclasses say where the file is.

    A `File` that it gives has an open descriptor, `fd`, for as long as that `File` is kept.
    """

    def __init__(self, record: Mmap) -> None:
        self.record = record  # one of its mappings
        self.path = record.path.removesuffix(" (deleted)")
        self.debug_roots = ["/"]
        self.mapped: File | None = None  # the whole file, once it has been found
        self._members: dict[int, Binary] = {}

    @property
    def why_missing(self) -> str:
        """Why `mapped` could not be found, and the cure."""
        return "it was deleted or replaced before memtrace could open it"

    def _open(self) -> Elf | None:
        raise NotImplementedError

    def _another(self, record: Mmap) -> "Binary":
        raise NotImplementedError

    def _kept_debug_files(self) -> Iterable[File]:
        return ()

    @cached_property
    def elf(self) -> Elf | None:
        """None if the very file that was mapped cannot be had, or is not ELF."""
        try:
            return self._open()
        except Corrupt:
            return None

    @cached_property
    def file(self) -> File | None:
        """The ELF file by itself: a copy, if it is the vdso or lies inside an archive."""
        elf = self.elf
        if elf and elf.file and not elf.base:
            return elf.file
        try:
            return File.in_memory([elf.bytes_at(0, min(elf.size, MAX_SECTION))]) if elf else None
        except Corrupt:
            return None

    @property
    def build_id(self) -> bytes:
        """Empty if unknown."""
        try:
            return self.elf.build_id if self.elf else b""
        except Corrupt:
            return b""

    @cached_property
    def debug_files(self) -> DebugFiles | None:
        """Its separate debug files; None if it has no use for any."""
        try:
            if self.elf and not (self.elf.has_symtab and self.elf.has_dwarf):
                return DebugFiles(self.elf, self.path, self.debug_roots, self._kept_debug_files())
        except Corrupt:
            pass
        return None

    @cached_property
    def dwarf_file(self) -> File | None:
        """The file that holds its DWARF: itself, or a separate debug file."""
        try:
            if self.elf and self.elf.has_dwarf:
                return self.file
            return next((elf.file for elf in self.debug_files or () if elf.has_dwarf), None)
        except Corrupt:
            return None

    @property
    def why_no_dwarf(self) -> str:
        """Why DWARF that exists could not be used, with the remedy; or "" if there is none."""
        return ""

    def other_debug_file(self, build_id: bytes, path: str = "") -> File | None:
        """A file that its DWARF refers to, as in the .gnu_debugaltlink that dwz writes.

        A relative `path` starts at the folder of `dwarf_file`.
        """
        paths = [path] if path else []
        if path and not os.path.isabs(path) and self.dwarf_file:
            folder = os.path.dirname(os.readlink(f"/proc/self/fd/{self.dwarf_file.fd}"))
            paths = [os.path.join(folder, path)]
        return find_by_build_id(build_id, paths, self.debug_roots)

    @cached_property
    def symbol_file(self) -> Elf | None:
        """The file with its full symbol table: itself, or a separate debug file."""
        try:
            if self.elf and self.elf.has_symtab:
                return self.elf
            return next((elf for elf in self.debug_files or () if elf.has_symtab), None)
        except Corrupt:
            return None

    @cached_property
    def symbols(self) -> SymbolTable:
        """By the addresses that the linker gave."""
        try:
            return symbol_table(self.elf, self.symbol_file) if self.elf else NO_SYMBOLS
        except Corrupt:
            return NO_SYMBOLS

    def member(self, record: Mmap) -> "Binary":
        """The binary for a mapping of code: this one, or another in the same archive."""
        if record.offset == self.record.offset or self.load(record) or not self.mapped:
            return self
        if record.offset not in self._members:
            # A JIT compiler's file has very many mappings, and nothing to find for any.
            misses = sum(not member.elf for member in self._members.values())
            if misses >= _MAX_MISSES or len(self._members) >= MAX_MEMBERS:
                return self
            self._members[record.offset] = self._another(record)
        return self._members[record.offset]

    def load(self, record: Mmap) -> tuple[int, int, int] | None:
        """For a mapping of its code: the load bias, and the start and end of all its segments."""
        if not (record.prot & PROT_EXEC and self.elf):
            return None
        linked = self.elf.code_address(record.offset - self.elf.base, record.length)
        if linked is None:
            return None
        bias = record.start - linked
        start = min(load.address for load in self.elf.loads)
        end = max(load.address + load.size for load in self.elf.loads)
        return bias & NA, start + bias & NA, end + bias & NA

    @property
    def code_shift(self) -> int:
        """The linker's address of its code, less the offset of that code in the mapped file."""
        for load in self.elf.loads if self.elf else ():
            if load.is_code and self.elf:
                return load.address - load.offset - self.elf.base
        return 0

    def zeroed(self, page_size: int) -> list[tuple[int, int, int]]:
        """The pages that the loader maps with no file behind them, as for .bss.

        Each range has the linker's start and end, and the last address before it that the file has.
        """
        ranges, last_from_file = [], 0
        for load in self.elf.loads if self.elf else ():
            start, end = load.address & -page_size, page_end(load.address + load.size, page_size)
            if load.file_size:
                last_from_file = load.address + load.file_size - 1
                start = page_end(last_from_file + 1, page_size)
            if start < end <= NA:
                ranges.append((start, end, last_from_file))
        return ranges
