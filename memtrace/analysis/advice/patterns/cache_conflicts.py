"""The `cache_conflicts` finding: little data that misses the cache because it maps to few sets.

An L1 data cache has 64 sets of 8 to 12 lines, and the set is chosen by an address's offset within
its page. So lines that are a multiple of 4096 bytes apart evict each other, however few they are.
Three things show this: sampled addresses that crowd into few sets, a short column with a
power-of-two stride, or many arrays that one loop steps through at the same offset.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from memtrace.analysis.advice.finding import Finding, effective_count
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
from memtrace.analysis.tally import group
from memtrace.model.program.footprint import LINE
from memtrace.model.program.traits import UNKNOWN_STRIDE
from memtrace.model.samples import distinct_values
from memtrace.model.units import format_size

_SETS, _WAYS = 64, 12
_SET_PERIOD = _SETS * LINE
_MAX_USED_SETS = _SETS // 4
_L1_LINES, _L2_LINES = 640, 8192  # Padding helps if the lines then fit a cache that they miss now.
_MIN_STREAMS = 10
_MIN_WAIT_SHARE, _MIN_TIME_SHARE = 0.15, 0.1
_TIGHT_LOOP = 24  # instructions
# These least speed-ups are assumed, since a probe can hardly tell the L2 cache from the L1.
_STREAMS_SPEEDUP, _TIGHT_LOOP_SPEEDUP = 2.0, 1.5


class _Conflict(NamedTuple):
    """Some lines that the code cycles through."""

    lines: int
    sets: int
    stride: int
    is_streams: bool = False  # They are the current lines of separate arrays.


def _usual_gap(access: HotAccess) -> int:
    """The distance between the runs of lines that an instruction uses."""
    if LINE < access.traits.stride < UNKNOWN_STRIDE:
        return access.traits.stride
    lines = distinct_values(access.rows["cacheline"])
    starts = lines[np.diff(lines, prepend=np.uint64(0)) > LINE]
    gaps, counts = np.unique(np.diff(starts), return_counts=True)
    gap = int(gaps[counts.argmax()]) if len(gaps) else 0
    return gap if gap and gap % (4 * LINE) == 0 else _SET_PERIOD


def _crowded_sets(access: HotAccess) -> _Conflict | None:
    lines = group(access.rows, ["cacheline"])
    sets = (lines["cacheline"] // np.uint64(LINE) % np.uint64(_SETS)).astype(np.intp)
    by_set = np.bincount(sets, lines["samples"].astype(float))
    busiest = np.argsort(-by_set)
    used = int(np.searchsorted(np.cumsum(by_set[busiest]), 0.95 * by_set.sum())) + 1
    # Lines that get unequal shares of the samples act like fewer, but each still takes its place.
    count = max(effective_count(lines), float(np.isin(sets, busiest[:used]).sum()))
    # With few repeated samples of a line, `count` is only a lower bound.
    has_repeats = lines.total() - len(lines) >= 8
    would_fit_l1 = _WAYS * used < count <= _L1_LINES
    would_fit_l2 = _L2_LINES * used / _SETS < count <= _L2_LINES / 2
    if used <= _MAX_USED_SETS and has_repeats and (would_fit_l1 or would_fit_l2):
        return _Conflict(round(count), used, _usual_gap(access))
    return None


def _short_column(access: HotAccess) -> _Conflict | None:
    """The column moves through all the sets over time, so only the stride shows the conflict."""
    stride, trips = access.traits.stride, access.traits.trip_count
    sets = _SET_PERIOD // math.gcd(stride, _SET_PERIOD)
    if not stride or sets > _MAX_USED_SETS or not visits_many_columns(access, stride):
        return None
    rows = data_size(access.rows) // stride
    rows = min(rows, trips or rows)
    # A column that would not fit the L1 cache needs another order of the loops.
    return _Conflict(rows, sets, stride) if _WAYS * sets < rows <= _L1_LINES else None


def _is_tight(access: HotAccess) -> bool:
    """Whether its loop has too little other work to hide a miss in the L1 cache."""
    return 0 < int(access.loop.instructions[0]) <= _TIGHT_LOOP


def _conflict(access: HotAccess) -> _Conflict | None:
    if not access.is_own_code or access.pattern == "contended":
        return None
    if (streams := access.traits.same_set_streams) >= _MIN_STREAMS:
        return _Conflict(streams, 1, _SET_PERIOD, is_streams=True)
    if wait_share(access.rows) < _MIN_WAIT_SHARE and not _is_tight(access):
        return None
    return _crowded_sets(access) or _short_column(access)


def _finding(scope: AccessScope, accesses: list[HotAccess], conflict: _Conflict) -> Finding:
    rows, (lines, sets, stride, is_streams) = rows_of(accesses), conflict
    finding = scope.new_finding("cache_conflicts", rows)
    # Each row must be shifted past all the lines that are used of the row before it.
    padding = LINE * max(sets * math.gcd(stride, _SET_PERIOD) // _SET_PERIOD, 1)
    finding.details = {"stride": stride, "lines": lines, "sets": sets, "padding": padding}
    where = f"{sets} of the L1 cache's {_SETS} sets, each of which holds 8 to {_WAYS} lines"
    measured = speedup_without(wait_share(rows))
    least = _STREAMS_SPEEDUP if is_streams else _TIGHT_LOOP_SPEEDUP if _is_tight(accesses[0]) else 1
    if is_streams:
        finding.evidence = [
            f"The loop steps through {lines} arrays that start at the same offset in a page. So "
            f"their current lines all map to {where}."
        ]
        finding.remedy = (
            f"Pad the arrays, so that each starts {LINE} bytes further into its page than the one "
            "before. Or split the loop, so that each part uses 8 arrays or fewer."
        )
    else:
        finding.evidence = [
            f"The code cycles through about {lines:,} cache lines ({format_size(lines * LINE)}) at "
            f"a stride of {stride:,} bytes. They map to {where}."
        ]
        finding.remedy = (
            f"Pad each row or element by {padding} bytes, from {stride:,} to {stride + padding:,}, "
            "so that they spread over all the sets."
        )
        if visits_many_columns(accesses[0], stride) and not _crowded_sets(accesses[0]):
            finding.remedy += " If the loops can be exchanged to run along the rows, do that."
    finding.saving = Saving.by_speedup(cpu_time(rows), max(measured, least), least > measured)
    return finding


def find(scope: AccessScope) -> Iterator[Finding]:
    """Yield a finding for each loop nest or array whose lines conflict."""
    conflicts = {each: found for each in scope.accesses if (found := _conflict(each))}
    for accesses in clusters(conflicts, lambda a, b: a.is_near(b) or a.shares_data_with(b)):
        if scope.matters(rows_of(accesses), _MIN_TIME_SHARE, "cpu_ns"):
            yield _finding(scope, accesses, conflicts[accesses[0]])
