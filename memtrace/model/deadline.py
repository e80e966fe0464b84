"""`Deadline`, with which SIGTERM tells the slow parts of a run that their time is up."""

import math
import time


class Deadline:
    """It never passes unless it is set. Both methods are safe in a signal handler."""

    def __init__(self) -> None:
        self._at = math.inf

    def set(self, seconds: float) -> None:
        """Make it pass in so many seconds, unless it would pass sooner."""
        self._at = min(self._at, time.monotonic() + seconds)

    def has_passed(self) -> bool:
        """Whether the time is up."""
        return time.monotonic() >= self._at
