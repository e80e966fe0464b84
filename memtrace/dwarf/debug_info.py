"""The client's view of one binary's debug information: typed queries, with their answers cached.

The caches hold text and not label codes, so that a long run can evict the labels of lines and
types that it no longer shows.
"""

import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from memtrace.dwarf.worker.client import WorkerBinary, WorkerClient
from memtrace.dwarf.worker.protocol import DwarfQuery, SampleSkid
from memtrace.elf.demangle import demangle
from memtrace.elf.file import Elf
from memtrace.elf.headers import ElfError
from memtrace.files.untrusted import File
from memtrace.model.program.layouts import LAYOUTS, Layout, Part
from memtrace.model.samples import NA, Column, Index
from memtrace.model.text import LABELS, intern_evictable
from memtrace.process.binary import Binary

MAX_CACHED = 1 << 20  # answers of one kind for one binary, beyond which that cache is emptied
_STATICS_PER_REQUEST = 1 << 16
_MAX_ALTLINK = 8192  # bytes

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class InlineFrame(NamedTuple):
    """One level of an inline stack: a function, and the line in it."""

    function: str  # empty if it has no name, as in assembly
    line: str | None  # "path:number"
    declared_in: str = ""  # the function's own source file, if it is known


class AllocatorSignature(NamedTuple):
    """How much a function resembles a wrapper around an allocator. See `signatures`."""

    is_generic: bool  # It takes an integer, and returns a pointer to no particular type.
    is_shared: bool  # It is inlined into several functions, or is in a header so that it can be.
    peers: int  # the generic functions, itself included, that are inlined into the same callers


class TypedAccess(NamedTuple):
    """The type and member that some samples touched."""

    type: str
    offset: int  # or NA
    member: str | None
    is_record: bool
    fingerprint: int  # tells apart the binary's types of that name
    layout_query: tuple[DwarfQuery, object]  # the query and item that give the type's layout


class StaticAccesses(NamedTuple):
    """Data addresses that lie in the same member of a static variable."""

    rows: Index
    offsets: Column  # from the start of `access.type`
    is_byte: bool
    access: TypedAccess


def _escaped(raw: str) -> str:
    """Text from the worker, with any bytes that were not UTF-8 spelled out."""
    return LABELS[intern_evictable(raw)]


def _decode_access(answer: list[Any], layout_query: tuple[DwarfQuery, object]) -> TypedAccess:
    fingerprint, name, offset, member, is_record = answer
    offset = offset if offset is not None and 0 <= offset < NA else NA
    return TypedAccess(name, offset, member, is_record, fingerprint, layout_query)


def _decode_part(answer: list[Any]) -> Part:
    kind, name, type_name, path, offset, size, bits, parts, has_known_size = answer
    texts = (_escaped(name), _escaped(type_name), _escaped(path))
    inner = tuple(map(_decode_part, parts))
    return Part(kind, *texts, offset, size, bits and tuple(bits), inner, has_known_size)


def _decode_layout(answer: list[Any]) -> Layout:
    kind, name, size, alignment, parts = answer
    return Layout(kind, _escaped(name), size, alignment, tuple(map(_decode_part, parts)))


def _cached(
    cache: dict[K, V], keys: Sequence[K], fetch: Callable[[list[K]], Sequence[V]]
) -> list[V]:
    """The value of each key. Those that are not in the cache are fetched in one batch."""
    if len(cache) > MAX_CACHED:
        cache.clear()
    if missing := [key for key in dict.fromkeys(keys) if key not in cache]:
        cache.update(zip(missing, fetch(missing), strict=True))
    return [cache[key] for key in keys]


