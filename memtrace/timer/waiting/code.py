"""The target's machine code, as far as samples have shown it, and models of its loops.

A deferred sample brings a window of the code around it. The windows of neighbouring blocks overlap,
so `CodeCache` can join them into larger regions, and can find the calls to a function, without ever
reading the target's memory or its files. The analyses in timer/x86/ work on those regions.
"""

import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from memtrace.timer.recipe import BLOCK, MARGIN, WINDOW
from memtrace.timer.waiting.words import LoopShape

LINE, PAGE = 64, 4096
PLACE_BITS = 16  # A `code_place` has the access's offset in these bits, and a window's key above.
MAX_WINDOWS = 1 << 15
MAX_SNAPSHOTS, _MAX_CALLERS = 16, 4  # for each window, and for each function
_MORE_BLOCKS = 4  # that are joined to each side of a window
_OVERLAP = WINDOW - BLOCK
_DIRECT_CALL = re.compile(rb"\xe8(?=(..[\x00-\xff][\x00\xff]))", re.DOTALL)  # within 16 MB


class CodeRegion(NamedTuple):
    """Some contiguous code, in which one instruction is known to start at `anchor`."""

    code: bytes
    anchor: int
    pid: int = 0
    address: int = 0  # of the first byte, in that process
    # The offset of the interrupted instruction and the saved registers, for a few samples.
    snapshots: Sequence[tuple[int, Sequence[int]]] = ()


class ModelAccess(NamedTuple):
    """One access in an iteration of a `LoopModel`."""

    kind: int  # LOAD, STORE, both, or PREFETCH
    stream: int  # Accesses with the same number are at constant distances from each other.
    offset: int  # from the first byte that the stream uses in an iteration
    is_locked: bool = False


class LoopModel(NamedTuple):
    """All that a microbenchmark of a loop is generated from. It holds no code of the target."""

    shape: LoopShape
    accesses: tuple[ModelAccess, ...]
    trip_count: int | None = None  # known only for some loops with a wide stride
    is_rep_string: bool = False
    # For a loop that walks down the columns of a matrix, the bytes from one column to the next.
    column_step: int = 0


@dataclass
class _CodeWindow:
    code: bytes
    pid: int
    address: int
    snapshots: list[tuple[int, Sequence[int]]] = field(default_factory=list)


class CodeCache:
    """Windows of code by their key. Its owner replaces it when it is full."""

    def __init__(self) -> None:
        self._windows: dict[int, _CodeWindow] = {}
        self._block_before: dict[bytes, bytes] = {}  # by the start of the code that follows it
        self._block_after: dict[bytes, bytes] = {}
        self._calls: dict[tuple[int, int], list[int]] = {}  # places, by pid and called address
        self._entries = 0

    @property
    def is_full(self) -> bool:
        """Whether it holds MAX_WINDOWS windows and snapshots."""
        return self._entries >= MAX_WINDOWS

    def __contains__(self, place: int) -> bool:
        return place >> PLACE_BITS in self._windows

    def add(self, key: int, code: bytes, pid: int, ip: int, registers: Sequence[int]) -> None:
        """Keep the code and the registers of a sample that was interrupted at `ip`."""
        window = self._windows.get(key >> PLACE_BITS)
        if window is None:
            window = _CodeWindow(code, pid, ip - ip % BLOCK - MARGIN)
            self._windows[key >> PLACE_BITS] = window
            self._block_before[code[BLOCK:]] = code[:BLOCK]
            self._block_after[code[:_OVERLAP]] = code[_OVERLAP:]
            self._index_calls(key >> PLACE_BITS << PLACE_BITS, window)
        if len(window.snapshots) < MAX_SNAPSHOTS:
            window.snapshots.append((MARGIN + ip % BLOCK, registers))
            self._entries += 1

    def _index_calls(self, first_place: int, window: _CodeWindow) -> None:
        """Bytes that only look like a call do no harm, as their target is no function's entry."""
        for call in _DIRECT_CALL.finditer(window.code):
            target = window.address + call.end(1) + struct.unpack("<i", call[1])[0]
            places = self._calls.setdefault((window.pid, target), [])
            if len(places) < _MAX_CALLERS:
                places.append(first_place + call.start())

    def region(self, place: int) -> CodeRegion:
        """The code around a `code_place`."""
        window = self._windows[place >> PLACE_BITS]
        code, added = window.code, 0
        for _ in range(_MORE_BLOCKS):
            before = self._block_before.get(code[:_OVERLAP], b"")
            code = before + code + self._block_after.get(code[-_OVERLAP:], b"")
            added += len(before)
        snapshots = [(offset + added, registers) for offset, registers in window.snapshots]
        anchor = place % (1 << PLACE_BITS) + added
        return CodeRegion(code, anchor, window.pid, window.address - added, snapshots)

    def callers(self, pid: int, address: int) -> list[CodeRegion]:
        """The known direct calls to an address. Each region's anchor is the call instruction."""
        regions = map(self.region, self._calls.get((pid, address), ()))
        return list({each.address + each.anchor: each for each in regions}.values())
