"""The `sparse_lines` finding: code that waits for cache lines of which it uses few bytes.

The typical case is a loop over one member of a large struct, which splitting the struct would
cure. Each instruction that waits is analysed by elements.py, and those that walk the same array
are merged into one finding.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from memtrace.analysis.advice import ranges
from memtrace.analysis.advice.elements import (
    ElementUse,
    element_use,
    footprint_of,
    related_accesses,
)
from memtrace.analysis.advice.finding import Finding, is_significant, most_common, new_finding
from memtrace.analysis.advice.gain import Saving
from memtrace.analysis.advice.owners import SampledMapping
from memtrace.analysis.advice.spaces import by_address_space
from memtrace.analysis.result import EventRows
from memtrace.analysis.tally import group
from memtrace.model.program.footprint import LINE
from memtrace.model.program.layouts import LAYOUTS, Layout
from memtrace.model.program.software import FIXED_LAYOUT
from memtrace.model.samples import NA, Samples
from memtrace.model.stream import Info
from memtrace.model.text import LABELS
from memtrace.model.units import format_size

MAX_SITES = 32  # Only the instructions that wait most in an address space are analysed.
MIN_SPAN = 4 << 20  # Smaller data fits in a cache whatever its layout.
MAX_USED_SHARE = 0.5  # of the fetched bytes
_MIN_SITE_SAMPLES = 20
_MIN_REMOVED_SHARE = 1 / 3  # A new layout must remove at least this much of the waiting.
# The approximate cost of a random access to data of each size, relative to an access to DRAM.
_DATA_SIZES = (32 << 10, 1 << 20, 8 << 20, 32 << 20, 128 << 20)
_ACCESS_COSTS = (0, 0.05, 0.2, 0.55, 1)


class _SparseAccess(NamedTuple):
    """An instruction that uses few of the bytes that it fetches."""

    rows: Samples
    use: ElementUse
    layout: Layout | None
    members: list[str]
    saving: Saving


def _data_size(rows: Samples) -> int:
    return sum(end - start for start, end in ranges.extents(rows))


def _random_access_cost(size: float) -> float:
    return float(np.interp(math.log(size), np.log(_DATA_SIZES), _ACCESS_COSTS))


def _removable_share(use: ElementUse, span: int) -> tuple[float, float, float]:
    """Estimate the share of the waiting that packing the used bytes would remove, with bounds."""
    used = len(use.offsets)
    if use.is_sequential:
        likely = 1 - used / use.fetched
        return likely, 0.7 * likely, 1
    # A random visit still fetches a line, but the packed data is more likely to be cached.
    count = span / use.stride
    lines = math.ceil(used / LINE) * LINE / max(use.fetched, LINE)
    likely = 1 - lines * _random_access_cost(count * used) / max(
        _random_access_cost(count * use.fetched), _ACCESS_COSTS[1]
    )
    return likely, likely / 3, min(1.5 * likely, 1)


def _struct_layout(site: Samples) -> Layout | None:
    code = most_common(site, "layout")
    return LAYOUTS[code] if code != NA and LAYOUTS[code].parts else None


def _used_members(site: Samples, use: ElementUse, layout: Layout | None) -> list[str]:
    """Name the member that the instruction accesses, then the others that hold used bytes."""
    member, type_offset = most_common(site, "member"), most_common(site, "typeoff")
    if not layout or member == NA or type_offset == NA:
        return []
    used = {(type_offset + offset) % use.stride for offset in use.offsets}
    accessed = layout.part_named(LABELS[member])
    others = [
        part.path
        for part in layout.walk()
        if part.path and not part.parts and part is not accessed and part.kind == "member"
        if any(part.offset <= offset < part.offset + part.size for offset in used)
    ]
    return [LABELS[member], *([] if layout.kind == "union" else others)]


def _analyse_site(site: Samples, rows: Samples) -> _SparseAccess | None:
    """Analyse the rows of one instruction, among all the `rows` of its address space."""
    footprint, saving = footprint_of(site), Saving.of(site, "wait_ns", "wait_error_ns")
    if not footprint or not saving or (span := _data_size(site)) < MIN_SPAN:
        return None
    if SampledMapping.of(site).software & FIXED_LAYOUT and not footprint.stride:
        return None  # These are the runtime's own objects, whose layout the user cannot change.
    layout, member = _struct_layout(site), most_common(site, "member")
    size = layout.size if layout and member != NA and "[" not in LABELS[member] else 0
    use = element_use(site, related_accesses(site, rows, footprint), footprint, size)
    if not use or len(use.offsets) > MAX_USED_SHARE * use.fetched:
        return None
    if not use.is_sequential and use.stride < (LINE if layout else 2 * LINE):
        return None  # Every heap has small objects in random order, so that is not worth advice.
    removed = _removable_share(use, span)
    if removed[0] < _MIN_REMOVED_SHARE:
        return None
    return _SparseAccess(
        site, use, layout, _used_members(site, use, layout), saving.scaled(*removed)
    )


def _sparse_sites(rows: Samples) -> Iterator[_SparseAccess]:
    """Yield the sparse instructions of one address space, those that wait most first."""
    sites = group(rows, ["ip"])
    sites = sites.take((sites["samples"] >= _MIN_SITE_SAMPLES) & (sites["wait_ns"] > 0))
    for ip in sites["ip"][np.argsort(~sites["wait_ns"])[:MAX_SITES]]:
        if site := _analyse_site(rows.take(rows["ip"] == ip), rows):
            yield site


def _walk_same_array(one: _SparseAccess, other: _SparseAccess) -> bool:
    lows, highs = (
        [bound(site.rows["addr"]) for site in (one, other)] for bound in (np.min, np.max)
    )
    is_alike = (one.use.stride, one.use.is_column) == (other.use.stride, other.use.is_column)
    return is_alike and bool(max(lows) <= min(highs))


def _remedy(use: ElementUse, layout: Layout | None, members: list[str]) -> str:
    used = len(use.offsets)
    if use.is_column:
        return (
            "Exchange the loops, so that the inner one runs along the rows; or store the data "
            "transposed, or work on it in tiles that fit the cache."
        )
    if layout and members:
        one = len(members) == 1
        what = members[0] if one else f"{', '.join(members[:-1])} and {members[-1]}"
        remedy = (
            f"Split {layout.name}: keep {what} in an array of {'its' if one else 'their'} own, "
            "and the other members in a second one with the same index."
        )
    else:
        remedy = (
            f"Split the elements: keep the {used} bytes that this code uses in an array of their "
            "own, and the rest in a second one with the same index. With debug information (-g), "
            "memtrace names a struct's members."
        )
    needed, lines = math.ceil(used / LINE), use.fetched / LINE
    if lines >= needed + 0.5:
        remedy += (
            f" For a part of the gain, reorder instead: put them side by side and align the type "
            f"to {LINE} bytes, so that they take {needed} of its lines, not {lines:.2g}."
        )
    return remedy


def _finding(info: Info, event: EventRows, sites: list[_SparseAccess]) -> Finding:
    """Take the figures from the instruction that waits most, and the members from all."""
    rows, use = Samples.concatenate([site.rows for site in sites]), sites[0].use
    finding = new_finding("sparse_lines", info, event, rows, *ranges.extents(rows)[0])
    finding.saving = sum((site.saving for site in sites), Saving())
    layout = next((site.layout for site in sites if site.layout), None)
    members = list(dict.fromkeys(m for s in sites if s.layout == layout for m in s.members))
    used = len(use.offsets)
    finding.details = {"stride": use.stride, "bytes_used": used, "members": members}
    finding.details["type"] = layout.name if layout else None
    order = "in order" if use.is_sequential else "in no order"
    order = "down the columns of a matrix" if use.is_column else order
    finding.evidence = [
        f"The code uses {used} bytes of every {use.stride}, {order}, over "
        f"{format_size(_data_size(rows))}. That is {used / use.fetched:.0%} of the cache lines "
        "that it waits for."
    ]
    if layout:
        finding.evidence.append(f"The type is {layout.kind} {layout.name}, of {layout.size} bytes.")
    finding.remedy = _remedy(use, layout, members)
    return finding


def find(info: Info, event: EventRows) -> Iterator[Finding]:
    """Yield a finding for each sparsely used array. The rows must have been probed."""
    for rows in by_address_space(event, event.rows):
        arrays: list[list[_SparseAccess]] = []
        for site in _sparse_sites(rows):
            if same_array := next(
                (each for each in arrays if _walk_same_array(each[0], site)), None
            ):
                same_array.append(site)
            else:
                arrays.append([site])
        for sites in arrays:
            if is_significant(event, Samples.concatenate([site.rows for site in sites])):
                yield _finding(info, event, sites)
