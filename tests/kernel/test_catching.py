"""Holding a forked child until it has its probes, which the program itself must not notice."""

import contextlib
import json
import re
import select
import signal
from pathlib import Path

import pytest

from memtrace.kernel import fork_tracer
from memtrace.kernel.proc import tasks
from tests.support.allocation_sites import ALLOCATORS, KEYS
from tests.support.harness import checked, running, samples_by, sampling, stopped, workload

TOUCHES = ("hist", "--json", "-e", "faults", "--by", "alloc_site")
TOUCHES += ("--filter", "sym == touch_inherited, mapping == anon")


@pytest.fixture
def target():
    with running(workload("prolific")) as process:
        assert process.stdout.readline() == "ready\n"
        yield process


def assert_forks_unharmed(target):
    sent, received, odd_children = map(int, target.stdout.readline().split())
    assert (received, odd_children) == (sent, 0)


def report_of(run):
    run.send_signal(signal.SIGINT)
    said, errors = run.communicate()
    return samples_by(checked(json.loads(said)), "alloc_site"), errors


def status_of(pid, name):
    return re.search(rf"^{name}:\s*(\S+)", Path(f"/proc/{pid}/status").read_text(), re.M)[1]


def caught_child(target):
    """None if it has come and gone unseen, as on a machine that starves us for a second."""
    while not select.select([target.stdout], [], [], 0)[0]:
        for child in tasks.with_descendants([target.pid])[1:]:
            with contextlib.suppress(OSError):  # It has ended.
                if status_of(child, "State") == "t":
                    return child
    return None


def test_every_child_knows_its_inherited_block_and_no_signal_is_lost(target):
    with sampling(*TOUCHES, "-p", target.pid) as run:
        print(8, file=target.stdin)
        assert_forks_unharmed(target)
        sites, errors = report_of(run)
    assert "before they had probes" not in errors
    assert sites == {"make_inherited": 8}


def test_a_child_that_ends_before_it_has_any_probe_is_told_of(target):
    with sampling(*TOUCHES, "-p", target.pid) as run:
        with stopped(run.pid):
            print(2, file=target.stdin)
            assert_forks_unharmed(target)
        sites, errors = report_of(run)
    assert "2 forked processes ran before they had probes" in errors
    assert sites == {None: 2}


@pytest.mark.parametrize("is_late", [False, True])
def test_a_program_that_outruns_its_probes_is_told_of(is_late):
    """It loads an allocator that the shell before it did not have."""
    program = workload("owners", *ALLOCATORS["jemalloc"])
    script = 'echo ready; read go; exec "$0" 50 faults'
    with running("sh", "-c", script, program) as shell:
        assert shell.stdout.readline() == "ready\n"
        with sampling("hist", "--json", "-e", "faults", *KEYS, "-p", shell.pid) as run:
            with stopped(run.pid) if is_late else contextlib.nullcontext():
                shell.communicate("\n")
            sites, errors = report_of(run)
    assert ("before its new code had probes" in errors) == is_late
    assert ("make_a" not in sites) == is_late and "no malloc" not in errors


def test_two_memtraces_that_both_want_to_trace_a_fork_give_no_wrong_site(target):
    with contextlib.ExitStack() as stack:
        runs = [stack.enter_context(sampling(*TOUCHES, "-p", target.pid)) for _ in range(2)]
        print(8, file=target.stdin)
        assert_forks_unharmed(target)
        for sites, _ in map(report_of, runs):
            assert sum(sites.values()) == 8 and set(sites) <= {"make_inherited", None}


@pytest.mark.parametrize("how", ["release", "close", "patience"])
def test_a_caught_child_stands_still_and_then_goes_on(how, target):
    holder = fork_tracer.ForkTracer()
    try:
        for tries_left in reversed(range(3)):
            holder.stop_child_of(target.pid)
            print(1, file=target.stdin)
            if caught_child(target):
                break
            assert_forks_unharmed(target)
            assert tries_left
        if how == "release":
            holder.release_child_of(target.pid)
        elif how == "close":
            holder.close()
        assert_forks_unharmed(target)
        assert status_of(target.pid, "TracerPid") == "0"
    finally:
        holder.close()
