"""Messages on stderr: notices, warnings, and the status line or progress bar of a run."""

import contextlib
import shutil
import sys
import time

from memtrace.model.stream import Accounting
from memtrace.model.text import printable
from memtrace.model.units import format_size

_PROGRESS_DELAY = 0.5  # seconds. A file that is read faster than this shows no progress bar.
_REDRAW_SECONDS = 0.1
_BAR_WIDTH = 30


def _write(text: str) -> None:
    with contextlib.suppress(OSError):  # The result is still wanted if stderr is gone or full.
        print(text, end="", file=sys.stderr, flush=True)


def say(message: str) -> None:
    """Print a message on stderr, with control characters escaped."""
    _write(f"memtrace: {printable(message)}\n")


def warn(message: str) -> None:
    """Print a warning on stderr."""
    say(f"warning: {message}")


class StatusLine:
    """A line on stderr that is redrawn in place. It shows nothing unless stderr is a terminal."""

    def __init__(self, enabled: bool) -> None:
        self.is_shown = enabled and sys.stderr.isatty()
        self._start_time = time.monotonic()
        self._last_drawn: float | None = None

    def _draw(self, text: str) -> None:
        now = time.monotonic()
        if self.is_shown and now - (self._last_drawn or 0) >= _REDRAW_SECONDS:
            self._last_drawn = now
            width = shutil.get_terminal_size().columns - 1
            _write(f"\r{printable(text)[:width]}\x1b[K")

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
        if self._last_drawn:
            self._last_drawn = None
            _write("\r\x1b[K")
