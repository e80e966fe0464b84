"""The timer's rate falls in a long run, and its samples still add up to the target's CPU time."""

import contextlib

import pytest

from memtrace.model.query import Query, Target
from memtrace.model.samples import Samples
from memtrace.model.stream import Accounting
from memtrace.perfdata.writer import PerfDataWriter
from memtrace.run import Run
from memtrace.sources.plan import Sampling
from tests.support import on_demand
from tests.support.harness import memtrace_json, workload

PERIOD = 10**9 // 997
QUERY = Query(("pid", "tid", "time", "ip"), each=True, interval=0.05, halve_at=(0.2, 0.4, 0.8))


def sampled(sampling, recording):
    """Sample 2 seconds of a loop's CPU time. Returns the samples, the counts and that time."""
    with (
        on_demand.loop(
            "congruential_gather", 1 << 20, program=workload("held_out_loops")
        ) as program,
        Run(Target(pids=(program.pid,)), sampling) as run,
    ):
        info = run.start(QUERY)
        _, cpu_ns = program.work(2)
        run.stop()
        batches = list(run)
    counts = Accounting()
    with contextlib.closing(PerfDataWriter(str(recording), info)) as writer:
        for batch in batches:
            counts.add(batch.accounting)
            writer.write(batch, {})
        writer.finish()
    return Samples.concatenate([batch.samples for batch in batches]), counts, cpu_ns


def test_the_default_rate_falls_and_the_time_adds_up(tmp_path):
    samples, counts, cpu_ns = sampled(Sampling("timer"), tmp_path / "perf.data")
    assert {PERIOD, 8 * PERIOD} <= set(samples["period"].tolist())
    assert counts.seen < 0.75 * cpu_ns / PERIOD
    assert counts.cpu_ns == pytest.approx(cpu_ns, rel=0.25)
    (row,) = memtrace_json("hist", "--by", "event", "-i", tmp_path / "perf.data")["rows"]
    assert row["period"] == samples.total("period")


def test_the_rate_falls_on_time_although_drains_are_rare():
    query = Query(("pid", "tid", "time", "ip"), interval=30, halve_at=(0.3, 0.3, 0.3))
    with (
        on_demand.loop("congruential_gather", 1 << 20, program=workload("held_out_loops")) as loop,
        Run(Target(pids=(loop.pid,)), Sampling("timer")) as run,
    ):
        run.start(query)
        _, cpu_ns = loop.work(2)
        run.stop()
        seen = sum(batch.accounting.seen - batch.accounting.filtered for batch in run)
    # On time, it takes about 0.3 of the full rate's samples. No regular drain comes before 5 s.
    assert seen < 0.6 * cpu_ns / PERIOD


def test_a_chosen_rate_stays(tmp_path):
    samples, _, _ = sampled(Sampling("timer", freq=997), tmp_path / "perf.data")
    assert set(samples["period"].tolist()) == {PERIOD}
