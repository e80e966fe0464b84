"""`Samples`, the batch of numpy columns that flows from every source to every report.

Python never loops over samples. Code works on whole columns, or once per distinct value.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

Column = NDArray[np.uint64]
Mask = NDArray[np.bool_]
Index = NDArray[np.intp]
Floats = NDArray[np.float64]
Number = TypeVar("Number", bound=np.generic)

NA = (1 << 64) - 1  # "not available", in every column and in BPF

# Measures are the columns that are summed when rows are merged. They are never NA. `weight` is the
# total weight of the `weighted_samples`, which are the samples that have a nonzero weight.
MEASURES = ("samples", "period", "weight", "weighted_samples")
# These measures exist only in runs with probes. Where they are absent, they count as 0.
OPTIONAL_MEASURES = (
    "wait_ns",  # the CPU time that would be saved if the data were in the L1 cache
    "wait_error_ns",
    "tlb_wait_ns",  # the CPU time that would be saved if the data were on 2M pages
    "tlb_error_ns",
    "probe_ns",  # the sum of the latencies of the `probed_samples`
    "probed_samples",
    "cpu_ns",  # the CPU time of each sample's thread since that thread's previous sample
)


def constant(value: int, length: int) -> Column:
    """A read-only column that repeats one value. Its stride is 0, so it takes no memory."""
    return np.ndarray((length,), np.uint64, np.uint64(value).tobytes(), strides=(0,))


def distinct_values(values: NDArray[Number]) -> NDArray[Number]:
    """The sorted distinct values. np.unique is slower, and takes 10 ms to import numpy.ma."""
    ordered = np.sort(values)
    return np.concatenate([ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]]])


def map_distinct(column: Column, function: Callable[[int], int]) -> Column:
    """Apply `function` once to each distinct value. NA stays NA."""
    if len(column) and (column == column[0]).all():
        return constant(NA if column[0] == NA else function(int(column[0])), len(column))
    values, inverse = np.unique(column, return_inverse=True)
    results = [NA if value == NA else function(value) for value in values.tolist()]
    return np.array(results, dtype=np.uint64)[inverse]


class Samples:
    """uint64 columns of equal length, named as in the field table, and always the MEASURES.

    A row is either one sample or several that were counted together. In the second case, `time` is
    that of the first sample and `last_time` that of the last. Columns may be read-only or shared
    with other batches, so replace them instead of writing into them.
    """

    def __init__(self, columns: dict[str, Column]) -> None:
        self.columns = columns

    @classmethod
    def single(cls, columns: dict[str, Column], length: int) -> "Samples":
        """Make rows of one sample each, deriving the measures from `period` and `local_weight`."""
        samples = cls({"period": constant(1, length), **columns, "samples": constant(1, length)})
        if "local_weight" in columns:
            known = columns["local_weight"] != NA
            samples["weight"] = np.where(known, columns["local_weight"], np.uint64(0))
            samples["weighted_samples"] = known.astype(np.uint64)
        else:
            samples["weight"] = samples["weighted_samples"] = constant(0, length)
        return samples

    @classmethod
    def empty(cls, names: Iterable[str] = ()) -> "Samples":
        """Make a batch that has these columns and no rows."""
        return cls({name: constant(0, 0) for name in (*names, *MEASURES)})

    @classmethod
    def concatenate(cls, batches: Sequence["Samples"]) -> "Samples":
        """The rows of all `batches`. A column that one of them lacks is NA in its rows."""
        names = dict.fromkeys(name for batch in batches for name in batch.columns)
        nonempty = [batch for batch in batches if len(batch)]
        if not nonempty:
            return cls.empty(names)
        return cls(
            {name: _concatenate_columns([batch.get(name) for batch in nonempty]) for name in names}
        )

    def __len__(self) -> int:
        return len(self.columns["samples"])

    def __contains__(self, name: str) -> bool:
        return name in self.columns

    def __getitem__(self, name: str) -> Column:
        """Return a column. If a batch with rows lacks it, that is a bug and raises KeyError."""
        return self.columns[name] if len(self) else self.get(name)

    def get(self, name: str) -> Column:
        """Return a column that may be absent. It is then all NA, or all 0 for a measure."""
        if name in self.columns:
            return self.columns[name]
        return constant(0 if name in OPTIONAL_MEASURES else NA, len(self))

    @property
    def measures(self) -> tuple[str, ...]:
        """The names of the measures that this batch has."""
        return (*MEASURES, *(name for name in OPTIONAL_MEASURES if name in self.columns))

    def __setitem__(self, name: str, column: Column) -> None:
        self.columns[name] = column

    def take(self, rows: Mask | Index | slice) -> "Samples":
        """A new batch with only the chosen rows."""
        length = len(self.columns["samples"][rows])
        return Samples(
            {
                name: constant(column[0], length) if is_constant(column) else column[rows]
                for name, column in self.columns.items()
            }
        )

    def select(self, names: Iterable[str]) -> "Samples":
        """A new batch with only the chosen columns and the measures."""
        return Samples({name: self[name] for name in (*names, *self.measures)})

    def total(self, measure: str = "samples") -> int:
        """The sum of a measure."""
        return int(self[measure].sum())


def is_constant(column: Column) -> bool:
    """Whether `column` has rows and was made by `constant`."""
    return len(column) > 0 and column.strides == (0,)


def _concatenate_columns(pieces: list[Column]) -> Column:
    if all(is_constant(piece) and piece[0] == pieces[0][0] for piece in pieces):
        return constant(pieces[0][0], sum(map(len, pieces)))
    return np.concatenate(pieces) if len(pieces) > 1 else pieces[0]
