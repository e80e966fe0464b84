"""The output of `memtrace diff`, as text, JSON or CSV."""

import json
import textwrap
from collections.abc import Iterator

from memtrace.analysis.diff import EventDiff, ResultDiff, WaitChange, wait_ns
from memtrace.analysis.moved_lines import LINE_KEYS
from memtrace.model.fields import FIELDS, value_of
from memtrace.model.text import printable
from memtrace.model.units import format_duration
from memtrace.model.waiting import NOTABLE_KERNEL_SHARE
from memtrace.render import waiting
from memtrace.render.export import SCHEMA, csv_cell, json_head
from memtrace.render.grid import TextColumn, lay_out
from memtrace.render.heading import accounting_line, comment, source_line
from memtrace.render.values import text_of

_FIGURES = ("before_samples", "after_samples", "before_share", "after_share", "change")
_WAITS = ("before_wait_ns", "after_wait_ns")


def _records(diff: ResultDiff) -> Iterator[dict[str, object]]:
    for changes in diff.events:
        keys = zip(*(changes.rows[key].tolist() for key in ("other", *diff.keys)), strict=True)
        arrays = [*changes.samples, *changes.shares, changes.shares[1] - changes.shares[0]]
        arrays += [] if changes.wait_ns is None else list(changes.wait_ns)
        figures = zip(*(array.tolist() for array in arrays), strict=True)
        for (other, *key), numbers in zip(keys, figures, strict=True):
            record: dict[str, object] = {"event": changes.event}
            record |= {k: value_of(k, v) for k, v in zip(diff.keys, key, strict=True)}
            record |= dict.fromkeys((*_FIGURES, *_WAITS))
            record |= dict(zip((*_FIGURES, *_WAITS), numbers, strict=False))
            record |= {n: None for n, has in zip(_WAITS, diff.has_waits, strict=True) if not has}
            for name, value in zip(diff.keys, key, strict=True):
                if name in LINE_KEYS and value in diff.former_lines:
                    record[f"before_{name}"] = value_of(name, diff.former_lines[value])
            yield record | {"other": True} if other else record


def _change_as_json(change: WaitChange | None) -> dict[str, object] | None:
    if not change or not (change.is_measured or change.is_significant):
        return None
    amounts = {"wait_ns": round(change.change_ns), "error_ns": round(change.error_ns)}
    return {**amounts, "significant": change.is_significant}


def diff_as_json(diff: ResultDiff) -> Iterator[str]:
    """One JSON document, with each row on its own line."""
    head: dict[str, object] = {"schema": SCHEMA, "keys": diff.keys}
    for name, side in diff.sides.items():
        members = json_head(side.info) | {
            "cpu_ns": side.waiting and side.waiting.cpu_ns,
            "wait_ns": side.waiting and wait_ns(side.waiting),
            "memory": waiting.as_json(side.waiting),
            "accounting": side.accounting.as_json(),
        }
        head[name] = {key: value for key, value in members.items() if key != "schema"}
    head["change"] = _change_as_json(diff.waiting)
    yield f'{json.dumps(head)[:-1]}, "rows": ['
    for number, record in enumerate(_records(diff)):
        yield (",\n" if number else "\n") + json.dumps(record)
    yield "\n]}\n"


def diff_as_csv(diff: ResultDiff) -> Iterator[str]:
    """A header and the rows."""
    names = ("event", *diff.keys, *_FIGURES, *(_WAITS if diff.waiting else ()))
    yield ",".join(names) + "\n"
    for record in _records(diff):
        record |= dict.fromkeys(diff.keys if "other" in record else (), "(other)")
        yield ",".join(csv_cell(record[name]) for name in names) + "\n"


def _signed(nanoseconds: float) -> str:
    return ("-" if nanoseconds < 0 else "+") + format_duration(abs(nanoseconds))


def verdict(change: WaitChange) -> str:
    """Say how the waiting changed, and whether that is more than the error."""
    if not (change.is_measured or change.is_significant):
        return "Cannot tell whether the waiting changed: a run has too few samples or probes."
    error = f"±{format_duration(change.error_ns)}"
    if not change.is_significant:
        amount = _signed(change.change_ns)
        return f"No clear change in waiting: {amount} is within the error of {error}."
    amount = format_duration(abs(change.change_ns))
    direction = "longer" if change.change_ns > 0 else "less"
    return f"Waits for memory {amount} {direction}, which is more than the error of {error}."


