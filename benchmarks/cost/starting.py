"""Checks that only the first start compiles BPF code, and measures the start-up times."""

import subprocess
from collections.abc import Iterator
from pathlib import Path

from benchmarks import start
from benchmarks.harness import MEMTRACE, Result


def run(scratch: Path) -> Iterator[Result]:
    """The times are those of the suite `start`."""
    command = ("env", f"MEMTRACE_CACHE={scratch / 'empty'}", *MEMTRACE, "--", "true")
    first, second = (
        subprocess.run(command, capture_output=True, text=True, check=True).stderr.count(
            "compiling"
        )
        for _ in range(2)
    )
    yield Result("first start: messages that it compiles", first, at_least=1)
    yield Result("second start: such messages", second, at_most=0)
    yield from start.live(scratch)
