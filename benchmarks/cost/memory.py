"""Memory, findings and the time to end, after as many samples as an hour of eight threads gives.

This is a simulation. A real recording of a few seconds is repeated with later times, with the
periods of a falling rate and with fresh random addresses, and is piped to each command. `hour`
samples for a real hour instead, and covers `serve` and memtop, which read no recordings.
"""

import contextlib
import json
import os
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.cost.observers import Observer, memory_ratio, observing
from benchmarks.harness import MEMTRACE, Result, cost_of
from memtrace.capture.rate import TimerRate
from memtrace.model.fields import SAMPLED
from memtrace.model.perf.records import Exit
from memtrace.model.query import LATE_HALVING_TIMES, Query, Target
from memtrace.model.samples import NA, Samples, constant
from memtrace.model.stream import Accounting, Batch, Info
from memtrace.perfdata.writer import PerfDataWriter
from memtrace.run import Run
from tests.support.harness import workload

PROGRAM, THREADS = "random_reads", 8
MAX_MIB = 500e6 / (1 << 20)
_SECONDS = (36, 360, 3600)
_COMMANDS = {"report": (), "record": (), "advise": ("--json",), "heatmap --html": (), "wss": ()}


@contextlib.contextmanager
def _in_pipe_format(path: Path, info: Info, original: Path) -> Iterator[PerfDataWriter]:
    """Only in that format does a reader wait for more, so that a SIGTERM still finds it running."""
    os.mkfifo(pipe := path.with_suffix(".pipe"))
    with path.open("wb") as file, subprocess.Popen(["cat", pipe], stdout=file):
        with contextlib.closing(PerfDataWriter(str(pipe), info, copy_of=str(original))) as writer:
            yield writer
        pipe.unlink()


def _stretch(short: Path, long: Path, seconds: int) -> int:
    """Write the samples of THREADS threads that run for `seconds`, and return their number."""
    with Run(Target(file=str(short))) as run:
        fields = tuple(name for name in SAMPLED if name != "id")
        info = run.start(Query(fields, weight=True, each=True, recording=True))
        batches = list(run)
    samples = Samples.concatenate([batch.samples for batch in batches])
    samples = samples.take(slice(len(samples) // 2, None))  # These have the calibration.
    records = [each for batch in batches for each in batch.records if not isinstance(each, Exit)]
    addresses, random = samples["addr"], np.random.default_rng(1)
    middle = np.sort(addresses)[len(samples) // 2]
    in_table = (addresses != NA) & (abs(addresses.astype(float) - float(middle)) < 1 << 28)
    low, high = np.sort(addresses[in_table])[[20, -20]]
    rate = TimerRate(int(samples["period"][0]), LATE_HALVING_TIMES)
    now = began = int(samples["time"].max())
    with _in_pipe_format(long, info, short) as writer:
        writer.write(Batch(records=records), info.build_ids)
        while (age := (now - began) / 1e9) < seconds:
            rate.period = rate.longer_period(age, seconds - age) or rate.period
            lap, steps = (
                Samples(dict(samples.columns)),
                np.arange(1, len(samples) + 1, dtype=np.uint64),
            )
            lap["period"] = lap["local_weight"] = lap["weight"] = constant(rate.period, len(lap))
            lap["time"] = np.uint64(now) + steps * np.uint64(rate.period // THREADS)
            fresh = random.integers(low, high, len(lap), np.uint64) & ~np.uint64(7)
            lap["addr"], now = np.where(in_table, fresh, addresses), int(lap["time"][-1])
            rate.account(counts := Accounting(seen=len(lap), counted=len(lap)))
            writer.write(Batch(lap, accounting=counts, time=now), {})
        writer.finish()
    return writer.samples


def _findings(advise: Observer) -> set[str]:
    return {each["kind"] for each in json.loads((advise.folder / "stdout").read_text())["findings"]}


def _read_and_terminate(name: str, recording: Path, scratch: Path) -> tuple[Observer, float]:
    """Feed a recording through a pipe, and send SIGTERM once that has taken the last byte."""
    words = (*_COMMANDS[name], "-i", "-")
    with observing(name, scratch, *words, stdin=subprocess.PIPE) as observer:
        subprocess.run(["cat", recording], stdout=observer.process.stdin, check=True)
        return observer, observer.terminate()


def run(scratch: Path) -> Iterator[Result]:
    """Each length is ten times the one before."""
    short, long = scratch / "short.data", scratch / "long.data"
    cost_of(*MEMTRACE, "record", "-N", "-o", short, "--", workload(PROGRAM), 2, 4)
    with observing("advise", scratch, "--json", "-i", short) as advise:
        advise.wait()
    expected, peaks = _findings(advise), {name: [] for name in _COMMANDS}
    for seconds in _SECONDS:
        count = _stretch(short, long, seconds)
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            ended = list(pool.map(lambda name: _read_and_terminate(name, long, scratch), _COMMANDS))
        for observer, _ in ended:
            peaks[observer.name].append(observer.peak_mib)
    detail = f"simulated: {count:,} samples"
    for observer, seconds_to_end in ended:
        name, sizes = observer.name, peaks[observer.name]
        for at in range(1, len(_SECONDS)):
            what = f"{name}: memory for {_SECONDS[at]} s of 8 threads / for {_SECONDS[at - 1]} s"
            yield memory_ratio(what, sizes[at], sizes[at - 1])
        yield Result(
            f"{name}: memory for the hour", sizes[-1], "MiB", round(MAX_MIB), detail=detail
        )
        yield Result(f"{name}: from SIGTERM to the end, after it", seconds_to_end, "s", at_most=3)
    found = _findings(advise)  # Its folder now has the output of the longest run.
    detail = f"{', '.join(sorted(found))}; 4 s gave {', '.join(sorted(expected))}"
    yield Result(
        "advise: findings that differ after the hour",
        len(found ^ expected),
        at_most=0,
        detail=detail,
    )
