"""Gathers what the samples say about each hot instruction, and about whose code it is."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from memtrace.analysis.advice import ranges
from memtrace.analysis.advice.finding import Finding, is_significant, most_common, new_finding
from memtrace.analysis.advice.languages import Language, language_of
from memtrace.analysis.advice.owners import SampledMapping
from memtrace.analysis.result import EventRows
from memtrace.analysis.tally import group
from memtrace.model.fields import PATTERNS
from memtrace.model.perf import datasrc
from memtrace.model.program.footprint import SOME_STRIDE, Footprint
from memtrace.model.program.layouts import LAYOUTS, Layout
from memtrace.model.program.software import MANAGED_RUNTIMES
from memtrace.model.program.traits import UNKNOWN_STRIDE, AccessTraits
from memtrace.model.samples import NA, Samples, constant
from memtrace.model.stream import Info
from memtrace.model.text import LABELS, SYMBOLIZED_STACKS
from memtrace.symbolize.library_code import BinaryOrigin, binary_origin, is_library_function
from memtrace.timer.waiting.words import AddressOrigins, LoopShapes

MAX_ACCESSES = 48  # Only the instructions with the most samples in an address space are analysed.
_MIN_SAMPLES = 10
_NEARBY_CODE_BYTES = 768
_PATTERN_NAMES = {code: name for name, code in PATTERNS.items()}
_RUNTIME_BINARY = re.compile(r"(lib)?(python|jvm|java|node)")
_ARGUMENTS = re.compile(r"(?<=\w)(<[^<>\n]*>|\([^()\n]*\))")
_UNNAMED_CODE = re.compile(r".*\+0x[0-9a-f]+")  # what text shows for code that has no symbol
# Go's compiler makes types with these names for each map and channel.
_GENERATED_TYPE = re.compile(r"(map\.|noalg\.|(bucket|hash|hchan|sudog|waitq|groupReference)<)")


def known_word(rows: Samples, key: str) -> int | None:
    """The usual value of a column. An instruction's first samples come before its analysis."""
    known = rows.take(rows.get(key) != NA)
    return most_common(known, key) if len(known) else None


def footprint_of(rows: Samples) -> Footprint | None:
    """The footprint of the one instruction that these rows are of."""
    word = known_word(rows, "footprint")
    return None if word is None else Footprint.unpack(word)


def data_size(rows: Samples) -> int:
    """The bytes of address space over which the samples are spread."""
    return sum(end - start for start, end in ranges.extents(rows))


def cpu_time(rows: Samples) -> int:
    """The nanoseconds at these accesses, and at the other instructions that lead up to them."""
    return max(rows.total(name) for name in ("cpu_ns", "period", "wait_ns"))


def wait_share(rows: Samples) -> float:
    """The share of that time that is waiting."""
    return rows.total("wait_ns") / cpu_time(rows)


def latency_ns(rows: Samples) -> float | None:
    """The mean latency that the probes measured, if they measured any."""
    probes = int(rows.get("probed_samples").sum())
    return rows.total("probe_ns") / probes if probes else None


