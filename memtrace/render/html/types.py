"""The types' part of the HTML page."""

from collections.abc import Iterable, Iterator
from html import escape

from memtrace.analysis.types import TypeProfile
from memtrace.model.stream import Info
from memtrace.model.text import printable
from memtrace.render.types import text

STYLE = """
.types pre { margin: 4px 0 12px; font-size: 13px; }
.types summary { cursor: pointer; }
.types .warm { background: #fff3d6; }
.types .hot { background: #ffd8a8; }
"""
_TOP, _OPEN = 10, 3  # types that are listed, and those of them that start unfolded
_WIDTH = 130
_HOT = 0.2  # of its type's overhead, for a member to be marked as hot


def _pre(lines: Iterable[str]) -> str:
    return "<pre>" + "\n".join(lines) + "</pre>"


def _marked(line: text.Line, whole: float) -> str:
    if not line.share:
        return escape(line.text)
    heat = "hot" if line.share >= _HOT * whole else "warm"
    return f'<span class="{heat}">{escape(line.text)}</span>'


def section(info: Info, profile: TypeProfile) -> Iterator[str]:
    """One event's types."""
    yield '<section class="types"><h3>Types</h3>'
    if not profile.types:
        why = info.why_not("type") or "no debug information tells what the samples touched"
        yield f"<p>N/A: {escape(why)}.</p></section>"
        return
    yield _pre(map(escape, text.overview(info, profile, _TOP, _WIDTH)))
    for rank, hot in enumerate(hot for hot in profile.types[:_TOP] if hot.layout.parts):
        title = f"{printable(hot.layout.name)}: {text.summary(info, profile, hot.total)}"
        yield f"<details{' open' if rank < _OPEN else ''}><summary>{escape(title)}</summary>"
        lines = text.declaration(info, profile, hot, _WIDTH)
        yield _pre(_marked(line, profile.share(hot.total)) for line in lines)
        yield _pre(map(escape, text.hottest_lines(info, profile, hot, _WIDTH))) + "</details>"
    yield "</section>"
