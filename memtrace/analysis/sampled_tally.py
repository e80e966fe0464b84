"""`SampledTally`, a table of a run's samples that stays small by keeping a random part of them.

A `Tally` that is full folds its rarest rows together. That suits a ranking, but not an analysis of
addresses, where nearly every row is rare. This table instead keeps each sample with a probability
that is proportional to the time it stands for, and scales the survivors' times up by the inverse
(the Horvitz-Thompson estimator). The result looks like a run at one constant, lower rate.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from memtrace.analysis.tally import group
from memtrace.model.samples import Floats, Samples, constant
from memtrace.model.sources import Source

MAX_ROWS = 40_000
_FILL_AFTER_THINNING = 0.7  # of the cap
_BATCH_OVERHEAD_ROWS = 64  # The fixed cost of holding a batch, expressed in rows.
_SPAN = ("since", "until")
# These measures describe the samples that were kept, so that counts can be tested for significance
# and means stay right. All the others estimate totals of the whole run.
_NOT_SCALED_UP = frozenset({"samples", "weighted_samples", "probed_samples", "probe_ns"})


class SampledTally:
    """Sums a run's batches by `event` and `keys`, in at most `max_rows` rows.

    All the samples that it keeps stand for the same amount, so `samples` gives unbiased shares even
    if the timer's rate was lowered during the run. The draws are seeded, so one recording always
    gives the same rows.
    """

    def __init__(self, keys: Sequence[str], source: Source, max_rows: int = MAX_ROWS) -> None:
        self._keys = tuple(dict.fromkeys(("event", *keys)))
        self._is_timer, self._max_rows = source.finds_own_address, max_rows
        self._merged = Samples.empty(self._keys)
        self._pending: list[Samples] = []
        self._pending_rows = 0
        # What each kept sample stands for: nanoseconds for the timer, and otherwise samples taken.
        self._unit = 0.0

    @cached_property
    def _random(self) -> "np.random.Generator":
        return np.random.default_rng(0)  # A short run never imports numpy.random.

    def _thinned(self, rows: Samples, probability: Floats | float) -> Samples:
        """Keep each of the samples that `rows` count with its row's probability."""
        chances = np.broadcast_to(probability, len(rows))
        if (chances >= 1).all():
            return rows
        kept = self._random.binomial(rows["samples"].astype(np.int64), chances)
        survivors = np.flatnonzero(kept)
        rows = rows.take(survivors)
        fraction = kept[survivors] / rows["samples"]
        for name in rows.measures:
            is_latency = name == "weight" and not self._is_timer
            is_total = not (name in _NOT_SCALED_UP or is_latency)
            factor = fraction / chances[survivors] if is_total else fraction
            rows[name] = np.rint(rows[name] * factor).astype(np.uint64)
        return rows

    def _raise_unit(self, unit: float) -> None:
        self._merge()
        self._merged, self._unit = self._thinned(self._merged, self._unit / unit), unit

    def _merge(self) -> None:
        if self._pending:
            rows = Samples.concatenate([self._merged, *self._pending])
            self._pending, self._pending_rows = [], 0
            self._merged = group(rows, self._keys)

    def _shrink(self) -> None:
        self._merge()
        while len(self._merged) > self._max_rows:
            excess = len(self._merged) / (_FILL_AFTER_THINNING * self._max_rows)
            self._raise_unit(self._unit * excess)

    def add(self, samples: Samples) -> None:
        """Add a batch."""
        if not len(samples):
            return
        rows = samples.select((*self._keys, *(name for name in _SPAN if name in samples)))
        sizes = rows["period"] / rows["samples"] if self._is_timer else np.ones(len(rows))
        sizes = np.maximum(sizes, 1)
        if (largest := float(sizes.max())) > self._unit:
            self._raise_unit(largest)
        self._pending.append(self._thinned(rows, sizes / self._unit))
        self._pending_rows += len(self._pending[-1]) + _BATCH_OVERHEAD_ROWS
        if self._pending_rows > self._max_rows // 2:
            self._shrink()

    def rows(self) -> Samples:
        """The sums so far, in arbitrary order. `other` is always 0: no row is an overflow row."""
        self._shrink()
        return Samples(self._merged.columns | {"other": constant(0, len(self._merged))})
