"""Summing the rows of `Samples` by key: `group` for one batch, `Tally` for a whole run."""

from collections.abc import Sequence

import numpy as np

from memtrace.model.groupby import GroupBy, varies
from memtrace.model.samples import NA, Column, Index, Samples, constant, is_constant
from memtrace.model.text import LABELS

MAX_ROWS = 2_000_000
MAX_TIMER_ROWS = 100_000  # Beyond this, nearly every further row holds a single sample.
_MIN_PENDING_ROWS = 1 << 16
_BATCH_OVERHEAD_ROWS = 64  # The fixed cost of holding a batch, expressed in rows.
_TIME_SPAN = {"since": np.minimum, "until": np.maximum}  # the columns that `with_span` adds


def _sum_groups(samples: Samples, keys: Sequence[str], grouped: GroupBy) -> Samples:
    result = Samples({})
    for name in (*keys, *samples.measures):
        column, is_key = samples[name], name not in samples.measures
        if is_constant(column) and (is_key or column[0] == 0):
            result[name] = constant(column[0], len(grouped))
        else:
            result[name] = column[grouped.first_rows] if is_key else grouped.sum(column)
    for name, operation in _TIME_SPAN.items():
        if name in samples:
            result[name] = grouped.reduce(operation, samples[name])
    return result


def group(samples: Samples, keys: Sequence[str]) -> Samples:
    """Sum the measures, giving one row per distinct combination of `keys`, in arbitrary order."""
    kept = (*keys, *(name for name in _TIME_SPAN if name in samples))
    samples = samples.select(kept)
    if not len(samples):
        return samples
    varying = [key for key in keys if varies(samples[key])]
    for key in set(keys).difference(varying):
        samples[key] = constant(samples[key][0], len(samples))
    # Consecutive rows often have equal keys, and merging those first leaves less to sort.
    runs = GroupBy(constant(0, len(samples)), *map(samples.get, varying), method="adjacent")
    if not varying or len(runs) < len(samples) // 2:
        samples = _sum_groups(samples, keys, runs)
    if not varying:
        return samples
    return _sum_groups(samples, keys, GroupBy(*map(samples.get, varying), method="hash"))


def with_span(samples: Samples) -> Samples:
    """Add the columns `since` and `until`: the times of each row's first and last sample.

    `group` keeps them up to date as it merges rows.
    """
    first = samples["time"]
    return Samples(
        samples.columns | {"since": first, "until": samples.columns.get("last_time", first)}
    )


class Accumulator:
    """Sums a stream of batches by `keys`, with no limit on the number of rows.

    Each batch is aggregated on arrival and queued. The queue is merged into `merged` only once it
    is half as large, which keeps the total work linear in the number of rows.
    """

    def __init__(self, keys: Sequence[str]) -> None:
        self.keys, self.merged = keys, Samples.empty(keys)
        self._pending: list[Samples] = []
        self._pending_rows = 0

    def add(self, samples: Samples) -> bool:
        """Queue a batch, and return whether it is time to call `merge`."""
        if len(samples):
            self._pending.append(group(samples, self.keys))
            self._pending_rows += len(self._pending[-1]) + _BATCH_OVERHEAD_ROWS
        return self._pending_rows > max(len(self.merged) // 2, _MIN_PENDING_ROWS)

    def merge(self) -> Samples:
        """Merge the queued batches, and return all the rows."""
        if self._pending:
            has_one_part = len(self._pending) == 1 and not len(self.merged)
            self.merged = Samples.concatenate([self.merged, *self._pending])
            self._pending, self._pending_rows = [], 0  # This frees them before the sort.
            if not has_one_part:
                self.merged = group(self.merged, self.keys)
        return self.merged

    def rekey(self, **columns: Column) -> None:
        """Replace key columns of `merged`, as with coarser ones, and aggregate it again."""
        self.merged = group(Samples(self.merged.columns | columns), self.keys)


def _alphabetical(labels: Column) -> Index:
    """The rank of each label by its text. Unlike its code, that is the same in every run."""
    codes, inverse = np.unique(labels, return_inverse=True)
    texts = [LABELS[code] for code in codes.tolist()]
    return np.argsort(np.argsort(texts))[inverse]


class Tally:
    """Sums a run's batches by `event` and `keys`, in bounded memory.

    Beyond `max_rows`, the rows with the fewest samples are folded into one overflow row per event,
    which has `other` set to 1 and N/A keys. A key that reappears after that starts again from 0.
    """

    def __init__(self, keys: Sequence[str], max_rows: int = MAX_ROWS) -> None:
        self._sums = Accumulator(tuple(dict.fromkeys(("event", *keys))))
        self._max_rows = max_rows
        self._overflow = Samples.empty(["event"])

    def add(self, samples: Samples) -> None:
        """Add a batch."""
        if self._sums.add(samples):
            self._merge()

    def _merge(self) -> None:
        rows = self._sums.merge()
        if (excess := len(rows) - self._max_rows) > 0:
            order = np.lexsort((-_alphabetical(rows["event"]), rows["weight"], rows["samples"]))
            rarest = rows.select(["event"]).take(order[:excess])
            self._overflow = group(Samples.concatenate([self._overflow, rarest]), ["event"])
            self._sums.merged = rows.take(order[excess:])

    def rows(self) -> Samples:
        """The sums so far, in arbitrary order."""
        self._merge()
        parts = [
            Samples(part.columns | {"other": constant(is_overflow, len(part))})
            for is_overflow, part in enumerate((self._sums.merged, self._overflow))
        ]
        return Samples.concatenate(parts)


def overhead(rows: Samples, weighted: bool) -> Column:
    """The quantity behind perf's Overhead column: the weight if `weighted`, or else the period.

    As in perf, a sample without a weight counts as a weight of 1.
    """
    return (
        rows["weight"] + rows["samples"] - rows["weighted_samples"] if weighted else rows["period"]
    )


def ranked(rows: Samples, keys: Sequence[str], amounts: Column, top: int = 0) -> Samples:
    """The `top` rows of one event (0 for all) by descending `amounts`. Ties are sorted by `keys`.

    The overflow row always comes last.
    """
    scores = np.where(rows["other"] == 1, np.uint64(NA), ~amounts - np.uint64(1))
    if 0 < top < len(rows):
        chosen = np.flatnonzero(scores <= np.partition(scores, top - 1)[top - 1])
        rows, scores = rows.take(chosen), scores[chosen]
    ties = [rows[key] for key in reversed(keys) if not is_constant(rows[key])]
    return rows.take(np.lexsort((*ties, scores))[: top or None])
