"""Counting memory once when it moves, or is freed and mapped again elsewhere, during a run.

A buffer that `realloc` moves is sampled at two addresses, but the program never has both. perf has
no record for munmap, so we do what a register allocator does, with live ranges: a range of pages is
live from its mapping's creation until that mapping's last sample, and ranges that are never live
together share the same slots. The working set is estimated over slots instead of addresses.
"""

import bisect
import heapq
from typing import NamedTuple

import numpy as np

from memtrace.model.samples import NA, Column, Floats, Index, distinct_values

# The most free ranges that one segment may be split over, and the most that are remembered. They
# keep the work linear. Exceeding them only means less sharing, and so a larger estimate.
_MAX_PIECES, _MAX_FREE_RANGES = 64, 10_000


class LiveRanges(NamedTuple):
    """The sampled mappings, which may overlap: a growing heap has an entry for each size."""

    starts: Floats  # page numbers
    ends: Floats
    created: Column  # times
    last_used: Column


def _range_minimum(length: int, starts: Index, ends: Index, values: Column) -> Column:
    """For each position, the least value among the ranges that cover it, or NA if none does.

    This is a sparse table run backwards. Each range is covered by two windows whose width is a
    power of two, and then every window passes its value down to its two halves.
    """
    levels = np.frexp(ends - starts)[1] - 1
    least = np.full(length, NA, np.uint64)
    for level in range(levels.max(initial=0), -1, -1):
        width, chosen = 1 << level, levels == level
        least[width:] = np.minimum(least[width:], least[:-width])
        for windows in (starts[chosen], ends[chosen] - width):
            np.minimum.at(least, windows, values[chosen])
    return least


class _SlotAllocator:
    """A best-fit allocator of ranges of slots, each given as (size, start)."""

    def __init__(self) -> None:
        self.total = 0.0  # the slots ever used
        self._free: list[tuple[float, float]] = []  # sorted

    def allocate(self, size: float) -> list[tuple[float, float]]:
        """Take the smallest free range that fits, or else the largest ones and then new slots."""
        pieces: list[tuple[float, float]] = []
        while size and self._free and len(pieces) < _MAX_PIECES:
            fitting = min(bisect.bisect(self._free, (size, -1)), len(self._free) - 1)
            length, start = self._free.pop(fitting)
            if length > size:
                self.release((length - size, start + size))
            pieces.append((min(length, size), start))
            size -= pieces[-1][0]
        if size:
            # Extending the last piece keeps a buffer that grows in one range, and so in order.
            grown = pieces.pop()[0] if pieces and sum(pieces[-1]) == self.total else 0
            pieces.append((grown + size, self.total - grown))
            self.total += size
        return pieces

    def release(self, piece: tuple[float, float]) -> None:
        """Make a range available again."""
        bisect.insort(self._free, piece)
        del self._free[:-_MAX_FREE_RANGES]


def assign_slots(pages: Floats, total: float, ranges: LiveRanges) -> tuple[Floats, float]:
    """Map page numbers, from 0 up to `total`, to slots. Return those and the number of slots.

    The pages are cut into segments at the ends of all the ranges. A segment is live for as long as
    any range that covers it is, and one that no range covers is live throughout.
    """
    bounds = distinct_values(np.concatenate([[0, total], ranges.starts, ranges.ends]))
    covered = (
        len(bounds) - 1,
        bounds.searchsorted(ranges.starts),
        bounds.searchsorted(ranges.ends),
    )
    created = _range_minimum(*covered, ranges.created)
    last_used = ~_range_minimum(*covered, ~ranges.last_used)
    last_used[created == NA], created[created == NA] = NA, 0
    if created.max() <= last_used.min():
        return pages, total

    allocator = _SlotAllocator()
    live: list[tuple[int, tuple[float, float]]] = []  # a heap of the pieces, by their last use
    moves = []  # the first page and the first slot of each piece
    for segment in np.argsort(created, kind="stable").tolist():
        while live and live[0][0] < int(created[segment]):
            allocator.release(heapq.heappop(live)[1])
        page, end = bounds[segment : segment + 2].tolist()
        for size, slot in allocator.allocate(end - page):
            heapq.heappush(live, (int(last_used[segment]), (size, slot)))
            moves.append((page, slot))
            page += size
    first_pages, first_slots = np.array(sorted(moves)).T
    piece = first_pages.searchsorted(pages, side="right") - 1
    return pages - first_pages[piece] + first_slots[piece], allocator.total
