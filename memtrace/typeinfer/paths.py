"""From an offset in a type to the member that lies there.

The result is a path: the nested records and arrays that lead down to a scalar. Unions and
bit-fields allow several paths, which are narrowed by how the instruction uses the memory.
"""

from typing import NamedTuple

from memtrace.dwarf.types import ANONYMOUS, DataMember, DataType, TypeKind
from memtrace.typeinfer.containers import is_tuple, members_of

_MAX_PATHS = 64
_MAX_UNDERRUN = 2  # elements by which an index such as `i - 1` can put an offset before its array


class OperandUse(NamedTuple):
    """How an instruction uses the memory that it accesses."""

    size: int = 0  # 0 if unknown
    kind: TypeKind | None = None  # FLOAT or INTEGER if it does arithmetic on the value
    bits: int = 0  # a mask of the bits that it tests or changes; 0 if unknown
    is_float_move: bool = False  # Compilers also use such a move to copy other data of that size.


class StridedOffset(NamedTuple):
    """A byte offset plus unknown multiples of some strides, which is how indexes appear."""

    offset: int
    strides: frozenset[int] = frozenset()
    # Whether `offset` itself is accessed, as in the first iteration of a loop. If not, it may
    # include the constant of an index expression, as in `a[i - 1]`.
    is_attained: bool = True

    def in_element(self, size: int) -> "StridedOffset":
        """The offset within one element of an array, without the strides that step over them."""
        strides = frozenset(stride for stride in self.strides if stride % size)
        return StridedOffset(self.offset % size, strides, self.is_attained)


class PathStep(NamedTuple):
    """A type on a path, the offset in it and, for a record, the member that the path enters."""

    type: DataType
    position: StridedOffset
    member: DataMember | None = None


MemberPath = tuple[PathStep, ...]


def _indexed_element_size(member: DataMember, position: StridedOffset) -> int:
    """If a member is an array, perhaps wrapped, that a stride fits: its element size. Or else 0."""
    inner = member.type
    while inner.kind is TypeKind.RECORD and len(wrapped := members_of(inner)) == 1:
        inner = wrapped[0].type
    if inner.kind is not TypeKind.ARRAY or not (size := inner.target.size):
        return 0
    return 0 if all(stride % size for stride in position.strides) else size


def has_array(holder: DataType) -> bool:
    """Whether a type is an array, or contains one at any depth."""
    return holder.kind is TypeKind.ARRAY or any(has_array(each.type) for each in members_of(holder))


def _members_at(record: DataType, position: StridedOffset) -> list[DataMember]:
    offset, members = position.offset, members_of(record)
    covering = [
        member
        for member in members
        if member.offset <= offset
        and (offset < member.offset + member.size or member is record.flexible_array)
    ]
    if not position.strides or position.is_attained or record.is_union:
        return covering
    # With a[i - 1], the offset falls just before the array, in whatever member precedes it.
    following = next((member for member in members if member.offset > offset), None)
    if following and (size := _indexed_element_size(following, position)):
        underrun = following.offset - offset
        has_rival = any(
            (_indexed_element_size(each, position) and offset - each.offset <= underrun)
            or (each.type.kind is TypeKind.RECORD and has_array(each.type))
            for each in covering
        )
        if underrun <= _MAX_UNDERRUN * size and not has_rival:
            return [following]
    return covering


def _is_bit_field_used(member: DataMember, position: StridedOffset, use: OperandUse) -> bool:
    assert member.bits
    first, width = member.bits
    field_mask = (1 << width) - 1 << 8 * member.offset + first
    used_mask = use.bits or (1 << 8 * max(use.size, 1)) - 1
    return not position.strides and bool(field_mask >> 8 * position.offset & used_mask)


def _paths_in_record(
    record: DataType, position: StridedOffset, use: OperandUse
) -> list[MemberPath]:
    members = _members_at(record, position)
    if any(member.bits for member in members):  # Bit-fields in the access's later bytes count too.
        end = position.offset + max(use.size, (use.bits.bit_length() + 7) // 8)
        members += [m for m in members_of(record) if m.bits and position.offset < m.offset < end]
    paths: list[MemberPath] = []
    for member in members:
        step = PathStep(record, position, member)
        if not member.bits:
            inner = position._replace(offset=position.offset - member.offset)
            paths += [(step, *rest) for rest in find_paths(member.type, inner, use)]
        elif _is_bit_field_used(member, position, use):
            paths.append((step, PathStep(member.type, StridedOffset(0))))
    if len(paths) > 1 and use.size:
        paths = [path for path in paths if is_exact(path, use)] or paths
    if len(paths) > 1 and (use.kind or use.is_float_move):
        is_float = use.kind is not TypeKind.INTEGER
        paths = [p for p in paths if (p[-1].type.kind is TypeKind.FLOAT) == is_float] or paths
    return paths[:_MAX_PATHS]


def find_paths(holder: DataType, position: StridedOffset, use: OperandUse) -> list[MemberPath]:
    """Each path from a type to a scalar that fits the offset, its strides and the use."""
    if holder.kind is TypeKind.RECORD:
        if paths := _paths_in_record(holder, position, use):
            return paths
        # A path may end at a class whose members are not described. In Rust, a record without
        # members is a variant such as None, which holds nothing.
        if members_of(holder) or holder.is_rust or position.strides:
            return []
        return [(PathStep(holder, position),)] if max(position.offset, 1) < holder.size else []
    if holder.kind is TypeKind.ARRAY:
        if not (size := holder.target.size):
            return []
        rests = find_paths(holder.target, position.in_element(size), use)
        return [(PathStep(holder, position), *rest) for rest in rests]
    fits = position.offset == 0 or 0 < position.offset <= holder.size - max(use.size, 1)
    if holder.kind is TypeKind.OPAQUE or position.strides or not fits:
        return []
    return [(PathStep(holder, position),)]


def is_exact(path: MemberPath, use: OperandUse) -> bool:
    """Whether the access covers the whole member at the end of a path, and nothing else."""
    if len(path) > 1 and (member := path[-2].member) and member.bits:
        return True
    return path[-1].position.offset == 0 and path[-1].type.size == use.size


def _is_user_record(record: DataType) -> bool:
    return record.kind is TypeKind.RECORD and not record.is_library and record.name != ANONYMOUS


def root_index(path: MemberPath) -> int:
    """The step at which a member's name starts.

    That is the user's outermost type. Failing that, it is a pair or tuple, then a container's
    element, and then the first type that is not an array.
    """
    for is_root in (_is_user_record, is_tuple):
        for at, step in enumerate(path):
            if is_root(step.type):
                return at
    names = [step.member and step.member.name for step in path]
    start = max((at + 1 for at, name in enumerate(names) if name == "_M_storage"), default=0)
    return next(at for at in range(start, len(path)) if path[at].type.kind is not TypeKind.ARRAY)
