"""Measures the names of HotSpot's samples against known programs and the JVM's own thread dumps."""

import json
import os
import re
import signal
import subprocess
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from benchmarks import bpf_statistics
from benchmarks.harness import Result
from benchmarks.runtimes import python
from memtrace.kernel.proc import tasks
from tests.support import java as programs
from tests.support.harness import memtrace, memtrace_json, running, sampling

_COLLECTORS = ("G1", "Serial", "Parallel")
_MILLISECONDS, _OBJECTS = 700, 400_000
_DUMPS = 40
_CHANGES = ("boxed", "hash_map", "tree_map", "linked_list", "objects")


def _release(java: str) -> int:
    return int(re.findall(r"\d+", subprocess.check_output([java, "--version"], text=True))[0])


def _verdicts(java: str, name: str, flags: list[str], scratch: Path) -> tuple[Counter, Counter]:
    """They come from a recording that is read after the JVM has gone."""
    data = scratch / "java.data"
    flags = [*flags, "-Xlog:pagesize"]
    command = programs.command(name, _MILLISECONDS, _OBJECTS, flags=flags, java=java)
    output = memtrace("record", "-N", "-e", "timer", "-d", "-o", data, "--", *command).stdout
    rows = memtrace_json("hist", "--by", programs.KEYS, "-i", data)["rows"]
    return programs.KnownLines(name).verdicts(rows, programs.heap_range(output))


def _dumped_stacks(dumps: str) -> Iterator[tuple[str, list[tuple[str, str]]]]:
    """Each thread of each dump, with its frames as pairs of a method and a line."""
    for thread, text in re.findall(r'^"(\w+)" #.*\n((?:\s+\S.*\n)+?)\n', dumps, re.M):
        yield thread, re.findall(r"\tat ([^(]+)\((?:.*/)?(.*)\)", text)


def _against_thread_dumps(java: str, scratch: Path) -> tuple[Counter[bool], Counter[bool]]:
    """Compare the application's methods on the stack, and its line when the JDK's code runs.

    A dump stops a thread only at a call or at the end of a loop, so it cannot confirm other lines.
    """
    flags = ["-XX:+UseG1GC", "-XX:CompileCommand=dontinline,java.util.HashMap::get*"]
    command = programs.command(
        "Warehouse", 1500, _OBJECTS, "fields", "library", flags=flags, java=java
    )
    log, report = scratch / "dumps.txt", scratch / "stacks.json"
    # memtrace launches the JVM, which would otherwise finish while the BPF programs are compiled.
    hist = ("hist", "--by", "comm,stack,app_line", "--json", "-e", "timer", "-g", "-o", report)
    with log.open("w") as output, sampling(*hist, "--", *command, stdout=output) as sampler:
        while "ready" not in log.read_text():
            time.sleep(0.05)
        family = tasks.with_descendants([sampler.pid])
        (jvm,) = (pid for pid in family if Path(f"/proc/{pid}/comm").read_text() == "java\n")
        for _ in range(_DUMPS):
            os.kill(jvm, signal.SIGQUIT)
            time.sleep(0.06)
        sampler.communicate()
    stacks, lines = defaultdict(set), defaultdict(set)
    for thread, frames in _dumped_stacks(log.read_text()):
        if own := [frame for frame in frames if re.match(r"com\.shop\.\w+\.", frame[0])]:
            stacks[thread].add(tuple(method for method, _ in own))
            lines[thread] |= {f"com/shop/{own[0][1]}"} if frames[0] != own[0] else set()
    same_stack, same_line = Counter[bool](), Counter[bool]()
    for row in json.loads(report.read_text())["rows"]:
        if (thread := row["comm"]) in ("fields", "library"):
            own = tuple(name for name in row["stack"] or () if name.startswith("com.shop."))
            same_stack[own in stacks[thread]] += row["samples"]
            if row["stack"] and row["stack"][0].startswith("java."):
                same_line[row["app_line"] in lines[thread]] += row["samples"]
    return same_stack, same_line


def _share(what: str, counts: Counter, key: object, **bounds: float) -> Result:
    detail = f"of {counts.total():,} samples"
    return Result(what, programs.percent(counts, key), "%", **bounds, detail=detail)


def accuracy(java: str, scratch: Path) -> Iterator[Result]:
    """Warehouse runs with each collector. Routes, on which nothing was tuned, runs with G1."""
    release = _release(java)
    runs = [("Warehouse", name, [f"-XX:+Use{name}GC"]) for name in _COLLECTORS]
    runs.append(("Routes", "G1", ["-XX:+UseG1GC"]))
    if release >= 25:
        runs.append(("Warehouse", "compact headers", ["-XX:+UseCompactObjectHeaders"]))
    for name, variant, flags in runs:
        lines, members = _verdicts(java, name, flags, scratch)
        title = f"Java {release}, {variant}, {name}"
        yield _share(f"{title}: right method and line", lines, "right", at_least=95)
        yield _share(f"{title}: right class and field", members, "right", at_least=85)
        yield _share(f"{title}: wrong class or field", members, "wrong", at_most=1)
    stacks, lines = _against_thread_dumps(java, scratch)
    yield _share(f"Java {release}: same stack as its thread dumps", stacks, True, at_least=95)
    yield _share(f"Java {release}: same line as its thread dumps", lines, True, at_least=95)


def remedies(java: str, scratch: Path) -> Iterator[Result]:
    """The gain of each change that `advise` suggests, on a million elements."""
    source = Path(__file__).with_name("Remedies.java")
    subprocess.run(["javac", "-d", scratch, source], check=True)
    start = [java, "-Xmx400m", "-XX:+UseG1GC", "-cp", str(scratch), "Remedies"]
    for change in _CHANGES:
        (before, checksum), (after, same) = (
            subprocess.check_output([*start, change, form, "1000000", "900"], text=True).split()[1:]
            for form in ("before", "after")
        )
        assert checksum == same
        what = f"Java {_release(java)}: speed-up from replacing {change}"
        yield Result(what, float(before) / float(after), "x", at_least=2)


def cost(java: str) -> Iterator[Result]:
    """The time in BPF that the names add, in the application's own code and under the JDK's."""
    with bpf_statistics.enabled():
        for loop in ("fields", "library"):
            with running(*programs.command("Warehouse", 600_000, _OBJECTS, loop, java=java)) as jvm:
                while jvm.stdout.readline() not in ("ready\n", ""):
                    pass
                yield python.added_points(f"Java, {loop}", jvm.pid, "app_line,type", 0.5)
