"""The providers of the keys `alloc_site` and `alloc_line`, which the field table names."""

from collections.abc import Callable

from memtrace.model.program.allocations import SITES, Site
from memtrace.model.samples import NA, Column, map_distinct
from memtrace.model.text import label
from memtrace.symbolize.lookup import BatchLookup


def _site_member(lookup: BatchLookup, member: Callable[[Site], str | None]) -> Column:
    def label_of(code: int) -> int:
        text = member(SITES[code])
        return label(text) if text else NA

    return map_distinct(lookup.samples["alloc_origin"], label_of)


def site(lookup: BatchLookup) -> Column:
    """The function that asked for the block."""
    return _site_member(lookup, lambda it: it.function)


def site_or_place(lookup: BatchLookup) -> Column:
    """The function that asked for the block or, if it has no name, its file and offset."""
    return _site_member(lookup, lambda it: it.place)


def line(lookup: BatchLookup) -> Column:
    """The source line of the call that asked for the block."""
    return _site_member(lookup, lambda it: it.line)
