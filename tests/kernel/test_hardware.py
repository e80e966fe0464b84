"""The hardware source from the command line: on a real PMU, and with faults standing in for one."""

import pytest

from memtrace.doctor.finding import Verdict
from memtrace.doctor.selftest import self_test
from memtrace.sources.choose import make_plan
from memtrace.sources.plan import Sampling, Unavailable
from tests import sysfs
from tests.support import memtrace, memtrace_json, samples_by, workload

TOUCH = "touch 0 211\n"


def test_a_real_pmu_gives_true_addresses_pages_and_latencies():
    try:
        make_plan(Sampling("hardware"), frozenset())
    except Unavailable as reason:
        pytest.skip(f"no PMU that samples memory: {reason}")
    findings = self_test("hardware")
    assert {finding.verdict for finding in findings} == {Verdict.OK}, findings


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
