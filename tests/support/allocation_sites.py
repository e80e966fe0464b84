"""Programs whose true allocation site follows from the function that a sample is in."""

import contextlib
import re
import subprocess
import time
from collections import Counter
from pathlib import Path

from tests.support.harness import ROOT, running, workload

WORKLOADS = ROOT / "tests" / "workloads"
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
def patched_target(style, when):
    """Runs workloads/patched.c. Yields its pid, a function that makes it work, and the true sites.

    Afterwards, it checks that the program still works and that its patch is intact.
    """
    is_hooked = style != "inline"
    sites = {("touch_heap", "make_heap"): 10, ("touch_unmapped", None): 10}
    sites["touch_mapping", None if style in ("inline", "writable") else "make_mapping"] = 10
    with running(workload("patched"), style, when) as target:
        assert target.stdout.readline() == "ready\n"
        answers = []

        def work():
            print(file=target.stdin)
            answers.append(target.stdout.readline())

        yield target.pid, work, sites
        work()
        assert answers == [f"{calls * is_hooked} intact\n" for calls in (10, 20)]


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
