"""The top lists that precede the report's table, as text."""

from memtrace.analysis.summary import TopLists
from memtrace.model.stream import Info
from memtrace.render.grid import TextColumn, lay_out
from memtrace.render.values import text_of

_ROWS_PER_LIST = 5


def summary_lines(summary: TopLists, info: Info, width: int | None) -> dict[str, list[str]]:
    """The lines of all the lists, by event name."""
    lines: dict[str, list[str]] = {}
    for title, keys, event in summary.lists(info):
        rows = event.top(keys, _ROWS_PER_LIST)
        rows = rows.take(rows["other"] == 0)
        columns = [
            TextColumn("", [f"{share:8.2%}" for share in event.shares(rows).tolist()], right=True),
            TextColumn("", [f"{count:7}" for count in rows["samples"].tolist()], right=True),
        ]
        for key in keys:
            texts = [text_of(key, value) for value in rows[key].tolist()]
            columns.append(TextColumn("", texts, elastic=True))
        count = f" ({len(rows)} of {len(event.rows):,})" if len(event.rows) > len(rows) else ""
        body = lay_out(columns, width)[1]
        lines.setdefault(event.event.name, []).extend([title + count, *body, ""])
    return lines
