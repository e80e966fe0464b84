"""A process image: one address space with all its mappings, from a fork or exec to the next.

Mappings are only ever added, because munmap has no record: a newer mapping hides older ones at the
same addresses. A MappingHistory stores them, and a MappingView is its indexed form for look-ups. A
forked child refers to its parent's history instead of copying it.
"""

import bisect
import mmap
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter

import numpy as np

from memtrace.model.perf.records import Mmap
from memtrace.model.samples import NA, Column, Index
from memtrace.model.text import (
    AMBIGUOUS,
    ANONYMOUS,
    KERNEL,
    LABELS,
    SHARED_ANONYMOUS,
    intern_evictable,
    label,
)
from memtrace.process.binary import PAGE_SIZES, Binary, page_end
from memtrace.process.timeline import Timeline

# A child with more mappings of its own is no longer treated as a copy of its siblings.
MAX_OWN_FOR_SHARING = 64
_MAX_ANCESTORS = 8  # the longest chain of histories, past which one is flattened
_TIME = attrgetter("record.time")
_DISPLAY_NAMES = {
    "//anon": ANONYMOUS,
    "/dev/zero": ANONYMOUS,
    "/dev/zero (deleted)": SHARED_ANONYMOUS,
}


@dataclass(slots=True, unsafe_hash=True)  # immutable by convention, like a record
class Mapping:
    """An mmap record, and the file behind it."""

    record: Mmap
    binary: Binary | None

    @property
    def name(self) -> str:
        """The name that reports show: a path, [heap], [stack], anon or shared_anon."""
        path = self.record.path
        if path == "/anon_hugepage (deleted)":  # MAP_HUGETLB
            return SHARED_ANONYMOUS if self.record.flags & mmap.MAP_SHARED else ANONYMOUS
        return KERNEL if path.startswith(KERNEL) else _DISPLAY_NAMES.get(path, path)

    @property
    def end(self) -> int:
        """The first address past the mapping."""
        return min(self.record.start + self.record.length, NA)

    @property
    def identity(self) -> int:
        """A hash that is equal for mappings that give the same names to the same addresses."""
        record = self.record
        if not self.binary:
            return hash(record.path) & NA
        return hash((record.path, record.inode, record.build_id, record.start - record.offset)) & NA


class MappingView:
    """An image's mappings as arrays, indexed by the positions that `find` returns.

    Each array has two extra elements at its end, so that the special positions NONE (-1) and
    SEVERAL (-2) are valid indexes too.
    """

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
        """The label of each mapping's name. They are interned again after labels were evicted."""
        if not self._names or self._names[0] != LABELS.sweeps:
            self._names = LABELS.sweeps, self._labels()
        return self._names[1]

    def _labels(self) -> Column:
        kinds = [(mapping.record.path, mapping.record.flags) for mapping in self.mappings]
        one_of_each = dict(zip(kinds, self.mappings, strict=True))
        labels = {kind: intern_evictable(mapping.name) for kind, mapping in one_of_each.items()}
        return np.array([*map(labels.get, kinds), label(AMBIGUOUS), NA], np.uint64)

    @cached_property
    def page_size(self) -> int:
        """The page size of the sampled machine, inferred from the alignment of the mappings."""
        edges = int(np.bitwise_or.reduce(self.starts[:-2] | self.ends[:-2]))
        return next((size for size in PAGE_SIZES if edges % size == 0), PAGE_SIZES[-1])

    @cached_property
    def loaded(self) -> tuple[Timeline, list[tuple[int, int]]]:
        """The whole extent of each loaded program and library, including its .bss.

        For each position in the timeline, the list has the position of that binary's code mapping
        in this view, and its load bias.
        """
        ranges, code_mappings = [], []
        for position, mapping in enumerate(self.mappings):
            if mapping.binary and (load := mapping.binary.load(mapping.record)):
                bias, start, end = load
                end = min(page_end(end, self.page_size), NA)
                ranges.append((start, end, mapping.record.time, mapping.identity))
                code_mappings.append((position, bias))
        return Timeline(ranges), code_mappings

    def find(self, addresses: Column, first: Column, last: Column) -> Index:
        """The position of the mapping at each address. See Timeline.find."""
        return self.timeline.find(addresses, first, last)


class MappingHistory:
    """An image's own mappings in time order, on top of those that `parent` had at `forked`.

    Children refer to it, so nothing is ever removed from it. To drop mappings, an image replaces
    its history with a new one.
    """

    def __init__(
        self, own: list[Mapping], parent: "MappingHistory | None" = None, forked: int = 0
    ) -> None:
        self.own, self.parent, self.forked = own, parent, forked
        self.ancestors: int = parent.ancestors + 1 if parent else 0
        self._view: MappingView | None = None

    @property
    def view(self) -> MappingView:
        """The index for look-ups, which is valid until the next mapping is added."""
        if not self._view:
            self._view = MappingView(self._with_inherited() if self.parent else self.own)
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
        """Insert a mapping in time order. It need not be the newest."""
        if self.own and mapping.record.time < self.own[-1].record.time:
            bisect.insort(self.own, mapping, key=_TIME)
        else:
            self.own.append(mapping)
        self._view = None


def _made_by(mappings: list[Mapping], time: int) -> list[Mapping]:
    return mappings[: bisect.bisect(mappings, time, key=_TIME)]


class ImageKey:
    """Identifies an image and its snapshots, as a weak key for the state of higher layers."""


class Image:
    """One address space, which began with a fork or exec at the time `start_time`."""

    def __init__(self, start_time: int, history: MappingHistory | None = None) -> None:
        self.start_time, self.history = start_time, history or MappingHistory([])
        self.key = ImageKey()
        self._size_after_compaction = len(self.history.own)

    @property
    def view(self) -> MappingView:
        """The index for look-ups, which is valid until the next mapping is added."""
        return self.history.view

    def history_for_child(self, time: int) -> MappingHistory:
        """The initial history of a child that is forked at `time`.

        If this image has few mappings of its own, the child copies those and refers to the same
        parent. That keeps chains short, and lets cousins share a look-up.
        """
        history = self.history
        if history.parent and len(history.own) <= MAX_OWN_FOR_SHARING:
            return MappingHistory(_made_by(history.own, time), history.parent, history.forked)
        if history.ancestors >= _MAX_ANCESTORS:
            self.history = MappingHistory([*self.view.mappings])
        return MappingHistory([], self.history, time)

    def frozen(self) -> "Image":
        """A snapshot, which later mappings and evictions do not affect."""
        copy = Image(self.start_time, MappingHistory([*self.view.mappings]))
        copy.key = self.key
        return copy

    def detach_from(self, time: int) -> list[Mapping]:
        """Remove and return the mappings from `time` on.

        They belong to the next image, but their records arrived before that of its exec or fork.
        """
        history = self.history
        at = bisect.bisect_left(history.own, time, key=_TIME)
        if at < len(history.own):
            self.history = MappingHistory(history.own[:at], history.parent, history.forked)
        return history.own[at:]

    def evict_before(self, time: int) -> None:
        """Drop the mappings that were completely hidden by `time`.

        To keep the cost constant for each mapping, this waits until the history has doubled.
        """
        if len(self.history.own) > 2 * self._size_after_compaction + 64:
            view = self.view
            self.history = MappingHistory(
                [view.mappings[at] for at in view.timeline.still_needed(time)]
            )
            self._size_after_compaction = len(self.history.own)
