"""What memtop costs, as its own CPU time and resident memory in /proc."""

import contextlib
import os
import re
import shlex
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import MEMTRACE, Result
from tests.support.faults import OWN_NAMESPACE
from tests.support.harness import running, workload
from tests.support.tmux import Tmux

_SECONDS, _PROCESSES, _STEPS = 20, 20_000, 10


def _cpu_seconds(pid: int) -> float:
    words = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()
    return (int(words[11]) + int(words[12])) / os.sysconf("SC_CLK_TCK")


def _resident_mib(pid: int) -> float:
    return int(re.findall(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1024


def _innermost(pid: int, depth: int) -> int:
    for _ in range(depth):
        pid = int(Path(f"/proc/{pid}/task/{pid}/children").read_text().split()[0])
    return pid


def _cpu(scratch: Path) -> Result:
    """The whole system, which is a pid namespace with a busy process for each of two CPUs."""
    busy = f"{workload('busy')} busy >/dev/null &"
    script = f"{busy} {busy} exec {shlex.join(MEMTRACE)} top"
    with contextlib.closing(Tmux(scratch, 160, 50)) as tmux:
        tmux.run(*OWN_NAMESPACE, "sh", "-c", script)
        tmux.wait_for("RATE/s")
        time.sleep(16)  # until its window of intervals is full
        pid = _innermost(int(tmux.state("pane_pid")), 2)
        before = _cpu_seconds(pid)
        time.sleep(_SECONDS)
        share = (_cpu_seconds(pid) - before) / _SECONDS
        detail = tmux.lines()[1].split(" (")[0]
        tmux.press("q")
    return Result(
        "memtop at its defaults: share of a core", 100 * share, "%", at_most=3, detail=detail
    )


def _memory(source: str) -> Result:
    """The first processes fill its window and its allocator's pools."""
    script = (
        f"while read x; do {workload('storm')} {_PROCESSES // _STEPS} /bin/true </dev/null; done"
    )
    with running("sh", "-c", script) as shell:
        command = (*MEMTRACE, "top", "-e", source, "-p", shell.pid)
        quiet = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
        with running(*command, **quiet) as top:
            sizes = []
            for _ in range(_STEPS):
                time.sleep(3)
                print(file=shell.stdin)
                shell.stdout.readline()
                time.sleep(3)
                sizes.append(_resident_mib(top.pid))
    early, late = max(sizes[:3]), max(sizes[-3:])
    what = f"memtop -e {source}: memory after 20,000 processes / 6,000"
    return Result(what, late / early, "x", at_most=1.05, detail=f"{late:.0f} MiB, {early:.0f} MiB")


def run(scratch: Path) -> Iterator[Result]:
    """Measure memtop's CPU time at rest, and its memory in a storm of forks and execs."""
    yield _cpu(scratch)
    yield from map(_memory, ("auto", "faults"))
