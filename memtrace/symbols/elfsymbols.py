"""The symbols of an ELF file: its symbol tables, and the stubs of its PLT."""

import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from memtrace.symbols.elf import Elf, Section, string_at
from memtrace.symbols.table import SymbolTable, preferred

_SYMTAB, _DYNSYM = 2, 11
_NO_TYPE, _OBJECT, _FUNCTION, _INDIRECT = 0, 1, 2, 10
_GLOBAL, _WEAK = 1, 2
_ALLOCATED, _CODE = 2, 4
_ARM, _X86_64, _AARCH64 = 40, 62, 183
_PLT_HEADER = {_X86_64: 16, _AARCH64: 32}
_PLT_ENTRY = 16


def _entries(elf: Elf, section: Section) -> tuple[NDArray[Any], bytes]:
    wide = "name:u4 info:u1 other:u1 section:u2 value:u8 size:u8"
    narrow = "name:u4 value:u4 size:u4 info:u1 other:u1 section:u2"
    return elf.array(section, wide, narrow), elf.contents(elf.section(section.link))


def _first(elf: Elf, kind: int) -> Section | None:
    return next((section for section in elf.sections if section.type == kind), None)


def is_stripped(elf: Elf) -> bool:
    """Whether it has at most the symbols that it exports."""
    return not _first(elf, _SYMTAB)


def _stubs(elf: Elf) -> list[tuple[int, int, str]]:
    """Stubs come in the order of their slots in the GOT."""
    relocations, second = elf.named.get(b".rela.plt"), elf.named.get(b".plt.sec")
    plt = second or elf.named.get(b".plt")
    if not (relocations and relocations.link and plt and elf.wide and elf.machine in _PLT_HEADER):
        return []
    slots = np.sort(
        elf.array(relocations, "slot:u8 info:u8 addend:u8", "")[: 1 << 17], order="slot"
    )
    symbols, strings = _entries(elf, elf.section(relocations.link))
    first = plt.address + (0 if second else _PLT_HEADER[elf.machine])
    starts = range(first, min(plt.address + plt.size, 1 << 63), _PLT_ENTRY)
    return [
        (
            start,
            start + _PLT_ENTRY,
            os.fsdecode(string_at(strings, int(symbols["name"][n]))) + "@plt",
        )
        for start, n in zip(starts, (slots["info"] >> 32).tolist(), strict=False)
        if 0 < n < len(symbols)
    ]


def symbol_table(elf: Elf, debug: Elf | None) -> SymbolTable:
    """Functions and variables, from the separate `debug` file where there is one."""
    source = debug or elf
    section = _first(source, _SYMTAB) or _first(source, _DYNSYM) or Section(*[0] * 7)
    symbols, strings = _entries(source, section)
    bounds = [(s.flags, min(s.address + s.size, 1 << 63)) for s in source.sections]
    flags, limits = np.array([*bounds, (0, 0)], np.uint64)[
        np.minimum(symbols["section"], len(bounds))
    ].T
    kind = symbols["info"] & 15
    initial = np.frombuffer(strings + b"\0", np.uint8)[np.minimum(symbols["name"], len(strings))]
    # Assembly leaves labels untyped; on Arm, those that start with $ only mark code and data.
    labels = (kind == _NO_TYPE) & (flags & _CODE != 0) & (initial != ord("$"))
    typed = np.isin(kind, (_OBJECT, _FUNCTION, _INDIRECT)) & (flags & _ALLOCATED != 0)
    keep = (labels | typed) & (initial != 0)
    symbols, limits, is_code = symbols[keep], limits[keep], flags[keep] & _CODE != 0

    stubs = _stubs(elf)
    starts, sizes = symbols["value"].astype(np.uint64), symbols["size"].astype(np.uint64)
    if elf.machine == _ARM:  # the lowest bit of a function's address means Thumb
        starts -= (starts & 1) * is_code
    ends = np.where((sizes == 0) & is_code, limits, starts + sizes)  # in effect, to the next one
    sized = np.isin(starts, starts[sizes != 0])
    ends = np.where((sizes == 0) & sized, starts, ends)

    def name(position: int) -> str:
        return os.fsdecode(string_at(strings, int(symbols["name"][position])))

    def rank(position: int) -> tuple[int, ...]:
        binding = symbols["info"][position] >> 4
        return (
            sizes[position] == 0,
            binding == _WEAK,
            binding != _GLOBAL,
            *preferred(name(position)),
        )

    def choose(positions: list[int]) -> str:
        if positions[-1] >= len(symbols):
            return stubs[positions[-1] - len(symbols)][2]
        return name(min(positions[:64], key=rank))

    stub_starts, stub_ends = np.array([s[:2] for s in stubs], np.uint64).reshape(-1, 2).T
    return SymbolTable(np.append(starts, stub_starts), np.append(ends, stub_ends), choose)
