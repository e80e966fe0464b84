"""Measures how long `--duration 3` really takes, with eight runnable threads for each CPU."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.cost.observers import COMMANDS, observing
from benchmarks.harness import Result
from tests.support import on_demand
from tests.support.harness import running, workload

_THREADS_PER_CPU = 8


def _seconds_for(name: str, scratch: Path, pid: int, duration: float) -> float:
    began = time.monotonic()
    with observing(name, scratch, "-p", pid, "--duration", duration) as observer:
        if observer.process.wait():
            raise RuntimeError(f"{name} failed")
    return time.monotonic() - began


def run(scratch: Path) -> Iterator[Result]:
    """The target is one of the busy programs. They share a session, and so a scheduling group."""
    command = (workload("loops"), on_demand.loops_of(workload("loops"))[0], 64 << 20, "4K")
    with contextlib.ExitStack() as stack:
        count = _THREADS_PER_CPU * len(os.sched_getaffinity(0))
        programs = [stack.enter_context(running(*command)) for _ in range(count)]
        for program in programs:
            program.stdout.readline()
        for name in COMMANDS:  # so that its BPF program is compiled
            _seconds_for(name, scratch, programs[0].pid, 0.05)
        for program in programs:
            print(600_000, file=program.stdin)
        for name in COMMANDS:
            seconds = _seconds_for(name, scratch, programs[0].pid, 3)
            yield Result(
                f"{name} --duration 3, beside {count} busy threads", seconds, "s", at_most=6
            )