class HotAccess:
    """One instruction. Its facts are looked up when a rule first needs them."""

    def __init__(self, rows: Samples) -> None:
        self.rows, self.ip = rows, int(rows["ip"][0])
        self.function = "" if _UNNAMED_CODE.fullmatch(self.text("sym")) else self.text("sym")
        self.source_line = self.text("srcline")
        self.software = SampledMapping.of(rows).software

    def text(self, key: str) -> str:
        """The value of a key that holds names, or nothing."""
        code = known_word(self.rows, key)
        return "" if code is None else LABELS[code]

    @cached_property
    def pattern(self) -> str | None:
        """The value of the key `pattern`."""
        return _PATTERN_NAMES.get(known_word(self.rows, "pattern_code") or 0)

    @cached_property
    def footprint(self) -> Footprint | None:
        """The nearby bytes that the code around it uses."""
        return footprint_of(self.rows)

    @cached_property
    def traits(self) -> AccessTraits:
        """Recordings of release 0.2.0 have no traits, but they have the stride."""
        if (word := known_word(self.rows, "access_traits")) is not None:
            return AccessTraits.unpack(word)
        stride = self.footprint.stride if self.footprint else 0
        return AccessTraits(stride=UNKNOWN_STRIDE if stride == SOME_STRIDE else stride)

    @cached_property
    def loop(self) -> LoopShapes:
        """Its innermost loop, in columns of one row."""
        return LoopShapes(constant(known_word(self.rows, "loop_shape") or NA, 1))

    @cached_property
    def origin(self) -> int:
        """Where its address comes from, as an `OriginKind`."""
        words = constant(known_word(self.rows, "address_origin") or NA, 1)
        return int(AddressOrigins(words).kind[0])

    @property
    def is_load(self) -> bool:
        """Whether it reads memory. It may write it too."""
        return bool((known_word(self.rows, "mem_op") or 0) & datasrc.LOAD)

    @cached_property
    def layout(self) -> Layout | None:
        """The struct that it accesses."""
        code = known_word(self.rows, "layout")
        return LAYOUTS[code] if code is not None and LAYOUTS[code].parts else None

    @cached_property
    def names(self) -> str:
        """Its function, the inlined ones, its source file and its type, for pattern matching."""
        inlined = known_word(self.rows, "inlined")
        functions = () if inlined is None else SYMBOLIZED_STACKS[inlined]
        type_name = self.layout.name if self.layout else ""
        names, count = "\n".join([type_name, *functions, self.function]), 1
        while count:  # A function that takes a std::map is not one of std::map's.
            names, count = _ARGUMENTS.subn("", names)
        return f"{names}\n{self.source_line}"

    @cached_property
    def language(self) -> Language:
        """The language in which its remedy should be worded."""
        return language_of(self.text("app_line") or self.source_line, self.function, self.software)

    @cached_property
    def is_in_own_binary(self) -> bool:
        """Whether it is in the program, as opposed to an installed library or a managed runtime."""
        path = self.text("dso")
        origin, name = binary_origin(path), os.path.basename(path)
        if self.software & MANAGED_RUNTIMES:  # Only a native extension can be the user's.
            is_extension = ".so" in name and not _RUNTIME_BINARY.match(name)
            return is_extension and origin is BinaryOrigin.OWN
        if origin is BinaryOrigin.INSTALLED:  # Without a name, nobody could find the place.
            return ".so" not in name and bool(self.function)
        return origin is BinaryOrigin.OWN

    @cached_property
    def is_own_code(self) -> bool:
        """Whether the user can edit its loop. Library code that is inlined there counts."""
        file = self.source_line.rpartition(":")[0]
        is_own_line = bool(file) and not is_library_function(self.function, file)
        return self.is_in_own_binary and (is_own_line or not is_library_function(self.function))

    @cached_property
    def has_own_data(self) -> bool:
        """Whether the user lays out what it accesses, though a library's sort may be moving it."""
        if not self.layout:
            return self.is_own_code
        name = self.layout.name
        is_foreign = is_library_function(name) or _GENERATED_TYPE.match(name)
        return self.is_in_own_binary and not is_foreign

    def is_near(self, other: "HotAccess") -> bool:
        """Whether both could be in one loop nest."""
        return self.function == other.function and abs(self.ip - other.ip) < _NEARBY_CODE_BYTES

    def shares_data_with(self, other: "HotAccess") -> bool:
        """Whether the ranges of their addresses overlap."""
        mine, theirs = self.rows["addr"], other.rows["addr"]
        return bool(mine.min() <= theirs.max() and theirs.min() <= mine.max())


def rows_of(accesses: Iterable[HotAccess]) -> Samples:
    """The rows of several instructions."""
    return Samples.concatenate([access.rows for access in accesses])


def hot_accesses(rows: Samples) -> Iterator[HotAccess]:
    """Yield the busiest native instructions of one address space, in descending order."""
    rows = rows.take(rows.get("runtime_code") == NA)
    sums = group(rows, ["ip"])
    sums = sums.take(sums["samples"] >= _MIN_SAMPLES)
    for ip in sums["ip"][np.argsort(~sums["samples"], kind="stable")[:MAX_ACCESSES]]:
        yield HotAccess(rows.take(rows["ip"] == ip))


@dataclass(frozen=True)
class AccessScope:
    """One address space of one event, in which a rule looks for its kind of finding."""

    info: Info
    event: EventRows
    rows: Samples  # all of the address space's
    accesses: Sequence[HotAccess]  # those that no earlier rule has explained, busiest first

    def matters(self, rows: Samples, min_share: float, measure: str = "wait_ns") -> bool:
        """Whether rows have enough samples, and `measure` is such a share of the CPU time."""
        is_large = rows.total(measure) >= min_share * cpu_time(self.event.rows)
        return is_large and is_significant(self.event, rows)

    def new_finding(self, kind: str, rows: Samples) -> Finding:
        """Start a finding about some rows, at their busiest range of addresses."""
        return new_finding(kind, self.info, self.event, rows, *ranges.extents(rows)[0])


def clusters(
    accesses: Iterable[HotAccess], related: Callable[[HotAccess, HotAccess], bool]
) -> list[list[HotAccess]]:
    """Put each instruction in the first group that has one related to it, keeping their order."""
    found: list[list[HotAccess]] = []
    for access in accesses:
        home = next((each for each in found if any(related(one, access) for one in each)), None)
        if home:
            home.append(access)
        else:
            found.append([access])
    return found
