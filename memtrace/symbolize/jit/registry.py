"""Finds the perf map and the jitdump file of each process image, live or for a recording.

A live run opens them at once, before a container takes them away. For a recording, they come from
the build-id cache, from --symfs, or from this machine if the recording was made here.
"""

from __future__ import annotations

import contextlib
import re
from functools import cached_property
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary, WeakValueDictionary

from memtrace.clock import kernel_time, namespace_offset
from memtrace.files.untrusted import File, open_regular
from memtrace.kernel.proc import tasks
from memtrace.model.perf.records import PROT_EXEC, Comm, Exit, Fork, Mmap
from memtrace.model.samples import NA
from memtrace.process import procfs
from memtrace.process.binary import Binary
from memtrace.process.image import Image, ImageKey
from memtrace.process.spaces import AddressSpaces
from memtrace.symbolize.binaries.live import is_same_file, open_from_snapshot, open_mapped, path_of
from memtrace.symbolize.binaries.recorded import RecordedBinaries
from memtrace.symbolize.jit.clocks import SampleClock
from memtrace.symbolize.jit.symbols import MAX_ANCESTORS, JitSymbols, PerfMapFile, map_path

if TYPE_CHECKING:
    from memtrace.symbolize.binaries.exec_snapshot import RecentExecSnapshots
    from memtrace.symbolize.jit.perf_map import PerfMap

_DUMP = re.compile(r"/jit-\d+\.dump$")
_MAX_FINGERPRINT = 8  # how many of an image's first mappings are kept to recognise its process


def archived_names(pid: int, is_inherited: bool) -> tuple[str, str]:
    """The names under which a recording lists a process's perf map and jitdump file.

    With `is_inherited`, the files are those of the parent that forked it before the recording
    began.
    """
    suffix = " (inherited)" if is_inherited else ""
    return map_path(pid) + suffix, f"/tmp/jit-{pid}.dump{suffix}"


def _is_dump(record: Mmap) -> bool:
    """A runtime announces its jitdump file to perf by mapping it as executable."""
    return bool(_DUMP.search(path_of(record)))


class _LiveJit(JitSymbols):
    """The JIT files of a running process, which are opened as early as possible."""

    def __init__(
        self,
        pid: int,
        process: procfs.ProcessInfo | None,
        start_time: int,
        snapshots: RecentExecSnapshots | None,
    ) -> None:
        super().__init__(pid)
        self._snapshots = snapshots
        container = snapshots.container_of(pid) if snapshots else None
        if container:
            process = process or container.process
        if process:
            self.map_file = PerfMapFile.of_running(process, container.root if container else None)
        else:
            self.map_file = PerfMapFile([(map_path(pid), "/")], None, start_time)
        self.map_file.reopen(SampleClock().wall_offset(kernel_time()))

    def add_mapping(self, record: Mmap) -> None:
        if self.dump or not _is_dump(record):
            return
        file = open_mapped(record, may_grow=True)
        if not file and self._snapshots:
            file = open_from_snapshot(record, self._snapshots, may_grow=True)
        if file:
            from memtrace.symbolize.jit.jitdump import JitDump

            file.check_privacy(path_of(record), f"{tasks.folder(record.pid)}/root")
            self.dump = JitDump(file, -namespace_offset(record.pid))

    def perf_map(self, sampled: int) -> PerfMap | None:
        assert self.map_file
        now = kernel_time()
        return self.map_file.read(SampleClock().wall_offset(now), now)


