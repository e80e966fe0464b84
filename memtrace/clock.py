"""The clock of samples and records: the kernel's CLOCK_MONOTONIC, outside any time namespace."""

import functools
import time


def namespace_offset(process: int | str) -> int:
    """The nanoseconds by which a process's time namespace is ahead of the kernel's clock."""
    try:
        with open(f"/proc/{process}/timens_offsets", "rb") as offsets:
            _, seconds, nanoseconds = offsets.readline().split()
    except (OSError, ValueError):  # The kernel has no time namespaces, or the process is gone.
        return 0
    return int(seconds) * 10**9 + int(nanoseconds)


@functools.cache
def _own_offset() -> int:
    return namespace_offset("self")


def kernel_time() -> int:
    """The current time, as bpf_ktime_get_ns() would return it."""
    return time.monotonic_ns() - _own_offset()
