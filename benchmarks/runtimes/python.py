"""Measures the names of CPython's samples against known programs and py-spy, and their cost."""

import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import memtrace
from benchmarks import bpf_statistics
from benchmarks.harness import Result
from tests.support import python_programs as programs
from tests.support.harness import ROOT, memtrace_json, running, sampling, workload

_RECORD_SECONDS = 1.5
_PAUSES = 12
_ALTERNATIONS = 5
_PERF_EVENT = 7  # the type of the BPF programs that a sample runs
_DEFAULT_HZ = 997


def _title(python: str) -> str:
    ask = "import sys, sysconfig as c; print(sys.version.split()[0], c.get_config_var('LDLIBRARY'))"
    version, library = subprocess.check_output([python, "-c", ask], text=True).split()
    return f"{version} ({'shared' if library.endswith('.so') else 'static'})"


def _against_py_spy(python: str, scratch: Path) -> Counter[bool]:
    """Pause a job at random places, and compare the samples of each pause with py-spy's stack."""
    data, pauses = scratch / "pauses.data", []
    with (
        programs.at_work(python, "library", OBJECTS=100_000, PAUSES=1) as job,
        sampling("record", "-N", "-e", "timer", "-o", data, "-p", job.pid) as recorder,
    ):
        print(file=job.stdin, flush=True)
        for _ in range(_PAUSES):
            began, ended = map(int, job.stdout.readline().split())
            os.waitid(os.P_PID, job.pid, os.WSTOPPED)
            dump = ["py-spy", "dump", "--json", "--nonblocking", "--pid", str(job.pid)]
            frames = json.loads(subprocess.check_output(dump))[0]["frames"]
            own = next(frame for frame in frames if frame["filename"] == str(programs.OBJECTS))
            pauses.append((began, ended, own["name"], f"{own['filename']}:{own['line']}"))
            job.send_signal(signal.SIGCONT)
        job.kill()
        recorder.wait()
    samples = memtrace.read(str(data), ["time", "app_sym", "app_line"])
    agreed = Counter[bool]()
    for began, ended, function, line in pauses:
        during = (began < samples["time"]) & (samples["time"] < ended)
        names = zip(samples["app_sym"][during], samples["app_line"][during], strict=True)
        agreed.update(each == (function, line) for each in names)
    return agreed


def accuracy(python: str, scratch: Path) -> Iterator[Result]:
    """Every figure comes from a recording that is read after its process has gone."""
    title, shares, score = _title(python), {}, Counter[str]()
    yield Result(
        f"{title}: offsets unlike the headers'", len(programs.wrong_offsets(python)), at_most=0
    )
    for job in programs.FUNCTIONS:
        data, census = programs.record_job(python, job, scratch, _RECORD_SECONDS, OBJECTS=200_000)
        report = memtrace_json("report", "-i", data, "--sort", "app_sym,app_line")
        shares[job] = programs.share_on_hot_lines(report, job)
        score += programs.score_classes(data, census)
    worst = min(shares, key=shares.__getitem__)
    what, detail = f"{title}: right function and line, worst job", f"in {worst}"
    yield Result(what, 100 * shares[worst], "%", at_least=95, detail=detail)
    total, detail = score.total(), f"of {score.total():,} samples in objects"
    yield Result(
        f"{title}: right class", 100 * score["right"] / total, "%", at_least=90, detail=detail
    )
    yield Result(f"{title}: wrong class", 100 * score["wrong"] / total, "%", at_most=1)
    if shutil.which("py-spy"):
        agreed = _against_py_spy(python, scratch)
        share, detail = 100 * agreed[True] / agreed.total(), f"of {agreed.total()} samples"
        yield Result(f"{title}: same line as py-spy", share, "%", at_least=95, detail=detail)


def pandas_lines() -> Iterator[Result]:
    """The job's own clock says how its time divides between the two lines."""
    report, seconds = programs.pandas_report(sys.executable, 4_000_000, 3)
    waiting = sum(row["wait_ns"] for row in report["rows"])
    shares = []
    for step, taken in zip(("merge", "group"), seconds, strict=True):
        lines = programs.marked_lines(programs.PANDAS, step)
        shares.append(sum(r["wait_ns"] for r in report["rows"] if r["app_line"] in lines) / waiting)
        detail = f"it took {taken / sum(seconds):.0%} of the time"
        yield Result(
            f"pandas: waiting on the {step} line", 100 * shares[-1], "%", at_least=5, detail=detail
        )
    yield Result("pandas: waiting on those two lines", 100 * sum(shares), "%", at_least=95)


def remedies(python: str) -> Iterator[Result]:
    """The gain of each change that `advise` suggests for many small objects."""
    program = ROOT / "tests" / "workloads" / "python_remedies.py"
    seconds = json.loads(subprocess.check_output([python, program]))
    title, before = _title(python), seconds.pop("objects")
    for remedy, after in seconds.items():
        yield Result(f"{title}: speed-up from {remedy}", before / after, "x")


def _nanoseconds_per_sample(pid: int, keys: str) -> float:
    """The time in BPF, tail calls included, for each of the target's samples."""
    options = ("--json", "-e", "timer", "--by", keys, "-p", pid, "--duration", 2)
    with sampling("hist", *options) as sampler:

        def totals() -> tuple[float, int]:
            loaded = bpf_statistics.objects_of(sampler.pid, "prog")
            in_bpf = sum(each["run_time_ns"] for each in loaded if each["prog_type"] == _PERF_EVENT)
            threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
            return sum(int(each.read_text().split()[0]) for each in threads) / 1e9, in_bpf

        time.sleep(0.6)  # By then, nearly all the instructions have been decoded.
        before = totals()
        time.sleep(1)
        cpu_seconds, in_bpf = (end - start for start, end in zip(before, totals(), strict=True))
        sampler.communicate()
    return in_bpf / (cpu_seconds * _DEFAULT_HZ)


def added_points(what: str, pid: int, named: str, at_most: float) -> Result:
    """The percentage of a process's CPU time that BPF spends on reading the keys `named`."""
    keys = ("pid,ip,addr", f"pid,ip,addr,{named}")
    rounds = [[_nanoseconds_per_sample(pid, each) for each in keys] for _ in range(_ALTERNATIONS)]
    without, with_names = map(statistics.median, zip(*rounds, strict=True))
    points = 100 * (with_names - without) * _DEFAULT_HZ / 1e9
    detail = f"{with_names:.0f} ns a sample, against {without:.0f}"
    return Result(f"{what}: added slow-down at 997 Hz", points, "points", at_most, detail=detail)


def cost(python: str) -> Iterator[Result]:
    """The kernel times the BPF programs. A machine's drift is larger than what they add."""
    with bpf_statistics.enabled():
        for job in ("graph", "library"):
            with programs.at_work(python, job) as process:
                yield added_points(f"Python, {job}", process.pid, "app_line,type", 0.5)
        with running(workload("phases"), 600, "loads_4k", stdin=subprocess.DEVNULL) as process:
            # Without app_line, which in native code unwinds the stack.
            yield added_points("a C program", process.pid, "sym,type", 0.05)
