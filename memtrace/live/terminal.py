"""The full screen and the keyboard, which are given back however memtop ends."""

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
    """Keeps descriptors of its own for stdin and stdout, so that those can be redirected."""

    def __init__(self) -> None:
        self.keyboard = os.dup(0)
        self._file = open(os.dup(1), "w", errors="replace")  # noqa: SIM115
        self._console = Console(file=self._file)
        self._modes = termios.tcgetattr(self.keyboard)
        self._is_taken = False

    @property
    def size(self) -> tuple[int, int]:
        """Columns and lines, as they are now."""
        columns, lines = os.get_terminal_size(self._file.fileno())
        return columns or 80, lines or 24

    def take(self) -> None:
        """Switch to the alternate screen, and to keys that come one by one."""
        modes = copy.deepcopy(self._modes)
        modes[tty.LFLAG] &= ~(termios.ECHO | termios.ICANON)
        # Ctrl-Z comes as a key: as a signal it could hand the terminal over before we restore it.
        for name, value in ((termios.VMIN, 1), (termios.VTIME, 0), (termios.VSUSP, 0)):
            modes[tty.CC][name] = value
        termios.tcsetattr(self.keyboard, termios.TCSADRAIN, modes)
        if not self._is_taken:
            self._console.control(Control.alt_screen(True), Control.show_cursor(False))
        self._is_taken = True

    def suspend(self) -> None:
        """Stop our job as Ctrl-Z does, with the terminal given back meanwhile."""
        self.give_back()
        handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        os.killpg(0, signal.SIGTSTP)
        signal.signal(signal.SIGTSTP, handler)
        self.take()

    def give_back(self) -> None:
        """Undo `take`, unless the terminal is gone."""
        self._is_taken = False
        with contextlib.suppress(OSError, termios.error):
            termios.tcsetattr(self.keyboard, termios.TCSADRAIN, self._modes)
            self._console.control(Control.show_cursor(True), Control.alt_screen(False))

    def keys(self) -> list[str] | None:
        """What has been typed, once `keyboard` is readable; None when it is closed."""
        typed = _KEY.findall(os.read(self.keyboard, 1024).decode(errors="ignore"))
        return [
            _SEQUENCES.get(k[2:], "other") if k[1:] else _NAMES.get(k, k) for k in typed
        ] or None

    def draw(self, lines: list[Text]) -> None:
        """Replace all that is on the screen."""
        self._console.size = self.size
        page = Text("\n", no_wrap=True, overflow="crop").join(lines)
        with self._console:  # in one write
            self._console.control(Control.home())
            self._console.print(Screen(page), end="")
