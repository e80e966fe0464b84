"""Time in the kernel, against the CPU clock of a program that knows how long it copies."""

import json
import re

import pytest

from tests.support.harness import memtrace, workload


def copying(percent):
    return "-e", "timer", "--", workload("copying"), 1, percent


def test_the_share_live():
    done = memtrace("--json", *copying(35))
    truth = float(re.search(r"share (\S+)", done.stderr)[1])
    assert json.loads(done.stdout)["memory"]["kernel_share"] == pytest.approx(truth, abs=0.12)


def test_a_recording_keeps_the_share_and_the_functions(tmp_path):
    memtrace("record", "-N", "-o", tmp_path / "a", *copying(100))
    report = json.loads(memtrace("--json", "-i", tmp_path / "a").stdout)
    assert report["memory"]["kernel_share"] > 0.9
    said = memtrace("-i", tmp_path / "a").stdout
    assert re.match(r"Spends \d+% of its CPU time in the kernel", said), said
    assert "Does not wait" not in said
    assert re.search(r"Kernel function\n +\d+%  \w*(copy|movs)\w* +copying", said), said


def test_it_is_unknown_if_the_kernel_is_not_sampled():
    report = json.loads(memtrace("--json", "--all-user", *copying(10)).stdout)
    assert report["memory"]["kernel_share"] is None
