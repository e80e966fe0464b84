"""The hardware source from the command line: on a real PMU, and with faults standing in for one."""

import json
import os
import re
import sys
from dataclasses import replace

import pytest

from memtrace.capture import planning
from memtrace.doctor.check import CheckStatus
from memtrace.doctor.selftest import self_test
from memtrace.kernel.perf import perf_event
from memtrace.model.query import Query, Target
from memtrace.model.sources import SOURCES
from memtrace.model.stream import Accounting
from memtrace.render.heading import accounting_line, loss_warnings
from memtrace.run import Run
from memtrace.sources.choose import make_plan
from memtrace.sources.plan import Sampling, SourceUnavailable
from tests.support import sysfs
from tests.support.harness import memtrace, memtrace_json, samples_by, workload

TOUCH = "touch 0 211\n"
ON_TWO_CPUS = """
import os, time
for cpu, seconds in ((0, 0.1), (1, 0.3)):
    os.sched_setaffinity(0, {cpu})
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass
"""


def test_a_real_pmu_gives_true_addresses_pages_and_latencies():
    try:
        make_plan(Sampling("hardware"), frozenset())
    except SourceUnavailable as reason:
        pytest.skip(f"no PMU that samples memory: {reason}")
    checks = self_test(SOURCES["hardware"])
    assert {check.verdict for check in checks} == {CheckStatus.OK}, checks


@pytest.fixture
def use(tmp_path, monkeypatch):
    return lambda machine: monkeypatch.setenv("SYSFS_PATH", str(sysfs.build(tmp_path, machine)))


def test_auto_takes_the_pmu_that_sysfs_lists(use):
    use("pretend_pebs")
    options = ("-c", 1, "--by", "addr,page_size,phys_addr")
    report = memtrace_json("hist", *options, "--", workload("guest"), input=TOUCH)
    assert report["source"] == "hardware"
    assert [event["name"] for event in report["events"]] == ["cpu/mem-loads,ldlat=30/"]
    touched = [row for row in report["rows"] if row["addr"].endswith("008") and row["phys_addr"]]
    assert len(touched) >= 211
    assert {row["page_size"] for row in touched} == {4096}


def test_the_default_report_runs_the_timer_beside_the_pmu(use):
    use("pretend_pebs")
    command = ("-c", 1, "--", workload("halves"), 1)
    said = memtrace(*command).stdout
    assert re.search(r"(?s)aits\sfor\smemory\s.*\n +\d+%  far +halves.c", said), said
    assert re.search(r"(?s)probed by the timer.*Source: hardware.*cpu/mem-loads", said), said
    report = memtrace_json("report", *command)
    assert report["source"] == "hardware" and report["memory"]["wait_share"] > 0.02


def test_advise_runs_the_timer_beside_the_pmu(use):
    use("pretend_pebs")
    advice = json.loads(memtrace("advise", "--json", "--", workload("halves"), 1).stdout)
    assert advice["source"] == "hardware" and advice["memory"]["wait_share"] > 0.02
    assert advice["fault_accounting"]["counted"]


@pytest.mark.parametrize("options", ["--phys-data", "--sort sym", "-e hardware", "--no-probe"])
def test_other_reports_keep_to_the_pmu(use, options):
    use("pretend_pebs")
    said = memtrace(*options.split(), "-c", 1, "--", workload("guest"), input=TOUCH).stdout
    assert "Source: hardware" in said and not re.search(r"aits\sfor\smemory", said)


def test_script_live_and_from_a_recording(use, tmp_path):
    use("pretend_pebs")
    sampled = ("-e", "hardware", "-c", 1, "--", workload("guest"))
    memtrace("record", "-o", tmp_path / "a", *sampled, input=TOUCH)
    for origin in (sampled, ("-i", tmp_path / "a")):
        printed = memtrace("script", "-F", "addr,sym,dso", *origin, input=TOUCH).stdout
        assert len(re.findall(r"^ *[0-9a-f]+008\b", printed, re.M)) >= 211


def test_the_stack_of_a_precise_event_is_that_of_the_fault(use):
    use("pretend_pebs")
    options = ("-c", 1, "-g", "--by", "stack", "--all-user", "--", workload("guest", "-O0"))
    precise, plain = (
        max(memtrace_json("hist", "-e", source, *options, input=TOUCH)["rows"], key=by_samples)
        for source in ("hardware", "faults")
    )
    assert (precise["stack"], precise["samples"]) == (plain["stack"], 211)


def by_samples(row):
    return row["samples"]


def test_events_without_a_weight_still_have_shares(use):
    use("pretend_pebs")
    said = memtrace("-c", 1, "--sort", "comm", "--", workload("guest"), input=TOUCH).stdout
    assert "100.00%" in said


