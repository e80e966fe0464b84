"""How much sampling slows a target down.

The effect is far smaller than the drift of a machine's speed. So one process works in turns of
10 ms, and the observer's perf events are switched off and on between turns, through copies of its
descriptors. Each turn with them is compared with its neighbour without.
"""

import contextlib
import ctypes
import mmap
import os
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from memtrace.capture.state import CPU_STATE
from memtrace.kernel.perf.perf_event import set_enabled
from memtrace.kernel.proc.tasks import open_pidfd
from memtrace.kernel.topology import cpu_limit
from tests.support.on_demand import Program

_TURN = 0.01
_PIDFD_GETFD = 438


class Slowdown(NamedTuple):
    """A share of the target's time, with the half-width of its 95% interval."""

    share: float
    error: float


@contextlib.contextmanager
def _descriptors_of(pid: int, kind: str) -> Iterator[list[int]]:
    """Copies of a process's descriptors of some kind, in the order of their numbers."""
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, pidfd := open_pidfd(pid))
        copies = []
        for link in sorted(Path(f"/proc/{pid}/fd").iterdir(), key=lambda each: int(each.name)):
            with contextlib.suppress(FileNotFoundError):
                if kind in os.readlink(link):
                    copies.append(ctypes.CDLL(None).syscall(_PIDFD_GETFD, pidfd, int(link.name), 0))
                    stack.callback(os.close, copies[-1])
        yield copies


def timer_samples(observer: int) -> int:
    """How often a memtrace's first BPF program has run for its target, by its own counters."""
    with _descriptors_of(observer, "bpf-map") as maps:
        size = CPU_STATE.dtype.itemsize
        infos = {fd: Path(f"/proc/self/fdinfo/{fd}").read_text() for fd in maps}
        states = next(fd for fd, info in infos.items() if f"value_size:\t{size}\n" in info)
        memory = mmap.mmap(states, size * cpu_limit())
    return int(np.frombuffer(memory, CPU_STATE.dtype)["runs_finished"].sum())


def slowdown(target: Program, observer: int, seconds: float) -> Slowdown:
    """The median of pairs of turns. `observer` is the pid of a tool that is sampling `target`."""

    def step_ns(is_sampled: bool) -> float:
        for fd in events:
            set_enabled(fd, is_sampled)
        began = time.monotonic_ns()
        steps, _ = target.work(_TURN)
        return (time.monotonic_ns() - began) / steps

    target.work(1.5)  # The observer decodes the code, and measures the machine.
    with _descriptors_of(observer, "perf_event") as events:
        ratios = []
        for pair in range(round(seconds / _TURN / 2)):
            times = {each: step_ns(each) for each in ((True, False), (False, True))[pair % 2]}
            ratios.append(times[True] / times[False] - 1)
    ratios.sort()
    middle, spread = len(ratios) // 2, round(len(ratios) ** 0.5)  # the median's order statistics
    return Slowdown(
        statistics.median(ratios), (ratios[middle + spread] - ratios[middle - spread]) / 2
    )
