"""The providers of the fields that come from debug information."""

from collections.abc import Callable, Iterator
from weakref import WeakKeyDictionary

import numpy as np

from memtrace.dwarf.debug_info import Access, Described, Frame, Static
from memtrace.dwarf.registry import Describer, Places
from memtrace.dwarf.worker.protocol import Arrival, Question
from memtrace.model.groupby import groups
from memtrace.model.perf.attr import TYPE_BREAKPOINT, TYPE_RAW, Attr
from memtrace.model.samples import NA, Column, Index, map_distinct
from memtrace.model.sources import Source
from memtrace.model.text import CALLS, LABELS, label
from memtrace.symbolize.lookup import Lookup
from memtrace.symbolize.resolve import Addresses
from memtrace.symbolize.symbolizer import Namer

_NOTHING = Access(NA, NA, NA, False, 0, (Question.OPEN, None))
_LONGEST_INSTRUCTION = 15


def frames_at(namer: Namer, code: Addresses) -> list[tuple[Places, list[tuple[Frame, ...]]]]:
    """For any code addresses, by binary: the frames of each of `Places.linked`.

    For a return address, give the byte before it, as `Namer.call_sites` does.
    """
    return [
        (places, places.described.frames(places.linked.tolist()))
        for places in Describer.of(namer).code(code)
    ]


def lines_at(namer: Namer, code: Addresses) -> Column:
    """For any code addresses, the label of each one's innermost line."""
    lines = np.full(len(code.values), NA, np.uint64)
    for places in Describer.of(namer).code(code):
        labels = places.described.lines(places.linked.tolist())
        lines[places.rows] = np.array(labels, np.uint64)[places.inverse]
    return lines


def _arrival(source: Source, attr: Attr) -> Arrival:
    if attr.type == TYPE_BREAKPOINT:
        return Arrival.TRAPPED
    if source.finds_own_address or source.shows_faults or attr.precise_ip > 1:
        return Arrival.AT
    # At level 1, Intel's PEBS reports the instruction after the one that it sampled. AMD's IBS
    # and Arm's SPE have PMUs of their own, and are exact at any level.
    if attr.precise_ip and attr.type <= TYPE_RAW:
        return Arrival.TRAPPED
    return Arrival.AT if source.uses_pmu else Arrival.INTERRUPTED


def _instructions(lookup: Lookup) -> Iterator[tuple[Places, Arrival]]:
    """The batch's rows by binary and by how their ip relates to their access."""
    samples, describer, info = lookup.samples, Describer.of(lookup.namer), lookup.namer.info
    assert info
    by_event = {label(event.name): _arrival(info.source, event.attr) for event in info.events}
    usual = next(iter(by_event.values()))
    arrivals = map_distinct(samples.get("event"), lambda event: by_event.get(event, usual))
    for rows, code in lookup.by_program("ip"):
        everything = np.arange(len(samples))[rows]
        describer.note_gaps(code, samples["samples"][rows])
        for places in describer.code(code):
            own = everything[places.rows]
            for arrival, chosen in groups(arrivals[own]):
                used, inverse = np.unique(places.inverse[chosen], return_inverse=True)
                part = Places(places.described, own[chosen], places.linked[used], inverse)
                yield part, usual if arrival == NA else Arrival(arrival)


def _of_code(lookup: Lookup, find: Callable[[Described, list[int]], list[int]]) -> Column:
    column = np.full(len(lookup.samples), NA, np.uint64)
    for places, arrival in _instructions(lookup):
        addresses = places.linked.tolist()
        if arrival is Arrival.TRAPPED:
            addresses = [max(address - 1, 0) for address in addresses]
        column[places.rows] = np.array(find(places.described, addresses), np.uint64)[places.inverse]
    return column


def srcline(lookup: Lookup) -> Column:
    """The innermost line."""
    return _of_code(lookup, Described.lines)


def _inlined(described: Described, addresses: list[int]) -> list[int]:
    return [
        CALLS.code(tuple(frame.function for frame in frames[:-1])) if frames else NA
        for frames in described.frames(addresses)
    ]


