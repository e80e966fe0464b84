"""Raw system calls for which neither Python nor every libc has a wrapper."""

import ctypes
import os
import platform

from memtrace.model.errors import MemtraceError

# The calls that Linux 5.1 and later added have the same number on every architecture.
_NEWER = {"fsopen": 430, "fsconfig": 431, "fsmount": 432, "pidfd_open": 434, "process_madvise": 440}
_NUMBERS = {
    "x86_64": {"bpf": 321, "futex": 202, "perf_event_open": 298, **_NEWER},
    "aarch64": {"bpf": 280, "futex": 98, "perf_event_open": 241, **_NEWER},
    "ppc64le": {"bpf": 361, "futex": 221, "perf_event_open": 319, **_NEWER},
    "riscv64": {"bpf": 280, "futex": 98, "perf_event_open": 241, **_NEWER},
}

_libc = ctypes.CDLL(None, use_errno=True)


def syscall(name: str, *arguments: object) -> int:
    """Make a system call with integers and ctypes buffers as arguments. Raises OSError."""
    if (machine := platform.machine()) not in _NUMBERS:
        raise MemtraceError(f"memtrace can read files on {machine}, but not sample")
    words = (ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)
    result: int = _libc.syscall(ctypes.c_long(_NUMBERS[machine][name]), *words)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
