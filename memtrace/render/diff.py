"""The output of `memtrace diff`, as a table, JSON or CSV."""

import json
from collections.abc import Iterator

from memtrace.analysis.diff import EventDiff, ResultDiff
from memtrace.model.fields import FIELDS, value_of
from memtrace.model.text import printable
from memtrace.render.export import SCHEMA, csv_cell, json_head
from memtrace.render.grid import TextColumn, lay_out
from memtrace.render.heading import accounting_line, comment, source_line
from memtrace.render.values import text_of

_FIGURES = ("before_samples", "after_samples", "before_share", "after_share", "change")


def _records(diff: ResultDiff) -> Iterator[dict[str, object]]:
    for changes in diff.events:
        keys = zip(*(changes.rows[key].tolist() for key in ("other", *diff.keys)), strict=True)
        arrays = (*changes.samples, *changes.shares, changes.shares[1] - changes.shares[0])
        figures = zip(*(array.tolist() for array in arrays), strict=True)
        for (other, *key), numbers in zip(keys, figures, strict=True):
            record: dict[str, object] = {"event": changes.event}
            record |= {k: value_of(k, v) for k, v in zip(diff.keys, key, strict=True)}
            record |= dict(zip(_FIGURES, numbers, strict=True))
            yield record | {"other": True} if other else record


def diff_as_json(diff: ResultDiff) -> Iterator[str]:
    """One JSON document, with each row on its own line."""
    head: dict[str, object] = {"schema": SCHEMA, "keys": diff.keys}
    for name, side in diff.sides.items():
        members = json_head(side.info) | {"accounting": side.accounting.as_json()}
        head[name] = {key: value for key, value in members.items() if key != "schema"}
    yield f'{json.dumps(head)[:-1]}, "rows": ['
    for number, record in enumerate(_records(diff)):
        yield (",\n" if number else "\n") + json.dumps(record)
    yield "\n]}\n"


def diff_as_csv(diff: ResultDiff) -> Iterator[str]:
    """A header and the rows."""
    names = ("event", *diff.keys, *_FIGURES)
    yield ",".join(names) + "\n"
    for record in _records(diff):
        record |= dict.fromkeys(diff.keys if "other" in record else (), "(other)")
        yield ",".join(csv_cell(record[name]) for name in names) + "\n"


def _table(diff: ResultDiff, changes: EventDiff, top: int, width: int | None) -> Iterator[str]:
    chosen = slice(top or None)
    rows, (old, new) = changes.rows.take(chosen), changes.shares[:, chosen]
    columns = [
        TextColumn("Before", [f"{share:.2%}" for share in old], right=True),
        TextColumn("After", [f"{share:.2%}" for share in new], right=True),
        TextColumn("Change", [f"{100 * change:+.2f}" for change in new - old], right=True),
        TextColumn("Samples", [f"{a} -> {b}" for a, b in changes.samples[:, chosen].T], right=True),
    ]
    for key in diff.keys:
        pairs = zip(rows[key].tolist(), rows["other"].tolist(), strict=True)
        texts = ["(other)" if other else text_of(key, value) for value, other in pairs]
        columns.append(TextColumn(FIELDS[key].title, texts, elastic=FIELDS[key].kind.is_name))
    for lines in lay_out(columns, width):
        yield from lines
    if hidden := len(changes.rows) - len(rows):
        yield f"# {hidden:,} smaller moves are left out; --top 0 shows all"


def diff_as_text(diff: ResultDiff, top: int, width: int | None) -> Iterator[str]:
    """A table for each event."""
    yield from comment(source_line(diff.sides["before"].info), width)
    for name, side in diff.sides.items():
        yield from comment(f"{name.title()}: {accounting_line(side.accounting)}", width)
    for changes in diff.events:
        basis = "weight" if changes.basis == "weight" else "event count"
        yield f"# Event '{printable(changes.event)}': shares of its {basis}; change in points."
        yield from ("", *_table(diff, changes, top, width), "")
