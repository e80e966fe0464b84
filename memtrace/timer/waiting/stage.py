"""The stage of a run that adds the measures of waiting to its batches."""

from collections.abc import Iterator

import numpy as np

from memtrace.model.fields import FIELDS, sampled_inputs
from memtrace.model.query import Query
from memtrace.model.samples import Samples
from memtrace.model.stream import Accounting, Batch
from memtrace.model.waiting import PROBE_INPUTS
from memtrace.timer.waiting.measures import measures_of

# Samples are judged together with those round them. Batches are held until they span so long or
# have so many samples. The last of them are kept, for the next ones to be compared with.
WINDOW_NS = 8 * 10**9
WINDOW_SAMPLES = 1 << 16
# At a lower rate than the default, the window is longer in proportion, up to this factor.
_DEFAULT_PERIOD_NS, _MAX_STRETCH = 1_003_009, 4
_FEWEST_KEPT = 4000
_PROMPT_NS = 10**9  # for a command that prints or stores each sample as it comes
_STALE = frozenset(name for name in FIELDS if "data_src" in sampled_inputs([name])) - {"data_src"}


def _window_ns(samples: Samples) -> int:
    stretch = int(samples["period"][-1]) // _DEFAULT_PERIOD_NS
    return WINDOW_NS * min(max(stretch, 1), _MAX_STRETCH)


def _joined(batches: list[Batch]) -> Batch:
    """One batch in place of several, so that the fixed cost of naming is paid once."""
    if len(batches) == 1:
        return batches[0]
    drained = [batch for batch in batches if batch.time] or batches
    joined = Batch(
        Samples.concatenate([batch.samples for batch in batches]),
        [record for batch in batches for record in batch.records],
        ends_interval=batches[-1].ends_interval,
        time=drained[-1].time,
        span=(drained[0].span[0], drained[-1].span[1]),
    )
    for batch in batches:
        joined.accounting.add(batch.accounting)
    return joined


class _Judge:
    def __init__(self) -> None:
        self._earlier = Samples.empty(PROBE_INPUTS)

    def _judged(self, new: Samples) -> Samples:
        recent = self._earlier["time"] + np.uint64(_window_ns(new)) > new["time"].min()
        window = Samples.concatenate([self._earlier.take(recent), new])
        is_sparse = _window_ns(new) > WINDOW_NS and len(new) < _FEWEST_KEPT // 4
        kept = _FEWEST_KEPT // 2 if is_sparse else _FEWEST_KEPT  # or the context is all the cost
        self._earlier = window.take(slice(-max(len(new), kept), None))
        return Samples(window.columns | measures_of(window)).take(slice(-len(new), None))

    def add_measures(self, batches: list[Batch]) -> None:
        """Change the batches' samples in place."""
        filled = [batch.samples for batch in batches if len(batch.samples)]
        if not filled:
            return
        new = Samples.concatenate(filled)
        new = Samples({name: new.get(name) for name in (*PROBE_INPUTS, *new.measures)})
        pieces = np.array_split(np.arange(len(new)), max(len(new) // WINDOW_SAMPLES, 1))
        judged = Samples.concatenate([self._judged(new.take(rows)) for rows in pieces])
        start = 0
        for samples in filled:
            own = judged.take(slice(start, start + len(samples)))
            start += len(samples)
            kept = {name: column for name, column in samples.columns.items() if name not in _STALE}
            judged_columns = own.select(["data_src"]).columns
            samples.columns = kept | judged_columns | {"pattern_code": own.get("pattern_code")}


def with_waiting(batches: Iterator[Batch], query: Query, is_live: bool) -> Iterator[Batch]:
    """The same samples, with the measures, and with what the probes tell in `data_src`."""
    judge = _Judge()
    by_interval = not query.recording  # A recording's intervals only date its counts.
    held: list[Batch] = []
    size = first = began = now = longest = 0

    def judged() -> list[Batch]:
        ready = [_joined(held)] if held and is_live and by_interval else held
        judge.add_measures(ready)
        return ready

    for batch in batches:
        held.append(batch)
        size += len(batch.samples) + len(batch.records)
        if len(batch.samples):
            began = began or int(batch.samples["time"][0])
            first, now = first or began, int(batch.samples["time"][-1])
            delay_ns = round(query.delay_at((began - first) / 1e9) * 1e9)
            longest = max(_PROMPT_NS, delay_ns) if query.each else _window_ns(batch.samples)
        now = max(now, batch.time)
        is_due = (by_interval and batch.ends_interval) or now - began >= longest
        if is_due or not began or size >= WINDOW_SAMPLES:
            yield from judged()
            held, size, began = [], 0, 0
        elif query.each or query.interval:
            yield Batch()  # so that whoever reads can stop
        else:  # The counts go ahead, for the line that shows progress.
            counts, batch.accounting = batch.accounting, Accounting()
            yield Batch(accounting=counts)
    yield from judged()
