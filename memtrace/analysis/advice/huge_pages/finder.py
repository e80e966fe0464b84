"""Finds hot data that is spread over more base pages than the TLB covers.

The samples on base pages are grouped by the remedy that they need. All the memory that one runtime
setting would move becomes one finding. Other memory gives a finding for each dense range. Either
must be wide enough to miss the TLB, and be revisited rather than written once.
"""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from memtrace.analysis.advice import ranges
from memtrace.analysis.advice.finding import (
    MIN_SAMPLES,
    Finding,
    effective_count,
    is_significant,
    most_common,
    new_finding,
    top_values,
)
from memtrace.analysis.advice.gain import Saving
from memtrace.analysis.advice.huge_pages.causes import CauseTable, SmallPageCause
from memtrace.analysis.advice.huge_pages.remedies import RemedyContext, owner_can_help, remedy_for
from memtrace.analysis.advice.owners import MemoryOwner, SampledMapping, runtime_name
from memtrace.analysis.advice.spaces import by_address_space, by_mapping
from memtrace.analysis.result import EventRows
from memtrace.analysis.tally import group
from memtrace.model.groupby import groups
from memtrace.model.program.residence import SmapsEntry, SmapsHistory
from memtrace.model.samples import NA, Samples, distinct_values
from memtrace.model.stream import Info
from memtrace.model.units import format_size

MIN_SPREAD = 1024  # pages, which is about the size of a second-level TLB
MAX_RANGES = 100  # in the JSON of one finding
_COLD_PAGE_SAMPLES = 4  # A page with no more samples than this is never treated as hot.
# PostgreSQL's backends have separate page tables and sleep between queries, so they miss the TLB
# far more often than the probes show. Under pgbench -S with 8 clients, huge pages removed a quarter
# of the time at accesses to the shared buffers. The two bounds are assumed.
_POSTGRES_SAVED_SHARE = (0.25, 0.05, 0.4)
_REVISIT_NS = 50_000_000  # This is far longer than one pass over a 2M block takes.


def _tails(rows: Samples) -> Iterator[Samples]:
    """Yield the pages without the hottest ones, which stay in the TLB, cutting deeper each time."""
    pages, limit = group(rows, ["page"]), rows.total() / 100
    while limit > _COLD_PAGE_SAMPLES:
        yield pages.take(pages["samples"] <= limit)
        limit /= 4
    yield pages.take(pages["samples"] <= _COLD_PAGE_SAMPLES)


def _is_revisited(rows: Samples) -> bool:
    """Filling a buffer once also gives many samples, but those of each block are close in time."""
    block = rows["page"] // np.uint64(ranges.BLOCK)
    blocks = group(Samples(rows.columns | {"block": block}), ["pid", "block"])
    blocks = blocks.take(blocks["samples"] > 1)
    revisited = (blocks["until"] - blocks["since"] > _REVISIT_NS) | (blocks["since"] == NA)
    return 2 * int(revisited.sum()) > len(blocks)


def _exceeds_tlb(event: EventRows, rows: Samples) -> bool:
    extent = ranges.end_of(rows) - int(rows["page"].min())
    if extent < MIN_SPREAD * ranges.base_page_size(rows):
        return False
    # In a database, a few hot pages would hide the long tail of pages that miss the TLB.
    wide = (pages for pages in _tails(rows) if effective_count(pages) >= MIN_SPREAD)
    return any(is_significant(event, pages) for pages in wide) and _is_revisited(rows)


def _saving(rows: Samples, owner: MemoryOwner | None) -> Saving | None:
    probed = Saving.of(rows, "tlb_wait_ns", "tlb_error_ns")
    if probed and owner is MemoryOwner.POSTGRES_BUFFERS and len(distinct_values(rows["pid"])) > 1:
        time_ns = rows.total("period")
        by_time = Saving(time_ns, time_ns, time_ns).scaled(*_POSTGRES_SAVED_SHARE)
        return max(probed, by_time, key=lambda saving: saving.likely)
    return probed


def _folio_evidence(rows: Samples, history: SmapsHistory | None) -> list[str]:
    """Multi-size THP is mapped with base pages, and so is a huge page that was partly unmapped."""
    sizes = rows.get("folio_size")
    large = rows.take((sizes != NA) & (sizes > rows["page_size"]))
    if large.total() >= rows.total() / 20:
        size = format_size(top_values(large, ["folio_size"], 1)[0]["folio_size"])
        return [
            f"{large.total() / rows.total():.0%} of those samples are on larger folios, mostly of "
            f"{size}. These are mapped as small pages, and spare the TLB only on some CPUs."
        ]
    if history and history.settings.smaller_sizes and (sizes == NA).all():
        enabled = ", ".join(map(format_size, history.settings.smaller_sizes))
        return [f"Multi-size THP is on for {enabled}. Whether this range has it is not known."]
    return []


def _smaps_entries(causes: Counter[SmallPageCause], pid: int) -> list[SmapsEntry]:
    """Return one process's entries. Of a mapping that was read at several sizes, the largest."""
    entries = {cause.entry for cause in causes if cause.entry and cause.pid == pid}
    kept: list[SmapsEntry] = []
    for entry in sorted(entries, key=lambda entry: (entry.start, -entry.end, -entry.resident)):
        if not kept or entry.start >= kept[-1].end:
            kept.append(entry)
    return kept


