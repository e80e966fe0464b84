"""Drawing the parts of memtop's screen: the header, tables and the heat map of physical memory.

Strings are always given to rich as `Text`, so a name from a target is never parsed as markup.
"""

import time
from collections.abc import Iterator

import numpy as np
from rich.text import Text

from memtrace.live.frames import MemtopFrame
from memtrace.live.intervals import block_size
from memtrace.live.views import ColumnSpec, ViewRow, ViewScope, ViewTable
from memtrace.model.machine.topology import Topology
from memtrace.model.samples import NA
from memtrace.model.sources import Source
from memtrace.model.text import printable
from memtrace.model.units import format_count, format_size
from memtrace.render.grid import TextColumn, lay_out
from memtrace.render.heading import accounting_line
from memtrace.render.shades import SHADES, levels
from memtrace.render.shorten import shortened

_COLOURS = ("bright_black", "blue", "cyan", "yellow", "red")
_NAME_WIDTH = 15  # the room that is set aside for a name that may be truncated


def header(frame: MemtopFrame, source: Source, target: str, is_batch: bool) -> list[Text]:
    """The top lines: the source, the sample rate, lost samples and memtop's own CPU use."""
    clock = time.strftime("%H:%M:%S", time.localtime(frame.clock))
    what = f"source {source.name} (shares of {source.shares_of})"
    lines = [Text.assemble(("memtop", "bold"), f" {clock}  {what}  {printable(target)}")]
    if not frame.window:
        return [*lines, Text("waiting for the first interval")]
    latest, total = frame.window[-1], frame.total
    losses = f"lost {latest.accounting.total_lost:,} ({total.total_lost:,} in all)"
    if total.throttled:
        losses += f", throttled {total.throttled:,}"
    if total.lost_records:
        losses += f", records {total.lost_records:,}"
    is_lossy = total.total_lost or total.throttled or total.lost_records
    lines.append(
        Text.assemble(
            (f"{format_count(latest.accounting.counted / latest.seconds)} samples/s", "bold"),
            f" ({total.counted:,} in all)  ",
            (losses, "bold red" if is_lossy else ""),
            f"  own CPU {latest.own_cpu:.1%}",
        )
    )
    if is_batch:
        lines.append(Text(f"In {latest.seconds:.2f}s: {accounting_line(latest.accounting)}"))
    return lines


def _cells(column: ColumnSpec, rows: list[ViewRow], width: int | None) -> list[str]:
    """A column's texts. Long template arguments are not worth the loss of other columns."""
    texts = [column.cell(row) for row in rows]
    return [shortened(text, width // 3) for text in texts] if width and column.is_whole else texts


def columns_that_fit(
    table: ViewTable, rows: list[ViewRow], width: int | None, keep: ColumnSpec | None
) -> list[ColumnSpec]:
    """The columns that fit in `width`. `keep` and those with a drop order of 0 always stay."""
    columns = list(table.columns)
    widths = {c: max([len(c.title), *map(len, _cells(c, rows, width))]) for c in columns}
    for column, needed in widths.items():
        if column.is_text and not column.is_whole:
            widths[column] = _NAME_WIDTH
        else:
            widths[column] = max(needed, 4)
    for column in sorted(columns, key=lambda column: column.drop_order)[::-1]:
        is_too_wide = width and sum(widths[c] + 1 for c in columns) > width
        if is_too_wide and column.drop_order and column != keep:
            columns.remove(column)
    return columns


def table_lines(
    table: ViewTable,
    rows: list[ViewRow],
    width: int | None,
    sort: ColumnSpec | None = None,
    selected: ViewRow | None = None,
) -> list[Text]:
    """A line of titles, in which the sort column is marked, and a line for each of `rows`."""
    columns = columns_that_fit(table, rows, width and width - 2, sort)
    has_room = any(column.drop_order and column != sort for column in columns)
    cells = [
        TextColumn(
            f"{c.title}*" if c == sort else c.title,
            _cells(c, rows, width and width - 2),
            not c.is_text,
            elastic=c.is_text and not (c.is_whole and has_room),
            keeps_ends=c.is_whole,
        )
        for c in columns
    ]
    titles, lines = lay_out(cells, width and width - 1)
    drawn = [Text(f" {titles[0]}".ljust(width or 0), "reverse")]
    for row, line in zip(rows, lines, strict=True):
        style = "bold on blue" if row is selected else "dim" if row.get("has_exited") else ""
        text = Text(f"{'>' if row is selected else ' '}{line}", style)
        if row is selected:
            text.pad_right(max((width or 0) - text.cell_len, 0))
        drawn.append(text)
    return drawn


def node_heat_maps(scope: ViewScope, topology: Topology, width: int) -> Iterator[Text]:
    """A label and a one-line heat map for the physical memory of each NUMA node.

    A line runs from the node's lowest address to its highest, and leaves out the holes.
    """
    rows = scope.rows_of("physical")
    heat, labels = [], []
    for node in sorted({node for _, _, node in topology.memory}):
        starts, ends = np.array([r[:2] for r in topology.memory if r[2] == node], np.uint64).T
        on_node = rows.take((rows["node"] == node) & (rows["block"] != NA))
        index = np.maximum(np.searchsorted(starts, on_node["block"], side="right") - 1, 0)
        bytes_before = np.concatenate([[0], np.cumsum(ends - starts)])
        offsets = bytes_before[index] + np.maximum(on_node["block"], starts[index]) - starts[index]
        heat.append(
            np.histogram(offsets, width, (0, bytes_before[-1]), weights=on_node["period"])[0]
        )
        labels.append(
            f"node {node}: {on_node.total('period') / scope.total_period:.1%}, "
            f"{int(starts[0]):#x} to {int(ends[-1]):#x}, "
            f"{format_size(int(bytes_before[-1]) // width)} a cell"
        )
    labels[-1:] = [f"{last}; rows are {format_size(block_size(topology))}" for last in labels[-1:]]
    for text, cells in zip(labels, levels(np.array(heat, float)).tolist(), strict=True):
        yield Text(text)
        yield Text.assemble(*((SHADES[level], _COLOURS[level]) for level in cells))
