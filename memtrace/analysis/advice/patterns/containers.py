"""Tells which linked container an instruction walks, from names, from its type or from its code."""

import re

from memtrace.analysis.advice.languages import Container
from memtrace.analysis.advice.patterns.accesses import HotAccess
from memtrace.model.program.layouts import Layout
from memtrace.model.program.traits import AddressForm
from memtrace.timer.waiting.words import LoopKind, OriginKind

# The node types, functions and headers of libstdc++, libc++, Boost, Rust and Go.
_LIBRARY_CONTAINERS = {
    Container.HASH_TABLE: r"_Hash_node|_Hashtable|bits/hashtable|__hash_(node|table)"
    r"|std::(__1::)?unordered_|boost::unordered::detail::(?!foa)",
    Container.TREE: r"_Rb_tree|bits/stl_tree\.h|std::__1::__tree|/__tree:",
    Container.LIST: r"_List_(node|iterator|const_iterator|base)|_Fwd_list|bits/(stl|forward)_list"
    r"|__(forward_)?list_(node|iterator|const_iterator)|collections(::|/)linked_list"
    r"|container/list[./]",
}
# These are flat already, and they hide their addresses, so the user cannot prefetch them.
_FLAT_LIBRARY_CONTAINERS = re.compile(
    r"hashbrown|collections(::|/)(btree|hash)|absl::.*(btree|raw_hash_set)|::foa::|^runtime\.", re.M
)
_SHORT_LOOP = 6  # A loop of so few instructions has no room to choose between two links.
_BACK_LINK = re.compile(r"prev|back|parent|tail|last", re.I)


def library_container(access: HotAccess) -> Container | None:
    """The linked container of a standard library that the instruction belongs to."""
    matches = (c for c, names in _LIBRARY_CONTAINERS.items() if re.search(names, access.names))
    return next(matches, None)


def is_in_flat_library_container(access: HotAccess) -> bool:
    """Whether the instruction belongs to a library's B-tree or open-addressing hash table."""
    return bool(_FLAT_LIBRARY_CONTAINERS.search(access.names))


def _by_links(layout: Layout) -> Container | None:
    """A list's node has one forward pointer to its own type, and a tree's node has more."""
    own_name = re.split(r"::|\.", layout.name.partition("<")[0])[-1]
    mentions_itself = re.compile(rf"\b{re.escape(own_name)}\b").search
    links = [
        part
        for part in layout.parts
        if part.kind == "member" and mentions_itself(part.type) and not _BACK_LINK.search(part.name)
    ]
    if not links:
        return None
    is_single = len(links) == 1 and "[" not in links[0].type and links[0].size <= 16
    return Container.LIST if is_single else Container.TREE


def _by_code(access: HotAccess) -> Container | None:
    if access.traits.form == AddressForm.CHOSEN_POINTER:
        return Container.TREE
    if access.traits.form == AddressForm.POINTER_ARRAY:
        return Container.POINTER_ARRAY
    follows_link = access.origin == OriginKind.LINKED or access.loop.kind[0] >= LoopKind.CHAIN
    is_short = (
        access.loop.kind[0] == LoopKind.CHAIN or 0 < access.loop.instructions[0] <= _SHORT_LOOP
    )
    is_list = access.traits.form == AddressForm.POINTER or is_short
    return Container.LIST if follows_link and is_list else None


def container_of(access: HotAccess) -> Container | None:
    """A chained hash table looks like a list here, unless its bucket is loaded close by."""
    if found := library_container(access):
        return found
    if access.traits.form == AddressForm.BUCKET_CHAIN:
        return Container.HASH_TABLE
    if access.pattern != "dependent":  # A node's links do not matter if nothing follows them.
        return _by_code(access)
    return (_by_links(access.layout) if access.layout else None) or _by_code(access)
