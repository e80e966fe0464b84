"""Whether advise's gains come true: those of huge pages, predicted and tried, and of a split."""

import contextlib
import json
import os
import statistics
import subprocess
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.harness import MEMTRACE, Result
from memtrace.kernel import collapse
from memtrace.kernel.proc import smaps, tasks
from tests.support import on_demand
from tests.support.advice import thp_mode, working
from tests.support.harness import workload
from tests.support.on_demand import Program

MIB = 1 << 20
_TURNS, _TURN = 11, 0.14  # the number and seconds of the turns of each compared program
_NO_GAIN = {"speedup": 1.0, "low": 1.0, "high": 1.02}
Starter = Callable[[Path], AbstractContextManager[Program]]


def _loop(program: str, name: str, size: int) -> Starter:
    return lambda _: on_demand.loop(name, size, "any", workload(program))


# The estimate was developed on loops.c, and not on records.c or held_out_loops.c.
WORKLOADS: dict[str, Starter] = {
    "dependent loads, 1G": _loop("records", "words_at_random", 1024 * MIB),
    "dependent loads, 64M": _loop("records", "words_at_random", 64 * MIB),
    "dependent loads, 256K": _loop("records", "words_at_random", MIB // 4),
    "whole records at random, 512M": _loop("records", "whole_at_random", 512 * MIB),
    "one member of each record, 256M": _loop("records", "one_member", 256 * MIB),
    "the columns of a matrix, 128M": _loop("records", "columns", 128 * MIB),
    "a sum, 256M": _loop("records", "every_word", 256 * MIB),
    "a sum, 16K": _loop("records", "every_member", 16 << 10),
    "memcpy, 256M": _loop("records", "copy", 256 * MIB),
    "a chained hash table, 256M": _loop("loops", "chained_hash", 256 * MIB),
    "a trie, 256M": _loop("held_out_loops", "trie_look_up", 256 * MIB),
    "eight chains, 256M": _loop("held_out_loops", "eight_chains", 256 * MIB),
    "CPython, 3M keys": lambda folder: on_demand.cpython(folder, 3_000_000),
    "JVM, 4M keys": lambda folder: on_demand.jvm(folder, 4_000_000),
    "SQLite, 2M rows": lambda folder: on_demand.sqlite(folder, 2_000_000),
    "Redis, 2M keys": lambda folder: on_demand.redis(folder, 2_000_000),
}


class Outcome(NamedTuple):
    """Speed-ups from huge pages."""

    true: float
    predicted: dict[str, float]
    tried: dict[str, float] | None
    method: str | None
    self_timed: float  # by the program's own timing during --try, so with the machine's drift


def _advice(program: Program, *options: str) -> Any:
    command = [*MEMTRACE, "advise", "--json", "-p", str(program.pid), "--duration", "5", *options]
    with working(program):
        return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def _run_trial(program: Program) -> tuple[Any, float]:
    """The trial, and the program's speed in its last two fifths against that in its first."""
    times: list[float] = []

    def work(seconds: float) -> tuple[int, int]:
        steps, nanoseconds = program.work(seconds)
        times.append(nanoseconds / steps)
        return steps, nanoseconds

    trial, part = _advice(Program(program.pid, work), "--try")["trial"], len(times) * 2 // 5
    return trial, statistics.median(times[:part]) / statistics.median(times[-part:])


def _collapse_all(pid: int) -> None:
    areas = [area for area in smaps.read(pid).areas if area.is_anonymous]
    blocks = collapse.blocks_of(pid, areas, [(area.start, area.end) for area in areas], 2 * MIB)
    pidfd = tasks.open_pidfd(pid)
    collapse.collapse(pidfd, blocks)
    os.close(pidfd)


def _speedup(slow: Program, fast: Program) -> float:
    """The median over pairs of turns, since the machine's speed drifts."""

    def step_ns(program: Program) -> float:
        program.work(_TURN / 2)  # Warm the caches, which the other program has just used.
        steps, nanoseconds = program.work(_TURN)
        return nanoseconds / steps

    return statistics.median(step_ns(slow) / step_ns(fast) for _ in range(_TURNS))


def outcome_of(start: Starter, scratch: Path) -> Outcome:
    """The truth is from two copies that take turns, before and after one gets huge pages.

    They are not equally fast to begin with, as their small pages lie differently in RAM.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(thp_mode("madvise"))
        folders = [scratch / name for name in ("small", "huge")]
        for folder in folders:
            folder.mkdir(exist_ok=True)
        small, huge = (stack.enter_context(start(folder)) for folder in folders)
        baseline = _speedup(small, huge)
        trial, self_timed = _run_trial(huge)
        _collapse_all(huge.pid)
        true = _speedup(small, huge) / baseline
    if not trial:
        return Outcome(true, _NO_GAIN, _NO_GAIN, "nothing to try", self_timed)
    return Outcome(true, trial["predicted"], trial["measured"], trial["method"], self_timed)


def _is_close(gain: dict[str, float] | None, true: float) -> bool:
    return gain is not None and abs(gain["speedup"] - true) <= max(0.1, (true - 1) / 3)


def _format_gain(gain: dict[str, float] | None) -> str:
    return "{speedup:.2f} ({low:.2f} to {high:.2f})".format(**gain) if gain else "N/A"


def _huge_pages(scratch: Path) -> Iterator[Result]:
    outcomes = []
    for name, start in WORKLOADS.items():
        outcomes.append(each := outcome_of(start, scratch))
        predicted, tried = _format_gain(each.predicted), _format_gain(each.tried)
        detail = f"predicted {predicted}, tried {tried}: {each.method}"
        yield Result(f"huge pages: {name}", each.true, "x", detail=detail)
    needed, of_all = round(len(outcomes) * 10 / 12), f"of {len(outcomes)}"
    for member in ("predicted", "tried"):
        close = sum(_is_close(getattr(each, member), each.true) for each in outcomes)
        what = f"{member} within 0.10 or a third of the gain"
        yield Result(what, close, at_least=needed, detail=of_all)
    trials = [each for each in outcomes if each.tried is not _NO_GAIN]
    close = sum(_is_close(each.tried, each.self_timed) for each in trials)
    yield Result("tried as close to the program's own timing", close, detail=f"of {len(trials)}")
    idle = [each.predicted["speedup"] for each in outcomes if each.true < 1.02]
    most, detail = max(idle, default=1), f"of {len(idle)}"
    yield Result("most promised where the gain is under 2%", most, "x", at_most=1.1, detail=detail)


def _split() -> Iterator[Result]:
    program = workload("records")
    with (
        on_demand.loop("one_member", 256 * MIB, program=program) as sparse,
        on_demand.loop("split", 256 * MIB, program=program) as dense,
    ):
        first = _advice(sparse)["findings"][0]
        detail = f"first finding: {first['kind']}, predicted {_format_gain(first['gain'])}"
        speedup = _speedup(sparse, dense)
    yield Result("splitting 8 bytes off a record of 256", speedup, "x", at_least=3, detail=detail)


def run(scratch: Path) -> Iterator[Result]:
    """Programs time themselves, or are timed by the CPU time of a known amount of work."""
    yield from _split()
    yield from _huge_pages(scratch)
