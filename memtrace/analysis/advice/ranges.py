"""Finds the address ranges in which samples are dense, and measures their sizes.

The kernel merges adjacent anonymous mappings, and a whole heap is one mapping, so the bounds of a
mapping say little about where the hot data lies.
"""

from collections.abc import Iterator

import numpy as np

from memtrace.analysis.tally import group
from memtrace.model.samples import NA, Column, Index, Samples

BLOCK = 2 << 20  # Density is measured in blocks of this size, or of a multiple of it.
_BASE_PAGE_SIZES = (4 << 10, 16 << 10, 64 << 10)  # on any supported architecture
# If a typical block has this many sampled pages, one with under a quarter of that is really
# sparser, and not just unlucky.
_MIN_PAGES_PER_BLOCK = 16
_DENSITY_LEVELS = 3  # how many different densities are told apart in one mapping
# Within a mapping, a gap ends an extent only if it is this wide, and this many times the median.
_MIN_GAP, _MIN_GAP_FACTOR = 64 << 20, 64


def runs(ordered: Column, max_gap: int) -> list[Index]:
    """Split the indexes of a sorted column wherever neighbours are over `max_gap` apart."""
    return np.split(np.arange(len(ordered)), np.flatnonzero(np.diff(ordered) > max_gap) + 1)


def base_page_size(rows: Samples) -> int:
    """Return the base page size of the machine that was sampled, or 4K if no row shows it."""
    smallest = int(rows["page_size"].min(initial=NA))
    return smallest if smallest in _BASE_PAGE_SIZES else _BASE_PAGE_SIZES[0]


def on_base_pages(rows: Samples) -> Samples:
    """Select the rows whose data is known not to be on huge pages."""
    return rows.take(rows["page_size"] == base_page_size(rows))


def inside(rows: Samples, start: int, end: int) -> Samples:
    """Select the rows whose page starts in an address range."""
    return rows.take((rows["page"] >= start) & (rows["page"] < end))


def _page_ends(rows: Samples) -> Column:
    sizes = np.where(rows["page_size"] == NA, np.uint64(base_page_size(rows)), rows["page_size"])
    ends: Column = rows["page"] + sizes
    return ends


def end_of(rows: Samples) -> int:
    """Return the first address after the highest page of the rows."""
    return int(_page_ends(rows).max())


def _sampled_pages(rows: Samples) -> Column:
    """Return the sorted pages. A huge page counts once per sample, as up to 512 base pages."""
    pages = group(rows, ["page", "page_size"])
    order, sizes = np.argsort(pages["page"]), pages["page_size"]
    copies = np.minimum(pages["samples"], np.where(sizes == NA, 1, sizes // base_page_size(rows)))
    return np.repeat(pages["page"][order], np.clip(copies[order], 1, 512).astype(np.intp))


def _densest(pages: Column) -> list[tuple[int, int]]:
    """Return the first and last page of each stretch that has about the typical density.

    The block size doubles until a typical block has enough pages to compare. Blocks with under a
    quarter of that many are dropped, and the stretches are the runs of the remaining ones.
    """
    size = BLOCK
    while True:
        _, counts = np.unique(pages // np.uint64(size), return_counts=True)
        typical = np.median(np.repeat(counts, counts))
        if typical >= min(_MIN_PAGES_PER_BLOCK, len(pages) / 2):
            break
        size *= 2
    pages = pages[np.repeat(counts >= typical / 4, counts)]
    stretches = runs(pages // np.uint64(size), max_gap=2)  # One sparse block does not end one.
    return [(int(pages[run[0]]), int(pages[run[-1]])) for run in stretches]


def dense_parts(rows: Samples, min_samples: int) -> Iterator[Samples]:
    """Yield the rows of each dense range of one mapping, removing the densest ones first."""
    rows = rows.take(np.argsort(rows["page"]))
    for _ in range(_DENSITY_LEVELS):
        if rows.total() < min_samples:
            return
        remaining = np.ones(len(rows), bool)
        for first, last in _densest(_sampled_pages(rows)):
            part = slice(*np.searchsorted(rows["page"], np.array([first, last + 1], np.uint64)))
            remaining[part] = False
            if rows["samples"][part].sum() >= min_samples:
                yield rows.take(part)
        rows = rows.take(remaining)


def extents(rows: Samples) -> list[tuple[int, int]]:
    """Return the ranges that cover the rows, busiest first. None spans a hole between mappings."""
    pages = group(rows, ["page", "page_size", "map_start", "map_end"])
    pages = pages.take(np.argsort(pages["page"]))
    starts, ends, has_mapping = pages["page"], _page_ends(pages), pages["map_start"] != NA
    mapped_until = np.maximum.accumulate(np.where(has_mapping, pages["map_end"], ends))
    is_split = has_mapping[1:] & (pages["map_start"][1:] > mapped_until[:-1])
    gaps = np.diff(starts)
    is_split |= gaps > max(_MIN_GAP, _MIN_GAP_FACTOR * np.median(gaps)) if len(gaps) else False
    firsts = np.flatnonzero(np.append(True, is_split))
    order = np.argsort(~np.add.reduceat(pages["samples"], firsts), kind="stable")
    lows, highs = starts[firsts][order], np.maximum.reduceat(ends, firsts)[order]
    return list(zip(lows.tolist(), highs.tolist(), strict=True))


def mapped_bytes(rows: Samples) -> int:
    """Return the size of the union of the mappings that hold the rows."""
    maps = group(rows.take(rows["map_start"] != NA), ["map_start", "map_end"])
    maps = maps.take(np.argsort(maps["map_start"]))
    ends = np.maximum.accumulate(maps["map_end"])
    return int((ends - np.maximum(maps["map_start"], np.append(np.uint64(0), ends)[:-1])).sum())
