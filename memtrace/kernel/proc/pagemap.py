"""Translates virtual to physical addresses through /proc/PID/pagemap.

It is the independent reference against which the BPF page walk is checked. An answer holds only for
the moment at which it was read, because compaction and NUMA balancing migrate pages at any time.
"""

import mmap
import os

import numpy as np

from memtrace.model.samples import Column

_PRESENT, _FRAME = np.uint64(1 << 63), np.uint64((1 << 55) - 1)


def physical_pages(pid: int, address: int, count: int) -> Column:
    """The physical addresses of `count` pages, starting with the page that holds `address`.

    An address is 0 if the page is absent, or if we lack CAP_SYS_ADMIN.
    """
    with open(f"/proc/{pid}/pagemap", "rb", buffering=0) as pagemap:
        raw = os.pread(pagemap.fileno(), 8 * count, 8 * (address // mmap.PAGESIZE))
    entries = np.frombuffer(raw.ljust(8 * count, b"\0"), np.uint64)  # A dead process has none.
    return np.where(entries & _PRESENT, entries & _FRAME, np.uint64(0)) * np.uint64(mmap.PAGESIZE)


def physical_address(pid: int, address: int) -> int | None:
    """Translate an address. It is None if the page is absent, or if we lack CAP_SYS_ADMIN."""
    page = int(physical_pages(pid, address, 1)[0])
    return page + address % mmap.PAGESIZE if page else None
