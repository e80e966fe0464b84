"""The working-set curves of a run: one for the whole target, and one for each large mapping."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from memtrace.analysis.result import by_event
from memtrace.analysis.tally import overhead
from memtrace.analysis.wss import estimate
from memtrace.analysis.wss.counts import PageCounts
from memtrace.analysis.wss.estimate import Pages
from memtrace.analysis.wss.overlay import LiveRanges, assign_slots
from memtrace.analysis.wss.resident import ResidentSizes
from memtrace.model.groupby import GroupBy
from memtrace.model.samples import NA, Column, Floats, Index, Mask, Samples
from memtrace.model.stream import Info
from memtrace.model.text import LABELS

MAIN_SHARES = (0.5, 0.9, 0.99)
SHARES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
MAX_MAPPINGS = 40  # the most that get a curve of their own
# A mapping is listed if it takes the first share of the time, or the second and is this large.
_BUSY_SHARE, _MIN_SHARE, _LARGE_SIZE = 0.05, 0.001, 1 << 20
_MAX_UNREAD_SHARE = 0.05  # of the samples, in processes whose resident size could not be read
_UNKNOWN_EXTENT = 64 << 20  # the mapping size assumed around an address in no known mapping


class CurvePoint(NamedTuple):
    """The fewest bytes that take a share of the access time, with a 95% interval."""

    share: float
    bytes: int | None  # None, like `low` and `high`, if there are too few samples to tell
    low: int | None
    high: int | None
    at_least: int  # a lower bound, which is known even then


_UNKNOWN_CURVE = [CurvePoint(share, None, None, None, 0) for share in SHARES]


@dataclass(frozen=True)
class MappingCurve:
    """The working set within a shared object, or within a range of one process's memory."""

    name: str | None
    pids: list[int]
    start: int | None  # its address, or None for a shared object
    size: int | None
    resident: int | None
    samples: int
    share: float  # of the target's access time
    curve: list[CurvePoint]


@dataclass(frozen=True)
class WorkingSet:
    """The curves for one event, since samples of different events are never added together."""

    event: str | None
    granularity: int
    samples: int
    sampled_pages: int
    unplaced: int  # samples with no address, which are in no share
    resident: int | None
    curve: list[CurvePoint]
    mappings: list[MappingCurve]

    @property
    def is_mostly_unplaced(self) -> bool:
        """Whether too few samples have an address to say anything about the whole target."""
        return self.unplaced > self.samples


