"""Attaches and removes uprobes.

Each probe is limited to one process, and belongs to a descriptor, so that it cannot outlive us.
Return probes are deliberately not offered: they replace return addresses on the target's stack.
"""

import contextlib
import ctypes
import functools
import os
import struct
import threading
from collections.abc import Sequence
from pathlib import Path

from memtrace.kernel.bpf import syscall as bpf
from memtrace.kernel.bpf.btf import kernel_btf
from memtrace.kernel.perf.perf_event import open_event
from memtrace.kernel.syscalls import syscall
from memtrace.model.perf.attr import Attr

_PIN, _LINK_CREATE = 6, 28
_CLOSE_ON_EXEC, _CREATE_FILE_SYSTEM = 1, 6
_PERF_EVENT = 41
UPROBE_MULTI = 48  # an attach type, which a program for `attach_link` must be loaded with
_PMU = Path("/sys/bus/event_source/devices/uprobe/type")


def are_available() -> bool:
    """Whether the kernel has uprobes whose programs may sleep (Linux 6.0)."""
    return _PMU.exists() and kernel_btf().has_function("bpf_copy_from_user_task")


def have_links() -> bool:
    """Whether one link can hold many uprobes, for all threads of a process.

    Links date from 6.6, but served only the first thread until commit 46ba0e49b642 (6.10). That
    left no trace in the types, so this looks for a function of 6.12.
    """
    return kernel_btf().has_function("uprobe_unregister_sync") and bool(
        kernel_btf().members("bpf_uprobe_multi_link")
    )


def _path(fd: int) -> "ctypes.Array[ctypes.c_char]":
    return ctypes.create_string_buffer(b"/proc/self/fd/%d" % fd)


def attach_link(program: int, file: int, points: Sequence[tuple[int, int]], pid: int) -> int:
    """Probe each (offset, cookie) of an open file, in order, with one link. Raises OSError."""
    path = _path(file)
    offsets, cookies = ((ctypes.c_uint64 * len(points))(*it) for it in zip(*points, strict=True))
    addresses = (ctypes.addressof(path), ctypes.addressof(offsets), 0, ctypes.addressof(cookies))
    layout = "=4I4Q3I4x"
    return bpf.call(
        _LINK_CREATE,
        struct.pack(layout, program, 0, UPROBE_MULTI, 0, *addresses, len(points), 0, pid),
    )


def attach_event(program: int, file: int, points: Sequence[tuple[int, int]], pid: int) -> int:
    """Probe a single point with a perf event, which serves every task that shares the memory.

    The event is never inherited: the kernel would look for its path in the memory of the process
    that forks, and fail the fork.
    """
    path, [(offset, cookie)] = _path(file), points
    attr = Attr(int(_PMU.read_text()), config1=ctypes.addressof(path), config2=offset)
    fd = open_event(attr, pid)
    try:
        # Only a link can give the program a cookie. It keeps the event open.
        return bpf.call(_LINK_CREATE, struct.pack("=4IQ", program, fd, _PERF_EVENT, 0, cookie))
    finally:
        os.close(fd)


@functools.cache
def _private_bpffs() -> int:
    """Return the root of a BPF file system that is mounted nowhere, and so ends with us."""
    system = syscall("fsopen", b"bpf", _CLOSE_ON_EXEC)
    try:
        syscall("fsconfig", system, _CREATE_FILE_SYSTEM, None, None, 0)
        return syscall("fsmount", system, _CLOSE_ON_EXEC, 0)
    finally:
        os.close(system)


def remove(fd: int) -> None:
    """Close the descriptor of some probes. Their breakpoints are removed a moment later.

    If SIGKILL reaches a thread while it removes breakpoints, they stay for ever. So the link is
    pinned first. When a pin is its last reference, a kernel thread removes it, and no signal can
    reach that.
    """
    pin = None
    with contextlib.suppress(OSError):  # A container may forbid mounts.
        path = b"/proc/self/fd/%d/%d" % (_private_bpffs(), threading.get_native_id())
        name = ctypes.create_string_buffer(path)
        bpf.call(_PIN, struct.pack("=QII", ctypes.addressof(name), fd, 0))
        pin = path
    os.close(fd)
    if pin:
        os.unlink(pin)
