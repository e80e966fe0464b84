"""The `missing_prefetch` finding: misses that could overlap, but do not.

The address of such a load needs no earlier miss, so it could be computed several iterations ahead.
The CPU does that by itself in a short, straight loop. It cannot get past a mispredicted branch on
the loaded value, or further than its reorder buffer reaches.
"""

import math
from collections.abc import Iterator

import numpy as np

from memtrace.analysis.advice.finding import Finding
from memtrace.analysis.advice.gain import Saving, speedup_without
from memtrace.analysis.advice.languages import PREFETCH_CALLS, Language
from memtrace.analysis.advice.patterns.accesses import (
    AccessScope,
    HotAccess,
    clusters,
    cpu_time,
    data_size,
    latency_ns,
    rows_of,
    wait_share,
)
from memtrace.analysis.advice.patterns.containers import is_in_flat_library_container
from memtrace.model.perf import datasrc
from memtrace.model.program.traits import AddressForm
from memtrace.model.samples import NA
from memtrace.model.units import format_duration, format_size
from memtrace.timer.waiting.words import OriginKind

_MIN_SIZE = 4 << 20
_MIN_LATENCY_NS = 20  # The CPU hides a hit in the L2 cache well enough.
_RAM_NS, _STALLED_SHARE = 60, 0.95
_MIN_WAIT_SHARE = 0.15
_LONG_LOOP = 64  # With so many instructions for each miss, a reorder buffer holds about four.
_REMOVED_SHARE = 0.85  # of the waiting. This is assumed: page walks and bandwidth remain.
_MIN_DISTANCE, _MAX_DISTANCE = 8, 32
_KNOWN_EARLY = (AddressForm.OTHER, AddressForm.HASH, AddressForm.POINTER_ARRAY)


def blocks_overlap(access: HotAccess) -> str | None:
    """Say what keeps the CPU from reaching the next iteration's load during this one's miss."""
    traits, loop = access.traits, access.loop
    if traits.feeds_branch:
        return "a branch depends on the loaded value"
    if traits.has_calls or traits.is_outside_loop:
        return "there are calls between one load and the next"
    if loop.instructions[0] >= _LONG_LOOP * max(loop.lines[0], 1):
        return f"each iteration has about {loop.instructions[0]} instructions"
    return None


def _is_known_early(access: HotAccess) -> bool:
    if access.pattern != "independent" or access.traits.form not in _KNOWN_EARLY:
        return False
    if not access.traits.is_outside_loop or access.traits.form == AddressForm.HASH:
        return True
    # An index that is an argument may come from a binary search, whose callback this is.
    is_traced = access.origin == OriginKind.COMPUTED and access.language is not Language.GO
    return is_traced or access.origin == OriginKind.LOADED


def _is_prefetched(scope: AccessScope, access: HotAccess) -> bool:
    if access.traits.has_prefetch:
        return True
    rows, addresses = scope.rows, access.rows["addr"]
    is_prefetch = (rows["mem_op"] != NA) & (rows["mem_op"] & np.uint64(datasrc.PREFETCH) != 0)
    is_inside = (rows["addr"] >= addresses.min()) & (rows["addr"] <= addresses.max())
    return bool(rows["samples"][is_prefetch & is_inside].sum() > access.rows.total() / 50)


def _could_be_prefetched(scope: AccessScope, access: HotAccess) -> bool:
    if not (access.is_load and _is_known_early(access) and blocks_overlap(access)):
        return False
    if not access.is_own_code or is_in_flat_library_container(access):
        return False
    is_slow = (latency_ns(access.rows) or 0) >= _MIN_LATENCY_NS
    return is_slow and data_size(access.rows) >= _MIN_SIZE and not _is_prefetched(scope, access)


def _remedy(first: HotAccess, distance: int) -> str:
    if call := PREFETCH_CALLS.get(first.language):
        remedy = (
            f"Prefetch {distance} iterations ahead: in iteration i, compute the address that this "
            f"load will have in iteration i + {distance}, and call {call}. If the keys arrive one "
            "at a time, collect them in batches first."
        )
    else:
        remedy = (
            f"{first.language.value} has no prefetch, so split the loop: load the values for "
            f"{2 * distance} iterations into a small array, in a loop that does nothing else, and "
            "then do the work on those."
        )
    if first.traits.form == AddressForm.POINTER_ARRAY:
        remedy += " Storing the objects by value, in the order of the loop, gains more still."
    return remedy


def _finding(scope: AccessScope, loads: list[HotAccess]) -> Finding:
    rows, first = rows_of(loads), loads[0]
    finding, waits = scope.new_finding("missing_prefetch", rows), wait_share(rows)
    if (latency_ns(rows) or 0) >= _RAM_NS:  # Such a load does little but wait.
        waits = max(waits, _STALLED_SHARE * rows.total("period") / cpu_time(rows))
    # One miss lasts as long as the work of this many iterations. Twice that allows for variation.
    iterations = max(2 * (speedup_without(waits) - 1), _MIN_DISTANCE)
    distance = min(1 << math.ceil(math.log2(iterations)), _MAX_DISTANCE)
    members = [each["member"] for each in finding.top_known("member")]
    finding.details = {"distance": distance, "members": members if first.layout else []}
    finding.evidence = [
        f"The load waits about {format_duration(latency_ns(rows) or 0)} for scattered data in "
        f"{format_size(data_size(rows))}. Its address needs no earlier miss, so it could be known "
        f"sooner. But the misses hardly overlap, because {blocks_overlap(first)}."
    ]
    finding.remedy = _remedy(first, distance)
    if len(finding.code) > 1:
        finding.remedy += " The gain is for doing so in each of the functions above."
    finding.saving = Saving.by_speedup(cpu_time(rows), speedup_without(_REMOVED_SHARE * waits))
    return finding


def find(scope: AccessScope) -> Iterator[Finding]:
    """Yield a finding for each loop or table whose loads could be prefetched."""
    candidates = (each for each in scope.accesses if _could_be_prefetched(scope, each))
    for loads in clusters(candidates, lambda a, b: a.is_near(b) or a.shares_data_with(b)):
        if scope.matters(rows_of(loads), _MIN_WAIT_SHARE):
            yield _finding(scope, loads)
