"""Finding the very file that was mapped, never just one that has its name."""

import os
import stat
from collections import OrderedDict
from pathlib import Path
from weakref import WeakValueDictionary

from memtrace.model.records import PROT_EXEC, Mmap
from memtrace.symbols import procfs
from memtrace.symbols.binary import Binary, elf_with_build_id, same_build
from memtrace.symbols.elf import Elf
from memtrace.symbols.files import File, open_regular

VDSO = "[vdso]"
_NOT_FILES = ("//anon", "/anon_hugepage", "/dev/zero", "/SYSV")
_KEPT = 64  # binaries whose symbols outlive their last mapping, for programs that run often


def _has_binary(record: Mmap) -> bool:
    if record.path == VDSO:
        return record.start >> 32 != 0  # a 32-bit program has another vdso than ours
    return record.path.startswith("/") and not record.path.startswith(_NOT_FILES)


def _is_same_file(status: os.stat_result, record: Mmap) -> bool:
    device = (os.major(status.st_dev), os.minor(status.st_dev))
    return (device, status.st_ino) == (record.device, record.inode)


def _own_vdso() -> Elf:
    image = procfs.own_vdso()
    return Elf(lambda offset, size: image[offset : offset + size])


class _LiveBinary(Binary):
    file: File | None = None
    _was_missed = False

    @property
    def is_stale(self) -> bool:
        """Whether a new mapping of this inode should get a fresh look."""
        return self.file.is_rewritten if self.file else self._was_missed

    def hold(self, record: Mmap) -> None:
        """Open it now, before its process exits and takes a mount namespace with it."""
        process = f"/proc/{record.pid}"
        extent = f"{record.start:x}-{record.start + record.length:x}"
        for path, root in ((f"{process}/map_files/{extent}", None), (self.path, f"{process}/root")):
            # Not the device: btrfs and overlayfs tell stat another than they tell perf.
            if (
                file := open_regular(path, root, links=False)
            ) and file.status.st_ino == record.inode:
                self.file, self.debug_roots = file, ["/", f"{process}/root"]
                self.debug_file  # noqa: B018
                return
        file = open_regular(self.path, "/", links=False)
        if file and file.status.st_ino == record.inode:
            is_public = file.status.st_mode & stat.S_IROTH
            self.file = file if is_public or _is_same_file(file.status, record) else None

    def _open(self) -> Elf | None:
        if self.path == VDSO:
            return _own_vdso()
        self._was_missed = not self.file
        return Elf(self.file.read) if self.file and not self.file.is_rewritten else None


class LiveBinaries:
    """The files that running processes map. Each is open for as long as a mapping has it."""

    def __init__(self, hold: bool) -> None:
        """Without `hold` no file is opened, and there are no symbols."""
        self._hold = hold
        self._known: WeakValueDictionary[object, _LiveBinary] = WeakValueDictionary()
        self._recent: OrderedDict[object, Binary] = OrderedDict()

    def of(self, record: Mmap) -> Binary | None:
        """None for memory that no file backs."""
        if not _has_binary(record):
            return None
        key = (record.path.removesuffix(" (deleted)"), record.device, record.inode)
        binary = self._known.get(key)
        if not binary or binary.is_stale:
            binary = self._known[key] = _LiveBinary(key[0])
        if self._hold and record.prot & PROT_EXEC and record.path != VDSO:
            if not binary.file:
                binary.hold(record)
            self._recent[key] = binary
            self._recent.move_to_end(key)
            if len(self._recent) > _KEPT:
                self._recent.popitem(last=False)
        return binary


class _RecordedBinary(Binary):
    def __init__(self, record: Mmap, finder: "RecordedBinaries") -> None:
        super().__init__(record.path.removesuffix(" (deleted)"))
        self.debug_roots = [*filter(None, [finder.symfs]), "/"]
        self._record, self._finder = record, finder

    @property
    def _build_id(self) -> bytes:
        """Looked up late, as a pipe tells it only before the first sample that needs it."""
        return self._record.build_id or self._finder.build_ids.get(self._record.path, b"")

    def _by_build_id(self) -> Elf | None:
        digits = self._build_id.hex()
        cached = os.path.expanduser(f"~/.debug/.build-id/{digits[:2]}/{digits[2:]}/elf")  # perf's
        places = [*((self.path, root) for root in self.debug_roots), (cached, "/")]
        found = (elf_with_build_id(open_regular(*place), self._build_id) for place in places)
        return next(filter(None, found), None)

    def _find(self) -> Elf | None:
        if self.path == VDSO:
            return vdso if same_build((vdso := _own_vdso()).build_id, self._build_id) else None
        if self._build_id:
            return self._by_build_id()
        symfs = self._finder.symfs
        file = open_regular(self.path, symfs or "/")
        return Elf(file.read) if file and (symfs or self._finder.is_local(self._record)) else None

    def _open(self) -> Elf | None:
        elf = self._find()
        if not elf and self.path != VDSO:
            self._finder.not_found.add(self.path)
        return elf


class RecordedBinaries:
    """The files that a recording names, which may come from another machine or an older build."""

    def __init__(self, build_ids: dict[str, bytes], symfs: str | None, written: float) -> None:
        self.symfs = symfs
        self.not_found: set[str] = set()
        self.build_ids, self._written = build_ids, written
        self._known: WeakValueDictionary[object, Binary] = WeakValueDictionary()
        self._code: set[Binary] = set()

    def is_local(self, record: Mmap) -> bool:
        """Whether the mapped file is here, on the same device and inode, and unchanged since.

        A pipe, or a recording that was cut short, has no build ids to go by.
        """
        try:
            status = Path(record.path).stat()
        except OSError:
            return False
        return _is_same_file(status, record) and status.st_ctime <= self._written

    def of(self, record: Mmap) -> Binary | None:
        """None for memory that no file backs."""
        if not _has_binary(record):
            return None
        key = (record.path, record.inode, record.build_id)
        binary = self._known.get(key) or _RecordedBinary(record, self)
        self._known[key] = binary
        if record.prot & PROT_EXEC:
            self._code.add(binary)
        return binary
