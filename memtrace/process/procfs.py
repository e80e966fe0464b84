"""Reads running processes from /proc, as the records that the kernel would have sent for them.

perf calls this synthesizing. It describes the processes that started before the run did.
"""

import contextlib
import ctypes
import mmap
import os
import re
import time
from pathlib import Path
from typing import NamedTuple

from memtrace.clock import kernel_time
from memtrace.kernel.proc import tasks
from memtrace.model.perf.records import PROT_EXEC, PROT_READ, PROT_WRITE, Comm, Mmap, Record

_MAPS_LINE = re.compile(rb"^(\w+)-(\w+) (....) (\w+) (\w+):(\w+) (\d+) *(.*)$", re.M)
_PROTECTIONS = {ord("r"): PROT_READ, ord("w"): PROT_WRITE, ord("x"): PROT_EXEC}
_GONE = (FileNotFoundError, ProcessLookupError)
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC


def _mappings(pid: int, tid: int, time: int) -> list[Mmap]:
    maps = Path(f"/proc/{pid}/task/{tid}/maps").read_bytes()
    return [
        Mmap(
            *(time, pid, pid, int(start, 16), int(end, 16) - int(start, 16), int(offset, 16)),
            path=os.fsdecode(path.replace(b"\\012", b"\n")) or "//anon",
            prot=sum(_PROTECTIONS.get(letter, 0) for letter in mode),
            flags=mmap.MAP_SHARED if mode.endswith(b"s") else mmap.MAP_PRIVATE,
            device=(int(major, 16), int(minor, 16)),
            inode=int(inode),
        )
        for start, end, mode, offset, major, minor, inode, path in _MAPS_LINE.findall(maps)
    ]


def snapshot(pid: int, time: int = 0, mappings: bool = True) -> list[Record]:
    """Records for a process's thread names and mappings, or none if it is gone.

    Raises PermissionError if its mappings may not be read.
    """
    names: list[Record] = []
    mapped: list[Mmap] = []
    with contextlib.suppress(*_GONE):
        for tid in map(int, os.listdir(f"/proc/{pid}/task")):
            with contextlib.suppress(*_GONE):
                name = Path(f"/proc/{pid}/task/{tid}/comm").read_bytes()[:-1][:15]
                names.append(Comm(time, pid, tid, os.fsdecode(name)))
                if mappings and not mapped:  # A leader that has exited shows no mappings.
                    mapped = _mappings(pid, tid, time)
    return [*names, *mapped]


def mappings(pid: int) -> list[Mmap]:
    """The mappings of a process, or none if it is gone. Raises PermissionError."""
    with contextlib.suppress(*_GONE):
        return _mappings(pid, pid, 0) or _mappings(pid, int(os.path.basename(tasks.folder(pid))), 0)
    return []


class ProcessInfo(NamedTuple):
    """The facts about a process that are needed to find its JIT files and to check their owner."""

    pid: int
    namespace_pid: int  # its pid in its own pid namespace
    uid: int  # its file system uid, which owns the files that it creates
    start_time: int  # its start time by CLOCK_MONOTONIC, rounded down to a tick
    stack: int  # where its stack starts, which a fork keeps and an exec chooses anew
    fork_parent: int  # its parent, if it has not called exec since its fork; otherwise 0


def process(pid: int) -> ProcessInfo | None:
    """Read /proc/PID/status and /proc/PID/stat. Returns None if the process is gone."""
    try:
        status = Path(f"/proc/{pid}/status").read_bytes()
        stat = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    last_values = dict(re.findall(rb"^(NStgid|Uid):.*\t(\d+)$", status, re.M))
    parent, flags, ticks, stack = (int(stat[field - 3]) for field in (4, 9, 22, 28))
    suspended = time.clock_gettime_ns(time.CLOCK_BOOTTIME) - kernel_time()
    start_time = max(ticks * 10**9 // os.sysconf("SC_CLK_TCK") - suspended, 0)
    fork_parent = parent if flags & _FORKED_WITHOUT_EXEC else 0
    return ProcessInfo(
        pid,
        int(last_values.get(b"NStgid", pid)),
        int(last_values[b"Uid"]),
        start_time,
        stack,
        fork_parent,
    )


def forked_from(child: ProcessInfo) -> ProcessInfo | None:
    """The parent, if both still run the program that they had at the fork."""
    parent = process(child.fork_parent) if child.fork_parent else None
    return parent if parent and parent.stack == child.stack != 0 else None


def own_vdso() -> bytes:
    """The contents of our own vdso, which is the same in every 64-bit process."""
    own = _mappings(os.getpid(), os.getpid(), 0)
    return b"".join(ctypes.string_at(m.start, m.length) for m in own if m.path == "[vdso]")
