"""The keys `object` and `object_offset`, against what the workload is known to map."""

import os
import re

import pytest

from tests.support.faults import IN_REGION, REGION, attached
from tests.support.harness import memtrace_json, running, samples_by, sampling, workload

KEYS = ("object", "object_offset")
BY = ("hist", "--by", ",".join(KEYS))


@pytest.fixture
def command(tmp_path):
    (tmp_path / "data").write_bytes(bytes(64 * 4096))
    os.link(tmp_path / "data", tmp_path / "link")
    return workload("shared"), tmp_path / "data", tmp_path / "link"


def check(report, output, file):
    found = samples_by(report, *KEYS)
    for pid in re.findall(r"^\d+$", output, re.M):
        assert found.pop((f"{file} (pid {pid})", hex(14 * 4096 + 24))) == 1
        assert found.pop((f"anon (pid {pid})", hex(REGION + 55 * (2 << 20) + 24))) == 1
    names = {int(offset, 16): name for name, offset in found}
    assert sorted(names) == [page * 4096 + 24 for page in range(8, 14)]
    assert set(found.values()) == {3} and len(set(names.values())) == len(found) == 6
    kinds = [re.sub(r"#\d+$", "", names[offset]) for offset in sorted(names)]
    assert kinds == [str(file), *["memfd:twin"] * 2, "sysv:0x00000000", *["shared_anon"] * 2]


def test_an_object_is_the_same_in_every_process_and_at_every_address(command):
    check(*attached((*BY, *IN_REGION), *command), command[1])


def test_a_recording_tells_the_same_and_can_be_filtered(command, tmp_path):
    file = tmp_path / "perf.data"
    with running(*command) as process:
        process.stdout.readline()
        with sampling("record", "-o", file, *IN_REGION, "-p", process.pid) as recorder:
            output, _ = process.communicate("\n")
            assert recorder.wait() == 0
    check(memtrace_json(*BY, "-i", file), output, command[1])
    only = ("--filter", "object ~ memfd:*, object_offset >= 40K", "--bucket", "8K")
    chosen = memtrace_json(*BY, *only, "-i", file)
    assert samples_by(chosen, "object_offset") == {hex(40 << 10): 3}
