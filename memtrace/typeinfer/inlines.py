"""Type evidence from the signatures of inlined library functions.

When gcc splits a container into registers, it often keeps no location for the pieces. The inlined
calls of `allocate` or `operator[]` are still recorded, and their return types name the element.
"""

from collections.abc import Iterator

from memtrace.dwarf.constants import DwAt, DwTag
from memtrace.dwarf.functions import DwarfFunction
from memtrace.dwarf.libdw import Die, Range
from memtrace.dwarf.types import DataType, TypeKind, TypeReader
from memtrace.typeinfer.candidates import Confidence, TypeCandidate
from memtrace.typeinfer.paths import StridedOffset
from memtrace.typeinfer.values import Iteration, LinearValue

_HEAP_CONTAINERS = ("std::vector", "std::unique_ptr", "std::span")


def _strides(address: LinearValue) -> frozenset[int]:
    return frozenset(abs(factor) for _, factor in address.terms if factor != 1)


def from_allocator(function: DwarfFunction, call: int, types: TypeReader) -> list[TypeCandidate]:
    """For a call of `operator new` in an inlined `allocate`, which casts and returns the result."""
    for inlined in function.inlined_at(call):
        if inlined.name == "allocate":
            target = types.type_of(inlined).target
            candidate = TypeCandidate(target, StridedOffset(0), Confidence.SURE, is_element=True)
            return [candidate] if target.size else []
        if "allocate" not in inlined.name and "operator_new" not in inlined.name:
            break
    return []


def from_ptr_write(
    function: DwarfFunction, ip: int, address: LinearValue, types: TypeReader
) -> Iterator[TypeCandidate]:
    """For a store in Rust's `ptr::write<T>`, through which `collect` fills untyped memory."""
    for inlined in function.inlined_at(ip)[:1]:
        is_write = inlined.name.startswith("write<") and len(address.bases) == 1
        origin = inlined.reference(DwAt.ABSTRACT_ORIGIN) if is_write else None
        for child in origin.children() if origin else ():
            if child.tag == DwTag.TEMPLATE_TYPE_PARAMETER:
                element, position = types.type_of(child), StridedOffset(0, _strides(address))
                is_number = element.kind in (TypeKind.INTEGER, TypeKind.FLOAT)
                if is_number and element.size in position.strides:
                    yield TypeCandidate(element, position, Confidence.LIKELY, is_element=True)


def _may_embed_elements(accessor: Die, element: DataType, types: TypeReader) -> bool:
    """Whether the accessor's object may store the elements inline, at an unknown offset."""
    origin = accessor.reference(DwAt.ABSTRACT_ORIGIN) or accessor
    this = next((each for each in origin.children() if each.tag == DwTag.FORMAL_PARAMETER), None)
    holder = types.type_of(this).target if this else None
    if holder and holder.template_name in _HEAP_CONTAINERS:
        return False
    return not holder or not holder.size or holder.size >= 2 * element.size


def from_accessors(
    function: DwarfFunction, code: Range, address: LinearValue, types: TypeReader
) -> Iterator[TypeCandidate]:
    """For `base + index * size`, if an accessor inlined in `code` returns a type of that size."""
    if len(address.bases) != 1 or not (strides := _strides(address)):
        return
    is_attained = all(isinstance(term, Iteration) for term, factor in address.terms if factor != 1)
    for inlined in function.inlined_within(code):
        if (result := types.type_of(inlined)).kind is not TypeKind.POINTER:
            continue
        element = result.target
        is_user_record = element.kind is TypeKind.RECORD and not element.is_library
        if not is_user_record and inlined.name not in ("operator[]", "at"):
            continue
        fits = element.size in strides and 0 <= address.constant < element.size
        if fits and not _may_embed_elements(inlined, element, types):
            position = StridedOffset(address.constant, strides, is_attained)
            yield TypeCandidate(element, position, Confidence.LIKELY, is_element=True)