def _totals(change: WaitChange) -> list[str]:
    """A small table of both runs' CPU time, and of its parts."""
    sides = (change.before, change.after)
    old, new = (side.cpu_ns for side in sides)
    ratio = f"{new / old:.2f}x" if old else ""
    rows = [["CPU time", format_duration(old), format_duration(new), _signed(new - old), ratio]]
    waits = ["N/A" if ns is None else format_duration(ns) for ns in map(wait_ns, sides)]
    rows.append(["Waiting", *waits, _signed(change.change_ns) if change.is_measured else "", ""])
    rows.append(["  of CPU time", *map(waiting.share_text, sides), "", ""])
    kernel = [side.kernel_share * side.cpu_ns for side in sides if side.kernel_share is not None]
    if len(kernel) == 2 and max(side.kernel_share or 0 for side in sides) > NOTABLE_KERNEL_SHARE:
        times = map(format_duration, kernel)
        rows.append(["In the kernel", *times, _signed(kernel[1] - kernel[0]), ""])
    titles = ("", "Before", "After", "Change", "")
    columns = [TextColumn(t, [row[at] for row in rows], at > 0) for at, t in enumerate(titles)]
    return [line for lines in lay_out(columns, None) for line in lines]


def _figure_columns(diff: ResultDiff, changes: EventDiff, chosen: slice) -> list[TextColumn]:
    if changes.wait_ns is None:
        old, new = changes.shares[:, chosen]
        texts = {
            "Before": [f"{share:.2%}" for share in old],
            "After": [f"{share:.2%}" for share in new],
            "Change": [f"{100 * change:+.2f}" for change in new - old],
        }
    else:
        before, after = changes.wait_ns[:, chosen]
        texts = {
            "Before": list(map(format_duration, before.tolist())),
            "After": list(map(format_duration, after.tolist())),
            "Change": list(map(_signed, (after - before).tolist())),
        }
        for title, is_known in zip(("Before", "After"), diff.has_waits, strict=True):
            if not is_known:
                texts[title] = texts["Change"] = ["N/A"] * len(before)
    texts["Samples"] = [f"{a} -> {b}" for a, b in changes.samples[:, chosen].T]
    return [TextColumn(title, cells, right=True) for title, cells in texts.items()]


def _key_text(diff: ResultDiff, key: str, value: int) -> str:
    if key in LINE_KEYS and value in diff.former_lines:
        former = text_of(key, diff.former_lines[value]).rpartition(":")[2]
        return f"{text_of(key, value)} (was {former})"
    return text_of(key, value)


def _table(diff: ResultDiff, changes: EventDiff, top: int, width: int | None) -> Iterator[str]:
    chosen = slice(top or None)
    rows, columns = changes.rows.take(chosen), _figure_columns(diff, changes, chosen)
    for key in diff.keys:
        pairs = zip(rows[key].tolist(), rows["other"].tolist(), strict=True)
        texts = ["(other)" if other else _key_text(diff, key, value) for value, other in pairs]
        columns.append(TextColumn(FIELDS[key].title, texts, elastic=FIELDS[key].kind.is_name))
    for lines in lay_out(columns, width):
        yield from lines
    if hidden := len(changes.rows) - len(rows):
        yield f"# {hidden:,} smaller moves are left out; --top 0 shows all"


def diff_as_text(diff: ResultDiff, top: int, width: int | None) -> Iterator[str]:
    """The verdict and the totals, if both runs have probes, and then a table for each event."""
    if diff.waiting:
        sentence = verdict(diff.waiting)
        if diff.paging_increase_ns > NOTABLE_KERNEL_SHARE * diff.waiting.before.cpu_ns:
            amount = format_duration(diff.paging_increase_ns)
            sentence += f" The kernel spends at least {amount} longer on page faults and paging."
        yield from textwrap.wrap(sentence, width) if width else [sentence]
        yield from ("", *_totals(diff.waiting), "")
    else:
        yield from comment(source_line(diff.sides["before"].info), width)
    for name, side in diff.sides.items():
        yield from comment(f"{name.title()}: {accounting_line(side.accounting)}", width)
    for changes in diff.events:
        if diff.waiting:
            yield "# Time spent waiting, as estimated from probes; the largest change first."
        else:
            basis = "weight" if changes.basis == "weight" else "event count"
            yield f"# Event '{printable(changes.event)}': shares of its {basis}; change in points."
        yield from ("", *_table(diff, changes, top, width), "")
