"""Programs whose true allocation site follows from the function that a sample is in."""

import contextlib
import re
import subprocess
import time
from collections import Counter
from pathlib import Path

from tests.support.harness import running

ALLOCATORS = {
    "glibc": (),
    "jemalloc": ("-Wl,--no-as-needed", "-l:libjemalloc.so.2"),
    "tcmalloc": ("-Wl,--no-as-needed", "-l:libtcmalloc_minimal.so.4"),
}
KEYS = ("--by", "sym,alloc_site,mapping", "--filter", "sym ~ touch_*, addr != na")
REDIS_WRAPPERS = re.compile(r"(je_|z|ztry|hi_|s_)?(m|c|re)alloc.*|zstrdup")


def verdicts(report):
    """For workloads/owners.c: each site's samples that got the right site, a wrong one, or none."""
    counts = Counter()
    for row in report["rows"]:
        if row["mapping"] != "[stack]":
            truth = row["sym"].replace("touch_", "make_")
            verdict = {truth: "right", None: "none"}.get(row["alloc_site"], "wrong")
            counts[verdict] += row["samples"]
            counts[truth, verdict] += row["samples"]
            counts["all"] += row["samples"]
    return counts


@contextlib.contextmanager
def redis(program, folder):
    """A server on a Unix socket, and a function that gives the command line of a client."""
    path = Path(folder, "redis.sock")
    path.unlink(missing_ok=True)
    settings = ("--port", 0, "--unixsocket", path, "--save", "")
    with running(program, *settings, cwd=folder, stdout=subprocess.DEVNULL) as server:
        while not path.exists() and server.poll() is None:
            time.sleep(0.02)

        def client(keys, gets):
            one = f"redis-benchmark -s {path} -q -P 64 -r {keys}"
            return "sh", "-c", f"{one} -t set -n {2 * keys} && {one} -t get -n {gets}"

        yield server, client
