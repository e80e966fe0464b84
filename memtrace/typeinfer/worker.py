"""The process that reads debug information."""

import gc
import sys
import zlib
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np

from memtrace.dwarf.program import Program
from memtrace.dwarf.signatures import signature_of
from memtrace.dwarf.types import Shape, Type
from memtrace.dwarf.worker.protocol import Arrival, Question
from memtrace.dwarf.worker.server import serve_with
from memtrace.typeinfer.layouts import layout_of
from memtrace.typeinfer.naming import Named
from memtrace.typeinfer.statics import Found, statics_at

# It is installed only on x86. Elsewhere there are still lines, and static variables.
if _HAS_DECODER := bool(find_spec("iced_x86")):
    from memtrace.typeinfer.accesses import Accesses

_MAX_NESTING = 3000  # calls; a pointer's origin is followed by recursion


@cache
def _fingerprint(of: Type) -> int:
    """Two units may give one name to different structs."""
    outline = (of.name, of.size, [(each.name, each.offset) for each in of.members])
    return zlib.crc32(ascii(outline).encode())


def _spelled(named: Named) -> tuple[int, str, int | None, str | None, bool]:
    is_record = named.type.shape is Shape.RECORD
    return _fingerprint(named.type), named.type.name, named.offset, named.member, is_record


class _Binary:
    def __init__(self, fds: list[int]) -> None:
        self._fds = fds

    def _open(self) -> None:
        self._program = Program(*self._fds)
        self._accesses = Accesses(self._program) if _HAS_DECODER else None

    def _access(self, ip: int, arrival: int) -> Named | None:
        return self._accesses.at(ip, Arrival(arrival)) if self._accesses else None

    def _statics(self, addresses: list[int]) -> Iterator[Found]:
        program = self._program
        return statics_at(np.array(addresses, np.uint64), program.image, program.search)

    def answer(self, question: Question, item: Any) -> object:
        match question:
            case Question.OPEN:
                self._open()
            case Question.LINE:
                return self._program.units.line_at(item)
            case Question.FRAMES:
                return self._program.frames_at(item)
            case Question.SIGNATURES if function := self._program.function_at(item):
                return [signature_of(die) for die in (*function.inlined_at(item), function.die)]
            case Question.ACCESS if named := self._access(*item):
                return _spelled(named)
            case Question.STATICS:
                return [
                    (each.rows.tolist(), each.offsets.tolist(), each.is_byte, _spelled(each.named))
                    for each in self._statics(item)
                ]
            case Question.ACCESS_LAYOUT if named := self._access(*item):
                return layout_of(named.type)
            case Question.STATIC_LAYOUT if found := next(self._statics([item]), None):
                return layout_of(found.named.type)
        return None


def serve() -> None:
    """Answer until memtrace has gone."""
    sys.setrecursionlimit(_MAX_NESTING)
    gc.set_threshold(200_000)  # nearly all that is made is kept
    np.unique(np.zeros(1))  # which imports a module, while the files can still be read
    serve_with(_Binary)
