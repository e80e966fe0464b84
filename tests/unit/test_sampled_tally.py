"""The bounded sample: its size, and the shares and totals that it estimates."""

import numpy as np
import pytest

from memtrace.analysis.sampled_tally import SampledTally
from memtrace.model.samples import Samples, constant
from memtrace.model.sources import SOURCES

MS = 1_000_000


def batch(phase, length, period, first_address=0, weight=None):
    columns = {"event": 1, "phase": phase, "period": period, "local_weight": weight or period}
    columns = {name: constant(value, length) for name, value in columns.items()}
    columns["addr"] = np.arange(first_address, first_address + length, dtype=np.uint64)
    samples = Samples.single(columns, length)
    samples["wait_ns"] = constant(period // 4, length)
    return samples


def share(rows, phase, measure="samples"):
    return rows.take(rows["phase"] == phase).total(measure) / rows.total(measure)


def test_a_short_run_at_one_rate_is_kept_whole():
    tally = SampledTally(["phase", "addr"], SOURCES["timer"])
    for phase in range(3):
        tally.add(batch(phase, 1000, MS))
    rows = tally.rows()
    assert (len(rows), rows.total(), rows.total("period")) == (3000, 3000, 3000 * MS)


def test_a_long_run_is_capped_and_keeps_its_shares_and_totals():
    tally = SampledTally(["phase", "addr"], SOURCES["timer"], max_rows=10_000)
    for number in range(400):
        tally.add(batch(number < 100, 1000, MS, 1000 * number))
    rows = tally.rows()
    assert 5000 < len(rows) == rows.total() <= 10_000
    assert share(rows, 1) == pytest.approx(0.25, abs=0.02)
    assert rows.total("period") == rows.total("weight") == pytest.approx(400_000 * MS, rel=0.04)
    assert rows.total("wait_ns") == pytest.approx(100_000 * MS, rel=0.04)


@pytest.mark.parametrize("keys", [["phase", "addr"], ["phase"]])
def test_counts_follow_time_when_the_rate_was_lowered(keys):
    tally = SampledTally(keys, SOURCES["timer"])
    tally.add(batch(0, 40_000, MS))
    tally.add(batch(1, 5000, 8 * MS))
    rows = tally.rows()
    assert share(rows, 0) == pytest.approx(0.5, abs=0.02)
    assert share(rows, 0, "period") == pytest.approx(0.5, abs=0.02)
    assert rows.total("period") / rows.total() == pytest.approx(8 * MS)


def test_hardware_samples_keep_their_mean_latency_whatever_their_period():
    tally = SampledTally(["phase", "addr"], SOURCES["hardware"], max_rows=10_000)
    tally.add(batch(0, 50_000, 10, weight=300))
    tally.add(batch(1, 50_000, 90, weight=100))
    rows = tally.rows()
    assert len(rows) <= 10_000
    assert share(rows, 0) == pytest.approx(0.5, abs=0.02)
    assert rows.total("weight") / rows.total("weighted_samples") == pytest.approx(200, rel=0.03)
    assert rows.total("period") == pytest.approx(5_000_000, rel=0.04)
