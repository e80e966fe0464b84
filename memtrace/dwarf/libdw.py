"""A binding of elfutils' libdw, through ctypes. Only a worker process may import this module.

Calls are made without `argtypes`, which would double their cost, so every argument is an array
or a ctypes number. Results are received in buffers that the module reuses from call to call.
"""

import ctypes
import os
from collections.abc import Iterator
from ctypes import c_char_p, c_int, c_ssize_t, c_uint64, c_void_p
from typing import Any

from memtrace.dwarf.constants import DwAt, DwOp, DwTag
from memtrace.dwarf.sections import DebugSections
from memtrace.dwarf.worker.protocol import DwarfError

library = _lib = ctypes.PyDLL("libdw.so.1")
for _name in ("attr", "attr_integrate", "formref_die", "addrdie", "diecu", "getsrc_die"):
    getattr(_lib, f"dwarf_{_name}").restype = c_void_p
_lib.dwarf_begin_elf.restype = _lib.dwarf_onesrcline.restype = c_void_p
for _name in ("diename", "formstring", "linesrc", "filesrc", "decl_file", "errmsg"):
    getattr(_lib, f"dwarf_{_name}").restype = c_char_p
for _name in ("ranges", "getlocations", "getfuncs"):
    getattr(_lib, f"dwarf_{_name}").restype = c_ssize_t
_libc = ctypes.PyDLL(None)
_libc.memmem.argtypes = c_void_p, c_uint64, c_char_p, c_uint64
_libc.memmem.restype = c_void_p

_Word = c_uint64 * 1
_Handle = c_uint64 * 4  # large enough for a Dwarf_Die or a Dwarf_Attribute
_FUNCTION_CALLBACK = ctypes.PYFUNCTYPE(c_int, c_void_p, c_void_p)
_MAX_OPERATIONS = 48  # in one location expression; longer ones are ignored
_MAX_STRING = 4096  # bytes
_MAX_ORIGINS = 32  # links in a chain of abstract origins
_HIGH_TOMBSTONE = (1 << 64) - 2  # Linkers give discarded code the address 0, 1, -2 or -1.
_DW_FORM_BLOCK1, _DW_FORM_EXPRLOC = 0x0A, 0x18

_attribute, _operand_attribute, _number = _Handle(), _Handle(), _Word()
_attribute_fields = (ctypes.c_uint32 * 2).from_buffer(_attribute)  # its code and its form
_base, _start, _end, _operations, _length = (_Word() for _ in range(5))

Range = tuple[int, int]  # a start address and an exclusive end
Operation = tuple[int, int]  # a DW_OP and its first operand


def _last_error() -> DwarfError:
    return DwarfError((_lib.dwarf_errmsg(-1) or b"unreadable").decode(errors="replace"))


def _decode(raw: bytes | None) -> str:
    return os.fsdecode(raw[:_MAX_STRING]) if raw else ""


