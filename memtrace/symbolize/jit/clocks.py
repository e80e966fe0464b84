"""Converting between the clock of samples, CLOCK_MONOTONIC and the time of day.

Symbolization compares the times of samples with those of files, to tell whether a binary was
replaced or when an entry of a perf map was written, and with the times in jitdump records.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from memtrace.clock import kernel_time
from memtrace.files.untrusted import birth_time, open_regular
from memtrace.model.perf.attr import Attr, Flag, Sample
from memtrace.model.samples import NA

_TICK_NS = 20_000_000  # a file's times can lag by one timer tick
_READ_ERROR_NS = 50_000  # the error in reading perf's clock
_DRIFT = 1e-4  # the greatest rate at which two clocks may drift apart
_MAX_UNCERTAINTY_NS = 500_000_000
_PIPE_DELAY_NS = 2_000_000_000  # how long before us the writer of a pipe may have started

ClockOffset = Callable[[], int | None]


def _no_lead() -> None:
    return None


@dataclass
class SampleClock:
    """The clock that a run's samples were timed with. The default is that of a live run.

    A recording's times can be converted only if it was made during this boot. That is assumed if,
    converted to the time of day, they fall between `began` and `ended`, which are the creation of
    its file and the last write to it.
    """

    began: int = 0
    ended: int = NA
    is_monotonic: bool = True
    # If it is not monotonic, measures how far it is ahead of CLOCK_MONOTONIC now.
    lead: ClockOffset = _no_lead

    @classmethod
    def of_recording(cls, path: str, attr: Attr, perf_lead: ClockOffset) -> "SampleClock":
        """The clock of a file or pipe whose events were opened with `attr`."""
        began, ended = time.time_ns() - _PIPE_DELAY_NS, NA
        if file := open_regular("/proc/self/fd/0" if path == "-" else path):
            began, ended = birth_time(file.fd), file.status.st_mtime_ns
        if not attr.flags & Flag.USE_CLOCKID:
            return cls(
                began, ended, False, perf_lead if attr.sample_type & Sample.TIME else _no_lead
            )
        return cls(began, ended, attr.clockid == time.CLOCK_MONOTONIC)

    @cached_property
    def _lead(self) -> int | None:
        return 0 if self.is_monotonic else self.lead()

    @cached_property
    def uncertainty(self) -> int:
        """The greatest error of an offset, in nanoseconds."""
        if self.is_monotonic:
            return 0
        return _READ_ERROR_NS + int(max(time.time_ns() - self.began, 0) * _DRIFT)

    def wall_offset(self, sampled: int) -> int | None:
        """What to add to a time of day to get a sample time, or None if that is unknown.

        `sampled` is the time of any sample, which shows whether they are from this boot.
        """
        if self.uncertainty > _MAX_UNCERTAINTY_NS or self._lead is None:
            return None
        offset = kernel_time() + self._lead - time.time_ns()
        slack = _TICK_NS + self.uncertainty
        return offset if self.began - slack <= sampled - offset <= self.ended + slack else None

    def monotonic_offset(self, sampled: int) -> int | None:
        """Like `wall_offset`, for a time of CLOCK_MONOTONIC."""
        return self._lead if self.is_monotonic or self.wall_offset(sampled) is not None else None
