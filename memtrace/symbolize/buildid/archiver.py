"""Archives what a recording needs for its names, as `perf record` does when it ends.

For each file that a sample hits, the build id goes into the recording's header and a copy goes into
the build-id caches. Perf maps and jitdump files are archived too, under a hash of their contents.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import NamedTuple
from weakref import WeakSet, ref

from memtrace.files.untrusted import File, digest_of
from memtrace.model.perf.records import PROT_EXEC, Mmap, Record
from memtrace.model.text import KERNEL
from memtrace.process.binary import Binary
from memtrace.symbolize.binaries.live import VDSO
from memtrace.symbolize.buildid.cache import BY_CONTENTS, MAX_FILE, UNKNOWN_BUILD, BuildIdCache
from memtrace.symbolize.buildid.verify import find_defect
from memtrace.symbolize.jit.jitdump import JitDump
from memtrace.symbolize.jit.perf_map import PerfMap
from memtrace.symbolize.jit.registry import archived_names
from memtrace.symbolize.jit.symbols import JitSymbols
from memtrace.symbolize.kallsyms import kernel_build_id
from memtrace.symbolize.resolve import AddressLookup

# JIT files keep growing, so they are archived at the end. Beyond this many processes, the least
# recently sampled one's are archived early.
MAX_PENDING_JITS = 256

_ReadChunks = Callable[[], Iterable[bytes]]


class _FirstFile(NamedTuple):
    """The first file that was mapped under a path."""

    version: tuple[object, ...]  # Its device, inode and mtime.
    binary: "ref[Binary]"


class _CacheEntry(NamedTuple):
    """Where a copy goes in a build-id cache."""

    path: str
    build_id: bytes
    kind: str


def _has_own_build_id(binary: Binary) -> bool:
    return bool(binary.build_id and binary.elf and not binary.elf.base)


def _identify(binary: Binary) -> bytes:
    """Return the build id or, if there is none or the file is an archive, a hash of the file."""
    if _has_own_build_id(binary):
        return binary.build_id
    file = binary.mapped
    return file.digest if file and binary.elf and file.size <= MAX_FILE else b""


def _is_up_to_date(cached: File | None, build_id: bytes, size: int) -> bool:
    """Whether a cached copy is sound and at least as complete: a stripped one is smaller."""
    if not cached or cached.size < size:
        return False
    return not find_defect(cached, build_id) or cached.digest == build_id


class BuildIdArchiver:
    """Collects the build ids of a recording, and fills the caches.

    The header has room for one build id under each path, and the first file gets it. A later file
    with the same path carries its id in its own mmap records, as with perf's --buildid-mmap.
    """

    def __init__(self) -> None:
        self.caches: list[BuildIdCache] = []
        self.build_ids: dict[str, bytes] = {}
        self.notes: list[str] = []
        if kernel := kernel_build_id():
            self.build_ids[KERNEL] = kernel
        self._first_files: dict[str, _FirstFile] = {}
        self._with_build_id: dict[Mmap, Mmap] = {}
        self._archived: WeakSet[Binary] = WeakSet()
        self._pending_jits: dict[JitSymbols, None] = {}
        self._jit_inodes: dict[str, tuple[int, int]] = {}

    def _is_first(self, record: Mmap, binary: Binary) -> bool:
        """Whether this is the first file that was mapped under its path."""
        mtime = binary.mapped.status.st_mtime_ns if binary.mapped else None
        this = _FirstFile((record.device, record.inode, mtime), ref(binary))
        first = self._first_files.setdefault(binary.path, this)
        if first.binary() is binary:  # Its mtime may have become known only now.
            first = self._first_files[binary.path] = this
        return first.version == this.version

    def map(self, record: Mmap, binary: Binary) -> None:
        """Register a mapping of a file."""
        if not (record.prot & PROT_EXEC and record.inode) or (binary.mapped and not binary.elf):
            return
        if not self._is_first(record, binary):
            build_id = _identify(binary) or UNKNOWN_BUILD
            self._with_build_id[record] = replace(record, build_id=build_id)

    def add_build_ids(self, records: list[Record]) -> list[Record]:
        """Return the records to store, with a build id in each mmap record that needs its own."""
        if not self._with_build_id:
            return records
        stored = [self._with_build_id.get(r, r) if isinstance(r, Mmap) else r for r in records]
        for record in records:
            if isinstance(record, Mmap):
                self._with_build_id.pop(record, None)
        return stored

    def _copy(
        self, entry: _CacheEntry, size: int, private_to: frozenset[int], read: _ReadChunks
    ) -> None:
        for cache in filter(lambda cache: cache.may_hold(private_to), self.caches):
            try:
                if not _is_up_to_date(cache.find(entry.build_id, entry.kind), entry.build_id, size):
                    cache.add(*entry, size, read)
            except OSError as error:
                self.notes = self.notes or [
                    f"cannot keep {entry.path} in {cache.directory}: {error.strerror}; the "
                    "recording has its names only for as long as that file stays"
                ]

    def _copy_file(self, entry: _CacheEntry, file: File | None) -> None:
        if file and not file.is_rewritten:
            self._copy(entry, file.size, file.private_to, partial(file.pieces, 0, file.size))

    def _archive_binary(self, record: Mmap, binary: Binary) -> None:
        if not (binary.elf and (build_id := _identify(binary))):
            return
        if self._is_first(record, binary):
            suffix = "" if _has_own_build_id(binary) else BY_CONTENTS
            self.build_ids[record.path + suffix] = build_id
        if binary in self._archived or not self.caches:
            return
        self._archived.add(binary)
        if binary.path == VDSO and (file := binary.file):
            self._copy(_CacheEntry(VDSO, build_id, "vdso"), file.size, frozenset(), file.pieces)
        elif binary.mapped:
            self._copy_file(_CacheEntry(binary.path, build_id, "elf"), binary.mapped)
            if binary.elf.is_stripped and binary.debug_files:
                for debug in binary.debug_files.local[:1]:
                    self._copy_file(_CacheEntry(binary.path, build_id, "debug"), debug.file)

    def archive_code(self, lookup: AddressLookup) -> None:
        """Archive the files that name these instructions."""
        for code in lookup.code:
            if code.origin.binary and code.bias is not None:
                self._archive_binary(code.origin.record, code.origin.binary)
        if (jit := lookup.jit) and lookup.is_jitted.any():
            for relative in jit.lineage():
                relative.perf_map(0)  # Reading the map now records when its entries appeared.
            self._pending_jits.pop(jit, None)
            self._pending_jits[jit] = None
            if len(self._pending_jits) > MAX_PENDING_JITS:
                self._archive_jits([oldest := next(iter(self._pending_jits))])
                del self._pending_jits[oldest]

    def archive_data(self, lookup: AddressLookup) -> None:
        """Archive the files that name these variables."""
        for data in lookup.data:
            self._archive_binary(data.origin.record, data.binary)

    def _archive_jit_file(self, path: str, file: File, size: int, read: _ReadChunks) -> None:
        if self._jit_inodes.setdefault(path, file.identity) != file.identity:
            # The pid was reused, and the header cannot hold both processes' files.
            self.build_ids[path] = UNKNOWN_BUILD
            self._jit_inodes[path] = (0, 0)
            return
        self.build_ids[path] = digest = digest_of(read())
        self._copy(_CacheEntry(path, digest, "jit"), size, file.private_to, read)

    def _archive_jit_files(self, jit: JitSymbols, map_path: str, dump_path: str) -> None:
        for listing in jit.listings(0):
            if isinstance(listing, JitDump):
                read = partial(listing.file.pieces, 0, listing.size)
                self._archive_jit_file(dump_path, listing.file, listing.size, read)
            elif isinstance(listing, PerfMap) and jit.map_file and jit.map_file.file:
                self._archive_jit_file(map_path, jit.map_file.file, listing.size, listing.copy)

    def _archive_jits(self, jits: Iterable[JitSymbols]) -> None:
        """Archive the JIT files of some processes, and of the ancestors whose code they run."""
        recorded: dict[JitSymbols, None] = {}
        for jit in jits if self.caches else ():
            recorded[jit] = None
            while jit.parent and jit.is_parent_followed:
                recorded[jit := jit.parent] = None
        for jit in recorded:
            self._archive_jit_files(jit, *archived_names(jit.pid, is_inherited=False))
            # An ancestor from before the recording has no records, so its files go by this pid.
            ancestors = () if jit.is_parent_followed else jit.lineage()[1:]
            if parent := next((each for each in ancestors if each.listings(0)), None):
                self._archive_jit_files(parent, *archived_names(jit.pid, is_inherited=True))

    def finish(self) -> None:
        """Archive the perf maps and jitdump files, now that the recording has ended."""
        self._archive_jits(self._pending_jits)
        self._pending_jits.clear()
