"""The estimate of waiting against an experiment, on the programs that it was not fitted on."""

import json
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import memtrace
from benchmarks.harness import MEMTRACE, Result
from benchmarks.waiting import experiment
from benchmarks.waiting.experiment import HELD_OUT_SETS, KEYS_OF_PROGRAMS, SIZES
from tests.support import corpus, on_demand
from tests.support.corpus import Accuracy, Outcome, Truth
from tests.support.harness import workload

SECONDS = 5  # of sampling, for each case
_LEVELS = ("256K", "4M", "256M")
_PAIRS = 15  # of runs with and without probes


def _truths(name: str, scratch: Path, seconds: float) -> Iterator[Truth]:
    if name in KEYS_OF_PROGRAMS:
        yield from experiment.measure_program(name, scratch, seconds)
        return
    program = experiment.loops_program(name)
    for loop in on_demand.loops_of(program):
        for size in _LEVELS:
            yield experiment.measure_loop(program, loop, size, scratch, seconds)


def accuracy(
    names: list[str], scratch: Path, seconds: float = SECONDS, keep: Path | None = None
) -> Iterator[Result]:
    """Measure some sets of loops and real programs. With `keep`, add them to that corpus folder."""
    outcomes = []
    for truth in (each for name in names for each in _truths(name, scratch, seconds)):
        recording = scratch / f"{truth.name}.data"
        outcomes.append(Outcome.of(truth, recording))
        print(f"       {outcomes[-1]}", file=sys.stderr, flush=True)
        if keep:
            corpus.store(truth, recording, keep)
    found, cases = Accuracy.of(outcomes), f"of {len(outcomes)} cases"
    worst = found.worst
    yield Result("wait_share within 10 points", found.within_10, "%", at_least=90, detail=cases)
    yield Result("wait_share within 5 points", found.within_5, "%")
    yield Result("worst error", worst.error(), "points", at_most=25, detail=worst.truth.name)
    yield Result("the stated interval covers the truth", found.covered, "%", at_least=90)
    yield Result("its median half-width", found.median_half_width, "points", at_most=10)
    yield Result("tlb_share within 10 points", found.tlb_within_10, "%", at_least=90)


def _chain(scratch: Path) -> Iterator[Result]:
    for size in _LEVELS:
        truth = experiment.measure_loop(workload("loops"), "chain", size, scratch, SECONDS)
        estimated = memtrace.read(scratch / f"{truth.name}.data", "latency_ns")["latency_ns"].mean()
        error, allowed = abs(estimated - truth.step_ns), round(max(truth.step_ns / 4, 5))
        detail = f"{estimated:.0f} ns, true {truth.step_ns:.1f} ns"
        what = f"a chain on {size}: error of latency_ns"
        yield Result(what, error, "ns", at_most=allowed, detail=detail)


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
        size = SIZES[label]
        pairs = [(_interrupt_ns(size), _interrupt_ns(size, "--no-probe")) for _ in range(_PAIRS)]
        added = 100 * statistics.median(probed / plain - 1 for probed, plain in pairs)
        detail = f"without probes {statistics.median(plain for _, plain in pairs):.0f} ns"
        what = f"what probes add to an interrupt of a chain on {label}"
        yield Result(what, added, "%", at_most=10, detail=detail)


def run(scratch: Path) -> Iterator[Result]:
    """The whole suite. `python -m benchmarks.waiting` runs parts of it."""
    yield from accuracy([*HELD_OUT_SETS, *KEYS_OF_PROGRAMS], scratch)
    yield from _chain(scratch)
    yield from _halves()
    yield from _cost()
