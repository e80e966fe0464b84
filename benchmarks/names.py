"""The share of user samples that get the right function in real runtimes, and a large map's cost.

The runtimes are taken from PATH. One run of each is sampled three times over: by `hist`, by
`record` and by perf, whose mmap records also tell the oracle what was where.
"""

import json
import os
import shutil
import subprocess
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import MEMTRACE, Result, cost_of
from benchmarks.symbols import Oracle, output_of
from tests.support.harness import workload

_SOURCES = Path(__file__).with_name("runtimes")
_BY_FUNCTION = ("hist", "--by", "pid,ip,sym", "--json", "--top", "0")
_TIMER = ("-e", "timer", "--all-user")
_AS_NOBODY = ("setpriv", "--reuid=65534", "--regid=65534", "--clear-groups")
_MAP_LINES = 1_000_000


class _Program(NamedTuple):
    file: str  # how the name of its executable starts
    command: tuple[object, ...]


def _build(folder: Path, *command: object) -> None:
    subprocess.run([*map(str, command)], cwd=folder, check=True, stdout=subprocess.DEVNULL)


def _java(folder: Path) -> _Program:
    _build(folder, "javac", "-d", ".", _SOURCES / "Shop.java")
    flags = ("-XX:+UnlockDiagnosticVMOptions", "-XX:+DumpPerfMapAtExit")
    return _Program("java", ("java", *flags, "Shop"))


def _node(_folder: Path) -> _Program:
    return _Program("node", ("node", "--perf-basic-prof", _SOURCES / "shop.js"))


def _python(_folder: Path) -> _Program:
    return _Program("python3", ("python3.12", "-X", "perf", _SOURCES / "shop.py"))


def _go(folder: Path) -> _Program:
    _build(folder, "go", "build", "-o", "twin", _SOURCES / "shop.go")
    _build(folder, "strip", "twin", "-o", "shop")
    return _Program("shop", ("./shop",))


def _rust(folder: Path) -> _Program:
    _build(folder, "rustc", "-O", "-o", "shop", _SOURCES / "shop.rs")
    return _Program("shop", ("./shop",))


def _postgres(folder: Path) -> _Program:
    (cluster := folder / "cluster").mkdir(0o700)
    os.chown(cluster, 65534, 65534)
    _build(folder, *_AS_NOBODY, "initdb", "--no-sync", "-A", "trust", "-D", cluster)
    script = (_SOURCES / "postgres.sh").read_text()
    return _Program("postgres", (*_AS_NOBODY, "env", "-C", cluster, "sh", "-c", script))


# Each has the tool that it needs, and what prepares it.
_RUNTIMES = {
    "OpenJDK": ("javac", _java),
    "Node": ("node", _node),
    "CPython": ("python3.12", _python),
    "Go, stripped": ("go", _go),
    "Rust": ("rustc", _rust),
    "PostgreSQL": ("initdb", _postgres),
}


def _verdicts(report: str, oracle: Oracle, program: str) -> tuple[Counter[str], str]:
    """The samples that are right, wrong and unnamed, and the commonest wrong name."""
    rows = [row for row in json.loads(report)["rows"] if oracle.runs(row["pid"], program)]
    truths = oracle.names([(row["pid"], int(row["ip"], 16)) for row in rows])
    counts, example = Counter(), ""
    for row, names in zip(rows, truths, strict=True):
        if "Interpreter" in names and row["sym"] != "Interpreter":
            continue  # memtrace names the interpreted Java method, of which the map knows nothing.
        if row["sym"] in (None, "[ambiguous]"):
            counts["unnamed"] += row["samples"]
        elif oracle.agrees(row["sym"], names):
            counts["right"] += row["samples"]
        else:
            counts["wrong"] += row["samples"]
            example = example or f"{row['sym']} for {sorted(names)}"
    return counts, example


def _accuracy(runtime: str, program: _Program, folder: Path) -> Iterator[Result]:
    ours, perfs = folder / "memtrace.data", folder / "perf.data"
    live = (*MEMTRACE, *_BY_FUNCTION, *_TIMER, "-o", "live.json", "--")
    record = (*MEMTRACE, "record", *_TIMER, "-o", ours, "--")
    perf = ("perf", "record", "-qN", "-e", "cpu-clock:u", "-F", "997", "-o", perfs, "--")
    command = [*map(str, (*live, *record, *perf, *program.command))]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    twin = folder / "twin"
    oracle = Oracle(perfs, {str(folder / "shop"): str(twin)} if twin.exists() else {})
    reports = {"live": (folder / "live.json").read_text()}
    reports["perf's file"] = output_of(*MEMTRACE, *_BY_FUNCTION, "-i", perfs)
    for pid in oracle.mappings:  # so that our recording has to manage with its own copy
        Path(f"/tmp/perf-{pid}.map").unlink(missing_ok=True)
    reports["our file"] = output_of(*MEMTRACE, *_BY_FUNCTION, "-i", ours)
    for way, report in reports.items():
        counts, example = _verdicts(report, oracle, program.file)
        share, detail = 100 * counts["right"] / counts.total(), f"of {counts.total():,} samples"
        yield Result(f"{runtime}, {way}: right function", share, "%", at_least=98, detail=detail)
        yield Result(f"{runtime}, {way}: wrong", counts["wrong"], at_most=0, detail=example)


def _large_map(folder: Path) -> Iterator[Result]:
    """The same recording is read with a map of one line, and then with a million more."""
    steps = ("large", "anon", "line", "%lx 100 add\n", "0", "run", "7")
    record = ("perf", "record", "-qN", "-e", "page-faults:u", "-c", "1", "-o", folder / "perf.data")
    command = [*map(str, (*record, workload("compiler"), *steps))]
    path = Path(subprocess.run(command, capture_output=True, text=True).stderr.split()[1])
    report = (*MEMTRACE, "hist", "--by", "sym", "-i", folder / "perf.data")
    try:
        small = cost_of(*report)
        with path.open("a") as lines:
            for n in range(_MAP_LINES):
                start = 0x2000_0000_0000 + (n * 7919 % _MAP_LINES << 8)
                lines.write(f"{start:x} 80 JS:*handler{n} /srv/app/lib/route{n % 977}.js:{n}:1\n")
        large, size = cost_of(*report), path.stat().st_size / 2**20
    finally:
        path.unlink()
    more = large.peak_mib - small.peak_mib
    detail = f"{more:.0f} MiB more for {size:.0f} MiB"
    yield Result("memory for a perf map, to its size", more / size, "x", at_most=1.5, detail=detail)


def run(scratch: Path) -> Iterator[Result]:
    """A runtime that is not installed misses its target."""
    scratch.chmod(0o755)
    os.environ["PERF_BUILDID_DIR"] = str(scratch / "cache")
    for number, (runtime, (tool, prepare)) in enumerate(_RUNTIMES.items()):
        if shutil.which(tool):
            (folder := scratch / str(number)).mkdir()
            yield from _accuracy(runtime, prepare(folder), folder)
        else:
            yield Result(runtime, 0, "%", at_least=98, detail=f"not run: {tool} is not on PATH")
    yield from _large_map(scratch)
