"""Building a type's layout, as pahole would show it, under the names that accesses are given.

A hole is a run of bytes that is known to hold nothing. So bytes are not a hole if they follow a
member whose size is unknown, if a virtual base class may lie there, or if the enclosing type uses
them, as a derived class can use the tail padding of its base.
"""

from collections.abc import Iterator
from itertools import takewhile

from memtrace.dwarf.libdw import Range
from memtrace.dwarf.types import ANONYMOUS, DISCRIMINANT, DataMember, DataType, TypeKind
from memtrace.model.program.layouts import Layout, Part
from memtrace.typeinfer.containers import members_of
from memtrace.typeinfer.naming import hides_members

MAX_PARTS = 4096  # Beyond this many, the members of nested types are no longer listed.
_MAX_DEPTH = 24
_VIRTUAL_BASES = "(virtual bases)"


def _is_empty_base(member: DataMember) -> bool:
    is_small = member.type.has_known_size and member.size <= 1
    return member.is_base and is_small and not members_of(member.type)


def _gap(start: int, end: int, used: list[Range], has_virtual_bases: bool) -> Iterator[Part]:
    """The bytes between two members, less those that an enclosing type has `used`."""
    kind, type_name = ("base", _VIRTUAL_BASES) if has_virtual_bases else ("hole", "")
    for used_start, used_end in [*sorted(used), (end, end)]:
        if (size := min(used_start, end) - start) > 0:
            yield Part(kind, "", type_name, "", start, size, None, ())
        start = max(start, used_end)


def _overlapping(holder: DataType, members: list[DataMember], at: int) -> list[DataMember]:
    """The other members that may occupy the padding of `members[at]`."""
    if holder.is_rust:  # Each variant of an enum spans the whole enum, and so its discriminant.
        return [
            member for member in members[:at] + members[at + 1 :] if member.name == DISCRIMINANT
        ]
    end = 0 if holder.is_union else members[at].offset + members[at].size
    return list(takewhile(lambda member: member.offset < end, members[at + 1 :]))


class _LayoutBuilder:
    """Lists the parts of one root type. Offsets are counted from the start of the root."""

    def __init__(self, root: DataType) -> None:
        self._root, self._budget = root, MAX_PARTS

    def _member(
        self, member: DataMember, start: int, path: str, used: list[Range], depth: int
    ) -> Part:
        self._budget -= 1
        offset, name = start + member.offset, "" if member.is_base else member.name
        path = f"{path}.{name}" if name else path
        inner = self.parts(member.type, offset, path, used, depth + 1) if self._budget >= 0 else ()
        kind, type_name = "base" if member.is_base else "member", member.type.name
        if member.type.kind is TypeKind.RECORD and type_name.endswith(ANONYMOUS):
            type_name = member.type.keyword
        path = path if name else ""
        return Part(kind, name, type_name, path, offset, member.size, member.bits, tuple(inner))

    def _record_parts(
        self, record: DataType, start: int, path: str, used: list[Range], depth: int
    ) -> Iterator[Part]:
        members = [member for member in members_of(record) if not _is_empty_base(member)]
        end = 0
        for at, member in enumerate(members):
            # Virtual bases follow all other members, except for one that holds only the vptr.
            is_virtual = record.has_unplaced_members and at == 0
            yield from _gap(start + end, start + member.offset, used, is_virtual)
            others = _overlapping(record, members, at) if member.type.members else []
            ranges = [(start + each.offset, start + each.offset + each.size) for each in others]
            part = self._member(member, start, path, used + ranges, depth)
            if not member.bits and not member.type.has_known_size:
                later = (each.offset for each in members[at:] if each.offset > member.offset)
                extent = next(later, record.size) - member.offset
                part = part._replace(size=max(extent, 0), has_known_size=False)
            yield part
            end = max(end, member.offset + part.size)
        if members or record.has_unplaced_members:
            yield from _gap(start + end, start + record.size, used, record.has_unplaced_members)

    def parts(
        self, holder: DataType, start: int, path: str, used: list[Range], depth: int
    ) -> Iterator[Part]:
        """The parts of a type at `start`. A library type shows only the user's types inside it."""
        if depth > _MAX_DEPTH:
            return
        if holder.kind is TypeKind.ARRAY:
            yield from self.parts(holder.target, start, f"{path}[]", used, depth + 1)
        elif hides_members(holder, self._root):
            for member in members_of(holder):
                yield from self.parts(member.type, start + member.offset, path, used, depth + 1)
        else:
            yield from self._record_parts(holder, start, path, used, depth)


def layout_of(root: DataType) -> Layout:
    """The layout of a type, with its nested structs expanded."""
    parts = tuple(_LayoutBuilder(root).parts(root, 0, root.name, [], 0))
    kind = root.keyword if root.kind is TypeKind.RECORD else "plain"
    return Layout(kind, root.name, root.size, root.alignment, parts)
