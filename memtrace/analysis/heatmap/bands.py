"""Arranging the heat map's rows into bands, one for each busy mapping, shared object or node.

An address space is mostly empty, so each band has its own scale and the gaps are left out.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from memtrace.analysis.heatmap.counts import HeatCounts
from memtrace.model.groupby import varies
from memtrace.model.machine.topology import Topology
from memtrace.model.samples import NA, Column, Floats, Index, Samples, constant

_UNKNOWN_EXTENT = 64 << 20  # the mapping size assumed around an address in no known mapping
_MAX_GAP = 16 << 30  # A mapping is split at a gap this large, as a runtime can reserve terabytes.
_MIN_SHARE = 0.002  # of the samples, for a mapping to get a band of its own


@dataclass(frozen=True)
class BandSubject:
    """What a band shows: a NUMA node, a shared object or one process's mapping."""

    node: int | None = None  # set for physical memory, and then nothing else is
    mapping: int = NA  # a code in LABELS
    pids: tuple[int, ...] = ()
    comm: int = NA  # the name of the busiest process
    has_other_comms: bool = False
    is_by_offset: bool = False  # It is a shared object, and its addresses are offsets.


@dataclass(frozen=True)
class Band:
    """A range of addresses at one scale, from the lowest that was sampled to the highest."""

    subject: BandSubject | None  # None for the last band, which holds all that got no band
    start: int | None  # None for that band too
    row_size: int
    counts: Floats  # samples, by row and slice


def _band_numbers(rows: Samples, grain: int, topology: Topology | None) -> Index:
    """Assign each row to a band. The extents of a mapping that grew are joined into one."""
    if topology:
        starts = np.array([start for start, _, _ in topology.memory], np.uint64)
        return np.searchsorted(starts, rows["block"] + np.uint64(grain - 1), side="right")
    order = np.lexsort((rows["block"], rows["mapping"], rows["pid"]))
    pid, name, block, start, end = (
        rows[key][order] for key in ("pid", "mapping", "block", "map_start", "map_end")
    )
    is_other = (pid[1:] != pid[:-1]) | (name[1:] != name[:-1])
    gap, unknown = block[1:] - block[:-1], (start[1:] == NA) | (start[:-1] == NA)
    is_apart = np.where(unknown, gap > _UNKNOWN_EXTENT, (start[1:] >= end[:-1]) & (gap > 0))
    numbers = np.empty(len(rows), np.intp)
    is_shared = (pid[1:] == NA) & (name[1:] != NA)
    is_cut = is_other | (~is_shared & (is_apart | (gap > _MAX_GAP)))
    numbers[order] = np.cumsum(np.append(0, is_cut))
    return numbers


def _rebase_if_unshared(heat: HeatCounts, rows: Samples) -> Samples:
    """Show a shared object by address if only one process maps it, and at only one address."""
    if heat.physical or rows["pid"][0] != NA:
        return rows
    users = heat.users_of(int(rows["mapping"][0]))
    places = set(zip(users["pid"].tolist(), users["object_start"].tolist(), strict=True))
    if len(places) != 1 or int(users["object_start"][0]) % heat.grain:
        return rows
    owner = {key: constant(users[key][0], len(rows)) for key in ("pid", "process_comm")}
    return Samples(rows.columns | owner | {"block": rows["block"] + users["object_start"][0]})


def _subject(heat: HeatCounts, rows: Samples, topology: Topology | None) -> BandSubject:
    if topology:
        nodes = topology.node_of_address(rows["block"] + np.uint64(heat.grain - 1))
        return BandSubject(node=int(nodes.min()))
    mapping = int(rows["mapping"][0])
    is_shared = bool(rows["pid"][0] == NA and len(heat.users_of(mapping)))
    users = heat.users_of(mapping) if is_shared else rows
    pids, comms = tuple(np.unique(users["pid"]).tolist()), users["process_comm"]
    busiest = int(comms[users["samples"].argmax()])
    return BandSubject(None, mapping, pids, busiest, is_shared and varies(comms), is_shared)


def _heights(amounts: list[int], limits: list[int], height: int) -> list[int]:
    """Give each band one row, and each further row to the band with the most samples per row."""
    heights = [1] * len(amounts)
    for _ in range(height - len(amounts)):
        growable = [band for band, limit in enumerate(limits) if heights[band] < limit]
        if not growable:
            break
        heights[max(growable, key=lambda band: amounts[band] / heights[band])] += 1
    return heights


def _scale(low: int, high: int, grain: int, height: int) -> tuple[int, int]:
    """An aligned start, and the smallest row size at which `height` rows reach `high`."""
    size = grain
    while True:
        # A single aligned row across a very round address would be huge, so allow half alignment.
        unit = max(size // 2, grain) if height == 1 else size
        start = low - low % unit
        if high < start + height * size:
            return start, size
        size *= 2


def _counts(rows: Samples, row: Column, slices: int) -> Floats:
    height = int(row.max()) + 1
    cell = (row * np.uint64(slices) + rows["slice"]).astype(np.intp)
    sums = np.bincount(cell, rows["samples"].astype(float), height * slices)
    return sums.astype(np.float64).reshape(height, slices)


def bands(heat: HeatCounts, rows: Samples, topology: Topology, height: int) -> Iterator[Band]:
    """Arrange one event's `rows` in at most `height` rows, ordered by process and address."""
    nodes, grain = topology if heat.physical else None, heat.grain
    numbers = _band_numbers(rows, grain, nodes)
    amounts = np.bincount(numbers, rows["samples"].astype(float))
    busiest = np.argsort(-amounts, kind="stable")[: max(min(height // 3, 40), 1)]
    busiest = busiest[(amounts[busiest] >= _MIN_SHARE * amounts.sum()) | (busiest == busiest[0])]
    parts = [_rebase_if_unshared(heat, rows.take(numbers == number)) for number in busiest]
    parts.sort(key=lambda part: (int(part["pid"][0]), int(part["block"].min())))
    rest = rows.take(~np.isin(numbers, busiest))
    blocks = [int(np.ptp(part["block"])) // grain + 1 for part in parts]
    heights = _heights([part.total() for part in parts], blocks, height - bool(len(rest)))
    for part, band_height in zip(parts, heights, strict=True):
        start, size = _scale(int(part["block"].min()), int(part["block"].max()), grain, band_height)
        counts = _counts(part, (part["block"] - np.uint64(start)) // np.uint64(size), heat.slices)
        yield Band(_subject(heat, part, nodes), start, size, counts)
    if len(rest):
        yield Band(None, None, 0, _counts(rest, np.zeros(len(rest), np.uint64), heat.slices))
