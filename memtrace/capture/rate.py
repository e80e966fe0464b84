"""Lowering the timer's rate as a run goes on, where the user chose none.

The precision of a share depends on the number of samples, and not on the length of the run. So the
period doubles whenever the target's CPU time does: after 5, 10 and 20 seconds of it. Even thinned
to its last rate, a long run thus has about 2,500 samples or more. Each sample carries its own
period, which is its weight in every share, so no part of the run counts for more than its time.
"""

from memtrace.model.stream import Accounting

# A run keeps its full rate for this long, in both elapsed time and the target's CPU time. Nor is
# the rate lowered for a remainder that is less than twice as long.
FULL_RATE_SECONDS = 5


class TimerRate:
    """The timer's current period in nanoseconds, which may be doubled up to `halvings` times."""

    def __init__(self, period: int, halvings: int) -> None:
        self.period = self._first_period = period
        self._halvings = halvings
        self._target_ns = 0

    def account(self, counts: Accounting) -> None:
        """Add to a batch's counts the time that they stand for."""
        counts.set_period(self.period)
        self._target_ns += (counts.counted + counts.not_memory) * self.period

    def longer_period(self, age: float, left: float) -> int | None:
        """The period to change to, if any, after `age` seconds and with `left` to go."""
        if min(age, left / 2) < FULL_RATE_SECONDS:
            return None
        halvings = int(self._target_ns / 1e9 / FULL_RATE_SECONDS).bit_length()
        period = self._first_period << min(halvings, self._halvings)
        return period if period > self.period else None
