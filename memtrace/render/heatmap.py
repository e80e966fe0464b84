"""Drawing the heat map in a terminal, with shaded characters."""

import itertools
from collections.abc import Iterator

import numpy as np

from memtrace.analysis.heatmap.bands import Band
from memtrace.model.samples import Floats
from memtrace.model.units import format_count, format_duration, format_size
from memtrace.render.shades import bounds, levels
from memtrace.render.values import text_of

_MIN_TICK_SPACING = 9  # the fewest columns between two ticks of the time axis


def band_label(band: Band) -> str:
    """Describe what a band shows, escaped for a terminal."""
    if not (subject := band.subject):
        return "(other)"
    if subject.node is not None:
        return f"node {text_of('node', subject.node)}"
    pids = subject.pids
    what = text_of("mapping", subject.mapping) + (" by offset" if subject.is_by_offset else "")
    who = f"pid {text_of('pid', pids[0])}" if len(pids) == 1 else f"{len(pids)} processes"
    others = " and others" if subject.has_other_comms else ""
    return f"{what}, {who} ({text_of('process_comm', subject.comm)}{others})"


def _merge_slices(counts: Floats, slices_per_column: int) -> Floats:
    return np.add.reduceat(counts, np.arange(0, counts.shape[1], slices_per_column), axis=1)


def time_axis(columns: int, column_ns: float) -> tuple[str, str]:
    """A ruler and its labels, for columns of `column_ns` nanoseconds. Ticks are at round times."""
    steps = (digit * 10**power for power in itertools.count() for digit in (1, 2, 5))
    step = next(step for step in steps if step >= _MIN_TICK_SPACING * column_ns)
    ruler, labels = ["-"] * columns, ""
    for time in range(0, round(columns * column_ns), step):
        column, text = int(time / column_ns), format_duration(time) if time else "0"
        ruler[column] = "+"
        if column + len(text) <= columns + 1:
            labels = labels.ljust(column) + text
    return "".join(ruler), labels


def draw(bands: list[Band], step: int, width: int, shades: str) -> Iterator[str]:
    """Yield the map's lines. Addresses increase downwards, and time to the right."""
    margin = max(len(hex((band.start or 0) + band.row_size * len(band.counts))) for band in bands)
    room, slices = max(width - margin - 3, 10), bands[0].counts.shape[1]
    slices_per_column, repeat = -(-slices // room), max(room // slices, 1)
    amounts = np.concatenate([_merge_slices(band.counts, slices_per_column) for band in bands])
    lines = iter(np.repeat(levels(amounts), repeat, axis=1).tolist())
    for band in bands:
        scale = f", {format_size(band.row_size)} a row" if band.start is not None else ""
        yield f"{band_label(band)}: {band.counts.sum() / amounts.sum():.1%}{scale}"
        for row in range(len(band.counts)):
            address = "" if band.start is None else hex(band.start + row * band.row_size)
            yield f"{address:>{margin}} |{''.join(shades[level] for level in next(lines))}|"
    for line in time_axis(amounts.shape[1] * repeat, slices_per_column * step / repeat):
        yield " " * (margin + 2) + line
    tops = [*bounds(amounts).tolist(), amounts.max()]
    legend = [
        f"[{shade}] up to {format_count(int(top))}"
        for shade, below, top in zip(shades[1:], [0, *tops], tops, strict=False)
        if int(top) > below
    ]
    yield f"Samples in {format_duration(slices_per_column * step)}: {'  '.join(legend)}"
