"""Whether advise names the real fix, at the right line, with an interval that holds its true gain.

advice_programs/README.md describes the programs. Each is built before and after its fix, and the
two versions take turns to measure the true gain. To run only some programs or folders:

    sudo python -m benchmarks.advice_fixes transpose.c blur.c:clang held_out
"""

import contextlib
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.harness import MEMTRACE, Result
from tests.support.advice import thp_mode, working
from tests.support.harness import running
from tests.support.on_demand import Program

PROGRAMS = Path(__file__).parent / "advice_programs"
_COMPILERS = {".c": ("gcc", "clang"), ".cc": ("g++", "clang++"), ".rs": ("rustc",), ".go": ("go",)}
_SAMPLING_SECONDS, _MIN_SAMPLES = 1.5, 300
_TURNS, _TURN_SECONDS = 3, 0.15


class Case(NamedTuple):
    """One program, as one compiler builds it."""

    source: Path
    compiler: str

    def __str__(self) -> str:
        return f"{self.source.name}:{self.compiler}"

    def comment(self, name: str) -> str:
        """The text of the first comment `name: TEXT`, or nothing."""
        found = re.search(rf"{name}: (.*)", self.source.read_text())
        return found[1].removesuffix("*/").strip() if found else ""

    def expected_lines(self) -> set[str]:
        lines = enumerate(self.source.read_text().splitlines(), 1)
        return {f"{self.source.name}:{number}" for number, text in lines if "expect: " in text}

    def program(self, scratch: Path, after: bool) -> Path:
        """Each has a folder of its own, so that several can be built at once."""
        name = f"{self.source.stem}-{self.compiler}-{'after' if after else 'before'}"
        return scratch / self.source.parent.name / name / name

    def build(self, scratch: Path, after: bool) -> Path:
        program = self.program(scratch, after)
        (folder := program.parent).mkdir(parents=True, exist_ok=True)
        if self.compiler == "rustc":
            options = ["--edition=2021", "-O", "-g", *(["--cfg=after"] if after else [])]
            command = ["rustc", *options, "-o", program, self.source]
        elif self.compiler == "go":  # It builds only files that are in one folder.
            files = [folder / name for name in (self.source.name, "driver.go", "version.go")]
            files[0].write_text(self.source.read_text())
            files[1].write_text((PROGRAMS / "driver.go").read_text())
            files[2].write_text(f"package main\nconst after = {str(after).lower()}\n")
            command = ["go", "build", "-o", program, *files]
        else:
            options = ["-O2", "-g", "-pthread", f"-DAFTER={int(after)}"]
            command = [self.compiler, *options, "-o", program, self.source, "-lm"]
        subprocess.run(command, check=True)
        return program


def cases(folder: str, names: Sequence[str] = ()) -> list[Case]:
    """The cases of a folder that `names` select, or all of them."""
    sources = sorted((PROGRAMS / folder).glob("*.*"))
    found = [Case(each, compiler) for each in sources for compiler in _COMPILERS[each.suffix]]
    return [c for c in found if not names or {folder, c.source.name, str(c)} & set(names)]


@contextlib.contextmanager
def started(path: Path) -> Iterator[tuple[Program, str]]:
    """A program that has prepared its data, and the checksum of its first pass."""
    with running(path) as process:
        cpu_clock = ~process.pid << 3 | 2  # as clock_getcpuclockid() makes it

        def one_pass() -> str:
            print(1, file=process.stdin, flush=True)
            if not (checksum := process.stdout.readline()):
                raise RuntimeError(f"{path} has exited")
            return checksum

        def work(seconds: float) -> tuple[int, int]:
            began, passes = time.clock_gettime_ns(cpu_clock), 0
            while (spent := time.clock_gettime_ns(cpu_clock) - began) < seconds * 1e9:
                one_pass()
                passes += 1
            return passes, spent

        yield Program(process.pid, work), one_pass()


def true_gain(before: Program, after: Program) -> float:
    """The median over pairs of turns, since the machine's speed drifts."""

    def pass_ns(program: Program) -> float:
        passes, nanoseconds = program.work(_TURN_SECONDS)
        return nanoseconds / passes

    return statistics.median(pass_ns(before) / pass_ns(after) for _ in range(_TURNS))


def _findings(program: Program) -> list[Any]:
    target = ("-p", str(program.pid), "--duration", str(_SAMPLING_SECONDS))
    with working(program):
        done = subprocess.run([*MEMTRACE, "advise", "--json", *target], capture_output=True)
    done.check_returncode()
    advice = json.loads(done.stdout)
    if advice["accounting"]["seen"] < _MIN_SAMPLES:  # No finding would then prove nothing.
        raise RuntimeError(f"too few samples; is the machine busy? {advice['accounting']}")
    return list(advice["findings"])


