"""The tables in which libjvm.so describes its own C++ structures to debuggers.

`gHotSpotVMStructs` gives the offset of each field and the address of each static variable,
`gHotSpotVMTypes` the size of each type, and further exported variables the layout of the tables
themselves. So no offset is compiled into memtrace, and every build of a known release works.
"""

import struct
from collections.abc import Callable, Iterable, Iterator
from functools import cache

from memtrace.runtimes.interface import NotReady, Unsupported
from memtrace.runtimes.memory import BadMemory, ProcessMemory

_MAX_ENTRIES = 8192  # in any table; the largest has about 1,300
_MAX_STRIDE = 256
_MAX_NAME = 256
_MAX_OFFSET = 1 << 16
_PAGE = 4096

# Takes the names of exported variables, and returns the address of each one that exists.
FindSymbols = Callable[[Iterable[str]], dict[str, int]]


class VmStructs:
    """Offsets, static addresses, sizes and flags of one JVM.

    A field is named as `Type::_field`. Where a field was moved or renamed between releases, the
    methods take each of its names, and use the first that exists.
    """

    def __init__(self, memory: ProcessMemory, find_symbols: FindSymbols) -> None:
        self.memory, self._find_symbols = memory, find_symbols
        # The thousands of names lie together in read-only data, so they are read a page at a time.
        self._page = cache(lambda number: memory.read(number * _PAGE, _PAGE))
        self._offsets: dict[str, int] = {}
        self._statics: dict[str, int] = {}
        members = ("TypeName", "FieldName", "IsStatic", "Offset", "Address")
        for owner, name, is_static, offset, address in self._table("Struct", members):
            field = f"{self._name(owner)}::{self._name(name)}"
            if is_static & 0xFFFFFFFF:
                self._statics[field] = address
            elif offset < _MAX_OFFSET:
                self._offsets[field] = offset
        types = self._table("Type", ("TypeName", "Size"))
        self._sizes = {self._name(name): size for name, size in types if size < _MAX_OFFSET}
        if not self._offsets or not self._sizes:
            raise NotReady  # The library's constructors have not run yet.
        self._flags = self._flag_addresses()
        self._page.cache_clear()

    def _name(self, address: int) -> str:
        number, start = divmod(address, _PAGE)
        text = self._page(number)[start : start + _MAX_NAME]
        if b"\0" not in text:
            text += self._page(number + 1)[:_MAX_NAME]
        return text.partition(b"\0")[0].decode("latin-1")

    def _table(self, kind: str, members: tuple[str, ...]) -> Iterator[list[int]]:
        """Some members of each entry of a table, which ends where the first of them is null."""
        names = [f"gHotSpotVM{kind}s", f"gHotSpotVM{kind}EntryArrayStride"]
        names += [f"gHotSpotVM{kind}Entry{member}Offset" for member in members]
        symbols = self._find_symbols(names)
        if len(symbols) < len(names):
            raise Unsupported("its libjvm.so does not export HotSpot's tables, as with OpenJ9")
        start, stride, *offsets = (self.memory.u64(symbols[name]) for name in names)
        if not start or not stride:
            raise NotReady
        if stride > _MAX_STRIDE or max(offsets) + 8 > stride:
            raise BadMemory("the layout of a VMStructs table is not valid")
        for index in range(_MAX_ENTRIES):
            entry = self.memory.read(start + index * stride, stride)
            values = [struct.unpack_from("<Q", entry, offset)[0] for offset in offsets]
            if not values[0]:
                return
            yield values

    def _flag_addresses(self) -> dict[str, int]:
        start, stride = self.pointer("JVMFlag::flags"), self.size("JVMFlag")
        count = min(self.pointer("JVMFlag::numFlags"), _MAX_ENTRIES)
        if not start or not count:
            raise NotReady
        name_at, value_at = self.offset("JVMFlag::_name"), self.offset("JVMFlag::_addr")
        if stride > _MAX_STRIDE or max(name_at, value_at) + 8 > stride:
            raise BadMemory("the layout of the table of flags is not valid")
        table, flags = self.memory.read(start, count * stride), {}
        for entry in range(0, len(table), stride):
            if name := struct.unpack_from("<Q", table, entry + name_at)[0]:
                flags[self._name(name)] = struct.unpack_from("<Q", table, entry + value_at)[0]
        return flags

    def has(self, field: str) -> bool:
        """Whether this JVM has a field."""
        return field in self._offsets or field in self._statics

    def offset(self, *fields: str) -> int:
        """The offset of a field in its structure."""
        offset = self._offsets.get(fields[0])
        return _first(self._offsets, fields) if offset is None else offset

    def static(self, *fields: str) -> int:
        """The address of a static variable."""
        return _first(self._statics, fields)

    def pointer(self, *fields: str) -> int:
        """The value of a static variable of 64 bits."""
        return self.memory.u64(self.static(*fields))

    def integer(self, *fields: str) -> int:
        """The value of a static `int`."""
        return self.memory.i32(self.static(*fields))

    def follow(self, address: int, *fields: str) -> int:
        """The value of a 64-bit field of the structure at an address."""
        return self.memory.u64(address + self.offset(*fields))

    def size(self, name: str) -> int:
        """The size of a type in bytes."""
        return _first(self._sizes, (name,))

    def is_on(self, flag: str) -> bool:
        """The value of a boolean -XX flag. One that this JVM lacks is off."""
        return flag in self._flags and bool(self.memory.u8(self._flags[flag]))

    def flag_value(self, flag: str) -> int:
        """The value of a small numeric -XX flag."""
        return self.memory.i32(_first(self._flags, (flag,)))


def _first(table: dict[str, int], names: tuple[str, ...]) -> int:
    for name in names:
        if name in table:
            return table[name]
    raise Unsupported(f"this build of HotSpot does not describe {names[0]}")
