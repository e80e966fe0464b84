"""elfutils' libdw, through ctypes. Only a worker process may import this.

Calls are made without `argtypes`, which would double their cost, so every argument is an array
or a ctypes number.
"""

import ctypes
import os
from collections.abc import Iterator
from ctypes import c_char_p, c_int, c_ssize_t, c_uint64, c_void_p
from typing import Any

from memtrace.dwarf.constants import At, Op

_lib = ctypes.PyDLL("libdw.so.1")
for _name in ("begin", "attr", "attr_integrate", "formref_die", "addrdie", "diecu", "getsrc_die"):
    getattr(_lib, f"dwarf_{_name}").restype = c_void_p
for _name in ("diename", "formstring", "linesrc", "filesrc", "errmsg"):
    getattr(_lib, f"dwarf_{_name}").restype = c_char_p
for _name in ("ranges", "getlocations", "getfuncs"):
    getattr(_lib, f"dwarf_{_name}").restype = c_ssize_t
_libc = ctypes.PyDLL(None)
_libc.memmem.argtypes = c_void_p, c_uint64, c_char_p, c_uint64
_libc.memmem.restype = c_void_p

library = _lib  # for unwind/cfi.py

_Word = c_uint64 * 1
_Handle = c_uint64 * 4  # room for a Dwarf_Die or a Dwarf_Attribute
_FUNCTION_CALLBACK = ctypes.PYFUNCTYPE(c_int, c_void_p, c_void_p)
_MAX_OPERATIONS = 48
_NOWHERE = (1 << 64) - 2  # and 0 and 1: where linkers put the code that they discard

_attribute, _other, _number = _Handle(), _Handle(), _Word()
_base, _start, _end, _operations, _length = (_Word() for _ in range(5))

Range = tuple[int, int]
Operation = tuple[int, int]  # a DW_OP, and its first operand


class Damaged(Exception):
    """The debug information makes no sense."""


def _failure() -> Damaged:
    return Damaged((_lib.dwarf_errmsg(-1) or b"unreadable").decode(errors="replace"))


def _text(raw: bytes | None) -> str:
    return os.fsdecode(raw[:4096]) if raw else ""


