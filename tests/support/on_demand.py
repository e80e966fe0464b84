"""Programs that work only when told to, so that several can take turns on one CPU.

The machine's speed drifts. Times that were taken in short turns can still be compared.
"""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tests.support.harness import ROOT, running, workload

WORKLOADS = ROOT / "tests" / "workloads"
CPU = max(os.sched_getaffinity(0))
_PINNED = ("taskset", "-c", CPU)
_ROWS = 2_000_000
_TABLE = f"""
create table t(k integer primary key, v);
insert into t with recursive n(i) as (select 0 union all select i + 1 from n where i < {_ROWS})
select i, hex(randomblob(32)) from n;
select 'ready';
"""
_LOOK_UPS = """
with recursive n(i) as (select 1 union all select i + 1 from n where i < {steps})
select sum((select length(v) from t where k = (random() >> 8 & 0xffffffff) % {keys} + i - i))
from n;
"""


@dataclass
class Program:
    pid: int
    work: Callable[[float], tuple[int, int]]  # for about so many seconds; gives steps and ns
    steps: int = 0
    nanoseconds: int = 0

    def take_turn(self, seconds):
        steps, nanoseconds = self.work(seconds)
        self.steps += steps
        self.nanoseconds += nanoseconds

    @property
    def step_ns(self):
        return self.nanoseconds / self.steps


def take_turns(programs, seconds, turn=0.25):
    """Give each program `seconds` of CPU time."""
    while behind := [each for each in programs if each.nanoseconds < seconds * 1e9]:
        for program in behind:
            program.take_turn(turn)


@contextlib.contextmanager
def _self_timed(*command):
    with running(*_PINNED, *command) as process:

        def work(seconds):
            print(round(1000 * seconds), file=process.stdin, flush=True)
            steps, nanoseconds = map(int, process.stdout.readline().split())
            return steps, nanoseconds

        assert process.stdout.readline() == "ready\n"
        yield Program(process.pid, work)


def _timed_from_outside(pid, work_of, steps):
    """`work_of` makes a given number of steps, which is adjusted to the length of a turn."""

    def cpu_ns():
        return int(Path(f"/proc/{pid}/schedstat").read_text().split()[0])

    def work(seconds):
        nonlocal steps
        began, made = cpu_ns(), steps
        work_of(made)
        spent = cpu_ns() - began
        steps = max(round(made * seconds * 1e9 / spent), 1000)
        return made, spent

    return Program(pid, work)


def loops_of(program):
    """The names of the loops in a program that on_demand.h frames."""
    return subprocess.run([program], capture_output=True, text=True, check=True).stdout.split()


def loop(name, size, pages="4K", program=None):
    """One loop on `size` bytes, by default of loops.c."""
    return _self_timed(program or workload("loops"), name, size, pages)


def cpython(_folder, keys, script="dictionary.py"):
    return _self_timed(sys.executable, WORKLOADS / script, keys)


def jvm(folder, keys, main="LookUps"):
    if not (folder / f"{main}.class").exists():
        subprocess.run(["javac", "-d", folder, WORKLOADS / f"{main}.java"], check=True)
    return _self_timed("java", "-Xmx2g", "-cp", folder, main, keys)


@contextlib.contextmanager
def sqlite(_folder, keys):
    """The table is always large, since a smaller tree would take fewer instructions to search."""
    with running(*_PINNED, "stdbuf", "-oL", "sqlite3", ":memory:") as process:

        def ask(statements):
            print(statements, file=process.stdin, flush=True)
            assert process.stdout.readline()

        def look_up(steps):
            ask(_LOOK_UPS.format(steps=steps, keys=keys))

        ask(_TABLE)
        yield _timed_from_outside(process.pid, look_up, 100_000)


@contextlib.contextmanager
def redis(folder, keys):
    """Pipelined GETs of random keys."""
    socket = folder / f"redis-{keys}.sock"
    settings = ("--port", 0, "--unixsocket", socket, "--save", "")
    quiet = {"stdout": subprocess.DEVNULL}
    with running(*_PINNED, "redis-server", *settings, cwd=folder, **quiet) as server:
        client = ["redis-cli", "-s", socket]
        while subprocess.run([*client, "ping"], capture_output=True).returncode:
            assert server.poll() is None
            time.sleep(0.05)
        fill = "for n = 0, ARGV[1] - 1 do redis.call('set', string.format('key:%012d', n), 'v') end"
        subprocess.run([*client, "eval", fill, "0", str(keys)], check=True, **quiet)

        def get(steps):
            options = ("-s", socket, "-q", "-c", 4, "-P", 256, "-r", keys, "-t", "get", "-n", steps)
            subprocess.run(["redis-benchmark", *map(str, options)], check=True, **quiet)

        yield _timed_from_outside(server.pid, get, 200_000)
