"""Measures start-up time and fork-heavy recordings, against bpftrace and perf."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import MEMTRACE, Result
from tests.support.harness import workload

_ROUNDS = 7
_MAPPINGS, _CHILDREN = 10_000, 700  # which make a file of 2.3 MB
_PROFILE = 'profile:hz:997 /pid == cpid/ { @[reg("ip")] = count(); }'
_PERF_RECORD = ("perf", "record", "-q", "-N", "-m", 2048, "-e", "page-faults:u", "-c", 1, "-d")
_PERF_REPORT = ("perf", "mem", "report", "--stdio", "-i")
_ONLY_NUMPY = "import gc, os; gc.disable(); import numpy; os._exit(0)"


class Times(NamedTuple):
    """Seconds that a command took."""

    elapsed: float
    cpu: float


def _run(command: Sequence[object]) -> Times:
    quiet = subprocess.DEVNULL
    began = time.monotonic()
    child = subprocess.Popen([*map(str, command)], stdin=quiet, stdout=quiet, stderr=quiet)
    _, child.returncode, usage = os.wait4(child.pid, 0)
    if child.returncode:
        raise subprocess.CalledProcessError(child.returncode, child.args)
    return Times(time.monotonic() - began, usage.ru_utime + usage.ru_stime)


def _best(*commands: Sequence[object], rounds: int = _ROUNDS) -> list[Times]:
    """The least times of each, taken in turn."""
    runs = [[_run(command) for command in commands] for _ in range(rounds)]
    return [Times(*map(min, zip(*own, strict=True))) for own in zip(*runs, strict=True)]


def _ratios(what: str, ours: Times, peer: Times, at_most: float | None) -> Iterator[Result]:
    for kind, mine, theirs in zip(("time", "CPU time"), ours, peer, strict=True):
        detail = f"{mine:.3f} s, {theirs:.3f} s"
        yield Result(what.format(kind), mine / theirs, "x", at_most=at_most, detail=detail)


def live(scratch: Path) -> Iterator[Result]:
    """The default report of a command that does nothing."""
    ours = (*MEMTRACE, "--", "true")
    first = ("env", "MEMTRACE_CACHE=", *ours)
    kept = ("env", f"MEMTRACE_CACHE={scratch / 'cache'}", *ours)
    _run(kept)
    second, cold, peer = _best(
        kept, first, ("bpftrace", "-e", _PROFILE, "-c", shutil.which("true"))
    )
    yield from _ratios("-- true, second run: {} / bpftrace's", second, peer, 1.5)
    yield from _ratios("-- true, first run: {} / bpftrace's", cold, peer, None)


def small_files(scratch: Path) -> Iterator[Result]:
    """A hundred faults of ls. perf reads the kernel's symbols only if the file maps the kernel."""
    files = {"perf's": scratch / "theirs.data", "our": scratch / "ours.data"}
    _run((*_PERF_RECORD, "-o", files["perf's"], "--", "ls"))
    _run((*MEMTRACE, "record", "-N", "-e", "faults", "-o", files["our"], "--", "ls"))
    for whose, data in files.items():
        ours, perf = _best((*MEMTRACE, "report", "-i", data), (*_PERF_REPORT, data))
        yield from _ratios(f"report of {whose} small file: {{}} / perf's", ours, perf, 3)
    (floor,) = _best(("env", "OPENBLAS_NUM_THREADS=1", sys.executable, "-c", _ONLY_NUMPY))
    yield Result("Python's start and numpy's import alone: CPU time", 1000 * floor.cpu, "ms")


def forks(scratch: Path) -> Iterator[Result]:
    """A parent with a long history of mappings, and many children."""
    for kind in ("late", "sized", "kept"):
        small, large = scratch / "forks.data", scratch / "more-forks.data"
        _run((*_PERF_RECORD, "-o", small, "--", workload("forks"), kind, _MAPPINGS, _CHILDREN))
        report = (*MEMTRACE, "report", "-i")
        ours, perf = _best((*report, small), (*_PERF_REPORT, small), rounds=3)
        yield from _ratios(f"forks ({kind}): {{}} / perf's", ours, perf, 2)
        if kind != "kept":  # whose forks would take the kernel itself many minutes
            more = (workload("forks"), kind, 10 * _MAPPINGS, 10 * _CHILDREN)
            _run((*_PERF_RECORD, "-o", large, "--", *more))
            (grown,) = _best((*report, large), rounds=2)
            yield from _ratios(f"forks ({kind}): {{}} of ten times the size", grown, ours, 10)


def run(scratch: Path) -> Iterator[Result]:
    """Run the three parts of the suite."""
    for part in (live, small_files, forks):
        yield from part(scratch)
