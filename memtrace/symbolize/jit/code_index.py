"""Finds which entry of a perf map or jitdump file held an address at a given time.

A JIT compiler reuses addresses. Entries are numbered in the order in which they were written, and a
later one hides an earlier one. A perf map has no timestamps, so time is known only as two bounds:
how many entries had certainly been written by then, and how many possibly. If the entries between
those bounds give an address different names, its name is ambiguous.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from memtrace.elf.demangle import demangle
from memtrace.model.samples import NA, Column, Index, Mask, distinct_values
from memtrace.model.text import AMBIGUOUS, LABELS, intern_evictable, label

MAX_ENTRIES = 1 << 22
_MAX_MATCHES = 1 << 21  # (address, entry) pairs that are examined in one run at a time
_LONG_RUN = 1 << 17  # entries; merging longer runs would take several times their memory
_MAX_CANDIDATES = 64  # an address with more candidate entries is ambiguous
_SIZE_CLASSES = np.array([1 << bits for bits in range(8, 64, 3)], np.uint64)


class _Run(NamedTuple):
    """Entries of similar size, sorted by their start address."""

    starts: Column
    ends: Column
    numbers: Index
    longest: int

    @classmethod
    def of(cls, starts: Column, ends: Column, numbers: Index) -> "_Run":
        order = np.argsort(starts, kind="stable")
        return cls(starts[order], ends[order], numbers[order], int((ends - starts).max()))


class _Matches(NamedTuple):
    """Every pair of an address and an entry that covers it, sorted by address and then entry."""

    keys: Index  # the index of the address times MAX_ENTRIES, plus the entry's number
    starts: Column
    crowded: Mask  # for each address, whether it lies in too many entries to list


class _RangeIndex:
    """A growing set of overlapping ranges, kept as sorted runs as in a log-structured merge tree.

    Runs of similar length are merged, so each range is sorted only a logarithmic number of times.
    Each size class has its own runs, so that one huge range does not widen every search.
    """

    def __init__(self) -> None:
        self._runs: dict[int, list[_Run]] = {}

    def add(self, starts: Column, ends: Column, first_number: int) -> None:
        classes = _SIZE_CLASSES.searchsorted(ends - starts)
        for size_class in distinct_values(classes).tolist():
            chosen = np.flatnonzero(classes == size_class)
            runs = self._runs.setdefault(size_class, [])
            numbers: Index = (chosen + first_number).astype(np.int32)
            parts = [(starts[chosen], ends[chosen], numbers)]
            count = len(chosen)
            while runs and len(runs[-1].starts) <= min(2 * count, _LONG_RUN):
                count += len(runs[-1].starts)
                parts.append(runs.pop()[:3])
            runs.append(_Run.of(*map(np.concatenate, zip(*parts, strict=True))))

    def covering(self, addresses: Column) -> _Matches:
        keys, starts = [np.empty(0, np.intp)], [np.empty(0, np.uint64)]
        crowded = np.zeros(len(addresses), bool)
        for run in (run for runs in self._runs.values() for run in runs):
            low = run.starts.searchsorted(addresses - np.minimum(addresses, run.longest))
            counts = run.starts.searchsorted(addresses, side="right") - low
            if counts.sum() > _MAX_MATCHES:
                crowded |= counts > _MAX_MATCHES // len(addresses)
                counts[crowded] = 0
            address_of_match = np.repeat(np.arange(len(addresses)), counts)
            at = (
                np.arange(len(address_of_match))
                + (low - np.cumsum(counts) + counts)[address_of_match]
            )
            inside = addresses[address_of_match] < run.ends[at]
            keys.append(address_of_match[inside] * MAX_ENTRIES + run.numbers[at[inside]])
            starts.append(run.starts[at[inside]])
        order = np.argsort(all_keys := np.concatenate(keys))
        return _Matches(all_keys[order], np.concatenate(starts)[order], crowded)


class StepFunction:
    """A count that starts at 0 and never falls, as a function of time."""

    def __init__(self) -> None:
        self.times, self.counts = np.zeros(1, np.uint64), np.zeros(1, np.intp)

    def add(self, times: Sequence[int] | Column, counts: Sequence[int] | Index) -> None:
        """Note that the count was at least each of `counts` at the matching one of `times`."""
        new_times, new_counts = np.array(times, np.uint64), np.array(counts, np.intp)
        is_new = new_counts > self.at(new_times)
        if is_new.any():
            all_times = np.append(self.times, new_times[is_new])
            order = np.argsort(all_times, kind="stable")
            highest = np.maximum.accumulate(np.append(self.counts, new_counts[is_new])[order])
            rises = np.append(True, highest[1:] != highest[:-1])
            self.times, self.counts = all_times[order][rises], highest[rises]

    def at(self, times: Column) -> Index:
        """The count at each time."""
        return self.counts[self.times.searchsorted(times, side="right") - 1]


class JitCodeIndex:
    """The entries of one file. Subclasses parse them, and supply what is known of their times."""

    def __init__(self) -> None:
        self.count = 0
        self.written = StepFunction()  # how many entries had certainly been written by each time
        # How many had certainly been discarded, by a rewrite of the file.
        self.dropped = StepFunction()
        self.is_timed = False  # whether the file has a usable timestamp for each entry
        self._ranges = _RangeIndex()
        self._labels: dict[int, int] = {}
        self._sweeps = LABELS.sweeps

    def _names(self, numbers: list[int]) -> list[str]:
        """Read the names of the entries with these numbers from the file."""
        raise NotImplementedError

    def _possibly_written(self, times: Column) -> Index:
        """An upper bound on how many entries had been written by each time."""
        raise NotImplementedError

    def _add(self, starts: Column, sizes: Column) -> None:
        if len(starts):
            self._ranges.add(starts, starts + np.minimum(sizes, ~starts), self.count)
            self.count += len(starts)

    def _labels_of(self, numbers: Index) -> Column:
        if self._sweeps != LABELS.sweeps:
            self._labels, self._sweeps = {}, LABELS.sweeps
        distinct, inverse = np.unique(numbers, return_inverse=True)
        if new := [number for number in distinct.tolist() if number not in self._labels]:
            labels = map(intern_evictable, demangle(self._names(new)))
            self._labels.update(zip(new, labels, strict=True))
        return np.array([self._labels[number] for number in distinct.tolist()], np.uint64)[inverse]

    def _candidates(
        self, keys: Index, base: Index, first: Column, last: Column
    ) -> tuple[Index, Index]:
        """For each row, the span of `keys` with the entries that may have held its address."""
        oldest = keys.searchsorted(base + self.dropped.at(first))
        end = keys.searchsorted(base + MAX_ENTRIES)
        if not self.is_timed:
            # Code that ran had been compiled by then, and so had all earlier entries.
            ran = oldest < end
            self.written.add(first[ran], keys[oldest[ran]] % MAX_ENTRIES + 1)
        certain = keys.searchsorted(base + self.written.at(first))
        low = np.maximum(certain - 1, oldest)
        high = np.maximum(keys.searchsorted(base + self._possibly_written(last)), certain)
        if not self.is_timed:  # A perf map can be written long after the code has run.
            high = np.where(low < high, high, end)
        return low, high

    def find(self, addresses: Column, first: Column, last: Column) -> tuple[Column, Column]:
        """The label of the code at each address from `first` to `last`, and the offset into it."""
        labels, offsets = np.full((2, len(addresses)), NA, np.uint64)
        distinct, inverse = np.unique(addresses, return_inverse=True)
        matches = self._ranges.covering(distinct)
        low, high = self._candidates(matches.keys, inverse * MAX_ENTRIES, first, last)
        is_crowded = matches.crowded[inverse] | (high - low > _MAX_CANDIDATES)
        labels[is_crowded] = label(AMBIGUOUS)
        rows = np.flatnonzero((low < high) & ~is_crowded)
        low, high = low[rows], high[rows]

        opened, closed = (np.bincount(at, minlength=len(matches.keys) + 1) for at in (low, high))
        needed = np.flatnonzero(np.cumsum(opened - closed))
        names = np.zeros(len(matches.keys), np.uint64)
        names[needed] = self._labels_of(matches.keys[needed] % MAX_ENTRIES)
        name_changes = np.cumsum(np.append(False, names[1:] != names[:-1]))
        agree = name_changes[low] == name_changes[high - 1]
        labels[rows] = np.where(agree, names[high - 1], np.uint64(label(AMBIGUOUS)))
        offsets[rows[agree]] = (addresses[rows] - matches.starts[high - 1])[agree]
        return labels, offsets
