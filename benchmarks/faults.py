"""Counting page faults in the kernel, beside perf record and perf report."""

import contextlib
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks import bpf_statistics
from benchmarks.harness import MEMTRACE, Result, cost_of
from memtrace.kernel.bpf.bcc import C_FOLDER, load_bcc
from tests.support.harness import workload

_REPEATS = 5
_LOAD_EMPTY = """
import sys, time
sys.path.append(sys.argv[1])
from bcc import BPF
BPF(text="int f(void *ctx) { return 0; }").load_func("f", BPF.PERF_EVENT)
print(time.monotonic())
"""


@dataclass(frozen=True)
class Case:
    """A memtrace command, and the perf commands that answer the same question."""

    name: str
    ours: tuple[str, ...]
    record: tuple[str, ...]
    sort: str
    pages: int
    has_targets: bool = False


_CASES = (
    Case(
        "hist --by page_size",
        ("hist", "--by", "page_size"),
        ("-d", "--data-page-size"),
        "data_page_size",
        pages=10_000,
        has_targets=True,
    ),
    Case("default report", (), ("-d", "--data-page-size"), "sym,dso,symbol_daddr", pages=10_000),
    Case(
        "hist --by phys_page, 1M pages",
        ("hist", "--by", "phys_page"),
        ("-d", "--phys-data"),
        "phys_daddr",
        pages=1_000_000,
    ),
)


@dataclass(frozen=True)
class Timing:
    """One run of the workload under a tool."""

    start: float  # from launching the tool to the workload's first step
    workload: float
    answer: float  # from the workload's exit to the tool's
    peak_mib: float


def _timed(tool: Sequence[object], pages: int, faults: int, scratch: Path) -> Timing:
    with (scratch / "stdout").open("wb") as stdout:
        began = time.monotonic()
        cost = cost_of(*tool, workload("refault"), pages, max(faults // pages, 1), stdout=stdout)
    seconds, ended = map(float, (scratch / "stdout").read_text().splitlines()[1].split())
    return Timing(ended - seconds - began, seconds, began + cost.seconds - ended, cost.peak_mib)


def _kernel_cost(tool: Sequence[object], pages: int) -> tuple[float, float]:
    """Nanoseconds of BPF for each fault, and MiB of maps, by the kernel's own statistics."""
    command = [*map(str, (*tool, workload("refault"), pages, 2_000_000 // pages))]
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    runs, figures = 0, (0.0, 0.0)
    with bpf_statistics.enabled(), subprocess.Popen(command, **quiet) as process:  # type: ignore[call-overload]
        while process.poll() is None:
            time.sleep(0.2)
            with contextlib.suppress(OSError):
                programs = bpf_statistics.objects_of(process.pid, "prog")
                maps = bpf_statistics.objects_of(process.pid, "map")
                if (most := max((each["run_cnt"] for each in programs), default=0)) > runs:
                    in_bpf = sum(each["run_time_ns"] for each in programs)
                    locked = sum(each["memlock"] for each in maps) / (1 << 20)
                    runs, figures = most, (in_bpf / most, locked)
    return figures


def _empty_program_seconds() -> float:
    command = [sys.executable, "-c", _LOAD_EMPTY, os.path.dirname(load_bcc().__path__[0])]
    environment = {"BCC_KERNEL_SOURCE": str(C_FOLDER / "headers")}
    began = time.monotonic()
    return float(subprocess.check_output(command, env=environment)) - began


def _measure(case: Case, scratch: Path) -> Iterator[Result]:
    data = scratch / "perf.data"
    ours = (*MEMTRACE, *case.ours, "-e", "faults", "--")
    record = ("perf", "record", "-q", "-e", "minor-faults", "-c", 1, *case.record, "-o", data, "--")

    def result(what: str, value: float, unit: str, detail: str = "", **bound: float) -> Result:
        bounds = bound if case.has_targets else {}
        return Result(f"{case.name}: {what}", value, unit, detail=detail, **bounds)

    nanoseconds, locked = _kernel_cost(ours, case.pages)
    yield result("BPF time a fault", nanoseconds, "ns", at_most=200)
    yield result("locked map memory", locked, "MiB")

    rounds = [
        [_timed(tool, case.pages, 800_000, scratch) for tool in ((), ours, record)]
        for _ in range(_REPEATS)
    ]
    alone, mine, perf = (min(t.workload for t in tool) for tool in zip(*rounds, strict=True))
    detail = f"{alone:.2f} s alone, {mine:.2f} s, {perf:.2f} s under perf"
    yield result("workload's time / under perf record", mine / perf, "x", detail, at_most=1)

    start = min(each[1].start for each in rounds)
    empty = min(_empty_program_seconds() for _ in range(_REPEATS))
    detail = f"{start:.2f} s, {empty:.2f} s"
    yield result("start / bcc's empty program", start / empty, "x", detail, at_most=2)

    long = _timed(ours, case.pages, 8_000_000, scratch)
    waited = _timed(record, case.pages, 8_000_000, scratch).answer
    report = ("perf", "report", "-i", data, "--stdio", "--mem-mode", "--sort", case.sort)
    waited += cost_of(*report).seconds
    detail = f"{long.answer:.2f} s, {waited:.1f} s"
    yield result("answer sooner than perf's", waited / long.answer, "x", detail, at_least=10)

    short = statistics.median(each[1].peak_mib for each in rounds)
    detail = f"{long.peak_mib:.0f} MiB, {short:.0f} MiB"
    yield result("peak memory, 8M / 0.8M faults", long.peak_mib / short, "x", detail, at_most=1.1)


def run(scratch: Path) -> Iterator[Result]:
    """Each case in turn."""
    for case in _CASES:
        yield from _measure(case, scratch)
