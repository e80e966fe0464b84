"""The CPU time of each command over a minute, and the slow-down of its target.

To save time, all the commands watch one target at once, and each CPU has a target of its own. A
command's own CPU time hardly depends on that. `alone` gives each its own minute.
"""

import contextlib
import os
import shlex
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.cost.observers import Observer, cpu_seconds, family, memory_ratio, observing, watch
from benchmarks.cost.slowdown import Slowdown, slowdown, timer_samples
from benchmarks.harness import MEMTRACE, Result
from memtrace.kernel.proc import tasks
from tests.support import on_demand
from tests.support.faults import OWN_NAMESPACE
from tests.support.harness import running, workload
from tests.support.on_demand import Program

Starter = Callable[[Path], contextlib.AbstractContextManager[Program]]
TARGETS: dict[str, Starter] = {
    "C (SQLite)": partial(on_demand.sqlite, keys=2_000_000),
    "CPython": partial(on_demand.cpython, keys=1_000_000, script="ledger.py"),
    "JVM": partial(on_demand.jvm, keys=1_000_000, main="Ledger"),
}
# The most CPU time that each command may take once it has settled, in percent of the target's.
LIMITS = {"report": 1, "record": 1, "serve": 1, "advise": 2, "memtop": 2, "heatmap --html": None}
_UNIT = ("serve", "--listen", "0", "--by", "comm,cgroup")  # as in docs/live.md
_TENTH, _SETTLED, _MINUTE = 6, 15, 60
_FULL_RATE = 997
_PAIRED_SECONDS = 6


@dataclass
class Slowdowns:
    """The slow-down of one target under each tool, at the full sampling rate."""

    report: Slowdown
    advise: Slowdown
    perf: Slowdown
    perf_cpu: float  # perf's own CPU time, as a share of the target's


def slowdowns(target: Program, scratch: Path, seconds: float = _PAIRED_SECONDS) -> Slowdowns:
    """Measure a target's slow-downs. Our rate is fixed, and perf uses its default."""
    ours = []
    for name in ("report", "advise"):
        with observing(name, scratch, "--freq", _FULL_RATE, "-p", target.pid) as observer:
            observer.wait_until_sampling()
            ours.append(slowdown(target, observer.pid, seconds))
    with running(
        "perf", "record", "-q", "-N", "-o", scratch / "perf.data", "-p", target.pid
    ) as perf:
        target.work(0.5)
        before = cpu_seconds(perf.pid)
        theirs = slowdown(target, perf.pid, seconds / 2)
        own = (cpu_seconds(perf.pid) - before) / (1.5 + seconds / 4)
    return Slowdowns(*ours, theirs, own)


@contextlib.contextmanager
def kept_busy(target: Program, cpu: int) -> Iterator[None]:
    """Keep a target working on one CPU."""
    for tid in tasks.threads(target.pid):
        os.sched_setaffinity(tid, {cpu})
    done = threading.Event()

    def work() -> None:
        while not done.is_set():
            target.work(0.5)

    thread = threading.Thread(target=work)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


class Minute:
    """One command's minute with one target. Call `read` at _TENTH, _SETTLED and _MINUTE."""

    def __init__(self, observer: Observer, target: int) -> None:
        self.observer, self._target = observer, target
        self._began = cpu_seconds(target)
        self.seconds_to_end = 0.0
        self.readings: list[tuple[float, float, float]] = []
        self._samples: list[int] = []

    def read(self) -> None:
        """Note its CPU time, the target's, and its peak memory."""
        self._samples.append(timer_samples(self.observer.pid))
        own, theirs = cpu_seconds(self.observer.pid), cpu_seconds(self._target) - self._began
        self.readings.append((own, theirs, self.observer.peak_so_far()))

    @property
    def settled_share(self) -> float:
        """Its CPU time after _SETTLED seconds, as a share of the target's."""
        (own_then, theirs_then, _), (own, theirs, _) = self.readings[1:]
        return (own - own_then) / (theirs - theirs_then)

    @property
    def mean_rate(self) -> float:
        """The samples for each second of the target's CPU time, as a share of the full rate."""
        return self._samples[-1] / self.readings[-1][1] / _FULL_RATE

    @property
    def settled_rate(self) -> float:
        """The same, after _SETTLED seconds."""
        (_, theirs_then, _), (_, theirs, _) = self.readings[1:]
        return (self._samples[2] - self._samples[1]) / (theirs - theirs_then) / _FULL_RATE


def _watch_for_a_minute(minutes: Sequence[Minute]) -> None:
    began = time.monotonic()
    for mark in (_TENTH, _SETTLED, _MINUTE):
        watch([minute.observer for minute in minutes], began + mark - time.monotonic())
        for minute in minutes:
            minute.read()


