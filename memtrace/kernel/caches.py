"""The sizes of this machine's CPU caches, from sysfs, and the reach of its TLB, from CPUID.

The kernel does not export the TLB's size, so we run the CPUID instruction through ctypes.
"""

import ctypes
import mmap
import platform
from collections.abc import Callable

from memtrace.kernel.topology import cache_bytes
from memtrace.model.machine.caches import Caches

Cpuid = Callable[[int, int], tuple[int, ...]]  # from a leaf and a subleaf to eax, ebx, ecx and edx

_4K, _2M = 4096, 2 << 20
# void cpuid(u32 leaf, u32 subleaf, u32 registers[4]), for x86-64.
_CPUID = bytes.fromhex(
    "f30f1efa"  # endbr64
    "53 4989d0 89f8 89f1"  # push rbx; mov r8, rdx; mov eax, edi; mov ecx, esi
    "0fa2"  # cpuid
    "418900 41895804 41894808 4189500c"  # store eax, ebx, ecx and edx at r8
    "5b c3"  # pop rbx; ret
)
_EXTENDED = 0x8000_0000
_AMD_L2_TLB, _AMD_FEATURES = _EXTENDED + 6, _EXTENDED + 0x21
_AMD_COUNTS_IN_32S = 1 << 14
_INTEL_DESCRIPTORS, _INTEL_TLBS = 2, 0x18
_INTEL_INSTRUCTIONS_ONLY = 2
_MAX_SUBLEAVES = 32
# The second-level TLBs among leaf 2's descriptors, with their entries by page size.
_SECOND_LEVEL = {
    0xC1: {_4K: 1024, _2M: 1024},
    0xC3: {_4K: 1536, _2M: 1536},
    0xCA: {_4K: 512},
}


def _cache_sizes() -> dict[str, int]:
    return {f"L{level}": size for level in range(1, 5) if (size := cache_bytes(level))}


def _amd_entries(cpuid: Cpuid) -> dict[int, int]:
    """The L2 TLB's entries by page size, from AMD's leaf 0x80000006. Intel reports 0 there."""
    last = cpuid(_EXTENDED, 0)[0]
    huge, small = cpuid(_AMD_L2_TLB, 0)[:2] if last >= _AMD_L2_TLB else (0, 0)
    unit = 32 if last >= _AMD_FEATURES and cpuid(_AMD_FEATURES, 0)[0] & _AMD_COUNTS_IN_32S else 1
    counts = {_4K: small >> 16 & 0xFFF, _2M: huge >> 16 & 0xFFF}
    return {size: unit * count for size, count in counts.items() if count}


def _intel_entries(cpuid: Cpuid) -> dict[int, int]:
    """The last-level TLB's entries by page size, from Intel's leaf 0x18 or else leaf 2.

    A level can consist of several arrays, so those that accept a page size are added up.
    """
    levels: dict[int, dict[int, int]] = {}
    subleaves = cpuid(_INTEL_TLBS, 0)[0] + 1 if cpuid(0, 0)[0] >= _INTEL_TLBS else 0
    for subleaf in range(min(subleaves, _MAX_SUBLEAVES)):
        _, sizes_and_ways, sets, kind_and_level = cpuid(_INTEL_TLBS, subleaf)
        if kind_and_level & 0x1F not in (0, _INTEL_INSTRUCTIONS_ONLY):
            entries = levels.setdefault(kind_and_level >> 5 & 7, {})
            for bit, size in enumerate((_4K, _2M)):
                if sizes_and_ways >> bit & 1:
                    entries[size] = entries.get(size, 0) + (sizes_and_ways >> 16) * sets
    if levels:
        return levels[max(levels)]
    registers = [each for each in cpuid(_INTEL_DESCRIPTORS, 0) if not each >> 31]
    descriptors = b"".join(each.to_bytes(4, "little") for each in registers)
    return next((_SECOND_LEVEL[each] for each in descriptors if each in _SECOND_LEVEL), {})


def tlb_reach(cpuid: Cpuid) -> dict[int, int]:
    """The bytes that the last level of the data TLB can map, by page size."""
    entries = _amd_entries(cpuid) or _intel_entries(cpuid)
    return {size: size * count for size, count in sorted(entries.items())}


def _native_tlb_reach() -> dict[int, int]:
    access = mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC
    try:
        code = mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE, access)
    except PermissionError:  # A security policy forbids executable mappings.
        return {}
    code.write(_CPUID)
    prototype = ctypes.CFUNCTYPE(None, ctypes.c_uint32, ctypes.c_uint32, ctypes.c_void_p)
    function = prototype(ctypes.addressof(ctypes.c_char.from_buffer(code)))

    def cpuid(leaf: int, subleaf: int) -> tuple[int, ...]:
        registers = (ctypes.c_uint32 * 4)()
        function(leaf, subleaf, registers)
        return tuple(registers)

    with code:
        return tlb_reach(cpuid)


def read_caches() -> Caches:
    """Describe one CPU. A hypervisor may hide the sizes, or report caches that guests share."""
    return Caches(_cache_sizes(), _native_tlb_reach() if platform.machine() == "x86_64" else {})
