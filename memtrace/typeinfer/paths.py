"""From an offset in a type down to the member that lies there."""

from typing import NamedTuple

from memtrace.dwarf.types import ANONYMOUS, Member, Shape, Type
from memtrace.typeinfer.containers import is_tuple, members_of

_MAX_PATHS = 64
_NEAR = 2  # elements by which an index such as `i - 1` moves an address out of its array


class Use(NamedTuple):
    """How an instruction treats the memory that it touches."""

    size: int = 0  # 0 if unknown
    shape: Shape | None = None  # FLOAT or INTEGER if it computes with what it finds
    bits: int = 0  # a mask of those that it looks at or changes; 0 if unknown
    is_float_move: bool = False  # such a move can also copy something else of that size


class Position(NamedTuple):
    """An offset plus unknown multiples of some strides."""

    offset: int
    strides: frozenset[int] = frozenset()
    is_first: bool = True  # the offset is one that occurs, as it is at the start of a loop

    def in_element(self, size: int) -> "Position":
        """The same in any one element of an array."""
        strides = frozenset(stride for stride in self.strides if stride % size)
        return Position(self.offset % size, strides, self.is_first)


class Step(NamedTuple):
    """A type on the way down, and the member that is entered, if it is a record."""

    type: Type
    position: Position
    member: Member | None = None


Path = tuple[Step, ...]


def _indexed_array(member: Member, position: Position) -> int:
    """The element size of a member that is an array, bare or wrapped, which the strides index."""
    inner = member.type
    while inner.shape is Shape.RECORD and len(parts := members_of(inner)) == 1:
        inner = parts[0].type
    if inner.shape is not Shape.ARRAY or not (size := inner.target.size):
        return 0
    return 0 if all(stride % size for stride in position.strides) else size


def _holders(record: Type, position: Position) -> list[Member]:
    offset, members = position.offset, members_of(record)
    holders = [
        member
        for member in members
        if member.offset <= offset
        and (offset < member.offset + member.size or member is record.tail)
    ]
    if not position.strides or position.is_first or record.is_union:
        return holders
    # With a[i - 1], the offset falls just before the array, in whatever member is there.
    following = next((member for member in members if member.offset > offset), None)
    if following and (size := _indexed_array(following, position)):
        is_near = following.offset - offset <= _NEAR * size
        is_rival = any(
            _indexed_array(each, position) and offset - each.offset <= following.offset - offset
            for each in holders
        )
        if is_near and not is_rival and not any(map(_nests_array, holders)):
            return [following]
    return holders


def _nests_array(member: Member) -> bool:
    return member.type.shape is Shape.RECORD and has_array(member.type)


def has_array(holder: Type) -> bool:
    """Whether there is an array anywhere in it."""
    return holder.shape is Shape.ARRAY or any(has_array(each.type) for each in members_of(holder))


def _bit_field(record: Type, member: Member, position: Position, use: Use) -> list[Path]:
    assert member.bits
    first, width = member.bits
    mask = (1 << width) - 1 << 8 * member.offset + first
    touched = use.bits or (1 << 8 * max(use.size, 1)) - 1
    if position.strides or not mask >> 8 * position.offset & touched:
        return []
    return [(Step(record, position, member), Step(member.type, Position(0)))]


def _in_record(record: Type, position: Position, use: Use) -> list[Path]:
    holders = _holders(record, position)
    if any(member.bits for member in holders):  # the fields in the other bytes are as likely
        end = position.offset + max(use.size, (use.bits.bit_length() + 7) // 8)
        holders += [m for m in members_of(record) if m.bits and position.offset < m.offset < end]
    paths: list[Path] = []
    for member in holders:
        if member.bits:
            paths += _bit_field(record, member, position, use)
        else:
            inner = position._replace(offset=position.offset - member.offset)
            step = Step(record, position, member)
            paths += [(step, *rest) for rest in descend(member.type, inner, use)]
    if len(paths) > 1 and use.size:
        paths = [path for path in paths if is_exact(path, use)] or paths
    if len(paths) > 1 and (use.shape or use.is_float_move):
        is_float = use.shape is not Shape.INTEGER
        paths = [p for p in paths if (p[-1].type.shape is Shape.FLOAT) == is_float] or paths
    return paths[:_MAX_PATHS]


def descend(holder: Type, position: Position, use: Use) -> list[Path]:
    """Each way down to a plain member that suits the use. Only unions give more than one."""
    if holder.shape is Shape.RECORD:
        if paths := _in_record(holder, position, use):
            return paths
        # A class may be only declared. In Rust, what has no members is a variant such as None.
        if members_of(holder) or holder.is_rust or position.strides:
            return []
        return [(Step(holder, position),)] if max(position.offset, 1) < holder.size else []
    if holder.shape is Shape.ARRAY:
        if not (size := holder.target.size):
            return []
        rests = descend(holder.target, position.in_element(size), use)
        return [(Step(holder, position), *rest) for rest in rests]
    fits = position.offset == 0 or 0 < position.offset <= holder.size - max(use.size, 1)
    if holder.shape is Shape.OPAQUE or position.strides or not fits:
        return []
    return [(Step(holder, position),)]


def is_exact(path: Path, use: Use) -> bool:
    """Whether the use takes the member at the end of a path, all of it and no more."""
    if len(path) > 1 and (member := path[-2].member) and member.bits:
        return True
    return path[-1].position.offset == 0 and path[-1].type.size == use.size


def _is_users(step: Step) -> bool:
    record = step.type
    return record.shape is Shape.RECORD and not record.is_library and record.name != ANONYMOUS


def _is_element(step: Step) -> bool:
    return bool(step.member and step.member.name == "_M_storage")


def root_of(path: Path) -> int:
    """Where a name starts: at the user's outermost type, or else the nearest thing to one."""
    for chosen in (_is_users, lambda step: is_tuple(step.type)):
        if (at := next((at for at, step in enumerate(path) if chosen(step)), None)) is not None:
            return at
    start = max((at + 1 for at, step in enumerate(path) if _is_element(step)), default=0)
    return next(at for at in range(start, len(path)) if path[at].type.shape is not Shape.ARRAY)
