"""The working set as a section of the HTML page: an SVG plot and the table."""

from collections.abc import Iterator
from html import escape

from memtrace.analysis.wss.working_set import WorkingSet
from memtrace.model.machine.caches import Caches
from memtrace.model.sources import Source
from memtrace.model.units import format_size
from memtrace.render.html.markup import note
from memtrace.render.wss.text import (
    LogAxis,
    approximate_size,
    caches_text,
    explanation,
    headline,
    landmarks,
    point_text,
    table_rows,
)

_LEFT, _HEIGHT, _LINE_HEIGHT, _CHAR_WIDTH = 48, 220, 15, 7.5  # in SVG user units
_WIDTHS = {"wide": 1040, "narrow": 300}  # The style sheet shows the plot that fits the window.
_TICK_SPACING = 60


def _label_lines(labels: list[tuple[float, str]]) -> list[int]:
    """For each label, the first line above the plot on which it touches no other."""
    ends: list[float] = []
    lines = []
    for x, text in labels:
        half = len(text) * _CHAR_WIDTH / 2
        line = next((at for at, end in enumerate(ends) if end < x - half - _CHAR_WIDTH), len(ends))
        ends[line : line + 1] = [x + half]
        lines.append(line)
    return lines


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(text)}</text>'


def _plot(result: WorkingSet, caches: Caches, layout: str) -> Iterator[str]:
    marks, width = landmarks(result, caches), _WIDTHS[layout]
    axis = LogAxis.of(result.curve, marks)

    def x(size: int) -> float:
        return round(_LEFT + max(axis.position(size), 0) * width, 1)

    def y(share: float) -> float:
        return round(_HEIGHT * (1 - share), 1)

    labels = [(x(size), f"{name}: {approximate_size(size)}") for name, size in marks.items()]
    lines = _label_lines(labels)
    top = _LINE_HEIGHT * (max(lines, default=0) + 1) + 6
    box = f"0 {-top} {_LEFT + width + 48} {top + _HEIGHT + 24}"
    yield f'<svg class="curve {layout}" role="img" viewBox="{box}">'
    yield "<title>The share of the time at accesses against the bytes that take it</title>"
    for share in (0, 0.25, 0.5, 0.75, 1):
        yield f'<path class="grid" d="M{_LEFT} {y(share)}h{width}"/>'
        yield _text(_LEFT - 6, y(share) + 4, f"{share:.0%}", "end")
    for size in axis.ticks(width // _TICK_SPACING):
        yield f'<path class="grid" d="M{x(size)} 0v{_HEIGHT + 4}"/>'
        yield _text(x(size), _HEIGHT + 18, format_size(size))
    for (at, text), line in zip(labels, lines, strict=True):
        yield f'<path class="mark" d="M{at} 0V{_HEIGHT}"/>'
        yield _text(at, -_LINE_HEIGHT * line - 7, text)
    known = [
        (p.share, p.bytes, p.low, p.high) for p in result.curve if p.bytes and p.low and p.high
    ]
    middles, lows, highs = (
        [f"{x(int(point[at]))},{y(point[0])}" for point in known] for at in (1, 2, 3)
    )
    yield f'<polygon points="{" ".join(lows + highs[::-1])}"/>'
    yield f'<polyline points="{" ".join(middles)}"/>'
    for point in result.curve:
        tip = f"<title>{point.share:.0%}: {escape(point_text(point))}</title>"
        kind = "told" if point.bytes else "untold"
        centre = f'cx="{x(point.bytes or point.at_least)}" cy="{y(point.share)}"'
        yield f'<circle class="{kind}" {centre} r="4">{tip}</circle>'
    yield "</svg>"


def section(result: WorkingSet, source: Source, caches: Caches) -> Iterator[str]:
    """The HTML that follows the section's heading."""
    yield f"<p>{escape(headline(result, source))}</p>"
    if not result.samples or result.is_mostly_unplaced:
        return
    for layout in _WIDTHS:
        yield from _plot(result, caches, layout)
    titles, rows = table_rows(result)
    yield '<div class="scrolls"><table class="curves">'
    for tag, cells in (("th", titles), *(("td", row) for row in rows)):
        yield f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"
    legend = "A hollow point is only a lower bound."
    texts = (caches_text(caches), *explanation(result), legend)
    yield f"</table></div>{note(' '.join(texts))}"
