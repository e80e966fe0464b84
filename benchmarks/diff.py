"""Whether `diff --max-increase 10` fails real regressions, and passes two runs of one program.

It uses the programs of advice_fixes.py, with each fix undone as the regression. Every version does
the same number of passes, and is recorded from its start. To run only some programs or folders:

    sudo python -m benchmarks.diff transpose.c blur.c:clang held_out
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.advice_fixes import Case, cases, started
from benchmarks.harness import MEMTRACE, Result
from tests.support.advice import thp_mode

_SECONDS = 1.5  # of passes in the slower version
_MIN_SLOWDOWN = 1.3
_REGRESSION_STATUS = 3


def _record(program: Path, passes: int, path: Path) -> Path:
    command = [*MEMTRACE, "record", "-N", "-e", "timer", "-o", path, "--", program]
    subprocess.run(command, input=f"{passes}\n", text=True, capture_output=True, check=True)
    return path


def _compare(first: Path, second: Path) -> tuple[int, Any]:
    command = [*MEMTRACE, "diff", "--max-increase", "10", "--json", first, second]
    done = subprocess.run(command, capture_output=True, text=True)
    return done.returncode, json.loads(done.stdout)


def _describe(status: int, report: Any) -> str:
    change, cpu_ns = report["change"], report["before"]["cpu_ns"]
    if not change:
        return f"unknown, status {status}"
    return f"{change['wait_ns'] / cpu_ns:+.0%} ±{change['error_ns'] / cpu_ns:.0%}, status {status}"


def _recordings(case: Case, scratch: Path) -> list[Path]:
    """Record the fixed version, and then the slow one twice."""
    slow, fixed = (case.build(scratch, after) for after in (False, True))
    with started(slow) as (program, _):
        passes, nanoseconds = program.work(0.1)
    passes = max(round(passes * _SECONDS * 1e9 / nanoseconds), 1)
    programs = enumerate((fixed, slow, slow))
    return [_record(program, passes, scratch / f"{number}.data") for number, program in programs]


def run(scratch: Path, names: Sequence[str] = ()) -> Iterator[Result]:
    """Each program takes about 8 seconds. Without `names`, only its first compiler is used."""
    chosen = [case for folder in ("tuned", "held_out") for case in cases(folder, names)]
    chosen = [case for case in chosen if names or "clang" not in case.compiler]
    caught, missed, passed, failed = [], [], [], []
    with thp_mode("madvise"):
        for case in chosen:
            fixed, slow, again = _recordings(case, scratch)
            (status, report), repeat = _compare(fixed, slow), _compare(slow, again)
            slowdown = report["after"]["cpu_ns"] / report["before"]["cpu_ns"]
            if slowdown >= _MIN_SLOWDOWN:
                (caught if status == _REGRESSION_STATUS else missed).append(str(case))
            (failed if repeat[0] else passed).append(str(case))
            detail = f"waiting {_describe(status, report)}; run again {_describe(*repeat)}"
            yield Result(f"{case}: CPU time without its fix", slowdown, "x", detail=detail)
    for what, right, wrong, target in (
        (f"regressions of {_MIN_SLOWDOWN}x or more that fail", caught, missed, 100),
        ("pairs of runs of one program that pass", passed, failed, 95),
    ):
        if total := len(right) + len(wrong):
            detail = " ".join([f"{len(right)} of {total}", *wrong])
            yield Result(what, 100 * len(right) / total, "%", at_least=target, detail=detail)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="memtrace-bench-") as temporary:
        for result in run(Path(temporary), sys.argv[1:]):
            print(result, flush=True)
