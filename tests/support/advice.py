"""Helpers for the tests of `advise`: THP settings, and runs that are bounded by CPU time."""

import contextlib
import json
import re
import signal
import threading
import time
from pathlib import Path

from memtrace.kernel.proc import tasks
from tests.support.harness import sampling

THP = Path("/sys/kernel/mm/transparent_hugepage")
POOL = Path("/proc/sys/vm/nr_hugepages")


def setting(file):
    """What to write to a file of /sys or /proc/sys to leave it as it is."""
    text = file.read_text()
    return (re.findall(r"\[(.*)\]", text) or [text.strip()])[0]


@contextlib.contextmanager
def restoring(*files):
    """Restore the values of these sysfs or sysctl files on exit."""
    before = {file: setting(file) for file in files}
    try:
        yield
    finally:
        for file, value in before.items():
            if setting(file) != value:
                file.write_text(value)


@contextlib.contextmanager
def thp_mode(mode):
    """Set the system's transparent huge page mode for the duration of the block."""
    with restoring(THP / "enabled"):
        (THP / "enabled").write_text(mode)
        yield


def cpu_seconds(pid):
    """The CPU time of a process's live threads and descendants."""
    total = 0
    for tid in (tid for each in tasks.with_descendants([pid]) for tid in tasks.threads(each)):
        with contextlib.suppress(OSError):
            total += int(Path(f"/proc/{tid}/schedstat").read_text().split()[0])
    return total / 1e9


def sampled(command, pid, seconds, *options, as_json=True):
    """Run a command on a process until that has used `seconds` of CPU. Returns the output."""
    options = ("-e", "timer", "-F", 3989, *options, *(["--json"] if as_json else []))
    with sampling(command, "-p", pid, *options) as run:
        until, deadline = cpu_seconds(pid) + seconds, time.monotonic() + 60
        while cpu_seconds(pid) < until:
            assert time.monotonic() < deadline and run.poll() is None
            time.sleep(0.05)
        run.send_signal(signal.SIGINT)
        output, errors = run.communicate()
    assert run.returncode == 0 and "Traceback" not in errors, errors
    return json.loads(output) if as_json else output


@contextlib.contextmanager
def working(program):
    """Keeps a program of on_demand.py at work."""
    done = threading.Event()

    def work():
        while not done.is_set():
            program.work(0.2)

    worker = threading.Thread(target=work)
    worker.start()
    try:
        yield program.pid
    finally:
        done.set()
        worker.join()
