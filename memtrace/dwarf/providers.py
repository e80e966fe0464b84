"""The providers of `srcline`, `inlined`, `app_sym` and `app_line`, as named in the field table.

A provider takes a batch of samples and returns one column. It groups the rows by binary, and asks
the worker once about each distinct instruction.
"""

from collections.abc import Callable, Iterator
from weakref import WeakKeyDictionary

import numpy as np

from memtrace.dwarf.app_frames import AppFrame, AppFrameSearch
from memtrace.dwarf.debug_info import BinaryQueries
from memtrace.dwarf.registry import BinaryRows, DebugInfoRegistry
from memtrace.dwarf.worker.protocol import DwarfQuery, SampleSkid
from memtrace.model.groupby import groups
from memtrace.model.perf.attr import TYPE_BREAKPOINT, TYPE_RAW, Attr
from memtrace.model.samples import NA, Column, Index, map_distinct
from memtrace.model.sources import Source
from memtrace.model.text import SYMBOLIZED_STACKS, intern_evictable, label
from memtrace.symbolize.call_paths import CallPath, call_paths
from memtrace.symbolize.lookup import BatchLookup
from memtrace.symbolize.source_text import SourceFiles
from memtrace.symbolize.symbolizer import Symbolizer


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


def _skids(lookup: BatchLookup) -> Column:
    """The SampleSkid of each row."""
    info = lookup.info
    assert info
    by_event = {label(event.name): _skid(info.source, event.attr) for event in info.events}
    default = next(iter(by_event.values()))
    skids = map_distinct(lookup.samples.get("event"), lambda event: by_event.get(event, default))
    return np.where(skids == NA, np.uint64(default), skids)


def sampled_instructions(
    lookup: BatchLookup, query: DwarfQuery
) -> Iterator[tuple[BinaryRows, SampleSkid]]:
    """Group a batch's rows by the binary of their ip, and by the skid of their event.

    The samples are also counted for the warnings, under `query`.
    """
    samples, registry, skids = (
        lookup.samples,
        DebugInfoRegistry.of(lookup.symbolizer),
        _skids(lookup),
    )
    for rows, code in lookup.by_program("ip"):
        batch_rows = np.arange(len(samples))[rows]
        registry.count_samples(query, code, samples["samples"][rows])
        for group in registry.code_rows(code):
            own = batch_rows[group.rows]
            for skid, chosen in groups(skids[own]):
                used, inverse = np.unique(group.inverse[chosen], return_inverse=True)
                part = BinaryRows(group.queries, own[chosen], group.addresses[used], inverse)
                yield part, SampleSkid(skid)


def _code_column(
    lookup: BatchLookup,
    query: DwarfQuery,
    values_of: Callable[[BinaryQueries, list[int]], list[int]],
) -> Column:
    """A column of what `values_of` says of each instruction. `query` explains any N/A."""
    column, registry = (
        np.full(len(lookup.samples), NA, np.uint64),
        DebugInfoRegistry.of(lookup.symbolizer),
    )
    for (queries, rows, ips, inverse), skid in sampled_instructions(lookup, query):
        if skid is SampleSkid.TRAPPED:  # The byte before belongs to the instruction that trapped.
            ips = np.maximum(ips, np.uint64(1)) - np.uint64(1)
        column[rows] = values = np.array(values_of(queries, ips.tolist()), np.uint64)[inverse]
        is_missing = values == NA
        samples = lookup.samples["samples"][rows[is_missing]]
        registry.count_unanswered(query, queries, ips[inverse[is_missing]], samples)
    return column


def _line_labels(queries: BinaryQueries, addresses: list[int]) -> list[int]:
    return [intern_evictable(line) if line else NA for line in queries.lines(addresses)]


def srcline(lookup: BatchLookup) -> Column:
    """The innermost source line of each sample."""
    return _code_column(lookup, DwarfQuery.WHY_NO_LINE, _line_labels)


def _inline_stacks(queries: BinaryQueries, addresses: list[int]) -> list[int]:
    return [
        SYMBOLIZED_STACKS.code(tuple(frame.function for frame in frames[:-1]), evictable=True)
        if frames
        else NA
        for frames in queries.frames(addresses)
    ]


def inlined(lookup: BatchLookup) -> Column:
    """The functions that are inlined at each sample, innermost first."""
    return _code_column(lookup, DwarfQuery.WHY_NO_FRAMES, _inline_stacks)


def sampled_paths(lookup: BatchLookup) -> tuple[list[CallPath], Index]:
    """The distinct call paths of a batch, and the one for each row."""
    return call_paths(lookup, (_skids(lookup) == SampleSkid.TRAPPED).astype(np.uint64))


def app_labels(symbolizer: Symbolizer, frames: list[AppFrame]) -> tuple[Column, Column]:
    """The `app_sym` and `app_line` of some frames, whose lines can be quoted from now on."""
    sources = SourceFiles.of(symbolizer)
    for line, binary in {(frame.line, frame.location.binary) for frame in frames}:
        if line and binary:
            sources.add_compiled(line.rpartition(":")[0], binary)
    functions = [intern_evictable(each.function) if each.function else NA for each in frames]
    lines = [intern_evictable(each.line) if each.line else NA for each in frames]
    return np.array(functions, np.uint64), np.array(lines, np.uint64)


def _count_missing(lookup: BatchLookup, frames: list[AppFrame], path_of_row: Index) -> None:
    registry = DebugInfoRegistry.of(lookup.symbolizer)
    counts = np.bincount(path_of_row, lookup.samples["samples"].astype(float), len(frames))
    lacks_stacks, lineless = lookup.info and "frames" in lookup.info.missing, []
    for frame, count in zip(frames, counts.astype(int).tolist(), strict=True):
        if lacks_stacks and not frame.is_own and frame.location.binary:
            registry.count_without_caller(frame.location.binary, count)
        elif not frame.line:
            lineless.append((frame.location, count))
    registry.count_app_frames(lookup.samples.total(), lineless)


_APP_COLUMNS: WeakKeyDictionary[BatchLookup, tuple[Column, Column]] = WeakKeyDictionary()


def _app_columns(lookup: BatchLookup) -> tuple[Column, Column]:
    """Both keys come from one search of each batch."""
    if lookup not in _APP_COLUMNS:
        paths, path_of_row = sampled_paths(lookup)
        frames = AppFrameSearch(DebugInfoRegistry.of(lookup.symbolizer)).find(paths)
        _count_missing(lookup, frames, path_of_row)
        functions, lines = app_labels(lookup.symbolizer, frames)
        _APP_COLUMNS[lookup] = functions[path_of_row], lines[path_of_row]
    return _APP_COLUMNS[lookup]


def app_sym(lookup: BatchLookup) -> Column:
    """The innermost function in the program's own code."""
    return _app_columns(lookup)[0]


def app_line(lookup: BatchLookup) -> Column:
    """The line in that function."""
    return _app_columns(lookup)[1]
