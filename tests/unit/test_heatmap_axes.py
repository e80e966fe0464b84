"""Time in the heat map: its axis, and the slice that a sample goes in."""

import re

import numpy as np
import pytest

from memtrace.analysis.heatmap.counts import HeatCounts
from memtrace.model.samples import Samples
from memtrace.model.stream import Batch
from memtrace.render.heatmap import time_axis


@pytest.mark.parametrize("columns", [10, 37, 64, 83, 200])
@pytest.mark.parametrize("each", [1000, 16_384_000, 25e6, 50e6 / 3, 7e9])
def test_ticks_are_at_round_times_and_their_labels_apart(columns, each):
    ruler, labels = time_axis(columns, each)
    found = list(re.finditer(r"\S+", labels))
    assert len(ruler) == columns and len(labels) <= columns + 1 and found[0][0] == "0"
    for label in found[1:]:
        assert ruler[label.start()] == "+"
        assert len(re.fullmatch(r"([0-9.]+)[a-z]+", label[0])[1].replace(".", "").strip("0")) <= 3


def test_an_example():
    assert time_axis(32, 50e6) == (
        "+---------+---------+---------+-",
        "0         500ms     1s",
    )


@pytest.mark.parametrize(("has_times", "rare"), [(True, 7), (False, 4)])
def test_a_late_drain_is_no_burst(has_times, rare):
    columns = {"event": [1, 1], "phys_page": [0, 4096]}
    if has_times:
        columns |= {"time": [1001, 1750], "last_time": [1999, 1750]}
    samples = Samples.single({name: np.array(it, np.uint64) for name, it in columns.items()}, 2)
    samples["samples"] = np.array([103, 1], np.uint64)
    heat = HeatCounts(physical=True, grain=4096, step=100)
    heat.add(Batch(samples, span=(1000, 1999)))
    rows = heat.rows()
    busy = rows.take(rows["block"] == 0)
    assert sorted(busy["slice"].tolist()) == list(range(10)) and busy.total() == 103
    assert set(busy["samples"].tolist()) == {10, 11}
    assert rows["slice"][rows["block"] == 4096].tolist() == [rare]


def test_single_samples_of_a_late_drain_keep_their_times():
    columns = {"event": [1, 1], "phys_page": [0, 0], "time": [1150, 1850]}
    samples = Samples.single({name: np.array(it, np.uint64) for name, it in columns.items()}, 2)
    heat = HeatCounts(physical=True, grain=4096, step=100)
    heat.add(Batch(samples, span=(1000, 1999)))
    assert sorted(heat.rows()["slice"].tolist()) == [1, 8]