class _RecordedJit(JitSymbols):
    """The JIT files of a recorded process, which are opened only when a sample needs them."""

    def __init__(self, pid: int, start_time: int, binaries: RecordedBinaries) -> None:
        super().__init__(pid)
        self.fingerprint: list[Mmap] = []
        self._born, self._binaries = start_time, binaries
        self._archive_names = archived_names(pid, is_inherited=False)
        self._dump_record: Mmap | None = None
        self._is_read = False
        self._map: PerfMap | None = None

    def add_mapping(self, record: Mmap) -> None:
        if _is_dump(record):
            self._dump_record = self._dump_record or record
        elif record.inode and len(self.fingerprint) < _MAX_FINGERPRINT:
            self.fingerprint.append(record)

    def _archived_copy(self, path: str) -> File | None:
        digest = self._binaries.build_ids.get(path, b"")
        copies = (cache.find(digest, "jit") for cache in self._binaries.caches if digest)
        return next((file for file in copies if file and file.digest == digest), None)

    @cached_property
    def _running(self) -> procfs.ProcessInfo | None:
        """The process, if it still runs: its pid maps two of the same files at the same places."""
        with contextlib.suppress(PermissionError):
            mapped = {(each.start, each.inode) for each in procfs.mappings(self.pid)}
            if len(mapped & {(each.start, each.inode) for each in self.fingerprint}) >= 2:
                return procfs.process(self.pid)
        return None

    def _find_map(self) -> PerfMapFile | None:
        if self._binaries.symfs:
            return PerfMapFile([(map_path(self.pid), self._binaries.symfs)], None, 0)
        if self._running:
            return PerfMapFile.of_running(self._running._replace(start_time=self._born))
        if any(map(self._binaries.is_local, self.fingerprint)):
            return PerfMapFile([(map_path(self.pid), "/")], None, self._born)
        return None

    def _find_dump(self, record: Mmap) -> File | None:
        if self._binaries.symfs:
            return open_regular(path_of(record), self._binaries.symfs, links=False)
        file = open_regular(path_of(record), "/", links=False)
        if file and is_same_file(file, record):
            return file
        return open_mapped(record, may_grow=True) if self._running else None

    def _find_parent(self) -> JitSymbols | None:
        """Find the parent of a process that was forked before the recording began."""
        inherited = archived_names(self.pid, is_inherited=True)
        if any(path in self._binaries.build_ids for path in inherited):
            parent = _RecordedJit(self.pid, 0, self._binaries)
            parent._archive_names = inherited
            return parent
        if self._running and (source := procfs.forked_from(self._running)):
            parent = _RecordedJit(source.pid, 0, self._binaries)
            parent.fingerprint = self.fingerprint
            return parent
        return None

    def _read(self, sampled: int) -> None:
        clock = self._binaries.clock
        archived_map, dump = map(self._archived_copy, self._archive_names)
        if archived_map:
            from memtrace.symbolize.jit.perf_map import PerfMap

            self._map = PerfMap.from_copy(archived_map)
        elif self._archive_names[0] == map_path(self.pid) and (found := self._find_map()):
            self.map_file, self._map = found, found.read(clock.wall_offset(sampled), None)
        if dump := dump or (self._find_dump(self._dump_record) if self._dump_record else None):
            from memtrace.symbolize.jit.jitdump import JitDump

            self.dump = JitDump(dump, clock.monotonic_offset(sampled), clock.uncertainty)
        if not (self.parent or self._born) and self._archive_names[0] == map_path(self.pid):
            self.parent = self._find_parent()

    def perf_map(self, sampled: int) -> PerfMap | None:
        if not self._is_read:
            self._is_read = True
            self._read(sampled)
        # The recording is a pipe, so the map may still grow.
        elif self.map_file and self._binaries.clock.ended == NA:
            self._map = self.map_file.read(self._binaries.clock.wall_offset(sampled), None)
        return self._map


class JitRegistry:
    """Follows the records, and gives a JitSymbols to each image that may have JIT code.

    `recorded` is None in a live run.
    """

    def __init__(
        self, recorded: RecordedBinaries | None, snapshots: RecentExecSnapshots | None
    ) -> None:
        self.has_any = False
        self._by_image: WeakKeyDictionary[ImageKey, JitSymbols] = WeakKeyDictionary()
        self._recorded, self._snapshots = recorded, snapshots
        self._fork_times: dict[int, int] = {}  # by pid, for the forks that had a record
        self._running: WeakValueDictionary[tuple[int, int], JitSymbols] = WeakValueDictionary()

    def of(self, image: Image) -> JitSymbols | None:
        """The JIT symbols of an image, or None if it has no JIT code."""
        return self._by_image.get(image.key)

    def _create_live(
        self, pid: int, process: procfs.ProcessInfo | None, ancestors: int
    ) -> JitSymbols:
        jit = _LiveJit(pid, process, self._fork_times.get(pid, 0), self._snapshots)
        if process:
            self._running[pid, process.stack] = jit
            if ancestors and (source := procfs.forked_from(process)):
                known = self._running.get((source.pid, source.stack))
                jit.parent = known or self._create_live(source.pid, source, ancestors - 1)
                jit.forked = process.start_time
        return jit

    def _create(self, pid: int, may_look_for_parent: bool) -> JitSymbols:
        self.has_any = True
        if self._recorded:
            return _RecordedJit(pid, self._fork_times.get(pid, 0), self._recorded)
        ancestors = MAX_ANCESTORS if may_look_for_parent else 0
        return self._create_live(pid, procfs.process(pid), ancestors)

    def map(self, record: Mmap, binary: Binary | None, image: Image) -> None:
        """Note a new mapping of `image`."""
        if not record.prot & PROT_EXEC or record.path.startswith("[v"):
            return
        jit = self.of(image)
        # A recording's files are not opened yet, so any of them may turn out not to be ELF.
        if not jit and (self._recorded or not binary or not (binary.mapped and binary.elf)):
            jit = self._by_image[image.key] = self._create(record.pid, may_look_for_parent=True)
        if jit:
            jit.add_mapping(record)

    def follow(self, record: Comm | Fork | Exit, spaces: AddressSpaces) -> None:
        """Apply a task's fork or exit. `spaces` must have applied it already."""
        if isinstance(record, Exit) and record.pid == record.tid:
            self._fork_times.pop(record.pid, None)
        if not (isinstance(record, Fork) and record.copies_mappings):
            return
        if record.pid == record.tid != record.ppid:
            self._fork_times[record.pid] = record.time
            if parent := self.of(spaces.image(record.ppid, record.time)):
                jit = self._create(record.pid, may_look_for_parent=False)
                self._by_image[spaces.image(record.pid, record.time).key] = jit
                jit.parent, jit.forked, jit.is_parent_followed = parent, record.time, True
                if isinstance(jit, _RecordedJit) and isinstance(parent, _RecordedJit):
                    jit.fingerprint = [*parent.fingerprint]
                # A daemon that keeps forking itself must not keep all its ancestors alive.
                if len(lineage := jit.lineage()) > MAX_ANCESTORS:
                    lineage[-2].parent = lineage[-1].parent or lineage[-1]