class BinaryQueries:
    """A binary that has DWARF. All addresses are link-time addresses."""

    def __init__(self, client: WorkerClient, binary: Binary, file: File, dwarf: File) -> None:
        self.path, self._client, files = binary.path, client, [file, dwarf]
        self._subject = WorkerBinary(binary.path, files)
        try:
            files += self._supplementary_files(binary, Elf.of(dwarf))
        except ElfError:
            client.warn(self._subject, "is damaged (its sections are cut short)")
        self._answers: dict[DwarfQuery, dict[int, Any]] = {}
        self._frames: dict[int, tuple[InlineFrame, ...]] = {}
        self._accesses: dict[tuple[int, SampleSkid], TypedAccess | None] = {}
        self._layouts: dict[tuple[str, int], int] = {}

    def _supplementary_files(self, binary: Binary, dwarf: Elf) -> list[File]:
        """The file, if any, to which dwz moved the entries that several binaries share."""
        link = dwarf.named.get(b".gnu_debugaltlink")
        if link and link.size <= _MAX_ALTLINK:
            raw_path, _, build_id = dwarf.contents(link).partition(b"\0")
            if file := binary.other_debug_file(build_id, path := os.fsdecode(raw_path)):
                return [file]
            self._client.warn(self._subject, f"is incomplete (its part {path} is missing)")
        elif b".debug_sup" in dwarf.named:
            problem = "is partly in a .debug_sup file, which is not read (run dwz without -5)"
            self._client.warn(self._subject, problem)
        return []

    def _ask(self, query: DwarfQuery, items: Sequence[object]) -> list[Any]:
        return self._client.ask(self._subject, query, items)

    def _ask_once(self, query: DwarfQuery, addresses: Sequence[int]) -> list[Any]:
        cache = self._answers.setdefault(query, {})
        return _cached(cache, addresses, lambda missing: self._ask(query, missing))

    def lines(self, addresses: Sequence[int]) -> list[str | None]:
        """The innermost line of each address, as "path:line"."""
        return self._ask_once(DwarfQuery.LINE, addresses)

    def causes(self, query: DwarfQuery, addresses: Sequence[int]) -> list[tuple[str, str] | None]:
        """For a WHY_NO_* query: what each address lacks, and why."""
        return [cause and (cause[0], cause[1]) for cause in self._ask_once(query, addresses)]

    def frames(self, addresses: Sequence[int]) -> list[tuple[InlineFrame, ...]]:
        """For each address: the inlined functions, innermost first, and then the enclosing one."""

        def fetch(missing: list[int]) -> list[tuple[InlineFrame, ...]]:
            answers = [answer or () for answer in self._ask(DwarfQuery.FRAMES, missing)]
            symbols = list({symbol for answer in answers for symbol, _, _ in answer})
            names = dict(zip(symbols, map(_escaped, demangle(symbols)), strict=True))
            return [
                tuple(
                    InlineFrame(names[name], line and _escaped(line), file)
                    for name, line, file in answer
                )
                for answer in answers
            ]

        return _cached(self._frames, addresses, fetch)

    def signatures(self, address: int) -> list[AllocatorSignature]:
        """One signature for each of the frames of an address."""
        return [
            AllocatorSignature(*each)
            for each in self._ask(DwarfQuery.SIGNATURES, [address])[0] or ()
        ]

    def accesses(self, ips: Sequence[int], skid: SampleSkid) -> list[TypedAccess | None]:
        """What the samples at each ip touched, inferred from the code alone."""

        def fetch(missing: list[tuple[int, SampleSkid]]) -> list[TypedAccess | None]:
            pairs = zip(self._ask(DwarfQuery.ACCESS, missing), missing, strict=True)
            return [
                _decode_access(answer, (DwarfQuery.ACCESS_LAYOUT, item)) if answer else None
                for answer, item in pairs
            ]

        return _cached(self._accesses, [(ip, skid) for ip in ips], fetch)

    def statics(self, addresses: Column) -> Iterator[StaticAccesses]:
        """The members at those of some sorted data addresses that lie in static variables."""
        for start in range(0, len(addresses), _STATICS_PER_REQUEST):
            chunk = addresses[start : start + _STATICS_PER_REQUEST].tolist()
            for rows, offsets, is_byte, answer in self._ask(DwarfQuery.STATICS, [chunk])[0] or ():
                access = _decode_access(answer, (DwarfQuery.STATIC_LAYOUT, chunk[rows[0]]))
                offset_column = np.array(offsets, np.uint64)
                yield StaticAccesses(np.array(rows) + start, offset_column, is_byte, access)

    def layout(self, access: TypedAccess) -> int:
        """The code in LAYOUTS of an access's type, or NA."""
        if (key := (access.type, access.fingerprint)) not in self._layouts:
            query, item = access.layout_query
            (answer,) = self._ask(query, [item])
            self._layouts[key] = LAYOUTS.code(_decode_layout(answer)) if answer else NA
        return self._layouts[key]
