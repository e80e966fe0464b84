"""Formats the working set for a terminal: a headline, a table and a plot.

The HTML page uses the same sentences and the same axis.
"""

import math
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass

from memtrace.analysis.wss.working_set import MAIN_SHARES, CurvePoint, MappingCurve, WorkingSet
from memtrace.model.machine.caches import Caches
from memtrace.model.sources import Source
from memtrace.model.text import UNKNOWN, printable
from memtrace.model.units import format_size
from memtrace.render.grid import TextColumn, lay_out
from memtrace.render.heading import comment

_MARGIN = 5  # columns at the left of the plot, for the share
_MAX_PLOT_WIDTH = 100


def approximate_size(size: int) -> str:
    """Format an estimated size with two or three significant digits."""
    power = min(max(size.bit_length() - 1, 0) // 10, 4)
    amount = size / 1024**power
    return f"{round(amount, 1 if amount < 10 else 0):g}{'BKMGT'[power]}"


def point_text(point: CurvePoint) -> str:
    """Format an estimate with its interval, or N/A with the lower bound that is still known."""
    if point.bytes is None or point.low is None or point.high is None:
        return f"N/A (>{approximate_size(point.at_least)})" if point.at_least else "N/A"
    size, low, high = map(approximate_size, (point.bytes, point.low, point.high))
    return f"{size} ({low}-{high})"


def main_points(curve: list[CurvePoint]) -> list[CurvePoint]:
    """The points that tables show."""
    return [point for point in curve if point.share in MAIN_SHARES]


def size_text(size: int | None) -> str:
    """Format a measured size, which may be unknown."""
    return "N/A" if size is None else approximate_size(size)


def mapping_name(mapping: MappingCurve) -> str:
    """A short name for a mapping, escaped for a terminal."""
    name = printable((mapping.name or UNKNOWN).rpartition("/")[2])
    if len(mapping.pids) > 1:
        return f"{name} ({len(mapping.pids)} processes)"
    if mapping.start is not None and name.startswith("anon "):  # A process has many of these.
        return f"{name} {mapping.start:#x}"
    return name


def shares_of(source: Source) -> str:
    """The words for the quantity that the curve's shares divide up."""
    return "the time at accesses" if source.name else "the samples"


def headline(result: WorkingSet, source: Source) -> str:
    """The result in one sentence."""
    known = [point for point in main_points(result.curve) if point.bytes and point.share <= 0.9]
    if result.is_mostly_unplaced:
        share = result.unplaced / (result.unplaced + result.samples)
        return f"These samples cannot tell the working set: {share:.0%} of them have no address."
    if not known:
        return "These samples cannot tell the working set."
    resident = f", of {approximate_size(result.resident)} resident" if result.resident else ""
    return (
        f"{known[-1].share:.0%} of {shares_of(source)} goes to {point_text(known[-1])}{resident}."
    )


def explanation(result: WorkingSet) -> list[str]:
    """Sentences that say how to read the figures."""
    texts = [
        f"Estimated from how often {result.sampled_pages:,} sampled pages of "
        f"{format_size(result.granularity)} repeat and how they cluster, with 95% intervals. "
        "A page with no sample is not taken to be cold."
    ]
    if result.unplaced:
        share = result.unplaced / (result.unplaced + result.samples)
        texts.append(
            f"{result.unplaced:,} samples ({share:.1%}) have no address, and are left out."
        )
    if any(point.bytes is None for point in main_points(result.curve)):
        texts.append("N/A: too few pages repeat to tell; sample for longer, or faster (--freq).")
    return texts


def landmarks(result: WorkingSet, caches: Caches) -> dict[str, int]:
    """The sizes to compare the curve with, smallest first."""
    marks = caches.sizes | {f"TLB {format_size(k)}": v for k, v in caches.tlb_reach.items()}
    marks |= {"resident": result.resident} if result.resident else {}
    return dict(sorted(marks.items(), key=lambda mark: mark[1]))


def caches_text(caches: Caches) -> str:
    """The cache sizes and the TLB reach of the machine that was sampled."""
    sizes = ", ".join(f"{name} {format_size(size)}" for name, size in caches.sizes.items())
    reach = ", ".join(
        f"{format_size(amount)} on {format_size(size)} pages"
        for size, amount in caches.tlb_reach.items()
    )
    return f"Caches: {sizes or 'N/A'}. TLB reach: {reach or 'N/A'}."


@dataclass(frozen=True)
class LogAxis:
    """A logarithmic axis of sizes, from one power of 4 to another."""

    first: int  # the exponents of 4
    last: int

    @classmethod
    def of(cls, curve: list[CurvePoint], marks: dict[str, int]) -> "LogAxis":
        """The smallest axis that holds the curve and the landmarks."""
        sizes = [size for point in curve for size in (point.at_least, point.high) if size]
        powers = [math.log2(size) / 2 for size in (*sizes, *marks.values())]
        return cls(math.floor(min(powers)), math.floor(max(powers)) + 1)

    def position(self, size: int) -> float:
        """Where a size lies on the axis, from 0 to 1."""
        return (math.log2(max(size, 1)) / 2 - self.first) / (self.last - self.first)

    def ticks(self, most: int) -> list[int]:
        """At most `most` round sizes to label."""
        powers = range(self.first, self.last + 1)
        return [4**power for power in powers[:: -(-len(powers) // max(most, 1))]]


def _label_lines(labels: list[tuple[int, str]], width: int) -> list[str]:
    """Put each text at its column, on the first line where it touches no other."""
    lines: list[str] = []
    for column, text in labels:
        if column + len(text) > width:  # Write it to the left of its mark.
            column, text = column + 1 - len(text), text[1:] + text[0]
        free = next((at for at, line in enumerate(lines) if len(line) < column), len(lines))
        lines += [""] * (free == len(lines))
        lines[free] = lines[free].ljust(column) + text
    return lines


def plot(result: WorkingSet, caches: Caches, width: int) -> Iterator[str]:
    """Draw a line for each share, with * at its size and - along its interval."""
    marks = landmarks(result, caches)
    axis, columns = (
        LogAxis.of(result.curve, marks),
        max(min(width, _MAX_PLOT_WIDTH) - _MARGIN - 6, 20),
    )

    def column(size: int) -> int:
        return max(round(axis.position(size) * (columns - 1)), 0)

    for point in reversed(result.curve):
        cells = [" "] * columns
        for size in marks.values():
            cells[column(size)] = ":"
        if point.bytes and point.low and point.high:
            for at in range(column(point.low), column(point.high) + 1):
                cells[at] = "-"
            cells[column(point.bytes)] = "*"
        else:
            cells[column(point.at_least)] = ">"
        yield f"{point.share:{_MARGIN - 1}.0%} |{''.join(cells)}".rstrip()
    ticks = {column(size): format_size(size) for size in axis.ticks(columns // 6)}
    yield " " * _MARGIN + "+" + "".join("+" if at in ticks else "-" for at in range(columns))
    pointers = [(column(size), f"^{name}") for name, size in marks.items()]
    for labels in (list(ticks.items()), pointers):
        for line in _label_lines(labels, columns + 5):
            yield " " * (_MARGIN + 1) + line


def table_rows(result: WorkingSet) -> tuple[list[str], list[list[str]]]:
    """The column titles, and a row of cells for the target and for each mapping."""
    titles = ["Time", "Resident", *(f"{share:.0%}" for share in MAIN_SHARES), "Memory"]
    rows = [(1.0, result.resident, result.curve, "(all)")]
    rows += [
        (each.share, each.resident, each.curve, mapping_name(each)) for each in result.mappings
    ]
    return titles, [
        [f"{share:.1%}", size_text(resident), *map(point_text, main_points(curve)), name]
        for share, resident, curve, name in rows
    ]


def _table(result: WorkingSet, width: int | None) -> list[str]:
    """Lay out the table. If it is too wide, only the 90% point keeps its interval."""
    titles, rows = table_rows(result)
    needed = sum(max(map(len, cells)) + 2 for cells in zip(titles, *rows, strict=True))
    if width and needed > width:
        for row in rows:
            row[2], row[4] = (cell.partition(" ")[0] for cell in (row[2], row[4]))
    columns = [
        TextColumn(title, list(cells), right=title in titles[:2], elastic=title == titles[-1])
        for title, *cells in zip(titles, *rows, strict=True)
    ]
    head, lines = lay_out(columns, width)
    return [*head, *lines]


def as_text(result: WorkingSet, source: Source, caches: Caches, width: int | None) -> Iterator[str]:
    """The whole report: the headline, the table, the plot and the explanation."""
    yield from textwrap.wrap(headline(result, source), width or _MAX_PLOT_WIDTH)
    if not result.samples or result.is_mostly_unplaced:
        return
    yield from ("", *_table(result, width), "", *plot(result, caches, width or 80), "")
    legend = "In the plot, * is the estimate, - its interval, and > a size that N/A is above."
    for text in (caches_text(caches), " ".join([*explanation(result), legend])):
        yield from comment(text, width)
