"""Tells a program's own code from that of libraries, by its binary, source file or name.

Toolchains and package managers can be installed anywhere, so most patterns match the directories
that they create and not a fixed prefix. Nothing here reads a file.
"""

import os
import re
from enum import IntEnum
from functools import lru_cache


class BinaryOrigin(IntEnum):
    """Whose a binary is, in order of how likely the user is to be working on it."""

    OWN = 0
    INSTALLED = 1  # a program of the distribution, or a shared library of any package manager
    TOOLCHAIN = 2  # the C library, a language's runtime library or an allocator


_PACKAGE_DIRECTORIES = (
    r"/(site|dist)-packages/|/node_modules/|/nix/store/|/gnu/store/|/\.conan2?/|/linuxbrew/"
    r"|/vcpkg_installed/|/vcpkg/(installed|buildtrees)/|/spack/opt/|/_deps/[^/]+-(src|build)/"
    r"|/(\.?conda|(ana|mini)conda\d?|miniforge\d?|(micro)?mamba\w*|\.pixi)/(envs/[^/]+/)?"
    r"(include|lib|[^/]+-linux-gnu)/|/\.local/(include|lib)/"
)
_TOOLCHAIN_BINARY = re.compile(
    r"^\[|/(ld(64)?[-.]|libstd-[0-9a-f]+\.so"
    r"|lib(c|m|mvec|pthread|dl|rt|stdc\+\+|c\+\+|c\+\+abi|gcc_s|unwind|atomic|gfortran|g?omp|iomp5"
    r"|[at]san|(je|tc|mi|tbb)malloc\w*)(-[\d.]+|\.musl-\w+)?\.so)[^/]*$"
)
_INSTALLED_BINARY = re.compile(
    r"^(/usr)?/(s?bin|lib(32|64|exec)?)/"
    rf"|(^/usr/local/lib(64)?/|^/opt/(intel|amd|nvidia)/|{_PACKAGE_DIRECTORIES}).*\.so(\.|$)"
)
_LIBRARY_SOURCE = re.compile(
    # System headers, those of compilers, and the sources of their libraries.
    r"/usr/(local/)?include/|^/usr/(lib(64)?|share)/|/include/([^/]+/)?c\+\+/"
    r"|/lib(64)?/(gcc(-cross)?|clang)/|(^|/)(libstdc\+\+-v3|libgcc|libgfortran|libcxx(abi)?)/"
    r"|(^|/)sysdeps/(x86|aarch64|unix|nptl|generic)|/g?libc-\d[^/]*/|/musl-\d[^/]*/"
    r"|/include/(boost|absl|eigen3|Eigen)/"
    # Rust's library, and Cargo's downloads.
    r"|^/rustc/|^/rust/deps/|(^|/)library/(std|core|alloc|stdarch|portable-simd)/.*\.rs$"
    r"|/(registry/src|cargo/registry|git/checkouts)/.*\.rs$|(^|/)vendor/.*\.(rs|go|s)$"
    # Go's module cache, and code that has no source file.
    r"|@v\d+\.\d+\.\d[^/]*/.*\.(go|s)$|(^|/)(<[^/]*>|_cgo_[^/]*)$"
    rf"|{_PACKAGE_DIRECTORIES}"
)
# GOROOT can be anywhere, and -trimpath removes it, so Go's library is known by its import paths.
_GO_PACKAGES = (
    "(archive|compress|container|database|debug|go|index|internal|text)(?=/)|bufio|bytes|cmp|context"
    "|crypto|embed|encoding|errors|expvar|flag|fmt|hash|html|image|io|iter|log|maps|math|mime|net|os"
    "|path|plugin|reflect|regexp|runtime|slices|sort|strconv|strings|sync|syscall|testing|time"
    "|unicode|unique|weak"
)
_GO_LIBRARY_FUNCTION = re.compile(rf"({_GO_PACKAGES})(/[\w/]+)?\.|type[.:]|go[.:]\w+\.")
_GO_LIBRARY_SOURCE = re.compile(rf"(^|/)({_GO_PACKAGES})/")
_LIBRARY_FUNCTION = re.compile(
    r"<*&?(mut )?(std|__gnu_cxx|__cxxabiv1|alloc|core|hashbrown|__rustc|boost|absl|Eigen)::"
    r"|<(\[?[A-Z]\w?\]?|[iuf](\d+|size)|str) as (std|alloc|core)::|operator (new|delete)|.*@plt$"
    # Names that begin with an underscore are reserved, except for mangled ones and Fortran's.
    r"|_(?![ZR]|_\w+_MOD_)\w+$"
    # What a static program has of the C library.
    r"|(mem|str|wcs)(n?(cpy|cmp|len|cat|dup)|move|set|r?chr|str)$|(m|c|re)alloc$|c?free$"
    r"|(qsort(_r)?|msort_with_tmp|bsearch|sysmalloc|start_thread|clone3?)$"
)
_CLONE_SUFFIX = re.compile(
    r"( \[clone [^]]*\]|\.(constprop|isra|part|lto_priv|llvm|localalias|_omp_fn)(\.\d+)+"
    r"|(?<!^main)\.cold(\.\d+)?)+$"
)


def without_clone_suffix(function: str) -> str:
    """The name in the source of a function that the compiler has split or specialized."""
    return _CLONE_SUFFIX.sub("", function)


@lru_cache(1024)
def binary_origin(path: str) -> BinaryOrigin:
    """Classify a program or shared library by its path."""
    if _TOOLCHAIN_BINARY.search(path):
        return BinaryOrigin.TOOLCHAIN
    return BinaryOrigin.INSTALLED if _INSTALLED_BINARY.search(path) else BinaryOrigin.OWN


@lru_cache(1 << 14)
def is_library_function(function: str, source: str = "") -> bool:
    """Whether a function is a library's. Its name decides only if its source file is unknown.

    So a specialization of std::hash in the user's own file is the user's.
    """
    if not source:
        name = without_clone_suffix(function)
        return bool(_LIBRARY_FUNCTION.match(name) or _GO_LIBRARY_FUNCTION.match(name))
    source = os.path.normpath(source)
    if source.endswith((".go", ".s")) and _GO_LIBRARY_SOURCE.search(source):
        # The runtime also defines functions of other packages, and some that have no package.
        has_package = "." in function.removesuffix(".abi0")
        if not has_package or _GO_LIBRARY_FUNCTION.match(function):
            return True
    return bool(_LIBRARY_SOURCE.search(source))
