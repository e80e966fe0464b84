"""What the traps of the probes cost on this machine, which no program can time from within."""

import ctypes
import os
import time
from dataclasses import replace

from memtrace.allocations import runtimes
from memtrace.allocations.allocators import find_probes
from memtrace.allocations.probed import Probed
from memtrace.allocations.tables import ENDS_AT_EXIT, Action
from memtrace.elf.file import Elf
from memtrace.process import procfs
from memtrace.symbolize.binaries.live import open_mapped

_ROUNDS, _PAIRS = 5, 200
_HITS_OF_A_PAIR = 3  # malloc's entry and its return, and free's entry


def _pair_ns(libc: ctypes.CDLL) -> float:
    times = []
    for _ in range(_ROUNDS):
        began = time.thread_time_ns()
        for _ in range(_PAIRS):
            libc.free(libc.malloc(1))
        times.append(time.thread_time_ns() - began)
    return min(times) / _PAIRS


def trap_ns(probed: Probed) -> float:
    """Measured on our own malloc and free. We are no target, so the programs return at once."""
    pid, libc = os.getpid(), ctypes.CDLL("libc.so.6")
    libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    address = ctypes.cast(libc.malloc, ctypes.c_void_p).value or 0
    record = next(it for it in procfs.mappings(pid) if 0 <= address - it.start < it.length)
    if not (file := open_mapped(record)):
        return 0
    probes = find_probes(Elf.of(file), record.path, "/", runtimes.survives_return_probes(pid))
    plain = [it for it in probes.entries if it[1] & ~ENDS_AT_EXIT in (Action.MALLOC, Action.FREE)]
    returns = [it for it in probes.returns if it[0] in dict(plain)]
    before, fds = _pair_ns(libc), list[int]()
    try:
        probed.attach_allocator(fds, pid, file, replace(probes, entries=plain, returns=returns))
        return max(_pair_ns(libc) - before, 0) / _HITS_OF_A_PAIR
    finally:
        probed.closers.begin(fds)
        if not probed.uses_links:
            probed.closers.wait()  # or they would meet the target's first hold
