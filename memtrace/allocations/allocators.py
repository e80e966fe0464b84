"""The functions of an ELF file that allocate and free, and where to probe them."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from memtrace.allocations.machinecode import FUNCTION, MachineCode
from memtrace.allocations.tables import ENDS_AT_EXIT, Action, Change
from memtrace.elf.file import Elf
from memtrace.elf.headers import DYNSYM, SYMTAB
from memtrace.symbolize.buildid.debug_files import DebugFiles

Point = tuple[int, int]  # an offset in the file, and the probe's cookie

# Those of the C library's names, bundled jemalloc, Rust's jemalloc and tcmalloc.
_PREFIXES = ("", "je_", "_rjem_", "tc_")
_FAMILY = {
    Action.MALLOC: "malloc valloc pvalloc mallocx malloc_with_usize malloc_skip_new_handler",
    Action.CALLOC: "calloc calloc_with_usize",
    Action.MEMALIGN: "memalign aligned_alloc",
    Action.POSIX_MEMALIGN: "posix_memalign",
    Action.REALLOC: "realloc rallocx realloc_with_usize",
    Action.REALLOCARRAY: "reallocarray",
    Action.XALLOCX: "xallocx",
    Action.FREE: "free cfree dallocx sdallocx free_sized free_aligned_sized free_with_usize",
}
_ALIGNED, _NO_THROW = ("", "St11align_val_t"), ("", "RKSt9nothrow_t")
_NEW = [f"_Zn{kind}m{a}{n}" for kind in "wa" for a in _ALIGNED for n in _NO_THROW]
_DELETE = [
    f"_Zd{kind}Pv{size}{a}{n}"
    for kind in "la"
    for size in ("", "m")
    for a in _ALIGNED
    for n in _NO_THROW
]
_MAPPING = {"mmap": Action.MMAP, "mmap64": Action.MMAP}
_MAPPING |= {"munmap": Action.MUNMAP, "mremap": Action.MREMAP}
_SPAWNING = ("vfork", "posix_spawn", "posix_spawnp", "pidfd_spawn", "pidfd_spawnp")
_LINKER_HOOK = "_dl_debug_state"  # the dynamic linker calls it for debuggers, around each change
_FAMILY_NAMES = {
    prefix + name: action
    for prefix in _PREFIXES
    for action, names in _FAMILY.items()
    for name in names.split()
}
ALLOCATING = frozenset(
    {name for name, action in _FAMILY_NAMES.items() if action != Action.FREE}
    | {*_NEW, "mmap", "mmap64", "mremap"}
)
_ENTRY_AT = 24  # in the header of a 64-bit file


@dataclass
class Probes:
    """Where to probe one file."""

    entries: list[Point] = field(default_factory=list)
    returns: list[Point] = field(default_factory=list)  # for return probes
    exits: list[Point] = field(default_factory=list)  # `ret` instructions, in their place
    loading: list[Point] = field(default_factory=list)
    forking: list[Point] = field(default_factory=list)  # fork's exits, then entries like fork's
    has_malloc: bool = False


def _occurrences(strings: bytes, name: str) -> Iterator[int]:
    """A linker may store a name as the end of a longer one."""
    return (match.start() for match in re.finditer(re.escape(os.fsencode(name)) + b"\0", strings))


def _definitions(tables: Iterable[Elf], names: Sequence[str]) -> Iterator[tuple[str, int]]:
    """Names and addresses. A name has several if it has old versions, or a static namesake."""
    for elf in tables:
        for section in filter(None, map(elf.first, (SYMTAB, DYNSYM))):
            symbols, strings = elf.symbols(section)
            wanted = {at: name for name in names for at in _occurrences(strings, name)}
            is_function = (symbols["info"] & 15 == FUNCTION) & (symbols["section"] != 0)
            chosen = symbols[is_function & np.isin(symbols["name"], list(wanted))]
            # A global function comes last, and so beats a static one of the same name.
            for symbol in chosen[np.argsort(chosen["info"] >> 4 != 0, kind="stable")]:
                yield wanted[int(symbol["name"])], int(symbol["value"])


def defined_functions(tables: Iterable[Elf], names: Iterable[str]) -> dict[str, int]:
    """The address of each of `names` that the files' symbol tables define."""
    return dict(_definitions(tables, list(names)))


