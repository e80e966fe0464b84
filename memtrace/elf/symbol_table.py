"""A sorted table that maps addresses to symbols, for a binary or for the kernel.

A large binary has many more symbols than samples hit. So a symbol's name is read, demangled and
interned only when an address first falls in it.
"""

from collections.abc import Callable

import numpy as np

from memtrace.elf.demangle import demangle
from memtrace.model.samples import NA, Column, distinct_values
from memtrace.model.text import LABELS, intern_evictable

_UNRESOLVED = NA - 1  # The label of a symbol whose name has not been read yet.


def preferred(name: str) -> tuple[int, int]:
    """Order aliases as perf does: the fewest leading underscores first, then the longest."""
    return len(name) - len(name.lstrip("_")), -len(name)


class SymbolTable:
    """Symbols as address ranges. Aliases, which share a start address, form one entry."""

    def __init__(self, starts: Column, ends: Column, choose: Callable[[list[int]], str]) -> None:
        """`choose` picks the name for a group of aliases, given their indexes in `starts`."""
        self._order = np.argsort(starts, kind="stable")
        distinct, bounds = np.unique(starts[self._order], return_index=True)
        longest = np.maximum.reduceat(ends[self._order], bounds) if len(bounds) else ends
        self._bounds = np.append(bounds, len(starts))
        self._starts = distinct
        self._ends = np.append(longest, np.uint64(0))  # Index -1 means "before all symbols".
        self._labels = np.full(len(distinct), _UNRESOLVED, np.uint64)
        self._choose, self._sweeps = choose, LABELS.sweeps

    def find(self, addresses: Column) -> tuple[Column, Column]:
        """Return the label of the symbol at each address and the offset within it, or NA."""
        if self._sweeps != LABELS.sweeps:  # The cached labels may have been evicted.
            self._labels[:], self._sweeps = _UNRESOLVED, LABELS.sweeps
        labels, offsets = np.full((2, len(addresses)), NA, np.uint64)
        at = self._starts.searchsorted(addresses, side="right") - 1
        inside = addresses < self._ends[at]
        at = at[inside]
        if len(unresolved := at[self._labels[at] == _UNRESOLVED]):
            new = distinct_values(unresolved).tolist()
            aliases = (self._order[self._bounds[each] : self._bounds[each + 1]] for each in new)
            names = demangle([self._choose(positions.tolist()) for positions in aliases])
            self._labels[new] = [intern_evictable(name) for name in names]
        labels[inside], offsets[inside] = self._labels[at], addresses[inside] - self._starts[at]
        return labels, offsets


NO_SYMBOLS = SymbolTable(np.empty(0, np.uint64), np.empty(0, np.uint64), str)
