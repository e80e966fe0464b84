"""Makes stdout and stderr safe to use, however the caller set them up.

They may be closed, non-blocking, or a pipe that nobody reads. None of those may lose output
silently, or keep memtrace from exiting after a signal.
"""

import io
import os
import select
import signal
import sys
import time
from typing import Any

from memtrace.kernel.outputs import full_outputs
from memtrace.model.errors import MemtraceError

_CHECK_SECONDS = 0.5
_MAX_BLOCKED_CHECKS = 4
_IDLE_CPU_SECONDS = 0.02  # A thread that used less than this between two checks is blocked.


class _BlockingFile(io.FileIO):
    """Blocks until it can write, even if another process has set O_NONBLOCK on the file."""

    def write(self, data: Any) -> int:
        while (written := super().write(data)) is None:
            select.select([], [self], [])
        return written


def _text_stream(fd: int, original: Any) -> io.TextIOWrapper:
    return io.TextIOWrapper(
        io.BufferedWriter(_BlockingFile(fd, "w", closefd=False)),
        original.encoding if original else "utf-8",  # It is None if the stream was closed at start.
        errors="backslashreplace",
        line_buffering=fd == 2 or os.isatty(fd),
    )


def reopen() -> None:
    """Replace Python's standard streams. Descriptors 0, 1 and 2 must all be open."""
    sys.stdin = sys.stdin or open(0, closefd=False)  # noqa: SIM115
    sys.stdout, sys.stderr = _text_stream(1, sys.stdout), _text_stream(2, sys.stderr)


def _redirect_to_null(fd: int) -> None:
    null = os.open(os.devnull, os.O_WRONLY)
    os.dup2(null, fd)
    os.close(null)


class OutputWatchdog:
    """While it is armed, abandons an output that has blocked the main thread for two seconds."""

    def __init__(self) -> None:
        self._blocked_checks, self._cpu_time = 0, 0.0
        self._is_armed = False

    def arm(self) -> None:
        """Start checking on SIGALRM. It is safe to call this from a signal handler."""
        if not self._is_armed:
            self._is_armed = True
            signal.signal(signal.SIGALRM, self._check)
            signal.setitimer(signal.ITIMER_REAL, _CHECK_SECONDS, _CHECK_SECONDS)

    def disarm(self) -> None:
        """Let writes block for as long as they take again."""
        if self._is_armed:
            self._is_armed = False
            signal.setitimer(signal.ITIMER_REAL, 0)

    def _check(self, *_: object) -> None:
        is_idle = time.thread_time() - self._cpu_time < _IDLE_CPU_SECONDS
        full = full_outputs() if is_idle else set()
        self._blocked_checks = self._blocked_checks + 1 if full else 0
        self._cpu_time = time.thread_time()
        if self._blocked_checks >= _MAX_BLOCKED_CHECKS:
            self._blocked_checks = 0
            for fd in full:
                _redirect_to_null(fd)
            if full != {2}:  # Losing stderr alone does not spoil the result.
                raise MemtraceError(
                    "told to stop while nothing reads the output, so it is cut short"
                )
