"""Counting the heat map's cells: samples by block of addresses and slice of time.

Memory stays bounded, because the block size and the time step double whenever there are too many.
"""

import numpy as np

from memtrace.analysis.tally import Accumulator, Tally, group
from memtrace.model.samples import NA, Column, Samples, constant
from memtrace.model.stream import Batch

MAX_SLICES = 512
MAX_BLOCKS = 8192  # plus four for each mapping
MAX_CELLS = 400_000
_MAX_USERS = 100_000  # pairs of a shared object and a process that maps it
_MAPPING_KEYS = ("event", "pid", "process_comm", "mapping", "map_start", "map_end")
_KEYS = (*_MAPPING_KEYS, "block", "slice")
_OBJECT_FIELDS = ("object", "object_start", "object_is_shared")
_USER_KEYS = ("object", "object_start", "pid", "process_comm")
_MAX_GRAIN = 1 << 40


def fields_for(physical: bool) -> tuple[str, ...]:
    """The columns that batches need, with the address first.

    The address is rounded to the block size. Exact addresses are used instead if batches have them.
    """
    return (
        ("phys_page", "node")
        if physical
        else ("page", *_MAPPING_KEYS[1:], "small_page", *_OBJECT_FIELDS)
    )


def _spread_over_time(samples: Samples, span: tuple[int, int], step: int) -> Samples:
    """Split each row of a late drain into pieces, spread evenly from its first sample to its last.

    Otherwise they would all fall in one slice, and look like a burst between two pauses.
    """
    began, ended = span
    first, last = constant(began, len(samples)), constant(ended, len(samples))
    if "time" in samples:
        times = (samples["time"], samples.columns.get("last_time", samples["time"]))
        first, last = (np.clip(each, first, last) for each in times)
    lengths = np.maximum(last, first) - first
    pieces = np.minimum(samples["samples"], lengths // np.uint64(step) + np.uint64(1))
    counts = pieces.astype(np.intp)
    row = np.repeat(np.arange(len(samples)), counts)
    piece = (np.arange(len(row)) - (np.cumsum(counts) - counts)[row]).astype(np.uint64)
    spread = samples.take(row)
    each, remainder = np.divmod(spread["samples"], pieces[row])
    spacing = spread["period"] // spread["samples"]
    spread["samples"] = each + (piece < remainder)
    spread["period"] = spacing * spread["samples"]
    spread["time"] = first[row] + (lengths[row] * (piece + 0.5) / pieces[row]).astype(np.uint64)
    return spread


class HeatCounts:
    """The cells. `block` is a multiple of `grain` bytes, and `slice` counts `step` nanoseconds.

    A shared object is counted once for all processes. Its rows have no `pid`, their `mapping` is
    its name, and their `block` is an offset within it.
    """

    def __init__(self, physical: bool, grain: int, step: int) -> None:
        self.physical, self.grain, self.step = physical, grain, step
        self._cells = Accumulator(_KEYS)
        self._users = Tally(_USER_KEYS, _MAX_USERS)
        self._origin = 0
        self._first, self._last = NA, 0  # nanoseconds from the origin
        self.unplaced = 0  # samples with no address

    def add(self, batch: Batch) -> None:
        """Add a batch.

        In a live run BPF counts by address only, so the time comes from the batch's span.
        """
        samples, (began, ended) = batch.samples, batch.span
        is_late = ended - began > 1.5 * self.step
        if is_late:
            samples = _spread_over_time(samples, batch.span, self.step)
        exact, rounded = ("phys_addr", "phys_page") if self.physical else ("addr", "page")
        address = samples[exact if exact in samples else rounded]
        times, known = samples.get("time"), address != NA
        self._origin = self._origin or began
        if is_late:
            times, self._first = times - np.uint64(self._origin), 0
            self._last = ended - self._origin
        elif ended:
            middle = (began + ended) // 2 - self._origin
            times, self._first, self._last = constant(middle, len(samples)), 0, middle
        elif len(samples):
            self._first = min(self._first, int(times.min()))
            self._last = max(self._last, int(times.max()))
        while self.slices > MAX_SLICES:
            self._merge()
            self._coarsen_time()
        rows = Samples({name: samples[name] for name in ("event", "samples", "period")})
        rows["weight"] = rows["weighted_samples"] = constant(0, len(rows))  # These take no memory.
        for name in _MAPPING_KEYS[1:]:  # Physical memory is not split by process or mapping.
            rows[name] = constant(NA, len(rows)) if self.physical else samples[name]
        if not self.physical:
            address = self._merge_shared(rows, samples, address)
        rows["block"], rows["slice"] = self._rounded(address), times // np.uint64(self.step)
        self.unplaced += int(samples["samples"][~known].sum())
        if self._cells.add(rows.take(known)):
            self._merge()

    def _merge_shared(self, rows: Samples, samples: Samples, address: Column) -> Column:
        """Erase the process from the rows of shared objects, and return offsets for addresses."""
        is_shared = samples["object_is_shared"] == 1
        if not is_shared.any():
            return address
        self._users.add(samples.take(is_shared))
        for name in _MAPPING_KEYS[1:]:
            shared = samples["object"] if name == "mapping" else np.uint64(NA)
            rows[name] = np.where(is_shared, shared, rows[name])
        # A bucket of addresses can start before the object does; a page cannot.
        finest = np.maximum(address, samples["small_page"])
        return np.where(is_shared, finest - samples["object_start"], address)

    def users_of(self, name: int) -> Samples:
        """The processes that were sampled in a shared object, and where each one maps it."""
        rows = self._users.rows()
        return rows.take(rows["object"] == name)

    @property
    def slices(self) -> int:
        """The number of time slices so far."""
        return max(self._last // self.step - self._first // self.step + 1, 1)

    def _rounded(self, address: Column) -> Column:
        return address & np.uint64(NA - self.grain + 1)

    def _coarsen_time(self) -> None:
        self.step *= 2
        self._cells.rekey(slice=self._cells.merged["slice"] // np.uint64(2))

    def _merge(self) -> None:
        """Merge pending batches, and coarsen both axes until the caps are met."""
        while self.grain < _MAX_GRAIN:
            blocks = group(cells := self._cells.merge(), (*_MAPPING_KEYS, "block"))
            if len(blocks) <= MAX_BLOCKS + 4 * len(group(blocks, _MAPPING_KEYS)):
                break
            self.grain *= 2
            self._cells.rekey(block=self._rounded(cells["block"]))
        while len(self._cells.merge()) > MAX_CELLS and self.slices > 32:
            self._coarsen_time()

    def rows(self) -> Samples:
        """All cells so far, with slices numbered from 0."""
        self._merge()
        first = np.uint64(min(self._first, self._last) // self.step)
        cells = self._cells.merged
        return Samples(cells.columns | {"slice": cells["slice"] - first})
