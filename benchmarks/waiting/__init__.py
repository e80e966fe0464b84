"""The probes' estimates, against an experiment: the same code on little data, and on 2M pages.

With names of sets as its arguments, `python -m benchmarks.waiting` measures only those.
"""

import contextlib
import json
import signal
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.harness import MEMTRACE, Result
from tests.support import on_demand
from tests.support.harness import sampling, workload

_SECONDS, _TURNS = 5, 20  # of sampling, for each case
_SMALL = 16 << 10
_SIZES = {"16K": _SMALL, "256K": 256 << 10, "4M": 4 << 20, "256M": 256 << 20}
_LOOP_SETS = ("loops", "other_loops", "application_loops", "held_out_loops")
_FEW_KEYS = 100
_PAIRS = 15  # of runs with and without probes
_PROGRAMS = {"cpython": 2_000_000, "redis": 2_000_000, "sqlite": 2_000_000, "jvm": 4_000_000}


@dataclass(frozen=True)
class Case:
    """What memtrace said of one program, and what the experiment showed."""

    name: str
    report: dict[str, Any]
    step_ns: float
    wait_share: float
    tlb_share: float | None

    def error(self, share: str) -> float:
        """In points. An estimate that is N/A is as wrong as can be."""
        estimate = (self.report["memory"] or {}).get(share)
        return 100 if estimate is None else 100 * abs(estimate - getattr(self, share))

    @property
    def is_covered(self) -> bool:
        """Whether the truth is within the stated error."""
        return self.error("wait_share") <= 100 * (self.report["memory"] or {}).get("wait_error", 0)

    def __str__(self) -> str:
        tlb = "" if self.tlb_share is None else f", translation {self.tlb_share:.2f}"
        return f"{self.name}: waits {self.wait_share:.2f}{tlb}; said {self.report['memory']}"


def _measure(name: str, real: Any, small: Any, huge: Any = None) -> Case:
    """Sample `real`, which takes turns with the others."""
    others = [program for program in (small, huge) if program]
    for program in (real, *others):
        program.work(0.1)
        program.steps = program.nanoseconds = 0
    with sampling("hist", "-e", "timer", "--by", "ip", "-W", "--json", "-p", real.pid) as tracer:
        for _ in range(_TURNS):
            real.take_turn(_SECONDS / _TURNS)
            for program in others:
                program.work(0.01)  # to fill the caches again
                program.take_turn(0.03)
        tracer.send_signal(signal.SIGINT)
        report = json.loads(tracer.communicate()[0])
    wait_share = max(1 - small.step_ns / real.step_ns, 0)
    tlb_share = max(1 - huge.step_ns / real.step_ns, 0) if huge else None
    case = Case(name, report, real.step_ns, wait_share, tlb_share)
    print(f"       {case}", file=sys.stderr, flush=True)
    return case


def _loop_cases(program: Path, name: str) -> Iterator[Case]:
    with on_demand.loop(name, _SMALL, program=program) as small:
        for label, size in _SIZES.items():
            with contextlib.ExitStack() as stack:
                real = stack.enter_context(on_demand.loop(name, size, "4K", program))
                huge = stack.enter_context(on_demand.loop(name, size, "2M", program))
                yield _measure(f"{name} {label}", real, small, huge)


def _worst(cases: list[Case], share: str) -> tuple[float, str]:
    worst = max(cases, key=lambda case: case.error(share))
    return worst.error(share), worst.name


