"""Adding to live samples what BPF cannot: the analyses of their code, and the microbenchmarks.

The results go into the samples' own columns, in the formats of `words`, so a recording keeps them.
All of this work is spent only on code that has enough samples, and is bounded.
"""

import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from memtrace.model.groupby import GroupBy
from memtrace.model.resolver import function_at
from memtrace.model.samples import NA, Samples, constant
from memtrace.timer.architecture import Architecture
from memtrace.timer.waiting.code import LINE, CodeCache, LoopModel
from memtrace.timer.waiting.words import Calibration, Slowdowns

# An access is analysed when it has so many samples. Each time, more of the code around it is known.
_SAMPLES_TO_ANALYZE = (16, 256)
# In time, every access gets that many. So it must also have a share of a batch, a larger one once
# the run has had as many samples as a short one. An analysis takes some milliseconds.
_EARLY_SHARE_TO_ANALYZE, _LATE_SHARE_TO_ANALYZE, _EARLY_SAMPLES = 0.003, 0.015, 4000
_FEWEST_LATE_SAMPLES = 8  # in that batch, or a small one would give any access its share by chance
# From then on, analyses are also spaced so that they take this share of a CPU at most, except those
# of an access that has a major share of the samples.
_ANALYSIS_BUDGET, _MAJOR_SHARE = 0.002, 0.1
# Measurements are made after so many samples: not at once, which would hold up a short command, and
# several times, since a busy neighbour can spoil one of them.
_SAMPLES_TO_CALIBRATE = (50, 400, 1000, 2000, 4000)
_SAMPLES_TO_BENCHMARK = (200, 600, 1500)
MAX_BENCHMARKS, BENCHMARK_INTERVAL = 12, 60  # After the first few, one runs in so many seconds.
_KEPT_ADDRESSES = 64
_FEWEST_ROWS = 8  # Of a shorter column, as in a stencil, the outer loops decide what stays cached.
_CODE_COLUMNS = ("loop_shape", "footprint", "address_origin", "access_traits")


def _reaches(before: int, after: int, thresholds: Sequence[int]) -> bool:
    return any(before < threshold <= after for threshold in thresholds)


@dataclass
class _LoopBenchmark:
    """The measurements of one model, which all accesses with that model share."""

    samples: int = 0
    runs: list[Slowdowns] = field(default_factory=list)
    word: int = NA


@dataclass
class _AccessSite:
    """What is known of one instruction that accesses memory."""

    samples: int = 0
    analyzed_at: int = 0  # its samples at the time of the last analysis
    addresses: list[int] = field(default_factory=list)  # a few of those that it was sampled at
    words: tuple[int, ...] = (NA,) * len(_CODE_COLUMNS)
    model: LoopModel | None = None


