"""Reorders the members of a struct to remove its holes, and prints the new declaration.

A size is always a multiple of the alignment, so members that are sorted by descending alignment
leave no holes between them. A layout does not give alignments. Each is taken to be the largest that
the member's size and offset allow, which is never too small.
"""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from memtrace.analysis.advice.languages import Language
from memtrace.model.program.layouts import Layout, Part

_MAX_ALIGNMENT = 16  # A larger one was asked for, and so was the padding that it causes.
_MAX_MEMBERS = 64


class _Unit(NamedTuple):
    """What is moved as a whole: one member, or a run of bit-fields."""

    parts: Sequence[Part]
    size: int
    alignment: int


class Reordering(NamedTuple):
    """A struct with its members in a better order."""

    layout: Layout
    size: int
    members: list[Part]  # without base classes and the vtable pointer, which stay in front


def _round_up(size: int, alignment: int) -> int:
    return -(-size // alignment) * alignment


def _is_fixed(part: Part) -> bool:
    return part.kind == "base" or part.name.startswith("_vptr")


def _units(members: list[Part], max_alignment: int) -> Iterator[_Unit]:
    for are_bits, run in groupby(members, lambda part: part.bits is not None):
        if are_bits:
            fields = list(run)
            size = max(part.offset + part.size for part in fields) - fields[0].offset
            alignment = min(4 if size <= 4 else 8, max_alignment)
            yield _Unit(fields, _round_up(size, alignment), alignment)
        else:
            for part in run:
                # A flexible array member has no size, and must stay last.
                alignment = math.gcd(part.size, part.offset, max_alignment) if part.size else 0
                yield _Unit([part], part.size, alignment)


def element_layout(layout: Layout, member: str) -> Layout:
    """The type of which there are many: the innermost array element that holds `member`."""
    arrays = [p for p in layout.walk() if p.parts and member.startswith(f"{p.path}[]") and p.path]
    if not arrays:
        return layout
    array = arrays[-1]
    parts = tuple(part._replace(offset=part.offset - array.offset) for part in array.parts)
    size = max(part.offset + part.size for part in parts)
    name = re.sub(r"\s*\[\d*\]|^std::array<|, \d+\w*>$", "", array.type)
    return Layout("struct", name, size, math.gcd(size, layout.alignment), parts)


def reordered(layout: Layout) -> Reordering | None:
    """The smallest order of a struct's members, or None if it has no better one."""
    parts = [part for part in layout.parts if part.kind != "hole"]
    members = [part for part in parts if not _is_fixed(part)]
    if layout.kind not in ("struct", "class") or not 0 < layout.alignment <= _MAX_ALIGNMENT:
        return None
    overlap = any(a.offset + a.size > b.offset and not b.bits for a, b in pairwise(parts))
    is_plain = all(part.name and part.has_known_size for part in members)
    if overlap or not is_plain or len(members) > _MAX_MEMBERS:
        return None
    units = sorted(_units(members, layout.alignment), key=lambda unit: -unit.alignment)
    end = max((part.offset + part.size for part in parts if _is_fixed(part)), default=0)
    for unit in units:
        end = _round_up(end, unit.alignment or 1) + unit.size
    size = _round_up(end, layout.alignment)
    if size >= layout.size:
        return None
    return Reordering(layout, size, [part for unit in units for part in unit.parts])


def _c_member(part: Part) -> str:
    """A declarator puts the name inside the type: `char name[8]`, `int (*name)(void)`."""
    if "(*)" in part.type:
        return f"{part.type.replace('(*)', f'(*{part.name})', 1)};"
    base, dimensions = re.split(r"((?:\[\d*\])*)$", part.type, maxsplit=1)[:2]
    base, width = base.rstrip(), f" : {part.bits[1]}" if part.bits else ""
    return f"{base}{'' if base.endswith('*') else ' '}{part.name}{dimensions}{width};"


def declaration(reordering: Reordering, language: Language) -> list[str]:
    """The lines of the struct's new declaration."""
    layout, size, members = reordering
    name = re.split(r"::|\.", layout.name.partition("<")[0])[-1]
    if language is Language.GO:
        first, last = f"type {name} struct {{", "}"
        lines = [f"{part.name} {part.type.replace('main.', '')}" for part in members]
    elif language is Language.RUST:
        first, last = f"struct {name} {{", "}"
        lines = [f"{part.name}: {part.type}," for part in members]
    else:
        bases = ", ".join(part.type for part in layout.parts if part.kind == "base")
        first, last = f"{layout.kind} {name}{bases and f' : {bases}'} {{", "};"
        lines = list(map(_c_member, members))
    return [f"{first}  // {size} bytes, from {layout.size}", *(f"    {x}" for x in lines), last]
