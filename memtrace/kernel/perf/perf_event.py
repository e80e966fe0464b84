"""perf_event_open(2), and the ioctls and reads on the descriptors that it returns."""

import ctypes
import fcntl
import os
import platform
import struct
import sys
from pathlib import Path

from memtrace.kernel.syscalls import syscall
from memtrace.model.perf.attr import Attr

_FD_CLOEXEC = 8
# PowerPC encodes the direction of an ioctl differently.
_IOC_NONE, _IOC_WRITE = (1 << 29, 4 << 29) if "ppc" in platform.machine() else (0, 1 << 30)
_ENABLE, _DISABLE = _IOC_NONE | 0x2400, _IOC_NONE | 0x2401
_SET_BPF = _IOC_WRITE | 0x42408
READ_TIMES = 0b11  # PERF_FORMAT_TOTAL_TIME_ENABLED | PERF_FORMAT_TOTAL_TIME_RUNNING


def open_event(attr: Attr, tid: int = -1, cpu: int = -1, leader: int = -1) -> int:
    """Open an event on a thread (0 is the caller), a CPU or both. Raises OSError."""
    # The buffer must be writable: on E2BIG the kernel stores the size that it expects there.
    buffer = ctypes.create_string_buffer(attr.pack())
    return syscall("perf_event_open", buffer, tid, cpu, leader, _FD_CLOEXEC)


def attach_program(fd: int, program: int) -> None:
    """Run a BPF program on each sample of the event, and of copies inherited from now on."""
    fcntl.ioctl(fd, _SET_BPF, program)


def set_enabled(fd: int, enabled: bool) -> None:
    """Start or stop the event and its inherited copies."""
    fcntl.ioctl(fd, _ENABLE if enabled else _DISABLE, 0)


def read_count(fd: int) -> int:
    """The counter's value: how often the event and its inherited copies have occurred."""
    return int.from_bytes(os.read(fd, 24)[:8], sys.byteorder)


def read_times(fd: int) -> tuple[int, int]:
    """The event's time_enabled and time_running in ns. Its read_format must be READ_TIMES."""
    _, enabled, running = struct.unpack("=3Q", os.read(fd, 24))
    return enabled, running


def read_lost(fd: int) -> int:
    """How many records the event's ring dropped. Its read_format must be just PERF_FORMAT_LOST."""
    return int.from_bytes(os.read(fd, 16)[8:], sys.byteorder)


def max_sample_rate() -> int:
    """The highest sampling frequency allowed now. The kernel lowers it when sampling is slow."""
    return int(Path("/proc/sys/kernel/perf_event_max_sample_rate").read_text())
