"""memtop's key bindings. A key changes the state of the screen, which is then redrawn."""

from collections.abc import Callable

from memtrace.live import draw
from memtrace.live.frames import MemtopFrame
from memtrace.live.screen import VIEWS, MemtopScreen, ViewState

MIN_DELAY, MAX_DELAY = 0.1, 3600.0
_MOVES = {"up": -1, "k": -1, "down": 1, "j": 1, "home": -(1 << 30), "end": 1 << 30}
_PAGES = {"page-up": -1, "page-down": 1}
_SORTS = {"s": 1, ">": 1, "S": -1, "<": -1}
_PROMPTS = {"/": "filter: ", "f": "filter: ", "d": "seconds between frames: "}


class Controls:
    """Handles key presses. It also holds the newest frame, which a paused screen does not show."""

    def __init__(
        self, screen: MemtopScreen, delay: float, set_delay: Callable[[float], None]
    ) -> None:
        self.screen, self._delay, self._set_delay = screen, delay, set_delay
        self.frame = MemtopFrame()
        self.has_quit = self._is_paused = False
        self._prompt_key = ""  # the key that opened the current prompt
        self._typed = self._message = ""

    @property
    def state(self) -> str:
        """The status for the top right corner."""
        return "PAUSED" if self._is_paused else f"every {self._delay:g}s"

    @property
    def prompt(self) -> str | None:
        """The input line or message that replaces the key hints, if there is one."""
        return (
            f"{_PROMPTS[self._prompt_key]}{self._typed}_"
            if self._prompt_key
            else self._message or None
        )

    def show(self, frame: MemtopFrame) -> None:
        """Store a new frame, and display it unless the screen is paused."""
        self.frame = frame
        if not self._is_paused:
            self.screen.frame = frame

    def press(self, key: str, width: int) -> None:
        """Handle a key, as named by `Terminal.keys`. `width` is that of the screen."""
        screen, self._message = self.screen, ""
        if screen.shows_help:
            screen.shows_help = False
        elif self._prompt_key:
            self._edit_prompt(key)
        elif key in _PROMPTS:
            self._prompt_key, self._typed = key, ""
        elif key in ("h", "?"):
            screen.shows_help = True
        elif key == "q":
            self.has_quit = True
        elif key in ("p", " "):
            self._is_paused = not self._is_paused
            self.show(self.frame)
        elif key == "r":
            self.frame = screen.frame = MemtopFrame()
        elif key in ("+", "-"):
            self._change_delay(self._delay * (2 if key == "+" else 0.5))
        elif key == "e":
            events = screen.info.events
            screen.event = events[(events.index(screen.event) + 1) % len(events)]
        elif key in _SORTS:
            self._sort(_SORTS[key], width)
        else:
            self._navigate(key)

    def _change_delay(self, seconds: float) -> None:
        self._delay = min(max(seconds, MIN_DELAY), MAX_DELAY)
        self._set_delay(self._delay)

    def _edit_prompt(self, key: str) -> None:
        """Edit the input line of a prompt, and apply it on Enter."""
        if key == "enter" and self._prompt_key == "d":
            number = self._typed.strip().removesuffix("s")
            if number.replace(".", "", 1).isdecimal() and MIN_DELAY <= float(number) <= MAX_DELAY:
                self._change_delay(float(number))
            elif number:
                self._message = f"the interval is from {MIN_DELAY:g} to {MAX_DELAY:g} seconds"
        elif key == "enter":
            self.screen.view_stack[-1].filter = self._typed.strip()
        elif key == "backspace":
            self._typed = self._typed[:-1]
        elif len(key) == 1:
            self._typed += key
        if key in ("enter", "escape"):
            self._prompt_key = ""

    def _sort(self, step: int, width: int) -> None:
        """Sort by the next or the previous of the visible columns."""
        table, sort = self.screen.table()
        shown = draw.columns_that_fit(table, table.rows[: self.screen.page_rows], width - 2, sort)
        shown = [column for column in shown if column.name != "history"]
        current = self.screen.view_stack[-1]
        current.sort, current.selected = shown[(shown.index(sort) + step) % len(shown)].name, None

    def _navigate(self, key: str) -> None:
        """Switch views, move the selection, drill down into a row, or go back."""
        screen, names = self.screen, list(VIEWS)
        current = screen.view_stack[-1]
        if key in map(str, range(1, len(names) + 1)):
            screen.view_stack = [ViewState(names[int(key) - 1])]
        elif key == "tab":
            screen.view_stack = [
                ViewState(names[(names.index(screen.view_stack[0].view) + 1) % len(names)])
            ]
        elif key in ("escape", "backspace", "left"):
            if current.filter or len(screen.view_stack) == 1:
                current.filter = ""
            else:
                screen.view_stack.pop()
        elif rows := screen.table()[0].rows:
            at = screen.position(rows)
            if step := _MOVES.get(key) or _PAGES.get(key, 0) * screen.page_rows:
                at = min(max(at + step, 0), len(rows) - 1)
                current.selected = None if key == "home" else rows[at]["key"]
            elif key in ("enter", "right") and current.view in ("processes", "physical"):
                breadcrumb = f"{rows[at]['pid']} {rows[at]['command']}"
                screen.view_stack.append(ViewState("mappings", breadcrumb, rows[at]["pid"]))
            elif key in ("enter", "right") and current.view == "mappings":
                start = rows[at]["start"]
                breadcrumb = f"{current.breadcrumb} > {rows[at]['mapping']}"
                if start:
                    breadcrumb += f" at {start:#x}"
                screen.view_stack.append(
                    ViewState("pages", breadcrumb, current.pid, rows[at]["key"])
                )
