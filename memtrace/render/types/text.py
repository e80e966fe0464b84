"""Prints type profiles as source text, in the style of pahole.

Each hot type is shown as its declaration. Comments give every member's offset, size and samples,
and mark the holes and the cache-line boundaries.
"""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from rich.cells import cell_len

from memtrace.analysis.types import AccessTotals, HotType, PartIndex, TypeProfile
from memtrace.model.program.layouts import CACHE_LINE, Part
from memtrace.model.stream import Info
from memtrace.model.text import UNKNOWN, printable
from memtrace.render.grid import TextColumn, lay_out
from memtrace.render.heading import comment, event_line
from memtrace.render.shorten import shortened

_TOP_LINES = 5
_INDENT = "    "
_DEFAULT_WIDTH, _MIN_DECLARATION_WIDTH = 100, 28
_DIMENSIONS = re.compile(r"(.*?)((?:\[\d*\])*)", re.DOTALL)


class Line(NamedTuple):
    """One line of a printed declaration."""

    text: str
    share: float = 0  # of the overhead, if it is a member's line


class _Row(NamedTuple):
    """A line of source text, and the cells of the comment that follows it."""

    code: str
    cells: tuple[str, ...] = ()
    share: float = 0


def _plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def _share_name(info: Info) -> str:
    return "time" if info.source.shares_of == "time" else "overhead"


def _titles(info: Info, profile: TypeProfile) -> tuple[str, ...]:
    return (_share_name(info), *(["waiting"] if profile.is_probed else []), "loads", "stores")


def _cells(profile: TypeProfile, figures: AccessTotals) -> tuple[str, ...]:
    cells = [f"{profile.share(figures):.1%}"]
    if profile.is_probed:
        waiting = profile.share_of_waiting(figures)
        cells.append("N/A" if waiting is None else f"{waiting:.1%}")
    counts = (figures.loads, figures.stores)
    return (*cells, *(str(count) if profile.has_ops else "N/A" for count in counts))


def _declarator(part: Part) -> tuple[str, str]:
    """Split a member's declaration into its type and its name, with any [N] or :BITS suffix."""
    if part.kind == "base":
        return f"/* base */ {part.type}", ""
    match = _DIMENSIONS.fullmatch(part.type)
    assert match
    return match[1], part.name + match[2] + (f":{part.bits[1]}" if part.bits else "")


