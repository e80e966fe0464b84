"""Identifies memory by what is mapped instead of by its address: the key `object` and its offset.

This lets reports count a page once although several processes map it at different addresses. A
shared object is a file, a memfd, or a System V or anonymous shared segment. All other memory
belongs to one process. That includes a writable private mapping of a file, whose pages are copies.
"""

import mmap
from typing import NamedTuple

import numpy as np

from memtrace.model.perf.records import PROT_WRITE, Mmap
from memtrace.model.samples import NA, Column, Index
from memtrace.model.text import AMBIGUOUS, SHARED_ANONYMOUS, intern_evictable, label
from memtrace.process.image import Mapping
from memtrace.process.timeline import NONE, SEVERAL
from memtrace.symbolize.resolve import AddressLookup

MAX_OBJECTS = 100_000  # past this, the name of the oldest object is evicted
_ANONYMOUS_FILES = ("/dev/zero", "/anon_hugepage")
_SYSTEM_V, _MEMFD, _NAMED_SHARED_ANONYMOUS = "/SYSV", "/memfd:", "[anon_shmem:"


class ObjectPlacement(NamedTuple):
    """Which object a mapping maps, and at which address."""

    name: int  # its label
    start: int  # the address of the object's offset 0, modulo 2**64
    is_shared: int


class _NamedObject(NamedTuple):
    name: str
    path: str
    generation: int  # 0 if the mapping came from /proc, which does not show it


def _canonical_path(record: Mmap) -> str:
    """The record's path, with one spelling for anonymous shared segments.

    /proc and the kernel's records name those differently.
    """
    path = record.path.removesuffix(" (deleted)")
    is_segment = path in _ANONYMOUS_FILES or path.startswith(_NAMED_SHARED_ANONYMOUS)
    return SHARED_ANONYMOUS if is_segment else path


def _has_file(record: Mmap) -> bool:
    return record.path.startswith("/") and not record.path.startswith("//")


def _base_name(path: str, inode: int) -> str:
    """An object without a real path is named by its inode, which for System V is its id."""
    if path.startswith(_SYSTEM_V):
        return f"sysv:0x{path.removeprefix(_SYSTEM_V)}#{inode}"
    if path.startswith(_MEMFD) or path == SHARED_ANONYMOUS:
        return f"{path.removeprefix('/')}#{inode}"
    return path


class SharedObjectNames:
    """Gives each shared object a name that is stable and unique."""

    def __init__(self) -> None:
        self._known: dict[object, _NamedObject] = {}
        self._taken: set[str] = set()

    def _unique_name(self, name: str, inode: int) -> str:
        """Add a suffix if the name is taken.

        Two files can have one path: in two containers, or before and after a rename.
        """
        candidate, attempt = name, 0
        while candidate in self._taken:
            attempt += 1
            candidate = f"{name}#{inode}" if attempt == 1 else f"{name}#{inode}.{attempt}"
        return candidate

    def _known_name(self, key: object, path: str, generation: int) -> str | None:
        """The name given earlier, unless the inode now belongs to another file.

        A file system reuses the inode of a deleted file, with a new generation number.
        """
        if known := self._known.get((key, generation)):
            return known.name
        first = self._known.get(key)
        if first and first.path == path and not (first.generation and generation):
            return first.name
        return None

    def name(self, record: Mmap) -> str:
        """The name of the shared object behind a mapping."""
        path = _canonical_path(record)
        if path.startswith(_SYSTEM_V):  # Their ids can collide with the inodes of their device.
            key: object = (path, record.inode)
        else:
            key = (record.device, record.inode) if record.inode else (path, record.build_id)
        name = self._known_name(key, path, record.generation)
        name = name or self._unique_name(_base_name(path, record.inode), record.inode)
        self._known[key] = self._known[key, record.generation] = _NamedObject(
            name, path, record.generation
        )
        self._taken.add(name)
        while len(self._known) > 2 * MAX_OBJECTS:
            self._taken.discard(self._known.pop(next(iter(self._known))).name)
        return name

    def placement(self, pid: int, mapping: Mapping) -> ObjectPlacement:
        """The object behind a mapping. Offsets in anonymous memory are simply its addresses."""
        record, start = mapping.record, mapping.record.start - mapping.record.offset & NA
        is_segment = _canonical_path(record) == SHARED_ANONYMOUS
        is_file = _has_file(record) and not is_segment
        maps_shared = bool(record.flags & mmap.MAP_SHARED)
        if mapping.name == SHARED_ANONYMOUS and not record.inode:  # perf's oldest records have none
            return ObjectPlacement(NA, NA, NA)
        if (is_segment and maps_shared) or (
            is_file and (maps_shared or not record.prot & PROT_WRITE)
        ):
            return ObjectPlacement(intern_evictable(self.name(record)), start, 1)
        name = _canonical_path(record) if is_file else mapping.name
        return ObjectPlacement(intern_evictable(f"{name} (pid {pid})"), start if is_file else 0, 0)


def _placements_at(objects: SharedObjectNames, data: AddressLookup, positions: Index) -> Column:
    """A row of ObjectPlacement's members for each position in the image's view."""
    special = {
        NONE: ObjectPlacement(NA, NA, NA),
        SEVERAL: ObjectPlacement(label(AMBIGUOUS), NA, NA),
    }
    mappings = data.image.view.mappings
    table = np.zeros((len(mappings) + len(special), len(ObjectPlacement._fields)), np.uint64)
    is_hit = np.zeros(len(table), bool)
    is_hit[positions] = True
    for position in np.flatnonzero(is_hit[: len(mappings)]).tolist():
        table[position] = objects.placement(data.pid, mappings[position])
    for position, placement in special.items():
        table[position] = placement
    return table[positions]


def placements_of(objects: SharedObjectNames, data: AddressLookup) -> Column:
    """A row of ObjectPlacement's members for each address.

    The timeline takes any two anonymous shared segments for equivalent. So each row is also looked
    up at its first time, and is ambiguous if the object was a different one then.
    """
    placements = _placements_at(objects, data, data.positions)
    if data.first is not data.last:
        earlier = data.image.view.find(data.values, data.first, data.first)
        moved = np.flatnonzero((earlier != data.positions) & (earlier != NONE))
        differs = (_placements_at(objects, data, earlier[moved]) != placements[moved]).any(axis=1)
        placements[moved[differs]] = ObjectPlacement(label(AMBIGUOUS), NA, NA)
    return placements
