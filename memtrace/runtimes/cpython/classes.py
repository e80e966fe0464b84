"""Describes the memory that bpf/cpython.c has found: an object, or a block that one owns.

Offsets count from the start of the block. For most objects that lies before the PyObject, at the
headers that the cycle collector and the attributes' storage put there.
"""

import struct
from collections.abc import Iterator
from enum import IntEnum

from memtrace.model.program.layouts import Layout, Part
from memtrace.runtimes.cpython import versions
from memtrace.runtimes.cpython.strings import read_str, require_flag
from memtrace.runtimes.cpython.versions import GC_HEADER, OBJECT_HEADER, Version
from memtrace.runtimes.interface import ObjectType
from memtrace.runtimes.memory import BadMemory, ProcessMemory

# What kind of memory was found. All but OBJECT are allocated apart from the object that owns them.
Storage = IntEnum("Storage", "OBJECT VALUES LIST_ITEMS DICT_INDEX DICT_ENTRIES SET_TABLE", start=0)
Field = tuple[str, str, int, int]  # its name, its type, its offset and its size

_MAX_BASES, _MAX_MEMBERS, _MAX_SHARED_KEYS, _MAX_SIZE = 32, 256, 64, 1 << 16
_MEMBER_DEF = struct.Struct("=Qi4xq16x")  # PyMemberDef: name, type and offset
# The types of PyMemberDef that are worth naming, with their sizes.
_MEMBER_TYPES = {1: ("int", 4), 2: ("long", 8), 4: ("double", 8), 19: ("ssize_t", 8)}
_MEMBER_TYPES |= dict.fromkeys((6, 16), ("object", 8))
_INLINE_VALUES_HEADER = 8
_SIZE: Field = ("ob_size", "ssize_t", 16, 8)
_SET: list[Field] = [
    ("used", "ssize_t", 24, 8),
    ("mask", "ssize_t", 32, 8),
    ("table", "ptr", 40, 8),
]
# The fields of the built-in types that have no table of members.
_BUILT_IN: dict[str, list[Field]] = {
    "float": [("value", "double", 16, 8)],
    "int": [_SIZE],
    "tuple": [_SIZE],
    "bytes": [_SIZE, ("hash", "ssize_t", 24, 8)],
    "list": [_SIZE, ("ob_item", "ptr", 24, 8), ("allocated", "ssize_t", 32, 8)],
    "str": [("length", "ssize_t", 16, 8), ("hash", "ssize_t", 24, 8), ("state", "int", 32, 4)],
    "dict": [("used", "ssize_t", 16, 8), ("keys", "ptr", 32, 8), ("values", "ptr", 40, 8)],
    "set": _SET,
    "frozenset": _SET,
}


def _layout(kind: str, name: str, fields: list[Field], size: int) -> Layout:
    """Build a layout from those of `fields` that fit. Where two overlap, the first is kept."""
    parts: list[Part] = []
    for field, type_name, offset, width in fields:
        is_free = all(offset + width <= p.offset or p.offset + p.size <= offset for p in parts)
        if is_free and 0 <= offset <= size - width:
            path = f"{name}.{field}" + "[]" * type_name.endswith("[]")
            parts.append(Part("member", field, type_name, path, offset, width, None, ()))
    return Layout(kind, name, size, 8, tuple(sorted(parts, key=lambda part: part.offset)))


def _array(name: str, field: str, item_type: str, item_size: int) -> ObjectType:
    layout = _layout(f"{field} of", name, [(field, f"{item_type}[]", 0, item_size)], item_size)
    return ObjectType(layout, 0, item_size)


_TABLES = {
    Storage.LIST_ITEMS: _array("list", "items", "object", 8),
    Storage.DICT_INDEX: _array("dict", "table.index", "char", 1),
    Storage.DICT_ENTRIES: _array("dict", "table.entries", "char", 1),
    Storage.SET_TABLE: _array("set", "table", "entry", 16),
}


