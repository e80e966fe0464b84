"""The self-test's workload: a standalone program whose memory accesses are known in advance.

It prints the address of its memory. It then runs one job for each line of input, and reports when
it is done. numpy's loops make the loads and stores, so that no compiler is needed.
"""

import contextlib
import mmap
import os
import sys
import time

import numpy as np

HUGE_PAGE = 2 << 20
HALF = 64 << 20  # The table's first half is on small pages, and its second asks for huge pages.
LINE, LOAD_AT, STORE_AT = 64, 40, 8  # the offsets of the loads and stores in each cache line
COUNT = 1009  # the number of fresh pages that it touches, and of writes to the watched byte
FRESH, WATCHED = 2 * HALF, 2 * HALF + COUNT * mmap.PAGESIZE  # Both follow the table.
_ACCESSES = 1 << 18


def _stall(table: np.ndarray, lines: np.ndarray, seconds: float) -> None:
    """Load from and store to random cache lines of the table, for some seconds of CPU time."""
    words = table.view(np.uint64)
    loads, stores = ((lines * LINE + at) // 8 for at in (LOAD_AT, STORE_AT))
    values = np.zeros(_ACCESSES, np.uint64)
    deadline = time.thread_time() + seconds
    while time.thread_time() < deadline:
        words.take(loads, out=values, mode="clip")
        words.put(stores, values, mode="clip")


def main() -> None:
    """Serve the jobs: `stall SECONDS CPU...` misses caches, `touch` faults, and `write` stores."""
    memory = mmap.mmap(-1, WATCHED + 2 * HUGE_PAGE, mmap.MAP_PRIVATE)
    everything = np.frombuffer(memory, np.uint8)
    skip = -everything.ctypes.data % HUGE_PAGE
    own = everything[skip:]
    with contextlib.suppress(OSError):  # a kernel without transparent huge pages
        memory.madvise(mmap.MADV_NOHUGEPAGE)
        memory.madvise(mmap.MADV_HUGEPAGE, skip + HALF, HALF)
    own[: FRESH : mmap.PAGESIZE] = own[WATCHED] = 1
    lines = np.random.default_rng(0).integers(0, FRESH // LINE, _ACCESSES)
    print(own.ctypes.data, flush=True)
    for job, *words in map(str.split, sys.stdin):
        if job == "stall":
            for cpu in words[1:]:
                os.sched_setaffinity(0, {int(cpu)})
                _stall(own[:FRESH], lines, float(words[0]))
        elif job == "touch":
            own[FRESH + STORE_AT : WATCHED : mmap.PAGESIZE] = 1
        else:
            for _ in range(COUNT):
                memory[skip + WATCHED] = 1
        print("done", flush=True)


if __name__ == "__main__":
    main()
