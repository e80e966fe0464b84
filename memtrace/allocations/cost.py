"""Measures the cost of a uprobe's trap on this machine, which a BPF program cannot time itself."""

import ctypes
import os
import time

from memtrace.allocations.functions import find_functions
from memtrace.allocations.probe_manager import ProbeManager
from memtrace.allocations.probe_points import plan_probes
from memtrace.elf.file import Elf
from memtrace.process import procfs
from memtrace.symbolize.binaries.live import open_mapped

_ROUNDS, _PAIRS = 5, 200
_TRAPS_PER_PAIR = 3  # the entry and exit of malloc, and the entry of free


def _time_malloc_and_free(libc: ctypes.CDLL) -> float:
    times = []
    for _ in range(_ROUNDS):
        began = time.thread_time_ns()
        for _ in range(_PAIRS):
            libc.free(libc.malloc(1))
        times.append(time.thread_time_ns() - began)
    return min(times) / _PAIRS


def measure_trap_ns(probes: ProbeManager) -> float:
    """Probe our own malloc and free. We are not a target, so the programs return at once."""
    pid, libc = os.getpid(), ctypes.CDLL("libc.so.6")
    libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    address = ctypes.cast(libc.malloc, ctypes.c_void_p).value or 0
    record = next(each for each in procfs.mappings(pid) if 0 <= address - each.start < each.length)
    if not (file := open_mapped(record)):
        return 0
    elf = Elf.of(file)
    found = find_functions(elf, record.path, "/").items()
    functions = (plan_probes(elf, name, *key) for key, name in found if name in ("malloc", "free"))
    points = [point for function in functions if function for point in function.points]
    unprobed_ns, fds = _time_malloc_and_free(libc), list[int]()
    try:
        probes.attach_points(fds, pid, file, points)
        return max(_time_malloc_and_free(libc) - unprobed_ns, 0) / _TRAPS_PER_PAIR
    finally:
        probes.reaper.close_now(fds)
        if not probes.uses_links:
            probes.reaper.wait()  # Otherwise the closes would delay the target's first attach.
