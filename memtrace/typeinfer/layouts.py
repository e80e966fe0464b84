"""A type's members as a Layout, under the names that accesses get."""

from collections.abc import Iterator

from memtrace.dwarf.types import ANONYMOUS, Member, Shape, Type
from memtrace.model.program.layouts import Layout, Part
from memtrace.typeinfer.containers import members_of
from memtrace.typeinfer.naming import is_hidden

MAX_PARTS = 4096  # past which only the outermost members are listed
_MAX_DEPTH = 24


def _hole(start: int, end: int) -> Iterator[Part]:
    if start < end:
        yield Part("hole", "", "", "", start, end - start, None, ())


class _Builder:
    def __init__(self, root: Type) -> None:
        self._root, self._left = root, MAX_PARTS

    def _part(self, member: Member, start: int, path: str, depth: int) -> Part:
        self._left -= 1
        offset, name = start + member.offset, "" if member.is_base else member.name
        path = f"{path}.{name}" if name else path
        inner = () if self._left < 0 else tuple(self.parts(member.type, offset, path, depth + 1))
        kind, size = "base" if member.is_base else "member", member.size
        type_name = member.type.name
        if member.type.shape is Shape.RECORD and type_name.endswith(ANONYMOUS):
            type_name = member.type.keyword
        return Part(kind, name, type_name, path if name else "", offset, size, member.bits, inner)

    def parts(self, holder: Type, start: int, path: str, depth: int = 0) -> Iterator[Part]:
        """Those of a type at `start`. Of a library's type, only the user's own that it wraps."""
        if depth > _MAX_DEPTH:
            return
        if holder.shape is Shape.ARRAY:
            yield from self.parts(holder.target, start, f"{path}[]", depth + 1)
        elif is_hidden(holder, self._root):
            for member in members_of(holder):
                yield from self.parts(member.type, start + member.offset, path, depth + 1)
        elif members := members_of(holder):
            end = 0
            for member in members:
                if member.is_base and not members_of(member.type) and member.size <= 1:
                    continue  # an empty class takes no room
                yield from _hole(start + end, start + member.offset)
                yield self._part(member, start, path, depth)
                end = max(end, member.offset + member.size)
            yield from _hole(start + end, start + holder.size)


def layout_of(root: Type) -> Layout:
    """With its nested structs spelled out."""
    parts = tuple(_Builder(root).parts(root, 0, root.name))
    kind = root.keyword if root.shape is Shape.RECORD else "plain"
    return Layout(kind, root.name, root.size, root.alignment, parts)
