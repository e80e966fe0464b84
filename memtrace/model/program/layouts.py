"""A type's layout, as the `layout` column holds it: a code in LAYOUTS."""

from collections.abc import Iterator
from typing import NamedTuple

from memtrace.model.text import Interner


class Part(NamedTuple):
    """A member, a base class or a hole."""

    kind: str  # "member", "base" or "hole"
    name: str  # empty unless it is a member that has one
    type: str
    path: str  # as the `member` key begins; empty if it has no name
    offset: int  # from the start of the whole type; in an array, that of the first element's
    size: int
    bits: tuple[int, int] | None  # of a bit-field: its first bit from `offset`, and its width
    parts: tuple["Part", ...]  # those of a struct, or of an element of an array of structs

    def holds(self, member: str) -> bool:
        """Whether a value of the `member` key is this part, or lies in it."""
        return bool(self.path) and f"{member}.".startswith((f"{self.path}.", f"{self.path}["))

    def walk(self) -> Iterator["Part"]:
        """Itself, and then all that is in it."""
        yield self
        for part in self.parts:
            yield from part.walk()


class Layout(NamedTuple):
    """A type. A plain one has no parts."""

    kind: str  # "struct", "class", "union" or "plain"
    name: str
    size: int
    alignment: int
    parts: tuple[Part, ...]

    def walk(self) -> Iterator[Part]:
        """Every part at any depth, each before those that are in it."""
        for part in self.parts:
            yield from part.walk()

    def part_named(self, member: str) -> Part | None:
        """The innermost part that holds a value of the `member` key."""
        holders = (part for part in self.walk() if part.holds(member))
        return max(holders, key=lambda part: len(part.path), default=None)


LAYOUTS: Interner[Layout] = Interner()
