"""What memtrace says about targets that are dead at the start, or that a signal kills."""

import os
import re
import signal
import sys
from pathlib import Path

import pytest

from tests.support.harness import memtrace, memtrace_json, running, sampling

NO_CORE = "ulimit -c 0; "
NO_SUCH_PID = int(Path("/proc/sys/kernel/pid_max").read_text())
THREADS = """
import threading, time
for _ in range(8):
    threading.Thread(target=time.sleep, args=(100,)).start()
print(flush=True)
"""


def deaths(stderr):
    return re.findall(r"warning: (\S+) \(pid (\d+)\) was killed by signal \d+ \((.*)\)", stderr)


@pytest.mark.parametrize("source", ["timer", "faults"])
def test_a_launched_command_and_its_crashed_child_are_each_named_once(source):
    script = NO_CORE + "sh -c 'kill -ILL $$'; yes | head -1; kill -SEGV $$"
    done = memtrace("hist", "-e", source, "--by", "pid", "--", "sh", "-c", script, status=139)
    assert [cause for _, _, cause in deaths(done.stderr)] == ["SIGILL", "SIGSEGV"]


def test_an_exit_status_and_our_own_sigterm_are_not_deaths():
    hist = ("hist", "-e", "faults", "--by", "pid")
    assert not deaths(memtrace(*hist, "--", "sh", "-c", "exit 139", status=139).stderr)
    assert not deaths(memtrace(*hist, "--duration", 0.1, "--", "sleep", 100).stderr)


@pytest.mark.parametrize(
    "command",
    [("hist", "--by", "pid", "-e", "faults"), ("top", "-b"), ("serve", "--listen", 0)],
    ids=lambda command: command[0],
)
def test_an_attached_process_with_threads_is_named_once_and_a_bystander_never(command):
    with running(sys.executable, "-c", THREADS) as target, running("sleep", 100) as bystander:
        target.stdout.readline()
        with sampling(*command, "-p", target.pid) as profiler:
            bystander.kill()
            bystander.wait()
            target.terminate()
            said = profiler.communicate()[1]
    assert [death[1:] for death in deaths(said)] == [(str(target.pid), "SIGTERM")]


def test_a_thread_given_by_tid():
    with running(sys.executable, "-c", THREADS) as target:
        target.stdout.readline()
        tid = max(map(int, os.listdir(f"/proc/{target.pid}/task")))
        with sampling("hist", "--by", "pid", "--tid", tid) as profiler:
            target.send_signal(signal.SIGRTMIN + 1)
            said = profiler.communicate()[1]
    assert f"(pid {target.pid}) was killed by signal {signal.SIGRTMIN + 1} " in said


def test_a_target_given_by_name_and_the_cap_on_warnings():
    script = "for i in $(seq 12); do sh -c 'kill -KILL $$'; done; bash -c 'kill -USR1 $$'; true"
    options = ("-e", "faults", "--by", "pid", "--comm", "sh", "--", "bash", "-c", script)
    said = memtrace("hist", *options, before=("unshare", "-pf", "--mount-proc")).stderr
    assert [(name, cause) for name, _, cause in deaths(said)] == [("sh", "SIGKILL")] * 10
    assert said.count("they are not listed") == 1


def test_dead_pids_in_a_list_get_a_warning_and_the_rest_are_sampled():
    with running("sh", "-c", "while :; do :; done") as busy, running("true") as zombie:
        os.waitid(os.P_PID, zombie.pid, os.WEXITED | os.WNOWAIT)
        options = ("--by", "pid", "--duration", 0.3, "-p", f"{NO_SUCH_PID},{zombie.pid},{busy.pid}")
        said = memtrace("hist", "-e", "faults", *options).stderr
        report = memtrace_json("hist", "-e", "timer", *options)
    assert f"warning: no such process: {NO_SUCH_PID}" in said
    assert f"warning: process {zombie.pid} has already exited" in said
    assert {row["pid"] for row in report["rows"]} == {busy.pid}


@pytest.mark.parametrize(("option", "what"), [("-p", "process"), ("--tid", "thread")])
def test_a_list_of_only_dead_ids_is_an_error(option, what):
    said = memtrace("report", option, f"{NO_SUCH_PID},{NO_SUCH_PID + 1}", status=1).stderr
    assert f"error: no such {what}: {NO_SUCH_PID}" in said
