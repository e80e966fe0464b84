"""The page's rankings: the hot lines and the hot data, as on the report's first screen."""

from collections.abc import Iterator

from memtrace.analysis.kernel_activity import activity_of
from memtrace.analysis.overview import Overview, Ranking, waits
from memtrace.analysis.result import EventRows
from memtrace.model.samples import NA, Samples
from memtrace.model.text import LABELS, UNKNOWN
from memtrace.render.html.markup import note, share_cell, table, tag
from memtrace.render.overview import data_texts, page_size_line, percentage
from memtrace.render.shorten import shortened
from memtrace.render.values import duration_text, text_of, weight_text
from memtrace.render.waiting import row_columns

_MAX_LINES, _MAX_DATA, _MAX_KERNEL_FUNCTIONS = 15, 10, 5
_MAX_NAME = 70  # A longer name loses its template arguments, which the tooltip still has.


def _share_title(overview: Overview) -> str:
    return "Of wait" if waits(overview.result) else "Overhead"


def _name(element: str, name: str, css_class: str = "") -> str:
    short = shortened(name, _MAX_NAME)
    return tag(element, short, css_class, title=name if short != name else "")


def _code_cell(overview: Overview, row: Samples) -> str:
    line = int(row["app_line"][0])
    function = _name("strong", text_of("app_sym", int(row["app_sym"][0])))
    if line == NA:
        return f"<td>{function} {tag('span', text_of('dso', int(row['dso'][0])), 'place')}</td>"
    place = tag("span", text_of("app_line", line), "place", title=LABELS[line])
    source = overview.source_text(LABELS[line])
    return f"<td>{function} {place}{tag('code', source) if source else ''}</td>"


def _line_cells(overview: Overview, code: Ranking) -> Iterator[dict[str, str]]:
    """The texts that follow each line's code, by the titles of their columns."""
    for at in range(len(code.rows)):
        row = code.rows.take(slice(at, at + 1))
        cells = {"Mostly on": "".join(data_texts(overview.data(1, row).rows)) or UNKNOWN}
        if waits(overview.result):
            pattern, probed = overview.pattern(row), row_columns(row)
            cells["Pattern"] = "" if pattern == NA else text_of("pattern", pattern)
            cells["Wait"] = duration_text(int(probed["wait_ns"][0]))
            cells["Latency"] = duration_text(int(probed["latency_ns"][0]))
        yield cells | {"Samples": f"{row.total():,}"}


def hot_lines(overview: Overview) -> Iterator[str]:
    """The top source lines with their text, and the top kernel functions if they matter."""
    code = overview.code(_MAX_LINES) if len(overview.rows) else None
    if code and code.shares:
        texts, rows = list(_line_cells(overview, code)), []
        for at, (share, cells) in enumerate(zip(code.shares, texts, strict=True)):
            row = share_cell(share, percentage(share))
            row += _code_cell(overview, code.rows.take(slice(at, at + 1)))
            for title, cell in cells.items():
                row += _name("td", cell, {"Mostly on": "data", "Pattern": "word"}.get(title, "num"))
            rows.append(row)
        yield table("lines", (_share_title(overview), "Code", *texts[0]), rows)
    else:
        yield note("No code has enough samples to be ranked.")
    if kernel := overview.kernel[:_MAX_KERNEL_FUNCTIONS]:
        rows = [
            share_cell(share, percentage(share)) + tag("td", name) + tag("td", activity_of(name))
            for name, share in kernel
        ]
        yield table("kernel", ("Of CPU", "Kernel function", ""), rows)


def hot_data(overview: Overview) -> Iterator[str]:
    """The top members, variables and mappings, and the page sizes."""
    if not len(overview.rows):
        return
    data = overview.data(_MAX_DATA)
    pairs = zip(data.shares, data_texts(data.rows), strict=True)
    if rows := [share_cell(share, percentage(share)) + _name("td", name) for share, name in pairs]:
        yield table("data", (_share_title(overview), "Data"), rows)
    if sizes := page_size_line(overview):
        yield note(f"{sizes}.")


def latencies(event: EventRows) -> str:
    """The distribution of an event's weights, whose `local_weight` is a power of two."""
    buckets, unit = event.top(("local_weight",)), event.event.weight_unit
    columns = (buckets["local_weight"], buckets["samples"], event.shares(buckets))
    rows = []
    for low, samples, share in zip(*(column.tolist() for column in columns), strict=True):
        span = "N/A" if low == NA else f"{weight_text(low, unit)} to {weight_text(2 * low, unit)}"
        cells = tag("td", span) + tag("td", f"{samples:,}", "num")
        rows.append(share_cell(share, f"{share:.1%}") + cells)
    title = "Latency" if unit == "ns" else f"Latency in {unit}"
    return table("latencies", ("Overhead", title, "Samples"), rows)
