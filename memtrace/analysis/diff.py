"""Comparing two results row by row, for `memtrace diff`."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from memtrace.analysis.result import EventRows, Result
from memtrace.analysis.tally import group, overhead
from memtrace.model.errors import MemtraceError
from memtrace.model.samples import MEASURES, Samples, constant
from memtrace.model.text import label


@dataclass(frozen=True)
class EventDiff:
    """One event's rows, the largest change first. Each array is indexed by side (before, after) and
    row.
    """

    event: str
    basis: str  # what the shares are of: "weight" or "period"
    rows: Samples  # the keys, and `other`
    samples: NDArray[np.uint64]
    shares: NDArray[np.float64]


def _pair_events(before: Result, after: Result) -> list[tuple[EventRows, EventRows]]:
    """Match events by name. Two single events from the same source match even if their names
    differ.
    """
    sides = [
        {e.name: EventRows(e, r.rows.take(r.rows["event"] == label(e.name))) for e in r.info.events}
        for r in (before, after)
    ]
    pairs = [(each, sides[1][name]) for name, each in sides[0].items() if name in sides[1]]
    is_same_source = before.info.source.name and before.info.source is after.info.source
    if not pairs and is_same_source and len(sides[0]) == len(sides[1]) == 1:
        (first,), (second,) = (side.values() for side in sides)
        pairs = [(first, second)]
    if not pairs:
        old, new = (", ".join(side) for side in sides)
        raise MemtraceError(
            f"the recordings share no event ({old}; {new}); record both with one -e"
        )
    return [pair for pair in pairs if any(len(each.rows) for each in pair)]


def _compare(old: EventRows, new: EventRows, keys: tuple[str, ...]) -> EventDiff:
    weighted = old.goes_by_weight and new.goes_by_weight
    parts = []
    # This is an outer join. Aggregation sums four measures, so each side borrows two of them for
    # its samples and its overhead, and leaves the other two at 0.
    for each, names in ((old, ("samples", "period")), (new, ("weighted_samples", "weight"))):
        part = each.rows.select((*keys, "other"))
        figures = (each.rows["samples"], overhead(each.rows, weighted))
        part.columns |= dict.fromkeys(MEASURES, constant(0, len(part)))
        part.columns |= dict(zip(names, figures, strict=True))
        parts.append(part)
    rows = group(Samples.concatenate(parts), (*keys, "other"))
    amounts = np.array([rows["period"], rows["weight"]], float)
    shares = amounts / np.maximum(amounts.sum(axis=1, keepdims=True), 1)
    change = (shares[1] - shares[0]).round(12)
    order = np.lexsort((-shares[1], -change, -abs(change)))
    samples = np.array([rows["samples"], rows["weighted_samples"]])[:, order]
    basis = "weight" if weighted else "period"
    return EventDiff(old.event.name, basis, rows.take(order), samples, shares[:, order])


class ResultDiff:
    """The changes between two results that have the same keys."""

    def __init__(self, before: Result, after: Result) -> None:
        self.sides = {"before": before, "after": after}
        self.keys = tuple(key for key in before.keys if key != "event")
        pairs = _pair_events(before, after)
        self.events = [_compare(old, new, self.keys) for old, new in pairs]
        paired = {side.event.name for pair in pairs for side in pair}
        sampled = {side.event.name for result in (before, after) for side in result.events}
        self.unpaired = sorted(sampled - paired)  # the events that only one of them has
