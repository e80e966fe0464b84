"""Shortening names for narrow columns, by eliding the parts that say the least."""

import re

from rich.cells import cell_len, set_cell_size

_CLOSING_BRACKETS = {"<": ">", "(": ")", "[": "]"}
# Operator names and arrows contain brackets. They match as one token, and so are skipped.
_TOKEN = re.compile(r"operator ?(?:<=>|<<=?|>>=?|[<>]=?|\(\)|\[\]|->\*?)|->| <- |[<>()\[\]]")
# An argument list directly follows a name, unlike Rust's `<T as Trait>::f` or Go's `main.(*T).f`.
_BEFORE_ARGUMENTS = re.compile(r"(?:[\w>)\]]|[<>=] )$")
# The suffix that distinguishes similar names: a member or a line number, and what follows it.
_SIGNIFICANT_SUFFIX = re.compile(r"(\.[\w\[\]]+|:\d+)( (in|from) .*)?$")
_MIN_START = 4


def _is_arguments(name: str, position: int) -> bool:
    if name.endswith("::", 0, position):  # Rust's `f::<T>`
        return name[position] == "<" and not name.startswith("<impl ", position)
    return (
        bool(_BEFORE_ARGUMENTS.search(name, max(position - 2, 0), position))
        and name[position] != "["
    )


def _argument_lists(name: str) -> list[tuple[int, int, int]]:
    """The start, end and nesting depth of the contents of each argument list."""
    found = []
    opened: list[tuple[int, bool]] = []
    for token in _TOKEN.finditer(name):
        if token[0] in _CLOSING_BRACKETS:
            opened.append((token.start(), _is_arguments(name, token.start())))
        elif opened and token[0] == _CLOSING_BRACKETS[name[opened[-1][0]]]:
            start, is_arguments = opened.pop()
            if is_arguments and token.start() - start > 2:
                found.append((start + 1, token.start(), sum(each for _, each in opened)))
    return found


def shortened(name: str, width: int) -> str:
    """Elide argument lists, innermost first, until `name` fits `width` or none is left."""
    lists = _argument_lists(name) if cell_len(name) > width else []
    text = name
    for level in (2, 1, 0):
        pieces, position = [], 0
        for start, end, depth in lists:
            if depth == level:
                pieces += [name[position:start], "…"]
                position = end
        if cell_len(text := "".join([*pieces, name[position:]])) <= width:
            break
    return text


def with_end_kept(name: str, width: int) -> str:
    """Shorten "Type.member" or "file.c:12" by eliding the end of the type or of the file."""
    if cell_len(name) <= width or not (end := _SIGNIFICANT_SUFFIX.search(name)):
        return name
    for ending in (end[0], end[1]):
        start, room = name[: end.start()], width - cell_len(ending)
        if cell_len(start) <= room:
            return start + ending
        if room > _MIN_START and ending == end[1]:
            return f"{set_cell_size(start, room - 1)}…{ending}"
    return name
