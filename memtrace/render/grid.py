"""Laying out columns of text as a table that fits the width of a terminal."""

import textwrap
from dataclasses import dataclass

from rich.cells import cell_len, set_cell_size

from memtrace.render.shorten import shortened, with_end_kept

_MIN_NAME_WIDTH = 9  # A name is never truncated to fewer cells than this.


@dataclass
class TextColumn:
    """One column of a table. Only an `elastic` column, which holds names, is ever truncated."""

    title: str
    texts: list[str]
    right: bool = False
    elastic: bool = False
    keeps_ends: bool = False  # Members and line numbers are the last part to be truncated.

    @property
    def needed(self) -> int:
        """The width that shows every cell in full, with the title wrapped."""
        return max(map(cell_len, (*self.texts, *self.title.split())), default=0)

    @property
    def least(self) -> int:
        """The narrowest width at which it is still useful. Addresses are never truncated."""
        whole = (t for t in self.texts if not self.elastic or t.startswith("0x"))
        floor = max(map(cell_len, (*whole, *self.title.split())), default=0)
        return max(floor, min(self.needed, _MIN_NAME_WIDTH))

    def pad(self, text: str, width: int) -> str:
        """Pad or truncate `text` to exactly `width` terminal cells."""
        text = shortened(text, width) if self.elastic else text
        text = with_end_kept(text, width) if self.keeps_ends else text
        spare = width - cell_len(text)
        if spare < 0:
            return set_cell_size(text, width - 1) + "…"
        return " " * spare + text if self.right else text + " " * spare


def _widths(columns: list[TextColumn], limit: int | None) -> tuple[list[int], int]:
    """Choose each column's width and the gap between columns.

    To fit `limit`, it first wraps the titles, then truncates long names, and then narrows the gaps.
    """
    needed = [column.needed for column in columns]
    natural = [max(width, len(c.title)) for width, c in zip(needed, columns, strict=True)]
    gaps = len(columns) - 1
    if limit is None or sum(natural) + 2 * gaps <= limit:
        return natural, 2
    least = [column.least for column in columns]
    for gap, caps in ((2, range(min(max(needed), limit), 17, -1)), (1, range(24, 0, -1))):
        for cap in caps:
            widths = [max(min(width, cap), low) for width, low in zip(needed, least, strict=True)]
            if sum(widths) + gap * gaps <= limit:
                return widths, gap
    return least, 1


def lay_out(columns: list[TextColumn], limit: int | None) -> tuple[list[str], list[str]]:
    """Return the title lines and the row lines. Without a `limit`, nothing is cut or wrapped."""
    widths, gap = _widths(columns, limit)
    titles = [textwrap.wrap(c.title, max(w, 1)) for c, w in zip(columns, widths, strict=True)]
    height = max(map(len, titles))
    texts = [
        [column.pad(text, width) for text in (*[""] * (height - len(title)), *title, *column.texts)]
        for column, title, width in zip(columns, titles, widths, strict=True)
    ]
    lines = [(" " * gap).join(parts).rstrip() for parts in zip(*texts, strict=True)]
    return lines[:height], lines[height:]
