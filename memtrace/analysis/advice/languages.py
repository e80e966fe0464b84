"""What a remedy says in each programming language, and how a finding's language is told.

To support another language, add it to `Language`, `_EXTENSIONS` and the tables below. A language
that a table lacks gets the wording for C.
"""

import os
import re
from enum import Enum

from memtrace.model.program.software import Software


class Language(Enum):
    """The language of some code."""

    C = "C"
    CPP = "C++"
    RUST = "Rust"
    GO = "Go"
    FORTRAN = "Fortran"


class Container(Enum):
    """A linked data structure. The value is its name in a finding."""

    LIST = "linked list"
    TREE = "tree"
    HASH_TABLE = "chained hash table"
    POINTER_ARRAY = "array of pointers"


_EXTENSIONS = {
    Language.CPP: (".cc", ".cpp", ".cxx", ".c++", ".hh", ".hpp", ".hxx", ".tcc"),
    Language.C: (".c",),
    Language.RUST: (".rs",),
    Language.GO: (".go",),
    Language.FORTRAN: (".f", ".f90", ".f95", ".f03", ".f08"),
}
# A Rust function's path starts with its crate, in lower case, or with `<Type as Trait>`. Rust's std
# has a module next, where C++'s has a template, a function or a reserved name.
_RUST_PATH = re.compile(r"<|std::[a-z]\w*::|(?!(std|boost|absl)::)[a-z]\w*::")

# What takes the place of each linked container. For a tree, it is one that keeps the keys in order.
_FLAT_CONTAINERS = {
    Language.C: {
        Container.LIST: "an array",
        Container.TREE: "a B-tree, or a sorted array with binary search",
        Container.HASH_TABLE: "a hash table with open addressing",
        Container.POINTER_ARRAY: "an array of structs",
    },
    Language.CPP: {
        Container.LIST: "a std::vector",
        Container.TREE: "absl::btree_map, or a sorted std::vector with std::lower_bound",
        Container.HASH_TABLE: "a hash table with open addressing, such as absl::flat_hash_map or "
        "boost::unordered_flat_map",
        Container.POINTER_ARRAY: "a std::vector<T>, or one for each derived class",
    },
    Language.RUST: {
        Container.LIST: "a Vec or a VecDeque",
        Container.TREE: "a BTreeMap, or a sorted Vec with binary_search",
        Container.HASH_TABLE: "std's HashMap, which has open addressing",
        Container.POINTER_ARRAY: "a Vec<T>, with an enum in place of a trait object",
    },
    Language.GO: {
        Container.LIST: "a slice",
        Container.TREE: "a B-tree, or a sorted slice with sort.Search",
        Container.HASH_TABLE: "the built-in map, or a slice with open addressing",
        Container.POINTER_ARRAY: "a []T in place of the []*T",
    },
}

# How to prefetch. A language that is missing here has no way to.
PREFETCH_CALLS = {
    Language.C: "__builtin_prefetch(address)",
    Language.CPP: "__builtin_prefetch(address)",
    Language.RUST: "std::arch::x86_64::_mm_prefetch(address, _MM_HINT_T0)",
}


def flat_container(container: Container, language: Language) -> str:
    """Name the container to use in place of a linked one."""
    return _FLAT_CONTAINERS.get(language, _FLAT_CONTAINERS[Language.C])[container]


def language_of(line: str, function: str, software: Software) -> Language:
    """Tell the language from a source line's file, or else from the form of a function's name."""
    extension = os.path.splitext(line.rpartition(":")[0])[1].lower()
    for language, extensions in _EXTENSIONS.items():
        if extension in extensions:
            return language
    if Software.GO in software:
        return Language.GO
    if not line and "(" not in function and _RUST_PATH.match(function):
        return Language.RUST
    is_cpp = "/c++/" in line or any(mark in function for mark in ("::", "(", "<"))
    return Language.CPP if is_cpp else Language.C