def inlined(lookup: Lookup) -> Column:
    """The inlined functions, innermost first."""
    return _of_code(lookup, _inlined)


def _says_more(code: Access, static: Static) -> bool:
    """Whether the code knows better than the variable's own type.

    It does for a struct that is carved from a plain array, and it can choose in a union or among
    bit-fields, which an address cannot.
    """
    declared = static.access
    if code.type != declared.type:
        return code.is_record and (static.is_byte or not declared.is_record)
    if NA in (code.member, declared.member):
        return declared.member == NA
    return LABELS[code.member].startswith(f"{LABELS[declared.member]}.")


class _Touched:
    """What each row of a batch touched."""

    def __init__(self, lookup: Lookup) -> None:
        self._accesses: list[tuple[Described | None, Access]] = [(None, _NOTHING)]
        self._chosen: Index = np.zeros(len(lookup.samples), np.intp)
        for places, arrival in _instructions(lookup):
            found = places.described.accesses(places.linked.tolist(), arrival)
            self._chosen[places.rows] = len(self._accesses) + places.inverse
            self._accesses += [(places.described, each or _NOTHING) for each in found]
        self.offsets = self.column(lambda _, access: access.offset)
        if "addr" in lookup.samples:
            self._drop_fetches(lookup)
            for rows, data in lookup.by_program("addr"):
                everything = np.arange(len(lookup.samples))[rows]
                for places in Describer.of(lookup.namer).data(data):
                    self._take_statics(places._replace(rows=everything[places.rows]))

    def _drop_fetches(self, lookup: Lookup) -> None:
        """A fault may be for the instruction itself, which has then touched no data yet."""
        is_fetch = lookup.samples["addr"] - lookup.samples["ip"] < _LONGEST_INSTRUCTION
        self._chosen[is_fetch], self.offsets[is_fetch] = 0, NA

    def _take_statics(self, places: Places) -> None:
        statics = list(places.described.statics(places.linked))
        which, offsets = np.full(len(places.linked), -1), np.zeros(len(places.linked), np.uint64)
        for number, static in enumerate(statics):
            which[static.rows], offsets[static.rows] = number, static.offsets
        for number, alike in groups(which[places.inverse]):
            if number < 0:
                continue
            rows, static = places.rows[alike], statics[number]
            said, inverse = np.unique(self._chosen[rows], return_inverse=True)
            by_code = [self._accesses[each][1] for each in said.tolist()]
            yields = np.array([not _says_more(each, static) for each in by_code])[inverse]
            self._chosen[rows[yields]] = len(self._accesses)
            self.offsets[rows[yields]] = offsets[places.inverse[alike]][yields]
            self._accesses.append((places.described, static.access))

    def column(self, value: Callable[[Described, Access], int]) -> Column:
        """What `value` says of each row's access."""
        values = np.full(len(self._accesses), NA, np.uint64)
        for at in np.flatnonzero(np.bincount(self._chosen)).tolist():
            described, access = self._accesses[at]
            if described and access is not _NOTHING:
                values[at] = value(described, access)
        return values[self._chosen]


_TOUCHED: WeakKeyDictionary[Lookup, _Touched] = WeakKeyDictionary()


def _touched(lookup: Lookup) -> _Touched:
    if lookup not in _TOUCHED:
        _TOUCHED[lookup] = _Touched(lookup)
    return _TOUCHED[lookup]


def type_name(lookup: Lookup) -> Column:
    """The outermost type that is known to hold the data."""
    return _touched(lookup).column(lambda _, access: access.type)


def typeoff(lookup: Lookup) -> Column:
    """The offset in that type."""
    return _touched(lookup).offsets


def member(lookup: Lookup) -> Column:
    """The path from that type."""
    return _touched(lookup).column(lambda _, access: access.member)


def layout(lookup: Lookup) -> Column:
    """That type's members."""
    return _touched(lookup).column(Described.layout)
