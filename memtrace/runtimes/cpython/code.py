"""Turns a code object and an instruction in it into a function, a file and a line.

The formats of the line tables are described in CPython's Objects/lnotab_notes.txt (3.10) and
InternalDocs/code_objects.md (3.11 and later).
"""

import bisect
import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

from memtrace.model.samples import NA
from memtrace.runtimes.cpython.strings import read_bytes, read_str
from memtrace.runtimes.cpython.versions import OB_TYPE, Version
from memtrace.runtimes.memory import BadMemory, ProcessMemory

_MAX_LINE_TABLE = 1 << 20
_INSTRUCTION_BYTES = 2
_LIBRARY = re.compile(
    r"/(site|dist)-packages/|/lib(64)?/python3\.?\d+(/|\.zip/)|\.egg/"
    r"|^<(?!stdin>|(i?python-input|stdin)-)"  # code that was frozen or generated
)
_LAUNCHER = re.compile(r".*/s?bin/[^/.]*")  # the script that an installer makes for a command
Ranges = Iterator[tuple[int, int]]  # the length in bytes of some instructions, and their line or 0


def _ranges_of_3_10(table: bytes, line: int) -> Ranges:
    for length, step in struct.iter_unpack("Bb", table):
        line += 0 if step == -128 else step
        yield length, 0 if step == -128 else line


def _signed_varint(table: bytes, at: int) -> int:
    value = 0
    for shift, byte in enumerate(table[at : at + 6]):
        value |= (byte & 63) << 6 * shift
        if not byte & 64:
            break
    return -(value >> 1) if value & 1 else value >> 1


def _ranges(table: bytes, line: int) -> Ranges:
    """Only the first byte of an entry has its top bit set, so the columns need not be parsed."""
    for at, byte in enumerate(table):
        if byte & 128:
            form = byte >> 3 & 15
            if form in (13, 14):
                line += _signed_varint(table, at + 1)
            elif form in (11, 12):
                line += form - 10
            yield ((byte & 7) + 1) * _INSTRUCTION_BYTES, 0 if form == 15 else line


class LineTable:
    """The line of each instruction of a code object."""

    def __init__(self, minor: int, table: bytes, first_line: int) -> None:
        self._ends, self._lines = [0], [max(first_line, 0)]
        for length, line in (_ranges_of_3_10 if minor == 10 else _ranges)(table, first_line):
            # An instruction with no line, such as a loop's jump back, counts with the one before.
            if line > 0 and line != self._lines[-1]:
                self._ends.append(self._ends[-1])
                self._lines.append(line)
            self._ends[-1] += length

    def line_at(self, offset: int) -> int:
        """The line at a byte offset, which is negative in a frame that has not started."""
        at = bisect.bisect(self._ends, offset)
        if at == len(self._ends) and offset > 0:
            raise BadMemory
        return self._lines[min(at, len(self._lines) - 1)]


class CodeObject(NamedTuple):
    """What never changes in a code object."""

    function: str
    file: str
    lines: LineTable
    is_app: bool


def is_app_code(function: str, file: str) -> bool:
    """Whether code is the program's own, and not the standard library's or a package's."""
    return not (_LIBRARY.search(file) or (function == "<module>" and _LAUNCHER.fullmatch(file)))


def fingerprint(words: tuple[int, ...]) -> int:
    """Must match the function in bpf/cpython.c. It tells apart code objects at one address."""
    mixed = (words[0] + 3 * words[1] + 5 * words[2]) * 0x9E3779B97F4A7C15 & NA
    return mixed >> 48


def read_code_object(
    memory: ProcessMemory, version: Version, code_type: int, address: int, expected: int
) -> CodeObject:
    """Read a code object, if it still has the fingerprint that it had when it was sampled."""
    header = memory.read(address, version.co_linetable + 8)

    def pointer(offset: int) -> int:
        return int.from_bytes(header[offset : offset + 8], "little")

    names = struct.unpack_from("=3Q", header, version.co_filename)
    if pointer(OB_TYPE) != code_type or fingerprint(names) != expected:
        raise BadMemory
    file = read_str(memory, version, names[0])
    function = read_str(memory, version, pointer(version.co_qualname or version.co_filename + 8))
    table = read_bytes(memory, pointer(version.co_linetable), _MAX_LINE_TABLE)
    (first_line,) = struct.unpack_from("=i", header, version.co_firstlineno)
    lines = LineTable(version.minor, table, first_line)
    return CodeObject(function, file, lines, is_app_code(function, file))
