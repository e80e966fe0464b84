"""Members of static variables by the data's address, which holds whatever code made the access."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from memtrace.dwarf.search import Search
from memtrace.dwarf.types import Shape, Type
from memtrace.model.groupby import groups
from memtrace.model.samples import Column, Index
from memtrace.typeinfer.containers import is_tuple, members_of
from memtrace.typeinfer.image import Image
from memtrace.typeinfer.locations import IMAGE_BASE
from memtrace.typeinfer.naming import Named, name_paths
from memtrace.typeinfer.paths import Position, Use, descend

_SMALL = 256  # bytes, in which each offset can be looked up by itself

Offsets = NDArray[np.int64]


class Found(NamedTuple):
    """Some addresses that are in the same member."""

    rows: Index
    named: Named
    offsets: Offsets
    is_byte: bool  # an array of bytes may be an arena, in which the code knows better


def _fold(holder: Type, offsets: Offsets, is_named: bool) -> tuple[Offsets, Offsets]:
    """Move offsets to the first element of each large array, so that few distinct ones remain.

    Also gives how far each has moved inside the type that it will be named from.
    """
    if holder.shape is Shape.ARRAY and holder.target.size:
        inner = offsets % holder.target.size
        folded, moved = _fold(holder.target, inner, is_named)
        return folded, moved + (offsets - inner) if is_named else moved
    folded, moved = offsets.copy(), np.zeros(len(offsets), np.int64)
    is_named = is_named or not holder.is_library or is_tuple(holder)
    for member in members_of(holder) if holder.size > _SMALL and not holder.is_union else ():
        if member.size > _SMALL:
            inside = (offsets >= member.offset) & (offsets < member.offset + member.size)
            inner, moved[inside] = _fold(member.type, offsets[inside] - member.offset, is_named)
            folded[inside] = inner + member.offset
    return folded, moved


def statics_at(addresses: Column, image: Image, search: Search) -> Iterator[Found]:
    """For those of some linked addresses that lie in variables."""
    everything = np.arange(len(addresses))
    for symbol, chosen in groups(image.variables_at(addresses)):
        rows = everything[chosen]
        if symbol < 0 or not (
            static := search.static_at(IMAGE_BASE, int(addresses[rows[0]]), None)
        ):
            continue
        folded, moved = _fold(static.type, addresses[rows].astype(np.int64) - static.start, False)
        for offset, alike in groups(folded):
            if paths := descend(static.type, Position(offset), Use()):
                named = name_paths(paths)
                is_byte = paths[0][-1].type.size == 1
                yield Found(rows[alike], named, moved[alike] + (named.offset or 0), is_byte)
