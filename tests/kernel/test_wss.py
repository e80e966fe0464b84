"""memtrace wss on running programs. Its accuracy in 10 s is measured in benchmarks/wss.py."""

import json
import re

import pytest

from tests.support.harness import memtrace, workload
from tests.support.popularity import table_of, true_bytes, uniform, visiting

HOT, REGION_MIB = uniform(8), 96


@pytest.mark.parametrize(
    ("memory", "name", "is_live"),
    [
        ("small", r"anon \(pid \d+\)", True),
        ("shared", r"shared_anon#\d+", True),
        ("memfd", r"memfd:pool#\d+", False),
        ("sysv", r"sysv:0x00000000#\d+", True),
        ("{}/file", r"/.*/file", False),
    ],
    ids=["threads", "shared", "memfd", "sysv", "file"],
)
def test_a_scattered_hot_set_in_a_resident_region(tmp_path, memory, name, is_live):
    table = table_of(HOT, REGION_MIB, 1, seed=1, entries=1 << 22)
    with visiting(tmp_path, REGION_MIB, table, "dwell=2000", memory.format(tmp_path), 3) as pid:
        target = ("-e", "timer", "--freq", 4999, "-p", pid, "--duration", 2)
        if not is_live:
            memtrace("record", "-o", tmp_path / "perf.data", *target)
            target = ("-i", tmp_path / "perf.data")
        report = json.loads(memtrace("wss", "--json", *target).stdout)
    assert (report["schema"], report["source"], report["granularity"]) == (1, "timer", 4096)
    assert report["samples"] + report["unplaced"] == report["accounting"]["counted"]
    region = report["mappings"][0]
    for curve in (report["curve"], region["curve"]):
        points = {point["share"]: point for point in curve}
        assert {0.5, 0.9, 0.99} <= points.keys()
        assert points[0.9]["bytes"] == pytest.approx(true_bytes(HOT, 0.9), rel=0.3)
        assert points[0.9]["low"] < points[0.9]["bytes"] < points[0.9]["high"]
    assert re.fullmatch(name, region["object"]) and region["size"] == REGION_MIB << 20
    assert len(region["pids"]) == (1 if memory == "small" else 3)
    assert region["resident"] == (region["size"] if is_live else None)
    if is_live:
        assert region["resident"] < report["resident"] < region["resident"] + (32 << 20)
    assert 4096 <= report["caches"].get("L1", 4096) <= 1 << 20


def test_the_resident_size_outlives_a_command_and_its_brief_helpers(tmp_path):
    (tmp_path / "table").write_bytes(bytes(4))
    work = f"timeout 2 {workload('popular')} {REGION_MIB} {tmp_path}/table dwell=2000 small 1"
    script = f"for n in 1 2 3 4 5; do /bin/true; done; {work} >/dev/null; true"
    done = memtrace("wss", "-e", "timer", "--json", "--as-root", "--", "sh", "-c", script)
    assert REGION_MIB <= json.loads(done.stdout)["resident"] >> 20 < REGION_MIB + 32


@pytest.mark.parametrize("is_live", [True, False], ids=["live", "recorded"])
@pytest.mark.parametrize("how", ["mremap", "munmap", "madvise", "fork"])
def test_memory_that_is_replaced_counts_once(tmp_path, how, is_live):
    target = ("-e", "timer", "--freq", 4999, "--", workload("relocating"), how)
    if not is_live:
        memtrace("record", "-o", tmp_path / "perf.data", *target)
        target = ("-i", tmp_path / "perf.data")
    report = json.loads(memtrace("wss", "--json", *target).stdout)
    (point,) = (point for point in report["curve"] if point["share"] == 0.9)
    assert point["bytes"] == pytest.approx(0.9 * (32 << 20), rel=0.3)


def test_faults_are_refused():
    assert "first touch" in memtrace("wss", "-e", "faults", "--", "true", status=1).stderr
