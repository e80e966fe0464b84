"""The catalogue of functions that get probes: those of the allocators, and the process hooks.

A function's prototype is written with a letter for each of its leading arguments:

    p   the block that it releases or resizes
    r   a reference to the block's address, as in posix_memalign
    s   the size; with two, it is their product
    h   an explicit heap or pool, which can be released as a whole
    -   anything else
"""

import os
import struct
from typing import NamedTuple

from memtrace.allocations.tables import BlockFamily, Notification, Operation
from memtrace.elf.file import Elf
from memtrace.symbolize.buildid.debug_files import DebugFiles
from memtrace.x86.registers import ARGUMENT_REGISTERS, Register

_FIRST_ARGUMENT = 2  # its index among the operands of ENTRY_COOKIE


class Prototype(NamedTuple):
    """What an allocator's function does, and what its arguments mean."""

    operation: Operation
    arguments: str
    family: BlockFamily = BlockFamily.HEAP

    @property
    def size_registers(self) -> frozenset[Register]:
        """The registers in which it takes the size."""
        pairs = zip(ARGUMENT_REGISTERS, self.arguments, strict=False)
        return frozenset(register for register, letter in pairs if letter == "s")

    @property
    def cookie(self) -> int:
        """The cookie of its entry probe, as an ENTRY_COOKIE."""
        letters = list(enumerate(self.arguments, _FIRST_ARGUMENT))
        block = next((index for index, letter in letters if letter in "pr"), 0)
        size, count, *_ = [index for index, letter in letters if letter == "s"] + [1, 1]
        family = self.family | BlockFamily.ARENA * ("h" in self.arguments)
        packed = struct.pack(
            "6B", self.operation, family, block, size, count, "r" in self.arguments
        )
        return int.from_bytes(packed, "little")


def _catalogue(prefix: str = "", **by_operation: dict[str, str]) -> dict[str, Prototype]:
    """Each keyword is an operation, and maps argument letters to the names that take them."""
    return {
        prefix + name: Prototype(Operation[operation.upper()], arguments)
        for operation, by_arguments in by_operation.items()
        for arguments, names in by_arguments.items()
        for name in names.split()
    }


def _malloc_family(prefix: str) -> dict[str, Prototype]:
    """The functions of the C library, with the extensions of jemalloc, Redis and tcmalloc."""
    return _catalogue(
        prefix,
        allocate={
            "s": "malloc valloc pvalloc mallocx malloc_with_usize malloc_skip_new_handler",
            "ss": "calloc calloc_with_usize",
            "-s": "memalign aligned_alloc",
            "r-s": "posix_memalign",
        },
        reallocate={
            "ps": "realloc reallocf rallocx realloc_with_usize",
            "pss": "reallocarray",
            "rss": "reallocarr",
        },
        resize={"ps": "xallocx"},
        free={"p": "free cfree dallocx sdallocx free_sized free_aligned_sized free_with_usize"},
    )


def _combinations(*parts: str) -> str:
    """All names that take one alternative from each part. Alternatives are separated by `|`."""
    names = [""]
    for part in parts:
        names = [name + alternative for name in names for alternative in part.split("|")]
    return " ".join(names)


