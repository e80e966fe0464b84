"""Prints the default report in a terminal: an overview of where the waiting is, then the table.

It fits both on one screen, together with any warnings and the shell's prompt.
"""

from argparse import Namespace
from dataclasses import replace

from memtrace.analysis.hot_instructions import HotInstructions
from memtrace.analysis.overview import Answer
from memtrace.analysis.result import Result
from memtrace.cli import grouped
from memtrace.cli.next_step import next_step
from memtrace.cli.output import Output, terminal_size
from memtrace.cli.session import Session
from memtrace.model.samples import NA
from memtrace.model.text import LABELS
from memtrace.render import waiting
from memtrace.render.heading import comment, loss_warnings
from memtrace.render.screen import Screen, height_of
from memtrace.render.table import Style
from memtrace.render.values import text_of

_PROMPT_LINES = 2
_MIN_REPORT_LINES = 22  # Earlier warnings may scroll off the screen to leave this much room.


class FirstScreen:
    """Create it after the session has started, and `add` every batch."""

    def __init__(self, args: Namespace, session: Session) -> None:
        self._args, self._session = args, session
        self._instructions = HotInstructions(session.run, args.max_rows)
        self.add = self._instructions.add

    def _remarks(self, overview: Answer, are_warnings_hidden: bool) -> list[str]:
        remarks = [
            f"Lines need debug information for {text_of('dso', dso)}."
            for dso in overview.top_code(1)["dso"].tolist()
            if dso != NA and self._instructions.lacks_debug_info(LABELS[dso])
        ]
        return [*remarks, "See the warnings above."] if are_warnings_hidden else remarks

    def show(self, result: Result, output: Output, style: Style, fits_screen: bool) -> None:
        """Print the report. With `fits_screen`, the table is cut to the room that is left."""
        args, run = self._args, self._session.run
        width, height = terminal_size()
        overview = Answer(result, self._instructions.rows(result))
        screen = Screen(overview, next_step(args, run.target, result), width)
        self._session.warn_of_notes()  # If they came later, they would push the overview away.
        if not fits_screen:
            output.write_lines(screen.opening())
            for text in waiting.head_lines(result.waiting)[1:]:
                output.write_lines(comment(text, width))
            grouped.show(args, replace(result, waiting=None), output, style)
            return
        lines_above, lines_below = (
            height_of((f"memtrace: warning: {text}" for text in texts), width)
            for texts in (run.notes, loss_warnings(result.accounting))
        )
        grouped.warn_of_folding(args, result)
        available = height - _PROMPT_LINES - lines_below
        room = max(available - lines_above, min(available, _MIN_REPORT_LINES))
        remarks = self._remarks(overview, are_warnings_hidden=room + lines_above > available)
        output.write_lines(screen.fitted(replace(style, top=args.top), room, remarks))
