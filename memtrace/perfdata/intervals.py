"""Splits a recording's batches, which must be in time order, into intervals for --interval.

Samples that a recording only counts, such as lost ones, have a span of time instead of a timestamp.
Their counts are shared out among the intervals that the span overlaps.
"""

import heapq
import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from memtrace.model.errors import MemtraceError
from memtrace.model.samples import NA
from memtrace.model.stream import Accounting, Batch, TimedCounts

MAX_INTERVALS = 1_000_000
MAX_EMPTY = 1000  # a longer series of empty intervals is skipped, if it is over a second
_SECOND = 1_000_000_000


class IntervalSplitter:
    """The first interval starts at the first sample, whether that is stored or only counted."""

    def __init__(self, seconds: float, notes: list[str]) -> None:
        self._length, self._notes = max(round(seconds * 1e9), 1), notes
        self._interval_end = 0  # of the current interval; 0 before the first
        self._count = 0
        self._has_warned = False
        self._pending: list[tuple[int, int, TimedCounts]] = []  # a heap, ordered by start time
        self._tie_breaker = itertools.count()

    def _add_pending(self, timed: TimedCounts) -> None:
        heapq.heappush(self._pending, (timed.begin, next(self._tie_breaker), timed))

    def _earliest(self, next_sample: int) -> int:
        return min(self._pending[0][0], next_sample) if self._pending else next_sample

    def _due_counts(self) -> Accounting:
        """Take the current interval's counts. A span across its end is split in proportion."""
        due = Accounting()
        while self._pending and self._pending[0][0] < self._interval_end:
            timed = heapq.heappop(self._pending)[2]
            if timed.end <= self._interval_end or self._is_long_gap(timed.end - timed.begin):
                due.add(timed.counts)
                continue
            part = timed.counts.part(self._interval_end - timed.begin, timed.end - timed.begin)
            due.add(part)
            rest = replace(timed.counts, lost=dict(timed.counts.lost))
            rest.subtract(part)
            self._add_pending(TimedCounts(self._interval_end, timed.end, rest))
        return due

    def _is_long_gap(self, time: int) -> bool:
        return time > max(MAX_EMPTY * self._length, _SECOND)

    def _end_interval(self, batch: Batch, next_sample: int) -> Batch:
        """Make `batch` the last of the current interval, and start the next interval."""
        self._count += 1
        if self._count > MAX_INTERVALS:
            raise MemtraceError(f"over {MAX_INTERVALS:,} intervals; give a longer --interval")
        batch.accounting.add(self._due_counts())
        batch.ends_interval = True
        upcoming = self._earliest(next_sample)
        if upcoming <= NA and self._is_long_gap(upcoming - self._interval_end):
            batch.skipped_intervals = (upcoming - self._interval_end) // self._length
            self._interval_end = upcoming  # A wrong first time must not shift all later intervals.
            if not self._has_warned:
                self._has_warned = True
                self._notes.append(
                    f"left out {batch.skipped_intervals:,} empty intervals in a row, and any "
                    f"other run of over {MAX_EMPTY:,}; a sample may have a wrong time"
                )
        self._interval_end += self._length
        return batch

    def cut(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Yield the same samples and counts, with `ends_interval` set on each last batch."""
        for batch in batches:
            for timed in batch.timed_counts:
                batch.accounting.subtract(timed.counts)
                self._add_pending(timed)
            batch.timed_counts = []
            while len(samples := batch.samples):
                times = samples["time"]
                self._interval_end = (
                    self._interval_end or self._earliest(int(times[0])) + self._length
                )
                if int(times[-1]) < self._interval_end:
                    break
                cut = int(times.searchsorted(np.uint64(self._interval_end)))
                early = Batch(samples.take(slice(cut)), batch.records, Accounting(cut, cut))
                batch.samples, batch.records = samples.take(slice(cut, None)), []
                batch.accounting.subtract(early.accounting)
                yield self._end_interval(early, int(times[cut]))
            yield batch
        self._interval_end = self._interval_end or self._earliest(NA) + self._length
        yield self._end_interval(Batch(), NA + 1)
        while self._pending:
            yield self._end_interval(Batch(), NA + 1)
