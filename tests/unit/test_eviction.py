"""The tables of cgroups, processes and thread names stay small in a run that goes on for ever."""

import numpy as np
import pytest

from memtrace.kernel.proc import cgroups
from memtrace.model.perf.records import KERNEL_PID, Cgroup, Comm, Exit, Fork, Mmap
from memtrace.model.samples import NA
from memtrace.model.text import LABELS, evict_names
from memtrace.process import cgroups as cgroup_paths
from memtrace.process import sweep
from memtrace.process.threads import ThreadNames
from memtrace.symbolize.symbolizer import Symbolizer

STEP = 10_000_000  # nanoseconds between two short-lived things
ROUNDS = range(1000, 21_000)


@pytest.fixture
def clock(monkeypatch):
    now = [0]
    monkeypatch.setattr(sweep, "kernel_time", lambda: now[0])
    return now


def test_removed_cgroups_are_evicted_and_idle_ones_are_not(monkeypatch, clock):
    monkeypatch.setattr(cgroups, "paths_by_id", lambda: {1: "/idle"})
    symbolizer, labels_before = Symbolizer(["cgroup"]), len(LABELS)
    symbolizer.apply_records([Cgroup(0, 1, "/idle")])
    for number in ROUNDS:
        clock[0] = number * STEP
        symbolizer.apply_records([Cgroup(clock[0], number, f"/container-{number}")])
        symbolizer.evict_before(clock[0] - 50 * STEP)
        if (pending := number - 50) in ROUNDS:  # Its samples are read half a second late.
            assert LABELS[symbolizer.cgroups.label(pending)] == f"/container-{pending}"
        evict_names(NA)
    assert sum(number in symbolizer.cgroups for number in ROUNDS) < 1000
    assert len(LABELS) - labels_before < 5000
    assert LABELS[symbolizer.cgroups.label(1)] == "/idle"


def test_a_recording_keeps_the_cgroups_that_were_used_last(monkeypatch):
    monkeypatch.setattr(cgroup_paths, "MAX_CGROUPS", 10)
    paths = cgroup_paths.CgroupPaths(is_live=False)
    for number in range(100):
        paths.add(Cgroup(0, number, f"/{number}"))
        paths.label(0)
    assert [number for number in range(100) if number in paths] == [0, *range(91, 100)]


def test_processes_whose_exit_was_lost_are_evicted(clock):
    symbolizer, pids = Symbolizer(()), range(5_000_000, 5_020_000)  # above any pid_max
    symbolizer.apply_records(
        [Mmap(0, 1, 1, 0, 4096, 0, "[heap]"), Mmap(0, KERNEL_PID, 0, 0, 1, 0, "[m]")]
    )
    for pid in pids:
        clock[0] = pid * STEP
        symbolizer.apply_records([Fork(clock[0], pid, 1, pid, 1)])
        symbolizer.evict_before(clock[0])
    assert sum(bool(symbolizer.spaces.image(pid, NA).start_time) for pid in pids) < 1000
    for pid in (1, KERNEL_PID):
        assert len(symbolizer.spaces.image(pid, NA).view.mappings) == 1


def test_names_of_exited_processes_and_replaced_names_are_evicted():
    names = ThreadNames()

    def name(tid, time):
        (code,) = names.column(np.array([tid], np.uint64), np.array([time], np.uint64)).tolist()
        return None if code == NA else LABELS[code]

    for record in (Comm(0, 2, 2, "leader"), Fork(1, 2, 2, 3, 2), Exit(2, 2, 1, 2, 1)):
        names.follow(record)
    for pid in ROUNDS[:1000]:
        time = pid * STEP
        names.follow(Comm(time, 1, 1, f"job {pid}"))
        names.follow(Fork(time, pid, 1, pid, 1))
        names.follow(Exit(time + 1, pid, 1, pid, 1))
        names.evict_before(time)
    assert (name(pid, time), name(1000, time)) == (f"job {pid}", None)
    assert name(1, 0) == f"job {pid - 100}"  # the oldest that is left
    assert name(2, time) == "leader"  # Its process still has a thread.
