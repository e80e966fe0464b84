"""Shares stay those of time when a long run has lowered the timer's rate."""

import math

import numpy as np
import pytest

from memtrace.analysis.heatmap.counts import HeatCounts
from memtrace.analysis.result import Result, at_first_rate
from memtrace.capture.rate import TimerRate
from memtrace.model.perf.attr import Attr, Flag
from memtrace.model.query import HALVING_TIMES, LATE_HALVING_TIMES
from memtrace.model.samples import NA, Samples, constant
from memtrace.model.sources import SOURCES
from memtrace.model.stream import Accounting, Batch, Event, Info
from memtrace.model.text import label
from memtrace.model.waiting import ERROR_FLOOR, waiting_of_run
from memtrace.render.export import as_folded

PERIOD = 10**9 // 997
SECOND = 10**9


def timer_info():
    event = Event("timer", None, Attr(sample_period=997, flags=Flag.FREQ))
    return Info(SOURCES["timer"], [event], frozenset())


def row(count, period, **columns):
    columns |= {"event": label("timer"), "samples": count, "period": count * period}
    columns |= {"weight": 0, "weighted_samples": 0}
    return Samples({name: constant(value, 1) for name, value in columns.items()})


def test_folded_stacks_count_at_the_first_rate():
    early = row(800, PERIOD, pid=1, stack=NA, other=0)
    late = row(100, 8 * PERIOD, pid=2, stack=NA, other=0)
    rows = Samples.concatenate([early, late])
    lines = as_folded(Result(timer_info(), ("pid", "stack"), rows, Accounting()))
    assert [line.split()[-1] for line in lines] == ["800", "800"]


def test_a_heat_map_does_not_fade():
    cells = HeatCounts(physical=True, grain=4096, step=SECOND)
    spans = [(SECOND, 5 * SECOND), (5 * SECOND, 9 * SECOND)]
    for span, factor in zip(spans, (1, 8), strict=True):
        cells.add(Batch(row(3200 // factor, factor * PERIOD, phys_page=4096), span=span))
    rows = at_first_rate(timer_info(), cells.rows())
    assert rows.take(rows["slice"] < 4).total() == rows.take(rows["slice"] >= 4).total() == 3200


def factors(busy_cpus, seconds, halve_at=LATE_HALVING_TIMES, duration=float("inf")):
    """The period in each second of a run, as a multiple of the first."""
    rate, found = TimerRate(PERIOD, halve_at), []
    for age in range(1, seconds + 1):
        found.append(rate.period // PERIOD)
        rate.account(Accounting(counted=-(-int(busy_cpus * SECOND) // rate.period), filtered=9000))
        rate.period = rate.longer_period(age, duration - age) or rate.period
    return found


def test_the_period_doubles_whenever_the_targets_cpu_time_does():
    assert factors(1, 100) == [1] * 5 + [2] * 5 + [4] * 10 + [8] * 20 + [16] * 60
    assert factors(1, 30, HALVING_TIMES) == [1] * 3 + [2] * 2 + [4] * 5 + [8] * 10 + [16] * 10
    assert factors(64, 1000)[-1] == factors(64, 1000, HALVING_TIMES)[-1] == 64
    assert factors(8, 7) == [1] * 5 + [16] * 2
    assert factors(0.1, 45) == [1] * 45


def test_samples_count_before_they_are_drained():
    rate = TimerRate(PERIOD, HALVING_TIMES)
    assert rate.longer_period(3, 100, undrained=2000) is None
    assert rate.longer_period(3, 100, undrained=3000) == 2 * PERIOD


def test_the_rate_stays_if_it_was_chosen_or_the_run_is_about_to_end():
    assert factors(8, 60, halve_at=()) == [1] * 60
    assert factors(8, 14, duration=14) == [1] * 14


def test_the_shares_of_waiting_and_of_the_kernel_go_by_time():
    """Ten seconds in the kernel at the full rate, and ten of waiting at an eighth of it."""
    total = Accounting(seen=10_000, not_memory=10_000, in_kernel=10_000)
    late = Accounting(seen=1250, counted=1250)
    total.set_period(PERIOD)
    late.set_period(8 * PERIOD)
    total.add(late)
    info = timer_info()
    info.kernel_functions = dict
    waiting = waiting_of_run(row(1250, 8 * PERIOD, wait_ns=10_000 * PERIOD), total, info)
    assert (waiting.wait_share, waiting.kernel_share) == pytest.approx((0.5, 0.5))
    assert waiting.cpu_ns == 20_000 * PERIOD


def test_the_sampling_error_is_that_of_an_experiment_with_unequal_periods():
    """Each sample of a simulated run waits with even odds, and late ones stand for more time."""
    counts, periods = np.array([2500, 200]), np.array([PERIOD, 64 * PERIOD])
    total = Accounting()
    for count, period in zip(counts.tolist(), periods.tolist(), strict=True):
        part = Accounting(seen=count + 500, counted=count, filtered=500)
        part.set_period(period)
        total.add(part)
    cpu_ns = int(counts @ periods)
    shares = np.random.default_rng(1).binomial(counts, 0.5, (20_000, 2)) @ periods / cpu_ns
    rows = row(2700, cpu_ns // 2700, wait_ns=cpu_ns // 2)
    info = timer_info()
    info.kernel_functions = dict
    error = waiting_of_run(rows, total, info).wait_error
    assert error == pytest.approx(math.hypot(2 * shares.std(), ERROR_FLOOR), rel=0.02)
