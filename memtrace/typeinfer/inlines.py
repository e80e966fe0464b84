"""What inlined functions tell by their return types, where no variable is left to tell it.

When gcc breaks a container up into registers, it often keeps no location for the pieces.
"""

from collections.abc import Iterator

from memtrace.dwarf.constants import At, Tag
from memtrace.dwarf.functions import Function
from memtrace.dwarf.libdw import Die, Range
from memtrace.dwarf.types import Shape, Type, Types
from memtrace.typeinfer.candidates import Trust, View
from memtrace.typeinfer.paths import Position
from memtrace.typeinfer.values import Turns, Value


def allocated(function: Function, call: int, types: Types) -> list[View]:
    """The result of a call to `operator new` from an allocator, which casts and returns it."""
    for inlined in function.inlined_at(call):
        if inlined.name == "allocate":
            target = types.of(inlined).target
            return [View(target, Position(0), Trust.SURE, is_element=True)] if target.size else []
        if "allocate" not in inlined.name and "operator_new" not in inlined.name:
            break
    return []


def written(function: Function, ip: int, address: Value, types: Types) -> Iterator[View]:
    """Rust's `collect` fills untyped bytes through `ptr::write`, which names the type."""
    for inlined in function.inlined_at(ip)[:1]:
        origin = inlined.refers(At.ABSTRACT_ORIGIN) if inlined.name.startswith("write<") else None
        for child in origin.children() if origin else ():
            if child.tag == Tag.TEMPLATE_TYPE and len(address.bases) == 1:
                element = types.of(child)
                strides = frozenset(abs(factor) for _, factor in address.terms if factor != 1)
                is_number = element.shape in (Shape.INTEGER, Shape.FLOAT)
                if is_number and element.size in strides:
                    yield View(element, Position(0, strides), Trust.LIKELY, is_element=True)


def _holds_elements(accessor: Die, element: Type, types: Types) -> bool:
    """Whether its object may have the elements in itself, at an offset that we do not know."""
    origin = accessor.refers(At.ABSTRACT_ORIGIN) or accessor
    this = next((each for each in origin.children() if each.tag == Tag.PARAMETER), None)
    holder = types.of(this).target if this else None
    if holder and holder.template in ("std::vector", "std::unique_ptr", "std::span"):
        return False
    return not holder or not holder.size or holder.size >= 2 * element.size


def indexed(function: Function, code: Range, address: Value, types: Types) -> Iterator[View]:
    """For `base + index * size`, where `code` has an accessor that returns a type of that size."""
    strides = {abs(factor) for _, factor in address.terms if factor != 1}
    if len(address.bases) != 1 or not strides:
        return
    is_first = all(isinstance(each, Turns) for each, factor in address.terms if factor != 1)
    for inlined in function.inlined_within(code):
        if (result := types.of(inlined)).shape is not Shape.POINTER:
            continue
        element = result.target
        is_users = element.shape is Shape.RECORD and not element.is_library
        if not is_users and inlined.name not in ("operator[]", "at"):
            continue
        fits = element.size in strides and 0 <= address.constant < element.size
        if fits and not _holds_elements(inlined, element, types):
            position = Position(address.constant, frozenset(strides), is_first)
            yield View(element, position, Trust.LIKELY, is_element=True)
