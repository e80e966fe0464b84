"""memtrace works in whatever state it is handed, passes that state on, and ends when told to."""

import contextlib
import fcntl
import json
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from memtrace.clock import kernel_time
from memtrace.kernel import disk_cache
from memtrace.model.query import Query, Target
from memtrace.run import Run
from memtrace.sources.plan import Sampling
from memtrace.unwind.tables import Tables
from tests.support.faults import OWN_NAMESPACE
from tests.support.harness import MEMTRACE, ROOT, checked, memtrace, running, sampling, workload

FAULTS = ("hist", "-e", "faults", "--by", "sym", "--json")
SIGNALS = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}


def closed_streams():
    os.closerange(0, 3)


def deaf():
    for number in SIGNALS - {signal.SIGPIPE, signal.SIGXFSZ}:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)


def cramped():
    os.umask(0o777)
    for kind, soft in (
        (resource.RLIMIT_NOFILE, 12),
        (resource.RLIMIT_MEMLOCK, 0),
        (resource.RLIMIT_STACK, 256 << 10),
    ):
        resource.setrlimit(kind, (soft, resource.getrlimit(kind)[1]))


def homeless():
    os.mkdir("gone")
    os.chdir("gone")
    os.rmdir("../gone")


def unheard():
    reader, writer = os.pipe()
    os.dup2(writer, 2)
    os.close(reader)


@pytest.mark.parametrize(
    ("prepare", "environment"),
    [
        (closed_streams, {}),
        (deaf, {"LANG": "C"}),
        (cramped, {"LC_ALL": "xx_XX.none", b"odd name": b"\xff\n"}),
        (homeless, {"LC_CTYPE": "POSIX", "OPENBLAS_NUM_THREADS": "7"}),
        (unheard, {"PYTHONIOENCODING": "ascii"}),
    ],
)
def test_the_command_gets_the_callers_state(tmp_path, prepare, environment):
    result, state = tmp_path / "result", tmp_path / "state"
    environment = environment | {"PYTHONPATH": ROOT}

    def state_under(*tracer):
        command = [*tracer, workload("state"), state]
        done = subprocess.run(command, preexec_fn=prepare, env=environment, cwd=tmp_path)
        assert done.returncode == 3
        return state.read_bytes()

    assert state_under(*MEMTRACE, *FAULTS, "-o", result, "--") == state_under()
    assert checked(json.loads(result.read_text()))["rows"]


@pytest.mark.parametrize(
    ("before", "options", "own", "commands"),
    [((), (), 0, 0), ((), ("--duration", 60), -10, 0), (("nice", "-n3"), ("--duration", 60), 3, 3)],
)
def test_only_a_run_with_a_duration_keeps_a_higher_priority(before, options, own, commands):
    inherited = os.getpriority(os.PRIO_PROCESS, 0)
    at_zero = ("nice", f"-n{-inherited}", *before)
    script = "echo $(ps -o nice= -p $PPID) $(nice) >&2"
    said = memtrace(*FAULTS, *options, "--", "sh", "-c", script, before=at_zero).stderr
    assert f"{own} {commands}" in said.splitlines()


