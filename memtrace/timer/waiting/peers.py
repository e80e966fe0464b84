"""Statistics over each sample's peers, such as the samples of the same instruction.

The estimate works on columns with a row for each sample, in which NaN means "not measured".
"""

from functools import cached_property

import numpy as np

from memtrace.model.groupby import Array, GroupBy
from memtrace.model.samples import Mask
from memtrace.timer.waiting.words import Floats


class Peers:
    """Groups samples by integer columns. Each result is broadcast, to a row for each sample."""

    def __init__(self, *columns: Array) -> None:
        self._groups = GroupBy(*columns, method="hash")
        self.ids = self._groups.ids

    @cached_property
    def is_first(self) -> Mask:
        """True for exactly one sample of each group."""
        is_first = np.zeros(len(self.ids), bool)
        is_first[self._groups.first_rows] = True
        return is_first

    @cached_property
    def size(self) -> Array:
        """The number of samples in the group."""
        return self._groups.sizes[self.ids]

    def _sums(self, values: Array, of: Array | None) -> Floats:
        """The sum for each group."""
        ids = self.ids if of is None else self.ids[of]
        known = np.where(np.isnan(values), 0, values) if values.dtype.kind == "f" else values
        return np.bincount(ids, known, len(self._groups)).astype(np.float64, copy=False)

    def sum(self, values: Array, of: Array | None = None) -> Floats:
        """The sum, without NaN. With `of`, each value counts for the group of that other row."""
        return self._sums(values, of)[self.ids]

    def count(self, values: Floats, of: Array | None = None) -> Floats:
        """The number of values that are not NaN."""
        return self.sum(~np.isnan(values), of)

    def mean(self, values: Floats, of: Array | None = None) -> Floats:
        """The mean of the values that are not NaN, or NaN if there are none."""
        return (self._sums(values, of) / self._sums(~np.isnan(values), of))[self.ids]

    def quantile(self, values: Floats, fraction: float) -> Floats:
        """A quantile of the values that are not NaN."""
        return self._groups.quantile(values, fraction)[self.ids]

    def last(self, values: Array, is_known: Mask) -> Array:
        """The last known value. In a group that has none, each sample keeps its own."""
        rows = np.where(is_known, np.arange(len(values)), -1)
        latest = self._groups.reduce(np.maximum, rows)[self.ids]
        return np.where(latest < 0, values, values[latest])


def only(chosen: Mask, values: Array) -> Floats:
    """The chosen values, and NaN for the others."""
    return np.where(chosen, values, np.nan)
