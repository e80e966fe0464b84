"""Sideband records: the perf records that give meaning to the addresses and ids in samples.

They come from the kernel, from /proc or from a recording. Pids are those of the recorder's pid
namespace, and the kernel's own mappings have the pid KERNEL_PID. A time of 0 means "since before
the run". Names and paths are decoded with os.fsdecode.

Records are immutable by convention. They are not frozen dataclasses, which are slow to create.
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
    """A new mapping, which hides whatever was at its addresses. munmap has no record."""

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
    build_id: bytes = b""  # if set, the record has no device and inode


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
    """A thread was given a name. With `exec`, its process also got an empty address space."""

    time: int
    pid: int
    tid: int
    name: str
    exec: bool = False


@dataclass(slots=True, unsafe_hash=True)
class Fork:
    """A new thread. If pid != ppid it is a new process, with a copy of its parent's mappings."""

    time: int
    pid: int
    ppid: int
    tid: int
    ptid: int
    copies_mappings: bool = True  # False if it describes a task that was already running


@dataclass(slots=True, unsafe_hash=True)
class Exit:
    """A thread exited."""

    time: int
    pid: int
    ppid: int
    tid: int
    ptid: int


@dataclass(slots=True, unsafe_hash=True)
class Cgroup:
    """A cgroup was created, or was found to exist."""

    time: int
    id: int
    path: str


Record = Mmap | Comm | Fork | Exit | Cgroup


_cached_fsdecode = functools.lru_cache(256)(os.fsdecode)  # so that equal paths share one string


def _c_string(data: bytes) -> str:
    return _cached_fsdecode(data.partition(b"\0")[0])


def parse_record(kind: int, misc: int, body: bytes, time: int, order: str = "=") -> Record | None:
    """Parse the body of a record, which follows its 8-byte header; None for other types.

    `time` comes from the record's sample_id trailer. Raises struct.error if `body` is too short.
    """
    if kind == MMAP:
        prot = PROT_READ if misc & MISC_MMAP_DATA else PROT_READ | PROT_EXEC
        pid, tid, start, length, offset = struct.unpack_from(order + "IIQQQ", body)
        return Mmap(time, pid, tid, start, length, offset, _c_string(body[32:]), prot)
    if kind == MMAP2:
        pid, tid, start, length, offset, major, minor, inode, generation, prot, flags = (
            struct.unpack_from(order + "IIQQQIIQQII", body)
        )
        common = (time, pid, tid, start, length, offset, _c_string(body[64:]), prot, flags)
        if misc & MISC_MMAP_BUILD_ID:
            return Mmap(*common, build_id=body[36 : 36 + min(body[32], 20)])
        return Mmap(*common, (major, minor), inode, generation)
    if kind == COMM:
        pid, tid = struct.unpack_from(order + "II", body)
        return Comm(time, pid, tid, _c_string(body[8:]), bool(misc & MISC_COMM_EXEC))
    if kind in (FORK, EXIT):
        pid, ppid, tid, ptid = struct.unpack_from(order + "IIII", body)
        if kind == EXIT:
            return Exit(time, pid, ppid, tid, ptid)
        return Fork(time, pid, ppid, tid, ptid, not misc & MISC_FORK_EXEC)
    if kind == CGROUP:
        return Cgroup(time, struct.unpack_from(order + "Q", body)[0], _c_string(body[8:]))
    return None
