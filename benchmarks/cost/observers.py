"""Running memtrace's commands in the background, and reading what they have used so far."""

import contextlib
import fcntl
import os
import pty
import re
import struct
import subprocess
import termios
import threading
import time
import urllib.request
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.harness import MEMTRACE, Result

# The words of each command. Files are written in the observer's own folder.
COMMANDS = {
    "report": ("report",),
    "record": ("record", "-N", "-o", "perf.data"),
    "serve": ("serve", "--listen", "0"),
    "advise": ("advise",),
    "memtop": ("top",),
    "heatmap --html": ("heatmap", "--html", "page.html"),
    "wss": ("wss",),
}
SCRAPE_SECONDS = 15
_START_TIMEOUT = 120
_SCREEN = (50, 160)


def family(pid: int) -> list[int]:
    """A process and its descendants, found without a scan of all of /proc."""
    found = [pid]
    for each in found:
        with contextlib.suppress(OSError):
            for children in Path(f"/proc/{each}/task").glob("*/children"):
                found += map(int, children.read_text().split())
    return found


def cpu_seconds(pid: int) -> float:
    """The CPU time of a process and of its descendants, such as memtrace's workers."""
    total = 0.0
    for each in family(pid):
        with contextlib.suppress(OSError):
            total += time.clock_gettime(~each << 3 | 2)  # what clock_getcpuclockid(3) gives
    return total


class Observer:
    """One command. memtop gets a terminal, and the metrics of `serve` are scraped."""

    def __init__(self, name: str, command: Sequence[object], folder: Path, **options: int) -> None:
        self.name, self.folder = name, folder
        folder.mkdir(parents=True, exist_ok=True)
        self._messages, self._screen = folder / "stderr", None
        with (folder / "stdout").open("w") as stdout, self._messages.open("w") as stderr:
            streams = {"stdin": subprocess.DEVNULL, "stdout": stdout.fileno(), **options}
            if name == "memtop":
                self._screen, terminal = pty.openpty()
                fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", *_SCREEN, 0, 0))
                streams = {"stdin": terminal, "stdout": terminal}
            environment = os.environ | {"TERM": "xterm-256color"}
            words = [*map(str, command)]
            self.process = subprocess.Popen(
                words, cwd=folder, env=environment, stderr=stderr, **streams
            )
        self.pid, self._has_drawn = self.process.pid, False
        self.total_cpu = self.peak_mib = 0.0  # known once it has ended
        if self._screen is not None:
            os.close(terminal)
            threading.Thread(target=self._discard_screen, daemon=True).start()

    def _discard_screen(self) -> None:
        with contextlib.suppress(OSError), open(self._screen, "rb", buffering=0) as screen:
            while text := screen.read(1 << 16):
                self._has_drawn |= b"\x1b[?1049h" in text

    def wait_until_sampling(self) -> None:
        """Return once it has started."""
        deadline = time.monotonic() + _START_TIMEOUT
        while not (self._has_drawn or "memtrace: sampling" in self._messages.read_text()):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{self.name} did not start: {self._messages.read_text()}")
            time.sleep(0.02)

    def scrape(self) -> None:
        """Fetch the metrics, if it serves any."""
        if address := re.search(r"http://127\.0\.0\.1:\S+", self._messages.read_text()):
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            direct.open(address[0]).read()

    def peak_so_far(self) -> float:
        """The largest resident sets of its processes so far, summed, in MiB."""
        files = (Path(f"/proc/{pid}/status") for pid in family(self.pid))
        statuses = "".join(file.read_text() for file in files)
        return sum(map(int, re.findall(r"VmHWM:\s*(\d+)", statuses))) / 1024

    def wait(self) -> None:
        """Wait for it to end well. The totals include the workers that it did not wait for."""
        while not (ended := os.wait4(self.pid, os.WNOHANG))[0]:
            with contextlib.suppress(OSError):
                self.peak_mib = max(self.peak_mib, self.peak_so_far())
                self.total_cpu = max(self.total_cpu, cpu_seconds(self.pid))
            time.sleep(0.02)
        self.process.returncode, usage = os.waitstatus_to_exitcode(ended[1]), ended[2]
        self.total_cpu = max(self.total_cpu, usage.ru_utime + usage.ru_stime)
        if self.process.returncode:
            raise RuntimeError(
                f"{self.name} ended with {self.process.returncode}: {self._messages.read_text()}"
            )

    def terminate(self) -> float:
        """Send SIGTERM, and return the seconds until it has ended."""
        began = time.monotonic()
        self.process.terminate()
        if self.process.stdin:
            self.process.stdin.close()
        self.wait()
        return time.monotonic() - began


@contextlib.contextmanager
def observing(name: str, folder: Path, *more: object, **options: int) -> Iterator[Observer]:
    """One of COMMANDS, with more words. It is killed afterwards if it still runs."""
    observer = Observer(name, (*MEMTRACE, *COMMANDS[name], *more), folder / name, **options)
    try:
        yield observer
    finally:
        observer.process.kill()
        observer.process.wait()


def watch(observers: Sequence[Observer], seconds: float) -> None:
    """Let some time pass, with a scrape every SCRAPE_SECONDS of the clock."""
    deadline = time.monotonic() + seconds
    while (scrape := (time.monotonic() // SCRAPE_SECONDS + 1) * SCRAPE_SECONDS) < deadline:
        time.sleep(max(scrape - time.monotonic(), 0))
        for observer in observers:
            observer.scrape()
    time.sleep(max(deadline - time.monotonic(), 0))


def memory_ratio(what: str, long_mib: float, short_mib: float) -> Result:
    """The target for the memory of a run that is ten times as long as another."""
    detail = f"{long_mib:.0f} MiB, {short_mib:.0f} MiB"
    return Result(what, long_mib / short_mib, "x", at_most=2, detail=detail)