def _loops(name: str) -> Iterator[Result]:
    program = workload(name)
    cases = [case for loop in on_demand.loops_of(program) for case in _loop_cases(program, loop)]

    def percent(what: str, holds: list[bool], at_least: float | None = None) -> Result:
        detail = f"{sum(holds)} of {len(holds)}"
        share = 100 * statistics.mean(holds)
        return Result(f"{name}: {what}", share, "%", at_least=at_least, detail=detail)

    errors = [case.error("wait_share") for case in cases]
    yield percent("wait_share within 10 points", [error <= 10 for error in errors], 90)
    yield percent("wait_share within 5 points", [error <= 5 for error in errors])
    points, where = _worst(cases, "wait_share")
    yield Result(f"{name}: worst error of wait_share", points, "points", at_most=20, detail=where)
    yield percent("the stated error covers the truth", [case.is_covered for case in cases], 80)
    cached = [case for case in cases if case.name.endswith("16K") or "tile" in case.name]
    most = max((case.report["memory"] or {}).get("wait_share", 1) for case in cached)
    yield Result(f"{name}: highest wait_share in L1 and in hot tiles", most, at_most=0.1)
    yield percent("tlb_share within 10 points", [case.error("tlb_share") <= 10 for case in cases])
    points, where = _worst(cases, "tlb_share")
    yield Result(f"{name}: worst error of tlb_share", points, "points", at_most=10, detail=where)


def _chain() -> Iterator[Result]:
    for case in list(_loop_cases(workload("loops"), "chain"))[1:]:
        said = max(case.report["rows"], key=lambda row: row["samples"])["latency_ns"]
        allowed, detail = max(case.step_ns / 4, 5), f"{said} ns, true {case.step_ns:.1f} ns"
        what = f"{case.name}: error of latency_ns"
        yield Result(what, abs(said - case.step_ns), "ns", at_most=round(allowed), detail=detail)


def _programs(scratch: Path) -> Iterator[Result]:
    for name, many in _PROGRAMS.items():
        start = getattr(on_demand, name)
        (scratch / "twin").mkdir(exist_ok=True)
        with start(scratch / "twin", _FEW_KEYS) as small:
            for keys in (_FEW_KEYS, many):
                with start(scratch, keys) as real:
                    case = _measure(f"{name}, {keys:,} keys", real, small)
                error, detail = case.error("wait_share"), f"true {case.wait_share:.2f}"
                what = f"{case.name}: error of wait_share"
                yield Result(what, error, "points", at_most=15, detail=detail)


def _halves() -> Iterator[Result]:
    command = [*MEMTRACE, "hist", "-e", "timer", "--by", "sym", "-W", "--json"]
    done = subprocess.run(
        [*command, "--", workload("halves"), "5"], capture_output=True, check=True
    )
    waits = {row["sym"]: row["wait_ns"] for row in json.loads(done.stdout)["rows"]}
    share = 100 * waits["far"] / sum(waits.values())
    yield Result("of two loops, the wait_ns of the one that waits", share, "%", at_least=90)


def _interrupt_ns(size: int, *options: str) -> int:
    command = [*MEMTRACE, "-e", "timer", "-F", "10000", "--phys-data", *options, "--json"]
    command += ["--", workload("interrupted"), str(size), "1"]
    # With --json the command's output goes to stderr.
    return int(subprocess.run(command, capture_output=True, check=True).stderr.split()[-1])


def _cost() -> Iterator[Result]:
    for label in ("16K", "256M"):
        size = _SIZES[label]
        pairs = [(_interrupt_ns(size), _interrupt_ns(size, "--no-probe")) for _ in range(_PAIRS)]
        added = 100 * statistics.median(probed / plain - 1 for probed, plain in pairs)
        detail = f"without probes {statistics.median(plain for _, plain in pairs):.0f} ns"
        what = f"what probes add to an interrupt of a chain on {label}"
        yield Result(what, added, "%", at_most=10, detail=detail)


def _one_set(name: str, scratch: Path) -> Iterator[Result]:
    if name in _LOOP_SETS:
        return _loops(name)
    if name == "programs":
        return _programs(scratch)
    return {"chain": _chain, "halves": _halves, "cost": _cost}[name]()


def run(scratch: Path) -> Iterator[Result]:
    """The estimate was developed on all but the held-out loops."""
    for name in (*_LOOP_SETS, "chain", "programs", "halves", "cost"):
        yield from _one_set(name, scratch)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for chosen in sys.argv[1:]:
            print(*_one_set(chosen, Path(folder)), sep="\n", flush=True)