_CXX_OPTIONS = ("|St11align_val_t", "|RKSt9nothrow_t")
_CXX = _catalogue(
    allocate={"s": _combinations("_Znwm|_Znam", *_CXX_OPTIONS)},
    free={"p": _combinations("_ZdlPv|_ZdaPv", "|m", *_CXX_OPTIONS)},
)
_TCMALLOC = _catalogue(
    "tc_",
    allocate={"s": _combinations("new|newarray", "|_aligned", "|_nothrow")},
    free={"p": _combinations("delete|deletearray", "|_sized", "|_aligned", "|_nothrow")},
)
_MI_ALIGNED = "|_aligned|_aligned_at"
_MIMALLOC = _catalogue(
    "mi_",
    allocate={
        "s": _combinations("malloc|zalloc|new", _MI_ALIGNED + "|_small", "|_nothrow"),
        "ss": _combinations("calloc", _MI_ALIGNED) + " mallocn new_n",
        "hs": _combinations("heap_malloc|heap_zalloc", _MI_ALIGNED + "|_small") + " heap_alloc_new",
        "hss": _combinations("heap_calloc", _MI_ALIGNED) + " heap_mallocn heap_alloc_new_n",
    },
    reallocate={
        "ps": _combinations("realloc|rezalloc", _MI_ALIGNED) + " new_realloc expand _expand",
        "pss": _combinations("recalloc", _MI_ALIGNED)
        + " reallocn new_reallocn aligned_recalloc aligned_offset_recalloc",
        "hps": _combinations("heap_realloc|heap_rezalloc", _MI_ALIGNED) + " heap_reallocf",
        "hpss": _combinations("heap_recalloc", _MI_ALIGNED) + " heap_reallocn",
    },
    duplicate={"": "strdup strndup mbsdup", "h": "heap_strdup heap_strndup"},
    free={"p": _combinations("free", "|_size", "|_aligned")},
    free_arena={"": "heap_destroy"},
)
_TBB = _catalogue(
    allocate={
        "s": "scalable_aligned_malloc",
        "hs": "_ZN3rml11pool_mallocEPNS_10MemoryPoolEm "
        "_ZN3rml19pool_aligned_mallocEPNS_10MemoryPoolEmm",
    },
    reallocate={
        "ps": "scalable_aligned_realloc __TBB_malloc_safer_realloc "
        "__TBB_malloc_safer_aligned_realloc",
        "hps": "_ZN3rml12pool_reallocEPNS_10MemoryPoolEPvm "
        "_ZN3rml20pool_aligned_reallocEPNS_10MemoryPoolEPvmm",
    },
    free={
        "p": "scalable_aligned_free __TBB_malloc_safer_free",
        "-p": "_ZN3rml9pool_freeEPNS_10MemoryPoolEPv",
    },
    free_arena={
        "": "_ZN3rml10pool_resetEPNS_10MemoryPoolE _ZN3rml12pool_destroyEPNS_10MemoryPoolE"
    },
)
# By the prefix of their `malloc`. Redis gives jemalloc the second, and Rust the third. A `new` in a
# file with no `malloc`, such as libstdc++, needs no probe, because the `malloc` that it calls has.
_ALLOCATORS = {
    prefix: _malloc_family(prefix) | _CXX | extras
    for prefix, extras in {
        "": {},
        "je_": {},
        "_rjem_": {},
        "tc_": _TCMALLOC,
        "mi_": _MIMALLOC,
        "scalable_": _TBB,
    }.items()
}
_MAPPING = {
    "mmap": Prototype(Operation.ALLOCATE, "ps--", BlockFamily.MAPPING),
    "mmap64": Prototype(Operation.ALLOCATE, "ps--", BlockFamily.MAPPING),
    "mremap": Prototype(Operation.REALLOCATE, "p-s", BlockFamily.MAPPING),
    "munmap": Prototype(Operation.FREE, "p-", BlockFamily.MAPPING),
}
_ALL = {name: each for group in (*_ALLOCATORS.values(), _MAPPING) for name, each in group.items()}
ALLOCATING = frozenset(name for name in _ALL if _ALL[name].operation > Operation.FREE_ARENA)
PROTOTYPE_BY_COOKIE = {each.cookie: each for each in _ALL.values()}

_LINKER_HOOK = "_dl_debug_state"  # The dynamic linker calls it for debuggers, around each change.
_SPAWNING = ("vfork", "posix_spawn", "posix_spawnp", "pidfd_spawn", "pidfd_spawnp")
_HOOKS = {
    _LINKER_HOOK: [Notification.LOADED],
    "mprotect": [Notification.PATCHING],
    "_exit": [Notification.EXITED],
    "execve": [Notification.EXITED, Notification.EXECUTING],
    **{name: [Notification.FORKING] for name in _SPAWNING},
    **{name: [Notification.FORKED, Notification.FORKING] for name in ("_Fork", "fork")},
}

Role = Prototype | Notification  # why a function gets probes


def _symbol_files(elf: Elf, path: str, root: str) -> list[Elf]:
    """A library exports its allocator, but that of a stripped program is only in a debug file."""
    if elf.has_symtab or ".so" in os.path.basename(path):
        return [elf]
    return [elf, *(each for each in DebugFiles(elf, path, ["/", root], ()) if each.has_symtab)]


def find_functions(elf: Elf, path: str, root: str) -> dict[tuple[int, Role], str]:
    """Return the name of each function to probe in a file, by its address and role."""
    files = _symbol_files(elf, path, root)

    def definitions(*names: str) -> list[tuple[str, int]]:
        return [found for file in files for found in file.find_functions(names)]

    # Each name costs a scan of the string tables, so a few names rule most files out.
    markers = {prefix + name: prefix for prefix in _ALLOCATORS for name in ("malloc", "mallocx")}
    if not (defined := dict(definitions(*markers, "mmap", _LINKER_HOOK))):
        return {}
    prototypes = dict(_MAPPING)
    for prefix in sorted({markers[name] for name in defined if name in markers}):
        prototypes |= _ALLOCATORS[prefix]
    addresses = dict(definitions(*prototypes))
    # Aliases share one probe, under the shortest name.
    by_address = {addresses[name]: name for name in sorted(addresses, key=len, reverse=True)}
    in_order = sorted(by_address.items(), key=lambda item: prototypes[item[1]].operation)
    found: dict[tuple[int, Role], str] = {(at, prototypes[name]): name for at, name in in_order}
    hooks = definitions(*_HOOKS)
    has_inner_fork = "_Fork" in dict(hooks)  # Where it exists, `fork` calls it.
    for name, address in hooks:
        if name != "fork" or not has_inner_fork:
            found |= {(address, event): name for event in _HOOKS[name]}
    return found
