"""What the standard libraries of C++ and Rust hide from their types.

Their containers keep elements behind pointers to a bare node or to bytes, and cast. The element's
type is then only in a template argument.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from memtrace.dwarf.types import Array, Member, Pointer, Shape, Type

# Room for one element, declared as bytes.
_BUFFERS = ("__gnu_cxx::__aligned_membuf", "__gnu_cxx::__aligned_buffer")
# For each bare node of libstdc++: the full node, and the templates that lead to one, each with
# the position of the element among its arguments.
_NODES = {
    "std::_Rb_tree_node_base": (
        "std::_Rb_tree_node",
        {"std::_Rb_tree": 1, "std::_Rb_tree_iterator": 0, "std::_Rb_tree_const_iterator": 0},
    ),
    "std::__detail::_Hash_node_base": ("std::__detail::_Hash_node", {"std::_Hashtable": 1}),
    "std::__detail::_List_node_base": (
        "std::_List_node",
        {"std::_List_base": 0, "std::_List_iterator": 0, "std::_List_const_iterator": 0},
    ),
    "std::_Fwd_list_node_base": (
        "std::_Fwd_list_node",
        {"std::_Fwd_list_base": 0, "std::_Fwd_list_iterator": 0},
    ),
}
_RUST_VECTOR, _RUST_TABLE = "alloc::raw_vec::RawVec", "hashbrown::raw::RawTable"
_RUST_LEAF = "alloc::collections::btree::node::LeafNode"
_BTREE_EDGES = 12
# A pointer in one of these is to an element of an array.
_SEQUENCES = (
    *("std::_Vector_base", "__gnu_cxx::__normal_iterator", "std::_Deque_iterator", "std::span"),
    *("std::vector", "core::slice::iter::Iter", "core::slice::iter::IterMut", _RUST_VECTOR),
)
# Functions of libstdc++ that return a node of the container that their argument is in.
NODE_TO_NODE = ("_ZSt18_Rb_tree_increment", "_ZSt18_Rb_tree_decrement")
OPERATOR_NEW = ("_Znwm", "_Znam")


class Pointee(NamedTuple):
    """What a pointer points to."""

    type: Type
    is_element: bool = False  # it is known to be one of an array
    side: int = 0  # -1 if it is only below the pointer, and 1 if only from the pointer up


def _record(name: str, members: list[Member], arguments: Sequence[Type]) -> Type:
    record = Type(Shape.RECORD, name, members[-1].offset + members[-1].size)
    record.members, record.arguments, record.is_library = members, list(arguments), True
    return record


@cache
def _node(template: str, base: Type, element: Type) -> Type:
    offset = base.size + -base.size % element.alignment
    members = [Member("", base, 0, is_base=True), Member("_M_storage", element, offset)]
    if template.endswith("_Hash_node"):  # not every table keeps this, but then nothing reads it
        end = offset + element.size
        members.append(Member("_M_hash_code", Type(Shape.INTEGER, "size_t", 8), end + -end % 8))
    return _record(f"{template}<{element.name}>", members, [element])


@cache
def _inner_node(leaf: Type) -> Type:
    """Every node of a BTreeMap is pointed to as a leaf, though most begin with one and go on."""
    edges = Array(Pointer(lambda: _inner_node(leaf)), _BTREE_EDGES)
    members = [Member("", leaf, 0, is_base=True), Member("edges", edges, leaf.size)]
    node = _record(leaf.name, members, leaf.arguments)
    node.is_rust = True
    return node


@cache
def members_of(record: Type) -> list[Member]:
    """A record's members, with an element in place of the bytes that are kept for it."""
    if record.is_library and record.template in _BUFFERS and record.arguments:
        return [Member("_M_storage", record.arguments[0], 0)]
    return record.members


def _full_node(target: Type, holders: Sequence[Type]) -> Type | None:
    if target.shape is Shape.POINTER:
        node = _full_node(target.target, holders) if target.target.shape is Shape.RECORD else None
        return Pointer(lambda: node) if node else None
    if target.shape is not Shape.RECORD or target.name not in _NODES:
        return None
    template, containers = _NODES[target.name]
    for holder in reversed(holders):
        position = 0 if holder.template == template else containers.get(holder.template)
        if position is not None and position < len(holder.arguments):
            return _node(template, target, holder.arguments[position])
    return None


def pointees(pointer: Type, holders: Sequence[Type]) -> list[Pointee]:
    """What a pointer leads to that is a member of `holders`, outermost first."""
    target = pointer.target
    start = max((at + 1 for at, each in enumerate(holders) if not each.is_library), default=0)
    holders = holders[start:]
    if target.is_rust and target.template == _RUST_LEAF:
        return [Pointee(_inner_node(target))]
    if holders and (node := _full_node(target, holders)):
        return [Pointee(node)]
    for holder in reversed(holders) if target.size == 1 else ():
        if holder.template == _RUST_VECTOR and holder.arguments:
            return [Pointee(holder.arguments[0], True)]
        if holder.template == _RUST_TABLE and holder.arguments:
            return [Pointee(holder.arguments[0], True, -1), Pointee(target, True, 1)]
    is_element = any(each.template in _SEQUENCES or _is_slice(each) for each in holders)
    return [] if target.shape is Shape.OPAQUE else [Pointee(target, is_element)]


def _is_slice(holder: Type) -> bool:
    return holder.is_rust and [member.name for member in holder.members] == ["data_ptr", "length"]


def is_tuple(record: Type) -> bool:
    """Whether it is of the library, but its members are the user's own."""
    return record.template == "std::pair" or (record.is_rust and record.name.startswith("("))
