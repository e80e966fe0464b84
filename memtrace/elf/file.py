"""`Elf`, through which the symbolizer, the unwinder and the code analyses all read binaries.

It adds look-ups by address to `ElfHeaders`: bytes, symbols, relocations and PLT stubs. Every
address here is a link-time address, that is, one without the load bias of any process.
"""

import os
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from memtrace.elf.headers import (
    DYNSYM,
    SHF_ALLOC,
    SHT_NOBITS,
    SHT_REL,
    SHT_RELA,
    SYMTAB,
    ElfError,
    ElfHeaders,
    ReadFunction,
    string_at,
)
from memtrace.elf.plt import PltStub, find_stubs
from memtrace.files.untrusted import File
from memtrace.model.samples import Column

STT_NOTYPE, STT_OBJECT, STT_FUNC, _STT_TLS, STT_GNU_IFUNC = 0, 1, 2, 6, 10
# The start of the usual .eh_frame_hdr: version 1, with 32-bit entries relative to the section.
_EH_FRAME_HDR_FORMAT = b"\x01\x1b\x03\x3b"
_MAX_RELOCATION_TABLES = 8


class Symbol(NamedTuple):
    """A function or variable in a symbol table."""

    name: str
    start: int
    size: int


class Relocation(NamedTuple):
    """What the dynamic linker stores in one word."""

    kind: int
    name: str  # Empty if the relocation refers to no symbol.
    value: int | None  # The symbol's value plus the addend, or None if another binary defines it.


def _symbol_name(strings: bytes, offset: int) -> str:
    """Read a name from a string table, without its version suffix."""
    return os.fsdecode(string_at(strings, offset)).partition("@")[0]


