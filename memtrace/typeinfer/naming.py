"""Turning member paths into the name that the user sees, such as `Sensor.range.high`."""

from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from memtrace.dwarf.types import DataType, TypeKind
from memtrace.typeinfer.containers import is_tuple
from memtrace.typeinfer.paths import MemberPath, root_index


class AccessName(NamedTuple):
    """The result of type inference for one access."""

    type: DataType  # the root type, with which `member` starts
    offset: int | None  # None if it depends on an index that is not known
    member: str | None


def hides_members(record: DataType, root: DataType) -> bool:
    """Whether a library record's members are left out of names, as `_M_i` of an atomic is."""
    return record.is_library and not is_tuple(record) and (not root.is_library or is_tuple(root))


def _components(path: MemberPath) -> list[str]:
    """The pieces of a name that follow the root type, each ".member" or "[]"."""
    components, is_in_hidden_union = [], False
    for step in path[:-1]:
        if not step.member:
            if not is_in_hidden_union:  # The buffer of a short std::string gets no "[]".
                components.append("[]")
        elif hides_members(step.type, path[0].type):
            is_in_hidden_union |= step.type.is_union and not step.type.is_rust
        elif step.member.name and not step.member.is_base:
            components.append(f".{step.member.name}")
            is_in_hidden_union = False
    return components


def name_paths(paths: Sequence[MemberPath]) -> AccessName:
    """Name an access. If a union allows several paths, the name is their common prefix."""
    starts = [root_index(path) for path in paths]
    if len({path[at].type.key for path, at in zip(paths, starts, strict=True)}) > 1:
        first = next(at for at, step in enumerate(paths[0]) if step.type.kind is not TypeKind.ARRAY)
        starts = [first] * len(paths)
    root, position, _ = paths[0][starts[0]]
    names = [_components(path[at:]) for path, at in zip(paths, starts, strict=True)]
    agreed = takewhile(lambda column: len(set(column)) == 1, zip(*names, strict=False))
    prefix = "".join(column[0] for column in agreed)
    member = root.name + prefix if prefix or not any(names) else None
    return AccessName(root, None if position.strides else position.offset, member)