def false_kinds(case: Case, findings: list[Any]) -> list[str]:
    """The kinds that were found in a program that has no such problem, or has it no longer."""
    real = {"huge_pages", *case.comment("also present").split(", ")} - {case.comment("expect")}
    return [each["kind"] for each in findings if each["kind"] not in real]


class FixOutcome(NamedTuple):
    """What advise said of one case, and what its fix really gained."""

    case: Case
    first: Any  # the first finding before the fix, or None
    true_gain: float
    false_after: list[str]

    @property
    def line(self) -> str | None:
        lines = self.first["app_lines"] if self.first else []
        return Path(lines[0]["app_line"]).name if lines else None

    @property
    def interval(self) -> tuple[float, float]:
        gain = self.first and self.first["gain"]
        return (gain["low"], gain["high"]) if gain else (1, 1)

    def is_right(self) -> bool:
        if not self.first or self.first["kind"] != self.case.comment("expect"):
            return False
        has_remedy = self.case.comment("expect remedy") in self.first["remedy"]
        return has_remedy and self.line in self.case.expected_lines()

    def is_covered(self) -> bool:
        return self.interval[0] <= self.true_gain <= self.interval[1]

    def is_too_wide(self) -> bool:
        return self.true_gain < 10 and self.interval[1] > 3 * self.interval[0]

    def describe(self) -> str:
        if not self.first:
            return "NO FINDING"
        low, high = self.interval
        parts = [
            f"{self.first['kind']} at {self.line}{'' if self.is_right() else ' (WRONG)'}",
            f"predicted {low:.2f} to {high:.2f}{'' if self.is_covered() else ' (OUTSIDE)'}",
            *(f"FALSE {kind} after the fix" for kind in self.false_after),
        ]
        return ", ".join(parts)


def _outcome(case: Case, scratch: Path) -> FixOutcome:
    paths = [case.program(scratch, after) for after in (False, True)]
    with started(paths[0]) as (before, checksum), started(paths[1]) as (after, checksum_after):
        if checksum != checksum_after:
            raise RuntimeError(f"the fix of {case} changes its result")
        first = next(iter(_findings(before)), None)
        false_after = false_kinds(case, _findings(after))
        return FixOutcome(case, first, true_gain(before, after), false_after)


def _fixes(folder: str, chosen: list[Case], scratch: Path) -> Iterator[Result]:
    outcomes = []
    for case in chosen:
        outcomes.append(outcome := _outcome(case, scratch))
        yield Result(f"{folder}: {case}", outcome.true_gain, "x", detail=outcome.describe())

    def percent(what: str, holds: Callable[[FixOutcome], object], **bound: float) -> Result:
        count = sum(bool(holds(each)) for each in outcomes)
        detail = f"{count} of {len(outcomes)}"
        return Result(f"{folder}: {what}", 100 * count / len(outcomes), "%", detail=detail, **bound)

    yield percent("the first finding has the fix and its line", FixOutcome.is_right, at_least=90)
    yield percent("its interval holds the true gain", FixOutcome.is_covered, at_least=80)
    yield percent("over 3x wide, for a gain under 10x", FixOutcome.is_too_wide, at_most=0)
    yield percent("a false finding after the fix", lambda each: each.false_after, at_most=0)


def _others(chosen: list[Case], scratch: Path) -> Iterator[Result]:
    false = []
    for case in chosen:
        with started(case.program(scratch, after=False)) as (program, _):
            false += [f"{kind} in {case}" for kind in false_kinds(case, _findings(program))]
    what = f"false findings in {len(chosen)} programs that are slow for other reasons"
    yield Result(what, len(false), at_most=0, detail=", ".join(false))


def _build_all(scratch: Path, names: Sequence[str]) -> None:
    """Build on every CPU, before anything is measured."""
    fixable = cases("tuned", names) + cases("held_out", names)
    builds = [(case, False) for case in fixable + cases("other", names)]
    builds += [(case, True) for case in fixable]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda each: each[0].build(scratch, each[1]), builds))


def run(scratch: Path, names: Sequence[str] = ()) -> Iterator[Result]:
    """Each case takes about 9 seconds."""
    _build_all(scratch, names)
    with thp_mode("madvise"):
        for folder in ("tuned", "held_out"):
            if chosen := cases(folder, names):
                yield from _fixes(folder, chosen, scratch)
        if chosen := cases("other", names):
            yield from _others(chosen, scratch)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="memtrace-bench-") as temporary:
        for result in run(Path(temporary), sys.argv[1:]):
            print(result, flush=True)
