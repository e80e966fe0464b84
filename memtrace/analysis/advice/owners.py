"""Decides which runtime or allocator owns a mapping, so that a remedy can name its setting."""

from enum import Enum, auto
from typing import NamedTuple

from memtrace.analysis.advice.finding import most_common
from memtrace.analysis.advice.spaces import with_original_addresses
from memtrace.model.program.residence import SmapsEntry, SmapsHistory
from memtrace.model.program.software import Software
from memtrace.model.samples import NA, Samples
from memtrace.model.text import ANONYMOUS, LABELS, SHARED_ANONYMOUS

_GO_ARENAS = range(0xC0 << 32, 0x100 << 32)
# V8 passes random hints in this range to mmap. The kernel's own choices lie above it.
_V8_ADDRESSES = range(1 << 46)
_V8_LARGE_MAPPING = 4 << 20  # A mapping of this size always contains an aligned huge page.
_POSTGRES_SEGMENTS = (SHARED_ANONYMOUS, "/SYSV")
_RUNTIMES = (Software.POSTGRES, Software.JVM, Software.NODE, Software.CPYTHON, Software.GO)
_ALLOCATORS = (Software.JEMALLOC, Software.TCMALLOC, Software.GLIBC)  # in order of precedence


class MemoryOwner(Enum):
    """A part of a runtime whose memory is all governed by the same settings."""

    MALLOC = auto()
    PYTHON_HEAP = auto()
    JAVA_HEAP = auto()
    ZGC_HEAP = auto()  # Unlike the JVM's other heaps, it is shared memory.
    V8_PAGES = auto()
    V8_LARGE_OBJECTS = auto()
    GO_HEAP = auto()
    POSTGRES_BUFFERS = auto()


class SampledMapping(NamedTuple):
    """What the samples alone tell about a mapping. Unknown bounds are NA."""

    name: str
    start: int
    end: int
    software: Software
    is_bss: bool

    @classmethod
    def of(cls, rows: Samples) -> "SampledMapping":
        """Return the mapping that has most of the samples."""
        rows = rows.take(rows.get("map_start") == most_common(rows, "map_start"))
        keys = ("mapping", "map_start", "map_end", "software", "in_bss")
        return cls.from_columns(*(most_common(rows, key) for key in keys))

    @classmethod
    def from_columns(
        cls, name: int, start: int, end: int, software: int, in_bss: int
    ) -> "SampledMapping":
        """Decode the column values of one row."""
        text = ANONYMOUS if name == NA or in_bss == 1 else LABELS[name]
        return cls(text, start, end, Software(0 if software == NA else software), in_bss == 1)

    @property
    def may_be_heap(self) -> bool:
        """Whether it is the private anonymous memory that allocators use."""
        is_anonymous = self.name in ("[heap]", ANONYMOUS) or self.name.startswith("[anon:")
        return is_anonymous and not self.is_bss and self.start != NA


def allocator_of(software: Software) -> Software | None:
    """Return the allocator that serves the process's malloc calls."""
    return next((each for each in _ALLOCATORS if each in software), None)


def jemalloc_variable(software: Software) -> str:
    """Return the environment variable from which this build of jemalloc reads its options."""
    if Software.RUST_JEMALLOC in software:
        return "_RJEM_MALLOC_CONF"
    return "JE_MALLOC_CONF" if Software.PREFIXED_JEMALLOC in software else "MALLOC_CONF"


def _is_from_malloc(
    mapping: SampledMapping, entry: SmapsEntry | None, in_glibc_chunk: bool
) -> bool:
    allocator = allocator_of(mapping.software)
    if allocator == Software.JEMALLOC:  # It maps with MAP_NORESERVE, which few programs do.
        return mapping.name != "[heap]" and (not entry or "nr" in entry.flags)
    return bool(allocator) and (mapping.name == "[heap]" or in_glibc_chunk)


def owner_of(
    mapping: SampledMapping, entry: SmapsEntry | None, in_glibc_chunk: bool
) -> MemoryOwner | None:
    """Return None if the program mapped the memory itself, or if its owner cannot be told.

    `entry` is the mapping's entry in smaps, if that was read. `in_glibc_chunk` says that glibc's
    chunk headers were found at this part of it.
    """
    software = mapping.software
    if Software.POSTGRES in software and mapping.name.startswith(_POSTGRES_SEGMENTS):
        return MemoryOwner.POSTGRES_BUFFERS
    if Software.JVM in software and mapping.name.startswith("/memfd:java_heap"):
        return MemoryOwner.ZGC_HEAP
    if not mapping.may_be_heap:
        return None
    if not (mapping.name == "[heap]" or in_glibc_chunk):
        if Software.JVM in software:
            return MemoryOwner.JAVA_HEAP
        if Software.NODE in software and mapping.start in _V8_ADDRESSES:
            is_large = mapping.end - mapping.start >= _V8_LARGE_MAPPING
            return MemoryOwner.V8_LARGE_OBJECTS if is_large else MemoryOwner.V8_PAGES
        # With a recording from another machine, only the address shows that it is Go's heap.
        is_unknown = not any(runtime in software for runtime in _RUNTIMES)
        if Software.GO in software or (is_unknown and mapping.start in _GO_ARENAS):
            return MemoryOwner.GO_HEAP
    if Software.CPYTHON in software and allocator_of(software):
        return MemoryOwner.PYTHON_HEAP
    # Apart from the cases above, Node and PostgreSQL get all their private memory from malloc.
    only_uses_malloc = software & (Software.NODE | Software.POSTGRES) and allocator_of(software)
    if only_uses_malloc or _is_from_malloc(mapping, entry, in_glibc_chunk):
        return MemoryOwner.MALLOC
    return None


def runtime_name(owner: MemoryOwner | None, software: Software) -> str | None:
    """Return the value of a finding's `runtime`, such as "jvm" or "jemalloc"."""
    if owner is None:
        return None
    if owner is MemoryOwner.GO_HEAP:
        return "go"
    candidates = (each for each in (*_RUNTIMES, *_ALLOCATORS) if each != Software.GO)
    return next((str(each.name).lower() for each in candidates if each in software), None)


def runtime_of_rows(rows: Samples, history: SmapsHistory | None) -> str | None:
    """Name the runtime that owns the memory of most of the samples."""
    rows = with_original_addresses(rows)
    rows = rows.take(rows["pid"] == (pid := most_common(rows, "pid")))
    mapping, page = SampledMapping.of(rows), most_common(rows, "page")
    snapshots = history.readings.get(pid, []) if history else []
    entries = (entry for snapshot in reversed(snapshots) for entry in snapshot.areas)
    entry = next((each for each in entries if each.start <= page < each.end), None)
    owner = owner_of(mapping, entry, bool(entry and page < entry.malloc_end))
    return runtime_name(owner, mapping.software)