class Die:
    """A debugging information entry. `place` identifies it, and rises along its unit."""

    __slots__ = ("_handle", "place", "tag")

    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self.place: int = handle[0]
        self.tag: int = _lib.dwarf_tag(handle)

    @property
    def name(self) -> str:
        """Its own name or that of its origin; empty if it has none."""
        return _text(_lib.dwarf_diename(self._handle))

    @property
    def linkage_name(self) -> str:
        """Its symbol's name, where that is not its name."""
        return self.text(At.LINKAGE_NAME) or self.text(At.MIPS_LINKAGE_NAME)

    @property
    def unit(self) -> "Die":
        """The root of its unit."""
        handle = _Handle()
        if not _lib.dwarf_diecu(self._handle, handle, None, None):
            raise _failure()
        return Die(handle)

    def has(self, attribute: int) -> bool:
        """Whether the entry itself, and not its origin, has an attribute."""
        return bool(_lib.dwarf_hasattr(self._handle, attribute))

    def _find(self, attribute: int) -> bool:
        return bool(_lib.dwarf_attr_integrate(self._handle, attribute, _attribute))

    def number(self, attribute: int) -> int | None:
        """An attribute that is a constant."""
        if self._find(attribute) and not _lib.dwarf_formudata(_attribute, _number):
            return int(_number[0])
        return None

    def address(self, attribute: int) -> int | None:
        """An attribute that is an address."""
        if self._find(attribute) and not _lib.dwarf_formaddr(_attribute, _number):
            return int(_number[0])
        return None

    def flag(self, attribute: int) -> bool:
        """Whether it or its origin has an attribute."""
        return self._find(attribute)

    def text(self, attribute: int) -> str:
        """An attribute that is a string."""
        return _text(_lib.dwarf_formstring(_attribute)) if self._find(attribute) else ""

    def refers(self, attribute: int) -> "Die | None":
        """The entry that an attribute names."""
        if not self._find(attribute):
            return None
        handle = _Handle()
        if not _lib.dwarf_formref_die(_attribute, handle):
            raise _failure()
        return Die(handle)

    def children(self) -> Iterator["Die"]:
        """Those directly below it."""
        handle = _Handle()
        status = _lib.dwarf_child(self._handle, handle)
        while not status:
            yield Die(handle)
            last, handle = handle, _Handle()
            status = _lib.dwarf_siblingof(last, handle)
        if status < 0:
            raise _failure()

    def functions(self) -> list["Die"]:
        """Every function that a unit defines, at any depth."""
        found: list[Die] = []

        def keep(address: int, _: object) -> int:
            found.append(Die(_Handle.from_buffer_copy(_Handle.from_address(address))))
            return 0

        if _lib.dwarf_getfuncs(self._handle, _FUNCTION_CALLBACK(keep), None, c_ssize_t(0)) < 0:
            raise _failure()
        return found

    def ranges(self) -> list[Range]:
        """The addresses of its code, which may be empty ranges."""
        found: list[Range] = []
        position = 0
        while True:
            position = _lib.dwarf_ranges(self._handle, c_ssize_t(position), _base, _start, _end)
            if position < 0:
                raise _failure()
            if position == 0:
                return found
            if 1 < _start[0] < _NOWHERE:
                found.append((_start[0], _end[0]))

    def locations(self, attribute: int) -> list[tuple[Range | None, list[Operation]]]:
        """Its expressions, each with its range, or None if that is the whole scope.

        libdw ends a list at the first operation that it does not know, which is no damage.
        """
        found: list[tuple[Range | None, list[Operation]]] = []
        if not _lib.dwarf_attr(self._handle, attribute, _attribute):
            return found
        position = 0
        while True:
            position = _lib.dwarf_getlocations(
                _attribute, c_ssize_t(position), _base, _start, _end, _operations, _length
            )
            if position <= 0:
                return found
            if 0 < _length[0] <= _MAX_OPERATIONS:
                extent = None if _end[0] >= _NOWHERE and not _start[0] else (_start[0], _end[0])
                found.append((extent, _read_operations(_operations[0], _length[0])))

    def entry_register(self) -> int | None:
        """For a parameter whose first location is "what a register held on entry": that one."""
        if not _lib.dwarf_attr(self._handle, At.LOCATION, _attribute):
            return None
        results = (_base, _start, _end, _operations, _length)
        if _lib.dwarf_getlocations(_attribute, c_ssize_t(0), *results) <= 0 or _length[0] != 2:
            return None
        if _read_operations(_operations[0], 1)[0][0] not in (Op.ENTRY_VALUE, Op.GNU_ENTRY_VALUE):
            return None
        if _lib.dwarf_getlocation_attr(_attribute, c_void_p(_operations[0]), _other):
            raise _failure()
        if _lib.dwarf_getlocation(_other, _operations, _length) or _length[0] != 1:
            return None
        register = _read_operations(_operations[0], 1)[0][0] - Op.REG0
        return register if 0 <= register < 32 else None

    def line_at(self, address: int) -> tuple[str, int] | None:
        """For a unit: the file and line of some of its code."""
        line = _lib.dwarf_getsrc_die(self._handle, c_uint64(address))
        if not line:
            if _lib.dwarf_getsrclines(self._handle, _number, _length):
                raise _failure()
            return None
        number = (c_int * 1)()
        _lib.dwarf_lineno(c_void_p(line), number)
        path = _text(_lib.dwarf_linesrc(c_void_p(line), None, None))
        return (path, number[0]) if path else None

    def file_name(self, number: int) -> str:
        """For a unit: an entry of its table of files; empty if there is no such entry."""
        if _lib.dwarf_getsrcfiles(self._handle, _number, _length):
            raise _failure()
        return _text(_lib.dwarf_filesrc(c_void_p(_number[0]), c_uint64(number), None, None))


def find_bytes(wanted: bytes, first: Die, last: Die) -> Iterator[int]:
    """Each `place` between two entries of one section at which some bytes stand."""
    at = first.place
    while at := _libc.memmem(at, last.place - at, wanted, len(wanted)):
        yield at
        at += 1


def _read_operations(address: int, count: int) -> list[Operation]:
    """Each Dwarf_Op is four words: the operation, two operands and an offset."""
    words = (ctypes.c_int64 * (4 * count)).from_address(address)[:]
    operations = []
    for at in range(0, 4 * count, 4):
        operation, operand = words[at] & 0xFF, words[at + 1]
        if operation in (Op.ADDRX, Op.CONSTX):
            if _lib.dwarf_getlocation_attr(_attribute, c_void_p(address + 8 * at), _other):
                raise _failure()
            if _lib.dwarf_formaddr(_other, _number) and _lib.dwarf_formudata(_other, _number):
                raise _failure()
            operation, operand = Op.ADDR, _number[0]
        operations.append((operation, operand))
    return operations


class Dwarf:
    """The debug information in one open file, which stays open."""

    def __init__(self, fd: int, supplement: int | None = None) -> None:
        """`supplement` is the file to which dwz moved a part of it."""
        self._handle = c_void_p(_lib.dwarf_begin(fd, 0))
        if not self._handle:
            raise _failure()
        if supplement is not None:
            _lib.dwarf_setalt(self._handle, Dwarf(supplement)._handle)

    def units(self) -> Iterator[Die]:
        """The root of each unit."""
        unit = _Word()
        while True:
            handle = _Handle()
            status = _lib.dwarf_get_units(
                self._handle, c_void_p(unit[0]), unit, None, None, handle, None
            )
            if status < 0:
                raise _failure()
            if status:
                return
            if handle[0]:
                yield Die(handle)

    def unit_at(self, address: int) -> Die | None:
        """By .debug_aranges, which clang does not write."""
        handle = _Handle()
        return Die(handle) if _lib.dwarf_addrdie(self._handle, c_uint64(address), handle) else None