class _Declaration:
    """Formats a type's members. A nested type is expanded if it has samples or is anonymous."""

    def __init__(self, profile: TypeProfile, hot: HotType, max_width: int) -> None:
        self._profile, self._hot, self._max_width = profile, hot, max_width
        self._cache_line = 0

    def _cache_line_boundary(self, offset: int, indent: str) -> Iterator[_Row]:
        if (line := offset // CACHE_LINE) > self._cache_line:
            self._cache_line = line
            ago = f", {_plural(offset % CACHE_LINE, 'byte')} ago" if offset % CACHE_LINE else ""
            yield _Row(f"{indent}/* --- cache line {line} at {line * CACHE_LINE}{ago} --- */")

    def _member(self, place: PartIndex, part: Part, indent: str) -> Iterator[_Row]:
        figures = self._hot.members.get(place)
        offset = f"{part.offset}:{part.bits[0]}" if part.bits else str(part.offset)
        size = str(part.size) if part.has_known_size else "N/A"
        cells = (offset, size, *(_cells(self._profile, figures) if figures else ()))
        share = self._profile.share(figures) if figures else 0
        type_name, name = map(printable, _declarator(part))
        type_name = shortened(type_name, self._max_width - len(indent) - len(name) - 2)
        if part.parts and (figures or type_name in ("struct", "class", "union")):
            yield _Row(f"{indent}{type_name} {{", cells, share)
            yield from self.rows(part.parts, place)
            yield _Row(f"{indent}}} {name}".rstrip() + ";")
        else:
            gap = "" if type_name.endswith("*") or not name else " "
            yield _Row(f"{indent}{type_name}{gap}{name};", cells, share)

    def rows(self, parts: tuple[Part, ...], outer: PartIndex = ()) -> Iterator[_Row]:
        indent = _INDENT * (len(outer) + 1)
        for at, part in enumerate(parts):
            yield from self._cache_line_boundary(part.offset, indent)
            if part.kind == "hole":
                what = "padding" if at == len(parts) - 1 else "hole"
                yield _Row(f"{indent}/* {what} of {_plural(part.size, 'byte')} */")
            else:
                yield from self._member((*outer, at), part, indent)


def _closing_line(hot: HotType) -> str:
    layout = hot.layout
    phrases = [_plural(layout.size, "byte"), _plural(-(-layout.size // CACHE_LINE), "cache line")]
    if unused := sum(part.size for part in layout.parts if part.kind == "hole"):
        phrases.append(f"{_plural(unused, 'byte')} unused")
    return f"}};  /* {', '.join(phrases)} */"


def declaration(info: Info, profile: TypeProfile, hot: HotType, width: int | None) -> list[Line]:
    """Format a type's declaration. Cache lines are counted from the start of the type."""
    titles = ("offset", "size", *_titles(info, profile))
    max_width = max(
        (width or _DEFAULT_WIDTH) - sum(len(t) + 2 for t in titles) - 9, _MIN_DECLARATION_WIDTH
    )
    name = shortened(printable(hot.layout.name), max_width - len(hot.layout.kind) - 3)
    rows = [_Row(f"{hot.layout.kind} {name} {{", titles)]
    rows += _Declaration(profile, hot, max_width).rows(hot.layout.parts)
    if hot.unplaced.samples:
        cells = ("", "", *_cells(profile, hot.unplaced))
        rows.append(_Row(f"{_INDENT}/* member unknown */", cells, profile.share(hot.unplaced)))
    filled = [row.cells + ("",) * (len(titles) - len(row.cells)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*filled, strict=True)]
    margin = min(max(cell_len(row.code) for row in rows if row.cells), max_width)
    lines = []
    for row, cells in zip(rows, filled, strict=True):
        figures = f"  /* {'  '.join(map(str.rjust, cells, widths))} */"
        gap = margin - cell_len(row.code)
        if not row.cells:
            lines.append(Line(row.code))
        elif gap < 0:  # The figures go below a long declaration, to stay in their columns.
            lines += [Line(row.code, row.share), Line(" " * margin + figures, row.share)]
        else:
            lines.append(Line(row.code + " " * gap + figures, row.share))
    return [*lines, Line(_closing_line(hot))]


def summary(info: Info, profile: TypeProfile, figures: AccessTotals) -> str:
    """Describe some totals in a phrase: their shares, and the number of samples."""
    phrases = [f"{profile.share(figures):.1%} of the {_share_name(info)}"]
    if (waiting := profile.share_of_waiting(figures)) is not None:
        phrases.append(f"{waiting:.1%} of the waiting")
    return ", ".join([*phrases, _plural(figures.samples, "sample")])


def _table(
    info: Info,
    profile: TypeProfile,
    rows: list[AccessTotals],
    names: dict[str, list[str]],
    width: int | None,
) -> list[str]:
    columns = zip(*(_cells(profile, figures) for figures in rows), strict=True)
    titled = zip(_titles(info, profile), columns, strict=True)
    numbers = [TextColumn(title, list(cells), right=True) for title, cells in titled]
    texts = [TextColumn(t, list(map(printable, each)), elastic=True) for t, each in names.items()]
    titles, lines = lay_out([*numbers, *texts], width and width - len(_INDENT))
    return [_INDENT + line for line in (*titles, *lines)]


def hottest_lines(info: Info, profile: TypeProfile, hot: HotType, width: int | None) -> list[str]:
    """A table of the source lines that access a type the most."""
    lines, members, rows = zip(*profile.lines_of(hot)[:_TOP_LINES], strict=True)
    names = {"line": [os.path.basename(line or UNKNOWN) for line in lines]}
    if hot.layout.parts:
        names["member"] = [(m or "").removeprefix(hot.layout.name) or UNKNOWN for m in members]
    return _table(info, profile, list(rows), names, width)


def overview(info: Info, profile: TypeProfile, top: int, width: int | None) -> list[str]:
    """A table with a row for each of the `top` types, for the other types and for the unknown."""
    shown, rest = profile.types[: top or None], AccessTotals()
    rows = [(hot.layout.name, hot.total) for hot in shown]
    for hot in profile.types[len(shown) :]:
        rest.add(hot.total)
    rows += [(f"({len(profile.types) - len(shown):,} more)", rest)] if rest.samples else []
    rows += [(UNKNOWN, profile.untyped)] if profile.untyped.samples else []
    names, figures = zip(*rows, strict=True)
    return _table(info, profile, list(figures), {"type": list(names)}, width)


def as_text(info: Info, profile: TypeProfile, top: int, width: int | None) -> Iterator[str]:
    """The report for one event: the overview, and then each top type in detail."""
    yield from comment(event_line(info, profile.rows), width)
    yield from ("", *overview(info, profile, top, width), "")
    for hot in profile.types[: top or None]:
        if hot.layout.name.startswith("["):  # the compiler's own memory, such as saved registers
            continue
        name = shortened(hot.layout.name, (width or _DEFAULT_WIDTH) // 2)
        yield from comment(f"{name}: {summary(info, profile, hot.total)}", width)
        if hot.layout.parts:
            yield from (line.text for line in declaration(info, profile, hot, width))
        yield from (*hottest_lines(info, profile, hot, width), "")
