"""Holding rows back whose JIT code has no name yet.

A runtime may write its map only when it exits or is asked to, and buffers its jitdump file. So such
rows wait, with the address space that they were in, until their report is due.
"""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from memtrace.model.fields import named_inputs
from memtrace.model.samples import NA, Mask, Samples
from memtrace.model.stream import Batch
from memtrace.symbolize.lookup import Resolve
from memtrace.symbols.image import Image, View
from memtrace.symbols.namer import Lookup, Namer
from memtrace.symbols.resolve import Addresses

MAX_ROWS = 500_000
_ROWS_FOR_A_PIECE = 16  # what holding anything at all costs
_OF_STACKS = {"stack", "stack_with_places"}
_FROM_JIT = {"sym", "symoff", "sym_or_place", *_OF_STACKS}


class _Held(NamedTuple):
    samples: Samples
    pid: int
    image: Image
    cost: int  # in rows


def _is_unsettled(code: Addresses) -> Mask:
    """The rows whose name may yet come, or change."""
    if not (code.image.jit and code.is_jitted.any()):
        return np.zeros(len(code.values), bool)
    unsettled: Mask = code.functions[0] == NA
    if dump := code.image.jit.dump:
        unsettled |= code.last > dump.complete_until
    return unsettled & code.is_jitted


class Late:
    """For a live run that counts."""

    def __init__(self, namer: Namer, fields: Iterable[str], resolve: Resolve) -> None:
        self._namer, self._fields, self._resolve = namer, tuple(fields), resolve
        self._wanted = _FROM_JIT.intersection(named_inputs(self._fields))
        self._prompt = [n for n in self._fields if not _FROM_JIT.intersection(named_inputs([n]))]
        self._held: deque[_Held] = deque()
        self._cost = 0
        self._frozen: dict[int, tuple[View, Image]] = {}

    def _unsettled(self, lookup: Lookup) -> Mask:
        waits = np.zeros(len(lookup.samples), bool)
        if self._wanted - _OF_STACKS and "ip" in lookup.samples:
            for rows, code in lookup.by_image("ip"):
                waits[rows] = _is_unsettled(code)
        if self._wanted & _OF_STACKS and "frames" in lookup.samples:
            for rows, frames in lookup.by_image("frames"):
                if frames.image.jit:
                    code, depths, stack_of_row = lookup.call_sites(frames)
                    stacks = np.repeat(np.arange(len(depths)), depths)[_is_unsettled(code)]
                    waits[rows] |= np.isin(stack_of_row, stacks)
        return waits

    def _freeze(self, pid: int, image: Image) -> tuple[Image, int]:
        """A copy that forgets nothing, and the mappings that it newly holds on to."""
        view, frozen = self._frozen.get(pid, (None, None))
        if frozen and view is image.view:
            return frozen, 0
        frozen = image.frozen()
        self._frozen[pid] = (image.view, frozen)
        return frozen, len(image.view.mappings) // 4

    def _hold(self, batch: Batch) -> None:
        waits = self._unsettled(Lookup(self._namer, batch.samples))
        if not waits.any():
            return
        waiting, batch.samples = batch.samples.take(waits), batch.samples.take(~waits)
        batch.accounting.seen -= waiting.total()
        batch.accounting.counted -= waiting.total()
        self._resolve(waiting, self._prompt, None)
        for pid, image, rows in self._namer.spaces.by_image(waiting):
            frozen, cost = self._freeze(pid, image)
            samples = waiting.take(rows)
            self._held.append(_Held(samples, pid, frozen, cost + len(samples) + _ROWS_FOR_A_PIECE))
            self._cost += self._held[-1].cost

    def _release(self, batch: Batch, down_to: int) -> None:
        pieces = []
        while self._cost > down_to:
            samples, pid, image, cost = self._held.popleft()
            self._cost -= cost
            self._frozen.pop(pid, None)
            self._resolve(samples, self._fields, (pid, image))
            batch.accounting.seen += samples.total()
            batch.accounting.counted += samples.total()
            pieces.append(samples)
        if pieces:
            self._resolve(batch.samples, self._fields, None)
            batch.samples = Samples.concatenate([*pieces, batch.samples])

    def exchange(self, batch: Batch) -> None:
        """Take out the rows that should wait, and put in, named, those that can wait no longer."""
        if not (self._wanted and self._namer.has_jit_code):
            return
        if len(batch.samples) and not batch.ends_interval:
            self._hold(batch)
        if batch.ends_interval or batch.time:
            self._release(batch, 0 if batch.ends_interval else MAX_ROWS)
