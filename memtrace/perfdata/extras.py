"""memtrace's extension of perf.data: lines of JSON, in records that perf skips.

The lines are carried by EVENT_TYPE records. Those have been obsolete since Linux 3.11, and perf
ignores them in files and pipes alike, whereas it rejects a type that it does not know. They are
part of the data section, so a truncated recording has them too. docs/recordings.md describes them.
"""

import json
import struct
from collections.abc import Iterable
from dataclasses import fields
from typing import Any

from memtrace.model.errors import MemtraceError
from memtrace.model.fields import SAMPLED
from memtrace.model.machine.caches import Caches
from memtrace.model.machine.topology import Topology
from memtrace.model.program.allocations import SITES, Allocations, Site
from memtrace.model.program.runtimes import RUNTIME_FIELDS
from memtrace.model.samples import NA, Column, Samples, map_distinct
from memtrace.model.sources import OTHER_EVENT, SOURCES
from memtrace.model.stream import Accounting, Event, Info, TimedCounts
from memtrace.perfdata.format import (
    MAX_RECORD_SIZE,
    RECORD_HEADER,
    CorruptRecording,
    UserRecordType,
)
from memtrace.perfdata.runtime_names import RuntimeNameReader, RuntimeNameWriter

VERSION = 1  # raised only for a change that an older reader would misread
_TAG = b"memtrace"
_MAX_LINE = 4 << 20
_LONGEST_SPAN = 1_000_000_000  # release 0.1.0 wrote its counts at least each second
# perf 7.2 warns of an EVENT_TYPE record that is shorter than its struct: 80 bytes, of which the
# header and the tag take 16. Readers drop the NULs that fill it up.
_MIN_PIECE = 64


def _pack_line(**content: object) -> bytes:
    """Encode one line of JSON, in as many records as it needs."""
    line = json.dumps(content, separators=(",", ":")).encode() + b"\n"
    step = MAX_RECORD_SIZE - 16
    packed = b""
    for at in range(0, len(line), step):
        piece = line[at : at + step].ljust(_MIN_PIECE, b"\0")
        piece += bytes(-len(piece) % 8)
        packed += struct.pack("=" + RECORD_HEADER, UserRecordType.EVENT_TYPE, 0, 16 + len(piece))
        packed += _TAG + piece
    return packed


def raw_fields(info: Info) -> list[str]:
    """The fields that perf has no place for, which are stored as each sample's raw data."""
    stored = info.fields - RUNTIME_FIELDS  # See runtime_names.py for those.
    return [name for name in SAMPLED if name in stored and not SAMPLED[name].bit]


def pack_info(info: Info) -> bytes:
    """Encode the first line, which describes the recording."""
    return _pack_line(
        version=VERSION,
        source=info.source.name or None,
        weight_units=[event.weight_unit for event in info.events],
        fields=sorted(info.fields),
        raw_fields=raw_fields(info),
        missing=info.missing,
        filtered=info.is_filtered,
        kernel_time=bool(info.kernel_functions),
        cpu_nodes=sorted(info.topology.cpu_nodes.items()),
        memory=info.topology.memory,
        caches=info.caches.sizes,
        tlb_reach=sorted(info.caches.tlb_reach.items()),
    )


def pack_accounting(accounting: Accounting, span: tuple[int, int] = (0, 0)) -> bytes:
    """Encode the counts since the last such line.

    `span` is the time in which the samples that are only counted, and not stored, were taken.
    """
    if span[1]:
        return _pack_line(accounting=vars(accounting), span=span)
    return _pack_line(accounting=vars(accounting))


def pack_sites(codes: Iterable[int]) -> bytes:
    """Encode the allocation sites with these codes. They must precede their first samples."""
    return b"".join(_pack_line(site=[code, *SITES[code]]) for code in codes)


def pack_runtime_names(names: RuntimeNameWriter, samples: Samples) -> bytes:
    """Encode the Python or Java names of some samples, which must follow."""
    return b"".join(_pack_line(**line) for line in names.lines(samples))


def pack_allocations(allocations: Allocations) -> bytes:
    """Encode the totals of allocation tracking so far."""
    return _pack_line(allocations=vars(allocations))


def pack_end(info: Info) -> bytes:
    """Encode the last line, which distinguishes a complete recording from a truncated one."""
    if info.kernel_functions:
        return _pack_line(end=True, kernel_functions=info.kernel_functions())
    return _pack_line(end=True)


def _checked_int(value: object) -> int:
    if type(value) is not int or abs(value) >> 63:
        raise ValueError(value)
    return value


def _one_of(value: str | None, known: tuple[str | None, ...]) -> str | None:
    """Return `value`, or raise ValueError if it is not among `known`."""
    return known[known.index(value)]


