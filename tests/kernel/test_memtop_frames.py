"""memtop's plain frames, against workloads with known counts."""

import contextlib
import re
import subprocess
import time
from pathlib import Path

import pytest

from memtrace.live.processes import Processes
from tests.support.busy import HOSTILE, busy
from tests.support.faults import IN_REGION, OWN_NAMESPACE, PAGE_COUNTS
from tests.support.harness import memtrace, running, sampling, workload
from tests.support.memtop_frames import frames_in, rows_in


def frames(*args, **options):
    return frames_in(memtrace("top", *args, stdin=subprocess.DEVNULL, **options).stdout)


def test_frames_add_up_to_the_known_total():
    printed = frames(*IN_REGION, "-d", 0.1, "--", workload("refault"), 1009, 307)
    assert len(printed) > 4
    counts = [sum(int(row["SAMPLES"]) for row in rows_in(frame)) for frame in printed]
    stated = [re.search(r"= ([0-9,]+) counted", frame[2])[1] for frame in printed]
    assert sum(counts) == 1009 * 307
    assert [f"{count:,}" for count in counts] == stated
    assert f"({1009 * 307:,} in all)  lost 0 (0 in all)" in printed[-1][1]
    last = rows_in(printed[-2])[0]
    assert last["PAGES"] == "1009" and last["LATENCY"].endswith("s")


def test_page_sizes():
    (frame,) = frames(*IN_REGION, "--view", "sizes", "-d", 60, "--", workload("pages"))
    found = {row["SIZE"]: (int(row["SAMPLES"]), int(row["PAGES"])) for row in rows_in(frame)}
    assert found == {"4K": (PAGE_COUNTS[4096],) * 2, "2M": (PAGE_COUNTS[2 << 20],) * 2}


@pytest.mark.parametrize("before", [(), OWN_NAMESPACE], ids=["connector", "no connector"])
def test_short_lived_processes_keep_their_names_and_then_leave(before):
    script = f"{workload('storm')} 101; sleep 1.5"
    printed = frames(*IN_REGION, "-d", 0.3, "--", "sh", "-c", script, before=before)
    rows = [row for frame in printed for row in rows_in(frame)]
    assert len({row["PID"] for row in rows}) == 101
    assert sum(int(row["SAMPLES"]) for row in rows) == 707
    assert {row["COMMAND"] for row in rows} <= {"storm", "storm (exited)"}
    assert rows_in(printed[3]) == []  # well inside the window


def test_a_count_of_frames_and_hostile_names():
    with contextlib.ExitStack() as stack:
        pids = ",".join(str(stack.enter_context(busy(name)).pid) for name in HOSTILE)
        done = memtrace("top", "-b", "-n", 3, "-d", 0.3, "-e", "timer", "-p", pids)
    printed = frames_in(done.stdout)
    assert len(printed) == 3
    assert {row["COMMAND"] for row in rows_in(printed[-1])} == {*HOSTILE.values()}
    assert done.stdout.replace("\n", "").isprintable()


def test_fault_rate_and_peak_agree_with_the_samples_and_proc():
    with running(workload("refault"), 10007, 1 << 30) as process:
        print(file=process.stdin)
        row = rows_in(frames("-e", "faults", "-n", 3, "-d", 1, "-p", process.pid)[-1])[0]
        peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]
    sampled, counted = (float(row[name].replace("k", "e3")) for name in ("RATE/s", "FAULT/s"))
    assert counted == pytest.approx(sampled, rel=0.25)
    assert float(row["PEAK"].strip("M")) == pytest.approx(int(peak) / 1024, rel=0.05)


def test_without_netlink_those_cells_are_dashes():
    with busy("heavy") as heavy:
        options = ("-n", 2, "-d", 0.3, "-e", "timer", "-p", heavy.pid)
        row = rows_in(frames(*options, before=("setpriv", "--bounding-set=-net_admin"))[-1])[0]
    assert (row["PEAK"], row["SWAPIN"], row["IO"]) == ("-", "-", "-")
    assert row["RSS"].endswith("M")


def test_the_connector_tells_of_an_exec_and_an_exit():
    with contextlib.closing(Processes()) as processes:
        if any("connector" in reason for reason in processes.obstacles):
            pytest.skip("no process connector")
        with running("sh", "-c", "echo; read x; exec cat") as shell:
            shell.stdout.readline()
            processes.read([shell.pid])
            assert not processes.read([shell.pid])[shell.pid].has_new_image
            print("\nhello", file=shell.stdin)
            assert shell.stdout.readline() == "hello\n"
            assert processes.read([shell.pid])[shell.pid].has_new_image
            shell.kill()
            time.sleep(0.2)
            assert processes.read([shell.pid])[shell.pid].has_exited  # though not yet reaped


def test_an_exit_is_known_however_far_behind_its_samples_come():
    with contextlib.closing(Processes()) as processes:
        with running("true") as child:
            child.wait()
        for _ in range(3):
            processes.read([])
        assert processes.read([child.pid])[child.pid].has_exited


def test_a_closed_pipe_ends_it_quietly():
    with busy("heavy") as heavy, sampling("top", "-d", 0.1, "-e", "timer", "-p", heavy.pid) as top:
        top.stdout.close()
        assert (top.wait(10), top.stderr.read()) == (0, "")
