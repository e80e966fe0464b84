"""Recognises the anonymous mappings that glibc's malloc made, by reading its headers in them.

malloc maps two things: a large chunk, which starts with `prev_size` and `size`, and a heap of a
thread's arena, which starts with a `heap_info`. The kernel merges adjacent mappings, so one entry
of smaps can hold a series of them.
"""

import mmap
import os
import struct

from memtrace.model.program.residence import SmapsEntry

_HEADER = struct.Struct("=4Q")
_IS_MMAPPED = 2  # a flag in a chunk's size field
_HEAP_MAX_SIZE = 64 << 20  # glibc's HEAP_MAX_SIZE, which is also a heap's alignment
_MAX_GAP = 2 << 20  # This much foreign memory is skipped, as the kernel may have merged it in.
_MAX_READS = 4096  # per entry of smaps


def _is_present(pagemap: int, address: int) -> bool:
    """Check pagemap, because reading an absent page would fault it into the target."""
    entry = os.pread(pagemap, 8, 8 * (address // mmap.PAGESIZE))
    return len(entry) == 8 and struct.unpack("=q", entry)[0] < 0


def _block_size(header: bytes, address: int) -> int:
    """Return the size of the chunk or heap that starts with `header`, or 0 if it is neither."""
    # A chunk has prev_size and size here. A heap has ar_ptr, prev, size and mprotect_size.
    first, second, used, usable = _HEADER.unpack(header)
    if first == 0 and second % mmap.PAGESIZE == _IS_MMAPPED:
        return int(second) - _IS_MMAPPED
    is_heap = first and 0 < used <= usable <= _HEAP_MAX_SIZE and usable % mmap.PAGESIZE == 0
    return int(usable) if is_heap and address % _HEAP_MAX_SIZE == 0 else 0


def malloc_end(memory: int, pagemap: int, area: SmapsEntry) -> int:
    """Return the end of the series of chunks and heaps at the start of a mapping, or 0 if none.

    `memory` and `pagemap` are descriptors of /proc/PID/mem and /proc/PID/pagemap.
    """
    address, end = area.start, 0
    for _ in range(_MAX_READS):
        if address >= area.end or address >= max(end, area.start) + _MAX_GAP:
            break
        header = os.pread(memory, _HEADER.size, address) if _is_present(pagemap, address) else b""
        size = _block_size(header, address) if len(header) == _HEADER.size else 0
        if 0 < size <= area.end - address:
            address = end = address + size
        else:
            address += mmap.PAGESIZE
    return end
