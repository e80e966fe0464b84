"""The running kernel's own description of its structures, read by the libbpf that bcc links."""

import ctypes
import functools
import struct
from pathlib import Path

from memtrace.kernel.bcc import load_bcc
from memtrace.model.errors import MemtraceError

VMLINUX = Path("/sys/kernel/btf/vmlinux")
_STRUCT, _UNION, _FUNC = 4, 5, 12
_TYPE = struct.Struct("=III")  # name, info, size; a member is name, type, bit offset


class Btf:
    """Offsets, sizes and the presence of functions."""

    def __init__(self) -> None:
        if not VMLINUX.exists():
            raise MemtraceError(
                f"this kernel has no BTF ({VMLINUX}); boot one built with CONFIG_DEBUG_INFO_BTF, "
                "as Debian's and Ubuntu's are, or mount /sys in this container"
            )
        self._lib = load_bcc().lib
        self._lib.btf__parse_raw.restype = self._lib.btf__type_by_id.restype = ctypes.c_void_p
        self._lib.btf__name_by_offset.restype = ctypes.c_char_p
        self._btf = ctypes.c_void_p(self._lib.btf__parse_raw(bytes(VMLINUX)))
        if self._lib.libbpf_get_error(self._btf):
            raise MemtraceError(f"libbpf cannot read {VMLINUX}; install a newer bcc")
        self._structs: dict[str, dict[str, int]] = {}

    def _find(self, name: str, kind: int) -> int:
        return int(self._lib.btf__find_by_name_kind(self._btf, name.encode(), kind))

    def _members(self, type_id: int) -> dict[str, int]:
        address = self._lib.btf__type_by_id(self._btf, type_id)
        _, info, _ = _TYPE.unpack(ctypes.string_at(address, _TYPE.size))
        if info >> 24 & 0x1F not in (_STRUCT, _UNION):
            return {}
        found = {}
        table = ctypes.string_at(address + _TYPE.size, _TYPE.size * (info & 0xFFFF))
        for name, member_type, bits in _TYPE.iter_unpack(table):
            offset = (bits & 0xFFFFFF) // 8
            if name:
                found[self._lib.btf__name_by_offset(self._btf, name).decode()] = offset
            else:
                inner = self._members(self._lib.btf__resolve_type(self._btf, member_type))
                found |= {member: offset + at for member, at in inner.items()}
        return found

    def members(self, name: str) -> dict[str, int]:
        """The byte offset of each member of a struct, through unnamed unions and structs."""
        if name not in self._structs:
            type_id = self._find(name, _STRUCT)
            self._structs[name] = self._members(type_id) if type_id > 0 else {}
        return self._structs[name]

    def has_function(self, name: str) -> bool:
        """Whether the kernel has a function of this name."""
        return self._find(name, _FUNC) > 0


@functools.cache
def kernel_btf() -> Btf:
    """The running kernel's BTF."""
    return Btf()