class TypeObject:
    """A type object in another process."""

    def __init__(self, memory: ProcessMemory, version: Version, address: int) -> None:
        self._memory, self._version, self._address = memory, version, address
        self._header = memory.read(address, versions.TP_DICTOFFSET + 8)
        require_flag(memory, self._word(versions.OB_TYPE), versions.IS_TYPE)
        self.name_address = self._word(versions.TP_NAME)
        self.name = memory.string(self.name_address)
        self._flags, self._size = self._word(versions.TP_FLAGS), self._word(versions.TP_BASICSIZE)
        if not (self.name and OBJECT_HEADER <= self._size <= _MAX_SIZE):
            raise BadMemory

    def _word(self, offset: int) -> int:
        return int.from_bytes(self._header[offset : offset + 8], "little", signed=True)

    def _own_members(self) -> Iterator[Field]:
        """The attributes that are stored in the object itself, such as those of __slots__."""
        if not self._flags & versions.HEAP_TYPE and self.name in _BUILT_IN:
            yield from _BUILT_IN[self.name]
        table = self._word(versions.TP_MEMBERS)
        for at in range(_MAX_MEMBERS if table else 0):
            entry = self._memory.read(table + at * _MEMBER_DEF.size, _MEMBER_DEF.size)
            name, kind, offset = _MEMBER_DEF.unpack(entry)
            if not name:
                return
            if kind in _MEMBER_TYPES and offset >= OBJECT_HEADER:
                type_name, size = _MEMBER_TYPES[kind]
                yield self._memory.string(name), type_name, offset, size

    def _members(self) -> Iterator[Field]:
        """The members of the type and of its base classes."""
        each = self
        for _ in range(_MAX_BASES):
            yield from each._own_members()
            if not (base := each._word(versions.TP_BASE)):
                return
            each = TypeObject(self._memory, self._version, base)

    def _attribute_names(self) -> list[str]:
        """The keys that the instances' dictionaries share, in the order of their values."""
        memory, version = self._memory, self._version
        is_heap_type = self._flags & versions.HEAP_TYPE
        if not (is_heap_type and (keys := memory.u64(self._address + version.ht_cached_keys))):
            return []
        if version.minor == 10:  # An entry is a hash, a key and a value, and an index is a byte.
            slots, count = memory.unpack("=Q16xQ", keys + 8)
            first, step = keys + 40 + slots + 8, 24
            count = count if slots <= 128 else 0
        else:
            log2_index_bytes, count = memory.unpack("=B14xQ", keys + 9)
            first, step = keys + 32 + (1 << log2_index_bytes), 16
        entries = range(first, first + min(count, _MAX_SHARED_KEYS) * step, step)
        return [read_str(memory, version, memory.u64(entry)) for entry in entries]

    def _values(self, start: int) -> list[Field]:
        names = enumerate(self._attribute_names())
        return [(name, "object", start + 8 * index, 8) for index, name in names]

    def _headers(self) -> list[Field]:
        """What precedes the PyObject, at negative offsets."""
        minor, fields = self._version.minor, []
        if self._flags & versions.HAVE_GC:
            fields.append(("gc_header", "PyGC_Head", -GC_HEADER, GC_HEADER))
        if minor > 10 and self._flags & (versions.MANAGED_DICT | versions.MANAGED_WEAKREF):
            first = -16 - len(fields) * GC_HEADER
            fields.append(
                ("__dict__", "ptr", first, 16) if minor == 11 else ("__dict__", "ptr", first + 8, 8)
            )
            fields.append(("__weakref__", "ptr", first, 8))
        return fields

    def instance(self) -> ObjectType:
        """The layout of an instance."""
        fields = [("ob_refcnt", "ssize_t", 0, 8), ("ob_type", "type", 8, 8), *self._headers()]
        fields.append(("__dict__", "ptr", max(self._word(versions.TP_DICTOFFSET), 0), 8))
        fields.append(("__weakref__", "ptr", max(self._word(versions.TP_WEAKLISTOFFSET), 0), 8))
        fields += self._members()
        size, item_size = self._size, self._word(versions.TP_ITEMSIZE)
        items_at, items = size, ("data", "char[]")
        if self._flags & versions.IS_TUPLE:
            items = ("items", "object[]")
        elif self._flags & versions.IS_STR and not self._flags & versions.HEAP_TYPE:
            items_at, item_size = self._version.ascii_header, 1
        elif self._flags & versions.IS_BYTES:
            items_at = 32
        elif self._flags & versions.IS_INT:
            items_at, items = 24, ("digits", "int[]")
        elif self._version.minor >= 13 and self._flags & versions.INLINE_VALUES:
            values = self._values(size + _INLINE_VALUES_HEADER)
            fields += [("__dict__", "char", size, _INLINE_VALUES_HEADER), *values]
            size += _INLINE_VALUES_HEADER + 8 * len(values)
        if not 0 <= item_size <= _MAX_SIZE or self._flags & versions.IS_TYPE:
            item_size = 0
        if item_size:
            fields.append((*items, items_at, item_size))
            size = items_at + item_size
        before = -min(offset for _, _, offset, _ in fields)
        fields = [(name, kind, offset + before, width) for name, kind, offset, width in fields]
        layout = _layout("class", self.name, fields, before + size)
        return ObjectType(layout, before + items_at, item_size)

    def attribute_values(self) -> ObjectType:
        """The layout of the array in which an instance without __slots__ keeps its attributes."""
        fields = self._values(0)
        return ObjectType(_layout("attributes of", self.name, fields, max(8 * len(fields), 8)))


def describe(
    memory: ProcessMemory, version: Version, storage: Storage, type_address: int, name_address: int
) -> ObjectType:
    """Describe some memory. `name_address` tells apart the types that have shared an address."""
    if storage in _TABLES:
        return _TABLES[storage]
    type_object = TypeObject(memory, version, type_address)
    if type_object.name_address != name_address:
        raise BadMemory
    return type_object.instance() if storage is Storage.OBJECT else type_object.attribute_values()
