"""The layout of a class's objects, in the form that `memtrace types` prints for any language."""

from memtrace.model.program.layouts import Layout, Part
from memtrace.runtimes.hotspot.classes import JavaClass, JavaField
from memtrace.runtimes.hotspot.encodings import type_name
from memtrace.runtimes.hotspot.heap import JavaHeap
from memtrace.runtimes.interface import ObjectType
from memtrace.runtimes.memory import BadMemory


def _member(owner: str, name: str, kind: str, offset: int, size: int) -> Part:
    return Part("member", name, kind, f"{owner}.{name}", offset, size, None, ())


def _header(heap: JavaHeap, owner: str) -> Part:
    return _member(owner, "<header>", "", 0, heap.header_size)


def _field(heap: JavaHeap, owner: str, field: JavaField) -> Part:
    kind = ("static " if field.is_static else "") + type_name(field.signature)
    return _member(owner, field.name, kind, field.offset, heap.size_of(field.signature))


def _layout(heap: JavaHeap, name: str, size: int, members: list[Part]) -> Layout:
    """Put members in order of offset, with a hole for each gap. They must not overlap."""
    parts, end = [], 0
    for member in [*sorted(members, key=lambda part: part.offset), None]:
        start = member.offset if member else size
        if start < end:
            raise BadMemory("the fields of a class overlap")
        if start > end:
            parts.append(Part("hole", "", "", "", end, start - end, None, ()))
        if member:
            parts.append(member)
            end = start + member.size
    return Layout("class", name, size, heap.alignment, tuple(parts))


def _instance_fields(klass: JavaClass) -> list[JavaField]:
    """A subclass's fields can fill the gaps between inherited ones, so they form one flat list."""
    return [field for each in klass.lineage() for field in each.fields if not field.is_static]


def object_type(heap: JavaHeap, klass: JavaClass) -> ObjectType:
    """The type of an instance, or of an array, whose first element stands for them all."""
    name, members = klass.name, [_header(heap, klass.name)]
    if not klass.is_array:
        members += [_field(heap, name, field) for field in _instance_fields(klass)]
        return ObjectType(_layout(heap, name, klass.fixed_size, members))
    start, size = klass.fixed_size, klass.element_size
    members.append(_member(name, "length", "int", heap.header_size, 4))
    members.append(Part("member", "[]", name.removesuffix("[]"), name, start, size, None, ()))
    return ObjectType(_layout(heap, name, start + size, members), start, size)


def statics_type(heap: JavaHeap, class_class: JavaClass, klass: JavaClass) -> ObjectType:
    """The type of the `java.lang.Class` object of `klass`, which ends with its static fields."""
    name = f"Class<{klass.name}>"
    members = [_header(heap, name)]
    members += [_field(heap, name, field) for field in _instance_fields(class_class)]
    members += [_field(heap, klass.name, field) for field in klass.fields if field.is_static]
    end = max(member.offset + member.size for member in members)
    return ObjectType(_layout(heap, name, end + -end % heap.alignment, members))
