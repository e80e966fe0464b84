"""The finished sums of a report, which each output format then renders in its own way."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from memtrace.analysis.tally import overhead, ranked
from memtrace.model.perf.attr import Flag
from memtrace.model.samples import Samples
from memtrace.model.stream import Accounting, Event, Info
from memtrace.model.text import label
from memtrace.model.waiting import Waiting


@dataclass(frozen=True)
class EventRows:
    """The rows of one event, whose shares add up to 1."""

    event: Event
    rows: Samples
    by_wait: bool = False  # rank rows by their waiting time instead of their overhead

    @property
    def is_weighted(self) -> bool:
        """Whether any of its samples has a weight."""
        return bool(self.event.weight_unit and self.rows["weighted_samples"].any())

    @property
    def overhead_is_weight(self) -> bool:
        """Whether Overhead is a share of weight. As in perf mem, it is even if all are 0."""
        return bool(self.event.weight_unit)

    def shares(self, chosen: Samples) -> NDArray[np.float64]:
        """The Overhead of each `chosen` row, as a fraction of this event's total."""
        whole = overhead(self.rows, self.overhead_is_weight).sum(dtype=np.float64)
        return overhead(chosen, self.overhead_is_weight) / (whole or 1.0)

    def top(self, keys: tuple[str, ...], count: int = 0) -> Samples:
        """The largest `count` rows in descending order, or all rows if `count` is 0."""
        if keys == ("local_weight",) and not 0 < count < len(self.rows):
            return self.rows.take(np.argsort(self.rows["local_weight"]))  # in histogram order
        amounts = (
            self.rows["wait_ns"] if self.by_wait else overhead(self.rows, self.overhead_is_weight)
        )
        return ranked(self.rows, keys, amounts, count)


def at_first_rate(info: Info, rows: Samples) -> Samples:
    """Rescale the timer's `samples` to the counts that its initial rate would have given.

    This is for heat maps and flame graphs, which are drawn from counts. A long run lowers its rate,
    so the true counts would favour its beginning.
    """
    if info.source.shares_of != "time":
        return rows
    attr = info.events[0].attr
    rate = max(attr.sample_period, 1)
    period = np.uint64(max(10**9 // rate, 1) if attr.flags & Flag.FREQ else rate)
    counts = (rows["period"] + period // np.uint64(2)) // period
    return Samples(rows.columns | {"samples": counts})


def by_event(info: Info, rows: Samples) -> Iterator[EventRows]:
    """Split `rows` by event, skipping the events that have none."""
    for event in info.events:
        selected = rows["event"] == label(event.name)
        if selected.any():
            yield EventRows(event, rows if selected.all() else rows.take(selected))


@dataclass(frozen=True)
class Result:
    """The rows of a `Tally`, with the description and the accounting of their run."""

    info: Info
    keys: tuple[str, ...]
    rows: Samples
    accounting: Accounting
    waiting: Waiting | None = None
    by_wait: bool = False
    interval: int | None = None  # with --interval, the interval's number, counted from 1

    @property
    def all_keys(self) -> tuple[str, ...]:
        """The keys for formats with one list of rows: `event` is added if there are several."""
        several = len(self.info.events) > 1 and "event" not in self.keys
        return ("event", *self.keys) if several else self.keys

    @property
    def events(self) -> list[EventRows]:
        """Each event that has rows."""
        return [replace(event, by_wait=self.by_wait) for event in by_event(self.info, self.rows)]