def _with_columns(model: LoopModel, addresses: list[int]) -> LoopModel | None:
    """Complete the model of a loop that walks down the columns of a matrix.

    A loop over an array of structs stays at one offset within its stride. A walk down columns is
    seen at many, and the greatest common divisor of those is the size of an element.
    """
    stride, known = model.shape.stride, np.array(addresses, np.int64)
    if stride <= 2 * LINE or len(set(known % stride)) < len(known) / 8 or not len(known):
        return model._replace(trip_count=None)
    rows = min(int(np.ptp(known)) // stride + 1, model.trip_count or 1 << 30)
    if rows < _FEWEST_ROWS:
        return None
    step = int(np.gcd.reduce(known - known[0], initial=LINE))
    return model._replace(trip_count=1 << round(np.log2(rows)), column_step=step)


class ProbeContext:
    """Fills in the columns that describe the code, `slowdowns` and the calibration."""

    def __init__(self, architecture: Architecture, finds_footprints: bool = True) -> None:
        """Only advice uses footprints, so a run that gives none can leave them N/A."""
        self._architecture, self._finds_footprints = architecture, finds_footprints
        self._code = CodeCache()
        self._sites: dict[int, _AccessSite] = {}
        self._benchmarks: dict[LoopModel, _LoopBenchmark] = {}
        self._benchmark_credit, self._credited_at = float(MAX_BENCHMARKS), time.monotonic()
        self._samples, self._next_minor_analysis = 0, 0.0
        self._calibrations: list[Calibration] = []
        self._calibration = (NA, NA)

    def learn(self, key: int, code: bytes, pid: int, ip: int, registers: Sequence[int]) -> None:
        """Keep the code and the registers that a deferred sample brought."""
        if self._code.is_full:
            self._code, self._sites, self._benchmarks = CodeCache(), {}, {}
        self._code.add(key, code, pid, ip, registers)

    def _analyze(self, place: int, site: _AccessSite) -> None:
        architecture, region = self._architecture, self._code.region(place)
        shape, model = function_at(architecture.loop_analysis)(region)
        footprint = None
        if self._finds_footprints:
            footprint = function_at(architecture.footprint_finder)(region.code, region.anchor)
        origin = function_at(architecture.origin_analysis)(region, self._code.callers)
        traits = function_at(architecture.traits_finder)(region)
        results = (shape, footprint, origin, traits)
        site.words = tuple(each.pack() if each else NA for each in results)
        site.model = model and _with_columns(model, site.addresses)

    def _may_benchmark(self) -> bool:
        """A token bucket, which bounds the time that microbenchmarks take in a long run."""
        now = time.monotonic()
        earned = (now - self._credited_at) / BENCHMARK_INTERVAL
        credit = min(self._benchmark_credit + earned, MAX_BENCHMARKS)
        self._benchmark_credit, self._credited_at = credit - (credit >= 1), now
        return credit >= 1

    def _slowdowns(self, model: LoopModel, new_samples: int) -> int:
        benchmark = self._benchmarks.setdefault(model, _LoopBenchmark())
        benchmark.samples += new_samples
        runs_due = sum(benchmark.samples >= each for each in _SAMPLES_TO_BENCHMARK)
        if len(benchmark.runs) < runs_due and self._calibrations and self._may_benchmark():
            benchmark.runs.append(function_at(self._architecture.microbenchmark)(model))
            benchmark.word = Slowdowns(*np.median(benchmark.runs, axis=0)).pack()
        return benchmark.word

    def _analyze_if_worthwhile(self, place: int, site: _AccessSite, new: int, total: int) -> None:
        """`new` of the batch's `total` samples are at this site."""
        is_early, began = self._samples < _EARLY_SAMPLES, time.thread_time()
        is_in_budget = time.monotonic() >= self._next_minor_analysis
        late_share = _LATE_SHARE_TO_ANALYZE if is_in_budget else _MAJOR_SHARE
        late_need = max(late_share * total, _FEWEST_LATE_SAMPLES)
        if new >= (_EARLY_SHARE_TO_ANALYZE * total if is_early else late_need):
            site.analyzed_at = site.samples
            self._analyze(place, site)
            pause = 0 if is_early else (time.thread_time() - began) / _ANALYSIS_BUDGET
            self._next_minor_analysis = time.monotonic() + pause

    def _words_at(self, place: int, addresses: list[int], batch_size: int) -> tuple[int, ...]:
        """`addresses` has one for each new sample at `place`."""
        site = self._sites.get(place) or self._sites.setdefault(place, _AccessSite())
        site.samples += len(addresses)
        if len(site.addresses) < _KEPT_ADDRESSES:
            site.addresses += [each for each in addresses if each != NA][:_KEPT_ADDRESSES]
        if _reaches(site.analyzed_at, site.samples, _SAMPLES_TO_ANALYZE):
            self._analyze_if_worthwhile(place, site, len(addresses), batch_size)
        return *site.words, self._slowdowns(site.model, len(addresses)) if site.model else NA

    def _calibrate(self) -> None:
        self._calibrations.append(function_at(self._architecture.calibrator)())
        self._calibration = Calibration(*np.median(self._calibrations, axis=0)).pack()

    def complete(self, samples: Samples) -> None:
        """Fill in the columns of a batch."""
        if _reaches(self._samples, self._samples + len(samples), _SAMPLES_TO_CALIBRATE):
            with contextlib.suppress(PermissionError):  # as under SELinux; waiting is then N/A
                self._calibrate()
        names = (*_CODE_COLUMNS, "slowdowns")
        sites, unknown = GroupBy(samples["code_place"]), (NA,) * len(names)
        addresses = samples["addr"][np.argsort(sites.ids, kind="stable")].tolist()
        ends = np.cumsum(sites.sizes).tolist()
        by_site = [
            self._words_at(place, addresses[start:end], len(samples))
            if place in self._code
            else unknown
            for place, start, end in zip(sites.keys[0].tolist(), [0, *ends], ends, strict=False)
        ]
        words = np.array(by_site, np.uint64).reshape(-1, len(names))[sites.ids]
        self._samples += len(samples)
        samples.columns |= dict(zip(names, words.T, strict=True))
        samples["calibration_low"], samples["calibration_high"] = (
            constant(word, len(samples)) for word in self._calibration
        )
