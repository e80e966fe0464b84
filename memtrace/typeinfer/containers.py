"""The element types that the standard containers of C++ and Rust hide from DWARF.

A container keeps its elements behind a pointer to a base node or to bytes, and casts that pointer
on use. The element type then appears only as a template argument. This module knows the containers
of libstdc++ and Rust, and gives such a pointer the target type that it really has.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from memtrace.dwarf.types import ArrayType, DataMember, DataType, PointerType, TypeKind

# Storage for one element, which is declared as an array of bytes.
_RAW_STORAGE = ("__gnu_cxx::__aligned_membuf", "__gnu_cxx::__aligned_buffer")
# For each base node of libstdc++: the template of the full node, and the templates that point to
# such nodes, each with the position of the element type among its arguments.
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
_RUST_VECTOR, _RUST_HASH_TABLE = "alloc::raw_vec::RawVec", "hashbrown::raw::RawTable"
_RUST_BTREE_LEAF = "alloc::collections::btree::node::LeafNode"
_BTREE_EDGES = 12
# A pointer inside one of these templates points to an element of an array.
_SEQUENCES = (
    *("std::_Vector_base", "__gnu_cxx::__normal_iterator", "std::_Deque_iterator", "std::span"),
    *("std::vector", "core::slice::iter::Iter", "core::slice::iter::IterMut", _RUST_VECTOR),
)
# Functions of libstdc++ that return another node of the tree that their argument is in.
TREE_ITERATOR_STEPS = ("_ZSt18_Rb_tree_increment", "_ZSt18_Rb_tree_decrement")
OPERATOR_NEW = ("_Znwm", "_Znam")


class Pointee(NamedTuple):
    """The object that a pointer points to."""

    type: DataType
    is_element: bool = False  # It is known to be an element of an array.
    side: int = 0  # -1 if the type holds only below the pointer, and 1 if only at or above it


def _synthesize(name: str, members: list[DataMember], arguments: Sequence[DataType]) -> DataType:
    """A library record that DWARF may not describe."""
    record = DataType(TypeKind.RECORD, name, members[-1].offset + members[-1].size)
    record.members, record.template_arguments, record.is_library = members, list(arguments), True
    return record


@cache
def _node_type(template: str, base: DataType, element: DataType) -> DataType:
    """A full node of libstdc++: the links of its base, followed by the element."""
    offset = base.size + -base.size % element.alignment
    members = [DataMember("", base, 0, is_base=True), DataMember("_M_storage", element, offset)]
    if template.endswith("_Hash_node"):  # A table that caches no hash never reads this member.
        end, size_t = offset + element.size, DataType(TypeKind.INTEGER, "size_t", 8)
        members.append(DataMember("_M_hash_code", size_t, end + -end % 8))
    return _synthesize(f"{template}<{element.name}>", members, [element])


@cache
def _btree_node_type(leaf: DataType) -> DataType:
    """A BTreeMap points to every node as a leaf, but an internal node adds edges after the leaf."""
    edges = ArrayType(PointerType(lambda: _btree_node_type(leaf)), _BTREE_EDGES)
    members = [DataMember("", leaf, 0, is_base=True), DataMember("edges", edges, leaf.size)]
    node = _synthesize(leaf.name, members, leaf.template_arguments)
    node.is_rust = True
    return node


@cache
def members_of(record: DataType) -> list[DataMember]:
    """A record's members, with the element type in place of raw storage for an element."""
    if record.is_library and record.template_name in _RAW_STORAGE and record.template_arguments:
        return [DataMember("_M_storage", record.template_arguments[0], 0)]
    return record.members


def _downcast_node(target: DataType, holders: Sequence[DataType]) -> DataType | None:
    """The full node type for a base node, or for a pointer to one, such as a hash bucket."""
    if target.kind is TypeKind.POINTER:
        is_to_record = target.target.kind is TypeKind.RECORD
        node = _downcast_node(target.target, holders) if is_to_record else None
        return PointerType(lambda: node) if node else None
    if target.kind is not TypeKind.RECORD or target.name not in _NODES:
        return None
    template, containers = _NODES[target.name]
    for holder in reversed(holders):
        position = 0 if holder.template_name == template else containers.get(holder.template_name)
        if position is not None and position < len(holder.template_arguments):
            return _node_type(template, target, holder.template_arguments[position])
    return None


def _is_rust_slice(holder: DataType) -> bool:
    return holder.is_rust and [member.name for member in holder.members] == ["data_ptr", "length"]


def pointees(pointer: DataType, holders: Sequence[DataType]) -> list[Pointee]:
    """What a pointer member points to. `holders` are the records around it, outermost first."""
    target = pointer.target
    start = max((at + 1 for at, each in enumerate(holders) if not each.is_library), default=0)
    holders = holders[start:]  # the library types inside the user's innermost type
    if target.is_rust and target.template_name == _RUST_BTREE_LEAF:
        return [Pointee(_btree_node_type(target))]
    if holders and (node := _downcast_node(target, holders)):
        return [Pointee(node)]
    for holder in reversed(holders) if target.size == 1 else ():
        if holder.template_name == _RUST_VECTOR and holder.template_arguments:
            return [Pointee(holder.template_arguments[0], True)]
        if holder.template_name == _RUST_HASH_TABLE and holder.template_arguments:
            # hashbrown points at its control bytes, and stores the entries just below them.
            return [Pointee(holder.template_arguments[0], True, -1), Pointee(target, True, 1)]
    is_element = any(each.template_name in _SEQUENCES or _is_rust_slice(each) for each in holders)
    return [] if target.kind is TypeKind.OPAQUE else [Pointee(target, is_element)]


def is_tuple(record: DataType) -> bool:
    """Whether a library type is a pair or a tuple, whose members mean something to the user."""
    return record.template_name == "std::pair" or (record.is_rust and record.name.startswith("("))
