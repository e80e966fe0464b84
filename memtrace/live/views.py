"""memtop's views. Each is a function from the samples in scope to a table of rows and columns.

Nothing here draws: `screen` sorts and scrolls these tables, and `draw` renders them.
"""

import mmap
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from memtrace.analysis.tally import group
from memtrace.live.frames import WINDOW, MemtopFrame
from memtrace.live.intervals import TABLES
from memtrace.model.groupby import GroupBy
from memtrace.model.samples import NA, Column, Mask, Samples, map_distinct
from memtrace.model.stream import Event
from memtrace.model.text import LABELS, label
from memtrace.model.units import format_count, format_duration, format_size
from memtrace.model.waiting import waiting_of
from memtrace.render.values import text_of, weight_text

DASH = "-"
MAX_LISTED = 2000  # A table has only this many of the busiest rows, for sorting and scrolling.
_BARS = " ▁▂▃▄▅▆▇█"

# A value for each column's name, which is None if it is unknown. "key" identifies the row.
ViewRow = dict[str, Any]


@dataclass(frozen=True)
class ColumnSpec:
    """A column. A narrow screen drops those with the highest `drop_order` first, but never 0."""

    name: str
    title: str
    format: Callable[[Any], str] = str
    drop_order: int = 0
    is_text: bool = False  # Text is left-aligned, truncated to fit, sorted ascending and filtered.
    is_whole: bool = False  # The text is truncated only once every optional column has gone.

    def cell(self, row: ViewRow) -> str:
        """The text of this column in a row. It is safe to print on a terminal."""
        return DASH if row[self.name] is None else self.format(row[self.name])


@dataclass(frozen=True)
class ViewTable:
    """The content of a view, with the busiest rows first."""

    columns: tuple[ColumnSpec, ...]
    rows: list[ViewRow]
    unlisted: int = 0  # the number of rows past MAX_LISTED


def _percent(share: float) -> str:
    """Format a share, which is never rounded to 0% or 100%."""
    return f"{min(max(share, 0.01), 0.99) if 0 < share < 1 else share:.0%}"


def _sparkline(rates: tuple[float, ...]) -> str:
    """A sparkline of the rates in the window."""
    peak = max(rates) or 1
    return "".join(_BARS[int(np.ceil(8 * rate / peak))] for rate in rates).rjust(WINDOW)


_SHARE = ColumnSpec("share", "SHARE", "{:.1%}".format)
_SAMPLES = ColumnSpec("samples", "SAMPLES", drop_order=2)
_HUGE = ColumnSpec("huge", "HUGE", _percent)
_WAIT = ColumnSpec("wait", "WAIT", "{:.0%}".format)
_REMOTE = ColumnSpec("remote", "REMOTE", _percent, 1)
_PAGES = ColumnSpec("pages", "PAGES", format_count, 1)
_SIZE = ColumnSpec("page_size", "SIZE", format_size)
_FUNCTION = ColumnSpec("sym", "FUNCTION", is_text=True)


