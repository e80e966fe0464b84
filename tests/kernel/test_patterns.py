"""The key `pattern`, on loops whose way through memory is known from their source."""

import contextlib
import signal
import statistics

import pytest

import memtrace as api
from tests.support import on_demand
from tests.support.harness import memtrace_json, sampling

LOOPS = {"chain": "dependent", "gather": "independent", "stride_320": "strided", "sum": "stream"}


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    path = tmp_path_factory.mktemp("patterns") / "perf.data"
    with contextlib.ExitStack() as stack:
        programs = [stack.enter_context(on_demand.loop(name, 128 << 20)) for name in LOOPS]
        pids = ",".join(str(program.pid) for program in programs)
        with sampling("record", "-e", "timer", "-o", path, "-p", pids) as recorder:
            for program in programs:
                program.work(1)
            recorder.send_signal(signal.SIGINT)
            recorder.communicate()
    return path, {program.pid: each for program, each in zip(programs, LOOPS.values(), strict=True)}


def test_each_loop_has_its_pattern(recording):
    path, expected = recording
    rows = memtrace_json("hist", "--by", "pid,pattern", "-i", path)["rows"]
    commonest = {row["pid"]: row["pattern"] for row in sorted(rows, key=lambda row: row["samples"])}
    assert commonest == expected


def test_a_filter_keeps_one_pattern(recording):
    path, expected = recording
    columns = api.read(path, "pid,pattern", filter="pattern == strided")
    assert set(columns["pattern"]) == {"strided"}
    assert expected[statistics.mode(columns["pid"].tolist())] == "strided"