def test_a_pmu_is_opened_only_on_its_own_cpus(use, tmp_path):
    use("pretend_pebs")
    (tmp_path / "sys-pretend_pebs/devices/cpu/cpus").write_text("0\n")
    command = ("sh", "-c", f"for c in 0 1; do taskset -c $c {workload('guest')}; done")
    options = ("-c", 1, "--by", "cpu", "-a", "--", *command)
    report = memtrace_json("hist", *options, before=("unshare", "-pf", "--mount-proc"), input="")
    assert {*samples_by(report, "cpu")} == {0}


def test_a_pmu_that_the_kernel_refuses_is_passed_over_or_named(use, tmp_path):
    use("skylake")
    (tmp_path / "sys-skylake/devices/cpu/type").write_text("9999\n")
    assert memtrace_json("hist", "--by", "pid", "--", "true")["source"] != "hardware"
    said = memtrace("-e", "hardware", "--", "true", status=1).stderr
    assert said.startswith("memtrace: error: the kernel refuses cpu/mem-loads,ldlat=30/")


@pytest.mark.parametrize("machine", ["pretend_ibs", "pretend_pebs"])
def test_auto_passes_over_a_pmu_whose_samples_have_no_address(use, tmp_path, machine):
    use(machine)
    if machine == "pretend_pebs":  # Make its loads the cpu-clock event, as the pretend IBS is.
        (tmp_path / "sys-pretend_pebs/devices/cpu/events/mem-loads").write_text("event=0,ldlat=3\n")
    done = memtrace("hist", "--json", "--by", "pid", "--", "true")
    assert json.loads(done.stdout)["source"] == "timer"
    assert re.search("carry no data address.*so the source is timer", done.stderr)
    chosen = memtrace_json("hist", "-e", "hardware", "--by", "pid", "--", "true")
    assert chosen["source"] == "hardware"


@pytest.mark.parametrize(("machine", "source"), [("pretend_pebs", "hardware"), ("no_pmu", "timer")])
def test_a_default_rate_over_the_kernels_limit_is_lowered(use, tmp_path, machine, source):
    use(machine)
    (tmp_path / "limit").write_text("500\n")
    mount = 'mount --bind "$0" /proc/sys/kernel/perf_event_max_sample_rate && exec "$@"'
    before = ("unshare", "--mount", "sh", "-c", mount, tmp_path / "limit")
    done = memtrace("hist", "-v", "--json", "--by", "pid", "--", "true", before=before)
    assert json.loads(done.stdout)["source"] == source
    assert "sample_freq=375" in done.stderr
    assert "lowered to 375 samples a second" in " ".join(done.stderr.split())


def test_events_that_have_the_pmu_to_themselves_are_not_multiplexed(use, tmp_path):
    use("pretend_pebs")
    said = memtrace("record", "-c", 1, "-o", tmp_path / "a", "--", "true").stderr
    counts = memtrace_json("hist", "--by", "pid", "-i", tmp_path / "a")["accounting"]
    assert counts["time_running"] == counts["time_enabled"] > 0
    assert "multiplexed" not in said


def times_with_events_on(cpus, monkeypatch):
    """The accounting of ON_TWO_CPUS, with an event that can run only on each of `cpus`.

    The kernel keeps the times of such an event as it does those of one that waits for a counter.
    """
    open_event, places = perf_event.open_event, iter(cpus)

    def confined(attr, tid=-1, cpu=-1, leader=-1):
        return open_event(attr, tid, next(places) if attr.read_format and tid > 0 else cpu, leader)

    def planned(*args):
        plan = make_plan(*args)
        triggers = [replace(plan.triggers[0], cpus=frozenset({cpu})) for cpu in cpus]
        return replace(plan, triggers=triggers)

    monkeypatch.setattr(perf_event, "open_event", confined)
    monkeypatch.setattr(planning, "make_plan", planned)
    counts = Accounting()
    command = ("taskset", "-c", "1", sys.executable, "-Sc", ON_TWO_CPUS)
    with Run(Target(command=command), Sampling("hardware", period=1)) as run:
        run.start(Query(("pid",), interval=0.1))
        for batch in run:
            counts.add(batch.accounting)
    return counts


def test_time_off_the_pmu_is_reported(use, monkeypatch):
    use("pretend_pebs")
    counts = times_with_events_on([0], monkeypatch)
    assert counts.time_enabled >= 0.39e9
    assert 0.05 < counts.multiplexed_share < 0.6
    percent = f"{counts.time_running / counts.time_enabled:.0%}"
    assert accounting_line(counts).endswith(f"multiplexed: sampled {percent} of the time")
    assert f"on the PMU only {percent} of the time" in loss_warnings(counts)[0]


def test_a_thread_that_moves_between_kinds_of_core_is_not_multiplexed(use, monkeypatch):
    use("pretend_pebs")
    counts = times_with_events_on(range(os.cpu_count()), monkeypatch)
    assert counts.time_running >= 0.39e9
    assert counts.multiplexed_share is None
