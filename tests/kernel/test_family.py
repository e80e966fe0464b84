"""The timer samples whole CPUs, and must pick out exactly the target's tasks, however brief."""

import json
import os
import shutil
import statistics
import subprocess
import time
from pathlib import Path

import pytest

from tests.support.busy import busy
from tests.support.faults import IN_REGION, OWN_NAMESPACE, REGION, attached, launched
from tests.support.harness import (
    MEMTRACE,
    ROOT,
    checked,
    memtrace_json,
    samples_by,
    sampling,
    workload,
)

TIMER = ("hist", "-e", "timer")
BY_PART = (*TIMER, "--by", "page", "--bucket", "2M")
ONLY_BPF = ("setpriv", "--bounding-set=-all,+bpf,+perfmon")
SPIN = "i=0; while [ $i -lt 50000 ]; do i=$((i + 1)); done"


def excess_share_of_brief_lives(report, said):
    (times,) = (line.split() for line in said.splitlines() if line[:1].isdigit())
    lasting, brief = map(float, times)
    samples = samples_by(report, "page")
    on_lasting, on_brief = samples[hex(REGION)], samples[hex(REGION + (2 << 20))]
    return on_brief / (on_lasting + on_brief) - brief / (lasting + brief)


def assert_fair(sample, kind):
    """The median of three, as a host that stalls adds CPU time in which no timer can fire."""
    runs = (sample(BY_PART, workload("lives"), kind, 100, 0.5) for _ in range(3))
    excess = statistics.median(excess_share_of_brief_lives(*run) for run in runs)
    assert excess == pytest.approx(0, abs=0.05)


@pytest.mark.parametrize("kind", ["threads", "processes", "orphans"])
def test_lives_of_a_tenth_of_a_millisecond_get_their_share(kind):
    assert_fair(launched, kind)


def test_so_they_do_in_a_running_target():
    assert_fair(attached, "threads")


@pytest.mark.parametrize("before", [(), ONLY_BPF, OWN_NAMESPACE])
def test_a_neighbour_is_not_even_seen(before):
    with busy("heavy"):
        report, _ = launched((*TIMER, "--by", "comm"), "sleep", 0.5, before=before)
    assert report["accounting"]["seen"] < 50 and not report["accounting"]["filtered"]
    assert set(samples_by(report, "comm")) <= {"sleep"}


@pytest.fixture
def named_shell(tmp_path):
    return lambda name: shutil.copy("/bin/dash", tmp_path / name)


@pytest.mark.parametrize("before", [(), OWN_NAMESPACE])
def test_descendants_however_deep_or_detached(named_shell, tmp_path, before):
    script = tmp_path / "descend"
    script.write_text(
        f'if [ $1 -gt 0 ]; then sh $0 $(($1 - 1)); else {named_shell("deep")} -c "$SPIN"; fi; true'
    )
    command = (
        f'sh {script} 40; (setsid {named_shell("daemon")} -c "$SPIN" &) | cat; '
        f'unshare --pid --fork {named_shell("nested")} -c "$SPIN"'
    )
    options, environment = (*TIMER, "--by", "comm"), os.environ | {"SPIN": SPIN}
    report, _ = launched(options, "sh", "-c", command, before=before, env=environment)
    assert {"deep", "daemon", "nested"} <= set(samples_by(report, "comm"))


def test_a_stranger_that_reuses_a_members_pid_is_left_out(named_shell, tmp_path):
    """The namespace's first process is the target's parent, and hands out the pids."""
    script = f"""
        mkfifo go done; {named_shell("target")} -c '
            read _ < go; {named_shell("member")} -c "echo \\$\\$ > pid; $SPIN"; echo > done
            read _ < go' &
        target=$!
        "$@" -p $target --json -o result 2>&1 | {{
            read _; echo > go; read _ < done
            echo $(($(cat pid) - 1)) > /proc/sys/kernel/ns_last_pid
            {named_shell("stranger")} -c "echo \\$\\$ > reused; $SPIN"; echo > go; cat; }}
    """
    command = [*OWN_NAMESPACE, "sh", "-c", script, "sh", *MEMTRACE, *TIMER, "--by", "comm"]
    environment = os.environ | {"SPIN": SPIN, "PYTHONPATH": str(ROOT)}
    subprocess.run(command, cwd=tmp_path, env=environment, check=True, timeout=300)
    assert (tmp_path / "pid").read_text() == (tmp_path / "reused").read_text()
    names = samples_by(checked(json.loads((tmp_path / "result").read_text())), "comm")
    assert "member" in names and "stranger" not in names


def test_a_thread_brings_neither_its_siblings_nor_its_children():
    chosen = []

    def main_thread(pid):
        chosen.append(pid)
        return "--tid", pid

    options = (*TIMER, "--by", "tid")
    report, _ = attached(options, workload("lives"), "processes", 1000, 0.3, target=main_thread)
    assert set(samples_by(report, "tid")) <= set(chosen)
    with busy("heavy") as heavy:
        report = memtrace_json(*options, "--tid", heavy.pid, "--duration", 0.3)
    assert set(samples_by(report, "tid")) == {heavy.pid}


def timers_on_cpus():
    """How many cpu-clock timers each CPU has."""
    cpus = Path("/proc/timer_list").read_text().split("\ncpu: ")[1:]
    return {int(cpu.split()[0]): cpu.count("perf_swevent_hrtimer") for cpu in cpus}


def test_a_pinned_target_costs_other_cpus_nothing_until_it_moves():
    first, *_, last = sorted(os.sched_getaffinity(0))
    with busy("heavy") as heavy:
        os.sched_setaffinity(heavy.pid, {first})
        before = timers_on_cpus()[last]
        with sampling(*TIMER, "--by", "cpu", "--json", "-p", heavy.pid) as tracer:
            time.sleep(0.3)
            assert timers_on_cpus()[last] <= before
            os.sched_setaffinity(heavy.pid, {last})
            time.sleep(0.5)
            tracer.terminate()
            output, said = tracer.communicate()
    assert set(samples_by(checked(json.loads(output)), "cpu")) == {first, last}
    assert f"moved out of its affinity to CPU {last}" in said


@pytest.mark.parametrize("offset", [-30, 100_000])
def test_names_and_times_hold_in_a_time_namespace(offset):
    before = ("unshare", "--time", f"--monotonic={offset}", "--fork")
    options = ("hist", "--by", "sym,mapping", *IN_REGION)
    report, _ = launched(options, workload("pages"), before=before)
    assert samples_by(report, "sym", "mapping") == {("touch", "anon"): 1022}