class Extras:
    """Parses the lines of the extension, and holds what they have said so far."""

    def __init__(self) -> None:
        self._line = bytearray()
        self._info: Info | None = None
        self._units: list[str | None] = []
        self._pending_counts: list[tuple[Accounting, tuple[int, int] | None]] = []
        self._samples_counted = self._samples_read = 0  # according to the lines, and in fact
        self._sites: dict[int, int] = {}  # from the file's number for a site to its code in SITES
        self._allocations = Allocations()
        self.runtime_names = RuntimeNameReader()
        self._kernel_functions: dict[str, int] = {}
        self.ended = False
        self.raw_fields: tuple[str, ...] = ()

    @property
    def present(self) -> bool:
        """Whether memtrace wrote the recording."""
        return self._info is not None

    def add(self, body: bytes) -> None:
        """Parse the body of an EVENT_TYPE record. One that perf itself wrote is ignored."""
        if not body.startswith(_TAG):
            return
        self._line += body[len(_TAG) :].rstrip(b"\0")
        if len(self._line) > _MAX_LINE:
            raise CorruptRecording("memtrace's description in it has no end")
        if self._line.endswith(b"\n"):
            try:
                self._parse_line(json.loads(self._line))
            except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
                raise CorruptRecording("memtrace's description in it cannot be read") from None
            self._line.clear()

    def _parse_line(self, line: dict[str, Any]) -> None:
        self.ended |= "end" in line
        self.runtime_names.parse(line)
        if "accounting" in line:
            stored = line["accounting"]
            names = [entry.name for entry in fields(Accounting) if entry.name != "lost"]
            counts: dict[str, Any] = {name: _checked_int(stored.get(name, 0)) for name in names}
            counts["lost"] = {
                reason: _checked_int(count) for reason, count in stored["lost"].items()
            }
            begin, end = (abs(_checked_int(time)) for time in line.get("span", (0, 0)))
            self._pending_counts.append((Accounting(**counts), (begin, end) if end else None))
        for name, samples in line.get("kernel_functions", {}).items():
            self._kernel_functions[name] = abs(_checked_int(samples))
        if "site" in line:
            code, *texts = line["site"]
            site = Site(*(None if text is None else str(text) for text in texts[:3]))
            self._sites[_checked_int(code)] = SITES.code(site)
        if "allocations" in line:
            for name in vars(self._allocations):
                setattr(
                    self._allocations, name, abs(_checked_int(line["allocations"].get(name, 0)))
                )
        if "version" in line:
            if _checked_int(line["version"]) > VERSION:
                raise MemtraceError(
                    f"the recording has version {line['version']} of memtrace's format, and this "
                    f"memtrace reads up to {VERSION}; upgrade it"
                )
            self._units = [_one_of(unit, ("cycles", "ns", None)) for unit in line["weight_units"]]
            cpus = {_checked_int(cpu): abs(_checked_int(node)) for cpu, node in line["cpu_nodes"]}
            memory = [[abs(_checked_int(number)) for number in entry] for entry in line["memory"]]
            self.raw_fields = tuple(map(str, line.get("raw_fields", ())))
            self._info = Info(
                SOURCES.get(line["source"], OTHER_EVENT),
                [],
                frozenset(line["fields"]).intersection(SAMPLED),
                {name: str(reason) for name, reason in line["missing"].items()},
                Topology(cpus, tuple(sorted((start, end, node) for start, end, node in memory))),
                is_filtered=bool(line.get("filtered")),
                kernel_functions=self._kernel_functions.copy if line.get("kernel_time") else None,
                caches=Caches(
                    {
                        level: abs(_checked_int(size))
                        for level, size in line.get("caches", {}).items()
                    },
                    {
                        abs(_checked_int(k)): abs(_checked_int(v))
                        for k, v in line.get("tlb_reach", ())
                    },
                ),
            )

    def refine(self, info: Info) -> None:
        """Correct what was inferred from the attrs with what the recorder knew."""
        if self._info and len(self._units) == len(info.events):
            info.source, info.topology = self._info.source, self._info.topology
            units = zip(info.events, self._units, strict=True)
            info.events = [Event(event.name, unit, event.attr) for event, unit in units]
            unsampled = info.fields - self._info.fields
            info.withdraw(unsampled, f"the {info.source.name} source does not give it")
            info.fields |= frozenset(raw_fields(self._info)) | self._info.fields & RUNTIME_FIELDS
            info.missing |= self._info.missing
            info.is_filtered, info.caches = self._info.is_filtered, self._info.caches
            info.kernel_functions = self._info.kernel_functions
            info.missing = {k: why for k, why in info.missing.items() if k not in info.fields}
            if "alloc_size" in info.fields:
                info.allocations = self._allocations

    def site_codes(self, stored: Column) -> Column:
        """Translate the stored `alloc_origin` column into codes in SITES."""
        return map_distinct(stored, lambda code: self._sites.get(code, NA))

    def _span_of_samples(self, times: Column, first: int, last: int) -> tuple[int, int]:
        """For a line without a span, the times of the first and last sample that it counts."""
        rows = (
            min(max(number - self._samples_read, 0), len(times) - 1) for number in (first, last)
        )
        begin, end = (int(times[row]) for row in rows)
        return min(max(begin, end - _LONGEST_SPAN), end), end

    def take_counts(self, times: Column | None) -> tuple[Accounting, list[TimedCounts]]:
        """The stored counts since the last call, without the samples that are in the file.

        Given the `times` of the samples read since then, it also returns when those counts arose.
        """
        total, timed = Accounting(), []
        for counts, span in self._pending_counts:
            before, self._samples_counted = (
                self._samples_counted,
                self._samples_counted + counts.counted,
            )
            counts.seen -= counts.counted
            counts.counted = 0
            total.add(counts)
            if times is None or counts == Accounting():
                continue
            if not span and len(times):
                span = self._span_of_samples(times, before - 1, self._samples_counted - 1)
            if span:
                timed.append(TimedCounts(*span, counts))
        self._pending_counts = []
        if times is not None:
            self._samples_read += len(times)
        return total, timed