def _main_cause(causes: Counter[SmallPageCause]) -> tuple[SmallPageCause, int]:
    """Return a cause with the most common known obstacles, and how many samples have those."""
    counts: Counter[tuple[str, ...]] = Counter()
    for cause, samples in causes.items():
        counts[cause.obstacle_names] += samples
    # A prctl blocks the whole process, even if it was made after some mappings had been read.
    names = max(counts, key=lambda names: ("prctl" in names, bool(names), counts[names]))
    cause = next(each for each, _ in causes.most_common() if each.obstacle_names == names)
    return cause, counts[names]


class _HugePageFinder:
    """Finds the candidates among the base-page rows of one address space."""

    def __init__(self, info: Info, event: EventRows, rows: Samples, history: SmapsHistory | None):
        self._info, self._event, self._history = info, event, history
        self._table = CauseTable(rows, history)
        settings = history.settings if history else None
        self._context = RemedyContext(SampledMapping.of(rows).software, settings, 0)

    def _add_resident_size(self, finding: Finding, causes: Counter[SmallPageCause]) -> None:
        if not self._history:
            return
        if not (entries := _smaps_entries(causes, finding.pid)):
            finding.evidence.append(f"Its resident size is not known: {self._history.obstacle}.")
            return
        resident, huge = sum(each.resident for each in entries), sum(each.huge for each in entries)
        finding.details |= {"resident_bytes": resident, "huge_bytes": huge}
        single = f"{entries[0].start:#x}-{entries[0].end:#x} has"
        finding.evidence.append(
            f"smaps: {single if len(entries) == 1 else f'{len(entries):,} mappings have'} "
            f"{format_size(resident)} resident, "
            f"{format_size(huge) if huge else 'none'} of it on huge pages."
        )

    def _finding(self, rows: Samples) -> Finding:
        extents, causes = ranges.extents(rows), self._table.count(rows)
        cause, affected = _main_cause(causes)
        finding = new_finding("huge_pages", self._info, self._event, rows, *extents[0])
        finding.saving = _saving(rows, cause.owner)
        page_count, folio = len(distinct_values(rows["page"])), most_common(rows, "folio_size")
        finding.details = {
            "pages": page_count,
            "ranges": [
                {"start": hex(start), "end": hex(end)} for start, end in extents[:MAX_RANGES]
            ],
            "range_count": len(extents),
            "resident_bytes": None,
            "huge_bytes": None,
            "folio_size": None if folio == NA else folio,
            "obstacle": next(iter(cause.obstacle_names), None),
            "obstacles": list(cause.obstacle_names),
        }
        finding.evidence.append(
            f"{rows.total():,} samples fell on {page_count:,} different "
            f"{format_size(ranges.base_page_size(rows))} pages, and kept coming back to them."
        )
        finding.evidence += _folio_evidence(rows, self._history)
        self._add_resident_size(finding, causes)
        if cause.obstacles:
            share = affected / rows.total()
            part = "" if share > 0.95 else f", for {share:.0%} of those samples"
            texts = "; and ".join(obstacle.text for obstacle in cause.obstacles)
            finding.evidence.append(f"In the way{part}: {texts}.")
        context = self._context._replace(mapped_bytes=ranges.mapped_bytes(rows))
        finding.runtime = runtime_name(cause.owner, context.software)
        finding.remedy, finding.commands = remedy_for(cause, finding.mapping or "", context)
        return finding

    def _findings_by_range(self, rows: Samples) -> Iterator[Finding]:
        """A heap is hot in patches. Two are merged if the gap is no larger than either of them."""
        patches = sorted(
            (int(part["page"].min()), ranges.end_of(part))
            for part in ranges.dense_parts(rows, MIN_SAMPLES)
            if _exceeds_tlb(self._event, part)
        )
        merged: list[range] = []
        for start, end in patches:
            while merged and 0 <= start - merged[-1].stop <= min(end - start, len(merged[-1])):
                start = merged.pop().start
            merged.append(range(start, end))
        for span in merged:
            yield self._finding(ranges.inside(rows, span.start, span.stop))

    def findings(self) -> Iterator[Finding]:
        """Yield a finding for each owner whose setting would help, and each other hot range."""
        rows, causes = self._table.rows, self._table.causes
        remedy_keys = [
            cause.owner if owner_can_help(cause, self._context) else cause.obstacle_names
            for cause in causes
        ]
        distinct = list(dict.fromkeys(remedy_keys))
        key_of_cause = np.array([distinct.index(key) for key in remedy_keys])
        # Leave out mappings that khugepaged has collapsed entirely since they were sampled.
        is_collapsed = np.array(
            [bool(c.entry and c.entry.huge == c.entry.resident) for c in causes]
        )
        rows = rows.take(~is_collapsed[rows["cause"].astype(np.intp)])
        for number, chosen in groups(key_of_cause[rows["cause"].astype(np.intp)]):
            alike = rows.take(chosen)
            if not isinstance(distinct[number], MemoryOwner):
                for mapping in by_mapping(self._event, alike):
                    yield from self._findings_by_range(mapping)
            elif _exceeds_tlb(self._event, alike):
                yield self._finding(alike)


def find(info: Info, event: EventRows, history: SmapsHistory | None) -> Iterator[Finding]:
    """Yield the `huge_pages` findings of one event. `history` is None for a recording."""
    for rows in by_address_space(event, ranges.on_base_pages(event.rows)):
        yield from _HugePageFinder(info, event, rows, history).findings()
