"""The state of memtop's display, and its layout as lines of text for a terminal or a pipe."""

import textwrap
from collections.abc import Callable
from dataclasses import dataclass, replace

from rich.text import Text

from memtrace.live import draw, views
from memtrace.live.frames import WINDOW, MemtopFrame
from memtrace.live.views import ColumnSpec, ViewRow, ViewScope, ViewTable
from memtrace.model.samples import Samples
from memtrace.model.stream import Accounting, Event, Info
from memtrace.model.text import printable
from memtrace.model.waiting import Waiting
from memtrace.render.waiting import head_lines

VIEWS: dict[str, Callable[[ViewScope], ViewTable]] = {
    "processes": views.processes,
    "sizes": views.page_sizes,
    "functions": views.functions,
    "physical": views.physical_blocks,
    "lines": views.lines,
}
_DRILL_DOWN_VIEWS = {"mappings": views.mappings, "pages": views.pages}
_WARNINGS_SHOWN = 2  # Only the latest fit. All are printed in full on exit.
_HINTS = "Enter open  Esc back  1-5 view  s sort  / filter  p pause  h help  q quit"
_HELP = f"""\
Up Down PgUp PgDn Home End j k  move   1-5 Tab      processes, sizes, functions,
Enter  mappings, then pages and code                physical memory, lines
Esc    back                            s > <        sort by next, previous
/      filter by name; Esc clears      p Space      pause; counting goes on
d + -  interval: set, double, halve    r            reset the counts
e      next event, if there are more   h ? q        help, quit

RATE/s is samples a second in the last interval. The rest covers the last {WINDOW}:
HISTORY  the rate in each          HUGE       share on huge pages
PAGES    distinct pages sampled    SPAN       the bytes in those pages
REMOTE   share on another node than the CPU's, if the machine has more than one
LATENCY  mean, in cycles or time   SWAPIN IO  time its threads waited, summed
WAIT     share of CPU time spent waiting for memory; it and LATENCY are probed
A wider window shows more columns. A dash is unknown; rates take two readings."""


@dataclass
class ViewState:
    """An open view, with its selection, scroll position, sort column and filter."""

    view: str
    breadcrumb: str = ""  # the path that led here, such as "1234 redis > [heap]"
    pid: int | None = None
    map_start: int | None = None
    selected: int | None = None  # a row's key, or None to keep the top row selected
    top_row: int = 0  # the index of the first visible row
    sort: str | None = None
    filter: str = ""