class Die:
    """A debugging information entry (DIE).

    `position` is the address of the entry's bytes in this process. It identifies the entry, and
    increases along a unit. Unless a method says otherwise, an attribute that the entry lacks is
    looked up in its abstract origin or specification.
    """

    __slots__ = ("_handle", "position", "tag")

    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self.position: int = handle[0]
        self.tag: int = _lib.dwarf_tag(handle)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Die) and other.position == self.position

    def __hash__(self) -> int:
        return self.position

    @property
    def name(self) -> str:
        """The name in the source, or an empty string."""
        return _decode(_lib.dwarf_diename(self._handle))

    @property
    def linkage_name(self) -> str:
        """The name of its symbol, or an empty string if that is the same as `name`."""
        return self.string(DwAt.LINKAGE_NAME) or self.string(DwAt.MIPS_LINKAGE_NAME)

    @property
    def declaration_file(self) -> str:
        """The source file that it is declared in, or an empty string."""
        # In DWARF 5, file 0 is the unit's own. Old versions of libdw take it to mean no file.
        if self.constant(DwAt.DECL_FILE) == 0:
            return self.abstract_origin.unit.name
        return _decode(_lib.dwarf_decl_file(self._handle))

    @property
    def unit(self) -> "Die":
        """The root entry of its unit."""
        handle = _Handle()
        if not _lib.dwarf_diecu(self._handle, handle, None, None):
            raise _last_error()
        return Die(handle)

    @property
    def abstract_origin(self) -> "Die":
        """The function that this is an inlined or concrete instance of, or else itself."""
        die = self
        for _ in range(_MAX_ORIGINS):
            if not die.has_own(DwAt.ABSTRACT_ORIGIN):
                break
            die = die.reference(DwAt.ABSTRACT_ORIGIN) or die
        return die

    def has_own(self, attribute: int) -> bool:
        """Whether the entry itself, and not its origin, has an attribute."""
        return bool(_lib.dwarf_hasattr(self._handle, attribute))

    def has(self, attribute: int) -> bool:
        """Whether it has an attribute. If so, that attribute is left in `_attribute`."""
        return bool(_lib.dwarf_attr_integrate(self._handle, attribute, _attribute))

    def constant(self, attribute: int) -> int | None:
        """The value of an attribute of the class constant, as an unsigned 64-bit number."""
        if self.has(attribute) and not _lib.dwarf_formudata(_attribute, _number):
            return int(_number[0])
        return None

    def address(self, attribute: int) -> int | None:
        """The value of an attribute of the class address."""
        if self.has(attribute) and not _lib.dwarf_formaddr(_attribute, _number):
            return int(_number[0])
        return None

    def string(self, attribute: int) -> str:
        """The value of an attribute of the class string, or an empty string."""
        return _decode(_lib.dwarf_formstring(_attribute)) if self.has(attribute) else ""

    def reference(self, attribute: int) -> "Die | None":
        """The entry that an attribute refers to."""
        if not self.has(attribute):
            return None
        handle = _Handle()
        if not _lib.dwarf_formref_die(_attribute, handle):
            raise _last_error()
        return Die(handle)

    def children(self) -> Iterator["Die"]:
        """The entries directly below it."""
        handle = _Handle()
        status = _lib.dwarf_child(self._handle, handle)
        while not status:
            yield Die(handle)
            previous, handle = handle, _Handle()
            status = _lib.dwarf_siblingof(previous, handle)
        if status < 0:
            raise _last_error()

    def functions(self) -> list["Die"]:
        """For a unit: every function that it defines, at any depth."""
        found: list[Die] = []
        if self.tag != DwTag.COMPILE_UNIT:  # libdw refuses others, such as split DWARF's skeleton.
            return found

        def keep(address: int, _: object) -> int:
            found.append(Die(_Handle.from_buffer_copy(_Handle.from_address(address))))
            return 0

        if _lib.dwarf_getfuncs(self._handle, _FUNCTION_CALLBACK(keep), None, c_ssize_t(0)) < 0:
            raise _last_error()
        return found

    def ranges(self) -> list[Range]:
        """The address ranges of its code, some of which may be empty."""
        found: list[Range] = []
        cursor = 0
        while True:
            cursor = _lib.dwarf_ranges(self._handle, c_ssize_t(cursor), _base, _start, _end)
            if cursor < 0:
                raise _last_error()
            if cursor == 0:
                return found
            if 1 < _start[0] < _HIGH_TOMBSTONE:
                found.append((_start[0], _end[0]))

    def _load_location(self, attribute: int) -> bool:
        """Put one of the entry's own location attributes in `_attribute`, if it has it."""
        if not _lib.dwarf_attr(self._handle, attribute, _attribute):
            return False
        # Go writes expressions as DW_FORM_block1, which libdw refuses from DWARF 4 on. Below 128
        # bytes, that form is encoded exactly as DW_FORM_exprloc is.
        if _attribute_fields[1] == _DW_FORM_BLOCK1 and ctypes.string_at(_attribute[1], 1)[0] < 128:
            _attribute_fields[1] = _DW_FORM_EXPRLOC
        return True

    def locations(self, attribute: int) -> list[tuple[Range | None, list[Operation]]]:
        """Its own location expressions, each with the code range in which it holds.

        A range of None stands for the whole scope. libdw ends a location list at the first
        operation that it does not know, so an error here is not a sign of damage.
        """
        found: list[tuple[Range | None, list[Operation]]] = []
        if not self._load_location(attribute):
            return found
        cursor = 0
        while True:
            cursor = _lib.dwarf_getlocations(
                _attribute, c_ssize_t(cursor), _base, _start, _end, _operations, _length
            )
            if cursor <= 0:
                return found
            if 0 < _length[0] <= _MAX_OPERATIONS:
                is_everywhere = _end[0] >= _HIGH_TOMBSTONE and not _start[0]
                extent = None if is_everywhere else (_start[0], _end[0])
                found.append((extent, _read_operations(_operations[0], _length[0])))

    def entry_value_register(self) -> int | None:
        """For a parameter whose first location is DW_OP_entry_value of a register: the register."""
        if not self._load_location(DwAt.LOCATION):
            return None
        results = (_base, _start, _end, _operations, _length)
        if _lib.dwarf_getlocations(_attribute, c_ssize_t(0), *results) <= 0 or _length[0] != 2:
            return None
        opcode = _read_operations(_operations[0], 1)[0][0]
        if opcode not in (DwOp.ENTRY_VALUE, DwOp.GNU_ENTRY_VALUE):
            return None
        if _lib.dwarf_getlocation_attr(_attribute, c_void_p(_operations[0]), _operand_attribute):
            raise _last_error()
        if _lib.dwarf_getlocation(_operand_attribute, _operations, _length) or _length[0] != 1:
            return None
        register = _read_operations(_operations[0], 1)[0][0] - DwOp.REG0
        return register if 0 <= register < 32 else None

    def lowest_line_address(self) -> int | None:
        """For a unit: the lowest address in its line table, or None if there are no rows."""
        if not self.has_own(DwAt.STMT_LIST):
            return None
        if _lib.dwarf_getsrclines(self._handle, _number, _length):
            raise _last_error()
        row = _lib.dwarf_onesrcline(c_void_p(_number[0]), c_uint64(0))
        return None if _lib.dwarf_lineaddr(c_void_p(row), _number) else int(_number[0])

    def line_at(self, address: int) -> tuple[str, int] | None:
        """For a unit: the file and line of the last row at or below an address."""
        row = _lib.dwarf_getsrc_die(self._handle, c_uint64(address))
        if not row:
            return None
        line = (c_int * 1)()
        _lib.dwarf_lineno(c_void_p(row), line)
        return _decode(_lib.dwarf_linesrc(c_void_p(row), None, None)), line[0]

    def file_name(self, index: int) -> str:
        """For a unit: an entry of its file table, or an empty string if there is no such entry."""
        if _lib.dwarf_getsrcfiles(self._handle, _number, _length):
            raise _last_error()
        return _decode(_lib.dwarf_filesrc(c_void_p(_number[0]), c_uint64(index), None, None))


