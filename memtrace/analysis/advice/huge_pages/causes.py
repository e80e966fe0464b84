"""Explains why each row of samples is on base pages: who owns the memory, and what is in the way.

The explanation comes from snapshots of smaps. One address can belong to different mappings over
time, so a snapshot is applied only to the samples of the mapping that existed when it was taken.
"""

import bisect
from collections import Counter
from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from memtrace.analysis.advice.huge_pages.obstacles import (
    ThpObstacle,
    obstacles_from_name,
    obstacles_in,
)
from memtrace.analysis.advice.owners import MemoryOwner, SampledMapping, owner_of
from memtrace.analysis.advice.spaces import address_shifts
from memtrace.model.groupby import GroupBy, groups
from memtrace.model.program.residence import SmapsEntry, SmapsHistory, SmapsSnapshot
from memtrace.model.samples import NA, Column, Index, Samples
from memtrace.model.text import ANONYMOUS

# The busiest mappings of an address space are examined. The rest are assumed to be like them.
MAX_MAPPINGS = 4096
_MAPPING_IDENTITY = ("pid", "mapping", "map_start", "map_end", "map_time")


class SmallPageCause(NamedTuple):
    """The explanation for the rows in one smaps entry, or in one mapping that was never read."""

    owner: MemoryOwner | None
    obstacles: tuple[ThpObstacle, ...]
    pid: int
    entry: SmapsEntry | None

    @property
    def obstacle_names(self) -> tuple[str, ...]:
        """The names of the obstacles, the most fundamental first."""
        return tuple(obstacle.name for obstacle in self.obstacles)


def _overlapping(snapshot: SmapsSnapshot, mapping: SampledMapping) -> list[SmapsEntry]:
    first = bisect.bisect(snapshot.areas, mapping.start, key=attrgetter("end"))
    last = bisect.bisect_left(snapshot.areas, mapping.end, key=attrgetter("start"))
    return snapshot.areas[first:last]


def _has_only_grown(mapping: SampledMapping, entries: list[SmapsEntry]) -> bool:
    """Whether entries from another time are the same memory, with only one end moved."""
    if mapping.name != ANONYMOUS:
        return mapping.name in ("[heap]", "[stack]")
    return (entries[0].start == mapping.start) != (entries[-1].end == mapping.end)


def _reading_of(
    snapshots: list[SmapsSnapshot], mapping: SampledMapping, created: int, last_sampled: int
) -> SmapsSnapshot | None:
    """Return the latest snapshot from the time in which the mapping is known to have existed."""
    covering = [each for each in snapshots if _overlapping(each, mapping)]
    if during := [each for each in covering if created <= each.time <= last_sampled]:
        return during[-1]
    nearest = min(covering, key=lambda each: abs(each.time - last_sampled), default=None)
    return nearest if nearest and _has_only_grown(mapping, _overlapping(nearest, mapping)) else None


def _rows_by_mapping(rows: Samples) -> list[Index]:
    """Return the row indexes of each version of each mapping, the busiest first."""
    mappings = GroupBy(*(rows[name] for name in _MAPPING_IDENTITY))
    members, indexes = list(mappings.rows()), np.arange(len(rows))
    busiest = np.argsort(~mappings.sum(rows["samples"]), kind="stable")[:MAX_MAPPINGS]
    return [indexes[members[number]] for number in busiest.tolist()]


class CauseTable:
    """Holds a copy of the rows with the extra column `cause`, which is an index into `causes`."""

    def __init__(self, rows: Samples, history: SmapsHistory | None) -> None:
        self._rows, self._history, self._shifts = rows, history, address_shifts(rows)
        self.causes: list[SmallPageCause] = []
        column = np.full(len(rows), NA, np.uint64)
        mappings = _rows_by_mapping(rows)
        # A worker process that was not read in time is assumed to be like those that were.
        read_pids = {self._pid(each) for each in mappings if self._was_read_in_time(each)}
        for indexes in [each for each in mappings if self._pid(each) in read_pids] or mappings:
            for cause, chosen in self._causes_in(indexes):
                column[chosen] = len(self.causes)
                self.causes.append(cause)
        self._fill_in(column)
        self.rows = Samples(rows.columns | {"cause": column})

    def _pid(self, indexes: Index) -> int:
        return int(self._rows["pid"][indexes[0]])

    def _snapshots(self, indexes: Index) -> list[SmapsSnapshot]:
        return self._history.readings.get(self._pid(indexes), []) if self._history else []

    def _was_read_in_time(self, indexes: Index) -> bool:
        """Whether the process's smaps was read before the last sample of these rows."""
        snapshots = self._snapshots(indexes)
        return bool(snapshots) and snapshots[0].time <= int(self._rows["until"][indexes].max())

    def _mapping(self, indexes: Index) -> SampledMapping:
        keys = ("mapping", "map_start", "map_end", "software", "in_bss")
        name, start, end, software, in_bss = (int(self._rows.get(k)[indexes[0]]) for k in keys)
        shift = int(self._shifts[indexes[0]])
        start, end = start - shift & NA, end - shift & NA
        return SampledMapping.from_columns(name, start, end, software, in_bss)

    def _cause_without_smaps(self, indexes: Index) -> SmallPageCause:
        mapping = self._mapping(indexes)
        owner = owner_of(mapping, None, False)
        return SmallPageCause(owner, obstacles_from_name(mapping.name), self._pid(indexes), None)

    def _causes_in(self, indexes: Index) -> Iterator[tuple[SmallPageCause, Index]]:
        """Split the rows of one mapping by smaps entry, and by whether glibc's malloc owns them."""
        rows, history, mapping = self._rows, self._history, self._mapping(indexes)
        created, last_sampled = int(rows["map_time"][indexes[0]]), int(rows["until"][indexes].max())
        snapshot = _reading_of(self._snapshots(indexes), mapping, created, last_sampled)
        if not (history and snapshot):
            yield self._cause_without_smaps(indexes), indexes
            return
        entries = _overlapping(snapshot, mapping)
        pages = rows["page"][indexes] - self._shifts[indexes]
        starts = np.array([entry.start for entry in entries], np.uint64)
        for number, chosen in groups(np.maximum(np.searchsorted(starts, pages, "right") - 1, 0)):
            entry = entries[number]
            obstacles = obstacles_in(entry, mapping.name, history.settings, snapshot.opted_out)
            for in_chunk, part in groups((pages[chosen] < entry.malloc_end).astype(np.intp)):
                owner = owner_of(mapping, entry, bool(in_chunk))
                cause = SmallPageCause(owner, obstacles, self._pid(indexes), entry)
                yield cause, indexes[chosen][part]

    def _fill_in(self, column: Column) -> None:
        """Give each unexplained row the most common cause among the mappings of the same name."""
        for _, chosen in groups(self._rows["mapping"]):
            indexes = np.arange(len(column))[chosen]
            is_known = column[indexes] != NA
            if is_known.any():
                usual = int(np.bincount(column[indexes][is_known].astype(np.intp)).argmax())
            else:
                usual = len(self.causes)
                self.causes.append(self._cause_without_smaps(indexes))
            column[indexes[~is_known]] = usual

    def count(self, rows: Samples) -> Counter[SmallPageCause]:
        """Count the samples of each cause in a subset of `self.rows`."""
        sums = np.bincount(rows["cause"].astype(np.intp), rows["samples"].astype(float))
        counts: Counter[SmallPageCause] = Counter()
        for number in np.flatnonzero(sums).tolist():
            counts[self.causes[number]] += int(sums[number])
        return counts
