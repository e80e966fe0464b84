"""A report's rows in machine-readable formats: JSON, CSV and folded stacks.

There can be millions of rows, so the text is yielded in chunks and each distinct value is formatted
only once. docs/json.md describes the formats.
"""

import json
from collections.abc import Callable, Iterator

import numpy as np

from memtrace.analysis.result import Result, at_first_rate
from memtrace.model.fields import value_of
from memtrace.model.samples import MEASURES, NA, Column, Samples
from memtrace.model.stream import Info
from memtrace.model.text import SYMBOLIZED_STACKS, UNKNOWN, printable
from memtrace.render import waiting
from memtrace.render.values import text_of

SCHEMA = 1
_CHUNK_ROWS = 1 << 15
_WITH_WAITING = (*MEASURES, *waiting.ROW_MEMBERS)


def _format_column(column: Column, format_value: Callable[[int], str]) -> list[str]:
    values, inverse = np.unique(column, return_inverse=True)
    texts: list[str] = np.array(list(map(format_value, values.tolist())), object)[inverse].tolist()
    return texts


def _chunks(result: Result) -> Iterator[Samples]:
    """Yield every event's rows in order, with the columns that are derived for output."""
    for event in result.events:
        rows = event.top(result.keys)
        for start in range(0, len(rows), _CHUNK_ROWS):
            chunk = rows.take(slice(start, start + _CHUNK_ROWS))
            chunk["weight"] = np.where(chunk["weighted_samples"], chunk["weight"], np.uint64(NA))
            chunk.columns |= waiting.row_columns(chunk)
            yield chunk


def _cells(
    keys: tuple[str, ...],
    measures: tuple[str, ...],
    rows: Samples,
    format_value: Callable[[object], str],
) -> Iterator[tuple[str, ...]]:
    def key_cells(key: str) -> list[str]:
        return _format_column(rows[key], lambda value: format_value(value_of(key, value)))

    def measure_cells(name: str) -> list[str]:
        return _format_column(
            rows[name], lambda amount: format_value(None) if amount == NA else str(amount)
        )

    return zip(*map(key_cells, keys), *map(measure_cells, measures), strict=True)


def json_head(info: Info) -> dict[str, object]:
    """The members with which every JSON document starts."""
    events = [{"name": event.name, "weight_unit": event.weight_unit} for event in info.events]
    head: dict[str, object] = {"schema": SCHEMA, "source": info.source.name or None}
    head["events"] = events
    return head | {"allocations": dict(vars(info.allocations))} if info.allocations else head


def as_json(result: Result) -> Iterator[str]:
    """One JSON document. Each row has its own line, except that an interval is a single line."""
    keys, newline = result.all_keys, "" if result.interval else "\n"
    head = json_head(result.info) | {"memory": waiting.as_json(result.waiting), "keys": keys}
    head |= {"interval": result.interval} if result.interval else {}
    yield f'{json.dumps(head)[:-1]}, "rows": ['
    measures = _WITH_WAITING if result.info.source.has_probes else MEASURES
    members = ", ".join(f'"{name}": %s' for name in (*keys, *measures))
    templates = (f"{newline}{{{members}}}", f'{newline}{{{members}, "other": true}}')
    for number, rows in enumerate(_chunks(result)):
        pairs = zip(rows["other"].tolist(), _cells(keys, measures, rows, json.dumps), strict=True)
        text = ",".join([templates[other] % cells for other, cells in pairs])
        yield "," + text if number else text
    yield f'{newline}], "accounting": {json.dumps(result.accounting.as_json())}}}\n'


def csv_cell(value: object, separator: str = ",") -> str:
    """Format one cell. N/A is empty, and text that a spreadsheet would run gets a leading '."""
    if isinstance(value, list):
        value = ";".join(reversed(value))
    if not isinstance(value, str):
        return "" if value is None else json.dumps(value)
    is_formula = value.lstrip().startswith(tuple("=+-@"))
    text = "'" + printable(value) if is_formula else printable(value)
    return '"' + text.replace('"', '""') + '"' if separator in text or '"' in text else text


def as_csv(result: Result, separator: str = ",") -> Iterator[str]:
    """A header and the rows.

    With --interval, the header is printed once, and each row starts with its interval's number.
    """
    keys, prefix = result.all_keys, f"{result.interval}{separator}" if result.interval else ""
    measures = _WITH_WAITING if result.waiting else MEASURES
    if (result.interval or 1) == 1:
        names = ("interval", *keys) if prefix else keys
        yield separator.join((*names, *measures)) + "\n"
    for rows in _chunks(result):
        cells = _cells(keys, measures, rows, lambda value: csv_cell(value, separator))
        for other, row in zip(rows["other"].tolist(), cells, strict=True):
            shown = [cell or "(other)" for cell in row[: len(keys)]] if other else row[: len(keys)]
            yield prefix + separator.join((*shown, *row[len(keys) :])) + "\n"


def as_folded(result: Result) -> Iterator[str]:
    """Lines of "outer;inner count" for flame-graph tools. Other keys become outermost frames.

    If the rows are ordered by waiting, the count is nanoseconds of waiting instead of samples.
    """
    measure = "wait_ns" if result.by_wait else "samples"
    keys = [key for key in result.all_keys if key != "stack"]
    for chunk in _chunks(result):
        rows = at_first_rate(result.info, chunk)
        if result.by_wait:
            rows = rows.take((rows[measure] != 0) & (rows[measure] != NA))
        columns = (rows[name].tolist() for name in (measure, "stack", *keys))
        for count, stack, *values in zip(*columns, strict=True):
            calls = (UNKNOWN,) if stack == NA else reversed(SYMBOLIZED_STACKS[stack])
            frames = (*map(text_of, keys, values), *map(printable, calls))
            yield ";".join(frame.replace(";", ":") for frame in frames) + f" {count}\n"
