"""The member of a static variable at a data address. This needs no analysis of the code."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from memtrace.dwarf.locations import IMAGE_BASE
from memtrace.dwarf.program import DebugInfo
from memtrace.dwarf.search import StaticVariable
from memtrace.dwarf.types import DataType, TypeKind
from memtrace.model.groupby import groups
from memtrace.model.samples import Column, Index
from memtrace.typeinfer.containers import is_tuple, members_of
from memtrace.typeinfer.naming import AccessName, name_paths
from memtrace.typeinfer.paths import OperandUse, StridedOffset, find_paths

_SMALL_TYPE = 256  # bytes. Up to this size, each distinct offset is simply looked up by itself.

Offsets = NDArray[np.int64]


class StaticMember(NamedTuple):
    """The addresses that lie in one member."""

    rows: Index
    name: AccessName
    offsets: Offsets  # from the start of `name.type`
    is_byte: bool  # A byte array may be an arena, whose types only the code reveals.


def _reduce_to_first_elements(
    holder: DataType, offsets: Offsets, is_in_root: bool
) -> tuple[Offsets, Offsets]:
    """Move offsets to the first element of each large array, so that few distinct ones remain.

    Also returns how far each offset moved within the root type, which is the type that the member
    will be named from. `is_in_root` says that `holder` lies inside that type.
    """
    if holder.kind is TypeKind.ARRAY and holder.target.size:
        inner = offsets % holder.target.size
        reduced, moved = _reduce_to_first_elements(holder.target, inner, is_in_root)
        return reduced, moved + (offsets - inner) if is_in_root else moved
    reduced, moved = offsets.copy(), np.zeros(len(offsets), np.int64)
    is_in_root = is_in_root or not holder.is_library or is_tuple(holder)
    for member in members_of(holder) if holder.size > _SMALL_TYPE and not holder.is_union else ():
        if member.size > _SMALL_TYPE:
            inside = (offsets >= member.offset) & (offsets < member.offset + member.size)
            relative = offsets[inside] - member.offset
            inner, moved[inside] = _reduce_to_first_elements(member.type, relative, is_in_root)
            reduced[inside] = inner + member.offset
    return reduced, moved


def _variables(addresses: Column, info: DebugInfo) -> Iterator[tuple[StaticVariable, Index]]:
    """Each variable that holds some of the addresses, with their rows."""
    for symbol, chosen in groups(info.elf.variables_at(addresses)):
        rows = np.arange(len(addresses))[chosen]
        while symbol >= 0 and len(rows):  # One symbol can hold several, as a COMMON block does.
            first = int(addresses[rows].min())
            if not (variable := info.globals.static_at(IMAGE_BASE, first, None)):
                break
            is_inside = addresses[rows] < max(variable.end, first + 1)
            yield variable, rows[is_inside]
            rows = rows[~is_inside]


def static_members(addresses: Column, info: DebugInfo) -> Iterator[StaticMember]:
    """Group link-time addresses by member. Those that lie in no variable are left out."""
    for variable, rows in _variables(addresses, info):
        offsets = addresses[rows].astype(np.int64) - variable.start
        reduced, moved = _reduce_to_first_elements(variable.type, offsets, False)
        for offset, alike in groups(reduced):
            if paths := find_paths(variable.type, StridedOffset(offset), OperandUse()):
                name, is_byte = name_paths(paths), paths[0][-1].type.size == 1
                yield StaticMember(rows[alike], name, moved[alike] + (name.offset or 0), is_byte)
