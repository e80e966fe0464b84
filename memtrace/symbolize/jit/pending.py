"""Defers the rows of a live run whose JIT code has no name yet.

A runtime may write its perf map only at exit or on request, and it buffers its jitdump file. Such
rows are therefore taken out of their batch, kept with a snapshot of their process image, and
symbolized when their report is due.
"""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from memtrace.model.fields import named_inputs
from memtrace.model.samples import NA, Mask, Samples
from memtrace.model.stream import Batch
from memtrace.process.image import Image, MappingView
from memtrace.symbolize.lookup import BatchLookup, Resolve
from memtrace.symbolize.resolve import AddressLookup
from memtrace.symbolize.symbolizer import Symbolizer

MAX_ROWS = 500_000
_OVERHEAD_ROWS = 16  # the fixed cost of one group of pending rows, counted in rows
_STACK_FIELDS = {"stack", "stack_with_places", "source_stack"}
_JIT_FIELDS = {"sym", "symoff", "sym_or_place", "app_sym", *_STACK_FIELDS}


class _PendingRows(NamedTuple):
    samples: Samples
    pid: int
    image: Image
    cost: int  # the memory that it takes, counted in rows


def _may_get_name(code: AddressLookup) -> Mask:
    """The rows in JIT code whose name may still appear or change."""
    if not (code.jit and code.is_jitted.any()):
        return np.zeros(len(code.values), bool)
    may_change: Mask = code.functions[0] == NA
    if dump := code.jit.dump:
        may_change |= code.last > dump.flushed_until
    return may_change & code.is_jitted


class DeferredJitRows:
    """The pending rows of a run that aggregates. Past MAX_ROWS, the oldest are released early."""

    def __init__(self, symbolizer: Symbolizer, fields: Iterable[str], resolve: Resolve) -> None:
        self._symbolizer, self._fields, self._resolve = symbolizer, tuple(fields), resolve
        self._jit_fields = _JIT_FIELDS.intersection(named_inputs(self._fields))
        self._other_fields = [
            name for name in self._fields if not _JIT_FIELDS.intersection(named_inputs([name]))
        ]
        self._pending: deque[_PendingRows] = deque()
        self._cost = 0
        self._frozen: dict[int, tuple[MappingView, Image]] = {}

    def _rows_to_defer(self, lookup: BatchLookup) -> Mask:
        is_deferred = np.zeros(len(lookup.samples), bool)
        if self._jit_fields - _STACK_FIELDS and "ip" in lookup.samples:
            for rows, code in lookup.by_image("ip"):
                is_deferred[rows] = _may_get_name(code)
        if self._jit_fields & _STACK_FIELDS and "frames" in lookup.samples:
            for rows, frames in lookup.by_image("frames"):
                if frames.jit:
                    code, depths, stack_of_row = lookup.call_sites(frames)
                    stacks = np.repeat(np.arange(len(depths)), depths)[_may_get_name(code)]
                    is_deferred[rows] |= np.isin(stack_of_row, stacks)
        # A JVM's own tables have named some rows already.
        is_deferred &= lookup.samples.get("runtime_code") == NA
        return is_deferred

    def _freeze(self, pid: int, image: Image) -> tuple[Image, int]:
        """A snapshot of `image`, and its cost in rows, which is 0 if an earlier one is reused."""
        view, frozen = self._frozen.get(pid, (None, None))
        if frozen and view is image.view:
            return frozen, 0
        frozen = image.frozen()
        self._frozen[pid] = (image.view, frozen)
        return frozen, len(image.view.mappings) // 4

    def _defer(self, batch: Batch) -> None:
        is_deferred = self._rows_to_defer(BatchLookup(self._symbolizer, batch.samples))
        if not is_deferred.any():
            return
        deferred, batch.samples = batch.samples.take(is_deferred), batch.samples.take(~is_deferred)
        batch.accounting.seen -= deferred.total()
        batch.accounting.counted -= deferred.total()
        self._resolve(deferred, self._other_fields, None)
        for pid, image, rows in self._symbolizer.spaces.by_image(deferred):
            frozen, cost = self._freeze(pid, image)
            samples = deferred.take(rows)
            self._pending.append(
                _PendingRows(samples, pid, frozen, cost + len(samples) + _OVERHEAD_ROWS)
            )
            self._cost += self._pending[-1].cost

    def _release(self, batch: Batch, down_to: int) -> None:
        """Symbolize the oldest pending rows and add them to `batch`, until their cost fits."""
        pieces = []
        while self._cost > down_to:
            samples, pid, image, cost = self._pending.popleft()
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
        """Remove the rows of `batch` that should wait, and add the pending rows that are due."""
        if not (self._jit_fields and self._symbolizer.has_jit_code):
            return
        if len(batch.samples) and not batch.ends_interval:
            self._defer(batch)
        if batch.ends_interval or batch.time:
            self._release(batch, 0 if batch.ends_interval else MAX_ROWS)
