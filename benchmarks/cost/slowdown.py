"""How much sampling slows a target down.

The effect is far smaller than the drift of a machine's speed. So one process works in turns of
10 ms, and the observer's perf events are switched off and on between turns, through copies of its
descriptors. Each turn with them is compared with its neighbour without.
"""

import contextlib
import ctypes
import os
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from memtrace.kernel.perf.perf_event import set_enabled
from memtrace.kernel.proc.tasks import open_pidfd
from tests.support.on_demand import Program

_TURN = 0.01
_PIDFD_GETFD = 438


class Slowdown(NamedTuple):
    """A share of the target's time, with the half-width of its 95% interval."""

    share: float
    error: float


@contextlib.contextmanager
def _events_of(pid: int) -> Iterator[list[int]]:
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, pidfd := open_pidfd(pid))
        copies = []
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                if "perf_event" in os.readlink(link):
                    copies.append(ctypes.CDLL(None).syscall(_PIDFD_GETFD, pidfd, int(link.name), 0))
                    stack.callback(os.close, copies[-1])
        yield copies


def slowdown(target: Program, observer: int, seconds: float) -> Slowdown:
    """The median of pairs of turns. `observer` is the pid of a tool that is sampling `target`."""

    def step_ns(is_sampled: bool) -> float:
        for fd in events:
            set_enabled(fd, is_sampled)
        began = time.monotonic_ns()
        steps, _ = target.work(_TURN)
        return (time.monotonic_ns() - began) / steps

    target.work(1.5)  # The observer decodes the code, and measures the machine.
    with _events_of(observer) as events:
        ratios = []
        for pair in range(round(seconds / _TURN / 2)):
            times = {each: step_ns(each) for each in ((True, False), (False, True))[pair % 2]}
            ratios.append(times[True] / times[False] - 1)
    ratios.sort()
    middle, spread = len(ratios) // 2, round(len(ratios) ** 0.5)  # the median's order statistics
    return Slowdown(
        statistics.median(ratios), (ratios[middle + spread] - ratios[middle - spread]) / 2
    )
