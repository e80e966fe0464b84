"""Keeping instructions, so that debug information is read only at the end, and only for a few.

By then their processes may have been forgotten. So one process is kept as the example of each
binary, and every other's addresses are moved to where that one had the binary.
"""

import re
from typing import NamedTuple

import numpy as np

from memtrace.model.samples import NA, Column, Index, Samples, constant
from memtrace.symbolize.lookup import Resolve
from memtrace.symbols.binary import Binary
from memtrace.symbols.image import Image
from memtrace.symbols.namer import Lookup, Namer
from memtrace.symbols.resolve import Addresses

MAX_BINARIES = 64
# Which example, and the instruction and any static variable in it. All NA without DWARF.
COLUMNS = ("example", "example_ip", "example_addr")
# Its debug package is often installed, takes seconds to read, and has no line of the user's.
_GLIBC = re.compile(r"/(libc\.so|libm\.so|ld-linux|ld64\.so)[^/]*$")


class _Example(NamedTuple):
    number: int
    pid: int
    image: Image
    bias: int
    time: int


class Examples:
    """Those of one run. Nothing is kept of a binary that has no debug information."""

    def __init__(self, namer: Namer, resolve: Resolve) -> None:
        self._namer, self._resolve = namer, resolve
        self._known: dict[Binary, _Example] = {}
        self.lacking: set[str] = set()  # the paths of those that have none

    def _of(self, binary: Binary, bias: int, code: Addresses, time: int) -> _Example | None:
        if binary in self._known or _GLIBC.search(binary.path):
            return self._known.get(binary)
        if not binary.dwarf_file:
            self.lacking.add(binary.path)
        elif len(self._known) < MAX_BINARIES:
            image = code.image.frozen()
            self._known[binary] = _Example(len(self._known), code.pid, image, bias, time)
        return self._known.get(binary)

    def place(self, samples: Samples) -> dict[str, Column]:
        """The COLUMNS for the batch at hand, which has `dso`, and perhaps `mapping`."""
        numbers, ips, statics = np.full((len(COLUMNS), len(samples)), NA, np.uint64)
        is_static = samples.get("mapping") == samples.get("dso")
        found = Lookup(self._namer, samples).by_program("ip") if "ip" in samples else []
        for rows, addresses in found:
            for code in addresses.code:
                if not code.origin.binary or code.bias is None:
                    continue
                time = int(addresses.last[code.rows][0])
                if example := self._of(code.origin.binary, code.bias, addresses, time):
                    own = np.arange(len(samples))[rows][code.rows]
                    shift = np.uint64(example.bias - code.bias & NA)
                    numbers[own], ips[own] = example.number, samples["ip"][own] + shift
                    own = own[is_static[own]]
                    statics[own] = samples["addr"][own] + shift
        return dict(zip(COLUMNS, (numbers, ips, statics), strict=True))

    def describe(self, rows: Samples, chosen: Index, fields: tuple[str, ...]) -> None:
        """Add `fields` to rows that have the COLUMNS. All but the `chosen` get N/A."""
        columns = {name: np.full(len(rows), NA, np.uint64) for name in fields}
        for example in self._known.values():
            own = chosen[rows["example"][chosen] == example.number]
            part = rows.select(["event"]).take(own)
            part["ip"], part["addr"] = rows["example_ip"][own], rows["example_addr"][own]
            part["pid"] = constant(example.pid, len(own))
            part["time"] = constant(example.time, len(own))
            self._resolve(part, fields, (example.pid, example.image))
            for name in fields:
                columns[name][own] = part[name]
        rows.columns.update(columns)
