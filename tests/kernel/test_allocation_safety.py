"""--allocations must not change what its target computes, whatever that does to stacks or code."""

import json
import signal
import subprocess
from itertools import product

import pytest

from tests.support.allocation_sites import KEYS, WORKLOADS, patched_target
from tests.support.harness import checked, memtrace, samples_by, sampling, workload

HIST = ("hist", "--json", "-e", "faults")


def report_of(done):
    return checked(json.loads(done.stdout))


@pytest.mark.parametrize("level", ["-O0", "-O2"])
def test_fibers_that_switch_inside_malloc_under_a_late_seccomp_filter(level):
    program = workload("fibers", level, "-fno-builtin")
    alone = subprocess.run([program], capture_output=True, text=True, check=True).stderr
    done = memtrace(*HIST, *KEYS, "--", program)
    assert alone == "made 50 and 49\n" and alone in done.stderr
    sites = samples_by(report_of(done), "sym", "alloc_site")
    assert sites == {("touch_a", "make_a"): 50, ("touch_b", "make_b"): 49}


def test_a_sample_inside_malloc_has_its_callers():
    options = ("--allocations", "--by", "stack")
    report = report_of(memtrace(*HIST, *options, "--", workload("owners"), 1, "faults"))
    stacks = [row for row in report["rows"] if "malloc" in row["stack"]]
    assert sum(row["samples"] for row in stacks) > 100
    assert all(row["stack"][-1] == "_start" for row in stacks)


@pytest.mark.parametrize(
    ("style", "when"),
    [*product(["absolute", "trampoline", "inline"], ["early", "late"]), ("writable", "early")],
)
def test_a_patched_munmap_is_followed_or_reported_and_stays_intact(style, when):
    with (
        patched_target(style, when) as (pid, work, sites),
        sampling(*HIST, *KEYS, "-p", pid) as run,
    ):
        work()
        run.send_signal(signal.SIGINT)
        report, errors = run.stdout.read(), run.stderr.read()
    assert samples_by(checked(json.loads(report)), "sym", "alloc_site") == sites
    assert ("be probed, so that process's mappings are N/A" in errors) == (style == "inline")
    assert ("is in writable code" in errors) == (style == "writable")
    assert ("has patched munmap" in errors) == (style == "inline" or when == "late")


def test_go_runs_unharmed_and_its_heap_is_explained(tmp_path):
    program = tmp_path / "touch"
    subprocess.run(["go", "build", "-o", program, WORKLOADS / "touch.go"], check=True)
    assert "Go's own heap" in memtrace("--allocations", "-e", "faults", "--", program).stderr


def test_a_program_with_address_sanitizer_has_its_sites():
    program = workload("owners", "-fsanitize=address")
    done = memtrace(*HIST, *KEYS, "--", "env", "ASAN_OPTIONS=detect_leaks=0", program, 1, "faults")
    sites = samples_by(report_of(done), "sym", "alloc_site")
    assert all(sites[f"touch_{each}", f"make_{each}"] for each in "abcde")
