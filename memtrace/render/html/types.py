"""The page's hot types: each one as source text, with its hot members highlighted."""

from collections.abc import Iterator

from memtrace.analysis.types import TypeProfile
from memtrace.model.stream import Info
from memtrace.render.html.markup import note, pre, tag
from memtrace.render.types import text

_MAX_TYPES, _UNFOLDED_TYPES = 10, 3  # types that are listed, and those of them that start unfolded
_WIDTH = 120
_HOT_SHARE = 0.2  # of its type's overhead, for a member to be marked as hot


def _marked(line: text.Line, whole: float) -> str:
    heat = "hot" if line.share >= _HOT_SHARE * whole else "warm"
    return tag("span", line.text, heat if line.share else "")


def section(info: Info, profile: TypeProfile) -> Iterator[str]:
    """One event's types."""
    if not profile.types:
        why = info.why_not("type") or "no debug information tells what the samples touched"
        yield note(f"Types are N/A: {why}.")
        return
    yield pre(text.overview(info, profile, _MAX_TYPES, _WIDTH))
    for rank, hot in enumerate(hot for hot in profile.types[:_MAX_TYPES] if hot.layout.parts):
        title = f"{hot.layout.name}: {text.summary(info, profile, hot.total)}"
        yield f"<details{' open' if rank < _UNFOLDED_TYPES else ''}>{tag('summary', title)}"
        lines = text.declaration(info, profile, hot, _WIDTH)
        marked = (_marked(line, profile.share(hot.total)) for line in lines)
        yield "<pre>" + "\n".join(marked) + "</pre>"
        yield pre(text.hottest_lines(info, profile, hot, _WIDTH)) + "</details>"
