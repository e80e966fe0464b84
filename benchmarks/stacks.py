"""Call stacks of Debian's own programs: how many are whole, whether they are right, their cost."""

import contextlib
import functools
import os
import statistics
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import bpf_statistics
from benchmarks.harness import MEMTRACE, Result
from tests.support import programs
from tests.support.harness import running, sampling
from tests.support.stacks import stopped_stacks, whole_share

_SECONDS, _STOPS, _ALTERNATIONS, _HZ = 10, 100, 3, 997
_AS_NOBODY = ("setpriv", "--reuid=65534", "--regid=65534", "--clear-groups")
_PYTHON = "/usr/bin/python3"
_QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
# It goes deep through C, as real programs do, and tells the CPU time of each round.
_MIXED_WORK = """
import ast, json, re, sys, time, zlib
text = open(ast.__file__).read()
while True:
    began = time.process_time()
    dumped = ast.dump(ast.parse(text))
    words = sorted(re.findall(r"\\w+", dumped), key=lambda word: word[::-1])
    json.loads(zlib.decompress(zlib.compress(json.dumps(words).encode())))
    print(time.monotonic(), time.process_time() - began, flush=True)
"""


@contextlib.contextmanager
def _cpython(folder: Path) -> Iterator[int]:
    with (
        (folder / "rounds").open("w") as rounds,
        running(_PYTHON, "-c", _MIXED_WORK, stdout=rounds) as process,
    ):
        yield process.pid


@contextlib.contextmanager
def _postgres(folder: Path) -> Iterator[int]:
    """The server process of one pgbench client."""
    tools = max(Path("/usr/lib/postgresql").glob("*/bin"))
    folder.chmod(0o755)
    (cluster := folder / "cluster").mkdir(0o700)
    os.chown(cluster, 65534, 65534)

    def command(tool: str, *arguments: object) -> list[str]:
        return [*map(str, (*_AS_NOBODY, "env", "-C", cluster, tools / tool, *arguments))]

    def call(tool: str, *arguments: object) -> str:
        return subprocess.check_output(command(tool, *arguments), text=True, stderr=subprocess.PIPE)

    call("initdb", "--no-sync", "-A", "trust", "-D", ".")
    settings = f"-c listen_addresses= -c fsync=off -k {cluster}"
    call("pg_ctl", "start", "-s", "-w", "-D", ".", "-l", "log", "-o", settings)
    try:
        call("pgbench", "-h", cluster, "-q", "-i", "-s", 5, "postgres")
        with running(*command("pgbench", "-h", cluster, "-n", "-T", 3600, "postgres"), **_QUIET):
            time.sleep(2)
            query = "select pid from pg_stat_activity where application_name = 'pgbench'"
            yield int(call("psql", "-h", cluster, "-Atc", query, "postgres"))
    finally:
        call("pg_ctl", "stop", "-s", "-w", "-D", ".", "-m", "immediate")


def _cpu_ns(pid: int) -> int:
    threads = Path(f"/proc/{pid}/task").iterdir()
    return sum(int((each / "schedstat").read_text().split()[0]) for each in threads)


def _bpf_ns(tracer: int) -> int:
    return sum(each["run_time_ns"] for each in bpf_statistics.objects_of(tracer, "prog"))


def _bpf_share(pid: int, *options: str) -> float:
    """The percentage of the target's CPU time that the program takes, from its first sample on."""
    with sampling(
        "-e", "timer", "-F", _HZ, *options, "-p", pid, stdout=subprocess.DEVNULL
    ) as tracer:
        before = _bpf_ns(tracer.pid), _cpu_ns(pid)
        time.sleep(_SECONDS / 2)
        return 100 * (_bpf_ns(tracer.pid) - before[0]) / (_cpu_ns(pid) - before[1])


def _cost(name: str, pid: int) -> Result:
    with bpf_statistics.enabled():
        rounds = [(_bpf_share(pid), _bpf_share(pid, "-g")) for _ in range(_ALTERNATIONS)]
    added = sorted(with_stacks - plain for plain, with_stacks in rounds)
    detail = f"from {added[0]:.2f} to {added[-1]:.2f}; {rounds[0][0]:.2f}% without -g"
    what = f"{name}: points of its CPU time that -g adds in BPF"
    return Result(what, statistics.median(added), at_most=1, detail=detail)


def _slow_down(pid: int, folder: Path) -> Result:
    """The whole cost, caches included. It is lost in noise at the default rate, so at ten times."""

    def round_seconds(*options: str) -> float:
        command = [*MEMTRACE, "-e", "timer", "-F", 10 * _HZ, *options, "-p", pid, "--duration", 3]
        subprocess.run([*map(str, command)], check=True, capture_output=True)
        rounds = [line.split() for line in (folder / "rounds").read_text().splitlines()[:-1]]
        now = time.monotonic()
        return statistics.median(float(took) for at, took in rounds if -3 < float(at) - now < -0.5)

    added = sorted(10 * (round_seconds("-g") / round_seconds() - 1) for _ in range(7))
    what, detail = "CPython: points of slow-down that -g adds", f"{added[0]:.2f} to {added[-1]:.2f}"
    return Result(what, statistics.median(added), at_most=1, detail=detail)


def run(scratch: Path) -> Iterator[Result]:
    """Each program under load, by the timer and when it is stopped."""
    redis = functools.partial(programs.redis, keys=200_000)
    for name, program in (("Redis", redis), ("PostgreSQL", _postgres), ("CPython", _cpython)):
        with program(scratch) as pid:
            share, count = whole_share(pid, _SECONDS)
            what = f"{name}: stacks that reach the thread's entry"
            yield Result(what, 100 * share, "%", at_least=95, detail=f"of {count:,}")
            pairs = stopped_stacks(pid, _STOPS)
            same = 100 * sum(ours == theirs for ours, theirs in pairs) / len(pairs)
            detail = f"of {len(pairs)}, {len({theirs for _, theirs in pairs})} distinct"
            yield Result(
                f"{name}: stacks equal to eu-stack's", same, "%", at_least=95, detail=detail
            )
            yield _cost(name, pid)
            if program is _cpython:
                yield _slow_down(pid, scratch)
