"""Recordings of format version 1 open whole."""

import json
from pathlib import Path

import pytest

import memtrace
from tests.compat.comparing import assert_holds
from tests.compat.running import RECORDINGS, SYMFS, frozen, output_of, plain
from tests.support.harness import memtrace as in_a_process

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
NAMES = ("faults", "timer", "watchpoint", "pipe", "lossy", "killed", "made-up")


def assert_whole(path, name):
    then = frozen(f"samples/{name}")
    del then["usual"]
    assert_holds(plain(memtrace.read(path, list(then["columns"]), symfs=SYMFS)), then, name)


@pytest.mark.parametrize("name", NAMES)
def test_every_field_of_every_sample_and_the_accounting(name):
    assert_whole(RECORDINGS[name], name)


@pytest.mark.parametrize("name", NAMES)
def test_a_copy_is_whole_too(name):
    output_of(f"record -i @{name} -o copy.data")
    assert_whole("copy.data", name)


@pytest.mark.parametrize("name", ["pipe", "timer"])
def test_through_standard_input(name):
    stream = RECORDINGS[name].read_bytes().decode("latin-1")
    done = in_a_process(
        "hist", "--by", "pid", "--json", "-i", "-", input=stream, encoding="latin-1"
    )
    assert_holds(json.loads(done.stdout)["accounting"], frozen(f"samples/{name}")["accounting"])


@pytest.mark.parametrize("command", ["report", "script", "dump", "advise", "heatmap"])
def test_each_command_for_people_reads_them(command):
    for name in ("faults", "timer", "watchpoint", "pipe", "lossy", "made-up"):
        assert output_of(f"{command} -i @{name} --symfs @symfs").strip()


def test_a_recording_that_was_cut_short_gives_its_first_samples():
    whole = RECORDINGS["faults"].read_bytes()
    Path("cut.data").write_bytes(whole[: len(whole) // 2])
    with pytest.warns(RuntimeWarning):
        times = memtrace.read("cut.data", "time")["time"].tolist()
    assert len(times) > 20
    assert set(times) < set(frozen("samples/faults")["columns"]["time"])
