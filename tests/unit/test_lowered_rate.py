"""Shares stay those of time when a long run has lowered the timer's rate."""

from memtrace.analysis.heatmap.counts import HeatCounts
from memtrace.analysis.result import Result, at_first_rate
from memtrace.model.perf.attr import Attr, Flag
from memtrace.model.samples import NA, Samples, constant
from memtrace.model.sources import SOURCES
from memtrace.model.stream import Accounting, Batch, Event, Info
from memtrace.model.text import label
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
