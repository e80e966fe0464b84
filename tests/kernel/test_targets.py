"""Each kind of target. Whole-system runs stay inside a pid namespace of their own."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import time
from dataclasses import replace

import pytest

from memtrace.capture import planning
from memtrace.kernel.proc import cgroups
from memtrace.model.query import Query, Target
from memtrace.run import Run
from memtrace.sources.plan import Sampling
from tests.support.faults import IN_REGION, OWN_NAMESPACE, PAGE_COUNTS, attached, launched, pages_in
from tests.support.harness import checked, memtrace, running, samples_by, sampling, workload

BY_TASK = ("hist", "--by", "pid,tid,comm,page_size", *IN_REGION)


def tasks_of(output):
    return {(page.pid, page.tid) for page in pages_in(output)}


def test_one_thread():
    def old_thread(pid):
        return "--tid", max(set(os.listdir(f"/proc/{pid}/task")) - {str(pid)})

    report, _ = attached(BY_TASK, workload("pages"), target=old_thread)
    assert samples_by(report, "page_size") == {4096: 251, 2 << 20: 3}


def test_a_pid_brings_the_children_that_it_has_already():
    report, _ = attached(BY_TASK, "sh", "-c", '"$0"; true', workload("pages"))
    assert samples_by(report, "page_size") == PAGE_COUNTS


def test_several_pids_as_pgrep_prints_them():
    with running(workload("refault"), 101, 1) as other:
        other.stdout.readline()
        report, _ = attached(
            BY_TASK,
            *(workload("refault"), 103, 1),
            target=lambda pid: ("-p", f"{pid}\n{other.pid}\n"),
            meanwhile=lambda *_: other.communicate("\n"),
        )
    assert sorted(samples_by(report, "pid").values()) == [101, 103]


def test_the_whole_system_is_only_our_namespace():
    with running(workload("refault"), 101, 1 << 30, stdin=subprocess.DEVNULL):
        report, output = launched((*BY_TASK, "-a"), workload("pages"), before=OWN_NAMESPACE)
    assert samples_by(report, "comm", "page_size") == {
        ("pages", s): n for s, n in PAGE_COUNTS.items()
    }
    assert set(samples_by(report, "pid", "tid")) == tasks_of(output)


@pytest.mark.parametrize("before", [(), OWN_NAMESPACE])
def test_pids_are_ours_when_the_target_has_a_namespace_of_its_own(before):
    script = 'unshare --pid --fork "$0" >/dev/null; echo $$; sh -c "echo \\$$"'
    options = ("hist", "--by", "pid,sym", *IN_REGION)
    report, output = launched(options, "sh", "-c", script, workload("pages"), before=before)
    first, last = map(int, output.split()[-2:])
    assert samples_by(report, "sym") == {"touch": 1022}
    pids = samples_by(report, "pid")
    assert len(pids) == 2 and all((first < pid < last) == (first < last) for pid in pids)


def test_by_name(tmp_path):
    program = shutil.copy(workload("pages"), tmp_path / "a rather long name")
    both = ("sh", "-c", '"$0"; "$1" 101 1', program, workload("refault"))
    report, _ = launched((*BY_TASK, "--comm", "a rather long name"), *both, before=OWN_NAMESPACE)
    assert samples_by(report, "comm") == {"a rather long n": 1022}


def test_by_cpu():
    first, *_, last = sorted(os.sched_getaffinity(0))
    script = f'taskset -c {first} "$0" 101 1; taskset -c {last} "$0" 103 1'
    options = ("hist", "--by", "cpu", "-C", last, *IN_REGION)
    report, _ = launched(options, "sh", "-c", script, workload("refault"), before=OWN_NAMESPACE)
    assert samples_by(report, "cpu") == {last: 103}


@pytest.fixture
def cgroup():
    folder = cgroups.mount_point() / f"memtrace-test-{os.getpid()}"
    (folder / "inner").mkdir(parents=True)
    yield folder
    for each in (folder / "inner", folder):
        each.rmdir()


@pytest.mark.parametrize("as_filter", [False, True])
def test_by_cgroup(cgroup, as_filter):
    name = f"/{cgroup.name}/inner"
    script = f'"$0" 101 1; echo $$ > {cgroup}/inner/cgroup.procs; "$0" 103 1'
    choice = ("-a", "--filter", f"cgroup == {name}") if as_filter else ("--cgroup", cgroup)
    options = ("hist", "--by", "cgroup", *choice, *IN_REGION)
    report, _ = launched(options, "sh", "-c", script, workload("refault"), before=OWN_NAMESPACE)
    assert samples_by(report, "cgroup") == {name: 103}


def test_a_pmu_that_cannot_follow_threads_picks_the_target_in_bpf(monkeypatch):
    real = planning.make_plan
    monkeypatch.setattr(planning, "make_plan", lambda *args: replace(real(*args), per_cpu=True))
    command = ("sh", "-c", f"{workload('pages')} </dev/null >/dev/null")
    with (
        running(workload("refault"), 101, 1 << 30, stdin=subprocess.DEVNULL),
        Run(Target(command=command), Sampling("faults")) as run,
    ):
        run.start(Query(("page_size", "comm")))
        batches = list(run)
    huge = sum(
        batch.samples.take(batch.samples["page_size"] == 2 << 20).total() for batch in batches
    )
    counted = sum(batch.accounting.counted for batch in batches)
    assert huge == 13 and 1022 < counted < 2000
    assert counted == sum(batch.accounting.seen for batch in batches)


@pytest.mark.parametrize(
    "ending", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, "exit", "duration"]
)
def test_every_ending_reports(ending):
    limit = ("--duration", 0.5) if ending == "duration" else ()
    with (
        running(workload("refault"), 101, 1 << 30, stdin=subprocess.DEVNULL) as target,
        sampling(*BY_TASK, "--json", "-p", target.pid, *limit) as tracer,
    ):
        time.sleep(0.3)
        if ending == "exit":
            target.kill()
        elif not limit:
            tracer.send_signal(ending)
            tracer.send_signal(ending)  # as timeout(1) does
        report = checked(json.loads(tracer.communicate()[0]))
        assert tracer.returncode == 0 and samples_by(report, "pid")[target.pid] > 0
        assert ending == "exit" or target.poll() is None


@pytest.mark.parametrize(("script", "status"), [("exit 7", 7), ("kill -SEGV $$", 139)])
def test_the_status_is_the_commands(script, status):
    assert "Overhead" in memtrace("-e", "faults", "--", "sh", "-c", script, status=status).stdout


def test_a_duration_ends_the_command():
    began = time.monotonic()
    memtrace("-e", "faults", "--duration", 0.2, "--", "sleep", 100)
    assert time.monotonic() - began < 50


@pytest.mark.parametrize(("option", "uid"), [((), "65534"), (("--as-root",), "0")])
def test_under_sudo_the_command_and_the_output_are_the_users(tmp_path, option, uid):
    sudo = os.environ | {"SUDO_UID": "65534", "SUDO_GID": "65534"}
    result = tmp_path / "result"
    done = memtrace("-e", "faults", "-o", result, *option, "--", "id", "-u", env=sudo)
    assert done.stdout.strip() == uid and result.stat().st_uid == 65534


def test_the_command_gets_our_environment_and_limits_untouched():
    script = ("sh", "-c", "env | sort; ulimit -n; ls /proc/$$/fd; grep ^SigIgn /proc/self/status")
    environment = os.environ | {"LC_ALL": "C.UTF-8"}
    plain = subprocess.check_output(script, text=True, env=environment)
    assert (
        memtrace("-e", "faults", "-o", os.devnull, "--", *script, env=environment).stdout == plain
    )


def test_a_closed_pipe_is_quiet():
    options = ("-e", "faults", "--top", 0, "--", workload("refault"), 20_000, 1)
    with sampling(*options, stdin=subprocess.DEVNULL) as tracer:
        while "Source" not in tracer.stdout.readline():
            pass
        with contextlib.suppress(BrokenPipeError):
            tracer.stdout.close()
        assert tracer.stderr.read() == "" and tracer.wait() == 0