class MemtopScreen:
    """Lays out a frame. Drilling down into a row pushes a view on `view_stack`.

    `obstacles` returns the reasons why some statistics are unavailable.
    """

    def __init__(self, info: Info, target: str, view: str, obstacles: Callable[[], list[str]]):
        self.info, self._target, self._obstacles = info, target, obstacles
        self.warnings: Callable[[], list[str]] = list
        self.frame = MemtopFrame()
        self.view_stack = [ViewState(view)]
        self.event = info.events[0]
        self.shows_help = False
        self.page_rows = 1  # the number of visible rows
        self.estimate: Callable[[Samples, Accounting], Waiting | None] = lambda *_: None
        self.source_text: Callable[[str], str | None] = lambda _: None  # of an `app_line`
        self._footer = _HINTS

    @property
    def shows_lines(self) -> bool:
        """Whether the view by line and member is open."""
        return self.view_stack[0].view == "lines"

    def _header(self, width: int | None) -> list[Text]:
        """The top lines. There is no `width` in batch mode."""
        lines = draw.header(self.frame, self.info.source, self._target, is_batch=not width)
        accounting = Accounting()
        for interval in self.frame.window:
            accounting.add(interval.accounting)
        waiting = self.estimate(self.frame.table("processes"), accounting)
        headline = head_lines(waiting)[:1] if self.frame.window else []
        # "address translation" is shortened, so that the line fits in 80 columns.
        headline = [text.replace("address ", "") for text in headline]
        if headline and width:
            headline = textwrap.wrap(headline[0], width, max_lines=2, placeholder=" …")
        return [*lines, *(Text(text, "bold") for text in headline)]

    def _scope(self, event: Event) -> ViewScope:
        current = self.view_stack[-1]
        has_latency = bool(event.weight_unit) and self.info.source.weight_is_latency
        scope = ViewScope(
            self.frame, event, has_latency, current.pid, current.map_start, current.filter
        )
        return replace(scope, has_many_nodes=len(self.info.topology.nodes) > 1)

    def table(self) -> tuple[ViewTable, ColumnSpec]:
        """The current view's table, sorted with unknown values last, and its sort column."""
        current = self.view_stack[-1]
        table = (VIEWS | _DRILL_DOWN_VIEWS)[current.view](self._scope(self.event))
        names = {column.name: column for column in table.columns}
        sort = names.get(current.sort or "") or names.get("rate") or names["share"]
        known = [row for row in table.rows if row[sort.name] is not None]
        ascending = sort.is_text or sort.name in ("pid", "start", "page", "phys_page", "block")
        known.sort(key=lambda row: row[sort.name], reverse=not ascending)
        return replace(table, rows=known + [r for r in table.rows if r[sort.name] is None]), sort

    def position(self, rows: list[ViewRow]) -> int:
        """The index of the selected row. The selection follows a row when the order changes."""
        return next(
            (at for at, r in enumerate(rows) if r["key"] == self.view_stack[-1].selected), 0
        )

    def _tabs(self) -> Text:
        tabs, current = Text(), self.view_stack[-1]
        if len(self.view_stack) > 1:
            tabs.append(current.breadcrumb, "bold")
        for number, name in enumerate(VIEWS if len(self.view_stack) == 1 else (), 1):
            if name == current.view:
                tabs.append(f"[{number} {name}]", "bold")
            else:
                tabs.append(f" {number} {name} ")
        if len(self.info.events) > 1:
            tabs.append(f"  event {printable(self.event.name)}")
        if current.filter:
            tabs.append(f"  filter: {printable(current.filter)}", "yellow")
        return tabs

    def _help(self, width: int) -> list[Text]:
        needs = {"HUGE": "page_size", "REMOTE, NODE and PHYSICAL": "phys_addr"}
        reasons = [f"{k}: {why}" for k, name in needs.items() if (why := self.info.why_not(name))]
        if not self._scope(self.event).latency_columns:
            reasons.append(f"LATENCY: the {self.info.source.name} source has none")
        wrapped = (textwrap.wrap(reason, width) for reason in (*reasons, *self._obstacles()))
        return [*map(Text, _HELP.split("\n")), *(Text(t, "yellow") for w in wrapped for t in w)]

    def _body(self, width: int, height: int) -> list[Text]:
        """The visible part of the current table, and what its view shows above and below it."""
        current, scope = self.view_stack[-1], self._scope(self.event)
        above, below = [], []
        if current.view == "physical":
            above = list(draw.node_heat_maps(scope, self.info.topology, width))[
                : max(height - 4, 2)
            ]
        elif current.view == "mappings":
            own = views.processes(replace(scope, filter=""))
            above = [*draw.table_lines(own, own.rows, width), Text()]
        elif current.view == "pages":
            code = views.functions(scope)
            below = [Text(), *draw.table_lines(code, code.rows[: max(height // 4, 1)], width)]
        table, sort = self.table()
        if current.view == "lines" and table.rows:
            line = table.rows[self.position(table.rows)]["source"]
            below = [Text(f" | {text}" if (text := line and self.source_text(line)) else "")]
        self.page_rows = room = max(height - len(above) - len(below) - 1, 1)
        at = self.position(table.rows)
        current.top_row = max(min(current.top_row, at, len(table.rows) - room), at - room + 1, 0)
        rows = table.rows[current.top_row : current.top_row + room]
        lines = draw.table_lines(table, rows, width, sort, table.rows[at] if rows else None)
        if table.unlisted and current.top_row + room >= len(table.rows):
            self._footer = f"{table.unlisted:,} rarer rows are not listed; / finds them"
        if not rows and self.frame.window:
            empty = " no samples since this view was opened" if self.shows_lines else " no samples"
            lines.append(Text(" nothing matches" if current.filter else empty, "dim"))
        return [*above, *lines, *below]

    def lines(self, width: int, height: int, state: str, prompt: str | None) -> list[Text]:
        """Exactly `height` lines. `state` is shown at the top right, `prompt` at the bottom."""
        head = self._header(width)
        head[0].truncate(max(width - len(state) - 1, 1), overflow="ellipsis", pad=True)
        head[0].append(f" {state}", "bold yellow" if state.isupper() else "")
        for warning in self.warnings()[-_WARNINGS_SHOWN:]:
            head.append(Text(f"warning: {printable(warning)}", "yellow"))
        self._footer = _HINTS
        if self.shows_help:
            lines, prompt = [*head, Text(), *self._help(width)], "any key returns"
        else:
            lines = [*head, self._tabs(), *self._body(width, height - len(head) - 2)]
        footer = Text(self._footer, "dim") if prompt is None else Text(printable(prompt), "bold")
        return [*(lines + [Text()] * height)[: height - 1], footer]

    def plain(self, top: int = 0) -> list[str]:
        """The frame in batch mode: a table for each event, with all columns and `top` rows."""
        lines = self._header(None)
        view = self.view_stack[0].view
        for event in self.info.events:
            scope = replace(self._scope(event), pid=None, map_start=None, filter="", limit=None)
            if len(self.info.events) > 1:
                lines.append(Text(f"Event {printable(event.name)}"))
            if view == "physical":
                lines += draw.node_heat_maps(scope, self.info.topology, 80)
            table = VIEWS[view](scope)
            lines += draw.table_lines(table, table.rows[: top or None], None)
            if 0 < top < len(table.rows):
                lines.append(Text(f" and {len(table.rows) - top:,} more"))
        return [*(line.plain for line in lines), ""]
