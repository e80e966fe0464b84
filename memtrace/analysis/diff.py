"""Comparing two results, for `memtrace diff`: their total waiting, and then row by row."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from memtrace.analysis.kernel_activity import paging_share
from memtrace.analysis.moved_lines import LINE_KEYS, follow_moved_lines
from memtrace.analysis.result import EventRows, Result
from memtrace.analysis.tally import overhead
from memtrace.model.errors import MemtraceError
from memtrace.model.groupby import GroupBy
from memtrace.model.samples import Column, Samples
from memtrace.model.text import label
from memtrace.model.waiting import Waiting

# Two runs of one program wait for different times, because their pages land elsewhere and they
# share the caches with other work. No single recording shows that, so this share of each run's
# waiting is assumed, as half of a 95% interval. `tools/bench diff` checks that it is enough.
_RUN_TO_RUN_ERROR = 0.12
# Most of an estimate's error is the model's bias for this code on this machine, which two runs
# share and which largely cancels in their difference. This correlation is assumed too.
_ERROR_CORRELATION = 0.75
# The same as _RUN_TO_RUN_ERROR, for paging. A fault's cost varies more, above all in a guest.
_PAGING_ERROR = 0.3


def wait_ns(waiting: Waiting) -> int | None:
    """The waiting time of a whole run, if it is known."""
    return None if waiting.wait_share is None else round(waiting.wait_share * waiting.cpu_ns)


def _wait_and_error(waiting: Waiting) -> tuple[float, float]:
    """A run's waiting time and its error. With no estimate, it is any part of the CPU time."""
    if waiting.wait_share is None or waiting.wait_error is None:
        return waiting.cpu_ns / 2, waiting.cpu_ns / 2
    return waiting.wait_share * waiting.cpu_ns, waiting.wait_error * waiting.cpu_ns


@dataclass(frozen=True)
class WaitChange:
    """How the waiting time of the whole target changed."""

    before: Waiting
    after: Waiting

    @property
    def change_ns(self) -> float:
        """Positive if the second run waited longer."""
        return _wait_and_error(self.after)[0] - _wait_and_error(self.before)[0]

    @property
    def error_ns(self) -> float:
        """Half of the change's 95% interval."""
        (old, old_error), (new, new_error) = map(_wait_and_error, (self.before, self.after))
        shared = 2 * _ERROR_CORRELATION * old_error * new_error if self.is_measured else 0
        noise = _RUN_TO_RUN_ERROR * math.hypot(old, new)
        return math.sqrt(old_error**2 + new_error**2 - shared + noise**2)

    @property
    def is_significant(self) -> bool:
        """Whether the change is larger than its error."""
        return abs(self.change_ns) > self.error_ns

    @property
    def is_measured(self) -> bool:
        """Whether both runs have an estimate. One without still has its CPU time as a bound."""
        return self.before.wait_share is not None and self.after.wait_share is not None

    def exceeds(self, limit: float) -> bool | None:
        """Whether waiting grew by more than its error, and than `limit` times the first CPU time.

        It is None if a run has no estimate, and its bounds allow either answer.
        """
        allowed = limit * self.before.cpu_ns
        if self.is_measured:
            return self.change_ns > max(allowed, self.error_ns)
        return None if abs(self.change_ns - allowed) <= self.error_ns else self.change_ns > allowed


def paging_increase(before: Result, after: Result) -> float:
    """How much longer the second run spent on paging, in ns, or 0 if that is within the error.

    Waiting is not measured in the kernel, but faulting pages in and freeing them is a cost of
    memory all the same. Waiting that the second run saved is deducted.
    """
    if not (before.waiting and after.waiting and after.info.kernel_functions):
        return 0
    if before.waiting.kernel_share is None or not before.info.kernel_functions:
        return 0
    # A run with little kernel time has no list of functions. Assume what shows the least growth.
    functions = before.info.kernel_functions()
    old = before.waiting.kernel_share * before.waiting.cpu_ns
    old *= paging_share(functions) if functions else 1
    new = (after.waiting.kernel_share or 0) * after.waiting.cpu_ns
    new *= paging_share(after.info.kernel_functions())
    increase = new - old + min(WaitChange(before.waiting, after.waiting).change_ns, 0)
    return increase if increase > _PAGING_ERROR * math.hypot(old, new) else 0


@dataclass(frozen=True)
class EventDiff:
    """One event's rows, the largest change first.

    Each array is indexed by side (before, after) and then by row.
    """

    event: str
    basis: str  # what the shares are of: "weight" or "period"
    rows: Samples  # the keys, and `other`
    samples: NDArray[np.int64]
    shares: NDArray[np.float64]
    wait_ns: NDArray[np.int64] | None  # None unless both recordings have probes


def _pair_events(before: Result, after: Result) -> list[tuple[EventRows, EventRows]]:
    """Match events by name. Two single events of one source match whatever their names are."""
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


def _compare(old: EventRows, new: EventRows, keys: tuple[str, ...], by_wait: bool) -> EventDiff:
    """An outer join of the two sides on `keys`."""
    weighted = old.overhead_is_weight and new.overhead_is_weight
    both = Samples.concatenate([old.rows, new.rows])
    joined = GroupBy(*(both[key] for key in (*keys, "other")))
    is_after = np.arange(len(both)) >= len(old.rows)

    def by_side(measure: Column) -> NDArray[np.int64]:
        return np.array([joined.sum(measure * side) for side in (~is_after, is_after)], np.int64)

    amounts = by_side(overhead(both, weighted))
    shares = amounts / np.maximum(amounts.sum(axis=1, keepdims=True), 1)
    waits = by_side(both.get("wait_ns"))
    change = (shares[1] - shares[0]).round(12)
    order = np.lexsort((-shares[1], -change, -abs(change), -abs(waits[1] - waits[0]) * by_wait))
    return EventDiff(
        old.event.name,
        "weight" if weighted else "period",
        both.select((*keys, "other")).take(joined.first_rows[order]),
        by_side(both["samples"])[:, order],
        shares[:, order],
        waits[:, order] if by_wait else None,
    )


class ResultDiff:
    """The changes between two results that have the same keys.

    If both have probes, rows of a line key also need its function, from LINE_KEYS.
    """

    def __init__(self, before: Result, after: Result) -> None:
        self.sides = {"before": before, "after": after}
        self.keys = tuple(key for key in before.keys if key != "event")
        self.waiting = None
        self.paging_increase_ns = paging_increase(before, after)
        self.former_lines: dict[int, int] = {}  # where each line that has moved used to be
        if before.waiting and after.waiting:
            self.waiting = WaitChange(before.waiting, after.waiting)
            for key in (key for key in self.keys if key in LINE_KEYS):
                rows, former_lines = follow_moved_lines(before, after, key)
                before = replace(before, rows=rows)
                self.former_lines |= former_lines
        pairs = _pair_events(before, after)
        self.events = [_compare(old, new, self.keys, bool(self.waiting)) for old, new in pairs]
        paired = {side.event.name for pair in pairs for side in pair}
        sampled = {side.event.name for result in (before, after) for side in result.events}
        # For each side, whether its rows' waiting is known. It is not if the run's total is not.
        self.has_waits = [
            bool(self.waiting and side.waiting and side.waiting.wait_share is not None)
            for side in (before, after)
        ]
        self.unpaired = sorted(sampled - paired)  # the events that only one of them has
