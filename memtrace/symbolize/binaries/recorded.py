"""Finds the binaries that a recording maps, which may be older builds or another machine's.

With a build id, any sound copy will do: under --symfs, at the recorded path, in a build-id cache,
or from debuginfod. Without one, the local file must have the recorded inode and be unchanged.

The hard case is a path that held two builds during one of perf's recordings, because perf lists
only the build id that it found there at the end. Inodes and timestamps then decide which mappings
that id applies to, and the others get no names.
"""

import contextlib
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from weakref import WeakValueDictionary

from memtrace.elf.file import Elf
from memtrace.elf.headers import ElfError, same_build
from memtrace.files.untrusted import File, birth_time, open_regular
from memtrace.model.perf.records import PROT_EXEC, Mmap
from memtrace.model.samples import NA
from memtrace.process import procfs
from memtrace.process.binary import PAGE_SIZES, Binary, page_end
from memtrace.symbolize.binaries.archive import elf_behind
from memtrace.symbolize.binaries.live import VDSO, has_binary, is_same_file, path_of
from memtrace.symbolize.buildid import debuginfod
from memtrace.symbolize.buildid.cache import BY_CONTENTS, MAX_FILE, UNKNOWN_BUILD, BuildIdCache
from memtrace.symbolize.buildid.debug_files import DebugFiles
from memtrace.symbolize.buildid.verify import elf_with_build_id, find_defect
from memtrace.symbolize.jit.clocks import SampleClock

# `perf inject --jit` writes a file for each function, later than the mapping that it makes up.
_INJECTED_JIT_FILE = re.compile(r"/jitted-\d+-\d+\.so$")
_REPLACED = "it was replaced while it was recorded; `memtrace record` tells such builds apart"


def _has_digest(file: File, digest: bytes) -> bool:
    return file.size <= MAX_FILE and file.digest == digest


def _matches_layout(elf: Elf, record: Mmap) -> bool:
    """Whether a loader would create this mapping: for a code segment, or to reserve the image."""
    image_end = max((load.address + load.size for load in elf.loads), default=0)
    page_sizes = [size for size in PAGE_SIZES if (record.start | record.offset) % size == 0]
    for load in elf.loads:
        lead = load.offset - (record.offset - elf.base)  # The mapped bytes before the segment.
        lengths = (lead + load.file_size, image_end - (load.address - lead))
        rounded = {page_end(each, size) for each in lengths for size in page_sizes if lead < size}
        if load.is_code and lead >= 0 and record.length in rounded:
            return True
    return False


def _map_same_file(one: Mmap, other: Mmap) -> bool:
    generations = {one.generation, other.generation} - {0}  # A record made from /proc has none.
    return (one.device, one.inode) == (other.device, other.inode) and len(generations) < 2


class _RecordedBinary(Binary):
    """A binary that is searched for when a sample first needs it."""

    def __init__(self, record: Mmap, finder: "RecordedBinaries") -> None:
        super().__init__(record)
        self._finder = finder
        self._roots = [*filter(None, [finder.symfs]), "/"]
        self._is_replaced = False
        self._problem = ""  # What was wrong with the first copy that was rejected.

    @property
    def _recorded_id(self) -> bytes:
        """This is looked up late, because a pipe gives it just before the first sample."""
        listed, path = self._finder.build_ids, self.record.path
        return self.record.build_id or listed.get(path) or listed.get(path + BY_CONTENTS, b"")

    def _cached(self, kind: str) -> Iterator[File]:
        for cache in self._finder.caches if self._recorded_id else ():
            if file := cache.find(self._recorded_id, kind):
                yield file

    def _search_debug_files(self, elf: Elf) -> DebugFiles:
        cached = [*self._cached("debug")]
        if same_build(elf.build_id, self._recorded_id):
            cached += self._cached("elf")  # This copy may be from before the binary was stripped.
        return DebugFiles(elf, self.path, self._roots, cached)

    def _find_by_id(self) -> File | None:
        """Return the first sound copy of the recorded build, or failing that a damaged one."""
        build_id, damaged = self._recorded_id, None
        if build_id == UNKNOWN_BUILD:
            return None
        at_path = [*filter(None, (open_regular(self.path, root) for root in self._roots))]
        for file in (*at_path, *self._cached("vdso" if self.path == VDSO else "elf")):
            defect = find_defect(file, build_id)
            if not defect or _has_digest(file, build_id):
                return file
            has_id = bool(elf_with_build_id(file, build_id))
            damaged = damaged or (file if has_id else None)
            if has_id or file not in at_path:  # Another build at the path is nothing unusual.
                remedy = "--symfs DIR points at a sound copy"
                self._problem = self._problem or f"its copy {file.path} {defect}; {remedy}"
        if self.record.path + BY_CONTENTS in self._finder.build_ids:
            return None
        download = debuginfod.fetch("executable", build_id)
        self._problem = self._problem or download.problem
        if download.problem and (damaged or not elf_with_build_id(download.file, build_id)):
            return damaged
        return download.file or damaged

    def _find(self) -> File | None:
        record, finder, build_id = self.record, self._finder, self._recorded_id
        if record.build_id or self.path == VDSO or _INJECTED_JIT_FILE.search(self.path):
            return self._find_by_id()
        local = open_regular(self.path, "/")
        is_listed = local is not None and bool(
            not build_id or elf_with_build_id(local, build_id) or _has_digest(local, build_id)
        )
        if local and is_listed and finder.was_written_after(local, record):
            self._is_replaced = True
            return None
        is_original = local is not None and finder.is_unchanged(local, record)
        if is_original and is_listed and not finder.symfs:
            return local
        if build_id:
            file = self._find_by_id()
        else:
            file = open_regular(self.path, finder.symfs) if finder.symfs else None
        if not (file or is_original) or not (others := finder.others_at_path(record)):
            return file
        # The path held several files, and the listed build id is only the last one's.
        if is_original:
            return local
        self._is_replaced = any(
            other.device == record.device and other.time > record.time for other in others
        )
        elf = elf_behind(file, record) if file and not self._is_replaced else None
        return file if elf and _matches_layout(elf, record) else None

    def _open(self) -> Elf | None:
        if self.path == VDSO:
            with contextlib.suppress(ElfError):
                vdso = Elf.in_memory(procfs.own_vdso())
                if same_build(vdso.build_id, self._recorded_id):
                    return vdso
        self.mapped = self._find()
        return elf_behind(self.mapped, self.record) if self.mapped else None

    def _new_member(self, record: Mmap) -> Binary:
        return _RecordedBinary(record, self._finder)

    @property
    def why_missing(self) -> str:
        if self._is_replaced:
            return _REPLACED
        return self._problem or "the recorded build is not here; --symfs DIR points at a copy"


