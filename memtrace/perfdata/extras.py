"""What memtrace stores beyond perf's format: lines of JSON, in records that perf skips.

EVENT_TYPE records have been obsolete since 3.11, and perf passes over them in files and pipes
alike, whereas it refuses a type that it does not know. They stand among the data, so a recording
that was cut short has them too.
"""

import json
import struct
from collections.abc import Iterable
from dataclasses import fields
from typing import Any

from memtrace.model.allocations import SITES, Allocations, Site
from memtrace.model.caches import Caches
from memtrace.model.errors import MemtraceError
from memtrace.model.fields import SAMPLED
from memtrace.model.samples import NA, Column, map_distinct
from memtrace.model.sources import OTHER_EVENT, SOURCES
from memtrace.model.stream import Accounting, Event, Info, TimedCounts
from memtrace.model.topology import Topology
from memtrace.perfdata.format import MAX_RECORD_SIZE, RECORD_HEADER, Damaged, User

VERSION = 1  # raised only for a change that an older reader would misread
_TAG = b"memtrace"
_MAX_LINE = 4 << 20
_LONGEST_SPAN = 1_000_000_000  # release 0.1.0 wrote its counts at least each second
# perf 7.2 warns of an EVENT_TYPE record that is shorter than its struct: 80 bytes, of which the
# header and the tag take 16. Readers drop the NULs that fill it up.
_MIN_PIECE = 64


def _pack(**content: object) -> bytes:
    line = json.dumps(content, separators=(",", ":")).encode() + b"\n"
    step = MAX_RECORD_SIZE - 16
    packed = b""
    for at in range(0, len(line), step):
        piece = line[at : at + step].ljust(_MIN_PIECE, b"\0")
        piece += bytes(-len(piece) % 8)
        packed += struct.pack("=" + RECORD_HEADER, User.EVENT_TYPE, 0, 16 + len(piece))
        packed += _TAG + piece
    return packed


def raw_fields(info: Info) -> list[str]:
    """The fields that perf has no place for. They are the words of each sample's raw data."""
    return [name for name in SAMPLED if name in info.fields and not SAMPLED[name].bit]


def pack_info(info: Info) -> bytes:
    """The first line."""
    return _pack(
        version=VERSION,
        source=info.source.name or None,
        weight_units=[event.weight_unit for event in info.events],
        fields=sorted(info.fields),
        raw_fields=raw_fields(info),
        missing=info.missing,
        filtered=info.is_filtered,
        cpu_nodes=sorted(info.topology.cpu_nodes.items()),
        memory=info.topology.memory,
        caches=info.caches.sizes,
        tlb_reach=sorted(info.caches.tlb_reach.items()),
    )


def pack_accounting(accounting: Accounting, span: tuple[int, int] = (0, 0)) -> bytes:
    """The counts since the last such line. Those of no sample in the file arose within `span`."""
    if span[1]:
        return _pack(accounting=accounting.as_json(), span=span)
    return _pack(accounting=accounting.as_json())


def pack_sites(codes: Iterable[int]) -> bytes:
    """What these values of `alloc_origin` stand for, ahead of the first samples that have them."""
    return b"".join(_pack(site=[code, *SITES[code]]) for code in codes)


def pack_allocations(allocations: Allocations) -> bytes:
    """The totals so far."""
    return _pack(allocations=vars(allocations))


def pack_end() -> bytes:
    """The last line, which tells a whole recording from one that was cut short."""
    return _pack(end=True)


def _count(value: object) -> int:
    if type(value) is not int or abs(value) >> 63:
        raise ValueError(value)
    return value


def _one_of(value: str | None, known: tuple[str | None, ...]) -> str | None:
    return known[known.index(value)]


