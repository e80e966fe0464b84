"""The result of `advise --try`, and the estimators of its speed-up.

There are three, named as in the JSON member `method`:
- progress: the rate of a counter in the program's registers (timer/progress.py);
- time: the share of the CPU time that goes to the work outside the collapsed ranges;
- latency: the probes' latency in those ranges, which is used only if neither other applies.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from memtrace.analysis.advice import ranges
from memtrace.analysis.advice.gain import CpuTime, Gain
from memtrace.model.samples import NA, Samples
from memtrace.model.waiting import MIN_SAMPLES, waiting_of

# The least half-width of a 95% interval, relative to the speed-up. A counter is exposed to drift in
# the machine's own speed, a share of time hardly is, and latency is the most indirect measure.
_MIN_ERROR = {"progress": 0.15, "time": 0.1, "latency": 0.2}
LASTING_EFFECT = (
    "The pages stay huge until the program frees them or the kernel needs to split them. Memory "
    "that it gets later is as before, so apply the remedy to keep the gain."
)


class TrialPhase(NamedTuple):
    """Statistics of the affected processes, either before or after the collapse."""

    samples: float  # their whole CPU time, in sampling periods
    in_ranges: int  # the samples at accesses to the collapsed ranges
    huge_share: float | None  # the share of those that were on huge pages
    wait_share: float | None  # the share of the CPU time spent waiting for memory
    latency_ns: float | None  # the mean latency of the probes in the ranges
    without_address: int = 0  # the samples at accesses whose address is unknown

    @classmethod
    def of(
        cls, rows: Samples, cpu: CpuTime, starts: dict[int, list[int]], size: int
    ) -> "TrialPhase":
        """`starts` has, for each pid, the addresses of the huge pages of `size` bytes."""
        rows = rows.take(np.isin(rows["pid"], np.array(list(starts), np.uint64)))
        is_inside, blocks = np.zeros(len(rows), bool), rows["page"] // np.uint64(size)
        for pid, addresses in starts.items():
            is_collapsed = np.isin(blocks, np.array(addresses, np.uint64) // size)
            is_inside |= (rows["pid"] == pid) & is_collapsed
        inside = rows.take(is_inside)
        sized = inside.take(inside["page_size"] != NA)
        on_base_pages = ranges.on_base_pages(sized).total()
        probed = int(inside.get("probed_samples").sum())
        return cls(
            cpu.of(starts) / max(cpu.period, 1),
            inside.total(),
            1 - on_base_pages / sized.total() if len(sized) else None,
            waiting_of(rows).wait_share,
            inside.total("probe_ns") / probed if probed else None,
            rows.take(rows["page"] == NA).total(),
        )


def _measured_gain(speedup: float, relative_error: float, method: str) -> Gain:
    factor = math.exp(math.hypot(2 * relative_error, _MIN_ERROR[method]))
    return Gain(speedup, speedup / factor, speedup * factor, measured=True)


def _gain_by_time(before: TrialPhase, after: TrialPhase) -> Gain | None:
    """The work outside the ranges costs what it did, so its share of time grows with throughput."""
    outside = [each.samples - each.in_ranges - each.without_address for each in (before, after)]
    if min(outside) < MIN_SAMPLES:
        return None
    old, new = outside[0] / before.samples, outside[1] / after.samples
    error = math.sqrt((1 - old) / outside[0] + (1 - new) / outside[1])
    return _measured_gain(new / old, error, "time")


def _gain_by_latency(before: TrialPhase, after: TrialPhase) -> Gain | None:
    """If nearly all the time is spent in the ranges, the waiting shrinks as their latency does."""
    if not (before.latency_ns and after.latency_ns and before.wait_share):
        return None
    saved = before.wait_share * (1 - after.latency_ns / before.latency_ns)
    return _measured_gain(1 / (1 - saved), 0, "latency")


def _weighted_mean(*gains: Gain) -> Gain:
    """Combine independent measurements by inverse-variance weighting of their logarithms."""
    weights = [1 / math.log(gain.high / gain.speedup) ** 2 for gain in gains]
    speedup = math.exp(np.average([math.log(gain.speedup) for gain in gains], weights=weights))
    factor = math.exp(1 / math.sqrt(sum(weights)))
    return Gain(speedup, speedup / factor, speedup * factor, measured=True)


@dataclass
class Trial:
    """The fields are the members of `trial` in `advise --json`. Sizes are in bytes."""

    finding: int  # the index of the finding that was tried
    pids: list[int]
    asked: int
    collapsed: int
    added: int  # the most by which the memory use can have grown
    failure: str | None = None  # why `collapsed` is less than `asked`
    before: TrialPhase | None = None
    after: TrialPhase | None = None
    method: str | None = None
    predicted: Gain | None = None
    measured: Gain | None = None

    def conclude(
        self, before: TrialPhase, after: TrialPhase, progress: tuple[float, float] | None
    ) -> None:
        """Set `measured`. `progress` is the counters' speed-up and its relative standard error."""
        self.before, self.after = before, after
        if min(before.samples, after.samples) < MIN_SAMPLES:
            return
        gains = {"progress": _measured_gain(*progress, "progress")} if progress else {}
        if gain := _gain_by_time(before, after):
            gains["time"] = gain
        if gains:
            self.method, self.measured = "+".join(gains), _weighted_mean(*gains.values())
        elif gain := _gain_by_latency(before, after):
            self.method, self.measured = "latency", gain
