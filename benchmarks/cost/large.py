"""The CPU time of each command on a large program, in which most samples land in new code."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from benchmarks.cost.cpu import LIMITS, kept_busy
from benchmarks.cost.observers import cpu_seconds, observing, watch
from benchmarks.harness import Result
from tests.support import on_demand

_COMMANDS = ("report", "serve", "advise")
_WARM_UP_SECONDS = 20  # for the JIT compilers
_SPANS = ((0, 15), (15, 60), (60, 180), (180, 300))  # seconds of the run


def run(scratch: Path) -> Iterator[Result]:
    """Watch a JVM that runs the JDK's compiler, with three commands at once."""
    with on_demand.jvm(scratch, 0, main="Compiling") as target, contextlib.ExitStack() as stack:
        target.work(_WARM_UP_SECONDS)
        observers = []
        for name in _COMMANDS:
            observers.append(stack.enter_context(observing(name, scratch, "-p", target.pid)))
            observers[-1].wait_until_sampling()
        stack.enter_context(kept_busy(target, 0))
        for start, end in _SPANS:
            before = {each.pid: cpu_seconds(each.pid) for each in (target, *observers)}
            watch(observers, end - start)
            spent = {pid: cpu_seconds(pid) - seconds for pid, seconds in before.items()}
            for each in observers:
                what = f"javac, {each.name}: own CPU from {start} to {end} s"
                share, limit = 100 * spent[each.pid] / spent[target.pid], LIMITS[each.name]
                yield Result(what, share, "%", at_most=limit if start else None)
        for each in observers:
            what = f"javac, {each.name}: from SIGTERM to the end"
            yield Result(what, each.terminate(), "s", at_most=3)
