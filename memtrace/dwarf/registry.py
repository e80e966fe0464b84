"""The debug information of all the binaries of one run, and the warnings about what is missing.

A warning gives one cause, and names the files in which that cause affects a noticeable share of the
samples. The symbolizer prints the warnings, but knows this package only as a source of them.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from memtrace.dwarf.debug_info import BinaryQueries
from memtrace.dwarf.worker.client import WorkerClient
from memtrace.dwarf.worker.protocol import DwarfQuery
from memtrace.model.groupby import GroupBy
from memtrace.model.samples import Column, Index
from memtrace.process.binary import Binary
from memtrace.symbolize.buildid import debuginfod
from memtrace.symbolize.call_paths import CodeLocation
from memtrace.symbolize.library_code import BinaryOrigin, binary_origin
from memtrace.symbolize.resolve import AddressLookup
from memtrace.symbolize.symbolizer import Symbolizer

_MIN_SHARE = 0.01  # of the samples, below which a file is not worth a warning
_MAX_NAMED = 3  # files in one warning
_PYTHON_BINARY = re.compile(r".*/(lib|platform-)?python[\d.]*[dmt]*(\.so[\d.]*)?")
_JVM_BINARY = re.compile(r".*/lib(jvm|java|jli|jimage)\.so")
_MAX_COUNTED = 4096  # pairs of a file and a cause


class BinaryRows(NamedTuple):
    """The rows of a batch whose addresses lie in one binary."""

    queries: BinaryQueries
    rows: Index
    addresses: Column  # their distinct link-time addresses, in ascending order
    inverse: Index  # for each row, the position of its address in `addresses`


def _rows_in(
    queries: BinaryQueries, found: AddressLookup, rows: Index | slice, bias: int
) -> BinaryRows:
    addresses, inverse = np.unique(found.values[rows] - np.uint64(bias), return_inverse=True)
    return BinaryRows(queries, np.arange(len(found.values))[rows], addresses, inverse)


def _is_runtime(path: str) -> bool:
    """Whether a binary is an interpreter, or a library such as libc that comes with a compiler."""
    is_interpreter = _PYTHON_BINARY.fullmatch(path) or _JVM_BINARY.fullmatch(path)
    return bool(is_interpreter) or binary_origin(path) is BinaryOrigin.TOOLCHAIN


def _why_no_dwarf(binary: Binary) -> str:
    if not binary.mapped and not binary.elf:
        return binary.why_missing
    if binary.why_no_dwarf or not binary.elf:  # A mapped file that is not ELF holds JIT code.
        return binary.why_no_dwarf
    return (
        "there is no debug information; compile with -g, install the debug package (on "
        f"Debian, `find-dbgsym-packages FILE` names it), or {debuginfod.advice()}"
    )


class DebugInfoRegistry:
    """Owns the worker process, which starts with the first query and ends with this object.

    Samples are counted separately for each field, under the WHY_NO_* query that belongs to it.
    """

    def __init__(
        self, reads_runtimes: bool = True, is_overdue: Callable[[], bool] = lambda: False
    ) -> None:
        self._reads_runtimes = reads_runtimes
        self._client = WorkerClient(is_overdue=is_overdue)
        self._binaries: WeakKeyDictionary[Binary, BinaryQueries | None] = WeakKeyDictionary()
        self._samples: Counter[DwarfQuery] = Counter()
        # Samples that lack something, by the query, what they lack, the cause and the file.
        self._missing: Counter[tuple[DwarfQuery, str, str, str]] = Counter()
        self._in_runtimes: Counter[object] = Counter()  # samples that needed no DWARF, by field

    @classmethod
    def of(cls, symbolizer: Symbolizer) -> "DebugInfoRegistry":
        """The registry of the run that a symbolizer serves, which is created on first use."""
        if symbolizer not in _BY_SYMBOLIZER:
            _BY_SYMBOLIZER[symbolizer] = registry = cls(
                symbolizer.reads_runtime_debug_info, symbolizer.deadline.has_passed
            )
            symbolizer.diagnostics.add_source(registry)
        return _BY_SYMBOLIZER[symbolizer]

    def _is_ignored(self, path: str) -> bool:
        return not self._reads_runtimes and _is_runtime(path)

    def binary(self, binary: Binary) -> BinaryQueries | None:
        """The queries for a binary, or None if it has no DWARF or that is not to be read."""
        if binary not in self._binaries and not self._is_ignored(binary.path):
            file, dwarf = binary.file, binary.dwarf_file
            queries = BinaryQueries(self._client, binary, file, dwarf) if file and dwarf else None
            self._binaries[binary] = queries
        return self._binaries.get(binary)

    def code_rows(self, found: AddressLookup) -> Iterator[BinaryRows]:
        """Group code addresses by binary, leaving out the binaries that have no DWARF."""
        for code in found.code:
            binary = code.origin.binary
            if binary and code.bias is not None and (queries := self.binary(binary)):
                yield _rows_in(queries, found, code.rows, code.bias)

    def data_rows(self, found: AddressLookup) -> Iterator[BinaryRows]:
        """Group data addresses in the same way."""
        for data in found.data:
            if queries := self.binary(data.binary):
                yield _rows_in(queries, found, data.rows, data.bias)

    def _count(self, key: tuple[DwarfQuery, str, str, str], samples: int) -> None:
        if key in self._missing or len(self._missing) < _MAX_COUNTED:
            self._missing[key] += samples

    def _count_without_dwarf(self, query: DwarfQuery, binary: Binary, samples: int) -> None:
        if not self._is_ignored(binary.path) and (why := _why_no_dwarf(binary)):
            self._count((query, "lines or types", why, binary.path), samples)

    def count_samples(self, query: DwarfQuery, found: AddressLookup, samples: Column) -> None:
        """Count the samples of some instructions, and those among them in files without DWARF."""
        self._samples[query] += int(samples.sum())
        for code in found.code:
            binary = code.origin.binary
            if binary and binary.path.startswith("/") and not self.binary(binary):
                self._count_without_dwarf(query, binary, int(samples[code.rows].sum()))

    def count_unanswered(
        self, query: DwarfQuery, queries: BinaryQueries, ips: Column, samples: Column
    ) -> None:
        """Ask why some instructions of a binary with DWARF got no answer, and count the causes."""
        if len(ips) and queries.path not in self._client.warned_paths:
            by_ip = GroupBy(ips)
            causes = queries.causes(query, by_ip.keys[0].tolist())
            for cause, count in zip(causes, by_ip.sum(samples).tolist(), strict=True):
                if cause:
                    self._count((query, *cause, queries.path), count)

    def count_app_frames(self, samples: int, lineless: Iterable[tuple[CodeLocation, int]]) -> None:
        """Count the samples of `app_line`, and the causes for those whose frame has no line."""
        self._samples[DwarfQuery.FRAMES] += samples
        by_binary: dict[Binary, Counter[int]] = defaultdict(Counter)
        for (binary, address, _, _), count in lineless:
            if binary and binary.path.startswith("/"):
                by_binary[binary][address] += count
        for binary, counts in by_binary.items():
            if queries := self.binary(binary):
                causes = queries.causes(DwarfQuery.WHY_NO_LINE, list(counts))
                for cause, count in zip(causes, counts.values(), strict=True):
                    if cause:
                        self._count((DwarfQuery.FRAMES, *cause, binary.path), count)
            else:
                self._count_without_dwarf(DwarfQuery.FRAMES, binary, counts.total())

    def count_runtime_samples(self, field: object, samples: int) -> None:
        """Count samples for which a language runtime provided a field."""
        self._in_runtimes[field] += samples

    def count_without_caller(self, binary: Binary, samples: int) -> None:
        """Count samples in a library's function, in a recording that has no stacks."""
        why = "the recording has no call stacks; record with -g to get the lines that call it"
        self._count((DwarfQuery.FRAMES, "callers of library code", why, binary.path), samples)

    @property
    def notes(self) -> list[str]:
        """The warnings about debug information that exists but cannot be read."""
        return self._client.notes

    @property
    def warnings(self) -> dict[str, str]:
        """The warnings about debug information that is missing, keyed by their cause."""
        shares: dict[tuple[str, str], dict[str, float]] = {}
        in_runtimes = max(self._in_runtimes.values(), default=0)
        for (query, what, why, path), samples in self._missing.items():
            if _JVM_BINARY.fullmatch(path) or (in_runtimes and _PYTHON_BINARY.fullmatch(path)):
                continue  # The user has the language's own names, and needs none of these.
            share = samples / (self._samples[query] + in_runtimes or 1)
            if share >= _MIN_SHARE and path not in self._client.warned_paths:
                by_path = shares.setdefault((what, why), {})
                by_path[path] = max(share, by_path.get(path, 0))
        found = {}
        for (what, why), by_path in shares.items():
            paths = sorted(by_path, key=by_path.__getitem__, reverse=True)
            names = ", ".join(f"{p} ({by_path[p]:.0%} of the samples)" for p in paths[:_MAX_NAMED])
            more = f" and {len(paths) - _MAX_NAMED} more" if len(paths) > _MAX_NAMED else ""
            found[f"lines: {why}"] = f"no {what} for {names}{more}: {why}"
        return found


_BY_SYMBOLIZER: WeakKeyDictionary[Symbolizer, DebugInfoRegistry] = WeakKeyDictionary()
