"""Call stacks in terms of the source: each frame has its line, and inlined calls are frames too.

The `source_stack` column holds codes in SOURCE_STACKS. Profiles and flame graphs are made of them.
"""

from typing import NamedTuple

from memtrace.model.text import EVICTABLE, Interner


class SourceFrame(NamedTuple):
    """One call of a function, and the line that it had reached."""

    function: str
    file: str = ""  # empty if it is unknown
    line: int = 0  # 0 if it is unknown
    is_app: bool = False  # whether it is the program's own code, and not a library's
    is_inlined: bool = False  # whether the compiler inlined it into the next frame


SourceStack = tuple[SourceFrame, ...]  # innermost first

SOURCE_STACKS: Interner[SourceStack] = Interner()
EVICTABLE.append(SOURCE_STACKS)


def split_line(place: str | None) -> tuple[str, int]:
    """The file and the number of a "path:number", or ("", 0) for None."""
    path, _, number = (place or "").rpartition(":")
    return (path, int(number)) if number.isdecimal() else ("", 0)
