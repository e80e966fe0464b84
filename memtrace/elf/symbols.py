"""Builds the symbolizer's table for one binary, from every source of names that the binary has.

The sources are .symtab (its own, a separate debug file's, or the MiniDebugInfo in .gnu_debugdata),
.dynsym, Go's pclntab and the PLT. Where several symbols share an address, they are ranked so that
the name shown is the one that perf shows.
"""

import bisect
import contextlib
import os
from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from memtrace.elf.file import STT_FUNC, STT_GNU_IFUNC, STT_NOTYPE, STT_OBJECT, Elf
from memtrace.elf.headers import (
    ARM,
    DYNSYM,
    MAX_SECTION,
    SHF_ALLOC,
    SHF_EXECINSTR,
    SYMTAB,
    ElfError,
    Section,
    string_at,
)
from memtrace.elf.pclntab import go_functions
from memtrace.elf.symbol_table import SymbolTable, preferred
from memtrace.model.samples import Column

_STB_GLOBAL, _STB_WEAK = 1, 2
_MAX_IFUNCS, _MAX_ALIASES = 4096, 64


class _SectionSymbols:
    """The functions and variables in one symbol table section."""

    def __init__(self, elf: Elf, source: Elf, section: Section) -> None:
        """`section` is in `source`, which is either `elf` itself or its debug file."""
        symbols, self._strings = source.symbols(section)
        sections = [(s.flags, min(s.address + s.size, 1 << 63)) for s in source.sections]
        section_indexes = np.minimum(symbols["section"], len(sections))
        flags, section_ends = np.array([*sections, (0, 0)], np.uint64)[section_indexes].T
        is_code, types = flags & SHF_EXECINSTR != 0, symbols["info"] & 15
        characters = np.frombuffer(self._strings + b"\0", np.uint8)
        initials = characters[np.minimum(symbols["name"], len(self._strings))]
        # Assembly labels have no type. Arm's mapping symbols, which start with $, are not labels.
        is_label = (types == STT_NOTYPE) & is_code & (initials != ord("$"))
        is_typed = np.isin(types, (STT_OBJECT, STT_FUNC, STT_GNU_IFUNC)) & (flags & SHF_ALLOC != 0)
        keep = (is_label | is_typed) & (initials != 0)
        self._symbols, section_ends, is_code = symbols[keep], section_ends[keep], is_code[keep]

        starts = self._symbols["value"].astype(np.uint64)
        sizes = self._symbols["size"].astype(np.uint64)
        if elf.machine == ARM:  # The lowest bit of a function's address marks Thumb code.
            starts[is_code] &= ~np.uint64(1)
        self.starts, self.ends = starts, starts + sizes
        # A code symbol with no size extends to the next function, named or not, or to the end of
        # its section. That does not apply to a mere alias of a symbol that has a size.
        unsized = np.flatnonzero((sizes == 0) & is_code)
        sized = np.sort(starts[sizes != 0])  # np.isin would be ten times slower.
        first, end = (sized.searchsorted(starts[unsized], side) for side in ("left", "right"))
        unsized = unsized[first == end]
        following = elf.function_starts.searchsorted(starts[unsized], side="right")
        next_starts = np.append(elf.function_starts, np.uint64(1 << 63))[following]
        self.ends[unsized] = np.minimum(section_ends[unsized], next_starts)

    def name(self, index: int) -> str:
        return os.fsdecode(string_at(self._strings, int(self._symbols["name"][index])))

    def rank(self, index: int) -> tuple[int, ...]:
        """Of the symbols at one address, the one with the lowest rank is shown."""
        binding = self._symbols["info"][index] >> 4
        is_unsized = self._symbols["size"][index] == 0
        return (
            is_unsized,
            binding == _STB_WEAK,
            binding != _STB_GLOBAL,
            *preferred(self.name(index)),
        )

    def ifunc_names(self) -> dict[int, str]:
        """Map the address of each indirect function's resolver to the function's name."""
        indexes = np.flatnonzero(self._symbols["info"] & 15 == STT_GNU_IFUNC)[:_MAX_IFUNCS]
        best_last = sorted(indexes.tolist(), key=self.rank, reverse=True)
        return {int(self.starts[index]): self.name(index) for index in best_last}