class Elf(ElfHeaders):
    """A program, library or separate debug file. Any method may raise ElfError."""

    def __init__(self, read: ReadFunction, read_debug: ReadFunction | None = None) -> None:
        """`read_debug` reads the separate debug file, whose symbol table is then preferred."""
        super().__init__(read)
        self._debug = ElfHeaders(read_debug) if read_debug else None
        self.file: File | None = None
        self.base = 0  # The offset of the ELF header in `file`, which may be an archive.

    @classmethod
    def of(cls, file: File, base: int = 0) -> "Elf":
        """Read the ELF file that starts at offset `base` of an open file."""

        def read(offset: int, size: int) -> bytes:
            data = file.read(base + offset, size)
            return b"" if file.is_rewritten else data  # The file may hold another build by now.

        elf = cls(read)
        elf.file, elf.base = file, base
        return elf

    @classmethod
    def from_fds(cls, fd: int, debug_fd: int) -> "Elf":
        """Read a binary and its debug file, which may be the same. The caller keeps them open."""
        return cls(
            lambda offset, size: os.pread(fd, size, offset),
            lambda offset, size: os.pread(debug_fd, size, offset),
        )

    @classmethod
    def in_memory(cls, data: bytes) -> "Elf":
        """Read an ELF file from its bytes."""
        return cls(lambda offset, size: data[offset : offset + size])

    def read(self, address: int, size: int) -> bytes:
        """Read up to `size` bytes at an address, stopping at the end of the segment."""
        for load in self.loads:
            if 0 <= (offset := address - load.address) < load.file_size:
                return self.bytes_at(load.offset + offset, min(size, load.file_size - offset))
        return b""

    def code_offset(self, address: int) -> int | None:
        """Return the file offset of an address, or None if it is not in executable code."""
        for load in self.loads:
            if load.is_code and 0 <= address - load.address < load.file_size:
                return address - load.address + load.offset
        return None

    def code_address(self, offset: int, length: int) -> int | None:
        """Return the address at which a mapping of these file bytes starts, if it holds code."""
        if offset < 0:  # The mapping starts in an earlier member of an archive.
            return None
        for load in self.loads:
            if load.is_code and offset - load.file_size < load.offset < offset + length:
                return load.address - load.offset + offset
        return None

    def holds(self, address: int) -> bool:
        """Whether an address lies in a loaded segment, or just past its end."""
        return any(0 <= address - load.address <= load.size for load in self.loads)

    def in_section(self, address: int) -> bool:
        """Whether an address lies in a loaded section, unlike the tombstone of discarded code."""
        return any(s.flags & SHF_ALLOC and 0 <= address - s.address < s.size for s in self.sections)

    def _is_in_sections(self, address: int, *names: bytes) -> bool:
        return any(0 <= address - each.address < each.size for each in self.find_sections(*names))

    def is_constant(self, address: int) -> bool:
        """Whether an address lies in the read-only data."""
        return self._is_in_sections(address, b".rodata")

    def is_got(self, address: int) -> bool:
        """Whether an address lies in the global offset table."""
        return self._is_in_sections(address, b".got", b".got.plt")

    @property
    def has_address_table(self) -> bool:
        """Whether the DWARF gives addresses as indexes into .debug_addr, as clang's does."""
        return (self._debug or self).has_debug_section(b"addr")

    @cached_property
    def function_starts(self) -> Column:
        """The sorted addresses in .eh_frame_hdr, which also lists functions that have no symbol."""
        section = self.named.get(b".eh_frame_hdr")
        data = self.contents(section) if section and section.type != SHT_NOBITS else b""
        if not section or len(data) < 12 or not data.startswith(_EH_FRAME_HDR_FORMAT):
            return np.empty(0, np.uint64)
        offsets = np.frombuffer(data, self.order + "i4", (len(data) - 12) // 4, 12)[::2]
        return np.sort(offsets.astype(np.int64).view(np.uint64) + np.uint64(section.address))

    @property
    def has_full_symbols(self) -> bool:
        """Whether the binary or its debug file has .symtab."""
        return self.has_symtab or bool(self._debug and self._debug.has_symtab)

    @cached_property
    def _symbol_table(self) -> tuple[NDArray[Any], bytes]:
        """The defined symbols of the fullest symbol table, and their string table."""
        for source, table_type in ((self._debug or self, SYMTAB), (self, SYMTAB), (self, DYNSYM)):
            if section := source.first(table_type):
                entries, names = source.symbols(section)
                return entries[entries["section"] > 0], names
        return np.empty(0, [(field, "u8") for field in ("name", "info", "value", "size")]), b""

    def thread_local_names_at(self, offset: int) -> list[str]:
        """Name every thread-local variable that starts at an offset in the TLS block."""
        entries, names = self._symbol_table
        found = entries[(entries["info"] & 15 == _STT_TLS) & (entries["value"] == offset)]
        return [_symbol_name(names, name) for name in found["name"].tolist()]

    @cached_property
    def _sorted_symbols(self) -> tuple[Column, NDArray[Any], bytes]:
        """The addresses, entries and names of the functions and variables that have a size."""
        entries, names = self._symbol_table
        entries = entries[
            np.isin(entries["info"] & 15, (STT_OBJECT, STT_FUNC)) & (entries["size"] > 0)
        ]
        entries = entries[np.argsort(entries["value"], kind="stable")]
        return entries["value"].astype(np.uint64), entries, names

    def names_at(self, address: int) -> list[str]:
        """Name every symbol that starts at an address. Identical code folding leaves several."""
        starts, entries, names = self._sorted_symbols
        key = np.uint64(address % (1 << 64))
        aliases = entries[starts.searchsorted(key) : starts.searchsorted(key, "right")]
        return [_symbol_name(names, int(alias["name"])) for alias in aliases]

    def symbol_at(self, address: int) -> Symbol | None:
        """Return the function or variable that contains an address."""
        starts, entries, names = self._sorted_symbols
        if not 0 <= address < 1 << 64:
            return None
        index = int(starts.searchsorted(np.uint64(address), "right")) - 1
        if index < 0 or address - int(starts[index]) >= (size := int(entries["size"][index])):
            return None
        return Symbol(_symbol_name(names, int(entries["name"][index])), int(starts[index]), size)

    def find_functions(self, names: Iterable[str]) -> Iterator[tuple[str, int]]:
        """Yield the name and address of every definition of these functions.

        A name has several definitions if it is versioned or has a static namesake. The global one
        comes last, so that it wins when the result is made into a dict.
        """
        patterns = {name: re.escape(os.fsencode(name)) + b"\0" for name in names}
        for section in filter(None, map(self.first, (SYMTAB, DYNSYM))):
            symbols, strings = self.symbols(section)
            # A linker may store a name as the tail of a longer one, so every match is a candidate.
            wanted = {
                m.start(): n for n, each in patterns.items() for m in re.finditer(each, strings)
            }
            is_function = (symbols["info"] & 15 == STT_FUNC) & (symbols["section"] != 0)
            chosen = symbols[is_function & np.isin(symbols["name"], list(wanted))]
            for symbol in chosen[np.argsort(chosen["info"] >> 4 != 0, kind="stable")]:
                yield wanted[int(symbol["name"])], int(symbol["value"])

    @cached_property
    def function_boundaries(self) -> Column:
        """The sorted start addresses of all functions that .eh_frame_hdr or a symbol reveals."""
        entries, _ = self._symbol_table
        named = entries["value"][entries["info"] & 15 == STT_FUNC].astype(np.uint64)
        return np.union1d(self.function_starts, named)

    def function_extent(self, address: int) -> range:
        """Return the range from the start of the function at an address to the next, if known."""
        starts = self.function_boundaries
        following = int(starts.searchsorted(np.uint64(address), side="right"))
        if not following:
            return range(0)
        end = int(starts[following]) if following < len(starts) else address + 4096
        return range(int(starts[following - 1]), end)

    def variables_at(self, addresses: Column) -> NDArray[np.intp]:
        """For each address, return a number that identifies the variable containing it, or -1."""
        starts, entries, _ = self._sorted_symbols
        if not len(starts):
            return np.full(len(addresses), -1)
        indexes = starts.searchsorted(addresses, "right") - 1
        found = entries[indexes]
        is_inside = addresses - starts[indexes] < found["size"]
        return np.where(is_inside & (found["info"] & 15 == STT_OBJECT), indexes, -1)

    def addresses_named(self, substring: str, limit: int) -> Iterator[int]:
        """Yield the addresses of the first `limit` symbols whose names contain `substring`."""
        (_, entries, names), position = self._sorted_symbols, 0
        for _ in range(limit):
            if (position := names.find(os.fsencode(substring), position + 1)) < 0:
                return
            start = names.rfind(b"\0", 0, position) + 1
            yield from entries["value"][entries["name"] == start][:1].tolist()

    @cached_property
    def dynamic_relocations(self) -> tuple[Column, Column, NDArray[np.int64]]:
        """The r_offset, r_info and r_addend of each relocation of the loader, sorted by address."""
        columns = [(np.empty(0, np.uint64), np.empty(0, np.uint64), np.empty(0, np.int64))]
        tables = [s for s in self.sections if s.type in (SHT_RELA, SHT_REL) and s.address]
        for table in tables[:_MAX_RELOCATION_TABLES]:
            layout = "offset:u{0} info:u{0}" + " addend:i{0}" * (table.type == SHT_RELA)
            rows = self.array(table, layout.format(8), layout.format(4))
            addends = rows["addend"] if table.type == SHT_RELA else np.zeros(len(rows), np.int64)
            columns.append((rows["offset"], rows["info"], addends))
        addresses, infos, addends = map(np.concatenate, zip(*columns, strict=True))
        order = np.argsort(addresses, kind="stable")
        return addresses[order], infos[order], addends[order]

    @cached_property
    def _dynamic_symbols(self) -> tuple[NDArray[Any], bytes]:
        section = self.first(DYNSYM)
        return self.symbols(section) if section else (np.empty(0), b"")

    def relocation(self, address: int) -> Relocation | None:
        """Return the dynamic relocation of the word at an address."""
        addresses, infos, addends = self.dynamic_relocations
        if not 0 <= address < 1 << 64:
            return None
        index = int(addresses.searchsorted(np.uint64(address)))
        if index == len(addresses) or int(addresses[index]) != address:
            return None
        symbol_index, kind = divmod(int(infos[index]), 1 << (32 if self.wide else 8))
        addend = int(addends[index])
        if not symbol_index:
            return Relocation(kind, "", addend)
        symbols, names = self._dynamic_symbols
        if symbol_index >= len(symbols):
            raise ElfError
        symbol = symbols[symbol_index]
        value = int(symbol["value"]) + addend if symbol["section"] else None
        return Relocation(kind, os.fsdecode(string_at(names, int(symbol["name"]))), value)

    @cached_property
    def plt_stubs(self) -> dict[int, PltStub]:
        """The PLT stubs, by their start addresses."""
        return {stub.start: stub for stub in find_stubs(self)}

    @cached_property
    def plt_imports(self) -> dict[int, str]:
        """The name of the dynamic symbol that each PLT stub jumps to, by the stub's address."""
        relocations = {start: self.relocation(stub.slot) for start, stub in self.plt_stubs.items()}
        return {start: each.name for start, each in relocations.items() if each and each.name}

    def got_slot_name(self, slot: int) -> str:
        """Name the function whose address the dynamic linker stores in a slot, or return ""."""
        relocation = self.relocation(slot)
        if relocation and not relocation.name and (symbol := self.symbol_at(relocation.value or 0)):
            return symbol.name
        return relocation.name if relocation else ""

    def callee_name(self, target: int) -> str:
        """Name the function that a direct call reaches, looking through the PLT, or return ""."""
        if symbol := self.symbol_at(target):
            return symbol.name
        return self.got_slot_name(self.plt_stubs[target].slot) if target in self.plt_stubs else ""
