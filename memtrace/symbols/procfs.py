"""What /proc says of running processes, as the records that the kernel would have sent."""

import contextlib
import ctypes
import mmap
import os
import re
from pathlib import Path

from memtrace.model.records import PROT_EXEC, PROT_READ, PROT_WRITE, Comm, Mmap, Record

_MAPS_LINE = re.compile(rb"^(\w+)-(\w+) (....) (\w+) (\w+):(\w+) (\d+) *(.*)$", re.M)
_PROTECTIONS = {ord("r"): PROT_READ, ord("w"): PROT_WRITE, ord("x"): PROT_EXEC}
_GONE = (FileNotFoundError, ProcessLookupError)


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
    """A process's thread names and mappings; nothing if it is gone. Raises PermissionError."""
    names: list[Record] = []
    mapped: list[Mmap] = []
    with contextlib.suppress(*_GONE):
        for tid in map(int, os.listdir(f"/proc/{pid}/task")):
            with contextlib.suppress(*_GONE):
                name = Path(f"/proc/{pid}/task/{tid}/comm").read_bytes()[:-1][:15]
                names.append(Comm(time, pid, tid, os.fsdecode(name)))
                if mappings and not mapped:  # a leader that has exited shows none
                    mapped = _mappings(pid, tid, time)
    return [*names, *mapped]


def own_pid_and_uid(pid: int) -> tuple[int, int] | None:
    """The pid that a process knows itself by, and the uid that owns the files it makes."""
    try:
        status = Path(f"/proc/{pid}/status").read_bytes()
    except OSError:
        return None
    last = dict(re.findall(rb"^(Pid|NStgid|Uid):.*\t(\d+)$", status, re.M))
    return int(last.get(b"NStgid", pid)), int(last[b"Uid"])


def own_vdso() -> bytes:
    """The code that the kernel maps into every 64-bit process."""
    own = _mappings(os.getpid(), os.getpid(), 0)
    return b"".join(ctypes.string_at(m.start, m.length) for m in own if m.path == "[vdso]")
