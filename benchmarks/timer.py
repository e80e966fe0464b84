"""How well the timer finds addresses, and what it costs."""

import statistics
import subprocess
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.harness import MEMTRACE, Result
from tests.support import programs
from tests.support.harness import memtrace_json, workload
from tests.support.phases import phases_in, rows_in, timed

_MIB = 1 << 20
_BUCKETS = ("--by", "page", "--bucket", "2M")
_TOLERANCES = dict.fromkeys(("loads_4k", "loads_2m", "stores", "sum", "memcpy"), 12)
_TOLERANCES |= dict.fromkeys(("pointers", "indices", "search"), 20)
# With the share of samples that a decoder of the previous instruction alone gave an address.
_PROGRAMS = (
    (programs.cpython, 84),
    (programs.sqlite, 46),
    (programs.xz, 56),
    (programs.redis, None),
)
_ALTERNATIONS = 15


def _accuracy(compiler: str) -> Iterator[Result]:
    report, phases = timed(_BUCKETS, 2, *_TOLERANCES, compiler=compiler)
    for name, tolerance in _TOLERANCES.items():
        share = (
            sum(row["weight"] for row in rows_in(report, phases[name])) / phases[name].nanoseconds
        )
        what, detail = f"{name} ({compiler}): error in its time", f"{share:.1%} of its CPU time"
        yield Result(what, 100 * abs(share - 1), "%", at_most=tolerance, detail=detail)
    report, _ = timed(_BUCKETS, 2, "arithmetic", compiler=compiler)
    share = (
        sum(row["samples"] for row in report["rows"] if row["page"]) / report["accounting"]["seen"]
    )
    yield Result(f"arithmetic ({compiler}): samples with an address", 100 * share, "%", at_most=2)


def _hot_block() -> Result:
    report, phases = timed(_BUCKETS, 5, "hot_block")
    hottest = rows_in(report, phases["hot_block"])[:9]
    offsets = {int(row["page"], 16) - phases["hot_block"].start for row in hottest[:8]}
    found = len(offsets & set(range(1024 * _MIB, 1040 * _MIB, 2 * _MIB)))
    detail = f"the 8th has {hottest[7]['samples']} samples, the 9th {hottest[8]['samples']}"
    return Result("16M hot in 4G: its buckets among the top 8", found, at_least=8, detail=detail)


def _real_program(name: str, pid: int, prototype: int | None) -> Iterator[Result]:
    keys = ("--by", "attribution,mapping")
    report = memtrace_json("hist", "-e", "timer", "--all-user", *keys, "-p", pid, "--duration", 10)
    counts, classes, unmapped = report["accounting"], Counter[str](), 0
    for row in report["rows"]:
        classes[row["attribution"]] += row["samples"]
        unmapped += row["samples"] * (row["attribution"] != "unknown" and not row["mapping"])
    addressed, seen = classes["exact"] + classes["inferred"], counts["seen"]
    detail = ", ".join(f"{classes[c] / seen:.1%} {c}" for c in ("exact", "inferred", "unknown"))
    what = f"{name}: user samples with an address"
    yield Result(what, 100 * addressed / seen, "%", at_least=prototype, detail=detail)
    what = f"{name}: addresses outside every mapping"
    yield Result(what, 100 * unmapped / addressed, "%", at_most=0.5)
    settled = 100 - 100 * counts["deferred"] / seen
    yield Result(f"{name}: samples settled in the kernel", settled, "%", at_least=90)


def _round_seconds(tool: Sequence[object]) -> float:
    command = [*map(str, (*tool, workload("phases"), 1, "arithmetic"))]
    output = subprocess.run(command, input="", capture_output=True, text=True, check=True).stdout
    phase = phases_in(output)["arithmetic"]
    return float(phase.nanoseconds / phase.rounds)


def _overhead(scratch: Path) -> Iterator[Result]:
    """The machine's speed drifts, so each run is set against its neighbours."""
    ours = (*MEMTRACE, "-e", "timer", "--phys-data")
    perf = ("perf", "record", "-q", "-e", "cpu-clock", "-F", 10_000, "-o", scratch / "perf.data")
    tools = ((*ours, "--"), (), (*ours, "-F", 10_000, "--"), (*perf, "--"))
    rounds = [[_round_seconds(tool) for tool in tools] for _ in range(_ALTERNATIONS)]
    usual, _, fast, theirs = (
        100 * statistics.median(times[at] / times[1] - 1 for times in rounds) for at in range(4)
    )
    yield Result("slow-down at 997 Hz", usual, "%", at_most=2)
    detail = f"{fast:.1f}%, {theirs:.1f}%"
    yield Result("slow-down at 10 kHz / perf's", fast / theirs, "x", at_most=1.25, detail=detail)


def run(scratch: Path) -> Iterator[Result]:
    """Measure accuracy on self-timed phases and real programs, and overhead on a busy loop."""
    for compiler in ("gcc", "clang"):
        yield from _accuracy(compiler)
    yield _hot_block()
    for program, prototype in _PROGRAMS:
        with program(scratch) as pid:
            yield from _real_program(program.__name__, pid, prototype)
    yield from _overhead(scratch)
