"""The providers of the keys that name a block's owner."""

from collections.abc import Callable

from memtrace.model.program.allocations import SITES, Site
from memtrace.model.samples import NA, Column, map_distinct
from memtrace.model.text import label
from memtrace.symbolize.lookup import Lookup


def _part(lookup: Lookup, part: Callable[[Site], str | None]) -> Column:
    def label_of(code: int) -> int:
        text = part(SITES[code])
        return label(text) if text else NA

    return map_distinct(lookup.samples["alloc_origin"], label_of)


def site(lookup: Lookup) -> Column:
    """The function that asked for the block."""
    return _part(lookup, lambda it: it.function)


def site_or_place(lookup: Lookup) -> Column:
    """The same or, where it has no name, its file and offset."""
    return _part(lookup, lambda it: it.place)


def line(lookup: Lookup) -> Column:
    """The line on which it did."""
    return _part(lookup, lambda it: it.line)
