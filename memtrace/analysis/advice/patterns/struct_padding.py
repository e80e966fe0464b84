"""The `struct_padding` finding: a hot type that would take fewer cache lines in another order.

With debug information, the finding has the new declaration. Without it, the finding needs a loop
that uses all of each element except for several gaps that look like alignment holes.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from memtrace.analysis.advice.finding import Finding
from memtrace.analysis.advice.gain import Saving, speedup_without
from memtrace.analysis.advice.languages import Language
from memtrace.analysis.advice.patterns.accesses import (
    AccessScope,
    HotAccess,
    clusters,
    cpu_time,
    data_size,
    rows_of,
    wait_share,
)
from memtrace.analysis.advice.patterns.reordering import (
    Reordering,
    declaration,
    element_layout,
    reordered,
)
from memtrace.model.program.footprint import LINE
from memtrace.model.units import format_size

_MIN_SIZE = 128 << 10
_MAX_SIZE_RATIO = 0.85  # of the new size to the old
_MIN_WAIT_SHARE = 0.08
_WORD = 8
# These constants are assumed. They convert the waiting into the share of the time that shrinks with
# the data. A scan that waits at all soon runs at the speed of memory. A random access still misses.
_SCAN_FACTOR, _RANDOM_FACTOR = 1.8, 0.7


class _Padding(NamedTuple):
    """The size of an element now, and without its holes."""

    size: int
    new_size: int
    reordering: Reordering | None  # None without debug information


def _padding(access: HotAccess) -> _Padding | None:
    if not access.has_own_data or access.pattern == "contended":
        return None
    if access.layout:
        better = reordered(element_layout(access.layout, access.text("member")))
        padding = better and _Padding(better.layout.size, better.size, better)
    elif (holes := access.traits.hole_bytes) and not access.text("member"):
        size = access.footprint.stride if access.footprint else 0
        padding = _Padding(size, size - holes // _WORD * _WORD, None) if size > holes else None
    else:
        return None
    return padding if padding and padding.new_size <= _MAX_SIZE_RATIO * padding.size else None


def explains_sparseness(access: HotAccess) -> bool:
    """Whether a small struct has so much padding that reordering it comes before splitting it."""
    padding = _padding(access)
    return bool(padding and padding.size <= LINE and padding.new_size <= 0.75 * padding.size)


def _finding(scope: AccessScope, accesses: list[HotAccess], padding: _Padding) -> Finding:
    rows, language, (size, new_size, better) = rows_of(accesses), accesses[0].language, padding
    finding, name = scope.new_finding("struct_padding", rows), better and better.layout.name
    finding.listing = declaration(better, language) if better else []
    finding.details = {"type": name, "size": size, "new_size": new_size}
    finding.details["declaration"] = "\n".join(finding.listing) or None
    spread = f"The code waits for {format_size(data_size(rows))} of them."
    if better:
        finding.evidence = [
            f"{name} takes {size} bytes, and {size - new_size} of those are padding that another "
            f"order of its members would not need. {spread}"
        ]
        finding.remedy = f"Reorder the members of {name}, so that it takes {new_size} bytes."
    else:
        finding.evidence = [
            f"The loop uses all of each {size}-byte element, except for small gaps that look like "
            f"padding. {spread}"
        ]
        finding.remedy = (
            f"Reorder the members from the largest to the smallest, which should leave {new_size} "
            "bytes. With debug information (-g), memtrace prints the new declaration."
        )
    if language is Language.RUST:
        finding.remedy += " Without #[repr(C)], the compiler does this by itself."
    finding.remedy += " Narrower types for the members would shrink it further."
    is_scan = any(each.pattern in ("stream", "strided") for each in accesses)
    shrinking = min(wait_share(rows) * (_SCAN_FACTOR if is_scan else _RANDOM_FACTOR), 1)
    speedup = speedup_without(shrinking * (1 - new_size / size))
    finding.saving = Saving.by_speedup(cpu_time(rows), speedup)
    return finding


def with_fewer_faults(finding: Finding, others: list[Finding]) -> Finding:
    """Add the page faults that a smaller type saves, if its array is faulted in again and again."""
    if finding.kind != "struct_padding" or not finding.saving:
        return finding
    churn = [each for each in others if each.kind == "fault_churn" and each.pid == finding.pid]
    churn = [each for each in churn if each.start < finding.end and finding.start < each.end]
    if not (fault_ns := sum(each.details["time_ns"] or 0 for each in churn)):
        return finding
    saved = fault_ns * (1 - finding.details["new_size"] / finding.details["size"])
    evidence = [*finding.evidence, "A smaller array would also take fewer page faults."]
    saving = finding.saving + Saving(saved, saved / 2, saved * 2, is_assumed=True)
    return replace(finding, evidence=evidence, saving=saving)


def find(scope: AccessScope) -> Iterator[Finding]:
    """Yield a finding for each padded type that the program waits for."""
    paddings = {each: found for each in scope.accesses if (found := _padding(each))}
    for typed in clusters(paddings, lambda one, other: paddings[one] == paddings[other]):
        # The instructions that copy a whole struct often have no type.
        untyped = [each for each in scope.accesses if not each.layout and each not in paddings]
        stride = paddings[typed[0]].size
        copies = [
            each
            for each in untyped
            if each.traits.stride == stride and any(map(each.shares_data_with, typed))
        ]
        rows = rows_of(typed + copies)
        if scope.matters(rows, _MIN_WAIT_SHARE) and data_size(rows) >= _MIN_SIZE:
            yield _finding(scope, typed + copies, paddings[typed[0]])
