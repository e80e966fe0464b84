"""Reads function names from pclntab, the table that Go's runtime needs and stripping leaves in.

The table has a header, a sorted list of (entry address, record offset) pairs, and a record for each
function that points to its name. The header's magic number tells which layout is used.
"""

import os
import re
import struct
from collections.abc import Callable
from itertools import islice

import numpy as np

from memtrace.elf.file import Elf
from memtrace.elf.headers import ElfError, Section, string_at
from memtrace.model.samples import Column

_GO_1_2, _GO_1_16, _GO_1_18, _GO_1_20 = 0xFFFFFFFB, 0xFFFFFFFA, 0xFFFFFFF0, 0xFFFFFFF1
# In a position-independent program, the table has no section of its own.
_TABLE_SECTIONS = (b".gopclntab", b".data.rel.ro.gopclntab", b".data.rel.ro")
_MODULEDATA_SECTIONS = (b".go.module", b".noptrdata")
_MINPC_WORD = 20  # The position of `minpc` in runtime.moduledata. `maxpc` and `text` follow it.
_MAX_CANDIDATES = 16

GoFunctions = tuple[Column, Column, Callable[[int], str]]  # Starts, ends, and a name by index.


def _relocated_words(elf: Elf, section: Section) -> Column:
    """Read a section's pointers as they are once the loader has applied relative relocations."""
    words: Column = elf.array(section, "word:u8", "word:u4")["word"].astype(np.uint64)
    if elf.wide:
        addresses, infos, addends = elf.dynamic_relocations
        indexes = (addresses - np.uint64(section.address)) // 8
        is_relative = (indexes < len(words)) & (infos >> 32 == 0)
        words[indexes[is_relative]] = addends[is_relative]
    return words


def _text_start(elf: Elf, table_address: int, text_size: int) -> int:
    """Find the address that the table's entries are relative to, which with cgo is not .text.

    It is in runtime.moduledata. That structure is recognised by its first word, which points to the
    table, and by a `maxpc - minpc` that equals `text_size`.
    """
    for section in elf.find_sections(*_MODULEDATA_SECTIONS):
        words = _relocated_words(elf, section)
        candidates = np.flatnonzero(words[: -_MINPC_WORD - 2] == table_address)
        for start in candidates[:_MAX_CANDIDATES].tolist():
            minpc, maxpc, text = words[start + _MINPC_WORD :][:3].tolist()
            if maxpc - minpc == text_size:
                return int(text)
    raise ElfError


def _parse_table(elf: Elf, data: bytes, start: int, address: int) -> GoFunctions:
    """Parse the table at offset `start`. Raises ValueError or struct.error if there is none."""
    word, size = ("Q", 8) if elf.wide else ("I", 4)
    magic, count, *offsets = struct.unpack_from(f"{elf.order}I4x8{word}", data, start)
    if magic == _GO_1_2:
        names_at, records_at, pairs_at = start, start, start + 8 + size
    elif magic == _GO_1_16:
        names_at, records_at, pairs_at = start + offsets[1], start + offsets[5], start + offsets[5]
    else:
        names_at, records_at, pairs_at = start + offsets[2], start + offsets[6], start + offsets[6]
        size = 4
    if not 0 < count < len(data) or pairs_at > len(data):
        raise ElfError
    pairs = np.frombuffer(data, f"{elf.order}u{size}", 2 * count + 1, pairs_at).astype(np.uint64)
    bounds, records = pairs[::2], pairs[1::2]
    if (bounds[1:] < bounds[:-1]).any() or int(records.max()) + records_at + size + 4 > len(data):
        raise ElfError
    if magic in (_GO_1_18, _GO_1_20):
        bounds = bounds + np.uint64(_text_start(elf, address, int(bounds[-1] - bounds[0])))

    def name(index: int) -> str:
        (offset,) = struct.unpack_from(
            elf.order + "I", data, records_at + int(records[index]) + size
        )
        return os.fsdecode(string_at(data, names_at + offset))

    return bounds[:-1], bounds[1:], name


def go_functions(elf: Elf) -> GoFunctions | None:
    """Return the functions of a Go binary, or None if it has no intact table."""
    if not elf.is_go:
        return None
    versions = (_GO_1_2, _GO_1_16, _GO_1_18, _GO_1_20)
    magics = b"|".join(re.escape(struct.pack(elf.order + "I", magic)) for magic in versions)
    # The magic is followed by two zeros, the smallest instruction size and the pointer size.
    header = re.compile(b"(?:%s)\0\0[\1\2\4]%c" % (magics, 8 if elf.wide else 4))
    for section in elf.find_sections(*_TABLE_SECTIONS):
        data = elf.contents(section)
        for match in islice(header.finditer(data), _MAX_CANDIDATES):
            try:
                return _parse_table(elf, data, match.start(), section.address + match.start())
            except (ValueError, OverflowError, struct.error):
                continue
    return None
