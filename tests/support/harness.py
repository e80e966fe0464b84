"""What tests and benchmarks share: the checkout, its workloads and the shared recordings."""

import atexit
import contextlib
import functools
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
RECORDINGS = Path(os.environ.get("MEMTRACE_RECORDINGS", ROOT.parent / "shared" / "recordings"))
MEMTRACE = (sys.executable, "-m", "memtrace")


def recording(name):
    """The path of a public perf.data file, which is not part of the project."""
    if not (RECORDINGS / name).exists():
        pytest.skip("no shared recordings: set MEMTRACE_RECORDINGS to their folder")
    return RECORDINGS / name


def copy_checkout(folder):
    """Copy the project's files as they are now, committed or not."""
    artifacts = (".git", ".*_cache", ".hypothesis", "__pycache__", "*venv", "build", "dist")
    ignore = shutil.ignore_patterns(*artifacts, "perf.data", "perf.data.old")
    shutil.copytree(ROOT, folder, symlinks=True, ignore=ignore)


@functools.cache
def _build_folder():
    folder = Path(tempfile.mkdtemp(prefix="memtrace-workloads-"))
    folder.chmod(0o755)
    atexit.register(shutil.rmtree, folder)
    return folder


@functools.cache
def workload(name, *flags, compiler="gcc"):
    """Build tests/workloads/NAME.c, or NAME.cc with g++, once, and return the program's path."""
    program = Path(tempfile.mkdtemp(dir=_build_folder())) / name
    program.parent.chmod(0o755)
    source = ROOT / "tests" / "workloads" / f"{name}.{'cc' if '++' in compiler else 'c'}"
    common = ["-O2", "-g", "-Wall", "-D_GNU_SOURCE", "-pthread"]
    subprocess.run([compiler, *common, source, "-o", program, *flags], check=True)
    return program


def memtrace(*args, status=0, before=(), **options):
    """Run the command line, check its exit status, and return the finished process."""
    command = [*map(str, (*before, *MEMTRACE, *args))]
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert "Traceback" not in done.stderr, done.stderr
    assert done.returncode == status, done.stderr
    return done


def checked(report):
    """Assert that a --json report's accounting adds up, and return the report."""
    counts = report["accounting"]
    settled = counts["counted"] + counts["filtered"] + counts["not_memory"]
    assert counts["seen"] == settled + sum(counts["lost"].values()), counts
    assert sum(row["samples"] for row in report["rows"]) == counts["counted"]
    return report


def memtrace_json(subcommand, *args, **options):
    """Run `report` or `hist` with --json, and check the accounting."""
    return checked(json.loads(memtrace(subcommand, "--json", *args, **options).stdout))


def samples_by(report, *keys):
    """Sum a --json report's samples by one key, or by a tuple of several."""
    sums = {}
    for row in report["rows"]:
        key = tuple(row[key] for key in keys) if len(keys) > 1 else row[keys[0]]
        sums[key] = sums.get(key, 0) + row["samples"]
    return sums


@contextlib.contextmanager
def running(*command, **options):
    """A process with text pipes for stdin and stdout, killed afterwards if it is still there."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen([*map(str, command)], **pipes | options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def stopped(pid):
    """Keep every thread of a process stopped with SIGSTOP for the duration of the block."""
    threads = Path(f"/proc/{pid}/task")
    os.kill(pid, signal.SIGSTOP)
    try:
        while not all("\nState:\tT" in (it / "status").read_text() for it in threads.iterdir()):
            time.sleep(0.002)
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


@contextlib.contextmanager
def sampling(*args, before=(), **options):
    """Run memtrace in the background. Yields the process once it has started sampling."""
    with running(*before, *MEMTRACE, *args, stderr=subprocess.PIPE, **options) as process:
        messages = ""
        while "sampling" not in (line := process.stderr.readline()):
            messages += line
            assert line, messages
        yield process
