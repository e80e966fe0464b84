"""The direct calls between the functions of an x86-64 ELF file, by link-time addresses."""

from functools import cache, cached_property

import numpy as np
from iced_x86 import Instruction

from memtrace.elf.file import Elf
from memtrace.model.samples import Column
from memtrace.x86.branches import is_call, is_direct_jump
from memtrace.x86.decode import decode_all, decode_one

_MAX_FUNCTION_BYTES, _MAX_SEGMENT_BYTES = 20_000, 256 << 20
_JMP_REL32 = 0xE9  # The opcode of `call rel32` differs only in its lowest bit.
_SHORT_JUMP_REACH = range(-128, 129, 8)
_CALL_LENGTHS = (5, 6, 2, 3, 7, 4, 8)  # in bytes, the most common first


class CallGraph:
    """A tail call counts as a call. Any method may raise ElfError."""

    def __init__(self, elf: Elf) -> None:
        self._elf = elf
        self.callees = cache(self._callees)
        self.tail_calls = cache(self._tail_calls)

    @cached_property
    def _calls(self) -> tuple[Column, Column]:
        """The address and the target of every call and long jump to a function or a PLT stub.

        Decoding a large binary would be slow. So this takes every byte that has one of the two
        opcodes, and keeps those whose displacement leads exactly to the start of a function.
        """
        sources, targets = [np.empty(0, np.uint64)], [np.empty(0, np.uint64)]
        stubs = np.array([*self._elf.plt_imports], np.uint64)
        starts = np.concatenate([self._elf.function_boundaries, stubs])
        for load in self._elf.loads:
            if load.is_code and 5 <= load.file_size <= _MAX_SEGMENT_BYTES:
                data = self._elf.bytes_at(load.offset, load.file_size)
                at = np.flatnonzero(np.frombuffer(data, np.uint8)[:-4] | 1 == _JMP_REL32)
                displacements = np.ndarray(len(data) - 4, "<i4", data, 1, (1,))[at]
                target = (at + displacements + 5).astype(np.uint64) + np.uint64(load.address)
                is_real = np.isin(target, starts)
                sources.append(at[is_real].astype(np.uint64) + np.uint64(load.address))
                targets.append(target[is_real])
        return np.concatenate(sources), np.concatenate(targets)

    def call_sites(self, start: int) -> list[int]:
        """Return the addresses at which other functions call the one at `start`."""
        sources, targets = self._calls
        own = self._elf.function_extent(start)
        found = {source for source in sources[targets == start].tolist() if source not in own}
        for near in {self._elf.function_extent(max(start + step, 0)) for step in _SHORT_JUMP_REACH}:
            found |= {source for source, target in self.tail_calls(near) if target == start}
        return sorted(found)

    def callers(self, start: int) -> set[int]:
        """Return the start addresses of the functions that call the one at `start`."""
        return {self._elf.function_extent(call).start for call in self.call_sites(start)}

    def _callees(self, address: int) -> list[int]:
        """Return the functions and stubs that the function at an address calls."""
        extent, (sources, targets) = self._elf.function_extent(address), self._calls
        inside = (sources >= extent.start) & (sources < extent.stop)
        return sorted({*targets[inside].tolist(), *(to for _, to in self.tail_calls(extent))})

    def _tail_calls(self, extent: range) -> list[tuple[int, int]]:
        """Return the address and the target of each direct jump that leaves a function."""
        code = decode_all(self._elf.read, extent.start, min(len(extent), _MAX_FUNCTION_BYTES))
        jumps = ((each.ip, each.near_branch_target) for each in code if is_direct_jump(each))
        return [(source, target) for source, target in jumps if target not in extent]

    def call_before(self, return_address: int) -> Instruction | None:
        """Return the call instruction that returns to an address."""
        tried = (decode_one(self._elf.read, return_address - length) for length in _CALL_LENGTHS)
        return next((it for it in tried if is_call(it) and it.next_ip == return_address), None)
