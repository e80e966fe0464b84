"""From the addresses of one image to their mappings and symbols."""

import mmap
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from memtrace.model.records import PROT_EXEC
from memtrace.model.samples import NA, Column, Index, Mask, groups
from memtrace.model.text import AMBIGUOUS, label
from memtrace.symbols.image import Image, Mapping, View
from memtrace.symbols.kernel import KernelNames
from memtrace.symbols.timeline import NONE, SEVERAL


def is_jit(mapping: Mapping) -> bool:
    """Whether it holds code that no file describes."""
    record = mapping.record
    backed = mapping.binary and not record.path.startswith("/memfd:")
    return bool(record.prot & PROT_EXEC) and not backed and not record.path.startswith("[v")


@dataclass
class Addresses:
    """Addresses that one image used, each from its `first` time to its `last`."""

    pid: int
    image: Image
    kernel: KernelNames
    kernel_view: View
    values: Column
    first: Column
    last: Column

    @cached_property
    def positions(self) -> Index:
        """Their mappings, in the image's view."""
        return self.image.view.find(self.values, self.first, self.last)

    @cached_property
    def _in_kernel(self) -> tuple[Index, Column]:
        """The rows that are the kernel's, and their objects."""
        rows = np.flatnonzero((self.positions == NONE) & (self.values != NA))
        if not len(rows):
            return rows, self.values[rows]
        objects = self.kernel.objects(self.kernel_view, self.values[rows], self.last[rows])
        return rows[objects != NA], objects[objects != NA]

    @property
    def hit(self) -> list[Mapping]:
        """The mappings that hold any of them."""
        counts = np.bincount(self.positions[self.positions >= 0])
        return [self.image.view.mappings[at] for at in np.flatnonzero(counts).tolist()]

    def mappings(self) -> Column:
        """The name of each one's mapping."""
        names = self.image.view.names[self.positions]
        rows, objects = self._in_kernel
        names[rows] = objects
        return names

    def shared_objects(self) -> Column:
        """The same, but with perf's name for a JIT compiler's code."""
        names = self.mappings()
        if self.image.jit:
            made = np.array([*map(is_jit, self.image.view.mappings), False, False])
            names[made[self.positions]] = label(f"/tmp/perf-{self.pid}.map")
        return names

    def _unresolved(self) -> tuple[Column, Column]:
        names, offsets = np.full((2, len(self.values)), NA, np.uint64)
        rows, objects = self._in_kernel
        if len(rows):
            found = self.kernel.symbols(self.kernel_view, self.values[rows], objects)
            names[rows], offsets[rows] = found
        return names, offsets

    @cached_property
    def functions(self) -> tuple[Column, Column]:
        """The symbol of each code address, and the offset in it."""
        names, offsets = self._unresolved()
        for position, rows in groups(self.positions):
            if position == SEVERAL:
                names[rows] = label(AMBIGUOUS)
            elif position != NONE:
                mapping = self.image.view.mappings[position]
                if mapping.binary and (load := mapping.binary.load(mapping.record)):
                    linked = self.values[rows] - np.uint64(load[0])
                    names[rows], offsets[rows] = mapping.binary.symbols.find(linked)
                elif self.image.jit and is_jit(mapping):
                    names[rows], offsets[rows] = self.image.jit.symbols.find(self.values[rows])
        return names, offsets

    def _still_loaded(self, rows: Index, code: int, bias: int) -> Mask:
        """Unmapping has no record, so what lies in a library's extent may have come after it."""
        view, positions, times = self.image.view, self.positions[rows], self.last[rows]
        binary = view.mappings[code].binary
        assert binary
        bss = binary.file_end + bias + mmap.PAGESIZE - 1 & -mmap.PAGESIZE & NA
        edge = view.find(np.full(len(rows), max(bss, 1) - 1, np.uint64), times, times)
        own = view.names == view.names[code]
        # /proc shows a .bss in pieces if parts of it have different advice.
        adjoins = (view.starts[positions] <= bss) | (view.times[positions] == 0)
        is_bss = (self.values[rows] >= bss) & adjoins & own[edge]
        loaded: Mask = own[positions] | is_bss
        return loaded

    @cached_property
    def variables(self) -> tuple[Column, Column]:
        """The symbol of each data address, and the offset in it."""
        names, offsets = self._unresolved()
        timeline, origins = self.image.view.loaded
        owners = timeline.find(self.values, self.first, self.last)
        names[(owners != NONE) & (self.positions == SEVERAL)] = label(AMBIGUOUS)
        candidates = np.flatnonzero((owners >= 0) & (self.positions >= 0))
        for owner, chosen in groups(owners[candidates]):
            code, bias = origins[owner]
            rows = candidates[chosen]
            rows = rows[self._still_loaded(rows, code, bias)]
            if binary := self.image.view.mappings[code].binary:
                found = binary.symbols.find(self.values[rows] - np.uint64(bias))
                names[rows], offsets[rows] = found
        return names, offsets
