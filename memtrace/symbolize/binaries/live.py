"""Finds the binaries that running processes map.

A path alone is not enough, because the file may have been replaced or may be in a container. So a
file is accepted only if its inode matches the mmap record and it has not changed since. It is
opened as soon as the record arrives, while the process and its mount namespace still exist.
"""

import os
import stat
from collections import OrderedDict
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from memtrace.elf.file import Elf
from memtrace.files.untrusted import File, OpenDirectory, open_regular
from memtrace.kernel.proc import tasks
from memtrace.model.perf.records import PROT_EXEC, Mmap
from memtrace.process import procfs
from memtrace.process.binary import Binary
from memtrace.symbolize.binaries.archive import elf_behind
from memtrace.symbolize.buildid.debug_files import DebugFiles
from memtrace.symbolize.jit.clocks import SampleClock

if TYPE_CHECKING:
    from memtrace.symbolize.binaries.exec_snapshot import RecentExecSnapshots

VDSO = "[vdso]"
_ANONYMOUS_PATHS = ("//anon", "/anon_hugepage", "/dev/zero", "/SYSV")
# This many binaries stay cached after their last mapping, for programs that start again and again.
_MAX_RECENT = 64


def has_binary(record: Mmap) -> bool:
    """Whether a mapping is backed by a file, or is a vdso that we can read."""
    if record.path == VDSO:
        return record.start >> 32 != 0  # A 32-bit program has a different vdso from ours.
    return record.path.startswith("/") and not record.path.startswith(_ANONYMOUS_PATHS)


def path_of(record: Mmap) -> str:
    """Return the path that the mapped file has, or had before it was deleted."""
    return record.path.removesuffix(" (deleted)")


def is_same_file(file: File, record: Mmap) -> bool:
    """Whether a file has the record's device, inode number and inode generation."""
    device = (os.major(file.status.st_dev), os.minor(file.status.st_dev))
    if (device, file.status.st_ino) != (record.device, record.inode):
        return False
    return not record.generation or file.generation in (0, record.generation)


def _has_changed_since(file: File, time: int) -> bool:
    offset = SampleClock().wall_offset(time)
    return bool(time) and offset is not None and file.status.st_ctime_ns + offset > time


def open_mapped(record: Mmap, may_grow: bool = False) -> File | None:
    """Open the file behind a mapping of a process that is running or has just exited.

    `may_grow` is for a file that is still being written, such as a jitdump file.
    """
    process = tasks.folder(record.pid)
    extent = f"{record.start:x}-{record.start + record.length:x}"
    # The device is not compared: btrfs and overlayfs report one to stat and another to perf.
    file = open_regular(f"{process}/map_files/{extent}")
    if file and file.status.st_ino == record.inode:
        return file
    for root in (f"{process}/root", "/"):
        file = open_regular(path_of(record), root, links=False)
        if not file or file.status.st_ino != record.inode:
            continue
        is_public = file.status.st_mode & stat.S_IROTH and not may_grow
        if root != "/" or is_public or is_same_file(file, record):
            return file if may_grow or not _has_changed_since(file, record.time) else None
    return None


def open_from_snapshot(
    record: Mmap, snapshots: "RecentExecSnapshots", may_grow: bool = False
) -> File | None:
    """Open the file behind a mapping of an exited process, through the snapshot of any exec."""
    for snapshot in snapshots.all():
        is_own = snapshot.pid == record.pid
        files = [snapshot.program]
        if snapshot.root:
            files.append(open_regular(path_of(record), snapshot.root.path, links=False))
        for file in files:
            if not file or file.status.st_ino != record.inode or file.is_rewritten:
                continue
            if is_same_file(file, record) or (is_own and file is not snapshot.program):
                # A running program cannot be written to, though deleting it changes its ctime.
                is_own_program = is_own and file is snapshot.program
                if may_grow or is_own_program or not _has_changed_since(file, record.time):
                    return file
    return None


class _LiveBinary(Binary):
    """A binary that is reached through /proc."""

    missed_at: int | None = None  # The time of the first mapping whose file could not be opened.

    @property
    def _roots(self) -> list[str]:
        return ["/", f"{tasks.folder(self.record.pid)}/root"]

    def attach(self, file: File, record: Mmap, container_root: OpenDirectory | None = None) -> None:
        """Take the mapped file, and open its debug files before the mount namespace can end."""
        self.mapped, self.record = file, record
        roots = [*self._roots, container_root.path] if container_root else self._roots
        for root in roots:
            file.check_privacy(self.path, root)
        if self.elf and self.elf.is_stripped:
            self.debug_files = DebugFiles(self.elf, self.path, roots, ())
        if container_root:
            roots.pop()  # That descriptor will soon be closed.

    @property
    def is_stale(self) -> bool:
        """Whether this object is useless for a new mapping of its inode, which needs a new one."""
        return self.mapped.is_rewritten if self.mapped else "elf" in vars(self)

    def _open(self) -> Elf | None:
        if self.path == VDSO:
            return Elf.in_memory(procfs.own_vdso())
        if not self.mapped and self.missed_at is None:
            # No part of it is mapped as code, as when its code was copied onto huge pages.
            self.mapped = open_mapped(self.record)
        return elf_behind(self.mapped, self.record) if self.mapped else None

    def _new_member(self, record: Mmap) -> Binary:
        member = _LiveBinary(record)
        if self.mapped:
            member.attach(self.mapped, record)
        return member

    def _search_debug_files(self, elf: Elf) -> DebugFiles:
        return DebugFiles(elf, self.path, self._roots, ())


class LiveBinaries:
    """The binaries of running processes. Each stays open for as long as a mapping refers to it."""

    def __init__(self, hold: bool, snapshots: "RecentExecSnapshots | None" = None) -> None:
        """Unless `hold` is set, files are not opened in advance, and symbols may be missing."""
        self._opens_eagerly, self._snapshots = hold, snapshots
        self._binaries: WeakValueDictionary[object, _LiveBinary] = WeakValueDictionary()
        self._recent: OrderedDict[object, Binary] = OrderedDict()

    def of(self, record: Mmap) -> Binary | None:
        """Return the binary behind a mapping, or None for anonymous memory."""
        if not has_binary(record):
            return None
        key = (path_of(record), record.device, record.inode)
        binary = self._binaries.get(key)
        if not binary or (record.path != VDSO and binary.is_stale):
            binary = self._binaries[key] = _LiveBinary(record)
        if not (self._opens_eagerly and record.prot & PROT_EXEC and record.path != VDSO):
            return binary
        if not binary.mapped:
            file, container = open_mapped(record), None
            if self._snapshots:
                file = file or open_from_snapshot(record, self._snapshots)
                container = self._snapshots.container_of(record.pid)
            if file:
                if binary.missed_at and _has_changed_since(file, binary.missed_at):
                    binary = self._binaries[key] = _LiveBinary(record)
                binary.attach(file, record, container.root if container else None)
            elif binary.missed_at is None:
                binary.missed_at = record.time
        self._recent[key] = binary
        self._recent.move_to_end(key)
        if len(self._recent) > _MAX_RECENT:
            self._recent.popitem(last=False)
        return binary.member(record) if binary.mapped else binary
