"""Finds which of many overlapping address ranges was the newest at an address and a time.

This is the core of looking up a mapping, for a whole column of addresses at once. Ranges are
numbered by their position in time order. An epoch is the number of ranges that existed at some
time, so the answer is the highest position below the epoch whose range holds the address.
"""

import bisect
from collections.abc import Sequence
from functools import cached_property
from operator import itemgetter

import numpy as np

from memtrace.model.samples import Column, Index, Mask, distinct_values

# Special results of `find`: no range held the address, or different ones did during the row.
NONE, SEVERAL = -1, -2
FEW_PAIRS = 4096  # up to this many (address, range) pairs are simply all compared
_FEW_RANGES = 256  # the least distance between two checkpoints
_EPOCH = itemgetter(0)


class _SegmentTree:
    """A segment tree over the ranges, stored as one sorted array of (node, position) entries.

    The ends of the ranges cut the address space into segments, which are the leaves. Each range is
    stored at the few nodes that together cover its segments. A query does a binary search at each
    node above its leaf. So a look-up takes logarithmic time even if a heap grew a million times, or
    one address was mapped a million times.
    """

    def __init__(self, starts: Column, ends: Column, identities: Column) -> None:
        self._edges = distinct_values(np.concatenate([starts, ends]))
        self._identities = identities
        self._stride = len(starts) + 1
        self._height = len(self._edges).bit_length()
        low, high = (self._segment(bound) + (1 << self._height) for bound in (starts, ends))
        position = np.arange(len(starts))
        entries = [np.array([-1])]
        while (unfinished := low < high).any():
            low, high, position = low[unfinished], high[unfinished], position[unfinished]
            entries.append((low * self._stride + position)[low & 1 == 1])
            entries.append(((high - 1) * self._stride + position)[high & 1 == 1])
            low, high = low + 1 >> 1, high >> 1
        self._entries = np.sort(np.concatenate(entries))  # by node, then by position

    def _segment(self, addresses: Column) -> Index:
        return np.searchsorted(self._edges, addresses, side="right")

    def _nodes(self, segment: Index) -> Index:
        """For each segment, a column with the lowest possible entry of each node above it."""
        leaves = segment + (1 << self._height)
        nodes: Index = (leaves >> np.arange(self._height + 1)[:, None]) * self._stride
        return nodes

    def _search(self, segment: Index, epoch: Index | int) -> Index:
        """The position of the newest range over each segment at each epoch, or NONE."""
        nodes = self._nodes(segment)
        before = self._entries[np.searchsorted(self._entries, nodes + epoch) - 1]
        found: Index = np.maximum((before - nodes).max(axis=0), NONE)
        return found

    def _search_distinct(self, segment: Index, epoch: Index) -> Index:
        """Like `_search`, but each distinct (segment, epoch) pair is searched only once."""
        width, earliest = len(self._edges) + 1, int(epoch.min())
        queries = (epoch - earliest) * width + segment
        possible = (int(epoch.max()) - earliest + 1) * width
        if possible <= len(queries):
            distinct = np.arange(possible)
        else:
            distinct, queries = np.unique(queries, return_inverse=True)
        found: Index = self._search(distinct % width, distinct // width + earliest)[queries]
        return found

    def _changed_between(self, segment: Index, first: Index, last: Index, final: Index) -> Mask:
        """Whether a range with another identity than `final` was visible between two epochs."""
        identity, initial = self._identities[final], self._search_distinct(segment, first)
        entry_identities = self._identities[self._entries % self._stride]
        identity_changes = np.cumsum(
            np.append(False, entry_identities[1:] != entry_identities[:-1])
        )
        nodes = self._nodes(segment)
        begin, end = (np.searchsorted(self._entries, nodes + epoch) for epoch in (first, last))
        mixed = identity_changes[np.minimum(begin, end - 1)] != identity_changes[end - 1]
        between = ((begin < end) & (mixed | (entry_identities[end - 1] != identity))).any(axis=0)
        changed: Mask = between | ((initial != NONE) & (self._identities[initial] != identity))
        return changed

    def find(self, addresses: Column, initial: Index, final: Index) -> Index:
        segment = self._segment(addresses)
        found = self._search_distinct(segment, final)
        if len(rows := np.flatnonzero(initial != final)):
            changed = self._changed_between(segment[rows], initial[rows], final[rows], found[rows])
            found[rows[changed]] = SEVERAL
        return found

    def visible(self, epoch: int) -> list[int]:
        """The positions of the ranges that are not completely hidden at `epoch`."""
        found = distinct_values(self._search(np.arange(len(self._edges)), epoch))
        positions: list[int] = found[found != NONE].tolist()
        return positions


class Timeline:
    """Address ranges in time order, each of which hides the older ones where they overlap."""

    def __init__(self, ranges: Sequence[tuple[int, int, int, int]] | Column) -> None:
        """Each range is (start, end, time, identity). Ranges with one identity are equivalent."""
        columns = np.array(ranges, np.uint64).reshape(-1, 4).T.copy()
        self._starts, self._ends, self._times, identities = columns
        self._identities = np.append(identities, np.uint64(0))  # so that NONE is a valid index
        self._checkpoints: list[tuple[int, Index]] = [(0, np.empty(0, np.intp))]  # see `as_of`

    @cached_property
    def _tree(self) -> _SegmentTree:
        return _SegmentTree(self._starts, self._ends, self._identities)

    def epoch(self, times: Column) -> Index:
        """The number of ranges that existed at each time."""
        earliest, latest = np.searchsorted(self._times, [times.min(), times.max()], side="right")
        if earliest == latest:
            return np.broadcast_to(earliest, times.shape)
        return np.searchsorted(self._times, times, side="right")

    def _compare_all(self, addresses: Column, first: Column, last: Column) -> Index:
        """`find` by brute force, for a short-lived process that is not worth a tree."""
        at, ranks = addresses[:, None], np.arange(1, len(self._times) + 1)
        holds = (at >= self._starts) & (at < self._ends) & (self._times <= last[:, None])
        held = np.where(holds, ranks, 0)
        found: Index = held.max(axis=1, initial=0) - 1
        if first is not last:
            held_at_first = np.where(self._times <= first[:, None], held, 0)
            initial = held_at_first.max(axis=1, initial=1, keepdims=True)
            differs = self._identities[:-1] != self._identities[found, None]
            found[((held >= initial) & differs).any(axis=1)] = SEVERAL
        return found

    def find(self, addresses: Column, first: Column, last: Column) -> Index:
        """The position of the range that held each address from time `first` to `last`.

        It is NONE if no range did, and SEVERAL if ranges of different identities did.
        """
        if len(addresses) * len(self._times) <= FEW_PAIRS:
            return self._compare_all(addresses, first, last)
        final = self.epoch(last)
        return self._tree.find(addresses, final if first is last else self.epoch(first), final)

    def still_needed(self, time: int) -> list[int]:
        """The positions of the ranges that `find` can return for `time` or later."""
        epoch = int(np.searchsorted(self._times, np.uint64(time), side="right"))
        return [*self._tree.visible(epoch), *range(epoch, len(self._times))]

    def as_of(self, time: int) -> list[int]:
        """The positions of the ranges visible at `time`, along with a few hidden ones.

        Each forked child asks for the time of its own fork. So the visible ranges are cached at
        checkpoints, each computed from the one before, and the answer is a checkpoint together with
        the ranges added since.
        """
        epoch = int(np.searchsorted(self._times, np.uint64(time), side="right"))
        latest, visible = self._checkpoints[-1]
        while (next_epoch := latest + max(len(visible), _FEW_RANGES)) <= epoch:
            known = np.concatenate([visible, np.arange(latest, next_epoch)])
            tree = _SegmentTree(self._starts[known], self._ends[known], self._identities[known])
            latest, visible = next_epoch, known[tree.visible(len(known))]
            self._checkpoints.append((latest, visible))
        latest, visible = self._checkpoints[bisect.bisect(self._checkpoints, epoch, key=_EPOCH) - 1]
        return [*visible.tolist(), *range(latest, epoch)]
