"""What a function's callers pass to it, where its own variables do not say.

gcc and LLVM rewrite a local function to take `table->rows` in place of `table`, and describe
no variable for the new argument. A `void *` that is only ever cast has no type either.
"""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from memtrace.dwarf.constants import At
from memtrace.dwarf.functions import Function
from memtrace.dwarf.program import Program
from memtrace.typeinfer.candidates import Trust, View, meet

_CALL, _JUMP, _LENGTH = 0xE8, 0xE9, 5  # x86's opcodes with a 32-bit distance, and their bytes
_MAX_CALLS = 6
_MAX_DEPTH = 3
_MAX_CODE = 16 << 20  # bytes of one unit that are searched
_KEPT_UNITS = 64

Addresses = NDArray[np.int64]
# The views of a register at a call in a function; None if no instruction starts there.
ViewsAt = Callable[[Function, int, int], list[View] | None]


def _transfers(code: bytes, start: int) -> Addresses:
    """A row of address and target for all bytes that look like a call or a jump."""
    data = np.frombuffer(code, np.uint8)
    opcodes = data[: max(len(data) - _LENGTH + 1, 0)]
    at = np.flatnonzero((opcodes == _CALL) | (opcodes == _JUMP))
    distances = data[at[:, None] + np.arange(1, _LENGTH)].view("<i4").ravel()
    return np.column_stack([start + at, start + at + _LENGTH + distances])


class Callers:
    """Only a function that other units cannot call is asked about."""

    def __init__(self, program: Program, views_at: ViewsAt) -> None:
        self._program, self._views_at = program, views_at
        self._asking: list[int] = []  # the entries of the functions that wait for an answer
        self._in_ranges = lru_cache(_KEPT_UNITS)(self._search)

    def _search(self, ranges: tuple[tuple[int, int], ...]) -> Addresses:
        found = [np.zeros((0, 2), np.int64)]
        if sum(end - start for start, end in ranges) <= _MAX_CODE:
            read = self._program.image.read
            found += [_transfers(read(start, end - start), start) for start, end in ranges]
        return np.concatenate(found)

    def _ways(self, calls: list[int], register: int) -> list[list[View]]:
        ways: list[list[View]] = []
        for call in calls:
            caller = self._program.function_at(call)
            if not caller or caller.entry in self._asking:
                ways.append([])
            elif (views := self._views_at(caller, call, register)) is not None:
                ways.append([view for view in views if view.trust > Trust.POSSIBLE])
        return ways

    def passed(self, function: Function, register: int) -> list[View]:
        """What holds for a register at every call."""
        symbol = self._program.image.symbol_at(function.entry)
        is_rewritten = bool(symbol and ".isra" in symbol.name)
        if len(self._asking) >= _MAX_DEPTH or (function.die.flag(At.EXTERNAL) and not is_rewritten):
            return []
        transfers = self._in_ranges(tuple(function.die.unit.ranges()))
        calls = transfers[transfers[:, 1] == function.entry, 0].tolist()
        if len(calls) > _MAX_CALLS and not is_rewritten:
            return []
        self._asking.append(function.entry)
        try:
            ways = self._ways(calls[:_MAX_CALLS], register)
        finally:
            self._asking.pop()
        # A new argument has the same type at every call, but a `void *` need not.
        return meet(ways) if is_rewritten or all(ways) else []
