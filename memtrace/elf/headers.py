"""The structure of an ELF file: its header, segments, sections and notes.

This is the lower half of `Elf`, which works with file offsets. It reads either class (32-bit
or 64-bit) in either byte order. The files belong to other people and may be damaged, so every size
is checked before it is used, and any method may raise ElfError.
"""

import contextlib
import os
import struct
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

MAX_SECTION = 256 << 20  # The largest number of bytes that is read at once.
_MAX_NOTE_BYTES = 64 << 10
_MAX_SEGMENTS = 256

# These constants are from <elf.h>.
I386, ARM, X86_64, AARCH64 = 3, 40, 62, 183
SYMTAB, SHT_RELA, _SHT_NOTE, SHT_NOBITS, SHT_REL, DYNSYM = 2, 4, 7, 8, 9, 11
_PT_LOAD, _PT_INTERP, _PT_NOTE, _PT_TLS = 1, 3, 4, 7
SHF_ALLOC, SHF_EXECINSTR = 2, 4
_ET_EXEC, _PF_X, _NT_GNU_BUILD_ID = 2, 1, 3

_GO_SECTIONS = (b".gopclntab", b".go.buildinfo", b".note.go.buildid")

ReadFunction = Callable[[int, int], bytes]  # Takes an offset and a size, as pread(2) does.


class ElfError(ValueError):
    """The data is not an ELF file, or the file is damaged."""


class Segment(NamedTuple):
    """A program header."""

    type: int
    flags: int
    offset: int
    address: int
    file_size: int
    size: int  # The size in memory.
    alignment: int

    @property
    def is_code(self) -> bool:
        """Whether the segment is executable."""
        return bool(self.flags & _PF_X)


class Section(NamedTuple):
    """A section header."""

    name: int  # An offset in the table of section names.
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int


def same_build(one: bytes, other: bytes) -> bool:
    """Compare two build ids, allowing for the zeros with which old perf pads a short one."""
    return bool(one) and one.ljust(20, b"\0") == other.ljust(20, b"\0")


def build_id_in(notes: bytes, byte_order: str = "=") -> bytes:
    """Return the GNU build id in a sequence of ELF notes, or b"" if there is none."""
    offset = 0
    while offset + 12 <= len(notes):
        name_size, size, kind = struct.unpack_from(byte_order + "III", notes, offset)
        descriptor = offset + 12 + (name_size + 3 & ~3)
        if kind == _NT_GNU_BUILD_ID and notes[offset + 12 : descriptor] == b"GNU\0":
            return notes[descriptor : descriptor + min(size, 64)]
        offset = descriptor + (size + 3 & ~3)
    return b""


def string_at(table: bytes, offset: int) -> bytes:
    """Return an entry of a string table, truncated to a length that no real name reaches."""
    return table[offset : offset + 8192].partition(b"\0")[0]


