"""Measures the same figures as `memory`, but over a real hour of eight busy threads.

It takes a machine with eight CPUs for them all to be busy at once.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from benchmarks.cost.memory import MAX_MIB, PROGRAM, THREADS
from benchmarks.cost.observers import COMMANDS, memory_ratio, observing, watch
from benchmarks.harness import Result
from tests.support.harness import running, workload

_HOUR = 3600


def run(scratch: Path) -> Iterator[Result]:
    """All commands but `wss` watch at once. Its rate would slow the target down for the others."""
    with contextlib.ExitStack() as stack:
        target = stack.enter_context(running(workload(PROGRAM), THREADS, 2 * _HOUR))
        names = [name for name in COMMANDS if name != "wss"]
        observers = [stack.enter_context(observing(n, scratch, "-p", target.pid)) for n in names]
        watch(observers, _HOUR / 10)
        early = [observer.peak_so_far() for observer in observers]
        watch(observers, _HOUR - _HOUR / 10)
        for observer, short in zip(observers, early, strict=True):
            name, long = observer.name, observer.peak_so_far()
            yield memory_ratio(f"{name}: memory at 60 minutes / at 6", long, short)
            yield Result(f"{name}: from SIGTERM to the end", observer.terminate(), "s", at_most=3)
            yield Result(f"{name}: peak memory", observer.peak_mib, "MiB", at_most=MAX_MIB)
