"""Measures a running program's rate of progress from its registers, for `advise --try`.

Most loops keep a counter in a register: an index, a pointer or a sum. If a register grows from
one sample at an instruction to the next, its growth per second of CPU time measures the work
done. The unit is unknown, but the rates of two intervals of one program can be compared.

A register that holds a time grows as well: the TSC, a result of clock_gettime, a deadline, or
ticks in any unit. What all clocks have in common is that their rate is the same in both
intervals, so every register with an unchanged rate is ignored. If the program's speed really did
not change, no counter is left, and the caller falls back on its other measurements.
"""

import contextlib
import math
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from memtrace.kernel.perf.ring import Ring
from memtrace.kernel.proc import tasks
from memtrace.model.perf import records
from memtrace.model.perf.attr import SW_CPU_CLOCK, TYPE_SOFTWARE, Attr, Sample
from memtrace.model.samples import Column

MAX_THREADS = 32  # Only the busiest threads are sampled.
MAX_SAMPLES = 100_000  # per thread and interval; later samples are dropped
_ATTR = Attr(
    TYPE_SOFTWARE,
    config=SW_CPU_CLOCK,
    sample_period=503_000,
    sample_type=Sample.TIME | Sample.REGS_USER,
    sample_regs_user=0xFF01FF,  # x86-64's general-purpose registers and the instruction pointer
)
# A sample is stored as a row of the registers in perf's order, followed by the timestamp.
_REGISTER_COUNT, _IP, _TIME = 17, 8, 17
_RECORD_WORDS = 3 + _REGISTER_COUNT  # The header, the timestamp and the ABI come first.
_NO_SAMPLES = np.empty((0, _REGISTER_COUNT + 1), np.uint64)
_RING_BYTES = 1 << 20
_DRAIN_SECONDS = 0.2
_HOT_INSTRUCTIONS = 8  # per thread; registers are compared only at these
_MIN_STEPS = 40  # how often a register must advance to be a counter
_MAX_RESET_SHARE = 0.15  # of its steps, at which a counter may wrap or start again
_SLICES = 8  # An interval is cut into slices, and the spread of their rates gives the error.
_MAX_ERROR = 0.2
_CLOCK_TOLERANCE = 0.03  # A rate that changes by less than this may be that of a clock.

# The samples of one interval, by tid. A sample taken in the kernel has all its registers zeroed.
RegisterSamples = dict[int, Column]
_Floats = NDArray[np.float64]


class Ratio(NamedTuple):
    """A speed-up, with its relative standard error."""

    value: float
    error: float


def _cpu_ns(tid: int) -> int:
    try:
        return int(Path(f"/proc/{tid}/schedstat").read_text().split()[0])
    except OSError:
        return 0


def _parse_samples(data: bytes) -> Column:
    """Find the sample records among a perf buffer's records, by their constant header."""
    words = np.frombuffer(data, np.uint64)
    header = 8 * _RECORD_WORDS << 48 | records.SAMPLE
    headers = words[: max(len(words) - _RECORD_WORDS + 1, 0)] & ~np.uint64(7 << 32)
    starts = np.flatnonzero(headers == header)
    rows: Column = words[starts[:, None] + [*range(3, _RECORD_WORDS), 1]]
    rows[words[starts] >> np.uint64(32) & np.uint64(7) != records.MODE_USER, :_TIME] = 0
    return rows


class RegisterSampler:
    """Samples the registers of the busiest threads of some processes, until it is closed."""

    def __init__(self, pids: Iterable[int]) -> None:
        tids = sorted((tid for pid in pids for tid in tasks.threads(pid)), key=_cpu_ns)
        self._rings: dict[int, Ring] = {}
        for tid in tids[-MAX_THREADS:]:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                self._rings[tid] = Ring(_ATTR, tid, -1, _RING_BYTES)
        self._samples = dict.fromkeys(self._rings, _NO_SAMPLES)
        self._lock, self._closing = threading.Lock(), threading.Event()
        self._drainer = threading.Thread(target=self._drain_until_closed, daemon=True)
        self._drainer.start()

    def _drain(self) -> None:
        for tid, ring in self._rings.items():
            data = ring.read()
            if len(data) > _RING_BYTES - 16 * _RECORD_WORDS:
                # The buffer overflowed. CPU time is counted in samples, so start after the gap.
                self._samples[tid] = _NO_SAMPLES
            elif data and len(self._samples[tid]) < MAX_SAMPLES:
                self._samples[tid] = np.concatenate([self._samples[tid], _parse_samples(data)])

    def _drain_until_closed(self) -> None:
        while not self._closing.wait(_DRAIN_SECONDS):
            with self._lock:
                self._drain()

    def take(self) -> RegisterSamples:
        """Return the samples since the last call, and begin a new interval."""
        with self._lock:
            self._drain()
            samples, self._samples = self._samples, dict.fromkeys(self._rings, _NO_SAMPLES)
        return samples

    def close(self) -> None:
        """Stop sampling."""
        self._closing.set()
        self._drainer.join()
        while self._rings:
            self._rings.popitem()[1].close()


