"""From the addresses of one image to their mappings and symbols."""

import os
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from memtrace.model.records import PROT_EXEC
from memtrace.model.samples import NA, Column, Index, Mask, groups
from memtrace.model.text import AMBIGUOUS, ANONYMOUS, label, passing_label
from memtrace.symbols.binary import Binary
from memtrace.symbols.copies import original_of, program_of
from memtrace.symbols.image import Image, Mapping, View
from memtrace.symbols.jit import Jit, map_path
from memtrace.symbols.kernel import KernelNames
from memtrace.symbols.timeline import NONE, SEVERAL


def is_unfiled_code(mapping: Mapping) -> bool:
    """Whether it holds code that was not loaded from a file on a disk."""
    record = mapping.record
    on_disk = mapping.binary and not record.path.startswith("/memfd:")
    return bool(record.prot & PROT_EXEC) and not on_disk and not record.path.startswith("[v")


class Code(NamedTuple):
    """The rows whose addresses lie in one mapping."""

    rows: Index | slice
    mapping: Mapping
    origin: Mapping  # `mapping`, or a mapping of the file that its code was copied from
    bias: int | None  # what to take from an address to get the linker's; None with no ELF file


class Data(NamedTuple):
    """The rows whose addresses lie in one program or library."""

    rows: Index
    is_bss: Mask
    origin: Mapping  # of its code
    binary: Binary
    bias: int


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
    sampled: Column | None = None  # when they were really used, if `last` is the time of a fork

    @property
    def jit(self) -> Jit | None:
        """The symbols of the image's JIT code, if it has any."""
        return self.image.jit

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
        times = self.last if self.sampled is None else self.sampled
        objects = self.kernel.objects(self.kernel_view, self.values[rows], times[rows])
        return rows[objects != NA], objects[objects != NA]

    @property
    def hit(self) -> list[Mapping]:
        """The mappings that hold any of them."""
        counts = np.bincount(self.positions[self.positions >= 0])
        mappings = self.image.view.mappings
        return [mappings[at] for at in np.flatnonzero(counts).tolist()]

    def _origin(self, mapping: Mapping) -> tuple[Mapping, int | None]:
        record = mapping.record
        load = mapping.binary.load(record) if mapping.binary else None
        # A copy in a file on hugetlbfs can start with the ELF header too.
        may_be_copy = record.prot & PROT_EXEC and (not load or record.path.endswith(" (deleted)"))
        if may_be_copy and (original := original_of(self.image.view, mapping)):
            return original
        return mapping, load[0] if load else None

    @cached_property
    def code(self) -> list[Code]:
        """The addresses as those of instructions, by mapping."""
        mappings = self.image.view.mappings
        return [
            Code(rows, mappings[position], *self._origin(mappings[position]))
            for position, rows in groups(self.positions)
            if position >= 0
        ]

    def _is_bss(self, rows: Index, origin: Mapping, binary: Binary, bias: int) -> Mask:
        """Unmapping has no record, so what lies in a library's extent may have come after it."""
        view, positions, times = self.image.view, self.positions[rows], self.last[rows]
        linked = self.values[rows] - np.uint64(bias)
        program = program_of(view)
        is_bss = np.zeros(len(rows), bool)
        for start, end, last_from_file in binary.zeroed(view.page_size):
            inside = (linked >= start) & (linked < end)
            if inside.any() and not (program and program.name == origin.name):
                edge = view.find(
                    np.full(len(rows), last_from_file + bias & NA, np.uint64), times, times
                )
                inside &= view.names[edge] == passing_label(origin.name)
                # /proc shows a .bss in pieces if parts of it have different advice.
                inside &= (view.starts[positions] <= start + bias & NA) | (
                    view.times[positions] == 0
                )
            is_bss |= inside
        return is_bss

    @cached_property
    def _owners(self) -> Index:
        """The program or library in whose extent each lies, as a position in `View.loaded`."""
        return self.image.view.loaded[0].find(self.values, self.first, self.last)

    @cached_property
    def data(self) -> list[Data]:
        """The addresses as those of variables, by program or library."""
        view, found = self.image.view, []
        candidates = np.flatnonzero((self._owners >= 0) & (self.positions >= 0))
        for owner, chosen in groups(self._owners[candidates]):
            position, bias = view.loaded[1][owner]
            origin, rows = view.mappings[position], candidates[chosen]
            assert origin.binary
            is_own = view.names[self.positions[rows]] == view.names[position]
            is_bss = ~is_own & self._is_bss(rows, origin, origin.binary, bias)
            if (is_held := is_own | is_bss).any():
                found.append(Data(rows[is_held], is_bss[is_held], origin, origin.binary, bias))
        return found

    def _mapped_names(self) -> Column:
        names = self.image.view.names[self.positions]
        rows, objects = self._in_kernel
        names[rows] = objects
        return names

    @cached_property
    def in_bss(self) -> Mask:
        """The rows in a .bss, which the kernel calls anonymous or takes for a part of the heap."""
        names, in_bss = self.image.view.names[self.positions], np.zeros(len(self.values), bool)
        is_unnamed = (names == label(ANONYMOUS)) | (names == label("[heap]"))
        for data in self.data if is_unnamed.any() else ():
            in_bss[data.rows] = data.is_bss & is_unnamed[data.rows]
        return in_bss

    def mappings(self) -> Column:
        """The name of each one's mapping. A .bss has that of its program or library."""
        names = self._mapped_names()
        for data in self.data if self.in_bss.any() else ():
            names[data.rows[self.in_bss[data.rows]]] = passing_label(data.origin.name)
        return names

    def shared_objects(self) -> Column:
        """The file that holds each one's code, with perf's name for a JIT compiler's."""
        names = self._mapped_names()
        for position, rows in groups(self.positions):
            mapping = self.image.view.mappings[position] if position >= 0 else None
            if mapping and (is_unfiled_code(mapping) or mapping.name.endswith(" (deleted)")):
                origin, bias = self._origin(mapping)
                if bias is not None:
                    names[rows] = passing_label(origin.name)
                elif is_unfiled_code(mapping):
                    names[rows] = passing_label(map_path(self.pid))
        return names

    def _unresolved(self) -> tuple[Column, Column]:
        names, offsets = np.full((2, len(self.values)), NA, np.uint64)
        rows, objects = self._in_kernel
        if len(rows):
            found = self.kernel.symbols(self.kernel_view, self.values[rows], objects)
            names[rows], offsets[rows] = found
        return names, offsets

    def _in_mappings(self, chosen: list[Code]) -> Mask:
        mask = np.zeros(len(self.values), bool)
        for code in chosen:
            mask[code.rows] = True
        return mask

    @cached_property
    def is_jitted(self) -> Mask:
        """The rows in code that no ELF file describes."""
        return self._in_mappings(
            [it for it in self.code if it.bias is None and it.mapping.record.prot & PROT_EXEC]
        )

    @cached_property
    def is_inherited(self) -> Mask:
        """The rows in mappings that the process may have had from its parent."""
        records = ((code, code.mapping.record) for code in self.code)
        return self._in_mappings(
            [code for code, it in records if it.pid != self.pid or not it.time]
        )

    @cached_property
    def functions(self) -> tuple[Column, Column]:
        """The symbol of each code address, and the offset in it."""
        names, offsets = self._unresolved()
        names[self.positions == SEVERAL] = label(AMBIGUOUS)
        for code in self.code:
            if code.origin.binary and code.bias is not None:
                linked = self.values[code.rows] - np.uint64(code.bias)
                names[code.rows], offsets[code.rows] = code.origin.binary.symbols.find(linked)
        if jit := self.image.jit:
            # A runtime also lists code that it has in a file. Its word beats our guess of a copy.
            is_copy = self._in_mappings([it for it in self.code if it.origin is not it.mapping])
            rows = np.flatnonzero(is_copy | ((names == NA) & (self.positions >= 0)))
            if len(rows):
                times = (self.first[rows], self.last[rows])
                found, at = jit.find(self.values[rows], *times, self.is_inherited[rows])
                known = found != NA
                names[rows[known]], offsets[rows[known]] = found[known], at[known]
        return names, offsets

    def places(self) -> Column:
        """The symbol of each code address. With none: its file and offset, or else the address."""
        names = self.functions[0].copy()
        is_unnamed = names == NA
        for code in self.code if is_unnamed.any() else ():
            if not (own := is_unnamed[code.rows]).any():
                continue
            rows = np.arange(len(names))[code.rows][own]
            prefix, zero = "", 0
            if code.origin.binary and (code.bias is not None or not is_unfiled_code(code.mapping)):
                prefix = os.path.basename(code.origin.binary.path) + "+"
                zero = code.origin.record.start - code.origin.record.offset
                if code.origin is not code.mapping and code.bias is not None:
                    zero = code.bias + code.origin.binary.code_shift
            distinct, inverse = np.unique(self.values[rows], return_inverse=True)
            texts = (f"{prefix}{address - zero & NA:#x}" for address in distinct.tolist())
            names[rows] = np.array([*map(passing_label, texts)], np.uint64)[inverse]
        return names

    @cached_property
    def variables(self) -> tuple[Column, Column]:
        """The symbol of each data address, and the offset in it."""
        names, offsets = self._unresolved()
        names[(self._owners != NONE) & (self.positions == SEVERAL)] = label(AMBIGUOUS)
        for data in self.data:
            linked = self.values[data.rows] - np.uint64(data.bias)
            names[data.rows], offsets[data.rows] = data.binary.symbols.find(linked)
        return names, offsets