@dataclass
class RecordedBinaries:
    """The binaries that a recording refers to."""

    build_ids: dict[str, bytes]  # By path, from the recording's header.
    symfs: str | None
    clock: SampleClock
    caches: list[BuildIdCache] = field(default_factory=list)
    all_mappings: Callable[[], Iterable[Mmap]] = tuple  # Scans the whole file, unless it is a pipe.

    def __post_init__(self) -> None:
        self._binaries: WeakValueDictionary[object, _RecordedBinary] = WeakValueDictionary()
        self._code_binaries: set[Binary] = set()  # These stay alive after they are unmapped.
        self._opened_at = time.time_ns()
        self._mtimes: dict[str, int | None] = {}

    @cached_property
    def _history(self) -> dict[str, dict[object, tuple[Mmap, int]]]:
        """For each path and each file at it, the first mapping of code and the time of the last."""
        history: dict[str, dict[object, tuple[Mmap, int]]] = {}
        for record in self.all_mappings():
            if record.prot & PROT_EXEC and record.inode:
                files = history.setdefault(record.path, {})
                key = (record.device, record.inode, record.generation)
                files[key] = (files.get(key, (record,))[0], record.time)
        return history

    def others_at_path(self, record: Mmap) -> list[Mmap]:
        """Return the first mapping of every other file that had the same path."""
        files = self._history.get(record.path, {}).values() if record.inode else ()
        return [first for first, _ in files if not _map_same_file(first, record)]

    def _is_during_run(self, wall_time: int) -> bool:
        return self.clock.began <= wall_time <= self.clock.ended

    def was_written_after(self, local: File, record: Mmap) -> bool:
        """Whether the file now at a mapping's path was put there later in the recorded run."""
        status = local.status
        if not is_same_file(local, record):
            device = (os.major(status.st_dev), os.minor(status.st_dev))
            return device == record.device and self._is_during_run(status.st_ctime_ns)
        if not self._is_during_run(status.st_mtime_ns):
            return False
        if not record.time:  # The mapping is from before the run.
            return True
        offset = self.clock.wall_offset(record.time)
        if (
            offset is not None
            and abs(status.st_mtime_ns + offset - record.time) > self.clock.uncertainty
        ):
            return status.st_mtime_ns + offset > record.time
        if offset is None and self._is_during_run(birth_time(local.fd)):
            return False  # It was created during the run, and there is no sign of a second build.
        # The clocks cannot decide, so assume that only the last mapping saw the present contents.
        files = self._history.get(record.path, {}).values()
        return any(latest > record.time for _, latest in files)

    def is_unchanged(self, local: File, record: Mmap) -> bool:
        """Whether a file is the mapped one, and has not changed since the recording ended."""
        ended = self._opened_at if self.clock.ended == NA else self.clock.ended
        return is_same_file(local, record) and local.status.st_ctime_ns <= ended

    def is_local(self, record: Mmap) -> bool:
        """Whether the mapped file is still here, which shows that this machine recorded it."""
        local = open_regular(record.path, "/")
        return local is not None and self.is_unchanged(local, record)

    def _was_overwritten(self, record: Mmap) -> bool:
        """One inode can hold two builds in turn, and their mappings must not share a Binary."""
        if record.path not in self._mtimes:
            self._mtimes[record.path] = None
            with contextlib.suppress(OSError):
                self._mtimes[record.path] = os.stat(record.path).st_mtime_ns
        mtime = self._mtimes[record.path]
        local = open_regular(record.path, "/") if mtime and self._is_during_run(mtime) else None
        return local is not None and self.was_written_after(local, record)

    def of(self, record: Mmap) -> Binary | None:
        """Return the binary behind a mapping, or None for anonymous memory."""
        if not has_binary(record):
            return None
        is_code = bool(record.prot & PROT_EXEC)
        file = (record.device, record.inode, record.generation, record.build_id)
        key = (path_of(record), file, is_code, is_code and self._was_overwritten(record))
        binary = self._binaries.get(key) or _RecordedBinary(record, self)
        self._binaries[key] = binary
        if not is_code:
            return binary
        self._code_binaries.add(binary)
        return binary.member(record)