class _Regions:
    """Groups the sampled pages and the mappings' extents into regions, which are laid end to end.

    A region is a whole shared object, or a union of overlapping extents in one process, such as
    those of a heap at each size that it had.
    """

    def __init__(self, rows: Samples, extents: Samples, granularity: int) -> None:
        self._rows, self._extents = rows, extents
        unit, block = np.uint64(granularity), rows["block"]
        first, end = (extents[key] - extents["object_start"] for key in ("map_start", "map_end"))
        width = np.where(rows["object"] == NA, max(_UNKNOWN_EXTENT // granularity, 1), 1)
        row_starts = block - block % width.astype(np.uint64)
        starts = np.concatenate([row_starts, first // unit])
        ends = np.concatenate([row_starts + width.astype(np.uint64), (end + (unit - 1)) // unit])
        name, owner = (np.concatenate([rows[key], extents[key]]) for key in ("object", "owner"))

        # Sweep over the ends of all the ranges. A region begins where no other range is open.
        steps = np.repeat([1, -1], len(starts))
        positions = np.concatenate([starts, ends])
        order = np.lexsort((steps, positions, np.tile(owner, 2), np.tile(name, 2)))
        is_opening = steps[order] == 1
        ranges, begins = order[is_opening], (np.cumsum(steps[order]) == 1)[is_opening]
        is_same_object = np.append(False, name[ranges][1:] == name[ranges][:-1])
        begins &= ~(is_same_object & (owner[ranges] == NA) & (name[ranges] != NA))
        region = np.empty(len(starts), np.intp)
        region[ranges] = np.cumsum(begins) - 1
        firsts = np.flatnonzero(begins)
        region_starts = starts[ranges][firsts]

        self.of_row: Index = region[: len(rows)]
        self.of_extent: Index = region[len(rows) :]
        self.sizes: Floats = (np.maximum.reduceat(ends[ranges], firsts) - region_starts) * 1.0
        self.is_shared: Mask = owner[ranges][firsts] == NA
        # Positions are kept in pages from the start of their region.
        self._row_offsets = block - region_starts[self.of_row]
        self._extent_offsets = [
            bounds[len(rows) :] - region_starts[self.of_extent] for bounds in (starts, ends)
        ]

    def pages(self, chosen: Mask, time: Column) -> Pages:
        """The estimator's input for the `chosen` regions. `time` is that of each row."""
        sizes = self.sizes * chosen
        bases = np.cumsum(sizes) - sizes
        rows, extents = chosen[self.of_row], chosen[self.of_extent]
        starts, ends = ((bases[self.of_extent] + at)[extents] for at in self._extent_offsets)
        lifetimes = (self._extents[key][extents] for key in ("map_time", "until"))
        positions = (bases[self.of_row] + self._row_offsets)[rows]
        slots, total = assign_slots(positions, sizes.sum(), LiveRanges(starts, ends, *lifetimes))
        pages, samples = GroupBy(slots), self._rows["samples"][rows].astype(np.intp)
        visits = np.maximum(pages.sum(samples * (self._rows["is_visit"][rows] == 1)), 1)
        times = np.maximum(pages.sum(time[rows]), 1.0)
        return Pages(pages.keys[0], pages.sum(samples), visits, times, float(total))


def _curve(pages: Pages, granularity: int, max_bytes: float) -> list[CurvePoint]:
    """Estimate a curve in bytes, for a target that never had more than `max_bytes` in use.

    The hottest pages come first, so a share of the time cannot need more than the same share of
    `max_bytes`. This catches memory that is released without being unmapped, as by MADV_DONTNEED.
    """
    points = []
    for share, middle, low, high in estimate.curve(pages, SHARES):
        limit = max(share * max_bytes / granularity, 1)
        if middle is None or high is None:
            points.append(CurvePoint(share, None, None, None, int(min(low, limit)) * granularity))
            continue
        least = max(int(low * min(limit / middle, 1)), 1) * granularity
        size = math.ceil(min(middle, limit) - 1e-6) * granularity
        most = max(round(min(high, limit)) * granularity, size)
        points.append(CurvePoint(share, size, least, most, least))
    return points


def _ranges(extents: Samples) -> list[tuple[int, int, int]]:
    return list(zip(*(extents[k].tolist() for k in ("pid", "map_start", "map_end")), strict=True))


def _total_resident(counts: PageCounts, sizes: ResidentSizes, at_least: int) -> int | None:
    """The target's resident size, or None if the snapshots missed too much of it.

    A helper process that exited before it could be read does not make a server's size unknown.
    """
    unread = sum(samples for pid, samples in counts.by_pid.items() if pid not in sizes.snapshots)
    if unread > _MAX_UNREAD_SHARE * counts.by_pid.total() or sizes.total() < at_least:
        return None
    return sizes.total()


def working_set(info: Info, counts: PageCounts, resident: ResidentSizes, top: int) -> WorkingSet:
    """Estimate the curves of the main event, for its `top` busiest large mappings (0 for all)."""
    events = list(by_event(info, counts.rows()))
    granularity = counts.granularity
    if not events:
        return WorkingSet(None, granularity, 0, 0, counts.unplaced, None, _UNKNOWN_CURVE, [])
    main = max(events, key=lambda each: (each.is_weighted, each.rows.total()))
    rows, extents = main.rows, counts.extents()
    # A mapping that smaps still showed was not freed, even if it was no longer in use.
    seen = np.array([resident.last_seen(*each) for each in _ranges(extents)], np.uint64)
    extents["until"] = np.maximum(extents["until"], seen)
    time = overhead(rows, main.overhead_is_weight)
    regions = _Regions(rows, extents, granularity)
    sizes = regions.sizes * granularity
    # RSS does not include device, DAX or kernel memory, so shared regions are added in full. A
    # unit that is larger than a page can be mostly unused, and then RSS is no limit.
    max_bytes = counts.peak_rss.total() + sizes[regions.is_shared].sum()
    max_bytes *= max(granularity // 4096, 1)

    def mapping(region: int) -> MappingCurve:
        own = rows.take(regions.of_row == region)
        name, owner = int(own["object"][0]), int(own["owner"][0])
        ranges = _ranges(extents.take(regions.of_extent == region))
        pages = regions.pages(np.arange(len(sizes)) == region, time)
        return MappingCurve(
            name=None if name == NA else LABELS[name],
            pids=sorted({pid for pid, _, _ in ranges} | {owner} - {NA}),
            start=min(start for _, start, _ in ranges) if ranges and owner != NA else None,
            size=int(sizes[region]) if ranges else None,
            resident=resident.within(ranges) if ranges else None,
            samples=own.total(),
            share=float(shares[region]),
            curve=_curve(pages, granularity, max_bytes),
        )

    times = np.bincount(regions.of_row, time.astype(np.float64), len(sizes))
    shares = times / max(float(times.sum()), 1)
    listed = np.flatnonzero(
        (shares >= _BUSY_SHARE) | (sizes >= _LARGE_SIZE) & (shares >= _MIN_SHARE)
    )
    listed = listed[np.argsort(-shares[listed])][: min(top or MAX_MAPPINGS, MAX_MAPPINGS)]
    pages = regions.pages(times > 0, time)
    curve = _curve(pages, granularity, max_bytes)
    least = curve[-1].at_least // max(granularity // 4096, 1)
    result = WorkingSet(
        event=main.event.name,
        granularity=granularity,
        samples=rows.total(),
        sampled_pages=len(pages.page_numbers),
        unplaced=counts.unplaced,
        resident=_total_resident(counts, resident, least),
        curve=curve,
        mappings=list(map(mapping, listed.tolist())),
    )
    return (
        replace(result, curve=_UNKNOWN_CURVE, mappings=[]) if result.is_mostly_unplaced else result
    )
