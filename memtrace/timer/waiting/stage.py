"""The pipeline stage that adds the measures of waiting, such as `wait_ns`, to a run's batches.

One probe is too noisy to tell anything, so each sample is estimated together with those near it in
time. Batches are therefore buffered until they fill a window. The end of each window is kept as
context for the next one.
"""

from collections.abc import Iterator

import numpy as np

from memtrace.model.fields import FIELDS, sampled_inputs
from memtrace.model.query import Query
from memtrace.model.samples import Samples
from memtrace.model.stream import Accounting, Batch
from memtrace.model.waiting import PROBE_INPUTS
from memtrace.timer.waiting.measures import measures_of

# A window is full once it spans this long, or has this many samples.
WINDOW_NS = 8 * 10**9
WINDOW_SAMPLES = 1 << 16
_DEFAULT_PERIOD_NS = 1_003_009
# At a lower rate than the default, a window and its context are longer in proportion, up to these
# factors. The window's is smaller, because its samples are delayed until it is full.
_MAX_STRETCH, _MAX_CONTEXT_STRETCH = 4, 16
# In a smaller context, many hot cache lines are sampled only once, and so count as cache misses.
_CONTEXT_SAMPLES, _FEWEST_CONTEXT_SAMPLES = 4000, 2000
_STREAMING_WINDOW_NS = 10**9  # for a command that prints or stores each sample as it comes
_DERIVED_FROM_DATA_SRC = frozenset(
    name for name in FIELDS if "data_src" in sampled_inputs([name])
) - {"data_src"}


def _window_ns(samples: Samples, max_stretch: int = _MAX_STRETCH) -> int:
    stretch = int(samples["period"][-1]) // _DEFAULT_PERIOD_NS
    return WINDOW_NS * min(max(stretch, 1), max_stretch)


class _WindowEstimator:
    """Estimates the waiting of new samples, with the preceding samples as context."""

    def __init__(self) -> None:
        self._context = Samples.empty(PROBE_INPUTS)

    def _estimate(self, new: Samples) -> Samples:
        reach = np.uint64(_window_ns(new, _MAX_CONTEXT_STRETCH))
        recent = self._context["time"] + reach > new["time"].min()
        window = Samples.concatenate([self._context.take(recent), new])
        kept = _CONTEXT_SAMPLES
        # At a lowered rate, a full context would dominate the cost.
        if _window_ns(new) > WINDOW_NS:
            kept = min(max(2 * len(new), _FEWEST_CONTEXT_SAMPLES), kept)
        self._context = window.take(slice(-max(len(new), kept), None))
        return Samples(window.columns | measures_of(window)).take(slice(-len(new), None))

    def add_measures(self, batches: list[Batch]) -> None:
        """Add the measures to the batches in place, and drop the columns that they outdate."""
        filled = [batch.samples for batch in batches if len(batch.samples)]
        if not filled:
            return
        new = Samples.concatenate(filled)
        new = Samples({name: new.get(name) for name in (*PROBE_INPUTS, *new.measures)})
        pieces = np.array_split(np.arange(len(new)), max(len(new) // WINDOW_SAMPLES, 1))
        estimated = Samples.concatenate([self._estimate(new.take(rows)) for rows in pieces])
        start = 0
        for samples in filled:
            own = estimated.take(slice(start, start + len(samples)))
            start += len(samples)
            kept = {
                name: column
                for name, column in samples.columns.items()
                if name not in _DERIVED_FROM_DATA_SRC
            }
            new_columns = own.select(["data_src"]).columns
            samples.columns = kept | new_columns | {"pattern_code": own.get("pattern_code")}


def with_waiting(batches: Iterator[Batch], query: Query, is_live: bool) -> Iterator[Batch]:
    """Yield the same samples with the measures added, and the probes' results in `data_src`."""
    estimator = _WindowEstimator()
    by_interval = not query.recording  # A recording's intervals only date its counts.
    buffered: list[Batch] = []
    size = first = began = now = max_span_ns = 0

    def flush() -> list[Batch]:
        ready = [Batch.merge(buffered)] if buffered and is_live and by_interval else buffered
        estimator.add_measures(ready)
        return ready

    for batch in batches:
        buffered.append(batch)
        size += batch.size
        if len(batch.samples):
            began = began or int(batch.samples["time"][0])
            first, now = first or began, int(batch.samples["time"][-1])
            delay_ns = round(query.delay_at((began - first) / 1e9) * 1e9)
            max_span_ns = (
                max(_STREAMING_WINDOW_NS, delay_ns) if query.each else _window_ns(batch.samples)
            )
        now = max(now, batch.time)
        is_due = (by_interval and batch.ends_interval) or now - began >= max_span_ns
        if is_due or not began or size >= WINDOW_SAMPLES:
            yield from flush()
            buffered, size, began = [], 0, 0
        elif query.each or query.interval:
            yield Batch()  # Return control, so that the consumer can stop the run.
        else:  # Pass the accounting on at once, for the status line.
            counts, batch.accounting = batch.accounting, Accounting()
            yield Batch(accounting=counts)
    yield from flush()
