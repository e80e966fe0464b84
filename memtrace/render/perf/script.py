"""The output of `memtrace script`: a line per sample, in the order and format of `perf script`."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from operator import attrgetter

import numpy as np

from memtrace.model.errors import UsageError, unknown_name
from memtrace.model.groupby import GroupBy
from memtrace.model.perf.attr import Attr
from memtrace.model.samples import NA, Samples
from memtrace.model.text import CUT, CUT_FRAME, RAW_STACKS, UNKNOWN, label
from memtrace.render.perf import values
from memtrace.render.perf.lines import (
    Part,
    ValueFormatter,
    known,
    lookup,
    number,
    only,
    render,
    spaces,
)

_COLUMN_NAMES = {"weight": "local_weight", "data_page_size": "page_size"}
_ORDER = (
    *("comm", "pid", "tid", "cpu", "time", "period", "event", "addr", "data_src", "weight"),
    *("ins_lat", "ip", "sym", "symoff", "dso", "phys_addr", "data_page_size", "code_page_size"),
    *("alloc_site", "alloc_line", "alloc_size"),  # These are not in perf.
)
# From perf's field name to our column.
COLUMNS = {name: _COLUMN_NAMES.get(name, name) for name in _ORDER}
# What perf prints by default for any event, and what it adds for those of a PMU.
PLAIN = frozenset({"comm", "tid", "cpu", "time", "period", "event", "ip", "sym", "symoff", "dso"})
MEMORY = frozenset(COLUMNS) - PLAIN - {"pid", "alloc_site", "alloc_line", "alloc_size"}
_FAULT_ADDRESS_COLUMNS = {"sym": "data_sym", "symoff": "data_symoff", "dso": "mapping"}

AddNames = Callable[[Samples, Iterable[str]], None]  # adds named columns, as Run.resolve does


@dataclass(frozen=True)
class FieldChoice:
    """The parsed value of -F: a list of fields, or changes to the default list."""

    named: frozenset[str] = frozenset()
    removed: frozenset[str] = frozenset()
    keeps_defaults: bool = True

    @classmethod
    def parse(cls, text: str) -> "FieldChoice":
        """Read "comm,addr", or changes to the default such as "+addr,-period"."""
        words = text.replace(",", " ").split()
        signs = {word[0] in "+-" for word in words}
        if len(signs) != 1:
            raise UsageError(
                "-F takes fields such as comm,addr, or only changes such as +addr,-cpu"
            )
        wanted = {}
        for word in words:
            name = word[1:] if word[0] in "+-" else word
            if name not in COLUMNS:
                raise UsageError(unknown_name("field", name, COLUMNS))
            wanted[name] = word[0] != "-"
        named = frozenset(name for name in wanted if wanted[name])
        choice = cls(named, frozenset(wanted) - named, signs.pop())
        fields = choice.fields(PLAIN)
        if "symoff" in named and "sym" not in fields:
            raise UsageError("symoff is printed as a part of sym; add sym to -F")
        if (dependent := named & {"sym", "dso"}) and not fields & {"ip", "addr"}:
            raise UsageError(f"{min(dependent)} is printed after its address; add ip to -F")
        return choice

    def fields(self, defaults: Iterable[str]) -> frozenset[str]:
        """The fields to print."""
        return frozenset(defaults if self.keeps_defaults else ()) - self.removed | self.named


def columns_for(fields: frozenset[str], faults: bool, stacks: bool) -> tuple[str, ...]:
    """The columns needed to print `fields`. For a page fault, perf also symbolizes the address."""
    columns = [COLUMNS[name] for name in COLUMNS if name in fields]
    if faults and "addr" in fields:
        columns += [column for name, column in _FAULT_ADDRESS_COLUMNS.items() if name in fields]
    if "comm" in fields:
        columns.append("tid")  # It is printed if the name is unknown.
    if stacks:
        columns += ["stack", "frames", "pid", "time", "ip"]
    return (*columns, "event")


def _symbolize_frames(
    frames: Samples, depths: list[int], name: AddNames, fields: frozenset[str]
) -> None:
    """Symbolize the frames of call chains, whose lengths are `depths`.

    A return address can lie in the function after the caller, so we look up the byte before it.
    """
    addresses = frames["ip"]
    is_user = (addresses >> 63 == 0) & (addresses != 0)
    chain = np.repeat(np.arange(len(depths)), depths)
    is_return = is_user & np.append(False, is_user[:-1] & (chain[1:] == chain[:-1]))
    frames["ip"] = np.where(is_return, addresses - np.uint64(1), addresses)
    name(frames, fields)
    frames["ip"] = addresses
    if "symoff" in fields:
        offsets = frames["symoff"]
        frames["symoff"] = np.where(is_return & (offsets != NA), offsets + np.uint64(1), offsets)


class Script:
    """Formats `fields`. If `name_frames` is given, a call chain is printed in place of the ip."""

    def __init__(
        self,
        fields: frozenset[str],
        attrs: Mapping[str, Attr],
        has_faults: bool,
        name_frames: AddNames | None = None,
    ) -> None:
        self._has_faults = has_faults
        self._fields, self._name_frames = fields, name_frames if "ip" in fields else None
        self._events = values.EventAttrs(attrs)
        self._comm = values.ThreadName(0 if self._name_frames else 16)
        self._event = values.names("", f"{{:>{max(map(len, attrs))}}}: ")
        both = {"pid", "tid"} <= fields
        self._ids = {
            "pid": values.ids("{:5}/" if both else "{:5} "),
            "tid": values.ids("{:<5} " if both else "{:5} "),
            "cpu": values.ids("[{:03}] "),
        }
        self._symbol = values.names(UNKNOWN, " {}")
        self._object = values.objects(UNKNOWN, " ({})")
        self._page_size = ValueFormatter(lambda size: " " + values.page_size(size))
        self._allocation_site = values.names(UNKNOWN, " {}")
        self._block_size = ValueFormatter(lambda size: " N/A" if size == NA else f" {size}")
        self._data_source = ValueFormatter(values.data_source)
        self._data_src_width = 0

    def text(self, samples: Samples) -> Iterator[bytes]:
        """Yield the text for `samples`, in chunks."""
        return render(samples, self._parts)

    def _parts(self, samples: Samples) -> Iterator[Part]:
        fields = self._fields
        if "comm" in fields:
            yield from (*self._comm(samples), b" ")
        yield from (
            formatter(samples[name]) for name, formatter in self._ids.items() if name in fields
        )
        if "time" in fields:
            seconds, micro = np.divmod(known(samples["time"]) // np.uint64(1000), np.uint64(10**6))
            yield from (number(seconds, 5), b".", number(micro, 6, fill=b"0"), b": ")
        if "period" in fields:
            yield from (number(samples["period"], 10), b" ")
        if "event" in fields:
            yield self._event(samples["event"])
        if "addr" in fields:
            yield number(known(samples["addr"]), 16, 16)
            is_fault = attrgetter("counts_faults")
            if self._has_faults and (faults := self._events.where(samples, is_fault)).any():
                yield from only(faults, *self._names(samples, *_FAULT_ADDRESS_COLUMNS.values()))
        if "data_src" in fields:
            yield from self._data_sources(samples)
        for name in ("weight", "ins_lat"):
            if name in fields:
                yield number(known(samples[COLUMNS[name]]), 16)
        if self._name_frames:
            yield from (b"\n", self._chains(samples, self._name_frames))
        elif "ip" in fields:
            yield from (b" ", *self._code(samples))
        if "phys_addr" in fields:
            yield number(known(samples["phys_addr"]), 16, 16)
        for name in ("data_page_size", "code_page_size"):
            if name in fields:
                yield self._page_size(samples[COLUMNS[name]])
        yield from (
            self._allocation_site(samples[n]) for n in ("alloc_site", "alloc_line") if n in fields
        )
        if "alloc_size" in fields:
            yield self._block_size(samples["alloc_size"])
        yield b"\n"

    def _names(self, samples: Samples, symbol: str, offset: str, file: str) -> Iterator[Part]:
        if "sym" in self._fields:
            yield self._symbol(samples[symbol])
            if "symoff" in self._fields:
                offsets = samples[offset]
                yield from only(offsets != NA, b"+0x", number(known(offsets), base=16))
        if "dso" in self._fields:
            yield self._object(samples[file])

    def _code(self, samples: Samples) -> Iterator[Part]:
        yield number(known(samples["ip"]), 16, 16)
        yield from self._names(samples, "sym", "symoff", "dso")

    def _data_sources(self, samples: Samples) -> Iterator[Part]:
        """Format data_src. perf pads each value to the widest that it has printed so far."""
        texts, indices = self._data_source.distinct(self._events.data_src(samples))
        lengths = np.array([len(text) for text in texts])[indices]
        widths = np.maximum.accumulate(np.maximum(lengths, self._data_src_width))
        self._data_src_width = int(widths[-1])
        yield from (lookup(texts, indices), spaces(widths - lengths))

    def _chains(self, samples: Samples, name: AddNames) -> Part:
        """Format a line for each frame.

        Each distinct call chain is symbolized once, as of the time of its first sample.
        """
        ips = np.where(samples["frames"] == NA, samples["ip"], np.uint64(0))
        distinct = GroupBy(samples["frames"], ips, samples["pid"], samples["stack"])
        firsts, indices = distinct.first_rows, distinct.ids
        pairs = zip(*(key.tolist() for key in distinct.keys[:2]), strict=True)
        chains = [(ip,) if code == NA else RAW_STACKS[code] for code, ip in pairs]
        frames = samples.select(["pid", "time"]).take(np.repeat(firsts, list(map(len, chains))))
        frames["ip"] = np.array([address for chain in chains for address in chain], np.uint64)
        _symbolize_frames(
            frames, list(map(len, chains)), name, self._fields & {"sym", "symoff", "dso"}
        )
        is_cut = frames["ip"] == CUT_FRAME
        frames["sym"] = np.where(is_cut, np.uint64(label(CUT)), frames.get("sym"))
        text = b"".join(render(frames, lambda rows: iter((b"\t", *self._code(rows), b"\n"))))
        lines = iter(text.splitlines(keepends=True))
        return lookup([b"".join(next(lines) for _ in chain) for chain in chains], indices)
