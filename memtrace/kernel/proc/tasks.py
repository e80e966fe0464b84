"""Lists processes and threads, and reads their state, from /proc.

A task can exit at any moment, so these functions return an empty result for one that is gone.
"""

import contextlib
import ctypes
import errno
import mmap
import os
import re
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from memtrace.kernel.syscalls import syscall
from memtrace.kernel.topology import online_cpus
from memtrace.model.errors import MemtraceError

_INITIAL_PID_NAMESPACE = 0xEFFFFFFC


def pid_namespace() -> int:
    """The inode number of our pid namespace, or 0 if it is the initial one."""
    if not os.path.exists("/proc/self") or os.readlink("/proc/self") != str(os.getpid()):
        raise MemtraceError(
            "/proc does not belong to this pid namespace; mount its own (unshare --mount-proc)"
        )
    inode = os.stat("/proc/self/ns/pid").st_ino
    return 0 if inode == _INITIAL_PID_NAMESPACE else inode


def all_pids() -> list[int]:
    """The pid of every visible process."""
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def threads(pid: int) -> list[int]:
    """The thread ids of a process, or an empty list if it is gone."""
    try:
        return [int(name) for name in os.listdir(f"/proc/{pid}/task")]
    except (FileNotFoundError, ProcessLookupError):
        return []


def folder(pid: int) -> str:
    """The /proc folder that describes a process's memory.

    Once the main thread has exited its files are empty, so another thread's folder is used.
    """
    if _has_exited(pid):
        pid = next((tid for tid in threads(pid) if not _has_exited(tid)), pid)
    return f"/proc/{pid}"


def _has_exited(tid: int) -> bool:
    try:
        return Path(f"/proc/{tid}/statm").read_bytes().startswith(b"0 ")
    except OSError:
        return True


def permitted_cpus() -> set[int]:
    """The CPUs of our cpuset, which is the widest affinity that a child can give itself."""
    cpus: set[int] = set()

    def widen_affinity() -> None:
        with contextlib.suppress(PermissionError):  # A seccomp filter would bind the child too.
            os.sched_setaffinity(0, online_cpus())
        cpus.update(os.sched_getaffinity(0))

    thread = threading.Thread(target=widen_affinity)  # so that the caller's affinity is unchanged
    thread.start()
    thread.join()
    return cpus


def open_pidfd(pid: int) -> int:
    """Open a pidfd, which is readable once the process exits. conda's Python has no wrapper."""
    if pid != ctypes.c_int(pid).value:  # The kernel would truncate it to another pid.
        raise ProcessLookupError(errno.ESRCH, os.strerror(errno.ESRCH))
    return syscall("pidfd_open", pid, 0)


def _status_number(tid: int, name: bytes) -> int | None:
    try:
        status = Path(f"/proc/{tid}/status").read_bytes()
    except (FileNotFoundError, ProcessLookupError):
        return None
    return int(re.findall(rb"^%s:\s*(\d+)" % name, status, re.M)[0])


def process_of(tid: int) -> int | None:
    """The pid of the process that a thread belongs to, or None if there is no such thread."""
    return _status_number(tid, b"Tgid")


def parent_of(pid: int) -> int:
    """The parent's pid, or 0 if there is none or the process is gone or hidden."""
    with contextlib.suppress(PermissionError):
        return _status_number(pid, b"PPid") or 0
    return 0


def with_descendants(pids: Iterable[int]) -> list[int]:
    """`pids` and all their descendants, parents first. memtrace itself is never a descendant."""
    children: dict[int | None, list[int]] = {}
    for pid in all_pids():
        if pid != os.getpid():
            children.setdefault(_status_number(pid, b"PPid"), []).append(pid)
    tree = list(pids)
    for pid in tree:
        tree += children.pop(pid, [])
    return list(dict.fromkeys(tree))


@dataclass(frozen=True)
class Usage:
    """The resource usage of a whole process, including its exited threads."""

    started: int  # in clock ticks since boot; it distinguishes processes that reuse a pid
    faults: int  # minor and major
    major_faults: int
    resident: int  # bytes


def exists(pid: int) -> bool:
    """Whether a process exists, even if the hidepid mount option hides it in /proc."""
    try:
        os.getpgid(pid)
    except ProcessLookupError:
        return False
    return True


def usage(pid: int) -> Usage | None:
    """Read a process's usage. Returns None if it is gone, hidden or a zombie."""
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            stat = file.read(4096).rpartition(b") ")[2].split()
    except OSError:
        return None
    minor, major, threads, started, pages = (int(stat[i]) for i in (7, 9, 17, 19, 21))
    if stat[0] in b"ZX" and threads <= 1:
        return None
    if stat[0] == b"Z":
        with contextlib.suppress(OSError):
            pages = int(Path(folder(pid), "statm").read_bytes().split()[1])
    return Usage(started, minor + major, major, pages * mmap.PAGESIZE)
