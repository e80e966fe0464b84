"""Group-by over numpy columns: the one helper for "for each distinct key".

`GroupBy` works on plain arrays, much as pandas' `groupby` does. To sum the measures of a whole
`Samples` batch by key, use `group` in analysis/tally.py, which is built on it.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
_Index = NDArray[np.intp]

_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def varies(column: Array) -> bool:
    """Whether a column holds more than one value. A broadcast constant is not scanned."""
    return len(column) > 1 and column.strides != (0,) and bool((column != column[0]).any())


def _hash(keys: Sequence[Array]) -> Array:
    digest: Array = keys[0].astype(np.uint64, copy=False)
    for key in keys[1:]:
        digest = digest * _HASH_MULTIPLIER
        digest = (digest ^ digest >> 29) * _HASH_MULTIPLIER + key.astype(np.uint64, copy=False)
    return digest


class GroupBy:
    """Partitions rows by the values of one or more key columns of equal length.

    Each reduction returns one value per group. Index it with `ids` to get one per row.

    `method` chooses how the groups are found:
    - "sort": groups are in ascending key order, and rows keep their order within a group.
    - "hash": faster, for integer keys, but groups and their rows are in arbitrary order.
    - "adjacent": only consecutive rows with equal keys form a group, as in `itertools.groupby`.
    """

    def __init__(self, *keys: Array, method: Literal["sort", "hash", "adjacent"] = "sort") -> None:
        self._keys, self._length = keys, len(keys[0])
        varying = [key for key in keys if varies(key)]
        self._order: _Index | slice = slice(None)  # the permutation that makes groups contiguous
        if varying and method != "adjacent":
            self._order = (
                np.lexsort(varying[::-1]) if method == "sort" else np.argsort(_hash(varying))
            )
        # Boundaries come from the keys themselves, so a hash collision cannot merge two groups.
        is_start = np.zeros(self._length, bool)
        is_start[:1] = True
        for key in varying:
            ordered = key[self._order]
            is_start[1:] |= ordered[1:] != ordered[:-1]
        self._starts = np.flatnonzero(is_start)

    def __len__(self) -> int:
        return len(self._starts)

    @cached_property
    def first_rows(self) -> _Index:
        """The index of each group's first row."""
        return self._starts if isinstance(self._order, slice) else self._order[self._starts]

    @property
    def keys(self) -> list[Array]:
        """For each key column, its value in each group."""
        return [key[self.first_rows] for key in self._keys]

    @cached_property
    def sizes(self) -> _Index:
        """The number of rows in each group."""
        return np.concatenate((self._starts[1:], [self._length])) - self._starts

    @cached_property
    def ids(self) -> _Index:
        """The group number of each row."""
        ids = np.empty(self._length, np.intp)
        ids[self._order] = np.repeat(np.arange(len(self)), self.sizes)
        return ids

    def rows(self) -> Iterator[_Index | slice]:
        """The rows of each group. A single group is a slice, so that indexing copies nothing."""
        if len(self) == 1:
            yield slice(None)
            return
        order = np.arange(self._length) if isinstance(self._order, slice) else self._order
        for begin, end in pairwise([*self._starts.tolist(), self._length]):
            yield order[begin:end]

    def reduce(self, operation: np.ufunc, values: Array) -> Array:
        """Reduce each group with a binary ufunc, such as `np.maximum`."""
        reduced: Array = operation.reduceat(values[self._order], self._starts)
        return reduced

    def sum(self, values: Array) -> Array:
        """Sum each group. Integers stay exact, and booleans are counted."""
        return self.reduce(np.add, values)

    def mean(self, values: Array) -> Array:
        """The mean of each group, ignoring NaN. It is NaN for a group with no other value."""
        with np.errstate(invalid="ignore"):
            means: Array = self.sum(np.nan_to_num(values)) / self.sum(~np.isnan(values))
        return means

    def quantile(self, values: Array, fraction: float) -> Array:
        """A quantile of each group, ignoring NaN. Between two values it takes the lower."""
        ranks = (fraction * np.maximum(self.sum(~np.isnan(values)) - 1, 0)).astype(np.intp)
        by_value = np.argsort(values)
        # numpy sorts small integers by radix, so this is several times faster than np.lexsort.
        ids = self.ids[by_value].astype(np.min_scalar_type(len(self)))
        quantiles: Array = values[by_value[np.argsort(ids, kind="stable")[self._starts + ranks]]]
        return quantiles

    def median(self, values: Array) -> Array:
        """The lower median of each group, ignoring NaN."""
        return self.quantile(values, 0.5)


def groups(column: Array) -> Iterator[tuple[int, _Index | slice]]:
    """Yield each distinct value of one column, in ascending order, with the rows that hold it."""
    if len(column) and not varies(column):  # This is the usual case, as with a column of pids.
        return iter([(int(column[0]), slice(None))])
    grouped = GroupBy(column)
    return zip(grouped.keys[0].tolist(), grouped.rows(), strict=True)


def within(rows: _Index | slice, chosen: _Index | slice) -> _Index | slice:
    """Compose two row selections from `groups`: `chosen` selects from among `rows`."""
    return chosen if isinstance(rows, slice) else rows[chosen]
