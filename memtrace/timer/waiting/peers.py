"""Statistics over each sample's peers, such as the samples of the same instruction.

The estimate works on columns with a row for each sample, in which NaN means "not measured".
"""

import numpy as np

from memtrace.model.groupby import Array, GroupBy
from memtrace.model.samples import Mask
from memtrace.timer.waiting.words import Floats


class Peers:
    """Groups samples by some columns. Each result is broadcast back, to a row for each sample."""

    def __init__(self, *columns: Array) -> None:
        self._groups = GroupBy(*columns)
        self.ids = self._groups.ids
        self.is_first: Mask = self._groups.first_rows[self.ids] == np.arange(len(self.ids))
        self.size = self._groups.sizes[self.ids]

    def sum(self, values: Array, of: Array | None = None) -> Floats:
        """The sum, without NaN. With `of`, each value counts for the group of that other row."""
        ids = self.ids if of is None else self.ids[of]
        known = np.where(np.isnan(values), 0, values) if values.dtype.kind == "f" else values
        return np.bincount(ids, known, len(self._groups)).astype(np.float64)[self.ids]

    def count(self, values: Floats, of: Array | None = None) -> Floats:
        """The number of values that are not NaN."""
        return self.sum(~np.isnan(values), of)

    def mean(self, values: Floats, of: Array | None = None) -> Floats:
        """The mean of the values that are not NaN, or NaN if there are none."""
        return self.sum(values, of) / self.count(values, of)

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
