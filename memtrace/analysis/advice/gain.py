"""Converts the CPU time that a remedy would save into a speed-up, by Amdahl's law."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from memtrace.analysis.tally import group
from memtrace.model.samples import Samples
from memtrace.model.waiting import MIN_SAMPLES

MIN_SPEEDUP = 1.02  # A finding that would gain less is negligible.
_MIN_ERROR = 0.02  # This share of the CPU time allows for effects that no probe sees.
# Caps on the saved share of the CPU time, for the estimate and for its upper bound. Near 100%, a
# small error in that share becomes a huge error in the speed-up.
_MAX_SAVED, _MAX_SAVED_UPPER = 0.9, 0.95


@dataclass(frozen=True)
class Gain:
    """A speed-up of whole processes, in work per second of CPU time, with its interval."""

    speedup: float
    low: float
    high: float
    measured: bool = False  # by --try, as opposed to predicted


@dataclass(frozen=True)
class Saving:
    """The nanoseconds of CPU time that a remedy would save, with bounds."""

    likely: float = 0
    low: float = 0
    high: float = 0

    @classmethod
    def of(cls, rows: Samples, measure: str, error_measure: str) -> "Saving | None":
        """Return the total of a measure of waiting, or None if the rows were not probed."""
        if measure not in rows:
            return None
        likely, error = rows.total(measure), int(rows.get(error_measure).sum())
        return cls(likely, max(likely - error, 0), likely + error)

    def scaled(self, likely: float, low: float, high: float) -> "Saving":
        """Multiply by the share that a remedy removes, which has bounds of its own."""
        return Saving(self.likely * likely, self.low * low, self.high * high)

    def __add__(self, other: "Saving") -> "Saving":
        return Saving(self.likely + other.likely, self.low + other.low, self.high + other.high)


class CpuTime:
    """The CPU time of each process in a run with probes.

    `samples_taken` counts all the target's samples, including those at no memory access. It is
    None if that count would include other programs.
    """

    def __init__(self, rows: Samples, samples_taken: int | None) -> None:
        self._by_pid = group(rows, ["pid"])
        self.period = rows.total("period") / max(rows.total(), 1)
        # Time that no row accounts for is charged to whichever processes are asked about, which
        # can only understate a gain.
        attributed = int(rows.get("cpu_ns").sum())
        self._unattributed = max((samples_taken or 0) * self.period - attributed, 0)

    def of(self, pids: Iterable[int]) -> float:
        """Return the CPU time of some processes, in nanoseconds."""
        chosen = np.isin(self._by_pid["pid"], np.array(list(pids), np.uint64))
        return int(self._by_pid.get("cpu_ns")[chosen].sum()) + self._unattributed

    def gain(self, saving: Saving | None, pids: Iterable[int]) -> Gain | None:
        """Return those processes' speed-up, or None without a saving or with too few samples."""
        total = self.of(pids)
        if saving is None or not total or total < MIN_SAMPLES * self.period:
            return None
        share = min(saving.likely / total, _MAX_SAVED)
        sampling_error = 2 * math.sqrt(share * (1 - share) * self.period / total)
        below, above = (
            math.hypot((bound - saving.likely) / total, sampling_error, _MIN_ERROR)
            for bound in (saving.low, saving.high)
        )
        least, most = max(share - below, 0), min(share + above, _MAX_SAVED_UPPER)
        return Gain(1 / (1 - share), 1 / (1 - least), 1 / (1 - most))
