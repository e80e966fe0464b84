"""Samples: a batch of numpy columns, with a count and a weight per row."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from memtrace.model.groupby import groups as groups  # TEMPORARY
from memtrace.model.groupby import within as within  # TEMPORARY

Column = NDArray[np.uint64]
Mask = NDArray[np.bool_]
Index = NDArray[np.intp]
Floats = NDArray[np.float64]
Number = TypeVar("Number", bound=np.generic)

NA = (1 << 64) - 1  # "not available", in every column and in BPF

# The columns that add up when rows merge. `weight` is the sum over `weighted_samples`, which
# leaves out samples with no weight or a weight of 0. These are never NA.
MEASURES = ("samples", "period", "weight", "weighted_samples")
# Those that only some runs have. They add up in the same way, and count as 0 where they are absent.
OPTIONAL_MEASURES = (
    "wait_ns",  # CPU time that would go if the data were in the first-level cache
    "wait_error_ns",
    "tlb_wait_ns",  # and that which would go if they were on 2M pages
    "tlb_error_ns",
    "probe_ns",  # the sum of the latencies of the `probed_samples`
    "probed_samples",
    "cpu_ns",  # all the CPU time that the samples' threads spent since their samples before
)


def constant(value: int, length: int) -> Column:
    """A read-only column of one value, which takes no memory."""
    return np.ndarray((length,), np.uint64, np.uint64(value).tobytes(), strides=(0,))


def distinct_values(values: NDArray[Number]) -> NDArray[Number]:
    """In order. A plain np.unique is slower, and spends 10 ms on importing numpy.ma."""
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
    """Equally long uint64 columns, named as in the field table, and always the MEASURES.

    A row is one sample, or several that were counted together. In the second case `time` is
    that of the first and `last_time` that of the last. Columns may be read-only or shared with
    other batches: replace them, never write into them.
    """

    def __init__(self, columns: dict[str, Column]) -> None:
        self.columns = columns

    @classmethod
    def single(cls, columns: dict[str, Column], length: int) -> "Samples":
        """Rows of one sample each; the measures follow from `period` and `local_weight`."""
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
        """No rows."""
        return cls({name: constant(0, 0) for name in (*names, *MEASURES)})

    @classmethod
    def concatenate(cls, batches: Sequence["Samples"]) -> "Samples":
        """The rows of all `batches`. A column that one of them lacks is NA in its rows."""
        names = dict.fromkeys(name for batch in batches for name in batch.columns)
        filled = [batch for batch in batches if len(batch)]
        if not filled:
            return cls.empty(names)
        return cls({name: _join([batch.get(name) for batch in filled]) for name in names})

    def __len__(self) -> int:
        return len(self.columns["samples"])

    def __contains__(self, name: str) -> bool:
        return name in self.columns

    def __getitem__(self, name: str) -> Column:
        """A column. Asking rows for one that they lack is a bug, and raises KeyError."""
        return self.columns[name] if len(self) else self.get(name)

    def get(self, name: str) -> Column:
        """A column that the batch may well lack: it is then all NA, or all 0 for a measure."""
        if name in self.columns:
            return self.columns[name]
        return constant(0 if name in OPTIONAL_MEASURES else NA, len(self))

    @property
    def measures(self) -> tuple[str, ...]:
        """The names of the columns that add up."""
        return (*MEASURES, *(name for name in OPTIONAL_MEASURES if name in self.columns))

    def __setitem__(self, name: str, column: Column) -> None:
        self.columns[name] = column

    def take(self, rows: Mask | Index | slice) -> "Samples":
        """The chosen rows."""
        length = len(self.columns["samples"][rows])
        return Samples(
            {
                name: constant(column[0], length) if is_constant(column) else column[rows]
                for name, column in self.columns.items()
            }
        )

    def select(self, names: Iterable[str]) -> "Samples":
        """The chosen columns and the measures."""
        return Samples({name: self[name] for name in (*names, *self.measures)})

    def total(self, measure: str = "samples") -> int:
        """The sum of a measure."""
        return int(self[measure].sum())


def is_constant(column: Column) -> bool:
    """Whether `column` has rows and was made by `constant`."""
    return len(column) > 0 and column.strides == (0,)


def _join(pieces: list[Column]) -> Column:
    if all(is_constant(piece) and piece[0] == pieces[0][0] for piece in pieces):
        return constant(pieces[0][0], sum(map(len, pieces)))
    return np.concatenate(pieces) if len(pieces) > 1 else pieces[0]
