"""The output of `heatmap --html`: one self-contained page that makes no network request.

page.html is the template, and page.js draws the maps. Names from the target are always escaped.
"""

import base64
import hashlib
import json
from collections.abc import Iterator
from html import escape
from importlib import resources
from string import Template

import numpy as np

from memtrace.analysis.advice.advisor import Advice
from memtrace.analysis.heatmap.bands import Band
from memtrace.analysis.heatmap.tables import TABLE_KEYS, HeatmapTables
from memtrace.analysis.result import EventRows
from memtrace.model.fields import FIELDS
from memtrace.model.samples import NA
from memtrace.model.stream import Accounting, Info
from memtrace.model.text import printable
from memtrace.render import waiting
from memtrace.render.advice.text import closing, headline, offset_lines, parts, unexplained
from memtrace.render.heading import accounting_line, event_line, source_line
from memtrace.render.heatmap import band_label
from memtrace.render.html import types as types_page
from memtrace.render.values import duration_text, text_of, weight_text

HEIGHT = 2048  # map rows, enough for zooming in
_ROWS_PER_TABLE = 10


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")


def _tag(name: str, text: str) -> str:
    return f"<{name}>{escape(printable(text))}</{name}>"


def _cell(key: str, value: int, unit: str | None) -> str:
    if key != "local_weight" or value == NA:
        return text_of(key, value)
    span = f"{weight_text(value, unit)} to {weight_text(2 * value, unit)}"
    return f"{span} cycles" if unit == "cycles" else span


def _table(event: EventRows, keys: tuple[str, ...]) -> Iterator[str]:
    rows = event.top(keys, 0 if keys == ("local_weight",) else _ROWS_PER_TABLE)
    titles = [*(FIELDS[key].title for key in keys), "Samples", "Overhead"]
    probed = waiting.row_columns(rows) if "wait_ns" in rows else {}
    titles += ["Wait", "Latency", ""] if probed else [""]
    yield f'<table class="keys{len(keys)}">'
    yield f"<tr>{''.join(_tag('th', title) for title in titles)}</tr>"
    for row, share in enumerate(event.shares(rows).tolist()):
        cells = [_cell(key, int(rows[key][row]), event.event.weight_unit) for key in keys]
        cells = ["(other)"] * len(keys) if rows["other"][row] else cells
        cells += [f"{rows['samples'][row]:,}", f"{share:.1%}"]
        if probed:
            cells += [duration_text(int(probed[name][row])) for name in ("wait_ns", "latency_ns")]
        bar = f'<td><meter value="{share:.4f}"></meter></td>'
        yield f"<tr>{''.join(_tag('td', cell) for cell in cells)}{bar}</tr>"
    yield "</table>"


def _findings(advice: Advice) -> Iterator[str]:
    for finding in advice.findings:
        yield f"<article>{_tag('h3', headline(finding))}<dl>"
        for heading, texts in parts(finding, advice.quotes).items():
            yield _tag("dt", heading) + "".join(_tag("dd", text) for text in texts)
        offsets = escape("\n".join(offset_lines(finding, None)))
        yield f"</dl><pre>{offsets}</pre></article>" if offsets else "</dl></article>"
    yield from (_tag("p", text) for text in (*closing(advice), *unexplained(advice)))


def _map(bands: list[Band], step: int) -> str:
    """A map's data for page.js, as JSON in an attribute, where it is escaped like any
    other text.
    """
    counts = np.concatenate([band.counts for band in bands])
    cells = np.column_stack([*counts.nonzero(), counts[counts > 0]]).astype(np.int64)
    listed = [
        {
            "label": band_label(b),
            "start": b.start and hex(b.start),
            "size": b.row_size,
            "rows": len(b.counts),
        }
        for b in bands
    ]
    data = {
        "bands": listed,
        "slices": counts.shape[1],
        "step": step,
        "cells": cells.ravel().tolist(),
    }
    return f'<figure data-map="{escape(json.dumps(data, separators=(",", ":")))}"></figure>'


def _why_empty(info: Info, key: str) -> str:
    if key == "local_weight" and not info.source.weight_is_latency:
        return f"The {info.source.name} measures time spent, not latency."
    return f"N/A: {info.why_not(key) or 'no sample has it'}."


def event_sections(
    info: Info, tables: HeatmapTables, maps: dict[str, list[Band]], step: int
) -> Iterator[str]:
    """Each event's map, tables and types. `maps` has the bands by event name."""
    types = {profile.rows.event.name: profile for profile in tables.types.profiles(info)}
    for name, by_title in tables.by_event(info).items():
        yield _tag("h2", name) + _tag("p", event_line(info, by_title["Top code"]))
        yield _map(maps[name], step) if name in maps else _tag("p", "No sample has an address.")
        yield '<div class="tables">'
        for title, keys in TABLE_KEYS.items():
            event = by_title[title]
            is_known = len(keys) > 1 or (event.rows[keys[0]] != NA).any()
            body = _table(event, keys) if is_known else [_tag("p", _why_empty(info, keys[0]))]
            opening = '<section class="wide">' if len(keys) > 1 else "<section>"
            yield f"{opening}{_tag('h3', title)}{''.join(body)}</section>"
        yield "</div>"
        yield from types_page.section(info, types[name])


def document(
    title: str, info: Info, counts: Accounting, advice: Advice, events: str, working_set: str
) -> str:
    """The whole page. `events` and `working_set` are sections that are already HTML."""
    assets = {"script": _asset("page.js"), "style": _asset("page.css") + types_page.STYLE}
    for name in ("script", "style"):  # The Content-Security-Policy admits only these, by hash.
        digest = hashlib.sha256(assets[name].encode()).digest()
        assets[f"{name}_digest"] = base64.b64encode(digest).decode()
    wait, *remarks = waiting.head_lines(advice.waiting) or [""]
    remarks = [source_line(info), *remarks, f"{accounting_line(counts)}."]
    return Template(_asset("page.html")).substitute(
        assets,
        title=escape(printable(title)),
        about=(_tag("h2", wait) if wait else "") + _tag("p", " ".join(remarks)),
        events=events,
        working_set=working_set,
        findings="\n".join(_findings(advice)),
    )
