"""Targets and conditions at their extremes. Each run ends in a result whose accounting adds up."""

import contextlib
import json
import signal
from pathlib import Path

import pytest

from memtrace.capture.events import PerfEventSet
from memtrace.model.query import Query, Target
from memtrace.run import Run
from memtrace.sources.plan import Sampling
from tests.support.busy import busy
from tests.support.faults import IN_REGION, OWN_NAMESPACE, PAGE_COUNTS, attached, launched
from tests.support.harness import (
    checked,
    memtrace,
    memtrace_json,
    running,
    samples_by,
    sampling,
    workload,
)


@contextlib.contextmanager
def setting(path, value):
    before = Path(path).read_text()
    Path(path).write_text(str(value))
    try:
        yield
    finally:
        Path(path).write_text(before)


def test_2000_threads_with_1024_descriptors():
    options = ("hist", *IN_REGION, "-W", "--by", "tid")
    report, _ = attached(options, workload("crowd"), 2000, before=("prlimit", "--nofile=1024:"))
    assert [row["samples"] for row in report["rows"]] == [3] * 2000


def test_a_storm_of_forks_and_execs():
    options = ("hist", *IN_REGION, "--by", "pid,comm,sym,mapping")
    report, _ = attached(options, workload("storm"), 5003, "/bin/true")
    assert samples_by(report, "comm", "sym", "mapping") == {("storm", "main", "anon"): 7 * 5003}
    assert report["accounting"]["lost_records"] == 0


@pytest.mark.parametrize("stage", ["before", "after"])
def test_a_target_that_exits_during_attach(monkeypatch, stage):
    attach = PerfEventSet.open_on_process_trees
    with running(workload("crowd"), 200) as process:

        def exiting(events, pids):
            if stage == "before":
                process.communicate("\n")
            found = attach(events, pids)
            if stage == "after":
                process.communicate("\n")
            return found

        monkeypatch.setattr(PerfEventSet, "open_on_process_trees", exiting)
        process.stdout.readline()
        with Run(Target((process.pid,)), Sampling("faults")) as run:
            run.start(Query(("pid", "sym")))
            assert [(b.accounting.seen, len(b.samples)) for b in run] == [(0, 0)]


def test_threads_that_exit_while_we_attach_to_them(monkeypatch):
    attach = PerfEventSet.open_on_process_trees
    with running(workload("crowd"), 2000) as process:
        monkeypatch.setattr(
            PerfEventSet,
            "open_on_process_trees",
            lambda *a: (print(file=process.stdin), attach(*a))[1],
        )
        process.stdout.readline()
        with Run(Target((process.pid,)), Sampling("faults")) as run:
            run.start(Query(("pid",)))
            batches = list(run)
    assert sum(b.accounting.seen for b in batches) == sum(b.samples.total() for b in batches)


@pytest.mark.parametrize("scans, warnings", [(1, 1), (2, 0)])
def test_an_attach_that_ends_on_new_threads_warns(monkeypatch, scans, warnings):
    monkeypatch.setattr("memtrace.capture.events._MAX_SCANS", scans)
    with running(workload("crowd"), 200) as process:
        process.stdout.readline()
        with Run(Target((process.pid,)), Sampling("faults")) as run:
            run.start(Query(("pid",)))
            assert ["may not be sampled" in note for note in run.notes] == [True] * warnings


def test_a_reused_pid_is_another_process():
    first, second = (workload("named", f"-DTOUCH=touch_{n}", f"-DCOUNT={n}") for n in (17, 23))
    as_500 = "echo 499 > /proc/sys/kernel/ns_last_pid"
    script = f"{as_500}; {first}; {as_500}; {second}; true"
    options = ("hist", *IN_REGION, "--all-user", "--by", "pid,sym")
    report, _ = launched(options, "sh", "-c", script, before=OWN_NAMESPACE)
    assert samples_by(report, "pid", "sym") == {(500, "touch_17"): 17, (500, "touch_23"): 23}


def test_the_next_holder_of_the_targets_pid_is_not_sampled(tmp_path):
    script = f"""echo 499 > /proc/sys/kernel/ns_last_pid; sleep 100 &
        "$@" -p 500 2> {tmp_path}/said & tracer=$!
        until grep -q sampling {tmp_path}/said; do sleep 0.1; done
        kill -STOP $tracer; kill 500; wait 500
        echo 499 > /proc/sys/kernel/ns_last_pid; {workload("pages")} >&2
        kill -CONT $tracer; wait $tracer"""
    before = (*OWN_NAMESPACE, "sh", "-c", script, "sh")
    assert memtrace_json("hist", *IN_REGION, "--by", "pid", before=before, input="")["rows"] == []


def test_4_million_distinct_pages():
    command = (workload("refault"), 4_000_037, 1, "lean")
    done = memtrace("hist", *IN_REGION, "--by", "page", "--csv", "--", *command, input="")
    counts = [int(line.split(",")[1]) for line in done.stdout.splitlines()[1:]]
    assert "= 4,000,037 counted" in done.stderr and "+ 0 lost" in done.stderr
    assert counts == [1] * 2_000_000 + [2_000_037]
    assert "2,000,037 samples were folded into (other)" in done.stderr


def stopped_during(command, *options):
    """What memtrace prints if it is stopped for the whole of a workload's life."""
    with running(*command) as process:
        process.stdout.readline()
        with sampling(*options, "-p", process.pid) as tracer:
            tracer.send_signal(signal.SIGSTOP)
            process.communicate("\n")
            tracer.send_signal(signal.SIGCONT)
            output, said = tracer.stdout.read(), tracer.stderr.read()
            assert tracer.wait() == 0, said
    return output, said


def test_a_stopped_recorder_reports_what_its_rings_lost(tmp_path):
    options = ("record", *IN_REGION, "--ring-size", "64K", "-o", tmp_path / "a")
    _, said = stopped_during((workload("refault"), 1009, 101), *options)
    counts = memtrace_json("hist", "--by", "pid", "-i", tmp_path / "a")["accounting"]
    assert counts["counted"] + counts["lost"]["ring_full"] == 1009 * 101
    assert f"{counts['lost']['ring_full']:,} samples were lost (ring_full)" in said


def test_a_stopped_collector_reports_lost_records():
    options = ("hist", *IN_REGION, "--by", "sym", "--ring-size", "4K", "--json")
    output, said = stopped_during((workload("storm"), 503, "/bin/true"), *options)
    counts = checked(json.loads(output))["accounting"]
    assert counts["counted"] == 7 * 503
    assert counts["lost_records"] > 1000 and "records were lost" in said


def test_a_throttled_rate():
    with busy("heavy") as heavy, setting("/proc/sys/kernel/perf_event_max_sample_rate", 1000):
        options = ("-e", "timer", "-c", 50_000, "--by", "pid", "-p", heavy.pid, "--duration", 1)
        done = memtrace("hist", "--json", *options)
    assert checked(json.loads(done.stdout))["accounting"]["throttled"] > 10
    assert "throttled" in done.stderr


def test_two_at_once():
    options = ("hist", *IN_REGION, "-W", "--by", "page_size,sym", "--json")
    with running(workload("pages")) as process:
        process.stdout.readline()
        with (
            sampling(*options, "-p", process.pid) as one,
            sampling(*options, "-p", process.pid) as two,
        ):
            process.communicate("\n")
            reports = [checked(json.load(tracer.stdout)) for tracer in (one, two)]
    assert [samples_by(report, "page_size") for report in reports] == [PAGE_COUNTS] * 2
