"""memtop's terminal: the alternate screen and unbuffered keys, which are restored on exit."""

import contextlib
import copy
import os
import re
import signal
import termios
import tty

from rich.console import Console
from rich.control import Control
from rich.screen import Screen
from rich.text import Text

_KEY = re.compile(r"\x1b[\[O][0-9;]*[@-~]|.", re.S)
_NAMES = {"\r": "enter", "\n": "enter", "\t": "tab", "\x1b": "escape"}
_NAMES |= {"\x7f": "backspace", "\b": "backspace", "\x1a": "suspend"}
_SEQUENCES = {"A": "up", "B": "down", "C": "right", "D": "left", "H": "home", "F": "end"}
_SEQUENCES |= {"1~": "home", "7~": "home", "4~": "end", "8~": "end"}
_SEQUENCES |= {"5~": "page-up", "6~": "page-down"}


class Terminal:
    """The terminal. It duplicates stdin and stdout, so that the originals can be redirected."""

    def __init__(self) -> None:
        self.keyboard = os.dup(0)
        self._file = open(os.dup(1), "w", errors="replace")  # noqa: SIM115
        self._console = Console(file=self._file)
        self._modes = termios.tcgetattr(self.keyboard)
        self._is_full_screen = False

    @property
    def size(self) -> tuple[int, int]:
        """The current numbers of columns and lines."""
        columns, lines = os.get_terminal_size(self._file.fileno())
        return columns or 80, lines or 24

    def say(self, message: str) -> None:
        """Print a notice, before the full screen is entered."""
        print(f"memtrace: {message}", file=self._file, flush=True)

    def enter_full_screen(self) -> None:
        """Switch to the alternate screen, and turn off echo and line buffering."""
        modes = copy.deepcopy(self._modes)
        modes[tty.LFLAG] &= ~(termios.ECHO | termios.ICANON)
        # Ctrl-Z is read as a key. As a signal, it could return the terminal to the shell before
        # the modes are restored.
        for name, value in ((termios.VMIN, 1), (termios.VTIME, 0), (termios.VSUSP, 0)):
            modes[tty.CC][name] = value
        termios.tcsetattr(self.keyboard, termios.TCSADRAIN, modes)
        if not self._is_full_screen:
            self._console.control(Control.alt_screen(True), Control.show_cursor(False))
        self._is_full_screen = True

    def suspend(self) -> None:
        """Stop the process group as Ctrl-Z does, and restore the terminal while it is stopped."""
        self.restore()
        handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        os.killpg(0, signal.SIGTSTP)
        signal.signal(signal.SIGTSTP, handler)
        self.enter_full_screen()

    def restore(self) -> None:
        """Undo `enter_full_screen`, unless the terminal is gone."""
        self._is_full_screen = False
        with contextlib.suppress(OSError, termios.error):
            termios.tcsetattr(self.keyboard, termios.TCSADRAIN, self._modes)
            self._console.control(Control.show_cursor(True), Control.alt_screen(False))

    def keys(self) -> list[str] | None:
        """The names of the keys pressed, or None at end of input. `keyboard` must be readable."""
        typed = _KEY.findall(os.read(self.keyboard, 1024).decode(errors="ignore"))
        return [
            _SEQUENCES.get(k[2:], "other") if k[1:] else _NAMES.get(k, k) for k in typed
        ] or None

    def draw(self, lines: list[Text]) -> None:
        """Redraw the whole screen."""
        self._console.size = self.size
        page = Text("\n", no_wrap=True, overflow="crop").join(lines)
        with self._console:  # This buffers the output into one write, which avoids flicker.
            self._console.control(Control.home())
            self._console.print(Screen(page), end="")