class _SyntheticSymbols(NamedTuple):
    """Functions that no symbol table lists. Their names outrank any other at the same address."""

    starts: Column
    ends: Column
    name: Callable[[int], str]

    def rank(self, index: int) -> tuple[int, ...]:
        return (-1,)


def _mini_debug_info(elf: Elf) -> Elf | None:
    """Unpack .gnu_debugdata, an xz-compressed ELF file that names the unexported functions."""
    section = elf.named.get(b".gnu_debugdata")
    if not section:
        return None
    import lzma  # Few files need it.

    try:
        decompressor = lzma.LZMADecompressor(lzma.FORMAT_XZ, memlimit=MAX_SECTION)
        return Elf.in_memory(decompressor.decompress(elf.contents(section), MAX_SECTION))
    except lzma.LZMAError:
        return None


def _read_tables(elf: Elf, symtab_file: Elf | None) -> list[_SectionSymbols]:
    """Read .symtab and then .dynsym. If one of them is damaged, the other is still used."""
    tables = []
    with contextlib.suppress(ElfError):
        source = symtab_file or _mini_debug_info(elf)
        if source and (section := source.first(SYMTAB)):
            tables.append(_SectionSymbols(elf, source, section))
    with contextlib.suppress(ElfError):
        if section := elf.first(DYNSYM):
            tables.append(_SectionSymbols(elf, elf, section))
    return tables


def _plt_symbols(elf: Elf, tables: list[_SectionSymbols]) -> _SyntheticSymbols:
    """Name each stub NAME@plt. A stub for a local indirect function is named by its resolver."""
    ifuncs = {address: name for table in tables for address, name in table.ifunc_names().items()}
    ranges, names = [], []
    with contextlib.suppress(ElfError):
        for stub in elf.plt_stubs.values():
            relocation = elf.relocation(stub.slot)
            if relocation and (name := relocation.name or ifuncs.get(relocation.value or 0)):
                ranges.append((stub.start, stub.end))
                names.append(f"{name}@plt")
    starts, ends = np.array(ranges, np.uint64).reshape(-1, 2).T
    return _SyntheticSymbols(starts, ends, names.__getitem__)


def symbol_table(elf: Elf, debug_file: Elf | None) -> SymbolTable:
    """Merge the functions and variables of a binary and of its separate debug file, if any."""
    symtab_file = debug_file or (elf if elf.has_symtab else None)
    tables = _read_tables(elf, symtab_file)
    parts: list[_SectionSymbols | _SyntheticSymbols] = [*tables]
    with contextlib.suppress(ElfError):
        if not symtab_file and (functions := go_functions(elf)):
            parts.append(_SyntheticSymbols(*functions))
    parts.append(_plt_symbols(elf, tables))
    first_indexes = [0, *accumulate(len(part.starts) for part in parts)]

    def choose_name(indexes: list[int]) -> str:
        aliases = []
        # The last index is always considered, because the synthetic symbols come last.
        for merged_index in (*indexes[:_MAX_ALIASES], indexes[-1]):
            part = bisect.bisect(first_indexes, merged_index) - 1
            index = merged_index - first_indexes[part]
            is_fallback = bool(symtab_file) and 0 < part < len(tables)  # .dynsym after .symtab
            aliases.append((is_fallback, parts[part].rank(index), part, index))
        *_, part, index = min(aliases)
        return parts[part].name(index)

    starts = np.concatenate([part.starts for part in parts])
    return SymbolTable(starts, np.concatenate([part.ends for part in parts]), choose_name)
