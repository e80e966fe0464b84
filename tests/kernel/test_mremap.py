"""The names of addresses after mremap, against what /proc/self/maps told the program itself."""

import mmap

import pytest

from memtrace.model.query import Query, Target
from memtrace.model.text import LABELS
from memtrace.run import Run
from memtrace.sources.plan import Sampling
from tests.support.harness import memtrace, workload
from tests.support.perf import perf

FIELDS = ("addr", "mapping", "map_end", "object_start", "object_is_shared")


@pytest.fixture
def command(tmp_path):
    for name in ("first", "second"):
        (tmp_path / name).write_bytes(bytes(400 * mmap.PAGESIZE))
    words = (workload("remaps"), tmp_path / "first", tmp_path / "second", tmp_path / "truth")
    return ("sh", "-c", 'exec "$0" "$1" "$2" > "$3"', *map(str, words))


def truth(tmp_path):
    lines = [line.split() for line in (tmp_path / "truth").read_text().splitlines()]
    assert len(lines) == 11
    return [(what, *map(int, numbers), name) for what, *numbers, name in lines]


def check(tmp_path, target, sampling, each):
    found = {}
    with Run(target, sampling) as run:
        run.start(Query(FIELDS, each=each))
        for batch in run:
            for addr, *rest in zip(*(batch.samples[name].tolist() for name in FIELDS), strict=True):
                found[addr] = rest
    for what, address, end, offset, name in truth(tmp_path):
        mapping, map_end, object_start, is_shared = found[address]
        assert LABELS[mapping] == name.replace("/dev/zero", "shared_anon"), what
        assert map_end == end, what
        assert is_shared == (name != "anon" and what != "beside"), what
        if name != "anon":
            assert address - object_start == offset, what


@pytest.mark.parametrize("each", [False, True])
def test_live(tmp_path, command, each):
    check(tmp_path, Target(command=command), Sampling("faults"), each)


def test_recording_in_memtrace_and_in_perf(tmp_path, command):
    path = tmp_path / "perf.data"
    memtrace("record", "-e", "faults", "-o", path, "--", *command)
    check(tmp_path, Target(file=str(path)), Sampling(), each=True)
    lines = perf("script", "-i", path, "-F", "addr,dso").splitlines()
    by_perf = {int(line.split()[0], 16): line for line in lines}
    for what, address, _, _, name in truth(tmp_path):
        assert name in by_perf[address], what
