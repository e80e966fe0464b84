"""The layout of a data type: its members and holes. The `layout` column holds a code in LAYOUTS."""

from collections.abc import Iterator
from typing import NamedTuple

from memtrace.model.text import Interner

CACHE_LINE = 64  # bytes. Layouts are divided into lines of this size on every machine.


class Part(NamedTuple):
    """A member, a base class or a hole."""

    kind: str  # "member", "base" or "hole"
    name: str  # empty for a base class, a hole and an anonymous member
    type: str
    path: str  # its value of the `member` key, or empty if it has no name
    offset: int  # from the start of the outermost type. In an array, this is for the first element.
    size: int
    bits: tuple[int, int] | None  # for a bit-field: its first bit from `offset`, and its width
    parts: tuple["Part", ...]  # those of a nested struct, or of one element of an array of structs
    has_known_size: bool = True  # If not, `size` is the distance to the next member.

    def holds(self, member: str) -> bool:
        """Whether a value of the `member` key names this part, or something inside it."""
        return bool(self.path) and f"{member}.".startswith((f"{self.path}.", f"{self.path}["))

    def walk(self) -> Iterator["Part"]:
        """This part and all the parts nested in it, in preorder."""
        yield self
        for part in self.parts:
            yield from part.walk()


class Layout(NamedTuple):
    """A type and its parts. A scalar type has the kind "plain", and no parts."""

    kind: str  # "struct", "class", "union" or "plain"
    name: str
    size: int
    alignment: int
    parts: tuple[Part, ...]

    def walk(self) -> Iterator[Part]:
        """Every part at any depth, in preorder."""
        for part in self.parts:
            yield from part.walk()

    def part_named(self, member: str) -> Part | None:
        """The innermost part that holds a value of the `member` key."""
        holders = (part for part in self.walk() if part.holds(member))
        return max(holders, key=lambda part: len(part.path), default=None)


LAYOUTS: Interner[Layout] = Interner()
