"""Fitting the overview and the start of the perf-mem-style table into one terminal screen."""

import textwrap
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from rich.cells import cell_len

from memtrace.analysis.overview import Overview, heavy_rows, leading_event
from memtrace.analysis.result import EventRows, Result
from memtrace.model.text import printable
from memtrace.render.heading import accounting_line, comment, event_line, source_line
from memtrace.render.overview import code_list, data_list, headline, kernel_list, page_size_line
from memtrace.render.table import Style, event_table


class _ScreenLayout(NamedTuple):
    code: int  # the length of the list of code
    quoted: int  # how many of its rows get their source text
    others: int  # the length of the other lists
    table_rows: int = 0  # the fewest rows of the table to accept, if so many matter


# The layouts to try, best first.
_LAYOUTS = [
    _ScreenLayout(*sizes)
    for sizes in (
        *((5, 5, 5, 5), (5, 5, 5, 1), (5, 5, 3, 1), (5, 3, 3, 1), (4, 3, 3, 1), (3, 3, 3, 1)),
        *((3, 2, 2, 1), (5, 3, 3), (4, 3, 3), (3, 3, 3), (3, 2, 2), (3, 1, 2), (2, 1, 2)),
        *((2, 0, 2), (2, 0, 1), (1, 0, 1)),
    )
]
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

    overview: Overview
    table: Result  # It differs from the overview's result if the timer ran beside its source.
    next_step: str
    width: int | None  # None for a pipe or a file

    def _wrapped(self, text: str) -> list[str]:
        if not (self.width and text):
            return [printable(text)] if text else []
        return textwrap.wrap(printable(text), self.width, break_on_hyphens=False)

    def opening(self, layout: _ScreenLayout = _LAYOUTS[0]) -> list[str]:
        """The overview. Shorter lists also get less spacing."""
        overview, waiting = self.overview, self.overview.result.waiting
        lists = [
            code_list(overview, layout.code, layout.quoted, self.width),
            data_list(overview, layout.others, self.width),
        ]
        if waiting and (waiting.kernel_share or 0) > 0.5:
            lists.insert(0, kernel_list(overview, layout.code, self.width))
        else:
            lists.insert(1, kernel_list(overview, layout.others, self.width))
        ending = [*self._wrapped(page_size_line(overview)), *filter(None, [self.next_step])]
        parts = [self._wrapped(headline(overview.result)), *lists, ending]
        if layout.others < _LAYOUTS[0].others:
            parts[-2:] = [parts[-2] + parts[-1]]
        return [line for part in parts if part for line in (*part, "")]

    @property
    def origin_remarks(self) -> list[str]:
        """Say where the overview comes from, if that is not the table's source."""
        if self.overview.result is self.table:
            return []
        count = self.overview.result.accounting.seen
        return [f"The waiting and the lists are probed by the timer, from {count:,} samples."]

    def _header(self, remarks: list[str]) -> list[str]:
        """The header lines of other reports, condensed into one paragraph."""
        info, source = self.table.info, source_line(self.table.info)
        if self.table.waiting:
            source = f"Source: {info.source.name}; shares are of time, and waiting is probed."
        counts = accounting_line(self.table.accounting) + "."
        return comment(" ".join([*self.origin_remarks, source, counts, *remarks]), self.width)

    def _event_table(self, event: EventRows, style: Style) -> list[str]:
        result = self.table
        lines = list(event_table(result, event, style))
        is_plain = len(result.events) == 1 and result.info.source.shares_of == "time"
        header = [] if is_plain else comment(event_line(result.info, event), self.width)
        # The screen has its own note in the place of the "more rows" line.
        return [*header, *(lines[:-1] if style.top < len(event.rows) else lines)]

    def _table_variants(self, style: Style) -> list[tuple[int, list[str]]]:
        """The ways to print the rows that matter, fullest first, each with its number of rows."""
        result, narrow = self.table, replace(style, spare=_DROPPABLE_COLUMNS)
        heavy = [(event, heavy_rows(event, result.keys, style.top)) for event in result.events]
        heavy = [(event, count) for event, count in heavy if count]
        usual = f"--top {style.top} prints perf mem's table."
        if not heavy:
            return [(0, comment(f"No single address stands out; {usual}", self.width))]
        leading = [pair for pair in heavy if pair[0].event == leading_event(result).event]
        footer, variants = comment(f"Only the top addresses are shown; {usual}", self.width), []
        for chosen in filter(None, (heavy, leading if len(heavy) > 1 else [])):
            for most in range(max(count for _, count in chosen), 0, -1):
                tables = (
                    self._event_table(e, replace(narrow, top=min(n, most))) for e, n in chosen
                )
                variants.append((most, [*(line for table in tables for line in table), *footer]))
        return [*variants, (0, comment(f"No room for single addresses; {usual}", self.width))]

    def fitted(self, style: Style, width: int, height: int, remarks: list[str]) -> list[str]:
        """The whole screen, in at most `height` lines if that is possible."""
        header, variants = self._header(remarks), self._table_variants(replace(style, width=width))
        for layout in _LAYOUTS:
            opening, min_rows = self.opening(layout), min(layout.table_rows, variants[0][0])
            for count, table in variants:
                lines = [*opening, *header, *table]
                if count >= min_rows and height_of(lines, width) <= height:
                    return lines
        # Nothing fits. Print the overview last, so that it is what stays on the screen.
        return [*header, *filter(None, self.opening(_LAYOUTS[-1]))]
