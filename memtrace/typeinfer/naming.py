"""What to call the member at the end of a path."""

from collections.abc import Sequence
from typing import NamedTuple

from memtrace.dwarf.types import Shape, Type
from memtrace.typeinfer.candidates import Hit
from memtrace.typeinfer.containers import is_tuple
from memtrace.typeinfer.paths import Path, root_of


class Named(NamedTuple):
    """The answer for one access."""

    type: Type
    offset: int | None  # None if an index that is not known decides it
    member: str | None


def is_hidden(record: Type, root: Type) -> bool:
    """Whether the names of its members are left out, as `_M_i` is after an atomic counter's."""
    return record.is_library and not is_tuple(record) and (not root.is_library or is_tuple(root))


def _parts(path: Path) -> list[str]:
    """What follows the root's name."""
    parts, is_overlaid = [], False
    for step in path[:-1]:
        if not step.member:
            if not is_overlaid:  # as the characters of a short std::string are
                parts.append("[]")
        elif is_hidden(step.type, path[0].type):
            is_overlaid = is_overlaid or (step.type.is_union and not step.type.is_rust)
        elif step.member.name and not step.member.is_base:
            parts.append(f".{step.member.name}")
            is_overlaid = False
    return parts


def _shared(lists: Sequence[Sequence[str]]) -> list[str]:
    shared = []
    for column in zip(*lists, strict=False):
        if len(set(column)) > 1:
            break
        shared.append(column[0])
    return shared


def name_paths(paths: Sequence[Path]) -> Named:
    """As much as the ways through a union have in common."""
    starts = [root_of(path) for path in paths]
    if len({path[at].type.key for path, at in zip(paths, starts, strict=True)}) > 1:
        first = next(at for at, step in enumerate(paths[0]) if step.type.shape is not Shape.ARRAY)
        starts = [first] * len(paths)
    rooted = [path[at:] for path, at in zip(paths, starts, strict=True)]
    root, position, _ = rooted[0][0]
    each = [_parts(path) for path in rooted]
    parts = _shared(each)
    member = root.name + "".join(parts) if parts or not any(each) else None
    return Named(root, None if position.strides else position.offset, member)


def name_hit(hit: Hit) -> Named:
    """The same, for a hit that may know only its type."""
    return name_paths(hit.paths) if hit.paths else Named(hit.view.type, None, None)
