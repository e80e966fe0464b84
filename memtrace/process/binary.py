"""`Binary`, a file that a process has mapped and that may be a program or a library.

It joins a mapping to the file's ELF contents: the load bias, the symbols, and the file that holds
the DWARF. Finding the file is left to two subclasses in `symbolize`, one for running processes and
one for recordings.
"""

import contextlib
import os
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Protocol

from memtrace.elf.file import Elf
from memtrace.elf.headers import MAX_SECTION, ElfError
from memtrace.elf.symbol_table import NO_SYMBOLS, SymbolTable
from memtrace.elf.symbols import symbol_table
from memtrace.files.untrusted import File
from memtrace.model.perf.records import PROT_EXEC, Mmap
from memtrace.model.samples import NA

MAX_MEMBERS = 256  # The most ELF files that are looked for inside one archive.
_MAX_FAILED_MEMBERS = 8
PAGE_SIZES = (64 << 10, 16 << 10, 4 << 10)  # A recording's machine may have had any of these.


def page_end(address: int, page_size: int) -> int:
    """Round an address up to a page boundary."""
    return address + page_size - 1 & -page_size


class DebugFileSource(Protocol):
    """The separate debug files of a binary."""

    problem: str  # What was wrong with a file that has been found so far, and the remedy.

    @property
    def local(self) -> list[Elf]:
        """The sound files that need no download."""

    def __iter__(self) -> Iterator[Elf]:
        """Yield all of them, best first. This may start a download."""

    def find_supplement(self, build_id: bytes, path: str) -> File | None:
        """Find a file that the DWARF refers to."""


class Binary:
    """One mapped file. Nothing is read from it until a sample needs it."""

    def __init__(self, record: Mmap) -> None:
        self.record = record  # Any one of the file's mappings.
        self.path = record.path.removesuffix(" (deleted)")
        self.mapped: File | None = None  # The whole file, once it has been found.
        self._members: dict[int, Binary] = {}

    @property
    def why_missing(self) -> str:
        """Why the mapped file could not be found, and the remedy."""
        return "it was deleted or replaced before memtrace could open it"

    def _open(self) -> Elf | None:
        raise NotImplementedError

    def _new_member(self, record: Mmap) -> "Binary":
        raise NotImplementedError

    def _search_debug_files(self, elf: Elf) -> DebugFileSource:
        raise NotImplementedError

    @cached_property
    def elf(self) -> Elf | None:
        """The contents, or None if the very file that was mapped is unavailable or is not ELF."""
        try:
            return self._open()
        except ElfError:
            return None

    @cached_property
    def file(self) -> File | None:
        """The ELF file on its own. For the vdso or a member of an archive, this is a copy."""
        elf = self.elf
        if elf and elf.file and not elf.base:
            return elf.file
        try:
            return File.in_memory([elf.bytes_at(0, min(elf.size, MAX_SECTION))]) if elf else None
        except ElfError:
            return None

    @property
    def build_id(self) -> bytes:
        """The build id, or b"" if it is unknown."""
        return self.elf.build_id if self.elf else b""

    @cached_property
    def debug_files(self) -> DebugFileSource | None:
        """The separate debug files, or None if the binary itself is unavailable."""
        return self._search_debug_files(self.elf) if self.elf else None

    def _first_file_with(self, has_part: Callable[[Elf], bool]) -> Elf | None:
        """Choose between the binary and its debug files. A damaged binary is the last resort."""
        own = self.elf if self.elf and has_part(self.elf) else None
        if own and not own.damage:
            return own
        return next(filter(has_part, self.debug_files or ()), own)

    @property
    def defect(self) -> str:
        """What is wrong with the binary or with a debug file, and the remedy; or ""."""
        if self.elf and self.elf.file and self.elf.damage:
            if self.elf.file.is_rewritten:
                return "it was overwritten before memtrace had read it"
            return f"{self.elf.file.path} is damaged ({self.elf.damage}); replace that file"
        return self.debug_files.problem if self.debug_files else ""

    @cached_property
    def dwarf_file(self) -> File | None:
        """The file that holds the DWARF: the binary itself, or a separate debug file."""
        found = self._first_file_with(lambda elf: elf.has_dwarf)
        if not found:
            return None
        return self.file if found is self.elf else found.file

    @property
    def why_no_dwarf(self) -> str:
        """Why DWARF that may exist could not be used, and the remedy; or "" if there is none."""
        return "" if self.dwarf_file else self.defect

    def other_debug_file(self, build_id: bytes, path: str) -> File | None:
        """Find the file that .gnu_debugaltlink names. A relative `path` starts at `dwarf_file`."""
        if not (self.debug_files and self.dwarf_file):
            return None
        path = os.path.join(os.path.dirname(self.dwarf_file.path), path)
        return self.debug_files.find_supplement(build_id, path)

    @cached_property
    def symbol_file(self) -> Elf | None:
        """The file that holds .symtab: the binary itself, or a separate debug file."""
        return self._first_file_with(lambda elf: elf.has_symtab)

    @cached_property
    def symbols(self) -> SymbolTable:
        """The functions and variables, by link-time address."""
        with contextlib.suppress(ElfError):
            if self.elf:
                return symbol_table(self.elf, self.symbol_file)
        return NO_SYMBOLS

    def member(self, record: Mmap) -> "Binary":
        """Return the binary for a mapping of code: this one, or another in the same archive."""
        if record.offset == self.record.offset or self.load(record) or not self.mapped:
            return self
        if record.offset not in self._members:
            # A JIT compiler may map its file very many times, and none of it is ELF.
            failures = sum(not member.elf for member in self._members.values())
            if failures >= _MAX_FAILED_MEMBERS or len(self._members) >= MAX_MEMBERS:
                return self
            self._members[record.offset] = self._new_member(record)
        return self._members[record.offset]

    def load(self, record: Mmap) -> tuple[int, int, int] | None:
        """For a mapping of code, return the load bias and the range that all segments span."""
        if not (record.prot & PROT_EXEC and self.elf):
            return None
        link_address = self.elf.code_address(record.offset - self.elf.base, record.length)
        if link_address is None:
            return None
        bias = record.start - link_address
        start = min(load.address for load in self.elf.loads)
        end = max(load.address + load.size for load in self.elf.loads)
        return bias & NA, start + bias & NA, end + bias & NA

    @property
    def code_shift(self) -> int:
        """The link-time address of the code minus its offset in the mapped file."""
        for load in self.elf.loads if self.elf else ():
            if load.is_code and self.elf:
                return load.address - load.offset - self.elf.base
        return 0

    def zeroed(self, page_size: int) -> list[tuple[int, int, int]]:
        """Return the ranges that the loader maps as anonymous memory, such as most of .bss.

        Each has its link-time start and end, and the last file-backed address before it.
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
