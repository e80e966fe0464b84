"""What every benchmark uses: results, and commands timed with their peak memory."""

import os
import re
import select
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from memtrace.kernel.proc.tasks import open_pidfd

MEMTRACE = (sys.executable, "-m", "memtrace")
_POLL_INTERVAL = 0.01  # seconds


@dataclass(frozen=True)
class Result:
    """One figure. With a bound it is a target, and is printed as met or missed."""

    what: str
    value: float
    unit: str = ""  # "x" for a ratio
    at_most: float | None = None
    at_least: float | None = None
    detail: str = ""  # the measurements behind a ratio

    @property
    def met(self) -> bool | None:
        """None for a figure that is only reported."""
        if self.at_most is not None:
            return self.value <= self.at_most
        return None if self.at_least is None else self.value >= self.at_least

    def __str__(self) -> str:
        verdict = {True: "met", False: "MISSED", None: ""}[self.met]
        bound = f"<= {self.at_most:g}" if self.at_most is not None else ""
        bound = bound or (f">= {self.at_least:g}" if self.at_least is not None else "")
        figure = f"{self.value:.{0 if abs(self.value) >= 100 else 2}f} {self.unit}"
        return f"{verdict:6} {self.what:62} {figure:>10} {bound:8} {self.detail}".rstrip()


@dataclass(frozen=True, order=True)
class Cost:
    """What a command took."""

    seconds: float
    peak_mib: float  # its own largest resident set


def cost_of(*command: object, stdout: IO[bytes] | int = subprocess.DEVNULL) -> Cost:
    """Run a command, which must succeed."""
    began = time.monotonic()
    quiet = subprocess.DEVNULL
    child = subprocess.Popen(list(map(str, command)), stdin=quiet, stdout=stdout, stderr=quiet)
    exited, peak = open_pidfd(child.pid), 0
    while not select.select([exited], [], [], _POLL_INTERVAL)[0]:  # rusage would add its children's
        status = Path(f"/proc/{child.pid}/status").read_text()
        peak = max(peak, *map(int, re.findall(r"VmHWM:\s*(\d+)", status)), 0)
    seconds = time.monotonic() - began
    os.close(exited)
    if child.wait():
        raise subprocess.CalledProcessError(child.returncode, child.args)
    return Cost(seconds, peak / 1024)