class ElfHeaders:
    """The headers of an ELF file, and the contents of its sections."""

    def __init__(self, read: ReadFunction) -> None:
        self._pread = read
        ident = self.bytes_at(0, 16)
        if ident[:4] != b"\x7fELF":
            raise ElfError
        self.wide = ident[4] == 2
        self.order = ">" if ident[5] == 2 else "<"
        (header,) = self._unpack(16, 1, "HH4xQQQ8xH2xHH", "HH4xIII8xH2xHH")
        file_type, self.machine, self.entry_point, phoff, self._shoff = header[:5]
        phnum, self._shnum, self._shstrndx = header[5:]
        self._headers_end = self._shoff + self._shnum * (64 if self.wide else 40)
        self.is_x86_64 = self.machine == X86_64 and self.wide
        # The code of a position-dependent executable may hold addresses as plain constants.
        self.is_fixed = file_type == _ET_EXEC
        rows = self._unpack(phoff, min(phnum, _MAX_SEGMENTS), "IIQQ8xQQQ", "III4xIIII")
        if not self.wide:  # A 32-bit program header has its flags second to last.
            rows = [(row[0], row[5], *row[1:5], row[6]) for row in rows]
        self._segments = [Segment(*row) for row in rows]
        self.loads = [segment for segment in self._segments if segment.type == _PT_LOAD]

    @property
    def size(self) -> int:
        """The size of the file, judged by the last byte that any header refers to."""
        ends = [self._headers_end, *(load.offset + load.file_size for load in self.loads)]
        return max(ends + [s.offset + s.size for s in self.sections if s.type != SHT_NOBITS])

    def bytes_at(self, offset: int, size: int) -> bytes:
        """Read exactly `size` bytes at a file offset."""
        try:
            data = self._pread(offset, size) if size <= MAX_SECTION else b""
        except (OSError, OverflowError):
            raise ElfError from None
        if len(data) != size:
            raise ElfError
        return data

    def _unpack(self, offset: int, count: int, elf64: str, elf32: str) -> list[tuple[int, ...]]:
        layout = struct.Struct(self.order + (elf64 if self.wide else elf32))
        return list(layout.iter_unpack(self.bytes_at(offset, count * layout.size)))

    @cached_property
    def sections(self) -> list[Section]:
        """The section headers. The list is empty if they cannot be read; see `damage`."""
        with contextlib.suppress(ElfError):
            rows = self._unpack(self._shoff, self._shnum, "IIQQQQI20x", "7I12x")
            return [Section(*row) for row in rows]
        return []

    def section(self, index: int) -> Section:
        """Return the section with an index, such as the `link` of another section."""
        if index >= len(self.sections):
            raise ElfError
        return self.sections[index]

    @cached_property
    def named(self) -> dict[bytes, Section]:
        """The section headers by name."""
        with contextlib.suppress(ElfError):
            table = self.section(self._shstrndx)
            names = self.bytes_at(table.offset, min(table.size, 1 << 20))
            return {string_at(names, section.name)[:64]: section for section in self.sections}
        return {}

    @cached_property
    def damage(self) -> str:
        """What is wrong with the file's structure, or "" if it looks sound.

        Without this check, a file that was truncated or partly overwritten would pass for a
        stripped one. A separate debug file keeps its binary's segment headers, so the sections
        alone show where it should end.
        """
        extents = [(s.offset, s.size) for s in self.sections if s.type != SHT_NOBITS]
        extents = extents or [(load.offset, load.file_size) for load in self.loads]
        end = max(1, self._headers_end, *(start + size for start, size in extents))
        try:
            self.bytes_at(end - 1, 1)
        except ElfError:
            return "it is truncated"
        has_names = any(name.startswith(b".") for name in self.named)
        if self._shnum and not (has_names and all(s.type for s in self.sections[1:])):
            return "its section headers are invalid"
        return "" if self._is_symtab_valid() else "its symbol table is invalid"

    def _is_symtab_valid(self) -> bool:
        if not (section := self.first(SYMTAB)) or section.size > MAX_SECTION:
            return True
        try:
            symbols, strings = self.symbols(section)
        except ElfError:
            return False
        names = symbols["name"]
        if not len(names) or names.max() >= len(strings) or strings[-1]:
            return False
        # Zeroed blocks show as functions and variables without names, or as all-zero entries.
        is_nameless = np.frombuffer(strings, np.uint8)[names] == 0
        is_null = (symbols["info"] == 0) & (symbols["section"] == 0)
        return not (is_nameless & (is_null | (symbols["size"] > 0)))[1:].any()

    def find_sections(self, *names: bytes) -> list[Section]:
        """Return those of the named sections that exist, in the order of `names`."""
        return [self.named[name] for name in names if name in self.named]

    def first(self, section_type: int) -> Section | None:
        """Return the first section of a type."""
        return next((section for section in self.sections if section.type == section_type), None)

    def contents(self, section: Section) -> bytes:
        """Read a whole section, without decompressing it."""
        return self.bytes_at(section.offset, section.size)

    def array(self, section: Section, elf64: str, elf32: str) -> NDArray[Any]:
        """Read a section as a structured array. Each layout is written as "name:u4 value:u8"."""
        members = (member.split(":") for member in (elf64 if self.wide else elf32).split())
        layout = np.dtype([(name, self.order + kind) for name, kind in members])
        data = self.contents(section)
        return np.frombuffer(data, layout, len(data) // layout.itemsize)

    def symbols(self, section: Section) -> tuple[NDArray[Any], bytes]:
        """Read the entries of a symbol table, and its string table."""
        elf64 = "name:u4 info:u1 other:u1 section:u2 value:u8 size:u8"
        elf32 = "name:u4 value:u4 size:u4 info:u1 other:u1 section:u2"
        return self.array(section, elf64, elf32), self.contents(self.section(section.link))

    def has_debug_section(self, name: bytes) -> bool:
        """Whether the file has .debug_NAME, or its older compressed form .zdebug_NAME."""
        found = self.find_sections(b".debug_" + name, b".zdebug_" + name)
        return any(section.type != SHT_NOBITS for section in found)

    @cached_property
    def has_symtab(self) -> bool:
        """Whether the file has a full symbol table, beyond the symbols that it exports."""
        return bool(self.first(SYMTAB))

    @cached_property
    def has_dwarf(self) -> bool:
        """Whether the file has DWARF that describes its lines and types."""
        return self.has_debug_section(b"info")

    @property
    def is_stripped(self) -> bool:
        """Whether the file lacks .symtab or DWARF, which a separate debug file may supply."""
        return not (self.has_symtab and self.has_dwarf)

    @property
    def is_go(self) -> bool:
        """Whether the file holds code from the Go toolchain."""
        return bool(self.find_sections(*_GO_SECTIONS))

    @property
    def interpreter(self) -> str | None:
        """The path of the dynamic linker that the program asks for, if it has one."""
        for segment in self._segments:
            if segment.type == _PT_INTERP:
                return os.fsdecode(string_at(self.bytes_at(segment.offset, segment.file_size), 0))
        return None

    @cached_property
    def thread_block_size(self) -> int:
        """How far below the thread pointer an executable's thread-local variables start."""
        for tls in self._segments:
            if tls.type == _PT_TLS:
                return tls.size + -(tls.address + tls.size) % max(tls.alignment, 1)
        return 0

    @property
    def build_id(self) -> bytes:
        """The build id, truncated to the 20 bytes that perf stores, or b"" if there is none."""
        return self.whole_build_id[:20]

    @cached_property
    def whole_build_id(self) -> bytes:
        """The build id at its full length, or b"" if there is none."""
        notes = [(s.offset, s.file_size) for s in self._segments if s.type == _PT_NOTE]
        # Go's linker leaves the note outside PT_NOTE. An image in memory has no section headers.
        return self._find_build_id(notes) or self._find_build_id(
            [(s.offset, s.size) for s in self.sections if s.type == _SHT_NOTE]
        )

    def _find_build_id(self, extents: list[tuple[int, int]]) -> bytes:
        for offset, size in extents[:16]:
            notes = self._pread(offset, min(size, _MAX_NOTE_BYTES)) if offset < 1 << 62 else b""
            if found := build_id_in(notes, self.order):
                return found
        return b""
