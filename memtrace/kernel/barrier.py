"""A memory barrier, for the memory that Python shares with the kernel and with BPF programs."""

import ctypes

from memtrace.kernel.syscalls import syscall

_FUTEX_WAKE_PRIVATE = 129

_unused_futex = ctypes.c_uint32()


def memory_barrier() -> None:
    """Order all earlier loads and stores before all later ones, as other CPUs see them.

    arm64 and POWER reorder memory accesses freely, and neither Python nor libc exposes a fence.
    FUTEX_WAKE serves as one: the kernel executes a full barrier before it looks for waiters, and
    this futex never has any.
    """
    syscall("futex", ctypes.byref(_unused_futex), _FUTEX_WAKE_PRIVATE, 1)
