"""From a code address to its source line, by the line tables in .debug_line.

A unit's table is a list of sequences, each of which covers one contiguous piece of code. libdw
sorts the rows of all sequences together, which is right only if no sequences overlap. They do
overlap when the linker has discarded code, whose sequence then starts at a tombstone such as 0, or
has folded identical functions. For those cases this module runs the table's line number program
itself (DWARF 5, section 6.2), and keeps the sequences apart.
"""

import bisect
import os
import re
import struct
from collections.abc import Iterator
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from memtrace.dwarf.constants import DwAt
from memtrace.dwarf.libdw import Die, Dwarf
from memtrace.dwarf.units import UnitIndex
from memtrace.elf.file import Elf

MAX_DISCARDED = 16 << 20  # bytes of one discarded section; code above this cannot overlap one
_CACHED_TABLES = 64
_COPY, _ADVANCE_PC, _ADVANCE_LINE, _SET_FILE = 1, 2, 3, 4  # DW_LNS_*
_EXTENDED, _CONST_ADD_PC, _FIXED_ADVANCE_PC = 0, 8, 9
_END_SEQUENCE, _SET_ADDRESS = 1, 2  # DW_LNE_*

_Row = tuple[int, int, int]  # an address, an index in the file table, and a line


class _LineProgram(NamedTuple):
    """The opcodes of a table, and the fields of its header that say how to run them."""

    opcodes: bytes
    instruction_length: int
    line_base: int
    line_range: int
    operand_counts: bytes  # of each standard opcode, from opcode 1


def _read_program(section: memoryview, at: int, order: str) -> _LineProgram:
    is_dwarf64 = bytes(section[at : at + 4]) == b"\xff\xff\xff\xff"
    length = struct.Struct(order + ("Q" if is_dwarf64 else "I"))
    at += length.size + 4 * is_dwarf64
    end = at + length.unpack_from(section, at - length.size)[0]
    (version,) = struct.unpack_from(order + "H", section, at)
    at += (4 if version >= 5 else 2) + length.size
    start = at + length.unpack_from(section, at - length.size)[0]
    fields = struct.Struct("BxxbBB" if version >= 4 else "BxbBB")
    instruction_length, line_base, line_range, opcode_base = fields.unpack_from(section, at)
    counts = bytes(section[at + fields.size :][: opcode_base - 1])
    return _LineProgram(
        bytes(section[start:end]), instruction_length, line_base, line_range, counts
    )


def _read_leb128(stream: Iterator[int], is_signed: bool = False) -> int:
    value = shift = 0
    for byte in stream:
        value |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80 or shift > 64:
            return value - (1 << shift) if is_signed and byte & 0x40 else value
    return value


def _read_unsigned(stream: Iterator[int], size: int, order: str) -> int:
    data = bytes(byte for _, byte in zip(range(size), stream, strict=False))
    return int.from_bytes(data, "big" if order == ">" else "little")


def _run_program(program: _LineProgram, order: str) -> Iterator[list[_Row]]:
    """The rows of each sequence. The last row of a sequence only marks its end."""
    opcodes, scale, line_base, line_range, operand_counts = program
    opcode_base, stream = len(operand_counts) + 1, iter(opcodes)
    rows: list[_Row] = []
    address, file, line = 0, 1, 1
    for opcode in stream:
        if opcode >= opcode_base:  # A special opcode advances both the address and the line.
            address += (opcode - opcode_base) // line_range * scale
            line += line_base + (opcode - opcode_base) % line_range
            rows.append((address, file, line))
        elif opcode == _COPY:
            rows.append((address, file, line))
        elif opcode == _ADVANCE_PC:
            address += _read_leb128(stream) * scale
        elif opcode == _ADVANCE_LINE:
            line += _read_leb128(stream, is_signed=True)
        elif opcode == _SET_FILE:
            file = _read_leb128(stream)
        elif opcode == _CONST_ADD_PC:
            address += (255 - opcode_base) // line_range * scale
        elif opcode == _FIXED_ADVANCE_PC:
            address += _read_unsigned(stream, 2, order)
        elif opcode == _EXTENDED:
            size, extended = _read_leb128(stream) - 1, next(stream, 0)
            operand = _read_unsigned(stream, size, order)
            if extended == _SET_ADDRESS:
                address = operand
            elif extended == _END_SEQUENCE:
                yield [*rows, (address, file, line)]
                rows, address, file, line = [], 0, 1, 1
        else:
            for _ in range(operand_counts[opcode - 1]):
                _read_leb128(stream)


