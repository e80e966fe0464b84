"""The overview that opens the default report, as text: a headline and a few short lists."""

import re
from dataclasses import replace

from rich.cells import cell_len, set_cell_size

from memtrace.analysis.kernel_activity import activity_of
from memtrace.analysis.overview import (
    DATA_KEYS,
    LEAST_SHARE,
    Overview,
    Ranking,
    leading_event,
    waits,
)
from memtrace.analysis.result import Result
from memtrace.model.samples import NA, Samples
from memtrace.model.text import LABELS, UNKNOWN, printable
from memtrace.render import waiting
from memtrace.render.grid import TextColumn, lay_out
from memtrace.render.values import text_of, weight_text

# In a narrower terminal, the list of code has no "Mostly on" or no "Pattern" column.
_MIN_WIDTH_FOR_DATA, _MIN_WIDTH_FOR_PATTERN = 60, 76
_READABLE_WIDTH = 28  # the width at which a truncated name is still readable
_GENERIC_MAPPING = re.compile(r" in (anon|\[heap\])$")


def headline(result: Result) -> str:
    """One sentence on the waiting or, if that was not measured, on the samples."""
    if result.waiting:
        return waiting.head_lines(result.waiting)[0]
    event, source = leading_event(result), result.info.source
    count = event.rows.total()
    text = f"{count:,} sample{'' if count == 1 else 's'} of {event.event.name}"
    if event.is_weighted and source.weight_is_latency:
        unit = event.event.weight_unit
        mean = weight_text(event.rows.total("weight") / event.rows.total("weighted_samples"), unit)
        text += f", {mean}{'' if unit == 'ns' else f' {unit}'} on average"
    if source.has_probes:
        return f"{text}. Waiting was not measured."
    return f"{text}. Only -e timer measures waiting."


def _data_text(row: dict[str, int]) -> str:
    """Describe a piece of data: what it is, as far as that is known, and where it lives."""
    known = {key: text_of(key, row[key]) for key in DATA_KEYS if row[key] != NA}
    what = known.get("member") or known.get("type")
    if "alloc_site" in known:
        return f"{what or 'blocks'} from {known['alloc_site']}"
    where = known.get("data_sym") or known.get("mapping")
    if what and where:
        return f"{what} in {where}"
    return what or where or UNKNOWN


def data_texts(rows: Samples) -> list[str]:
    """Describe each row of a ranking of data."""
    values = zip(*(rows[key].tolist() for key in DATA_KEYS), strict=True)
    return [_data_text(dict(zip(DATA_KEYS, row, strict=True))) for row in values]


def percentage(share: float) -> str:
    """A share as a whole percentage."""
    return f"{share:.0%}" if share >= LEAST_SHARE else "<1%"


def _lay_out_list(columns: list[TextColumn], width: int | None) -> list[str]:
    """The titles are passed as a row, so that they are never wrapped."""
    return lay_out([replace(c, title="", texts=[c.title, *c.texts]) for c in columns], width)[1]


def _share_column(result: Result, ranking: Ranking) -> TextColumn:
    title = "Of wait" if waits(result) else "Overhead"
    return TextColumn(title, list(map(percentage, ranking.shares)), right=True)


def _code_columns(overview: Overview, code: Ranking, width: int | None) -> list[TextColumn]:
    rows = code.rows
    locations = [
        text_of("dso", file) if line == NA else text_of("app_line", line)
        for line, file in zip(rows["app_line"].tolist(), rows["dso"].tolist(), strict=True)
    ]
    functions = [text_of("app_sym", name) for name in rows["app_sym"].tolist()]
    columns = [
        _share_column(overview.result, code),
        TextColumn("Function", functions, elastic=True),
        TextColumn("Where", locations, elastic=True, keeps_ends=True),
    ]
    each = [rows.take(slice(row, row + 1)) for row in range(len(rows))]
    texts = ["".join(data_texts(overview.data(1, row).rows)) or UNKNOWN for row in each]
    data = TextColumn("Mostly on", texts, elastic=True, keeps_ends=True)
    if (not width or width >= _MIN_WIDTH_FOR_DATA) and set(texts) - {UNKNOWN}:
        columns.append(data)
    patterns = [overview.pattern(row) for row in each] if waits(overview.result) else []
    if (not width or width >= _MIN_WIDTH_FOR_PATTERN) and set(patterns) - {NA}:
        texts = ["" if pattern == NA else text_of("pattern", pattern) for pattern in patterns]
        columns.append(TextColumn("Pattern", texts))
    needed = sum(min(max(c.needed, len(c.title)), _READABLE_WIDTH) + 2 for c in columns) - 2
    if width and needed > width:  # The list of data names the mapping too.
        data.texts = [_GENERIC_MAPPING.sub("", text) for text in data.texts]
    return columns


def _truncated(line: str, width: int | None) -> str:
    return set_cell_size(line, width - 1) + "…" if width and cell_len(line) > width else line


def code_list(overview: Overview, count: int, quoted: int, width: int | None) -> list[str]:
    """A title line and the top `count` pieces of code, the first `quoted` with their text."""
    code = overview.code(count)
    if not len(code.rows):
        return ["No code has enough samples to be ranked."] if len(overview.rows) else []
    title, *rows = _lay_out_list(_code_columns(overview, code, width), width)
    lines, indent = [title], " " * title.find("Funct")
    for rank, (row, line) in enumerate(zip(rows, code.rows["app_line"].tolist(), strict=True)):
        lines.append(row)
        if rank < quoted and line != NA and (text := overview.source_text(LABELS[line])):
            lines.append(_truncated(f"{indent}| {text}", width))
    return lines


def data_list(overview: Overview, count: int, width: int | None) -> list[str]:
    """A title line and the top pieces of data. It is empty if none is known."""
    data = overview.data(count)
    column = TextColumn("Data", data_texts(data.rows), elastic=True, keeps_ends=True)
    columns = [_share_column(overview.result, data), column]
    return _lay_out_list(columns, width) if column.texts else []


def kernel_list(overview: Overview, count: int, width: int | None) -> list[str]:
    """The same for the top kernel functions. It is empty unless the kernel's share is notable."""
    if not (top := overview.kernel[:count]):
        return []
    columns = [
        TextColumn(" Of CPU", [percentage(share) for _, share in top], right=True),
        TextColumn("Kernel function", [printable(name) for name, _ in top], elastic=True),
        TextColumn("", [activity_of(name) for name, _ in top], elastic=True),
    ]
    return _lay_out_list(columns, width)


def page_size_line(overview: Overview) -> str:
    """The share of each page size. It is empty if none is known."""
    sizes = overview.page_sizes()
    if (sizes.rows["page_size"] == NA).all():
        return ""
    pairs = zip(sizes.rows["page_size"].tolist(), map(percentage, sizes.shares), strict=True)
    return "Page sizes: " + ", ".join(f"{text_of('page_size', n)} {share}" for n, share in pairs)
