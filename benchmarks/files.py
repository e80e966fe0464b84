"""Recording 8 million faults and reading them back, beside perf on the same file."""

import json
import subprocess
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import MEMTRACE, Result, cost_of
from tests.support.harness import workload

_PAGES, _ROUNDS = 10_000, 800
_FIELDS = "comm,event,phys_addr,data_page_size"
# What each says, ours, perf's, and how many times as fast ours must be.
_READERS = (
    (
        "hist --by page_size",
        ("hist", "--by", "page_size"),
        ("report", "--stdio", "--mem-mode", "--sort", "data_page_size"),
        2,
    ),
    ("report", ("report",), ("mem", "report", "--stdio"), 3),
    ("script", ("script", "-F", _FIELDS), ("script", "-F", _FIELDS), 1),
)


def run(scratch: Path) -> Iterator[Result]:
    """Durations are left out: perf mem report makes a row of each, and takes many minutes."""
    data = scratch / "perf.data"
    fields = ("--phys-data", "--data-page-size", "--no-weight")
    record = (*MEMTRACE, "record", "-e", "faults", *fields, "-o", data)
    cost = cost_of(*record, "--", workload("refault"), _PAGES, _ROUNDS)
    counted = subprocess.check_output([*MEMTRACE, "hist", "--by", "event", "--json", "-i", data])
    counts = json.loads(counted)["accounting"]
    lost = max(counts["seen"], _PAGES * _ROUNDS) - counts["counted"]
    detail = f"{counts['counted']:,} written, peak {cost.peak_mib:.0f} MiB"
    yield Result("record: samples lost", lost, at_most=0, detail=detail)
    for name, ours, theirs, factor in _READERS:
        mine = min(cost_of(*MEMTRACE, *ours, "-i", data) for _ in range(2))
        perf = cost_of("perf", *theirs, "-i", data)
        detail = f"{mine.seconds:.1f} s, {perf.seconds:.1f} s"
        speed = perf.seconds / mine.seconds
        yield Result(f"{name}: speed / perf's", speed, "x", at_least=factor, detail=detail)
        detail = f"{mine.peak_mib:.0f} MiB, {perf.peak_mib:.0f} MiB"
        share = mine.peak_mib / perf.peak_mib
        yield Result(f"{name}: peak memory / perf's", share, "x", at_most=0.5, detail=detail)