def test_a_program_that_imports_us_keeps_its_limits_and_may_ignore_sigchld():
    script = """if True:
        import memtrace, resource, signal
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 200))
        assert len(memtrace.sample(["true"], "addr", event="faults")["addr"])
        assert resource.getrlimit(resource.RLIMIT_NOFILE) == (100, 200)"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0 and "exit status of true is lost" in done.stderr, done.stderr


def test_a_script_without_an_interpreter_line_runs(tmp_path):
    (tmp_path / "script").write_text("exit 5")
    (tmp_path / "script").chmod(0o755)
    memtrace(*FAULTS, "--", tmp_path / "script", status=5)


@contextlib.contextmanager
def faulting():
    with running(workload("refault"), 101, 1 << 30, stdin=subprocess.DEVNULL) as process:
        yield process


def test_a_blocked_signal_still_ends_the_run():
    with faulting() as target, sampling(*FAULTS, "-p", target.pid, preexec_fn=deaf) as tracer:
        tracer.terminate()
        checked(json.loads(tracer.communicate(timeout=60)[0]))


def test_stdout_that_does_not_block_loses_nothing():
    def small_and_impatient():
        fcntl.fcntl(1, fcntl.F_SETPIPE_SZ, 4096)
        os.set_blocking(1, False)

    options = ("hist", "-e", "faults", "--by", "page", "--json", "--", workload("refault"), 5003, 1)
    report = memtrace(*options, preexec_fn=small_and_impatient, input="").stdout
    assert len(checked(json.loads(report))["rows"]) > 5003


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_to_the_group_during_the_start_is_quiet(number):
    command = (*MEMTRACE, "-e", "timer", "--", "sleep", 100)
    with running(*command, stderr=subprocess.PIPE, start_new_session=True) as tracer:
        while not Path(f"/proc/{tracer.pid}/task/{tracer.pid}/children").read_text():
            time.sleep(0.002)
        os.killpg(tracer.pid, number)
        said = tracer.communicate(timeout=60)[1]
    assert tracer.returncode in (0, 128 + number)
    assert "error" not in said.lower() and "idle" not in said


@pytest.mark.parametrize(
    ("options", "number"),
    [
        (("script", "-c", 100), signal.SIGTERM),
        (("hist", "--by", "page", "--interval", 0.1), signal.SIGINT),
        (("record", "-c", 100, "-o", "-"), signal.SIGHUP),
    ],
)
def test_an_output_that_nobody_reads_does_not_hold_off_a_signal(options, number):
    def small():
        fcntl.fcntl(1, fcntl.F_SETPIPE_SZ, 4096)

    with (
        faulting() as target,
        sampling(*options, "-e", "faults", "-p", target.pid, preexec_fn=small) as tracer,
    ):
        time.sleep(1)
        tracer.send_signal(number)
        assert tracer.wait(60) == 1
        assert "cut short" in tracer.stderr.read()


@pytest.mark.parametrize("is_full", [True, False])
def test_batches_pile_up_unless_the_output_is_full(is_full, monkeypatch):
    """A reader that only waits, as for a debug file, must lose nothing."""
    monkeypatch.setattr("memtrace.capture.backlog._STUCK_SECONDS", 0.2)
    reader, writer = os.pipe()
    os.write(writer, bytes(fcntl.fcntl(writer, fcntl.F_GETPIPE_SZ) if is_full else 1))
    with (
        open(reader),
        open(writer, "w"),
        faulting() as target,
        Run(Target((target.pid,)), Sampling("faults", period=100)) as run,
    ):
        run.start(Query(("addr",), each=True))
        batches = iter(run)
        next(batches)
        began = kernel_time()
        time.sleep(3)
        run.stop()
        *drains, _ = (batch.span[1] - began for batch in batches if batch.time)
    assert (max(drains, default=0) < 1.5e9) == is_full


def test_a_stop_cuts_the_preloading_of_rules_short_and_keeps_no_part_of_them(monkeypatch):
    run, page_of = Run(Target(command=("true",)), Sampling("faults")), Tables.page_of
    pages, kept = [], []

    def stopping_at_the_third(tables, binary, page):
        pages.append(page)
        if len(pages) == 3:
            run.stop()
        return page_of(tables, binary, page)

    monkeypatch.setenv(disk_cache.FOLDER_VARIABLE, "")
    monkeypatch.setattr(disk_cache, "keep", lambda key, _: kept.append(key))
    monkeypatch.setattr(Tables, "page_of", stopping_at_the_third)
    with run:
        info = run.start(Query(("stack",)))
        list(run)
    assert len(pages) == 3 and "stopped while it was still starting" in info.why_empty
    assert "unwinding rules" not in str(kept)


def test_an_attached_target_is_drained_before_anybody_iterates():
    with running(workload("refault"), 101, 1 << 30) as target:
        assert target.stdout.readline() == "ready\n"
        with Run(Target((target.pid,), duration=0.2), Sampling("faults", period=100)) as run:
            run.start(Query(("addr",)))
            print(file=target.stdin)
            time.sleep(1.5)
            iterated = kernel_time()
            batches = list(run)
    assert next(batch for batch in batches if batch.time).span[1] < iterated


@pytest.mark.parametrize(("kind", "is_killed"), [("stubborn", True), ("stopped", False)])
def test_a_duration_ends_any_command(kind, is_killed):
    done = memtrace(*FAULTS, "--duration", 1, "--", workload("odd"), kind, input="", timeout=60)
    assert checked(json.loads(done.stdout))["rows"]
    assert ("was killed" in done.stderr) == is_killed


def test_only_a_start_that_compiles_says_so(tmp_path, monkeypatch):
    monkeypatch.setenv("MEMTRACE_CACHE", str(tmp_path / "cache"))
    first, second = (memtrace("-e", "faults", "--", "true").stderr for _ in range(2))
    assert first.count("compiling") == 1 and first.index("compiling") < first.index("sampling")
    assert "compiling" not in second


def test_a_run_without_limits_says_so():
    command = (*OWN_NAMESPACE, *MEMTRACE, "-e", "faults")
    with running(*command, stderr=subprocess.PIPE) as tracer:
        said = next(line for line in tracer.stderr if "sampling" in line)
    assert "the whole system" in said and "until Ctrl-C" in said
    assert "until Ctrl-C" in memtrace("advise", "--help").stdout
