"""The debug information of one run's binaries, and what to tell the user of those with none."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from memtrace.dwarf.debug_info import Described
from memtrace.dwarf.worker.client import Client
from memtrace.model.samples import Column, Index
from memtrace.symbolize.binaries.binary import Binary
from memtrace.symbolize.buildid import debuginfod
from memtrace.symbolize.resolve import Addresses
from memtrace.symbolize.symbolizer import Namer

_TOLERATED = 0.01  # the share of the samples that a file may have and not be worth a warning
_MAX_NAMED = 3  # files, for one cause
_MAX_COUNTED = 4096  # files


class Places(NamedTuple):
    """The rows of some addresses that lie in one binary."""

    described: Described
    rows: Index
    linked: Column  # their distinct addresses, as the linker gave them
    inverse: Index  # each row's place among those


def _places(described: Described, found: Addresses, rows: Index | slice, bias: int) -> Places:
    linked, inverse = np.unique(found.values[rows] - np.uint64(bias), return_inverse=True)
    return Places(described, np.arange(len(found.values))[rows], linked, inverse)


class Describer:
    """A worker process starts with the first question, and ends with this object."""

    def __init__(self) -> None:
        self._client = Client()
        self._known: WeakKeyDictionary[Binary, Described | None] = WeakKeyDictionary()
        self._samples = 0
        self._lacking: Counter[tuple[str, str]] = Counter()  # samples, by the cure and the path

    @classmethod
    def of(cls, namer: Namer) -> "Describer":
        """That of a run."""
        namer.describer = namer.describer or cls()
        return namer.describer

    def binary(self, binary: Binary) -> Described | None:
        """None if it has no DWARF."""
        if binary not in self._known:
            file, dwarf = binary.file, binary.dwarf_file
            described = Described(self._client, binary, file, dwarf) if file and dwarf else None
            self._known[binary] = described
        return self._known[binary]

    def code(self, found: Addresses) -> Iterator[Places]:
        """Those of some instructions that are in binaries with DWARF."""
        for code in found.code:
            binary = code.origin.binary
            if binary and code.bias is not None and (described := self.binary(binary)):
                yield _places(described, found, code.rows, code.bias)

    def data(self, found: Addresses) -> Iterator[Places]:
        """The same for variables."""
        for data in found.data:
            if described := self.binary(data.binary):
                yield _places(described, found, data.rows, data.bias)

    def note_gaps(self, found: Addresses, samples: Column) -> None:
        """Count the samples of some instructions against the files that lack DWARF."""
        self._samples += int(samples.sum())
        for code in found.code:
            binary = code.origin.binary
            if not binary or not binary.path.startswith("/") or self.binary(binary):
                continue
            if binary.elf or not binary.mapped:
                key = ("" if binary.elf else binary.why_missing, binary.path)
                if key in self._lacking or len(self._lacking) < _MAX_COUNTED:
                    self._lacking[key] += int(samples[code.rows].sum())

    @property
    def notes(self) -> list[str]:
        """Warnings of debug information that cannot be read."""
        return self._client.notes

    @property
    def warnings(self) -> dict[str, str]:
        """Those of the files that have none, by their cause."""
        files: dict[str, list[str]] = {}
        for (why, path), samples in self._lacking.most_common():
            if samples and (share := samples / self._samples) >= _TOLERATED:
                files.setdefault(why, []).append(f"{path} ({share:.0%} of the samples)")
        found = {}
        for why, listed in files.items():
            more = f" and {len(listed) - _MAX_NAMED} more" if len(listed) > _MAX_NAMED else ""
            names = ", ".join(listed[:_MAX_NAMED]) + more
            why = why or (
                "there is no debug information; compile with -g, install the debug package (on "
                f"Debian, `find-dbgsym-packages FILE` names it), or {debuginfod.advice()}"
            )
            found[f"lines: {why}"] = f"no lines or types for {names}: {why}"
        return found
