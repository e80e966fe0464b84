"""The terminal tables of `report`, in the style of `perf mem report`, and of `hist`."""

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass

from memtrace.analysis.result import EventRows, Result
from memtrace.model.field import Kind
from memtrace.model.fields import FIELDS
from memtrace.model.samples import NA, Samples
from memtrace.render import waiting
from memtrace.render.grid import TextColumn, lay_out
from memtrace.render.heading import (
    accounting_line,
    allocation_lines,
    comment,
    event_line,
    source_line,
)
from memtrace.render.values import duration_text, text_of, weight_text

_MAX_BAR, _MIN_BAR = 40, 10
_READABLE_WIDTH = 16  # the width at which a truncated name is still readable


@dataclass(frozen=True)
class Style:
    """The options of a table's layout."""

    top: int = 0  # rows for each event; 0 for all
    width: int | None = None  # None for no limit
    histogram: bool = False  # keys first, bars last, and weights in powers of two
    block: str = "#"  # the character of the histogram's bars
    optional: frozenset[str] = frozenset()  # keys to drop where they are N/A in every row
    spare: tuple[str, ...] = ()  # titles of the columns to drop, in order, while it is too wide


def _weight_cell(weight: int, unit: str | None, is_bucket: bool) -> str:
    if weight == NA:
        return "N/A"
    if is_bucket:
        return f"[{weight_text(weight, unit)}, {weight_text(2 * weight, unit)})"
    return f"{weight}"


def _data_symbol_cells(rows: Samples) -> list[str]:
    """The Data Symbol as perf shows it: a variable and an offset, or else the address."""
    columns = (rows[name].tolist() for name in ("data_sym", "data_symoff", "addr"))
    return [
        text_of("addr", address) if offset == NA else f"{text_of('data_sym', name)}+{offset:#x}"
        for name, offset, address in zip(*columns, strict=True)
    ]


def _key_column(key: str, event: EventRows, rows: Samples, style: Style) -> TextColumn:
    entry, values = FIELDS[key], rows[key].tolist()
    if key == "local_weight":
        texts = [_weight_cell(value, event.event.weight_unit, style.histogram) for value in values]
    elif key == "data_sym" and "data_symoff" in rows:
        texts = _data_symbol_cells(rows)
    else:
        texts = [text_of(key, value) for value in values]
    texts = ["(other)" if o == 1 else t for t, o in zip(texts, rows["other"].tolist(), strict=True)]
    return TextColumn(
        entry.title, texts, entry.kind in (Kind.NUMBER, Kind.SIZE), entry.kind.is_name
    )


def _shown_keys(result: Result, event: EventRows, style: Style) -> list[str]:
    keys = [key for key in result.keys if key != "stack"]
    absent = {key for key in style.optional if (event.rows[key] == NA).all()}
    if "data_symoff" in event.rows:  # The Data Symbol column then shows the address too.
        absent = (absent | {"addr"}) - ({"data_sym"} if "addr" not in absent else set())
    return [key for key in keys if key not in absent]


def _measure_columns(
    result: Result, event: EventRows, rows: Samples, style: Style
) -> list[TextColumn]:
    columns = [
        TextColumn(
            "Overhead", [f"{share:.2%}" for share in event.shares(rows).tolist()], right=True
        ),
        TextColumn("Samples", list(map(str, rows["samples"].tolist())), right=True),
    ]
    if (
        event.is_weighted
        and result.info.source.weight_is_latency
        and "local_weight" not in result.keys
    ):
        pairs = zip(rows["weight"].tolist(), rows["weighted_samples"].tolist(), strict=True)
        means = [weight_text(w / n, event.event.weight_unit) if n else "N/A" for w, n in pairs]
        columns.append(
            TextColumn("Mean Weight" if style.histogram else "Local Weight", means, True)
        )
    if "wait_ns" in rows:
        probed = waiting.row_columns(rows)
        for title, name in (("Wait", "wait_ns"), ("Latency", "latency_ns")):
            texts = list(map(duration_text, probed[name].tolist()))
            columns.append(TextColumn(title, texts, right=True))
    return columns


def _with_bars(lines: list[str], shares: list[float], style: Style) -> list[str]:
    used = max(map(len, lines))
    room = max(min((style.width or 100) - used - 2, _MAX_BAR), _MIN_BAR)
    lengths = [round(room * share / (max(shares) or 1)) for share in shares]
    return [f"{line}  {style.block * n}".rstrip() for line, n in zip(lines, lengths, strict=True)]


def _drop_until_fits(columns: list[TextColumn], style: Style) -> list[TextColumn]:
    for title in style.spare:
        needed = (
            sum(max(column.least, min(column.needed, _READABLE_WIDTH)) + 1 for column in columns)
            - 1
        )
        if style.width and needed > style.width:
            columns = [column for column in columns if column.title != title]
    return columns


def event_table(result: Result, event: EventRows, style: Style) -> Iterator[str]:
    """Yield the lines of one event's table."""
    rows = event.top(result.keys, style.top)
    keys = [_key_column(key, event, rows, style) for key in _shown_keys(result, event, style)]
    measures = _measure_columns(result, event, rows, style)
    if style.histogram:
        limit = style.width and style.width - _MIN_BAR - 2
        titles, lines = lay_out([*keys, *measures], limit)
        lines = _with_bars(lines, event.shares(rows).tolist(), style)
    else:
        titles, lines = lay_out(_drop_until_fits([*measures, *keys], style), style.width)
    yield from titles
    for line, stack in zip(lines, rows.get("stack").tolist(), strict=True):
        yield line
        if "stack" in result.keys:
            calls = text_of("stack", stack)
            parts = textwrap.wrap(calls, max(style.width - 10, 20)) if style.width else [calls]
            yield from (" " * 10 + part for part in parts)
    if hidden := len(event.rows) - len(rows):
        share = max(1 - event.shares(rows).sum(), 0)
        yield f"# {hidden:,} more rows ({share:.2%}) are left out; --top 0 shows all"


def tables(result: Result, style: Style, summaries: dict[str, list[str]]) -> Iterator[str]:
    """The whole report. `summaries` has lines to put before each event's table, by its name."""
    if result.interval:
        yield f"# Interval {result.interval}"
    headline, *remarks = waiting.head_lines(result.waiting) or [""]
    yield from comment(headline, style.width)
    if (result.interval or 1) == 1:
        for text in (source_line(result.info), *remarks):
            yield from comment(text, style.width)
    for line in (accounting_line(result.accounting), *allocation_lines(result.info)):
        yield from comment(line, style.width)
    for event in result.events:
        yield from comment(event_line(result.info, event), style.width)
        yield ""
        yield from summaries.get(event.event.name, ())
        yield from event_table(result, event, style)
        yield ""
