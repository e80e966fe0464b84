"""Converts the CPU time that a remedy would save into a speed-up, by Amdahl's law."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from memtrace.analysis.tally import group
from memtrace.model.samples import Samples
from memtrace.model.waiting import MIN_SAMPLES

MIN_SPEEDUP = 1.02  # A finding that would gain less is negligible.
_MIN_ERROR = 0.02  # This share of the remaining time allows for effects that no probe sees.
# Caps on the saved share of the CPU time, for the estimate and for its upper bound.
_MAX_SAVED, _MAX_SAVED_UPPER = 0.995, 0.999
_USUAL_KERNEL_LIMIT = 0.9  # the most CPU time in the kernel, where that was not measured
_MAX_WAIT_SHARE = 0.98  # The probes cannot tell larger shares apart.
# The factor by which a predicted speed-up may be off, either way. `tools/bench advice_fixes` checks
# how often that holds. Above `_LARGE_SPEEDUP`, little is left but what the new code costs, which
# is not known, so the factor grows.
_SPEEDUP_ERROR, _LARGE_SPEEDUP, _LARGE_SPEEDUP_ERROR = 1.72, 12, 5
# From here on, so little time is left that an open-ended saving may take nearly all of it.
_UNBOUNDED_SPEEDUP = 10
_PROBED_ERROR = 1.62  # the factor if the probes alone give the speed-up
# New code also changes time that was sampled elsewhere, by up to this share of what it saves.
_ATTRIBUTION_ERROR = 0.15


def speedup_without(share: float) -> float:
    """The speed-up of some code if this share of its time goes."""
    return 1 / (1 - min(share, _MAX_WAIT_SHARE))


def _widest_interval(speedup: float) -> tuple[float, float]:
    """The bounds of a speed-up that rests on what such a fix usually gives."""
    if speedup / _SPEEDUP_ERROR <= _LARGE_SPEEDUP:
        return speedup / _SPEEDUP_ERROR, speedup * _SPEEDUP_ERROR
    return max(speedup / _LARGE_SPEEDUP_ERROR, _LARGE_SPEEDUP), speedup * _LARGE_SPEEDUP_ERROR


@dataclass(frozen=True)
class Gain:
    """A speed-up of whole processes, in work per second of CPU time, with its interval."""

    speedup: float
    low: float
    high: float
    measured: bool = False  # by --try, as opposed to predicted
    assumed: bool = False  # It rests on a constant that was not measured on this machine.
    open_ended: bool = False  # The run cannot bound it, so it may exceed `high`.


@dataclass(frozen=True)
class Saving:
    """The nanoseconds of CPU time that a remedy would save, with bounds."""

    likely: float = 0
    low: float = 0
    high: float = 0
    is_assumed: bool = False
    is_in_kernel: bool = False  # It cannot exceed the time in the kernel, and has no bounds yet.
    is_open_ended: bool = False  # See `open_ended`.

    @classmethod
    def of(cls, rows: Samples, measure: str, error_measure: str) -> "Saving | None":
        """Return the total of a measure of waiting, or None if the rows were not probed."""
        if measure not in rows:
            return None
        likely, error = rows.total(measure), int(rows.get(error_measure).sum())
        return cls(likely, max(likely - error, 0), likely + error)

    @classmethod
    def by_speedup(cls, time_ns: float, speedup: float, is_assumed: bool = True) -> "Saving":
        """Return what is saved if some time passes about `speedup` times as fast."""
        low, high = _widest_interval(speedup)
        low, high = max(low, speedup**0.4), min(high, speedup**2.5)
        if not is_assumed:
            low, high = max(low, speedup / _PROBED_ERROR), min(high, speedup * _PROBED_ERROR)
        likely, least, most = (time_ns * (1 - 1 / each) for each in (speedup, low, high))
        return cls(likely, least, most, is_assumed)

    def scaled(self, likely: float, low: float, high: float) -> "Saving":
        """Multiply by the share that a remedy is assumed to remove, which has its own bounds."""
        return Saving(self.likely * likely, self.low * low, self.high * high, is_assumed=True)

    def open_ended(self) -> "Saving":
        """Mark the saving of a remedy that also removes work, and so is not bounded by the waiting.

        Nor does the time at the finding's lines bound it: an array in place of many objects is also
        faster to build, sort and free.
        """
        return replace(self, is_open_ended=True)

    def __add__(self, other: "Saving") -> "Saving":
        sums = (self.likely + other.likely, self.low + other.low, self.high + other.high)
        is_open_ended = self.is_open_ended or other.is_open_ended
        return Saving(*sums, self.is_assumed or other.is_assumed, self.is_in_kernel, is_open_ended)


class CpuTime:
    """The CPU time of each process in a run with probes.

    `total_ns` is that of the whole target, including the time at no memory access.
    """

    def __init__(self, rows: Samples, total_ns: int, kernel_share: float | None = None) -> None:
        self._kernel_ns = (_USUAL_KERNEL_LIMIT if kernel_share is None else kernel_share) * total_ns
        self._by_pid = group(rows, ["pid"])
        self.period = rows.total("period") / max(rows.total(), 1)
        # Time that no row accounts for is charged to whichever processes are asked about, which
        # can only understate a gain.
        attributed = int(rows.get("cpu_ns").sum())
        self._unattributed = max(total_ns - attributed, 0)

    def of(self, pids: Iterable[int]) -> float:
        """Return the CPU time of some processes, in nanoseconds."""
        chosen = np.isin(self._by_pid["pid"], np.array(list(pids), np.uint64))
        return int(self._by_pid.get("cpu_ns")[chosen].sum()) + self._unattributed

    def gain(self, saving: Saving | None, pids: Iterable[int]) -> Gain | None:
        """Return those processes' speed-up, or None without a saving or with too few samples."""
        total = self.of(pids)
        if saving is None or not total or total < MIN_SAMPLES * self.period:
            return None
        if saving.is_in_kernel:
            saved = min(saving.likely, self._kernel_ns or saving.likely)
            saving = Saving.by_speedup(total, speedup_without(saved / total))
        share = min(saving.likely / total, _MAX_SAVED)
        sampling_error = 2 * math.sqrt(share * (1 - share) * self.period / total)
        model_error = _ATTRIBUTION_ERROR * share if saving.is_assumed else 0
        errors = (sampling_error, model_error, _MIN_ERROR * (1 - share))
        below, above = (
            math.hypot((bound - saving.likely) / total, *errors)
            for bound in (saving.low, saving.high)
        )
        least, most = max(share - below, 0), min(share + above, _MAX_SAVED_UPPER)
        speedup, low, high = (1 / (1 - each) for each in (share, least, most))
        if saving.is_assumed:
            lowest, highest = _widest_interval(speedup)
            if saving.is_open_ended and speedup >= _UNBOUNDED_SPEEDUP:
                highest = high
            low, high = max(low, lowest), min(high, highest)
        return Gain(speedup, low, high, assumed=saving.is_assumed, open_ended=saving.is_open_ended)
