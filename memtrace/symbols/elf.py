"""The headers of an ELF file of any class and byte order, read with every size checked."""

import struct
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

MAX_SECTION = 256 << 20
_MAX_NOTES = 64 << 10
_MAX_SEGMENTS = 256
_LOAD, _NOTE, _EXECUTABLE, _BUILD_ID = 1, 4, 1, 3
_SECTION_NOTE = 7


class Corrupt(ValueError):
    """Not an ELF file, or a damaged one."""


class Segment(NamedTuple):
    """A program header."""

    type: int
    flags: int
    offset: int
    address: int
    file_size: int
    size: int


class Section(NamedTuple):
    """A section header."""

    name: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int


def build_id_in(notes: bytes, order: str = "=") -> bytes:
    """The GNU build id among some ELF notes, cut to the 20 bytes that perf keeps."""
    at = 0
    while at + 12 <= len(notes):
        name_size, size, kind = struct.unpack_from(order + "III", notes, at)
        body = at + 12 + (name_size + 3 & ~3)
        if kind == _BUILD_ID and notes[at + 12 : body] == b"GNU\0":
            return notes[body : body + min(size, 20)]
        at = body + (size + 3 & ~3)
    return b""


def string_at(table: bytes, offset: int) -> bytes:
    """An entry of a string table, cut to a length that no real name has."""
    return table[offset : offset + 8192].partition(b"\0")[0]


class Elf:
    """Anything here may raise Corrupt."""

    def __init__(self, read: Callable[[int, int], bytes]) -> None:
        self._read = read
        ident = self.bytes_at(0, 16)
        if ident[:4] != b"\x7fELF":
            raise Corrupt
        self.wide, self.order = ident[4] == 2, ">" if ident[5] == 2 else "<"
        (header,) = self._structs(16, 1, "2xH4x8xQQ8xH2xHH", "2xH4x4xII8xH2xHH")
        self.machine, segments_at, self._sections_at, count, *self._section_counts = header
        rows = self._structs(segments_at, min(count, _MAX_SEGMENTS), "IIQQ8xQQ8x", "III4xIII4x")
        segments = [Segment(*r) if self.wide else Segment(r[0], r[5], *r[1:5]) for r in rows]
        self.loads = [segment for segment in segments if segment.type == _LOAD]
        self._notes = [(s.offset, s.file_size) for s in segments if s.type == _NOTE]

    def bytes_at(self, offset: int, size: int) -> bytes:
        """Exactly these bytes of the file."""
        try:
            data = self._read(offset, size) if size <= MAX_SECTION else b""
        except (OSError, OverflowError):
            raise Corrupt from None
        if len(data) != size:
            raise Corrupt
        return data

    def _structs(self, offset: int, count: int, wide: str, narrow: str) -> list[tuple[int, ...]]:
        layout = struct.Struct(self.order + (wide if self.wide else narrow))
        return list(layout.iter_unpack(self.bytes_at(offset, count * layout.size)))

    def array(self, section: Section, wide: str, narrow: str) -> NDArray[Any]:
        """A section's entries. A layout reads "name:u4 value:u8"."""
        members = (member.split(":") for member in (wide if self.wide else narrow).split())
        layout = np.dtype([(name, self.order + kind) for name, kind in members])
        data = self.bytes_at(section.offset, section.size)
        return np.frombuffer(data, layout, len(data) // layout.itemsize)

    @cached_property
    def sections(self) -> list[Section]:
        """The section headers."""
        rows = self._structs(self._sections_at, self._section_counts[0], "IIQQQQI20x", "7I12x")
        return [Section(*row) for row in rows]

    def section(self, number: int) -> Section:
        """The section that another one links to."""
        if number >= len(self.sections):
            raise Corrupt
        return self.sections[number]

    def contents(self, section: Section) -> bytes:
        """A section's bytes."""
        return self.bytes_at(section.offset, section.size)

    @cached_property
    def named(self) -> dict[bytes, Section]:
        """The sections by name."""
        table = self.section(self._section_counts[1]) if self.sections else None
        names = self.bytes_at(table.offset, min(table.size, 1 << 20)) if table else b""
        return {string_at(names, section.name)[:64]: section for section in self.sections}

    @cached_property
    def build_id(self) -> bytes:
        """Empty if it has none."""
        places = self._notes or [
            (s.offset, s.size) for s in self.sections if s.type == _SECTION_NOTE
        ]
        notes = (self._read(at, min(size, _MAX_NOTES)) for at, size in places[:16] if not at >> 62)
        return next(filter(None, (build_id_in(data, self.order) for data in notes)), b"")

    def code_address(self, offset: int, length: int) -> int | None:
        """The address that the linker gave to `offset`, where a mapping of code starts there."""
        for load in self.loads:
            if load.flags & _EXECUTABLE and offset - load.file_size < load.offset < offset + length:
                return load.address - load.offset + offset
        return None
