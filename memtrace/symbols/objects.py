"""Memory by what is mapped, whatever the process and the address: the keys `object` and its offset.

A shared object is a file, a memfd, or a System V or anonymous shared segment. All other memory
belongs to one process, and so does a private mapping that can be written to: its pages are copies.
"""

import mmap
from typing import NamedTuple

import numpy as np

from memtrace.model.records import PROT_WRITE, Mmap
from memtrace.model.samples import NA, Column, Index
from memtrace.model.text import AMBIGUOUS, SHARED_ANONYMOUS, label, passing_label
from memtrace.symbols.image import Mapping
from memtrace.symbols.resolve import Addresses
from memtrace.symbols.timeline import NONE, SEVERAL

MAX_OBJECTS = 100_000  # whose names are remembered; past it, the oldest is forgotten
_ANONYMOUS_FILES = ("/dev/zero", "/anon_hugepage")
_SYSTEM_V, _MEMFD, _NAMED_SHARED_ANONYMOUS = "/SYSV", "/memfd:", "[anon_shmem:"


class Placing(NamedTuple):
    """How a mapping places an object in an address space."""

    name: int  # its label
    start: int  # the address that its offset 0 would have, which wraps round below 0
    is_shared: int


class _Known(NamedTuple):
    name: str
    path: str
    generation: int  # 0 where the mapping was read from /proc, which does not tell it


def _path(record: Mmap) -> str:
    """/proc and the kernel's records differ in what they call an anonymous shared segment."""
    path = record.path.removesuffix(" (deleted)")
    is_segment = path in _ANONYMOUS_FILES or path.startswith(_NAMED_SHARED_ANONYMOUS)
    return SHARED_ANONYMOUS if is_segment else path


def _has_file(record: Mmap) -> bool:
    return record.path.startswith("/") and not record.path.startswith("//")


def _plain_name(path: str, inode: int) -> str:
    """What has no path of its own is told apart by its inode, which for System V is its id."""
    if path.startswith(_SYSTEM_V):
        return f"sysv:0x{path.removeprefix(_SYSTEM_V)}#{inode}"
    if path.startswith(_MEMFD) or path == SHARED_ANONYMOUS:
        return f"{path.removeprefix('/')}#{inode}"
    return path


class Objects:
    """Gives each shared object one name, and no two objects the same."""

    def __init__(self) -> None:
        self._known: dict[object, _Known] = {}
        self._taken: set[str] = set()

    def _unused(self, name: str, inode: int) -> str:
        """Two files can have one path: in two containers, or before and after a rename."""
        candidate, attempt = name, 0
        while candidate in self._taken:
            attempt += 1
            candidate = f"{name}#{inode}" if attempt == 1 else f"{name}#{inode}.{attempt}"
        return candidate

    def _known_name(self, key: object, path: str, generation: int) -> str | None:
        """A file system reuses the inode of a deleted file, with another generation."""
        if known := self._known.get((key, generation)):
            return known.name
        first = self._known.get(key)
        if first and first.path == path and not (first.generation and generation):
            return first.name
        return None

    def name(self, record: Mmap) -> str:
        """That of the shared object behind a mapping."""
        path = _path(record)
        if path.startswith(_SYSTEM_V):  # whose ids are counted apart from their device's inodes
            key: object = (path, record.inode)
        else:
            key = (record.device, record.inode) if record.inode else (path, record.build_id)
        name = self._known_name(key, path, record.generation)
        name = name or self._unused(_plain_name(path, record.inode), record.inode)
        self._known[key] = self._known[key, record.generation] = _Known(
            name, path, record.generation
        )
        self._taken.add(name)
        while len(self._known) > 2 * MAX_OBJECTS:
            self._taken.discard(self._known.pop(next(iter(self._known))).name)
        return name

    def placing(self, pid: int, mapping: Mapping) -> Placing:
        """The offsets of a process's anonymous memory are its addresses."""
        record, start = mapping.record, mapping.record.start - mapping.record.offset & NA
        is_segment = _path(record) == SHARED_ANONYMOUS
        is_file = _has_file(record) and not is_segment
        maps_shared = bool(record.flags & mmap.MAP_SHARED)
        if mapping.name == SHARED_ANONYMOUS and not record.inode:  # perf's oldest records have none
            return Placing(NA, NA, NA)
        if (is_segment and maps_shared) or (
            is_file and (maps_shared or not record.prot & PROT_WRITE)
        ):
            return Placing(passing_label(self.name(record)), start, 1)
        name = _path(record) if is_file else mapping.name
        return Placing(passing_label(f"{name} (pid {pid})"), start if is_file else 0, 0)


def _placings_at(objects: Objects, data: Addresses, positions: Index) -> Column:
    """A row of Placing's members for each position in the image's view."""
    special = {NONE: Placing(NA, NA, NA), SEVERAL: Placing(label(AMBIGUOUS), NA, NA)}
    mappings = data.image.view.mappings
    table = np.zeros((len(mappings) + len(special), len(Placing._fields)), np.uint64)
    is_hit = np.zeros(len(table), bool)
    is_hit[positions] = True
    for position in np.flatnonzero(is_hit[: len(mappings)]).tolist():
        table[position] = objects.placing(data.pid, mappings[position])
    for position, placing in special.items():
        table[position] = placing
    return table[positions]


def placings_of(objects: Objects, data: Addresses) -> Column:
    """Two anonymous segments are alike to the timeline, so a row's first time is looked up too."""
    placings = _placings_at(objects, data, data.positions)
    if data.first is not data.last:
        earlier = data.image.view.find(data.values, data.first, data.first)
        moved = np.flatnonzero((earlier != data.positions) & (earlier != NONE))
        differs = (_placings_at(objects, data, earlier[moved]) != placings[moved]).any(axis=1)
        placings[moved[differs]] = Placing(label(AMBIGUOUS), NA, NA)
    return placings


def _moved(name: str):  # type: ignore[no-untyped-def]
    import importlib  # OBSOLETE

    return lambda lookup: getattr(importlib.import_module("memtrace.symbols.providers"), name)(
        lookup
    )


name, start, is_shared = map(_moved, ("object_name", "object_start", "object_is_shared"))
