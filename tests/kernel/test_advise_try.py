"""advise --try, on processes that the tests start. Its accuracy is in benchmarks/advice.py."""

import json
import mmap
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from memtrace.analysis.advice.huge_pages import experiment
from memtrace.cli.main import main
from memtrace.kernel import collapse
from memtrace.kernel.proc import smaps, tasks
from memtrace.kernel.proc.memory_limits import Headroom
from tests.support import on_demand
from tests.support.advice import cpu_seconds, thp_mode, working
from tests.support.harness import MEMTRACE, memtrace, running, sampling, workload

MIB = 1 << 20
BRIEFLY = ("--duration", 2, "-F", 3989)


def huge_bytes(pid):
    rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
    return int(re.findall(r"AnonHugePages: +(\d+)", rollup)[0]) << 10


@pytest.fixture
def chain():
    """It works on 512M of small pages, which any CPU is the slower for."""
    with (
        thp_mode("madvise"),
        on_demand.loop("words_at_random", 512 * MIB, "any", workload("records")) as loop,
        working(loop),
    ):
        yield loop.pid


def test_it_says_what_it_will_do_does_it_and_measures(chain):
    assert memtrace("advise", "-p", chain, "--duration", 0.5) and huge_bytes(chain) == 0
    done = memtrace("advise", "--try", "--json", "-p", chain, *BRIEFLY)
    assert re.search(rf"putting 5\d\dM of pid {chain} .* may add 0B", done.stderr)
    advice = json.loads(done.stdout)
    trial = advice["trial"]
    assert trial["collapsed"] == huge_bytes(chain) > 480 * MIB
    assert trial["before"]["huge_share"] == 0 and trial["after"]["huge_share"] > 0.9
    assert advice["findings"][trial["finding"]]["gain"] == trial["measured"]
    assert trial["measured"]["measured"] and not trial["predicted"]["measured"]
    assert trial["method"] in ("progress", "progress+time")


def test_what_would_not_fit_is_refused_but_the_advice_is_given(chain, monkeypatch, capsys):
    monkeypatch.setattr(experiment, "headroom_for", lambda _: Headroom(MIB, "the cgroup /small"))
    assert main(["advise", "--try", "-p", str(chain), *map(str, BRIEFLY)]) == 1
    said = capsys.readouterr()
    assert "changed nothing" in said.err and "the cgroup /small has room for 1M" in said.err
    assert "huge_pages" in said.out and huge_bytes(chain) == 0


def test_what_could_not_be_measured_is_not_changed(chain):
    command = [*MEMTRACE, "advise", "--try", "-p", str(chain), "--duration", "1", "-F", "149"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "changed nothing" in done.stderr and huge_bytes(chain) == 0


def test_ctrl_c_changes_nothing(chain):
    with sampling("advise", "--try", "-p", chain, "--duration", 60) as run:
        until = cpu_seconds(chain) + 0.5
        while cpu_seconds(chain) < until:
            pass
        run.send_signal(signal.SIGINT)
        assert "changed nothing: it was interrupted" in run.communicate()[1]
    assert huge_bytes(chain) == 0


def test_a_range_that_forbids_huge_pages_is_left_alone():
    with on_demand.loop("words_at_random", 512 * MIB, program=workload("records")) as loop:
        with working(loop):
            done = memtrace("advise", "--try", "-p", loop.pid, *BRIEFLY, status=1)
        assert "MADV_NOHUGEPAGE" in done.stderr and huge_bytes(loop.pid) == 0


@pytest.mark.parametrize(
    "options",
    ["", "-a", "--comm x", "-i perf.data -p {}", "-- true", "-p {} -e faults", "-p {} -t load"],
)
def test_it_takes_a_pid_and_the_whole_timer(options):
    with running("sleep", 60) as own:
        done = memtrace("advise", "--try", *options.format(own.pid).split(), status=2)
    assert "--try" in done.stderr


_WITH_HOLES = """
import ctypes, mmap, os, sys
memory = mmap.mmap(-1, 34 << 20, mmap.MAP_PRIVATE)
address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
skip = -address % (2 << 20)
for at in range(skip, skip + (16 << 20), 4 * mmap.PAGESIZE):
    memory[at] = 1
print(address + skip, flush=True)
sys.stdin.read()
"""


def test_the_memory_that_it_may_add_is_what_it_adds():
    """A quarter of the first 16M is resident, and nothing of the next 16M."""
    with thp_mode("madvise"), running(sys.executable, "-c", _WITH_HOLES) as process:
        start = int(process.stdout.readline())
        areas = smaps.read(process.pid).areas
        wanted = [(start + mmap.PAGESIZE, start + 5 * MIB), (start + 5 * MIB, start + 32 * MIB)]
        blocks = collapse.blocks_of(process.pid, areas, wanted, 2 * MIB)
        assert (len(blocks.starts), blocks.added) == (8, 12 * MIB)
        with open(tasks.open_pidfd(process.pid), "rb") as pidfd:
            assert collapse.collapse(pidfd.fileno(), blocks) == {0: 8}
        resident = [
            sum(a.resident for a in each) for each in (areas, smaps.read(process.pid).areas)
        ]
    assert resident[1] - resident[0] == pytest.approx(12 * MIB, abs=MIB / 4)