def _results(label: str, minutes: list[Minute], slow: Slowdowns) -> Iterator[Result]:
    for minute in minutes:
        observer, (_, theirs, peak) = minute.observer, minute.readings[-1]
        what, limit = f"{label}, {observer.name}", LIMITS[observer.name]
        yield Result(f"{what}: own CPU after 15 s", 100 * minute.settled_share, "%", at_most=limit)
        share, error = slow.report if limit == 1 else slow.advise
        share *= (rate := minute.mean_rate)
        detail = f"{observer.total_cpu:.2f} s in all; slow-down {share:.2%} ± {error * rate:.2%}"
        total = 100 * (observer.total_cpu / theirs + share)
        yield Result(
            f"{what}: a minute's whole cost", total, "%", at_most=limit and 2, detail=detail
        )
        yield memory_ratio(f"{what}: memory at 60 s / at 6 s", peak, minute.readings[0][2])
    slowest = max(minutes, key=lambda minute: minute.seconds_to_end)
    what, detail = f"{label}: the longest time from SIGTERM to the end", slowest.observer.name
    yield Result(what, slowest.seconds_to_end, "s", at_most=3, detail=detail)
    detail = f"{slow.perf_cpu:.2%} own CPU; slow-down {slow.perf.share:.2%} ± {slow.perf.error:.2%}"
    total = 100 * (slow.perf_cpu + slow.perf.share)
    yield Result(f"{label}, perf record: whole cost", total, "%", detail=detail)


@contextlib.contextmanager
def _documented_unit(scratch: Path, cpu: int) -> Iterator[Minute]:
    """The whole system, which is a pid namespace with one busy process."""
    busy = f"taskset -c {cpu} {workload('busy')} busy >/dev/null &"
    script = f"{busy} {shlex.join((*MEMTRACE, *_UNIT))}"
    observer = Observer("serve", (*OWN_NAMESPACE, "sh", "-c", f"{script}; :"), scratch / "unit")
    try:
        observer.wait_until_sampling()
        _, _, target, observer.pid = family(observer.pid)[:4]  # after unshare and sh
        yield Minute(observer, target)
    finally:
        observer.process.send_signal(signal.SIGKILL)
        observer.process.wait()


def _unit_result(unit: Minute, others: list[Minute], at_full_rate: Slowdown) -> Result:
    """A service runs for days, so its start is left out.

    The unit's own count includes the other CPU's samples, so the rate is that of `serve -p`.
    """
    serve = next(each for each in others if each.observer.name == "serve")
    own, share = unit.settled_share, at_full_rate.share * serve.settled_rate
    detail = (
        f"{own:.2%} own CPU; slow-down {share:.2%}; its first 15 s took {unit.readings[1][0]:.2f} s"
    )
    return Result(
        "the serve unit: whole cost", 100 * (own + share), "%", at_most=0.5, detail=detail
    )


def measure(
    labels: Sequence[str], groups: Sequence[Sequence[str]], scratch: Path, with_unit: bool = False
) -> Iterator[Result]:
    """Watch some targets, each on a CPU of its own, for a minute with each group of commands."""
    cpus = sorted(os.sched_getaffinity(0), reverse=True) * 2
    with contextlib.ExitStack() as stack:
        targets = {label: stack.enter_context(TARGETS[label](scratch)) for label in labels}
        slow = {label: slowdowns(target, scratch) for label, target in targets.items()}
        for target, cpu in zip(targets.values(), cpus, strict=False):
            stack.enter_context(kept_busy(target, cpu))
        done: dict[str, list[Minute]] = {label: [] for label in labels}
        for names in groups:
            with contextlib.ExitStack() as group:
                minutes = []
                for label, target in targets.items():
                    for name in names:
                        observer = observing(name, scratch / label, "-p", target.pid)
                        (observer := group.enter_context(observer)).wait_until_sampling()
                        minutes.append(Minute(observer, target.pid))
                        done[label].append(minutes[-1])
                if with_unit and names is groups[-1]:
                    unit = group.enter_context(_documented_unit(scratch, cpus[1]))
                    _watch_for_a_minute([*minutes, unit])
                    yield _unit_result(unit, done[labels[0]], slow[labels[0]].report)
                else:
                    _watch_for_a_minute(minutes)
                for minute in minutes:
                    minute.seconds_to_end = minute.observer.terminate()
    for label in labels:
        yield from _results(label, done[label], slow[label])


def run(scratch: Path) -> Iterator[Result]:
    """Two minutes: one for the C program and the unit, and one for the two runtimes."""
    first, *others = TARGETS
    yield from measure([first], [list(LIMITS)], scratch, with_unit=True)
    yield from measure(others, [list(LIMITS)], scratch)
