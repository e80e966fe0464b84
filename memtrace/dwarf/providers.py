"""The providers of the `srcline` and `inlined` fields, which the field table names by their path.

A provider takes a batch of samples and returns one column. It groups the rows by binary, and asks
the worker once about each distinct instruction.
"""

from collections.abc import Callable, Iterator

import numpy as np

from memtrace.dwarf.debug_info import Described
from memtrace.dwarf.registry import BinaryRows, Describer
from memtrace.dwarf.worker.protocol import DwarfQuery, SampleSkid
from memtrace.model.groupby import groups
from memtrace.model.perf.attr import TYPE_BREAKPOINT, TYPE_RAW, Attr
from memtrace.model.samples import NA, Column, map_distinct
from memtrace.model.sources import Source
from memtrace.model.text import CALLS, intern_evictable, label
from memtrace.symbolize.lookup import BatchLookup


def _skid(source: Source, attr: Attr) -> SampleSkid:
    if attr.type == TYPE_BREAKPOINT:
        return SampleSkid.TRAPPED
    if source.finds_own_address or source.shows_faults or attr.precise_ip > 1:
        return SampleSkid.AT
    # At precise_ip 1, Intel's PEBS reports the instruction after the one that it sampled. AMD's IBS
    # and Arm's SPE have PMUs of their own, and are exact at any level.
    if attr.precise_ip and attr.type <= TYPE_RAW:
        return SampleSkid.TRAPPED
    return SampleSkid.AT if source.uses_pmu else SampleSkid.INTERRUPTED


def sampled_instructions(
    lookup: BatchLookup, query: DwarfQuery
) -> Iterator[tuple[BinaryRows, SampleSkid]]:
    """Group a batch's rows by the binary of their ip, and by the skid of their event.

    The samples are also counted for the warnings, under `query`.
    """
    samples, registry, info = lookup.samples, Describer.of(lookup.namer), lookup.info
    assert info
    by_event = {label(event.name): _skid(info.source, event.attr) for event in info.events}
    default = next(iter(by_event.values()))
    skids = map_distinct(samples.get("event"), lambda event: by_event.get(event, default))
    for rows, code in lookup.by_program("ip"):
        batch_rows = np.arange(len(samples))[rows]
        registry.count_samples(query, code, samples["samples"][rows])
        for group in registry.code_rows(code):
            own = batch_rows[group.rows]
            for skid, chosen in groups(skids[own]):
                used, inverse = np.unique(group.inverse[chosen], return_inverse=True)
                part = BinaryRows(group.queries, own[chosen], group.addresses[used], inverse)
                yield part, default if skid == NA else SampleSkid(skid)


def _code_column(
    lookup: BatchLookup, query: DwarfQuery, values_of: Callable[[Described, list[int]], list[int]]
) -> Column:
    """A column of what `values_of` says of each instruction. `query` explains any N/A."""
    column, registry = np.full(len(lookup.samples), NA, np.uint64), Describer.of(lookup.namer)
    for (queries, rows, ips, inverse), skid in sampled_instructions(lookup, query):
        if skid is SampleSkid.TRAPPED:  # The byte before belongs to the instruction that trapped.
            ips = np.maximum(ips, np.uint64(1)) - np.uint64(1)
        column[rows] = values = np.array(values_of(queries, ips.tolist()), np.uint64)[inverse]
        is_missing = values == NA
        samples = lookup.samples["samples"][rows[is_missing]]
        registry.count_unanswered(query, queries, ips[inverse[is_missing]], samples)
    return column


def _line_labels(queries: Described, addresses: list[int]) -> list[int]:
    return [intern_evictable(line) if line else NA for line in queries.lines(addresses)]


def srcline(lookup: BatchLookup) -> Column:
    """The innermost source line of each sample."""
    return _code_column(lookup, DwarfQuery.WHY_NO_LINE, _line_labels)


def _inline_stacks(queries: Described, addresses: list[int]) -> list[int]:
    return [
        CALLS.code(tuple(frame.function for frame in frames[:-1]), passing=True) if frames else NA
        for frames in queries.frames(addresses)
    ]


def inlined(lookup: BatchLookup) -> Column:
    """The functions that are inlined at each sample, innermost first."""
    return _code_column(lookup, DwarfQuery.WHY_NO_FRAMES, _inline_stacks)