class Extras:
    """The lines read so far."""

    def __init__(self) -> None:
        self._line = bytearray()
        self._info: Info | None = None
        self._units: list[str | None] = []
        self._counts: list[tuple[Accounting, tuple[int, int] | None]] = []
        self._counted = self._passed = 0  # samples that the lines tell of, and that were read
        self._sites: dict[int, int] = {}  # our code for each of the file's
        self._allocations = Allocations()
        self.ended = False
        self.raw_fields: tuple[str, ...] = ()

    @property
    def present(self) -> bool:
        """Whether memtrace wrote the recording."""
        return self._info is not None

    def add(self, body: bytes) -> None:
        """Take in an EVENT_TYPE record, which may be perf's own."""
        if not body.startswith(_TAG):
            return
        self._line += body[len(_TAG) :].rstrip(b"\0")
        if len(self._line) > _MAX_LINE:
            raise Damaged("memtrace's description in it has no end")
        if self._line.endswith(b"\n"):
            try:
                self._take_in(json.loads(self._line))
            except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
                raise Damaged("memtrace's description in it cannot be read") from None
            self._line.clear()

    def _take_in(self, line: dict[str, Any]) -> None:
        self.ended |= "end" in line
        if "accounting" in line:
            stored = line["accounting"]
            names = [entry.name for entry in fields(Accounting) if entry.name != "lost"]
            counts: dict[str, Any] = {name: _count(stored.get(name, 0)) for name in names}
            counts["lost"] = {reason: _count(count) for reason, count in stored["lost"].items()}
            begin, end = (abs(_count(time)) for time in line.get("span", (0, 0)))
            self._counts.append((Accounting(**counts), (begin, end) if end else None))
        if "site" in line:
            code, *texts = line["site"]
            site = Site(*(None if text is None else str(text) for text in texts[:3]))
            self._sites[_count(code)] = SITES.code(site)
        if "allocations" in line:
            for name in vars(self._allocations):
                setattr(self._allocations, name, abs(_count(line["allocations"].get(name, 0))))
        if "version" in line:
            if _count(line["version"]) > VERSION:
                raise MemtraceError(
                    f"the recording has version {line['version']} of memtrace's format, and this "
                    f"memtrace reads up to {VERSION}; upgrade it"
                )
            self._units = [_one_of(unit, ("cycles", "ns", None)) for unit in line["weight_units"]]
            cpus = {_count(cpu): abs(_count(node)) for cpu, node in line["cpu_nodes"]}
            memory = [[abs(_count(number)) for number in entry] for entry in line["memory"]]
            self.raw_fields = tuple(map(str, line.get("raw_fields", ())))
            self._info = Info(
                SOURCES.get(line["source"], OTHER_EVENT),
                [],
                frozenset(line["fields"]).intersection(SAMPLED),
                {name: str(reason) for name, reason in line["missing"].items()},
                Topology(cpus, tuple(sorted((start, end, node) for start, end, node in memory))),
                is_filtered=bool(line.get("filtered")),
                caches=Caches(
                    {level: abs(_count(size)) for level, size in line.get("caches", {}).items()},
                    {abs(_count(k)): abs(_count(v)) for k, v in line.get("tlb_reach", ())},
                ),
            )

    def refine(self, info: Info) -> None:
        """Replace what was inferred from the attrs with what the recorder knew."""
        if self._info and len(self._units) == len(info.events):
            info.source, info.topology = self._info.source, self._info.topology
            units = zip(info.events, self._units, strict=True)
            info.events = [Event(event.name, unit, event.attr) for event, unit in units]
            unsampled = info.fields - self._info.fields
            info.withdraw(unsampled, f"the {info.source.name} source does not give it")
            info.fields |= frozenset(raw_fields(self._info))
            info.missing |= self._info.missing
            info.is_filtered, info.caches = self._info.is_filtered, self._info.caches
            info.missing = {k: why for k, why in info.missing.items() if k not in info.fields}
            if "alloc_size" in info.fields:
                info.allocations = self._allocations

    def site_codes(self, stored: Column) -> Column:
        """The `alloc_origin` column, from the file's numbers."""
        return map_distinct(stored, lambda code: self._sites.get(code, NA))

    def _span_of_samples(self, times: Column, first: int, last: int) -> tuple[int, int]:
        """For a line with no span, that of the samples which it counts, by their numbers."""
        rows = (min(max(number - self._passed, 0), len(times) - 1) for number in (first, last))
        begin, end = (int(times[row]) for row in rows)
        return min(max(begin, end - _LONGEST_SPAN), end), end

    def take_counts(self, times: Column | None) -> tuple[Accounting, list[TimedCounts]]:
        """The stored counts since the last call, less the samples that are in the file.

        With the `times` of the samples that were read since then, also when the counts arose.
        """
        total, timed = Accounting(), []
        for counts, span in self._counts:
            before, self._counted = self._counted, self._counted + counts.counted
            counts.seen -= counts.counted
            counts.counted = 0
            total.add(counts)
            if times is None or counts == Accounting():
                continue
            if not span and len(times):
                span = self._span_of_samples(times, before - 1, self._counted - 1)
            if span:
                timed.append(TimedCounts(*span, counts))
        self._counts = []
        if times is not None:
            self._passed += len(times)
        return total, timed
