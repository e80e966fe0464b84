"""What following the huge_pages finding gains, on the workload that the manual walks through."""

import statistics
import subprocess
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Result
from tests.support import workload

_ALTERNATIONS = 7


def _nanoseconds_a_load(*remedy: str) -> float:
    command = [str(workload("regions")), "1000", *remedy]
    return float(subprocess.check_output(command, input=b"").split()[1])


def run(_scratch: Path) -> Iterator[Result]:
    """The workload times itself, with nothing sampling it."""
    pairs = [(_nanoseconds_a_load(), _nanoseconds_a_load("fixed")) for _ in range(_ALTERNATIONS)]
    before, after = map(statistics.median, zip(*pairs, strict=True))
    detail = f"{before:.1f} ns a load, {after:.1f} ns"
    yield Result("speed-up of the table's loads on huge pages", before / after, "x", detail=detail)
