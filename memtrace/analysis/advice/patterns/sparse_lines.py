"""The `sparse_lines` finding: code that waits for cache lines of which it uses few bytes.

The typical case is a loop over one member of a large struct, which splitting the struct would
cure. Each instruction that waits is analysed by elements.py, and those that walk the same array
are merged into one finding. column_walks.py makes findings of the same kind for matrices.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from memtrace.analysis.advice.finding import Finding, most_common
from memtrace.analysis.advice.gain import Saving, speedup_without
from memtrace.analysis.advice.patterns.accesses import (
    AccessScope,
    HotAccess,
    clusters,
    cpu_time,
    data_size,
    rows_of,
    wait_share,
)
from memtrace.analysis.advice.patterns.column_walks import visits_many_columns
from memtrace.analysis.advice.patterns.containers import is_in_flat_library_container
from memtrace.analysis.advice.patterns.elements import ElementUse, element_use, related_accesses
from memtrace.analysis.advice.patterns.struct_padding import explains_sparseness
from memtrace.model.program.footprint import LINE
from memtrace.model.program.layouts import Layout
from memtrace.model.program.traits import UNKNOWN_STRIDE, AddressForm
from memtrace.model.samples import NA, Samples
from memtrace.model.text import LABELS
from memtrace.model.units import format_size

MIN_SPAN = 4 << 20  # Smaller data fits in a cache whatever its layout.
MAX_USED_SHARE = 0.5  # of the fetched bytes
_MIN_SITE_SAMPLES = 20
_MIN_ROW_BYTES = 1024
_MIN_REMOVED_SHARE = 1 / 3  # A new layout must remove at least this much of the waiting.
_MIN_WAIT_SHARE = 0.05  # of the CPU time
# The assumed cost of a random access to data of each size, relative to an access to DRAM.
_DATA_SIZES = (32 << 10, 1 << 20, 8 << 20, 32 << 20, 128 << 20)
_ACCESS_COSTS = (0, 0.05, 0.2, 0.55, 1)


class _SparseUse(NamedTuple):
    """How an instruction uses few of the bytes that it fetches."""

    use: ElementUse
    members: list[str]
    removed_share: float  # of its waiting, if the used bytes were packed


def _random_access_cost(size: float) -> float:
    return float(np.interp(math.log(size), np.log(_DATA_SIZES), _ACCESS_COSTS))


def _removed_share(use: ElementUse, span: int) -> float:
    used = len(use.offsets)
    if use.is_sequential:  # Prefetchers also fetch lines that a wide stride skips.
        return 1 - used / min(use.stride, 2 * use.fetched)
    # A random visit still fetches a line, but the packed data is more likely to be cached.
    count = span / use.stride
    lines = math.ceil(used / LINE) * LINE / max(use.fetched, LINE)
    cost_now = max(_random_access_cost(count * use.fetched), _ACCESS_COSTS[1])
    return 1 - lines * _random_access_cost(count * used) / cost_now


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


def _is_in_tile(access: HotAccess) -> bool:
    """Only a tile's first column misses, so its samples are spaced like an array of structs."""
    stride = access.traits.stride
    is_matrix = _MIN_ROW_BYTES <= stride < UNKNOWN_STRIDE and visits_many_columns(access, stride)
    return not access.layout and (is_matrix or access.traits.form == AddressForm.ROW_TABLE)


def _sparse_use(access: HotAccess, rows: Samples) -> _SparseUse | None:
    """Analyse one instruction, among all the `rows` of its address space."""
    site, footprint, layout = access.rows, access.footprint, access.layout
    if not footprint or site.total() < _MIN_SITE_SAMPLES or (span := data_size(site)) < MIN_SPAN:
        return None
    if not access.has_own_data or (not layout and is_in_flat_library_container(access)):
        return None
    if explains_sparseness(access) or _is_in_tile(access):
        return None
    member = access.text("member")
    size = layout.size if layout and member and "[" not in member else 0
    use = element_use(site, related_accesses(site, rows, footprint), footprint, size)
    if not use or len(use.offsets) > MAX_USED_SHARE * use.fetched:
        return None
    if not use.is_sequential and use.stride < (LINE if layout else 2 * LINE):
        return None  # Every heap has small objects in random order, so that is not worth advice.
    if (removed := _removed_share(use, span)) < _MIN_REMOVED_SHARE:
        return None
    return _SparseUse(use, _used_members(site, use, layout), removed)


def _remedy(use: ElementUse, layout: Layout | None, members: list[str]) -> str:
    used = len(use.offsets)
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


def _finding(scope: AccessScope, uses: dict[HotAccess, _SparseUse]) -> Finding:
    """Take the figures from the busiest instruction, and the members from all."""
    rows, (use, _, removed_share) = rows_of(uses), next(iter(uses.values()))
    finding = scope.new_finding("sparse_lines", rows)
    speedup = speedup_without(removed_share * wait_share(rows))
    finding.saving = Saving.by_speedup(cpu_time(rows), speedup)
    layout = next((access.layout for access in uses if access.layout), None)
    named = (m for access, each in uses.items() if access.layout == layout for m in each.members)
    members, used = list(dict.fromkeys(named)), len(use.offsets)
    finding.details = {"stride": use.stride, "bytes_used": used, "members": members}
    finding.details |= {"type": layout.name if layout else None, "fix": "split"}
    # Where the instructions show no stride, the size comes from the spacing of the addresses.
    how = f"every {use.stride}, in order"
    how = how if use.is_sequential else f"each element of {use.stride}, in no order"
    finding.evidence = [
        f"The code uses {used} bytes of {how}, over {format_size(data_size(rows))}. That is "
        f"{used / use.fetched:.0%} of the cache lines that it waits for."
    ]
    if layout:
        finding.evidence.append(f"The type is {layout.kind} {layout.name}, of {layout.size} bytes.")
    finding.remedy = _remedy(use, layout, members)
    return finding


def find(scope: AccessScope) -> Iterator[Finding]:
    """Yield a finding for each sparsely used array."""
    uses = {each: use for each in scope.accesses if (use := _sparse_use(each, scope.rows))}

    def walk_same_array(one: HotAccess, other: HotAccess) -> bool:
        return uses[one].use.stride == uses[other].use.stride and one.shares_data_with(other)

    for accesses in clusters(uses, walk_same_array):
        if scope.matters(rows_of(accesses), _MIN_WAIT_SHARE):
            yield _finding(scope, {each: uses[each] for each in accesses})
