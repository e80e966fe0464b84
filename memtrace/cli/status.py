"""Messages on stderr: notices, warnings, and the status line or progress bar of a run."""

import contextlib
import os
import stat
import sys
import time
from typing import TextIO

from memtrace.model.stream import Accounting
from memtrace.model.text import printable
from memtrace.model.units import format_size

_PROGRESS_DELAY = 0.5  # seconds. A file that is read faster than this shows no progress bar.
_REDRAW_SECONDS = 0.1
_BAR_WIDTH = 30


def _write(text: str) -> None:
    with contextlib.suppress(OSError):  # The result is still wanted if stderr is gone or full.
        print(text, end="", file=sys.stderr, flush=True)


class _LastLine:
    """The terminal's last line, which the status shares with messages and with the result."""

    def __init__(self) -> None:
        self.is_drawn = False
        self.is_disabled = False

    def draw(self, text: str) -> None:
        """The cursor stays in the first column, so other programs' output starts a clean line."""
        with contextlib.suppress(OSError):
            width = (os.get_terminal_size(sys.stderr.fileno()).columns or 80) - 1
            _write(f"\r{printable(text)[:width]}\x1b[K\r")
            self.is_drawn = True

    def erase(self) -> None:
        if self.is_drawn:
            self.is_drawn = False
            _write("\r\x1b[K")


_last_line = _LastLine()


def erase_status_for(stream: TextIO) -> None:
    """Erase the status before a result is written to `stream`.

    The reader of a pipe, such as tee, may print at any later time, so the status then stays away.
    """
    _last_line.erase()
    with contextlib.suppress(OSError):
        _last_line.is_disabled |= stat.S_ISFIFO(os.fstat(stream.fileno()).st_mode)


def say(message: str) -> None:
    """Print a message on stderr, with control characters escaped."""
    _last_line.erase()
    _write(f"memtrace: {printable(message)}\n")


def warn(message: str) -> None:
    """Print a warning on stderr."""
    say(f"warning: {message}")


class StatusLine:
    """A line on stderr that is redrawn in place. It shows nothing unless stderr is a terminal."""

    def __init__(self, enabled: bool) -> None:
        self.is_shown = enabled and sys.stderr.isatty()
        self._start_time = time.monotonic()
        self._last_drawn = 0.0

    def _draw(self, text: str) -> None:
        now = time.monotonic()
        is_due = now - self._last_drawn >= _REDRAW_SECONDS or not _last_line.is_drawn
        if self.is_shown and is_due and not _last_line.is_disabled:
            self._last_drawn = now
            _last_line.draw(text)

    def sampling(self, description: str, counts: Accounting) -> None:
        """Show the elapsed time and the sample counts of a live run."""
        totals = f"{counts.counted:,} samples, {counts.total_lost:,} lost"
        self._draw(
            f"{description}: {time.monotonic() - self._start_time:.0f}s, {totals}; Ctrl-C to stop"
        )

    def reading(self, position: int, size: int | None) -> None:
        """Show how much of a file has been read. `size` is None for a pipe."""
        if time.monotonic() - self._start_time >= _PROGRESS_DELAY:
            share = min(position / size, 1) if size else 0
            bar = f"[{'#' * round(_BAR_WIDTH * share):{_BAR_WIDTH}}] {share:4.0%} " if size else ""
            self._draw(f"reading {bar}{format_size(position)}")

    def clear(self) -> None:
        """Erase the line, so that other output can be printed."""
        _last_line.erase()
