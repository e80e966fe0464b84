"""Building blocks for the page's sections.

Text from the target reaches the page only through `text`, `tag` and `data_attribute`, which escape
it. Every other string in this package that is joined into HTML is already markup.
"""

import json
from collections.abc import Iterable, Sequence
from html import escape

from memtrace.model.text import printable


def text(words: str) -> str:
    """Plain text as HTML, with control characters spelled out."""
    return escape(printable(words))


def tag(name: str, words: str, css_class: str = "", title: str = "") -> str:
    """An element that holds plain text. `title` is its tooltip."""
    attributes = {"class": css_class, "title": title}
    listed = "".join(f' {key}="{text(value)}"' for key, value in attributes.items() if value)
    return f"<{name}{listed}>{text(words)}</{name}>"


def note(words: str) -> str:
    """A paragraph of secondary text."""
    return tag("p", words, "note")


def pre(lines: Iterable[str]) -> str:
    """A block of plain lines, which keep their spacing."""
    return "<pre>" + "\n".join(map(text, lines)) + "</pre>"


def data_attribute(name: str, value: object) -> str:
    """An attribute that carries JSON to a script. It is escaped like any other text."""
    return f'data-{name}="{escape(json.dumps(value, separators=(",", ":")))}"'


def share_cell(share: float, words: str) -> str:
    """A table cell with a share as text and as a bar."""
    return f'<td class="share">{tag("span", words)}<meter value="{share:.4f}"></meter></td>'


def table(css_class: str, titles: Sequence[str], rows: Iterable[str]) -> str:
    """A table. Each of the `rows` is the HTML of its cells."""
    head = "".join(tag("th", title) for title in titles)
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    return f'<table class="{css_class}"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'
