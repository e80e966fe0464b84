"""One program's address space, from its fork or exec to the next."""

import bisect
import mmap
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter

import numpy as np

from memtrace.model.records import Mmap
from memtrace.model.samples import NA, Column, Index
from memtrace.model.text import (
    AMBIGUOUS,
    ANONYMOUS,
    KERNEL,
    LABELS,
    SHARED_ANONYMOUS,
    label,
    passing_label,
)
from memtrace.symbols.binary import PAGE_SIZES, Binary, page_end
from memtrace.symbols.jit import Jit
from memtrace.symbols.timeline import Timeline

FEW_OWN = 64  # mappings of a child, for which it is still much like its siblings
_MAX_ANCESTORS = 8  # whose histories one may rest on
_TIME = attrgetter("record.time")
_PLAIN_NAMES = {
    "//anon": ANONYMOUS,
    "/dev/zero": ANONYMOUS,
    "/dev/zero (deleted)": SHARED_ANONYMOUS,
}


@dataclass(slots=True, unsafe_hash=True)  # never changed, as a record
class Mapping:
    """An mmap record, and the file behind it."""

    record: Mmap
    binary: Binary | None

    @property
    def name(self) -> str:
        """A path, [heap], [stack], anon or shared_anon."""
        path = self.record.path
        if path == "/anon_hugepage (deleted)":  # MAP_HUGETLB
            return SHARED_ANONYMOUS if self.record.flags & mmap.MAP_SHARED else ANONYMOUS
        return KERNEL if path.startswith(KERNEL) else _PLAIN_NAMES.get(path, path)

    @property
    def end(self) -> int:
        """The first address after it."""
        return min(self.record.start + self.record.length, NA)

    @property
    def identity(self) -> int:
        """Equal for mappings that give every shared address the same names."""
        record = self.record
        if not self.binary:
            return hash(record.path) & NA
        return hash((record.path, record.inode, record.build_id, record.start - record.offset)) & NA


class View:
    """An image's mappings as arrays, which positions from `Timeline.find` index."""

    _names: tuple[int, Column] | None = None

    def __init__(self, mappings: list[Mapping]) -> None:
        self.mappings = mappings
        starts = [mapping.record.start for mapping in mappings]
        lengths = [mapping.record.length for mapping in mappings]
        times = [mapping.record.time for mapping in mappings]
        columns = (starts, lengths, times, [mapping.identity for mapping in mappings])
        padded = np.array([[*column, NA, NA] for column in columns], np.uint64)
        padded[1] = padded[0] + np.minimum(padded[1], ~padded[0])
        self.timeline = Timeline(padded.T[:-2])
        self.starts, self.ends, self.times, self.identities = padded

    @property
    def names(self) -> Column:
        """The label of each mapping."""
        if not self._names or self._names[0] != LABELS.sweeps:
            self._names = LABELS.sweeps, self._labels()
        return self._names[1]

    def _labels(self) -> Column:
        kinds = [(mapping.record.path, mapping.record.flags) for mapping in self.mappings]
        examples = dict(zip(kinds, self.mappings, strict=True))
        labels = {kind: passing_label(mapping.name) for kind, mapping in examples.items()}
        return np.array([*map(labels.get, kinds), label(AMBIGUOUS), NA], np.uint64)

    @cached_property
    def page_size(self) -> int:
        """That of the machine that it ran on. A recording shows it only by where mappings lie."""
        edges = int(np.bitwise_or.reduce(self.starts[:-2] | self.ends[:-2]))
        return next((size for size in PAGE_SIZES if edges % size == 0), PAGE_SIZES[-1])

    @cached_property
    def loaded(self) -> tuple[Timeline, list[tuple[int, int]]]:
        """The whole extent of each program and library, .bss included.

        The list gives, for each of those, the position of its code's mapping and its load bias.
        """
        ranges, origins = [], []
        for position, mapping in enumerate(self.mappings):
            if mapping.binary and (load := mapping.binary.load(mapping.record)):
                bias, start, end = load
                end = min(page_end(end, self.page_size), NA)
                ranges.append((start, end, mapping.record.time, mapping.identity))
                origins.append((position, bias))
        return Timeline(ranges), origins

    def find(self, addresses: Column, first: Column, last: Column) -> Index:
        """See Timeline.find."""
        return self.timeline.find(addresses, first, last)


class History:
    """An image's own mappings in time order, on top of those that `parent` had at `forked`.

    Children refer to it, so nothing is ever taken out. An image that forgets gets a new one.
    """

    def __init__(
        self, own: list[Mapping], parent: "History | None" = None, forked: int = 0
    ) -> None:
        self.own, self.parent, self.forked = own, parent, forked
        self.ancestors: int = parent.ancestors + 1 if parent else 0
        self._view: View | None = None

    @property
    def view(self) -> View:
        """For look-ups; good until the next change."""
        if not self._view:
            self._view = View(self._with_inherited() if self.parent else self.own)
        return self._view

    def _with_inherited(self) -> list[Mapping]:
        assert self.parent
        view = self.parent.view
        inherited = [view.mappings[at] for at in view.timeline.as_of(self.forked)]
        return sorted(inherited + self.own, key=_TIME)

    def newest_first(self, time: int) -> Iterator[Mapping]:
        """The mappings made by `time`, inherited ones included, without building a view."""
        for at in reversed(range(bisect.bisect(self.own, time, key=_TIME))):
            yield self.own[at]
        if self.parent:
            yield from self.parent.newest_first(self.forked)

    def add(self, mapping: Mapping) -> None:
        """Take in a mapping, which need not be the newest."""
        if self.own and mapping.record.time < self.own[-1].record.time:
            bisect.insort(self.own, mapping, key=_TIME)
        else:
            self.own.append(mapping)
        self._view = None


def _until(mappings: list[Mapping], time: int) -> list[Mapping]:
    return mappings[: bisect.bisect(mappings, time, key=_TIME)]


class Image:
    """The mappings, in time order."""

    def __init__(self, born: int, history: History | None = None) -> None:
        self.born, self.history = born, history or History([])
        self.jit: Jit | None = None
        self._compacted = len(self.history.own)

    @property
    def view(self) -> View:
        """For look-ups; good until the next change."""
        return self.history.view

    def bequest(self, time: int) -> History:
        """What a child that is forked at `time` starts with."""
        history = self.history
        if history.parent and len(history.own) <= FEW_OWN:
            return History(_until(history.own, time), history.parent, history.forked)
        if history.ancestors >= _MAX_ANCESTORS:
            self.history = History([*self.view.mappings])
        return History([], self.history, time)

    def frozen(self) -> "Image":
        """A copy, which later changes leave as it is."""
        copy = Image(self.born, History([*self.view.mappings]))
        copy.jit = self.jit
        return copy

    def cut(self, time: int) -> list[Mapping]:
        """Give up the mappings from `time` on: they were told before their exec or fork was."""
        history = self.history
        at = bisect.bisect_left(history.own, time, key=_TIME)
        if at < len(history.own):
            self.history = History(history.own[:at], history.parent, history.forked)
        return history.own[at:]

    def forget_before(self, time: int) -> None:
        """Drop what was wholly hidden by then, once there is enough to be worth the work."""
        if len(self.history.own) > 2 * self._compacted + 64:
            view = self.view
            self.history = History([view.mappings[at] for at in view.timeline.still_needed(time)])
            self._compacted = len(self.history.own)