class _Growth(NamedTuple):
    """How one register grew at one instruction during one interval."""

    rate: float  # per sample of the thread, and so per unit of CPU time
    error: float  # the relative standard error of `rate`
    clock_rates: tuple[float, float]  # per unit of CPU time and of wall time, see _clock_rate
    follows_cpu_time: bool  # It clearly stands still while the thread is off the CPU.

    def may_be_clock(self, later: "_Growth") -> bool:
        """Whether it ran at the same rate in both intervals, in CPU time or in wall time."""
        same_in_cpu_time, same_in_wall_time = (
            abs(new - old) <= _CLOCK_TOLERANCE * abs(old)
            for old, new in zip(self.clock_rates, later.clock_rates, strict=True)
        )
        is_not_wall_clock = self.follows_cpu_time or later.follows_cpu_time
        return same_in_cpu_time or (same_in_wall_time and not is_not_wall_clock)


def _clock_rate(steps: _Floats, times: _Floats) -> tuple[float, float]:
    """Fit a register to a time base. Return its rate, and how far it typically strays from it.

    `times` has the time before and after each step. The rate is measured from one change of the
    value to another, so that it is precise even for a coarse clock that rarely ticks.
    """
    moved = np.flatnonzero(steps)
    steps, gaps = steps[moved][1:], np.diff(times[1:][moved])
    steps, gaps = steps[~np.isnan(steps)], gaps[~np.isnan(steps)]
    slices = np.arange(len(steps)) * _SLICES // len(steps)
    rate = float(np.median(np.bincount(slices, steps) / np.maximum(np.bincount(slices, gaps), 1)))
    residuals = np.cumsum(steps - gaps * steps.sum() / max(gaps.sum(), 1))
    return rate, float(np.median(abs(residuals - np.median(residuals))))


def _growth(samples: Column, ip: int, register: int) -> _Growth | None:
    """Return None unless the register moves steadily in one direction at that instruction."""
    positions = np.flatnonzero(samples[:, _IP] == ip)
    steps = np.diff(samples[positions, register]).view(np.int64).astype(float)
    direction = 1 if (steps > 0).sum() >= (steps < 0).sum() else -1
    is_reset = steps * direction < 0
    advances, resets = int((steps * direction > 0).sum()), int(is_reset.sum())
    if advances < _MIN_STEPS or resets > _MAX_RESET_SHARE * (advances + resets):
        return None
    steps[is_reset] = np.nan
    cpu_rate, cpu_misfit = _clock_rate(steps, positions.astype(float))
    wall_rate, wall_misfit = _clock_rate(steps, samples[positions, _TIME].astype(float))
    gaps = np.diff(positions)  # Across a reset, assume that it grew at its average rate.
    steps[is_reset] = gaps[is_reset] * steps[~is_reset].sum() / gaps[~is_reset].sum()
    slice_of_step = positions[1:] * _SLICES // len(samples)
    slice_rates = np.bincount(slice_of_step, steps, _SLICES) * _SLICES / len(samples)
    rate = float(np.median(slice_rates))  # A burst of load on the machine does not move a median.
    if not rate:
        return None
    error = float(slice_rates.std(ddof=1)) / math.sqrt(_SLICES) / abs(rate)
    return _Growth(rate, error, (cpu_rate, wall_rate), cpu_misfit < wall_misfit / 2)


def _counter_ratios(before: Column, after: Column) -> Iterator[Ratio]:
    """Yield the change in rate of each register of one thread that appears to count work."""
    ips, counts = np.unique(before[before[:, _IP] != 0, _IP], return_counts=True)
    for ip in ips[np.argsort(-counts)[:_HOT_INSTRUCTIONS]].tolist():
        for register in range(_REGISTER_COUNT):
            old, new = _growth(before, ip, register), _growth(after, ip, register)
            if old and new and old.rate * new.rate > 0 and not old.may_be_clock(new):
                yield Ratio(new.rate / old.rate, math.hypot(old.error, new.error))


def _thread_speedup(before: Column, after: Column) -> Ratio | None:
    """Return the median of the thread's most precise counters."""
    ratios = [each for each in _counter_ratios(before, after) if each.error < _MAX_ERROR]
    if not ratios:
        return None
    # A sum of measured latencies grows more slowly when the timed code gets faster. So where
    # counters clearly disagree, the lower ones are the ones that do not count work.
    floor = max(each.value * (1 - 3 * each.error) for each in ratios)
    ratios = [each for each in ratios if each.value * (1 + 3 * each.error) >= floor]
    least_error = min(each.error for each in ratios)
    precise = sorted(each for each in ratios if each.error <= 2 * least_error)
    return precise[len(precise) // 2]


def speedup(before: RegisterSamples, after: RegisterSamples, tids: Iterable[int]) -> Ratio | None:
    """Return the speed-up of some threads, if those with a counter took most of their CPU time."""
    weights = {tid: len(before[tid]) for tid in tids if tid in before}
    ratios = {tid: each for tid in weights if (each := _thread_speedup(before[tid], after[tid]))}
    covered = sum(weights[tid] for tid in ratios)
    if 2 * covered <= sum(weights.values()):
        return None
    # The work of the first interval would now take this fraction of its CPU time.
    remaining = sum(weights[tid] / each.value for tid, each in ratios.items()) / covered
    error = sum(weights[tid] * each.error for tid, each in ratios.items()) / covered
    return Ratio(1 / remaining, error)
