"""The providers of the `type`, `typeoff`, `member` and `layout` fields.

This is the only module of the package that runs in memtrace's own process. A sample's member is
found in two ways: from its instruction, and from its data address if that lies in a static
variable. The address wins, unless the instruction's answer is the more specific one.
"""

from collections.abc import Callable
from weakref import WeakKeyDictionary

import numpy as np

from memtrace.dwarf.debug_info import BinaryQueries, StaticAccesses, TypedAccess
from memtrace.dwarf.providers import sampled_instructions
from memtrace.dwarf.registry import BinaryRows, DebugInfoRegistry
from memtrace.dwarf.worker.protocol import DwarfQuery, SampleSkid
from memtrace.model.groupby import groups
from memtrace.model.samples import NA, Column, Index
from memtrace.model.text import intern_evictable
from memtrace.symbolize.lookup import BatchLookup

_MAX_INSTRUCTION_BYTES = 15


def _is_more_specific(by_code: TypedAccess | None, static: StaticAccesses) -> bool:
    """Whether the instruction tells more than the declared type of the variable does.

    It does for a struct that is carved out of a plain array. It can also choose among the members
    of a union or among bit-fields, which an address cannot.
    """
    declared = static.access
    if not by_code:
        return False
    if by_code.type != declared.type:
        return by_code.is_record and (static.is_byte or not declared.is_record)
    if by_code.member is None or declared.member is None:
        return declared.member is None
    return by_code.member.startswith(f"{declared.member}.")


class _BatchAccesses:
    """What each row of a batch touched. The four providers share one of these for each batch."""

    def __init__(self, lookup: BatchLookup) -> None:
        samples, registry = lookup.samples, DebugInfoRegistry.of(lookup.symbolizer)
        # Each row holds an index in `_accesses`, in which 0 stands for an unknown access.
        self._accesses: list[tuple[BinaryQueries, TypedAccess] | None] = [None]
        self._indexes: Index = np.zeros(len(samples), np.intp)
        instructions = list(sampled_instructions(lookup, DwarfQuery.WHY_NO_TYPE))
        for group, skid in instructions:
            self._add_instructions(group, skid)
        self.offsets = self.column(lambda _, access: access.offset)
        if "addr" in samples:
            # A page fault on the instruction's own bytes happens before it touches any data.
            is_fetch = samples["addr"] - samples["ip"] < _MAX_INSTRUCTION_BYTES
            self._indexes[is_fetch], self.offsets[is_fetch] = 0, NA
            for rows, data in lookup.by_program("addr"):
                batch_rows = np.arange(len(samples))[rows]
                for group in registry.data_rows(data):
                    self._add_statics(group._replace(rows=batch_rows[group.rows]))
        for (queries, own, ips, inverse), _ in instructions:
            is_untyped = self._indexes[own] == 0
            untyped = ips[inverse[is_untyped]], samples["samples"][own[is_untyped]]
            registry.count_unanswered(DwarfQuery.WHY_NO_TYPE, queries, *untyped)

    def _add(self, queries: BinaryQueries, access: TypedAccess | None) -> int:
        if not access:
            return 0
        self._accesses.append((queries, access))
        return len(self._accesses) - 1

    def _add_instructions(self, group: BinaryRows, skid: SampleSkid) -> None:
        found = group.queries.accesses(group.addresses.tolist(), skid)
        indexes = np.array([self._add(group.queries, access) for access in found], np.intp)
        self._indexes[group.rows] = indexes[group.inverse]

    def _add_statics(self, group: BinaryRows) -> None:
        statics = list(group.queries.statics(group.addresses))
        static_of_address = np.full(len(group.addresses), -1)
        offsets = np.zeros(len(group.addresses), np.uint64)
        for number, static in enumerate(statics):
            static_of_address[static.rows], offsets[static.rows] = number, static.offsets
        for number, chosen in groups(static_of_address[group.inverse]):
            if number < 0:
                continue
            rows, static = group.rows[chosen], statics[number]
            indexes, inverse = np.unique(self._indexes[rows], return_inverse=True)
            by_code = [(entry := self._accesses[at]) and entry[1] for at in indexes.tolist()]
            is_replaced = ~np.array([_is_more_specific(each, static) for each in by_code])[inverse]
            self._indexes[rows[is_replaced]] = self._add(group.queries, static.access)
            self.offsets[rows[is_replaced]] = offsets[group.inverse[chosen]][is_replaced]

    def column(self, value_of: Callable[[BinaryQueries, TypedAccess], int]) -> Column:
        """A column with `value_of` each row's access, which is called once for each access."""
        values = np.full(len(self._accesses), NA, np.uint64)
        for at in np.flatnonzero(np.bincount(self._indexes)).tolist():
            if entry := self._accesses[at]:
                values[at] = value_of(*entry)
        return values[self._indexes]


_BY_BATCH: WeakKeyDictionary[BatchLookup, _BatchAccesses] = WeakKeyDictionary()


def _accesses_of(lookup: BatchLookup) -> _BatchAccesses:
    if lookup not in _BY_BATCH:
        _BY_BATCH[lookup] = _BatchAccesses(lookup)
    return _BY_BATCH[lookup]


def type_name(lookup: BatchLookup) -> Column:
    """The outermost type that is known to hold each sample's data."""
    return _accesses_of(lookup).column(lambda _, access: intern_evictable(access.type))


def typeoff(lookup: BatchLookup) -> Column:
    """The offset of the data in that type."""
    return _accesses_of(lookup).offsets


def member(lookup: BatchLookup) -> Column:
    """The path from that type to the member, such as `Sensor.range.high`."""
    return _accesses_of(lookup).column(
        lambda _, access: NA if access.member is None else intern_evictable(access.member)
    )


def layout(lookup: BatchLookup) -> Column:
    """The layout of that type, as a code in LAYOUTS."""
    return _accesses_of(lookup).column(BinaryQueries.layout)
