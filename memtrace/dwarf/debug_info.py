"""What a binary's debug information has said so far. Each thing is asked only once."""

import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from memtrace.dwarf.worker.client import Client, Subject
from memtrace.dwarf.worker.protocol import Arrival, Question
from memtrace.elf.file import Elf
from memtrace.elf.headers import Corrupt
from memtrace.files.untrusted import File
from memtrace.model.program.layouts import LAYOUTS, Layout, Part
from memtrace.model.samples import NA, Column, Index
from memtrace.model.text import LABELS, label
from memtrace.symbolize.binaries.binary import Binary
from memtrace.symbolize.demangle import demangle

MAX_ANSWERS = 1 << 20  # of one kind for one binary, past which they are forgotten
_STATICS_AT_ONCE = 1 << 16
_MAX_LINK = 8192  # bytes

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class Frame(NamedTuple):
    """A function, which may be an inlined one, and the line in it."""

    function: str  # empty if it has no name, as in assembly
    line: str | None  # "path:number"


class Signature(NamedTuple):
    """How like an allocator a function is declared and used."""

    is_generic: bool  # it takes a number, and returns a pointer to no type of its own
    is_shared: bool  # it is inlined into several functions, or is in a header so that it can be
    peers: int  # the generic functions that are inlined into just the same ones, itself included


class Access(NamedTuple):
    """What some samples touched."""

    type: int  # a label
    offset: int  # or NA
    member: int  # a label, or NA
    is_record: bool
    fingerprint: int  # tells apart the binary's types of that name
    asked: tuple[Question, object]  # the question and the item that give the type's layout


class Static(NamedTuple):
    """Addresses in the same member of a static variable."""

    rows: Index
    offsets: Column
    is_byte: bool
    access: Access


def _text(raw: str) -> str:
    return LABELS[label(raw)]


def _access(answer: list[Any], asked: tuple[Question, object]) -> Access:
    fingerprint, name, offset, member, is_record = answer
    member = NA if member is None else label(member)
    offset = offset if offset is not None and 0 <= offset < NA else NA
    return Access(label(name), offset, member, is_record, fingerprint, asked)


def _part(answer: list[Any]) -> Part:
    kind, name, type_name, path, offset, size, bits, parts = answer
    texts = (_text(name), _text(type_name), _text(path))
    return Part(kind, *texts, offset, size, bits and tuple(bits), tuple(map(_part, parts)))


def _layout(answer: list[Any]) -> Layout:
    kind, name, size, alignment, parts = answer
    return Layout(kind, _text(name), size, alignment, tuple(map(_part, parts)))


def _remembered(
    known: dict[K, V], keys: Sequence[K], find: Callable[[list[K]], Sequence[V]]
) -> list[V]:
    if len(known) > MAX_ANSWERS:
        known.clear()
    if new := [key for key in dict.fromkeys(keys) if key not in known]:
        known.update(zip(new, find(new), strict=True))
    return [known[key] for key in keys]


def _link_to_shared(dwarf: File) -> tuple[bytes, str] | None:
    """The build id and path of the file to which dwz moved what several binaries share."""
    elf = Elf.of(dwarf)
    section = elf.named.get(b".gnu_debugaltlink")
    if not section or section.size > _MAX_LINK:
        return None
    path, _, build_id = elf.contents(section).partition(b"\0")
    return build_id, os.fsdecode(path)


class Described:
    """A binary that has DWARF. Addresses are the linker's."""

    def __init__(self, client: Client, binary: Binary, file: File, dwarf: File) -> None:
        self._client, files = client, [file, dwarf]
        self._subject = Subject(binary.path, files)
        try:
            if link := _link_to_shared(dwarf):
                if shared := binary.other_debug_file(*link):
                    files.append(shared)
                else:
                    client.warn(self._subject, f"its part {link[1]} is missing")
        except Corrupt:
            client.warn(self._subject, "its sections are cut short")
        self._lines: dict[int, int] = {}
        self._frames: dict[int, tuple[Frame, ...]] = {}
        self._accesses: dict[tuple[int, Arrival], Access | None] = {}
        self._layouts: dict[tuple[int, int], int] = {}

    def _ask(self, question: Question, items: Sequence[object]) -> list[Any]:
        return self._client.ask(self._subject, question, items)

    def lines(self, addresses: Sequence[int]) -> list[int]:
        """The label of each one's "path:line", or NA."""

        def find(new: list[int]) -> list[int]:
            return [label(line) if line else NA for line in self._ask(Question.LINE, new)]

        return _remembered(self._lines, addresses, find)

    def frames(self, addresses: Sequence[int]) -> list[tuple[Frame, ...]]:
        """For each, the inlined functions, innermost first, and then the one that holds them."""

        def find(new: list[int]) -> list[tuple[Frame, ...]]:
            answers = [answer or () for answer in self._ask(Question.FRAMES, new)]
            symbols = list({symbol for answer in answers for symbol, _ in answer})
            names = dict(zip(symbols, map(_text, demangle(symbols)), strict=True))
            return [
                tuple(Frame(names[symbol], line and _text(line)) for symbol, line in answer)
                for answer in answers
            ]

        return _remembered(self._frames, addresses, find)

    def signatures(self, address: int) -> list[Signature]:
        """One for each of the frames of an address."""
        return [Signature(*each) for each in self._ask(Question.SIGNATURES, [address])[0] or ()]

    def accesses(self, ips: Sequence[int], arrival: Arrival) -> list[Access | None]:
        """What the samples at each touched, by the code alone."""

        def find(new: list[tuple[int, Arrival]]) -> list[Access | None]:
            pairs = zip(self._ask(Question.ACCESS, new), new, strict=True)
            return [
                _access(answer, (Question.ACCESS_LAYOUT, item)) if answer else None
                for answer, item in pairs
            ]

        return _remembered(self._accesses, [(ip, arrival) for ip in ips], find)

    def statics(self, addresses: Column) -> Iterator[Static]:
        """What lies at those of some data addresses that are in static variables."""
        for start in range(0, len(addresses), _STATICS_AT_ONCE):
            piece = addresses[start : start + _STATICS_AT_ONCE].tolist()
            for rows, offsets, is_byte, answer in self._ask(Question.STATICS, [piece])[0] or ():
                access = _access(answer, (Question.STATIC_LAYOUT, piece[rows[0]]))
                yield Static(np.array(rows) + start, np.array(offsets, np.uint64), is_byte, access)

    def layout(self, access: Access) -> int:
        """The code of its type in LAYOUTS, or NA."""
        if (key := (access.type, access.fingerprint)) not in self._layouts:
            question, item = access.asked
            (answer,) = self._ask(question, [item])
            self._layouts[key] = LAYOUTS.code(_layout(answer)) if answer else NA
        return self._layouts[key]
