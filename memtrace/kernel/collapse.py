"""Collapses ranges of another process into huge pages, with process_madvise(MADV_COLLAPSE).

`advise --try` uses it. The work is planned first, from pagemap, so that its cost in memory is known
before anything changes.
"""

import ctypes
import errno
import mmap
import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from memtrace.kernel.syscalls import syscall
from memtrace.model.program.residence import SmapsEntry

_MADV_COLLAPSE = 25
_PM_PRESENT, _PM_MMAP_EXCLUSIVE = np.uint64(1 << 63), np.uint64(1 << 56)
_BLOCKS_PER_READ = 256
_ATTEMPTS = 3  # The kernel returns EAGAIN while a page is briefly locked or pinned.


@dataclass
class CollapsePlan:
    """The aligned blocks of one process that are to become huge pages."""

    pid: int
    size: int  # of a huge page
    starts: list[int] = field(default_factory=list)
    added: int = 0  # an upper bound on the extra memory that this takes, in bytes


def blocks_of(
    pid: int, areas: list[SmapsEntry], ranges: Iterable[tuple[int, int]], size: int
) -> CollapsePlan:
    """Plan each block that lies within one of `areas`, overlaps a range, and is partly resident."""
    plan, pages = CollapsePlan(pid, size), size // mmap.PAGESIZE
    spans = [
        (max(low // size, -(-area.start // size)), min(-(-high // size), area.end // size), area)
        for low, high in ranges
        for area in areas
        if area.start < high and low < area.end
    ]
    done = 0  # the next block to examine, since two ranges can overlap the same block
    with open(f"/proc/{pid}/pagemap", "rb", buffering=0) as pagemap:
        for first, last, area in sorted(spans, key=lambda span: span[0]):
            for block in range(max(first, done), last, _BLOCKS_PER_READ):
                count = min(_BLOCKS_PER_READ, last - block)
                words = os.pread(pagemap.fileno(), 8 * pages * count, 8 * pages * block)
                entries = np.frombuffer(words, np.uint64).reshape(-1, pages)
                is_present = entries & _PM_PRESENT != 0
                # Collapsing fills holes and copies copy-on-write pages. Only the rest is freed.
                is_freed = is_present & ((entries & _PM_MMAP_EXCLUSIVE != 0) | ("sh" in area.flags))
                used = np.flatnonzero(is_present.any(axis=1))
                plan.starts += ((block + used) * size).tolist()
                plan.added += int((~is_freed[used]).sum()) * mmap.PAGESIZE
            done = max(done, last)
    return plan


def _madvise_collapse(pidfd: int, start: int, length: int) -> int:
    """Make the system call, and return its errno, or 0 on success."""
    vector = (ctypes.c_size_t * 2)(start, length)
    try:
        syscall("process_madvise", pidfd, vector, 1, _MADV_COLLAPSE, 0)
    except OSError as error:
        return error.errno or 0
    return 0


def why_unsupported(pidfd: int) -> str | None:
    """Say why this process cannot be collapsed at all. It tests an empty range, which is safe."""
    code = _madvise_collapse(pidfd, 0, 0)
    if code in (errno.EINVAL, errno.ENOSYS):
        return "it takes MADV_COLLAPSE, from Linux 6.1 with transparent huge pages"
    if code in (errno.EPERM, errno.EACCES):
        return "it takes root, or CAP_SYS_NICE and CAP_SYS_PTRACE"
    return os.strerror(code) if code else None


def collapse(pidfd: int, plan: CollapsePlan) -> Counter[int]:
    """Carry out a plan, and count the blocks by errno. Those under 0 are now huge pages."""
    outcomes: Counter[int] = Counter()
    for start in plan.starts:
        for _ in range(_ATTEMPTS):
            if (code := _madvise_collapse(pidfd, start, plan.size)) != errno.EAGAIN:
                break
        outcomes[code] += 1
    return outcomes