@dataclass(frozen=True)
class ViewScope:
    """The samples that a view covers: those of one event, and perhaps one process or mapping."""

    frame: MemtopFrame
    event: Event
    has_latency: bool
    pid: int | None = None
    map_start: int | None = None
    filter: str = ""  # the user's filter, which a name in the row must contain
    limit: int | None = MAX_LISTED
    has_many_nodes: bool = False

    def select(self, rows: Samples) -> Samples:
        """Select the rows of this scope's event, process and mapping."""
        keep = rows["event"] == label(self.event.name)
        for name, value in (("pid", self.pid), ("map_start", self.map_start)):
            if value is not None and name in rows:
                keep &= (rows[name] == value) & (rows["other"] == 0)
        return rows if keep.all() else rows.take(keep)

    def rows_of(self, table: str) -> Samples:
        """A table's rows in scope, without the overflow row for samples past its cap."""
        rows = self.select(self.frame.table(table))
        return rows.take(rows["other"] == 0)

    def matches(self, *texts: str) -> bool:
        """Whether any of `texts` contains the filter's text, ignoring case."""
        return any(self.filter.casefold() in text.casefold() for text in texts)

    def matching(self, rows: Samples, *names: str) -> Samples:
        """Select the rows in which any of the named columns matches the filter."""
        keep = np.full(len(rows), not self.filter)
        for name in names if self.filter else ():
            found = map_distinct(rows[name], lambda v, n=name: self.matches(text_of(n, v)))  # type: ignore[misc]
            keep |= found == 1
        return rows.take(keep)

    @cached_property
    def total_period(self) -> int:
        """The total period in scope, which is the denominator of the SHARE column."""
        table = "processes" if self.map_start is None else "mappings"
        return self.select(self.frame.table(table)).total("period") or 1

    @cached_property
    def is_probed(self) -> bool:
        """Whether the timer's probes have measured waiting time."""
        return "wait_ns" in self.frame.table("processes")

    @property
    def remote_columns(self) -> tuple[ColumnSpec, ...]:
        """The REMOTE column, if the machine has more than one NUMA node."""
        return (_REMOTE,) if self.has_many_nodes else ()

    @property
    def latency_columns(self) -> tuple[ColumnSpec, ...]:
        """The WAIT and LATENCY columns, as far as the source provides them."""
        if self.is_probed:
            return (_WAIT, ColumnSpec("latency", "LATENCY", format_duration, 2))
        column = ColumnSpec(
            "latency", "LATENCY", lambda w: weight_text(w, self.event.weight_unit), 1
        )
        return (column,) if self.has_latency else ()

    def summarize(self, rows: Samples, key: str) -> tuple[list[ViewRow], int]:
        """Group by `key`. Returns a row for each of the busiest groups, and a count of the others.

        A row's "first" is the index in `rows` of its first member, for looking up other columns.
        """
        grouped = GroupBy(rows[key])

        def sums(column: Column) -> list[float]:
            return list(grouped.sum(column.astype(float))[order].tolist())

        def ratios(numerator: Column, denominator: Column) -> list[float | None]:
            pairs = zip(sums(numerator), sums(denominator), strict=True)
            return [a / b if b else None for a, b in pairs]

        def shares(condition: Mask, known: Mask) -> list[float | None]:
            return ratios(np.where(condition & known, period, 0), np.where(known, period, 0))

        period, size, remote = rows["period"], rows.get("page_size"), rows.get("remote")
        order = np.argsort(-grouped.sum(period.astype(float)), kind="stable")[: self.limit]
        columns: dict[str, list[Any]] = {
            "key": grouped.keys[0][order].tolist(),
            "first": grouped.first_rows[order].tolist(),
            "samples": list(map(int, sums(rows["samples"]))),
            "share": [amount / self.total_period for amount in sums(period)],
            "huge": shares(size > mmap.PAGESIZE, size != NA),
            "remote": shares(remote == 1, remote != NA),
            "latency": ratios(rows["weight"], rows["weighted_samples"]),
        }
        if self.is_probed:
            cpu_ns = self.select(self.frame.table("processes")).total("cpu_ns") or 1
            columns["wait"] = [waited / cpu_ns for waited in sums(rows["wait_ns"])]
            columns["latency"] = ratios(rows["probe_ns"], rows["probed_samples"])
        found = [
            dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
        ]
        return found, len(grouped) - len(found)

    def distinct_pages(self, key: str) -> dict[int, int]:
        """How many pages were sampled, for each value of `key`."""
        rows = self.rows_of("pages")
        pages = group(rows.take(rows["page"] != NA), list({key, "pid", "page"}))
        values, counts = np.unique(pages[key], return_counts=True)
        return dict(zip(values.tolist(), counts.tolist(), strict=True))

    @property
    def pages_column(self) -> ColumnSpec:
        """The PAGES column. If the table of pages overflowed, `+` marks counts as lower bounds."""
        is_capped = (self.frame.table("pages")["other"] == 1).any()
        return replace(_PAGES, format=lambda n: f"{format_count(n)}+") if is_capped else _PAGES


def _none_if_na(value: int) -> int | None:
    return None if value == NA else value


