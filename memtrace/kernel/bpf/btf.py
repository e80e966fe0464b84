"""Reads struct layouts and function names from the running kernel's BTF.

They take the place of kernel headers when the BPF program is compiled, and features.py uses them to
tell kernels apart. The format is parsed here because the libbpf that bcc links rejects the BTF of a
kernel newer than itself. Documentation/bpf/btf.rst in the kernel describes it.
"""

import functools
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from memtrace.kernel import disk_cache
from memtrace.model.errors import MemtraceError

VMLINUX = Path("/sys/kernel/btf/vmlinux")
_HEADER = struct.Struct("=4xIIIII")  # hdr_len, type_off, type_len, str_off, str_len
_TYPE_WORDS = _MEMBER_WORDS = 3  # the 32-bit words in a btf_type and in a btf_member
_STRUCT, _UNION, _FUNC = 4, 5, 12
_MODIFIERS = (8, 9, 10, 11, 18)  # typedef, volatile, const, restrict, type tag
# For each kind of type: how many words follow its btf_type, and how many more each of its `vlen`
# items (members, enumerators or parameters) takes.
_RECORD_WORDS = {
    1: (1, 0),  # integer
    2: (0, 0),  # pointer
    3: (3, 0),  # array
    _STRUCT: (0, _MEMBER_WORDS),
    _UNION: (0, _MEMBER_WORDS),
    6: (0, 2),  # enum
    7: (0, 0),  # forward declaration
    _FUNC: (0, 0),
    13: (0, 2),  # function prototype
    14: (1, 0),  # variable
    15: (0, 3),  # data section
    16: (0, 0),  # float
    17: (1, 0),  # declaration tag
    19: (0, 3),  # 64-bit enum
    **dict.fromkeys(_MODIFIERS, (0, 0)),
}
_KIND_SHIFT, _KIND_MASK, _VLEN_MASK = 24, 0x7F, 0xFFFFFF
_BIT_OFFSET_MASK = 0xFFFFFF  # The higher bits hold the width of a bit field.


@functools.cache
def _type_length(info: int) -> int:
    """The length in words of a type record whose `info` word is given."""
    kind = info >> _KIND_SHIFT & _KIND_MASK
    if kind not in _RECORD_WORDS:
        raise MemtraceError(f"{VMLINUX} has types of a new kind ({kind}); upgrade memtrace")
    extra_words, item_words = _RECORD_WORDS[kind]
    return _TYPE_WORDS + extra_words + item_words * (info & _VLEN_MASK)


def _type_starts(words: memoryview) -> Iterator[int]:
    """Yield the word offset of each type record. Records vary in length and have no index."""
    position, end = 0, len(words)
    while position < end:
        yield position
        position += _type_length(words[position + 1])


class Btf:
    """A parsed BTF blob, which can be searched for structs and functions by name."""

    def __init__(self, data: bytes) -> None:
        header_size, types_at, types_size, names_at, names_size = _HEADER.unpack_from(data)
        body = memoryview(data)[header_size:]
        self._words = body[types_at : types_at + types_size].cast("I")
        self._names = bytes(body[names_at : names_at + names_size])
        self._starts = np.fromiter(_type_starts(self._words), np.uint32)
        words = np.asarray(self._words)
        self._name_offsets = words[self._starts]
        self._kinds = words[self._starts + 1] >> _KIND_SHIFT & _KIND_MASK
        self._structs: dict[str, dict[str, int]] = {}

    def _name(self, offset: int) -> str:
        return self._names[offset : self._names.index(b"\0", offset)].decode()

    def _find(self, name: str, kind: int) -> int | None:
        """The index of the first type with this name and kind, or None.

        The string table is deduplicated, so a name has one offset and types can be matched by that.
        """
        before_name = self._names.find(b"\0" + name.encode() + b"\0")
        if before_name < 0:
            return None
        found = np.flatnonzero((self._name_offsets == before_name + 1) & (self._kinds == kind))
        return int(found[0]) if len(found) else None

    def _members(self, index: int) -> dict[str, int]:
        """The member offsets of the type at `index`. A type's id is its index plus one."""
        start = int(self._starts[index])
        _, info, target_id = self._words[start : start + _TYPE_WORDS]
        if self._kinds[index] in _MODIFIERS:
            return self._members(target_id - 1)
        if self._kinds[index] not in (_STRUCT, _UNION):
            return {}
        found = {}
        for item in range(info & _VLEN_MASK):
            position = start + _TYPE_WORDS + item * _MEMBER_WORDS
            name_offset, type_id, bits = self._words[position : position + _MEMBER_WORDS]
            offset = (bits & _BIT_OFFSET_MASK) // 8
            if name_offset:
                found[self._name(name_offset)] = offset
            else:
                inner = self._members(type_id - 1)
                found |= {member: offset + within for member, within in inner.items()}
        return found

    def members(self, name: str) -> dict[str, int]:
        """The byte offset of each member of a struct, including those of anonymous members."""
        if name not in self._structs:
            index = self._find(name, _STRUCT)
            self._structs[name] = {} if index is None else self._members(index)
        return self._structs[name]

    def size(self, name: str) -> int:
        """The size of a struct in bytes, or 0 if the kernel has no such struct."""
        index = self._find(name, _STRUCT)
        return 0 if index is None else self._words[int(self._starts[index]) + 2]

    def has_function(self, name: str) -> bool:
        """Whether the kernel has a function of this name."""
        return self._find(name, _FUNC) is not None


class KernelBtf:
    """Btf for the running kernel. Results are cached on disk, as parsing visits every type."""

    def __init__(self) -> None:
        self._key = ["btf 1", disk_cache.kernel_identity(), VMLINUX.stat().st_size]
        self._cache: dict[str, Any] = disk_cache.fetch(self._key) or {}

    @functools.cached_property
    def _btf(self) -> Btf:
        return Btf(VMLINUX.read_bytes())

    def _cached(self, entry: str, find: Callable[[], object]) -> Any:
        if entry not in self._cache:
            self._cache[entry] = find()
            disk_cache.keep(self._key, dict(self._cache))
        return self._cache[entry]

    def members(self, name: str) -> dict[str, int]:
        """See Btf.members."""
        members: dict[str, int] = self._cached(f"struct {name}", lambda: self._btf.members(name))
        return members

    def size(self, name: str) -> int:
        """See Btf.size."""
        return int(self._cached(f"size {name}", lambda: self._btf.size(name)))

    def has_function(self, name: str) -> bool:
        """See Btf.has_function."""
        return bool(self._cached(f"function {name}", lambda: self._btf.has_function(name)))


@functools.cache
def kernel_btf() -> KernelBtf:
    """The running kernel's BTF. Raises MemtraceError if it has none."""
    if not VMLINUX.exists():
        raise MemtraceError(
            f"this kernel has no BTF ({VMLINUX}); boot one built with CONFIG_DEBUG_INFO_BTF, "
            "as Debian's and Ubuntu's are, or mount /sys in this container"
        )
    return KernelBtf()
