"""Lets the first screen read debug information only at the end, and for only a few instructions.

By the end of a run, the processes that ran those instructions may have been evicted. So one process
image is kept as the reference for each binary, and the addresses of every other process are
relocated to where the reference had that binary loaded.
"""

import re
from typing import NamedTuple

import numpy as np

from memtrace.model.samples import NA, Column, Index, Samples, constant
from memtrace.process.binary import Binary
from memtrace.process.image import Image
from memtrace.symbolize.lookup import BatchLookup, Resolve
from memtrace.symbolize.resolve import AddressLookup
from memtrace.symbolize.symbolizer import Symbolizer

MAX_BINARIES = 64
# The number of the reference image, and the relocated addresses of the instruction and of any
# static variable that it accessed. All three are NA for a binary without DWARF.
COLUMNS = ("reference", "reference_ip", "reference_addr")
# glibc is left out: its debug package is often installed, takes seconds to read, and holds none of
# the user's lines.
_GLIBC = re.compile(r"/(libc\.so|libm\.so|ld-linux|ld64\.so)[^/]*$")


class _ReferenceImage(NamedTuple):
    number: int
    pid: int
    image: Image
    bias: int
    time: int


class ReferenceImages:
    """The reference images of one run. None is kept for a binary without debug information."""

    def __init__(self, symbolizer: Symbolizer, resolve: Resolve) -> None:
        self._symbolizer, self._resolve = symbolizer, resolve
        self._references: dict[Binary, _ReferenceImage] = {}
        self.lacking: set[str] = set()  # the paths of the binaries without DWARF

    def _reference_for(
        self, binary: Binary, bias: int, code: AddressLookup, time: int
    ) -> _ReferenceImage | None:
        if binary in self._references or _GLIBC.search(binary.path):
            return self._references.get(binary)
        if not binary.dwarf_file:
            self.lacking.add(binary.path)
        elif len(self._references) < MAX_BINARIES:
            number, image = len(self._references), code.image.frozen()
            self._references[binary] = _ReferenceImage(number, code.pid, image, bias, time)
        return self._references.get(binary)

    def place(self, samples: Samples) -> dict[str, Column]:
        """Compute COLUMNS for the current batch, which must have `dso` and may have `mapping`."""
        numbers, ips, statics = np.full((len(COLUMNS), len(samples)), NA, np.uint64)
        is_static = samples.get("mapping") == samples.get("dso")
        found = BatchLookup(self._symbolizer, samples).by_program("ip") if "ip" in samples else []
        for rows, addresses in found:
            for code in addresses.code:
                if not code.origin.binary or code.bias is None:
                    continue
                time = int(addresses.last[code.rows][0])
                if reference := self._reference_for(code.origin.binary, code.bias, addresses, time):
                    selected = np.arange(len(samples))[rows][code.rows]
                    shift = np.uint64(reference.bias - code.bias & NA)
                    numbers[selected] = reference.number
                    ips[selected] = samples["ip"][selected] + shift
                    selected = selected[is_static[selected]]
                    statics[selected] = samples["addr"][selected] + shift
        return dict(zip(COLUMNS, (numbers, ips, statics), strict=True))

    def describe(self, rows: Samples, chosen: Index, fields: tuple[str, ...]) -> None:
        """Resolve `fields` for the `chosen` rows, using their COLUMNS. Other rows get N/A."""
        columns = {name: np.full(len(rows), NA, np.uint64) for name in fields}
        for reference in self._references.values():
            selected = chosen[rows["reference"][chosen] == reference.number]
            part = rows.select(["event"]).take(selected)
            part["ip"], part["addr"] = (
                rows["reference_ip"][selected],
                rows["reference_addr"][selected],
            )
            part["pid"] = constant(reference.pid, len(selected))
            part["time"] = constant(reference.time, len(selected))
            self._resolve(part, fields, (reference.pid, reference.image))
            for name in fields:
                columns[name][selected] = part[name]
        rows.columns.update(columns)
