"""The overview that opens a report on a terminal, as text: a headline and two short lists."""

from dataclasses import replace

from memtrace.analysis.overview import DATA_KEYS, LEAST_SHARE, Answer, Ranking, leading_event, waits
from memtrace.analysis.result import Result
from memtrace.model.samples import NA, Samples
from memtrace.model.text import UNKNOWN
from memtrace.render import waiting
from memtrace.render.grid import TextColumn, lay_out
from memtrace.render.values import text_of, weight_text

_MIN_WIDTH_FOR_DATA = 60  # In a narrower terminal, the list of code has no "Mostly on" column.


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


def _data_texts(rows: Samples) -> list[str]:
    values = zip(*(rows[key].tolist() for key in DATA_KEYS), strict=True)
    return [_data_text(dict(zip(DATA_KEYS, row, strict=True))) for row in values]


def _percentages(ranking: Ranking) -> list[str]:
    return [f"{share:.0%}" if share >= LEAST_SHARE else "<1%" for share in ranking.shares]


def _list_lines(
    result: Result, ranking: Ranking, columns: list[TextColumn], width: int
) -> list[str]:
    """Lay out a ranking. The titles are passed as a row, so that they are never wrapped."""
    title = "Of wait" if waits(result) else "Overhead"
    columns = [TextColumn(title, _percentages(ranking), right=True), *columns]
    return lay_out([replace(c, title="", texts=[c.title, *c.texts]) for c in columns], width)[1]


def code_list(overview: Answer, count: int, width: int) -> list[str]:
    """A title line, and a line for each of the top `count` pieces of code."""
    code = overview.code(count)
    rows = code.rows
    functions = [text_of("sym", name) for name in rows["sym"].tolist()]
    locations = [
        text_of("dso", file) if line == NA else text_of("srcline", line)
        for line, file in zip(rows["srcline"].tolist(), rows["dso"].tolist(), strict=True)
    ]
    columns = [
        TextColumn("Function", functions, elastic=True),
        TextColumn("Where", locations, elastic=True),
    ]
    top_data = (overview.data(1, rows.take(slice(row, row + 1))) for row in range(len(rows)))
    data = ["".join(_data_texts(ranking.rows)) or UNKNOWN for ranking in top_data]
    if width >= _MIN_WIDTH_FOR_DATA and set(data) - {UNKNOWN}:
        columns.append(TextColumn("Mostly on", data, elastic=True))
    return _list_lines(overview.result, code, columns, width)


def data_list(overview: Answer, count: int, width: int) -> list[str]:
    """The same for the top pieces of data. It is empty if none is known."""
    data = overview.data(count)
    column = TextColumn("Data", _data_texts(data.rows), elastic=True)
    return _list_lines(overview.result, data, [column], width) if column.texts else []


def page_size_line(overview: Answer) -> str:
    """The share of each page size. It is empty if none is known."""
    sizes = overview.page_sizes()
    if (sizes.rows["page_size"] == NA).all():
        return ""
    pairs = zip(sizes.rows["page_size"].tolist(), _percentages(sizes), strict=True)
    return "Page sizes: " + ", ".join(f"{text_of('page_size', n)} {share}" for n, share in pairs)