def processes(scope: ViewScope) -> ViewTable:
    """A row for each process. Rates and SAMPLES cover the latest interval, the rest the window."""
    frame, rows = scope.frame, scope.rows_of("processes")
    if scope.filter:
        names = frame.names.items()
        pids = [pid for pid, name in names if scope.matches(text_of("comm", name), str(pid))]
        rows = rows.take(np.isin(rows["pid"], np.array(pids, np.uint64)))
    # The history sums periods, so that it does not jump when the sampling rate is lowered.
    counts, periods = {}, []
    for interval in frame.window:
        each = group(scope.select(interval.tables["processes"]), ["pid"])
        counts = dict(zip(each["pid"].tolist(), each["samples"].tolist(), strict=True))
        periods.append(dict(zip(each["pid"].tolist(), each["period"].tolist(), strict=True)))
    listed, unlisted = scope.summarize(rows, "pid")
    pages = scope.distinct_pages("pid")
    totals = group(rows, ["pid"])
    for row in listed:
        pid = row["key"]
        own = totals.take(totals["pid"] == pid)
        row["wait"] = waiting_of(own).wait_share  # of the process's own CPU time
        rates = [p.get(pid, 0) / i.seconds for p, i in zip(periods, frame.window, strict=True)]
        name = text_of("comm", frame.names[pid])
        name += " (exited)" if frame.stats[pid].has_exited else ""
        row |= vars(frame.stats[pid]) | {"pid": pid, "command": name, "pages": pages.get(pid)}
        row |= {"history": tuple(rates), "samples": counts.get(pid, 0)}
        row["rate"] = row["samples"] / frame.window[-1].seconds
    columns = (
        ColumnSpec("pid", "PID"),
        ColumnSpec("command", "COMMAND", is_text=True),
        ColumnSpec("rate", "RATE/s", format_count),
        ColumnSpec("history", "HISTORY", _sparkline, 1),
        replace(_SAMPLES, drop_order=4),
        *(_HUGE, scope.pages_column, *scope.remote_columns, *scope.latency_columns),
        ColumnSpec("resident", "RSS", format_size, 1),
        ColumnSpec("peak_resident", "PEAK", format_size, 3),
        ColumnSpec("faults", "FAULT/s", format_count, 2),
        ColumnSpec("major_faults", "MAJOR/s", format_count, 5),
        ColumnSpec("swap_delay", "SWAPIN", "{:.0%}".format, 6),
        ColumnSpec("io_delay", "IO", "{:.0%}".format, 6),
    )
    return ViewTable(columns, sorted(listed, key=lambda row: -row["rate"]), unlisted)


def mappings(scope: ViewScope) -> ViewTable:
    """A row for each mapping of a process. Its start identifies it, since a heap's end moves."""
    rows = scope.matching(scope.rows_of("mappings"), "mapping", "map_start")
    rows = rows.take(np.argsort(rows["map_end"])[::-1])
    listed, unlisted = scope.summarize(rows, "map_start")
    pages = scope.distinct_pages("map_start")
    for row in listed:
        start, end = _none_if_na(row["key"]), int(rows["map_end"][row["first"]])
        name = text_of("mapping", int(rows["mapping"][row["first"]]))
        row |= {"start": start, "size": None if start is None else end - start}
        row |= {
            "mapping": "[none known]" if start is None else name,
            "pages": pages.get(row["key"]),
        }
    columns = (
        *(_SHARE, _SAMPLES, ColumnSpec("mapping", "MAPPING", is_text=True)),
        *(ColumnSpec("start", "START", hex), ColumnSpec("size", "SIZE", format_size), _HUGE),
        *(scope.pages_column, *scope.remote_columns, *scope.latency_columns),
    )
    return ViewTable(columns, listed, unlisted)


def pages(scope: ViewScope) -> ViewTable:
    """A row for each page of a mapping, with the function that accessed it most."""
    rows = group(scope.rows_of("pages"), TABLES["pages"])
    rows = scope.matching(rows.take(rows["page"] != NA), "sym", "page")
    rows = rows.take(np.argsort(rows["period"])[::-1])
    listed, unlisted = scope.summarize(rows, "page")
    for row in listed:
        for name in ("page", "page_size", "phys_page", "node"):
            row[name] = _none_if_na(int(rows[name][row["first"]]))
        row["sym"] = text_of("sym", int(rows["sym"][row["first"]]))
    columns = (
        *(_SHARE, _SAMPLES, ColumnSpec("page", "PAGE", hex), _SIZE),
        *(ColumnSpec("phys_page", "PHYSICAL", hex, 1), ColumnSpec("node", "NODE", drop_order=1)),
        *(*scope.latency_columns, _FUNCTION),
    )
    return ViewTable(columns, listed, unlisted)


