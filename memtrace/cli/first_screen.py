"""Prints the default report: an overview of where the waiting is, and then perf mem's table.

In a terminal it fits both on one screen, together with any warnings and the shell's prompt.
"""

import contextlib
from argparse import Namespace
from dataclasses import replace

from memtrace.analysis.hot_instructions import HotInstructions, overview_fields
from memtrace.analysis.overview import Overview
from memtrace.analysis.program_names import with_invoked_names
from memtrace.analysis.result import Result
from memtrace.cli import grouped
from memtrace.cli.companion import Companion, needs_timer, start_companion
from memtrace.cli.next_step import next_step
from memtrace.cli.output import Output, terminal_size
from memtrace.cli.session import Session
from memtrace.model.query import Query
from memtrace.model.samples import NA
from memtrace.model.text import LABELS
from memtrace.render import waiting
from memtrace.render.heading import comment, loss_warnings
from memtrace.render.screen import Screen, height_of
from memtrace.render.table import Style
from memtrace.render.values import text_of

_PROMPT_LINES = 2
_MIN_REPORT_LINES = 22  # Earlier warnings may scroll off the screen to leave this much room.


class CompanionTimer:
    """The timer's run beside the hardware source, from which the overview then comes."""

    def __init__(self, companion: Companion, max_rows: int) -> None:
        self._companion = companion
        self.instructions = HotInstructions(companion.run, max_rows)

    @classmethod
    def start(
        cls, args: Namespace, session: Session, query: Query, stack: contextlib.ExitStack
    ) -> "CompanionTimer | None":
        """Start the timer, if the session's source needs it. It stays open as long as `stack`."""
        if not (args.weight and needs_timer(args, session.run)):
            return None
        query = replace(query, fields=overview_fields(args.data, args.stacks), probe=True)
        companion = start_companion(args, session.run, "timer", lambda _: query, stack)
        return cls(companion, args.max_rows) if companion else None

    def feeding(self) -> contextlib.AbstractContextManager[None]:
        """Iterate over the main run inside this context."""
        return self._companion.feeding(
            lambda batch: self.instructions.add(with_invoked_names(batch))
        )

    def result(self) -> Result:
        """The timer's totals and its estimate of the waiting."""
        run, info, accounting = self._companion
        rows = self.instructions.totals()
        return Result(info, (), rows, accounting, run.waiting(rows, accounting))


class FirstScreen:
    """Prints the `table` of a session that has ended, under the overview of `ranked`.

    Those are the same result, unless the timer ran beside the hardware source.
    """

    def __init__(
        self,
        args: Namespace,
        session: Session,
        table: Result,
        ranked: Result,
        instructions: HotInstructions,
    ) -> None:
        self._args, self._session, self._table = args, session, table
        self._instructions = instructions
        self._overview: Overview = instructions.answer(ranked)

    def _remarks(self) -> list[str]:
        return [
            f"Lines need debug information for {text_of('dso', dso)}."
            for dso in self._overview.code(1).rows["dso"].tolist()
            if dso != NA and self._instructions.lacks_debug_info(LABELS[dso])
        ]

    def show(self, output: Output, style: Style, fits_screen: bool) -> None:
        """Print the report. With `fits_screen`, the table is cut to the room that is left."""
        args, run, table = self._args, self._session.run, self._table
        ranked, remarks = self._overview.result, self._remarks()
        screen = Screen(self._overview, table, next_step(args, run.target, ranked), output.width)
        self._session.warn_of_notes()  # If they came later, they would push the overview away.
        if not fits_screen:
            output.write_lines(screen.opening())
            probed = waiting.head_lines(table.waiting)[1:]
            for text in (*screen.origin_remarks, *probed, *remarks):
                output.write_lines(comment(text, output.width))
            grouped.show(args, replace(table, waiting=None), output, style)
            return
        width, height = terminal_size()
        lines_above, lines_below = (
            height_of((f"memtrace: warning: {text}" for text in texts), width)
            for texts in (run.notes, loss_warnings(table.accounting))
        )
        grouped.warn_of_folding(args, table)
        available = height - _PROMPT_LINES - lines_below
        room = max(available - lines_above, min(available, _MIN_REPORT_LINES))
        remarks += ["See the warnings above."] if room + lines_above > available else []
        output.write_lines(screen.fitted(replace(style, top=args.top), width, room, remarks))
