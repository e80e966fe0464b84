"""How near `memtrace wss` comes in 10 s, on running programs whose pages' popularity is known."""

import json
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import memtrace
from benchmarks.harness import MEMTRACE, Result, cost_of
from memtrace.cli.commands.wss import TIMER_HZ
from tests.support.faults import REGION
from tests.support.popularity import (
    PAGES_IN_A_MIB,
    TABLE_ENTRIES,
    draws,
    in_proportion,
    places,
    true_bytes,
    two_level,
    uniform,
    visiting,
    zipf,
)

SECONDS = 10
_DWELL = "dwell=2000"  # long enough for a miss to add little, so that time follows popularity
_CHASE = "chase"
_TOGETHER, _SCATTERED, _IN_RUNS = 0, 1, 128


class Case(NamedTuple):
    """A workload. The estimator was tuned on simulations of such shapes, and on none of these."""

    name: str
    popularity: Any
    region_mib: int
    run: int = _TOGETHER
    how: str = _DWELL
    memory: str = "small"
    workers: int = 1
    in_order: bool = False

    @property
    def is_uniform(self) -> bool:
        """Whether the tighter target holds for it."""
        return bool(np.ptp(self.popularity) == 0)


def _loads(mib: int, region_mib: int, apart: int = 1) -> Case:
    name = f"loads from {mib}M" + (f", a page in {apart}" if apart > 1 else "")
    return Case(name, uniform(mib), region_mib, how=f"load={len(uniform(mib))},{apart}")


def cases() -> list[Case]:
    """Hot pages lie together, scattered singly, or scattered in runs of 512K."""
    return [
        *(_loads(4, 512), _loads(24, 512, 7), _loads(160, 1024), _loads(1024, 1536)),
        Case("uniform 6M, scattered", uniform(6), 768, _SCATTERED),
        Case("uniform 400M, in runs", uniform(400), 1280, _IN_RUNS),
        Case("uniform 1G, scattered", uniform(1024), 1792, _SCATTERED),
        Case("uniform 96M, shared by 3", uniform(96), 512, _SCATTERED, memory="shared", workers=3),
        Case("uniform 300M, 200 us or more a visit", uniform(300), 768, _SCATTERED, "dwell=100000"),
        Case("chase in 5M, huge pages", uniform(5), 1024, how=_CHASE, memory="huge"),
        Case("chase in 50M, scattered, 2 threads", uniform(50), 900, _SCATTERED, _CHASE, workers=2),
        Case("chase in 800M, huge pages, 4 threads", uniform(800), 2048, 512, _CHASE, "huge", 4),
        Case("a scan of 700M", uniform(700), 1024, in_order=True),
        Case("75% on 10M, 25% on 600M", two_level(10, 600, 0.75), 1024),
        Case("60% on 48M, 40% on 400M, scattered", two_level(48, 400, 0.6), 1024, _SCATTERED),
        Case("97% on 80M, 3% on 900M, scattered", two_level(80, 900, 0.97), 1024, _SCATTERED),
        Case("85% on 100M, 15% on 700M, scattered", two_level(100, 700, 0.85), 1024, _SCATTERED),
        Case("70% on 30M, 30% on 900M, in runs", two_level(30, 900, 0.7), 1536, _IN_RUNS),
        Case("Zipf 0.73 over 700M", zipf(700, 0.73), 1024),
        Case("Zipf 0.85 over 384M, scattered", zipf(384, 0.85), 1024, _SCATTERED),
        Case("Zipf 0.95 over 900M, scattered", zipf(900, 0.95), 1536, _SCATTERED),
        Case("Zipf 1.05 over 640M, in runs", zipf(640, 1.05), 1024, _IN_RUNS),
        Case("Zipf 1.15 over 768M, scattered", zipf(768, 1.15), 768, _SCATTERED),
        Case("chase, 80% on 20M, 20% on 750M", two_level(20, 750, 0.8), 1024, how=_CHASE),
        Case("chase, 95% on 6M, 5% on 300M, scattered", two_level(6, 300, 0.95), 600, 1, _CHASE),
        Case("chase, Zipf 0.9 over 1G, huge pages", zipf(1024, 0.9), 1024, 1, _CHASE, "huge"),
        Case("chase, Zipf 1.1 over 500M, 2 threads", zipf(500, 1.1), 2048, 1, _CHASE, workers=2),
    ]


def _wss(*target: object) -> Any:
    return json.loads(subprocess.check_output([*MEMTRACE, "wss", "--json", *map(str, target)]))


def _time_by_page(recording: Path, case: Case, where: Any) -> Any:
    """A load from a popular page is quick, so time does not follow popularity there.

    Unlike `wss`, this knows which pages are alike, and shares out their samples among them.
    """
    addresses = np.ma.compressed(memtrace.read(recording, fields="addr")["addr"]).astype(np.int64)
    pages, room = (addresses - REGION) >> 12, case.region_mib * PAGES_IN_A_MIB
    samples = np.bincount(pages[(pages >= 0) & (pages < room)], minlength=room)[where]
    _, kind = np.unique(np.round(2 * np.log2(case.popularity)), return_inverse=True)
    return (np.bincount(kind, samples) / np.bincount(kind))[kind]


def _sample(scratch: Path, case: Case, seed: int) -> tuple[Any, Any]:
    """The report, and the time that each page truly took."""
    random = np.random.default_rng(seed)
    where = places(len(case.popularity), case.region_mib, case.run, random)
    table = where
    if case.how == _CHASE:
        table = where[in_proportion(case.popularity, TABLE_ENTRIES, random)]
    elif case.how.startswith("dwell") and not case.in_order:
        table = where[draws(case.popularity, TABLE_ENTRIES, random)]
    with visiting(scratch, case.region_mib, table, case.how, case.memory, case.workers) as pid:
        target = ("-e", "timer", "-p", pid, "--duration", SECONDS)
        if case.how != _CHASE or case.is_uniform:
            return _wss(*target), case.popularity
        recording = scratch / "perf.data"
        cost_of(*MEMTRACE, "record", "--freq", TIMER_HZ, "-o", recording, *target)
    return _wss("-i", recording), _time_by_page(recording, case, where)


def measure(scratch: Path, case: Case, seed: int) -> tuple[Result, bool]:
    """The 90% point against the truth, and whether its interval covers that."""
    report, time = _sample(scratch, case, seed)
    (point,) = (point for point in report["curve"] if point["share"] == 0.9)
    truth, bound = true_bytes(time, 0.9), 0.3 if case.is_uniform else 2
    detail = f"{report['samples']:,} samples; truth {truth / 2**20:.1f}M, "
    if point["bytes"] is None:
        return Result(f"{case.name}: error", np.inf, at_most=bound, detail=detail + "N/A"), False
    ratio, covers = point["bytes"] / truth, point["low"] <= truth <= point["high"]
    detail += "{:.1f}M ({:.1f} to {:.1f})".format(
        *(point[k] / 2**20 for k in ("bytes", "low", "high"))
    )
    if case.is_uniform:
        return Result(f"{case.name}: error", abs(ratio - 1), at_most=bound, detail=detail), covers
    return Result(f"{case.name}: off by", max(ratio, 1 / ratio), "x", bound, detail=detail), covers


def run(scratch: Path) -> Iterator[Result]:
    """Each case in turn, at the command's default rate."""
    covered = []
    for seed, case in enumerate(cases()):
        result, covers = measure(scratch, case, seed)
        covered.append(covers)
        yield result
    detail = f"{sum(covered)} of {len(covered)}"
    share = sum(covered) / len(covered)
    yield Result("intervals that cover the truth", share, at_least=0.8, detail=detail)
