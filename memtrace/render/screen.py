"""Fitting the overview and the start of the perf-mem-style table into one terminal screen."""

import textwrap
from collections.abc import Iterable
from dataclasses import dataclass, replace

from rich.cells import cell_len

from memtrace.analysis.overview import Answer, leading_event
from memtrace.analysis.result import EventRows
from memtrace.model.text import printable
from memtrace.render.heading import accounting_line, comment, event_line, source_line
from memtrace.render.overview import code_list, data_list, headline, page_size_line
from memtrace.render.table import Style, event_table

_MAX_LIST_LENGTH = 5
# The layouts to try, best first: the length of each list, and the fewest table rows to accept.
_LAYOUTS = ((_MAX_LIST_LENGTH, 5), (4, 4), (3, 1), (2, 1), (3, 0), (2, 0), (1, 0))
# The columns that the table drops, in this order, until it fits the terminal's width.
_DROPPABLE_COLUMNS = (
    *("Blocked", "Locked", "Latency", "Snoop", "Shared Object", "Samples", "TLB access"),
    *("Data Object", "Wait", "Memory access", "Local Weight"),
)


def height_of(lines: Iterable[str], width: int) -> int:
    """The number of screen lines that `lines` take once the terminal has wrapped them."""
    return sum(max(-(-cell_len(line) // width), 1) for line in lines)


@dataclass(frozen=True)
class Screen:
    """The first screen. `next_step` is not wrapped, so that it can be copied as one command."""

    overview: Answer
    next_step: str
    width: int

    def _wrapped(self, text: str) -> list[str]:
        return textwrap.wrap(printable(text), self.width, break_on_hyphens=False)

    def opening(self, list_length: int = _MAX_LIST_LENGTH) -> list[str]:
        """The overview, with lists of the given length. Short lists also get less spacing."""
        overview = self.overview
        parts = [
            self._wrapped(headline(overview.result)),
            code_list(overview, list_length, self.width),
            data_list(overview, list_length, self.width),
            [*self._wrapped(page_size_line(overview)), *filter(None, [self.next_step])],
        ]
        if list_length < _MAX_LIST_LENGTH:
            parts[-2:] = [parts[-2] + parts[-1]]
        return [line for part in parts if part for line in (*part, "")]

    def _header(self, remarks: list[str]) -> list[str]:
        """The header lines of other reports, condensed into one paragraph."""
        result = self.overview.result
        source = source_line(result.info)
        if result.waiting:
            source = (
                f"Source: {result.info.source.name}; shares are of time, and waiting is probed."
            )
        sentences = [source, accounting_line(result.accounting) + ".", *remarks]
        return comment(" ".join(sentences), self.width)

    def _table(self, event: EventRows, style: Style) -> tuple[list[str], list[str]]:
        """Return an event's table as its heading lines and its row lines."""
        result = self.overview.result
        lines = list(event_table(result, event, style))
        count = min(len(event.rows), style.top)
        lines = lines[:-1] if count < len(event.rows) else lines  # Drop the "more rows" line.
        is_plain = len(result.events) == 1 and result.info.source.shares_of == "time"
        header = [] if is_plain else comment(event_line(result.info, event), self.width)
        return [*header, *lines[:-count]], lines[-count:]

    def _table_variants(self, style: Style) -> list[tuple[int, list[str]]]:
        """The ways to print the table, fullest first, each with its number of rows per event."""
        result, narrow = self.overview.result, replace(style, spare=_DROPPABLE_COLUMNS)
        tables = {event.event.name: self._table(event, narrow) for event in result.events}
        usual = f"--top {style.top} prints it as usual."
        variants = []
        if all(len(event.rows) <= style.top for event in result.events):
            whole = [self._table(event, style) for event in result.events]
            if whole == [*tables.values()]:
                variants.append(
                    (style.top, [line for head, rows in whole for line in (*head, *rows)])
                )
        footer = comment(f"The table is cut to fit; {usual}", self.width)
        for chosen in ([*tables.values()], [tables[leading_event(result).event.name]]):
            for count in range(style.top, 0, -1):
                body = [line for head, rows in chosen for line in (*head, *rows[:count])]
                variants.append((count, [*body, *footer]))
        return [*variants, (0, comment(f"No room for the table; {usual}", self.width))]

    def fitted(self, style: Style, height: int, remarks: list[str]) -> list[str]:
        """The whole screen, in at most `height` lines if that is possible."""
        header, variants = (
            self._header(remarks),
            self._table_variants(replace(style, width=self.width)),
        )
        for list_length, min_rows in _LAYOUTS:
            opening = self.opening(list_length)
            for count, table in variants:
                lines = [*opening, *header, *table]
                if count >= min_rows and height_of(lines, self.width) <= height:
                    return lines
        # Nothing fits. Print the overview last, so that it is what stays on the screen.
        return [*header, *filter(None, self.opening(1))]
