"""Translates virtual to physical addresses through /proc/PID/pagemap.

It is the independent reference against which the BPF page walk is checked.
"""

import mmap
import os
import sys

_PRESENT, _FRAME = 1 << 63, (1 << 55) - 1


def physical_address(pid: int, address: int) -> int | None:
    """Translate an address. It is None if the page is absent, or if we lack CAP_SYS_ADMIN."""
    page, offset = divmod(address, mmap.PAGESIZE)
    with open(f"/proc/{pid}/pagemap", "rb", buffering=0) as pagemap:
        entry = int.from_bytes(os.pread(pagemap.fileno(), 8, 8 * page), sys.byteorder)
    frame = entry & _FRAME if entry & _PRESENT else 0
    return frame * mmap.PAGESIZE + offset if frame else None
