"""The entry point of the worker process that answers queries about lines and types.

It lives in `typeinfer` because it needs both this package and `dwarf` below it.
`dwarf.worker.client` names it only in a string, which the new process imports.
"""

import gc
import sys
import zlib
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np

from memtrace.dwarf.missing import MissingCause, why_no_frames, why_no_line, why_no_type
from memtrace.dwarf.program import DebugInfo
from memtrace.dwarf.signatures import allocator_signature
from memtrace.dwarf.types import DataType, TypeKind
from memtrace.dwarf.worker.protocol import DwarfQuery, SampleSkid
from memtrace.dwarf.worker.server import serve_with
from memtrace.typeinfer.layouts import layout_of
from memtrace.typeinfer.naming import AccessName
from memtrace.typeinfer.statics import StaticMember, static_members

# The x86 decoder is installed only on x86. Other machines still get lines and static variables.
if _HAS_DECODER := bool(find_spec("iced_x86")):
    from memtrace.typeinfer.accesses import AccessInference

_MAX_RECURSION = 3000  # The origin of a pointer is followed recursively.
_NOT_X86 = MissingCause("types", "except in static variables, types are inferred only on x86-64")


@cache
def _fingerprint(data_type: DataType) -> int:
    """A hash of a type's layout. Two units may give one name to different structs."""
    members = [(member.name, member.offset) for member in data_type.members]
    return zlib.crc32(ascii((data_type.name, data_type.size, members)).encode())


def _encode(name: AccessName) -> tuple[int, str, int | None, str | None, bool]:
    is_record = name.type.kind is TypeKind.RECORD
    return _fingerprint(name.type), name.type.name, name.offset, name.member, is_record


class _DebugInfoHandler:
    """Answers the queries about one binary. OPEN always comes first."""

    def __init__(self, fds: list[int]) -> None:
        self._fds = fds

    def _open(self) -> None:
        self._info = DebugInfo(*self._fds)
        can_decode = _HAS_DECODER and self._info.elf.is_x86_64
        self._inference = AccessInference(self._info) if can_decode else None

    def _access(self, ip: int, skid: int) -> AccessName | None:
        return self._inference.access_at(ip, SampleSkid(skid)) if self._inference else None

    def _statics(self, addresses: list[int]) -> Iterator[StaticMember]:
        return static_members(np.array(addresses, np.uint64), self._info)

    def _why_no_type(self, ip: int) -> MissingCause | None:
        cause = why_no_type(self._info, ip)
        return cause or (self._inference.why_not_analyzed(ip) if self._inference else _NOT_X86)

    def answer(self, query: DwarfQuery, item: Any) -> object:
        match query:
            case DwarfQuery.OPEN:
                self._open()
            case DwarfQuery.LINE:
                return self._info.line_at(item)
            case DwarfQuery.FRAMES:
                return self._info.frames_at(item)
            case DwarfQuery.SIGNATURES if function := self._info.function_at(item):
                return list(map(allocator_signature, (*function.inlined_at(item), function.die)))
            case DwarfQuery.ACCESS if name := self._access(*item):
                return _encode(name)
            case DwarfQuery.STATICS:
                return [
                    (each.rows.tolist(), each.offsets.tolist(), each.is_byte, _encode(each.name))
                    for each in self._statics(item)
                ]
            case DwarfQuery.ACCESS_LAYOUT if name := self._access(*item):
                return layout_of(name.type)
            case DwarfQuery.STATIC_LAYOUT if found := next(self._statics([item]), None):
                return layout_of(found.name.type)
            case DwarfQuery.WHY_NO_LINE:
                return why_no_line(self._info, item)
            case DwarfQuery.WHY_NO_FRAMES:
                return why_no_frames(self._info, item)
            case DwarfQuery.WHY_NO_TYPE:
                return self._why_no_type(item)
        return None


def serve() -> None:
    """Answer queries until memtrace exits."""
    sys.setrecursionlimit(_MAX_RECURSION)
    gc.set_threshold(200_000)  # Nearly every object is kept, so collections would find little.
    np.unique(np.zeros(1))  # This imports a module, which `nobody` may not be allowed to read.
    serve_with(_DebugInfoHandler)
