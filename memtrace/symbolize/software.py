"""Providers of the `software` and `family` columns, which the advisor uses.

`software` says which runtimes and allocators a process contains. They are recognised by the names
of its mapped files, by the symbols that its executable defines, and by strings that survive
stripping. `family` identifies the processes that were forked from one parent.
"""

import os
import re
from collections.abc import Callable
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from memtrace.elf.file import Elf
from memtrace.elf.headers import DYNSYM, SYMTAB, ElfError
from memtrace.model.perf.records import PROT_EXEC
from memtrace.model.program.software import Software
from memtrace.model.samples import NA, Column
from memtrace.process.binary import Binary
from memtrace.process.image import Mapping, MappingView
from memtrace.symbolize.lookup import BatchLookup

_NONE = Software(0)
_FILE_NAMES = {
    Software.GLIBC: r"libc\.so\.6|libc-2\.\d+\.so",
    Software.JEMALLOC: r"libjemalloc\.so.*",
    Software.TCMALLOC: r"libtcmalloc\w*\.so.*",
    Software.CPYTHON | Software.FREE_THREADED_CPYTHON: r"(lib)?python3\.\d+d?td?(\.so.*)?",
    Software.CPYTHON: r"(lib)?python[23]\.\d+[a-z]*(\.so.*)?",
    Software.JVM: r"libjvm\.so",
    Software.NODE: r"node|nodejs|libnode\.so.*",
    Software.POSTGRES: r"postgres",
    # On Debian, redis-server is a link to redis-check-rdb.
    Software.REDIS: r"(redis|valkey|keydb)-(server|check-rdb)",
}
_GLIBC_LOADER = re.compile(r"ld-(linux.*\.so\.\d|2\.\d+\.so)")
# An executable defines one of these symbols if that software is linked into it.
_SYMBOLS = {
    b"__libc_malloc": Software.GLIBC,
    b"mallctl": Software.JEMALLOC,
    b"je_mallctl": Software.JEMALLOC | Software.PREFIXED_JEMALLOC,
    b"_rjem_mallctl": Software.JEMALLOC | Software.RUST_JEMALLOC,
    b"_rjem_malloc": Software.JEMALLOC | Software.RUST_JEMALLOC,
    b"tc_malloc": Software.TCMALLOC,
    b"Py_InitializeEx": Software.CPYTHON,
    b"_Py_DecRefShared": Software.CPYTHON | Software.FREE_THREADED_CPYTHON,
    b"napi_module_register": Software.NODE,
    b"PostmasterMain": Software.POSTGRES,
    b"redisSetProcTitle": Software.REDIS,
}


class _ProcessTraits(NamedTuple):
    software: int
    family: int


_TRAITS_CACHE: WeakKeyDictionary[MappingView, _ProcessTraits] = WeakKeyDictionary()
_BINARY_CACHE: WeakKeyDictionary[Binary, Software] = WeakKeyDictionary()


def _read_only_data(elf: Elf) -> bytes:
    if section := elf.named.get(b".rodata"):
        return elf.contents(section)
    return b"".join(elf.bytes_at(load.offset, load.file_size) for load in elf.loads)


def _from_strings(elf: Elf) -> Software:
    """Recognise builds of jemalloc and Redis by the option names in their string constants."""
    strings = _read_only_data(elf)
    found = Software.REDIS_THP_OPTION if b"\0disable-thp\0" in strings else _NONE
    if b"<jemalloc>: " in strings and b"MALLOC_CONF\0" in strings:
        found |= Software.JEMALLOC
        found |= _NONE if b"metadata_thp" in strings else Software.OLD_JEMALLOC
        found |= Software.PREFIXED_JEMALLOC if b"JE_MALLOC_CONF\0" in strings else _NONE
        found |= Software.RUST_JEMALLOC if b"_RJEM_MALLOC_CONF\0" in strings else _NONE
    return found


def _inspect_executable(elf: Elf) -> Software:
    found = Software.GO if {b".gopclntab", b".go.buildinfo"} & elf.named.keys() else _NONE
    for section in elf.sections:
        if section.type in (SYMTAB, DYNSYM):
            symbols, strings = elf.symbols(section)
            defined = symbols["name"][symbols["section"] != 0]
            for name, software in _SYMBOLS.items():
                offsets = [match.start() for match in re.finditer(name + b"\0", strings)]
                if np.isin(offsets, defined).any():
                    found |= software
    return found | _from_strings(elf)


def _inspect_loader(elf: Elf) -> Software:
    """glibc's dynamic loader contains the names of all the tunables that it knows."""
    segments = (elf.bytes_at(load.offset, load.file_size) for load in elf.loads)
    has_tunable = any(b"glibc.malloc.hugetlb" in segment for segment in segments)
    return _NONE if has_tunable else Software.OLD_GLIBC


def _inspect(binary: Binary | None, inspector: Callable[[Elf], Software]) -> Software:
    """Apply `inspector` once per binary. A missing or damaged file tells nothing."""
    if not (binary and binary.elf):
        return _NONE
    if binary not in _BINARY_CACHE:
        try:
            _BINARY_CACHE[binary] = inspector(binary.elf)
        except ElfError:
            _BINARY_CACHE[binary] = _NONE
    return _BINARY_CACHE[binary]


def _file_name(mapping: Mapping) -> str:
    return os.path.basename(mapping.record.path.removesuffix(" (deleted)"))


def _traits(view: MappingView) -> _ProcessTraits:
    code = [
        each
        for each in view.mappings
        if each.record.prot & PROT_EXEC and each.binary
        if each.name.startswith("/") and not each.name.startswith("/memfd:")
    ]
    if not code:
        return _ProcessTraits(NA, NA)
    executable = next((each for each in code if ".so" not in _file_name(each)), code[0])
    found, loaders = _inspect(executable.binary, _inspect_executable), []
    for mapping in code:
        name = _file_name(mapping)
        for software, pattern in _FILE_NAMES.items():
            found |= software if re.fullmatch(pattern, name) else _NONE
        if name.startswith("libjemalloc"):
            found |= _inspect(mapping.binary, _from_strings)
        elif _GLIBC_LOADER.fullmatch(name):
            found |= _inspect(mapping.binary, _inspect_loader)
            loaders.append(mapping)
    # exec randomizes the addresses of the executable and its loader, whereas fork keeps them.
    layout = tuple((each.record.inode, each.record.start) for each in (executable, *loaders[:1]))
    return _ProcessTraits(found, hash(layout) & NA >> 1)


def _column(lookup: BatchLookup, trait: str) -> Column:
    column = np.full(len(lookup.samples), NA, np.uint64)
    for _, image, rows in lookup.symbolizer.spaces.by_image(lookup.samples):
        if image.view not in _TRAITS_CACHE:
            _TRAITS_CACHE[image.view] = _traits(image.view)
        column[rows] = int(getattr(_TRAITS_CACHE[image.view], trait))
    return column


def software(lookup: BatchLookup) -> Column:
    """Return the `Software` flags of each sample's process."""
    return _column(lookup, "software")


def family(lookup: BatchLookup) -> Column:
    """Return a number that processes share if they were forked from one, with no exec since."""
    return _column(lookup, "family")
