"""The records that come beside samples and say what addresses and ids mean.

Pids are those of the recorder's namespace; the kernel's own mappings have pid KERNEL_PID. A
time of 0 means "since before the run". Names and paths are decoded with os.fsdecode.
A record is never changed. They are not frozen only because that makes them slow to build.
"""

import functools
import os
import struct
from dataclasses import dataclass

MMAP, LOST, COMM, EXIT, THROTTLE, UNTHROTTLE, FORK, READ, SAMPLE, MMAP2 = range(1, 11)
LOST_SAMPLES, CGROUP = 13, 19
MODE_KERNEL, MODE_USER = 1, 2  # the low three bits of `misc`
MISC_MMAP_DATA = MISC_COMM_EXEC = MISC_FORK_EXEC = 1 << 13
MISC_MMAP_BUILD_ID = 1 << 14
KERNEL_PID = (1 << 32) - 1
PROT_READ, PROT_WRITE, PROT_EXEC = 1, 2, 4


@dataclass(slots=True, unsafe_hash=True)
class Mmap:
    """A mapping appeared, hiding whatever was at its addresses. Unmapping has no record."""

    time: int
    pid: int
    tid: int
    start: int
    length: int
    offset: int
    path: str  # as the kernel spells it: //anon, [heap], [stack], /a/file
    prot: int = PROT_READ | PROT_EXEC
    flags: int = 0
    device: tuple[int, int] = (0, 0)
    inode: int = 0
    generation: int = 0
    build_id: bytes = b""  # in place of device and inode


@dataclass(slots=True, unsafe_hash=True)
class Remap(Mmap):
    """The result of an mremap() call: a mapping of whatever was mapped at `old_address`.

    It occurs only in a live run, and has no file or protection yet. Its `offset` is NA if `start`
    is simply the new place of `old_address`. See `AddressSpaces.resolve_remap`.
    """

    old_address: int = 0
    old_length: int = 0


@dataclass(slots=True, unsafe_hash=True)
class Comm:
    """A thread got a name. With `exec`, its process also got an empty address space."""

    time: int
    pid: int
    tid: int
    name: str
    exec: bool = False


@dataclass(slots=True, unsafe_hash=True)
class Fork:
    """A thread was born; a process, with a copy of its parent's mappings, if pid != ppid."""

    time: int
    pid: int
    ppid: int
    tid: int
    ptid: int
    copies_mappings: bool = True  # False where perf describes a task that was already running


@dataclass(slots=True, unsafe_hash=True)
class Exit:
    """A thread ended."""

    time: int
    pid: int
    ppid: int
    tid: int
    ptid: int


@dataclass(slots=True, unsafe_hash=True)
class Cgroup:
    """The path of a cgroup id."""

    time: int
    id: int
    path: str


Record = Mmap | Comm | Fork | Exit | Cgroup


_decoded = functools.lru_cache(256)(os.fsdecode)  # so that like records share one string


def _string(data: bytes) -> str:
    return _decoded(data.partition(b"\0")[0])


def parse_record(kind: int, misc: int, body: bytes, time: int, order: str = "=") -> Record | None:
    """Decode what follows a record's 8-byte header; None for the kinds not listed here.

    `time` comes from the record's sample_id trailer. Raises struct.error if `body` is too short.
    """
    if kind == MMAP:
        prot = PROT_READ if misc & MISC_MMAP_DATA else PROT_READ | PROT_EXEC
        pid, tid, start, length, offset = struct.unpack_from(order + "IIQQQ", body)
        return Mmap(time, pid, tid, start, length, offset, _string(body[32:]), prot)
    if kind == MMAP2:
        pid, tid, start, length, offset, major, minor, inode, generation, prot, flags = (
            struct.unpack_from(order + "IIQQQIIQQII", body)
        )
        path = _string(body[64:])
        if misc & MISC_MMAP_BUILD_ID:
            build_id = body[36 : 36 + min(body[32], 20)]
            return Mmap(time, pid, tid, start, length, offset, path, prot, flags, build_id=build_id)
        return Mmap(
            time,
            pid,
            tid,
            start,
            length,
            offset,
            path,
            prot,
            flags,
            (major, minor),
            inode,
            generation,
        )
    if kind == COMM:
        pid, tid = struct.unpack_from(order + "II", body)
        return Comm(time, pid, tid, _string(body[8:]), bool(misc & MISC_COMM_EXEC))
    if kind in (FORK, EXIT):
        pid, ppid, tid, ptid = struct.unpack_from(order + "IIII", body)
        if kind == EXIT:
            return Exit(time, pid, ppid, tid, ptid)
        return Fork(time, pid, ppid, tid, ptid, not misc & MISC_FORK_EXEC)
    if kind == CGROUP:
        return Cgroup(time, struct.unpack_from(order + "Q", body)[0], _string(body[8:]))
    return None
