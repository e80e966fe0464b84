"""Lowering the timer's rate as a run goes on, where the user chose none.

The precision of a share depends on the number of samples, and not on the length of the run. So the
period doubles whenever the target's CPU time does, at the times in `Query.halve_at`. Each sample
carries its own period, which is its weight in every share, so no part of the run counts for more
than its time.
"""

from bisect import bisect
from collections.abc import Sequence

from memtrace.model.stream import Accounting

_SHORTEST_REMAINDER = 10  # The rate is not lowered in a run that has fewer seconds to go.


class TimerRate:
    """The timer's current period in nanoseconds."""

    def __init__(self, period: int, halve_at: Sequence[float]) -> None:
        self.period = self._first_period = period
        self._halve_at = halve_at
        self._target_ns = 0

    def account(self, counts: Accounting) -> None:
        """Add to a batch's counts the time that they stand for."""
        counts.set_period(self.period)
        self._target_ns += (counts.counted + counts.not_memory) * self.period

    def longer_period(self, age: float, left: float, undrained: int = 0) -> int | None:
        """The period to change to, if any, after `age` seconds and with `left` to go.

        `undrained` is the number of the target's samples that have yet to be accounted for.
        """
        halvings = bisect(self._halve_at, (self._target_ns + undrained * self.period) / 1e9)
        # A target with many threads keeps the full rate until the first time has elapsed too.
        if not halvings or age < self._halve_at[0] or left < _SHORTEST_REMAINDER:
            return None
        period = self._first_period << halvings
        return period if period > self.period else None
