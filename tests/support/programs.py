"""Real programs kept busy, for tests and benchmarks. Each context manager yields a pid."""

import contextlib
import subprocess
import sys
import time
from pathlib import Path

from tests.support.harness import running

_LOOK_UPS = """
import random
table = {n * 7919: n for n in range(2_000_000)}
keys = list(table)
random.seed(1)
random.shuffle(keys)
print("ready", flush=True)
while True:
    sum(table[key] for key in keys)
"""
_TABLE = """
create table t as with recursive n(i) as (select 1 union all select i + 1 from n where i < 1000000)
select i, i * 2654435761 % 1000003 as k, hex(randomblob(8)) as v from n;
select 'ready';
"""
_INDEX_AND_JOIN = """
create index by_k on t(k); select count(*) from t a join t b on a.i = b.k; drop index by_k;
"""


@contextlib.contextmanager
def cpython(_folder, python=sys.executable):
    """Dictionary look-ups in random order."""
    with running(python, "-c", _LOOK_UPS) as process:
        process.stdout.readline()
        yield process.pid


@contextlib.contextmanager
def sqlite(_folder):
    """An index build and a join, in memory."""
    with running("stdbuf", "-oL", "sqlite3", ":memory:") as process:
        print(_TABLE, _INDEX_AND_JOIN * 200, file=process.stdin, flush=True)
        process.stdout.readline()
        yield process.pid


@contextlib.contextmanager
def xz(_folder):
    """xz -6 of this machine's libraries."""
    libraries = sorted(Path("/usr/lib/x86_64-linux-gnu").glob("libLLVM*.so.*"))
    files = [path for path in libraries if not path.is_symlink()]
    with running("xz", "-6", "-T1", "-c", *files * 4, stdout=subprocess.DEVNULL) as process:
        time.sleep(1)
        yield process.pid


@contextlib.contextmanager
def redis(folder, keys=2_000_000):
    """A warmed-up server on a socket in `folder`, under pipelined GETs of random keys."""
    socket = folder / "redis.sock"
    settings = ("--port", 0, "--unixsocket", socket, "--save", "")
    with running("redis-server", *settings, cwd=folder, stdout=subprocess.DEVNULL) as server:
        while subprocess.run(["redis-cli", "-s", socket, "ping"], capture_output=True).returncode:
            assert server.poll() is None
            time.sleep(0.05)
        client = ("redis-benchmark", "-s", socket, "-q", "-P", 64, "-r", keys)
        fill = (*client, "-t", "set", "-n", keys)
        subprocess.run([*map(str, fill)], check=True, stdout=subprocess.DEVNULL)
        with running(*client, "-t", "get", "-n", 2_000_000_000, stdout=subprocess.DEVNULL):
            yield server.pid
