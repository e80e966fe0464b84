"""The type of a function's argument, from what its callers pass, where no variable describes it.

gcc and LLVM rewrite a local function to take `table->rows` in place of `table`, which gcc calls
IPA-SRA, and describe no variable for the new argument. A `void *` that is only ever cast has no
useful type either. Callers are looked for only in the function's own unit.
"""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from memtrace.dwarf.constants import DwAt
from memtrace.dwarf.functions import DwarfFunction
from memtrace.dwarf.libdw import Die
from memtrace.dwarf.program import DebugInfo
from memtrace.typeinfer.candidates import Confidence, TypeCandidate, meet

_CALL_REL32, _JMP_REL32, _REL32_LENGTH = 0xE8, 0xE9, 5  # x86 opcodes, and the instructions' length
_MAX_CALLS = 6
_MAX_DEPTH = 3  # of callers of callers
_MAX_UNIT_CODE = 16 << 20  # bytes
_CACHED_UNITS = 64

Branches = NDArray[np.int64]  # rows of an instruction's address and its target
# The candidates for a register at an ip in a function, or None if no instruction starts there.
RegisterCandidates = Callable[[DwarfFunction, int, int], list[TypeCandidate] | None]


def _possible_branches(code: bytes, start: int) -> Branches:
    """Every run of bytes that looks like a direct call or jump. No instruction is decoded."""
    data = np.frombuffer(code, np.uint8)
    opcodes = data[: max(len(data) - _REL32_LENGTH + 1, 0)]
    at = np.flatnonzero((opcodes == _CALL_REL32) | (opcodes == _JMP_REL32))
    displacements = data[at[:, None] + np.arange(1, _REL32_LENGTH)].view("<i4").ravel()
    return np.column_stack([start + at, start + at + _REL32_LENGTH + displacements])


class CallerInference:
    """Infers arguments only for functions that other units cannot call."""

    def __init__(self, info: DebugInfo, register_candidates: RegisterCandidates) -> None:
        self._info, self._register_candidates = info, register_candidates
        self._in_progress: list[int] = []  # the entry points of the callees being inferred
        self._branches_in = lru_cache(_CACHED_UNITS)(self._scan_unit)

    def _scan_unit(self, unit: Die) -> Branches:
        found, ranges = [np.zeros((0, 2), np.int64)], unit.ranges()
        if sum(end - start for start, end in ranges) <= _MAX_UNIT_CODE:
            read = self._info.elf.read
            found += [_possible_branches(read(start, end - start), start) for start, end in ranges]
        return np.concatenate(found)

    def _candidates_by_call(self, calls: list[int], register: int) -> list[list[TypeCandidate]]:
        by_call: list[list[TypeCandidate]] = []
        for call in calls:
            caller = self._info.function_at(call)
            if not caller or caller.entry in self._in_progress:
                by_call.append([])
            elif (candidates := self._register_candidates(caller, call, register)) is not None:
                by_call.append([c for c in candidates if c.confidence > Confidence.POSSIBLE])
        return by_call

    def argument_candidates(self, function: DwarfFunction, register: int) -> list[TypeCandidate]:
        """The candidates that hold for a register at every call of a function."""
        symbol = self._info.elf.symbol_at(function.entry)
        is_rewritten = bool(symbol and ".isra" in symbol.name)
        is_visible = function.die.has(DwAt.EXTERNAL) and not is_rewritten
        if is_visible or len(self._in_progress) >= _MAX_DEPTH:
            return []
        branches = self._branches_in(function.die.unit)
        calls = branches[branches[:, 1] == function.entry, 0].tolist()
        if len(calls) > _MAX_CALLS and not is_rewritten:
            return []
        self._in_progress.append(function.entry)
        try:
            by_call = self._candidates_by_call(calls[:_MAX_CALLS], register)
        finally:
            self._in_progress.pop()
        # A rewritten argument has the same type at every call, but a `void *` need not.
        return meet(by_call) if is_rewritten or all(by_call) else []