def _format_line(unit: Die, path: str, line: int) -> str | None:
    """A line as "path:line". Line 0 is how a compiler says that code has no line."""
    return f"{os.path.join(unit.string(DwAt.COMP_DIR), path)}:{line}" if path and line > 0 else None


def call_site_line(call: Die) -> str | None:
    """The line at which a function was inlined."""
    unit, file, line = call.unit, call.constant(DwAt.CALL_FILE), call.constant(DwAt.CALL_LINE)
    return None if file is None or not line else _format_line(unit, unit.file_name(file), line)


class LineTables:
    """The line tables of one binary."""

    def __init__(self, dwarf: Dwarf, units: UnitIndex, elf: Elf) -> None:
        self._sections, self._units, self._elf = dwarf.sections, units, elf
        self._live_sequences = lru_cache(_CACHED_TABLES)(self._decode)

    def _decode(self, offset: int) -> list[list[_Row]]:
        order = self._sections.byte_order
        program = _read_program(self._sections.contents(".debug_line"), offset, order)
        return [rows for rows in _run_program(program, order) if self._elf.in_section(rows[0][0])]

    def all_lines_at(self, unit: Die, address: int) -> list[str | None]:
        """The line of an address in each of a unit's live sequences that cover it."""
        offset, lines = unit.constant(DwAt.STMT_LIST), []
        for rows in () if offset is None else self._live_sequences(offset):
            if rows[0][0] <= address < rows[-1][0]:
                _, file, line = rows[bisect.bisect(rows, (address + 1,)) - 1]
                lines.append(_format_line(unit, unit.file_name(file), line))
        return lines

    def line_at(self, unit: Die, address: int) -> str | None:
        """The line of an address in a unit, as "path:line", for code that is not folded."""
        if (lowest := unit.lowest_line_address()) is None:
            return None
        if address < MAX_DISCARDED and not self._elf.in_section(lowest):
            return next(iter(self.all_lines_at(unit, address)), None)
        row = unit.line_at(address)
        return _format_line(unit, *row) if row else None

    @cached_property
    def _set_addresses(self) -> tuple[NDArray[np.uint64], NDArray[np.int64]]:
        """The operand of every DW_LNE_set_address in ascending order, and its section offset.

        Each sequence starts with that opcode, so one search for its bytes finds the sequences of
        all units without running their programs.
        """
        size, section = self._sections.address_size, self._sections.contents(".debug_line")
        pattern = re.escape(bytes([_EXTENDED, size + 1, _SET_ADDRESS])) + b"(.{%d})" % size
        operands, offsets = bytearray(), []
        for match in re.finditer(pattern, section, re.DOTALL):
            operands += match[1]
            offsets.append(match.start())
        addresses = np.frombuffer(operands, f"{self._sections.byte_order}u{size}")
        order = np.argsort(addresses, kind="stable")
        return addresses[order].astype(np.uint64), np.array(offsets, np.int64)[order]

    @cached_property
    def _units_by_table(self) -> tuple[list[int], dict[int, Die]]:
        """The sorted offsets of the tables, and the unit with code that owns each."""
        tables = ((unit.constant(DwAt.STMT_LIST), unit) for unit in self._units.all)
        owners = {at: unit for at, unit in tables if at is not None and unit.has(DwAt.COMP_DIR)}
        return sorted(owners), owners

    def units_with_shared_sequence(self, address: int) -> list[Die]:
        """If several sequences start where that of `address` does: their units. Otherwise none."""
        operands, offsets = self._set_addresses
        end = int(operands.searchsorted(np.uint64(address), "right"))
        first = int(operands.searchsorted(operands[end - 1])) if end else 0
        if end - first < 2:
            return []
        starts, owners = self._units_by_table
        tables = dict.fromkeys(bisect.bisect(starts, at) for at in offsets[first:end].tolist())
        return [owners[starts[table - 1]] for table in tables if table]
