"""Looking up the addresses of many forked children at once.

A worker process that has not called exec has its parent's programs and libraries, and a few
mappings of its own. A look-up has a fixed cost of about a millisecond, which would add up for a
server with thousands of workers. So such siblings form a ForkGroup, and `lookup.BatchLookup` makes
one look-up for the whole group.
"""

from functools import cached_property
from itertools import compress

import numpy as np

from memtrace.model.perf.records import PROT_EXEC
from memtrace.model.samples import Column, Index, Mask, distinct_values
from memtrace.process.image import MAX_OWN_FOR_SHARING, Image, MappingHistory, MappingView
from memtrace.process.timeline import NONE, SEVERAL, Timeline
from memtrace.symbolize.resolve import is_anonymous_code

ImageRows = tuple[int, Image, Index | slice]  # a pid, its image, and its rows in a batch


class _GroupView(MappingView):
    """The parent's mappings followed by all the children's own.

    `find` searches only the parent's. ForkGroup.find gives the positions of the others.
    """

    def __init__(self, parent: MappingView, own: MappingView) -> None:
        self._parent, self._own = parent, own
        self.mappings, self.timeline = parent.mappings + own.mappings, parent.timeline
        self.starts = np.concatenate([parent.starts[:-2], own.starts])
        self.ends = np.concatenate([parent.ends[:-2], own.ends])
        self.times = np.concatenate([parent.times[:-2], own.times])
        self.identities = np.concatenate([parent.identities[:-2], own.identities])

    def _labels(self) -> Column:
        return np.concatenate([self._parent.names[:-2], self._own.names])

    @cached_property
    def loaded(self) -> tuple[Timeline, list[tuple[int, int]]]:
        return self._parent.loaded


class _GroupImage(Image):
    """Stands in for the images of all the children in a group."""

    def __init__(self, view: MappingView, first_child: Image) -> None:
        super().__init__(first_child.start_time)
        self.key, self._view = first_child.key, view

    @property
    def view(self) -> MappingView:
        return self._view


def _own_mappings(members: list[ImageRows]) -> tuple[MappingView, Index]:
    """The members' own mappings in time order, and the index of the member that has each."""
    owned = [
        (mapping, index)
        for index, (_, image, _) in enumerate(members)
        for mapping in image.history.own
    ]
    owned.sort(key=lambda pair: pair[0].record.time)
    return MappingView([mapping for mapping, _ in owned]), np.array(
        [index for _, index in owned], np.intp
    )


class ForkGroup:
    """Children of one parent that share a look-up.

    `rows` are the rows of all of them in the batch, and `forked` is the time of each row's fork.
    """

    def __init__(self, parent: MappingView, members: list[ImageRows]) -> None:
        self._parent = parent
        self._own, self._member_of_mapping = _own_mappings(members)
        self.pid, first_child, _ = members[0]
        self.image = _GroupImage(_GroupView(parent, self._own), first_child)
        pieces = [rows for _, _, rows in members if not isinstance(rows, slice)]
        self.rows: Index = np.concatenate(pieces)
        self._member_of_row = np.repeat(np.arange(len(members)), list(map(len, pieces)))
        forks = np.array([image.history.forked for _, image, _ in members], np.uint64)
        self.forked: Column = forks[self._member_of_row]

    @cached_property
    def _edges(self) -> Column:
        return distinct_values(np.concatenate([self._own.starts, self._own.ends]))

    def _member_keys(self, members: Index, addresses: Column) -> Column:
        """Map (member, address) pairs to integers, so that one Timeline serves all members.

        Each member gets a separate range of integers, in which the order of its addresses is kept.
        """
        segments = self._edges.searchsorted(addresses, side="right")
        numbers: Column = (members * (len(self._edges) + 1) + segments).astype(np.uint64)
        return numbers

    @cached_property
    def _own_timeline(self) -> Timeline:
        own = self._own
        starts, ends = (
            self._member_keys(self._member_of_mapping, edge[:-2]) for edge in (own.starts, own.ends)
        )
        return Timeline(np.stack([starts, ends, own.times[:-2], own.identities[:-2]], axis=1))

    def find(self, addresses: Column, first: Column, last: Column) -> Index:
        """Like MappingView.find in each row's own image, but gives positions in `image.view`."""
        inherited = self._parent.find(addresses, self.forked, self.forked)
        if not self._own.mappings:
            return inherited
        keys = self._member_keys(self._member_of_row, addresses)
        is_instant = np.array_equal(first, last)
        own = self._own_timeline.find(keys, last if is_instant else first, last)
        found = np.where(own >= 0, own + len(self._parent.mappings), own)
        if not is_instant:
            was_inherited = (self._own_timeline.find(keys, first, first) == NONE) & (
                inherited != NONE
            )
            differs = self._own.identities[own] != self._parent.identities[inherited]
            found[was_inherited & differs] = SEVERAL
        return np.where(own == NONE, inherited, found)


def _binary_extents(parent: MappingView) -> tuple[Column, Column] | None:
    """The sorted starts of the mappings of binaries, and the running maximum of their ends.

    Returns None if the parent has JIT code, whose names depend on the process and the time.
    """
    code = [mapping for mapping in parent.mappings if mapping.record.prot & PROT_EXEC]
    if any(is_anonymous_code(mapping) or mapping.record.path.endswith(".dump") for mapping in code):
        return None
    paths = {mapping.record.path for mapping in code}
    chosen = [
        index for index, mapping in enumerate(parent.mappings) if mapping.record.path in paths
    ]
    order = np.argsort(parent.starts[chosen])
    return parent.starts[chosen][order], np.maximum.accumulate(parent.ends[chosen][order])


def _can_share_lookup(parent: MappingView, members: list[ImageRows]) -> Mask:
    """Which members have mapped no code, and nothing on top of their parent's binaries."""
    if (files := _binary_extents(parent)) is None:
        return np.zeros(len(members), bool)
    starts, max_ends = files[0], np.append(np.uint64(0), files[1])
    own, member_of_mapping = _own_mappings(members)
    overlaps = max_ends[starts.searchsorted(own.ends[:-2])] > own.starts[:-2]
    is_code = np.array([mapping.record.prot & PROT_EXEC for mapping in own.mappings], bool)
    can_share = np.ones(len(members), bool)
    can_share[member_of_mapping[overlaps | is_code]] = False
    return can_share


def find_fork_groups(members: list[ImageRows]) -> tuple[list[ForkGroup], list[ImageRows]]:
    """Split the images of a batch into fork groups, and the images that are in no group."""
    by_parent: dict[MappingHistory | None, list[ImageRows]] = {}
    for member in members:
        history = member[1].history
        parent = history.parent if len(history.own) <= MAX_OWN_FOR_SHARING else None
        by_parent.setdefault(parent, []).append(member)
    fork_groups, others = [], []
    for parent, children in by_parent.items():
        if not parent or len(children) == 1:
            others += children
            continue
        can_share = _can_share_lookup(parent.view, children)
        others += compress(children, ~can_share)
        if can_share.any():
            fork_groups.append(ForkGroup(parent.view, [*compress(children, can_share)]))
    return fork_groups, others