def _symbol_files(elf: Elf, path: str, root: str) -> list[Elf]:
    """A library exports its allocator, but a stripped program may hide one."""
    if elf.has_symtab or ".so" in os.path.basename(path):
        return [elf]
    return [elf, *(each for each in DebugFiles(elf, path, ["/", root], ()) if each.has_symtab)]


def _actions(tables: list[Elf]) -> tuple[dict[str, Action], dict[str, int]]:
    """The names worth probing, and addresses that include theirs."""
    signs = [prefix + name for prefix in _PREFIXES for name in ("malloc", "mallocx")]
    if not (defined := defined_functions(tables, [*signs, "mmap", _LINKER_HOOK])):
        return {}, {}
    actions = dict(_MAPPING)
    if prefixes := [it for it in _PREFIXES if {it + "malloc", it + "mallocx"} & defined.keys()]:
        actions |= {
            prefix + name: action
            for prefix in prefixes
            for action, names in _FAMILY.items()
            for name in names.split()
        }
        # A `new` in a file with no malloc, as that of libstdc++, calls one that has probes.
        actions |= dict.fromkeys(_NEW, Action.MALLOC) | dict.fromkeys(_DELETE, Action.FREE)
    defined = defined_functions(tables, [*actions, "_Fork", "fork", _LINKER_HOOK])
    return {name: action for name, action in actions.items() if name in defined}, defined


def find_probes(elf: Elf, path: str, root: str, replaces_returns: bool) -> Probes:
    """With `replaces_returns`, functions that cannot throw get the kernel's return probes.

    Such a probe swaps the return address for one that no unwinder knows, so an exception that
    passed it would end the program. `new` therefore always has its exits probed instead.
    """
    tables, code, probes = _symbol_files(elf, path, root), MachineCode(elf), Probes()
    actions, defined = _actions(tables)

    def points(address: int, cookie: int) -> list[Point]:
        offset = code.offset_of(address)
        return [] if offset is None else [(offset, int(cookie))]

    def own(name: str) -> int | None:
        return defined_functions(tables, [name]).get(name)

    throwing = {defined[name] for name in _NEW if name in actions}
    by_address = {defined[name]: action for name, action in actions.items()}
    exits: set[int] = set()
    for start, action in sorted(by_address.items(), key=lambda pair: pair[1]):
        entry = code.cheapest_entry(start, 1 if action in (Action.MALLOC, Action.FREE) else 4)
        if action in (Action.FREE, Action.MUNMAP):
            probes.entries += points(entry, action)
        elif replaces_returns and start not in throwing:
            probes.entries += points(entry, action)
            probes.returns += points(entry, 0)
        else:
            probes.entries += points(entry, action | ENDS_AT_EXIT)
            exits |= code.exits(start, own)
    probes.exits = [point for address in sorted(exits) for point in points(address, ENDS_AT_EXIT)]
    probes.has_malloc = Action.MALLOC in by_address.values()
    if _LINKER_HOOK in defined:
        probes.loading = points(code.cheapest_entry(defined[_LINKER_HOOK]), Change.LOADED)
    if fork := defined.get("_Fork") or defined.get("fork"):
        for end in sorted(code.exits(fork, own)):
            probes.forking += points(end, Change.FORKED)
        for start in sorted({fork, *(address for _, address in _definitions(tables, _SPAWNING))}):
            probes.forking += points(code.cheapest_entry(start), Change.FORKING)
    return probes


def program_start(elf: Elf) -> list[Point]:
    """Where a program can be made to wait before it runs, if it has no dynamic linker."""
    code = MachineCode(elf)
    entry = int.from_bytes(elf.bytes_at(_ENTRY_AT, 8), "little")
    offset = code.offset_of(code.cheapest_entry(entry))
    return [] if offset is None else [(offset, Change.LOADED)]