def _read_operations(address: int, count: int) -> list[Operation]:
    """Convert an array of Dwarf_Op, each of which is an opcode, two operands and an offset.

    An index into .debug_addr is resolved, and comes back as DW_OP_addr.
    """
    words = (ctypes.c_int64 * (4 * count)).from_address(address)[:]
    operations = []
    for at in range(0, 4 * count, 4):
        opcode, operand = words[at] & 0xFF, words[at + 1]
        if opcode in (DwOp.ADDRX, DwOp.CONSTX):
            entry = _operand_attribute
            if _lib.dwarf_getlocation_attr(_attribute, c_void_p(address + 8 * at), entry):
                raise _last_error()
            if _lib.dwarf_formaddr(entry, _number) and _lib.dwarf_formudata(entry, _number):
                raise _last_error()
            opcode, operand = DwOp.ADDR, _number[0]
        operations.append((opcode, operand))
    return operations


class Dwarf:
    """The debug information in one open file. The file must stay open."""

    def __init__(self, fd: int, supplement: int | None = None) -> None:
        """`supplement` is the file to which dwz moved the entries that several binaries share."""
        self.sections = DebugSections(fd)
        self.handle = c_void_p(_lib.dwarf_begin_elf(self.sections.elf, 0, None))
        if not self.handle:
            raise _last_error()
        if supplement is not None:
            self._supplement = Dwarf(supplement)
            _lib.dwarf_setalt(self.handle, self._supplement.handle)

    def units(self) -> Iterator[Die]:
        """The root entry of each unit."""
        unit = _Word()
        while True:
            handle = _Handle()
            status = _lib.dwarf_get_units(
                self.handle, c_void_p(unit[0]), unit, None, None, handle, None
            )
            if status < 0:
                raise _last_error()
            if status:
                return
            if handle[0]:
                yield Die(handle)

    def unit_in_aranges(self, address: int) -> Die | None:
        """The unit that .debug_aranges lists for an address. clang does not write that section."""
        handle = _Handle()
        return Die(handle) if _lib.dwarf_addrdie(self.handle, c_uint64(address), handle) else None

    def find_bytes(self, wanted: bytes) -> Iterator[int]:
        """Each place in .debug_info that holds these bytes, comparable with `Die.position`."""
        section = self.sections.contents(".debug_info")
        at = ctypes.addressof(ctypes.c_char.from_buffer(section))
        end = at + len(section)
        while at := _libc.memmem(at, end - at, wanted, len(wanted)):
            yield at
            at += 1