def functions(scope: ViewScope) -> ViewTable:
    """A row for each function that makes accesses."""
    rows = scope.matching(scope.rows_of("functions"), "sym", "dso")
    rows["function"] = rows["sym"] << np.uint64(32) ^ rows["dso"] & np.uint64(0xFFFFFFFF)
    listed, unlisted = scope.summarize(rows, "function")
    for row in listed:
        row |= {name: text_of(name, int(rows[name][row["first"]])) for name in ("sym", "dso")}
    columns = (_SHARE, _SAMPLES, _HUGE, *scope.remote_columns, *scope.latency_columns, _FUNCTION)
    return ViewTable((*columns, ColumnSpec("dso", "OBJECT", is_text=True)), listed, unlisted)


def lines(scope: ViewScope) -> ViewTable:
    """A row for each of the program's own lines and each member, since this view was opened."""
    everything = scope.select(scope.frame.table("lines"))
    rows = scope.rows_of("lines")
    rows["sym"] = np.where(rows["app_sym"] == NA, rows["sym"], rows["app_sym"])
    rows = scope.matching(rows, "app_line", "member", "sym")
    # Code that has no lines gets a row for each function.
    code = np.where(rows["app_line"] == NA, rows["sym"], rows["app_line"])
    rows["line"] = code << np.uint64(32) ^ rows["member"] & np.uint64(0xFFFFFFFF)
    rows = rows.take(np.argsort(rows["period"])[::-1])
    listed, unlisted = scope.summarize(rows, "line")
    # Lines are resolved only while this view is open, so it may cover only part of the window.
    covered = (everything.total("period") or 1) / scope.total_period
    for row in listed:
        for name in ("app_line", "member", "sym", "pattern"):
            value = int(rows[name][row["first"]])
            row[name] = None if value == NA else text_of(name, value)
        row |= {name: row[name] / covered for name in ("share", "wait") if name in row}
        line = int(rows["app_line"][row["first"]])
        row["source"] = None if line == NA else LABELS[line]
    pattern = ColumnSpec("pattern", "PATTERN", drop_order=2, is_text=True, is_whole=True)
    columns = (
        *(_SHARE, replace(_SAMPLES, drop_order=3)),
        *(replace(c, drop_order=c.drop_order and 3) for c in scope.latency_columns),
        ColumnSpec("app_line", "LINE", is_text=True, is_whole=True),
        ColumnSpec("member", "MEMBER", is_text=True, is_whole=True),
        replace(_FUNCTION, drop_order=1),
        *((pattern,) if scope.is_probed else ()),
    )
    return ViewTable(columns, listed, unlisted)


def page_sizes(scope: ViewScope) -> ViewTable:
    """A row for each page size. SPAN is the memory in the distinct pages that were sampled."""
    listed, _ = scope.summarize(
        scope.matching(scope.rows_of("processes"), "page_size"), "page_size"
    )
    pages = scope.distinct_pages("page_size")
    for row in listed:
        size, count = _none_if_na(row["key"]), pages.get(row["key"])
        row |= {"page_size": size, "pages": count, "span": size and count and size * count}
    span = ColumnSpec("span", "SPAN", format_size, 1)
    columns = (
        _SHARE,
        _SAMPLES,
        _SIZE,
        scope.pages_column,
        span,
        *scope.remote_columns,
        *scope.latency_columns,
    )
    return ViewTable(columns, listed)


def physical_blocks(scope: ViewScope) -> ViewTable:
    """A row for each block of physical memory, with the process that accessed it most."""
    rows = group(scope.rows_of("physical"), TABLES["physical"])
    rows["comm"] = map_distinct(rows["pid"], scope.frame.names.__getitem__)
    rows = scope.matching(rows.take(rows["block"] != NA), "comm", "pid", "block")
    rows = rows.take(np.argsort(rows["period"])[::-1])
    listed, unlisted = scope.summarize(rows, "block")
    for row in listed:
        row |= {
            name: _none_if_na(int(rows[name][row["first"]])) for name in ("block", "node", "pid")
        }
        row["command"] = text_of("comm", int(rows["comm"][row["first"]]))
    columns = (
        *(_SHARE, _SAMPLES, ColumnSpec("block", "PHYSICAL", hex), ColumnSpec("node", "NODE")),
        *(
            *scope.latency_columns,
            ColumnSpec("pid", "PID"),
            ColumnSpec("command", "COMMAND", is_text=True),
        ),
    )
    return ViewTable(columns, listed, unlisted)
