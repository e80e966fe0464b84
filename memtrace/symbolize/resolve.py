"""Resolves a column of addresses of one process image to mappings, binaries and symbols.

`Symbolizer.addresses` creates an AddressLookup. Each result is computed on first use and cached, so
the providers of different fields share the work.
"""

import os
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from memtrace.model.groupby import groups
from memtrace.model.perf.records import PROT_EXEC
from memtrace.model.samples import NA, Column, Index, Mask
from memtrace.model.text import AMBIGUOUS, ANONYMOUS, intern_evictable, label
from memtrace.process.binary import Binary
from memtrace.process.image import Image, Mapping, MappingView
from memtrace.process.timeline import NONE, SEVERAL
from memtrace.symbolize.binaries.remapped_text import find_original, main_program
from memtrace.symbolize.jit.symbols import JitSymbols, map_path
from memtrace.symbolize.kernel import KernelSymbols


def is_anonymous_code(mapping: Mapping) -> bool:
    """Whether a mapping holds code that is not from a file on disk, as JIT code is."""
    record = mapping.record
    on_disk = mapping.binary and not record.path.startswith("/memfd:")
    return bool(record.prot & PROT_EXEC) and not on_disk and not record.path.startswith("[v")


class CodeRows(NamedTuple):
    """The rows whose instruction addresses lie in one mapping."""

    rows: Index | slice
    mapping: Mapping
    origin: Mapping  # `mapping` itself, or the one that its code was copied from
    bias: int | None  # the load bias (run-time less link-time address); None without ELF


class DataRows(NamedTuple):
    """The rows whose data addresses lie in one program or library."""

    rows: Index
    is_bss: Mask
    origin: Mapping  # the mapping of the binary's code
    binary: Binary
    bias: int


@dataclass
class AddressLookup:
    """The look-up of `values`: addresses in one image, each used from time `first` to `last`."""

    pid: int
    image: Image
    kernel: KernelSymbols
    kernel_view: MappingView
    values: Column
    first: Column
    last: Column
    jit: JitSymbols | None = None  # the symbols of the image's JIT code, if it may have any
    # The real times of use, where `first` and `last` are those of a fork.
    sampled: Column | None = None

    @cached_property
    def positions(self) -> Index:
        """The position of each address's mapping in the image's view, or NONE or SEVERAL."""
        return self.image.view.find(self.values, self.first, self.last)

    @cached_property
    def _in_kernel(self) -> tuple[Index, Column]:
        """The rows with kernel addresses, and the label of the kernel or module for each."""
        rows = np.flatnonzero((self.positions == NONE) & (self.values != NA))
        if not len(rows):
            return rows, self.values[rows]
        times = self.last if self.sampled is None else self.sampled
        objects = self.kernel.objects(self.kernel_view, self.values[rows], times[rows])
        return rows[objects != NA], objects[objects != NA]

    @property
    def hit(self) -> list[Mapping]:
        """The mappings that hold at least one of the addresses."""
        counts = np.bincount(self.positions[self.positions >= 0])
        mappings = self.image.view.mappings
        return [mappings[at] for at in np.flatnonzero(counts).tolist()]

    def _origin(self, mapping: Mapping) -> tuple[Mapping, int | None]:
        """The mapping whose file has the code of `mapping`, and its load bias if it is ELF."""
        record = mapping.record
        load = mapping.binary.load(record) if mapping.binary else None
        # A copy in a file on hugetlbfs can start with an ELF header too.
        may_be_copy = record.prot & PROT_EXEC and (not load or record.path.endswith(" (deleted)"))
        if may_be_copy and (original := find_original(self.image.view, mapping)):
            return original
        return mapping, load[0] if load else None

    @cached_property
    def code(self) -> list[CodeRows]:
        """The rows grouped by mapping, for addresses of instructions."""
        mappings = self.image.view.mappings
        return [
            CodeRows(rows, mappings[position], *self._origin(mappings[position]))
            for position, rows in groups(self.positions)
            if position >= 0
        ]

    def _is_bss(self, rows: Index, origin: Mapping, binary: Binary, bias: int) -> Mask:
        """Which of `rows` lie in the .bss of `binary`.

        munmap has no record, so memory in a library's extent may have been mapped after the library
        was unloaded. It counts only while the page before the .bss still maps the library.
        """
        view, positions, times = self.image.view, self.positions[rows], self.last[rows]
        linked = self.values[rows] - np.uint64(bias)
        program = main_program(view)
        is_bss = np.zeros(len(rows), bool)
        for start, end, last_from_file in binary.zeroed(view.page_size):
            inside = (linked >= start) & (linked < end)
            if inside.any() and not (program and program.name == origin.name):
                edge = view.find(
                    np.full(len(rows), last_from_file + bias & NA, np.uint64), times, times
                )
                inside &= view.names[edge] == intern_evictable(origin.name)
                # /proc shows a .bss in pieces if madvise() was applied to parts of it.
                inside &= (view.starts[positions] <= start + bias & NA) | (
                    view.times[positions] == 0
                )
            is_bss |= inside
        return is_bss

    @cached_property
    def _loaded_binaries(self) -> Index:
        """The binary in whose extent each address lies, as a position in `MappingView.loaded`."""
        return self.image.view.loaded[0].find(self.values, self.first, self.last)

    @cached_property
    def data(self) -> list[DataRows]:
        """The rows grouped by program or library, for addresses of data."""
        view, found = self.image.view, []
        candidates = np.flatnonzero((self._loaded_binaries >= 0) & (self.positions >= 0))
        for loaded, chosen in groups(self._loaded_binaries[candidates]):
            position, bias = view.loaded[1][loaded]
            origin, rows = view.mappings[position], candidates[chosen]
            assert origin.binary
            is_file_backed = view.names[self.positions[rows]] == view.names[position]
            is_bss = ~is_file_backed & self._is_bss(rows, origin, origin.binary, bias)
            if (is_inside := is_file_backed | is_bss).any():
                found.append(
                    DataRows(rows[is_inside], is_bss[is_inside], origin, origin.binary, bias)
                )
        return found

    def _mapped_names(self) -> Column:
        names = self.image.view.names[self.positions]
        rows, objects = self._in_kernel
        names[rows] = objects
        return names

    @cached_property
    def in_bss(self) -> Mask:
        """The rows in a .bss, which the kernel reports as anonymous or as part of the heap."""
        names, in_bss = self.image.view.names[self.positions], np.zeros(len(self.values), bool)
        is_unnamed = (names == label(ANONYMOUS)) | (names == label("[heap]"))
        for data in self.data if is_unnamed.any() else ():
            in_bss[data.rows] = data.is_bss & is_unnamed[data.rows]
        return in_bss

    def mappings(self) -> Column:
        """The name of each address's mapping. A .bss has the name of its program or library."""
        names = self._mapped_names()
        for data in self.data if self.in_bss.any() else ():
            names[data.rows[self.in_bss[data.rows]]] = intern_evictable(data.origin.name)
        return names

    def shared_objects(self) -> Column:
        """The file that holds the code at each address. As in perf, JIT code has its perf map."""
        names = self._mapped_names()
        for position, rows in groups(self.positions):
            mapping = self.image.view.mappings[position] if position >= 0 else None
            if mapping and (is_anonymous_code(mapping) or mapping.name.endswith(" (deleted)")):
                origin, bias = self._origin(mapping)
                if bias is not None:
                    names[rows] = intern_evictable(origin.name)
                elif is_anonymous_code(mapping):
                    names[rows] = intern_evictable(map_path(self.pid))
        return names

    def _kernel_symbols(self) -> tuple[Column, Column]:
        """New columns of symbols and offsets, filled in for kernel addresses and otherwise NA."""
        names, offsets = np.full((2, len(self.values)), NA, np.uint64)
        rows, objects = self._in_kernel
        if len(rows):
            found = self.kernel.symbols(self.kernel_view, self.values[rows], objects)
            names[rows], offsets[rows] = found
        return names, offsets

    def _mask_of(self, chosen: list[CodeRows]) -> Mask:
        mask = np.zeros(len(self.values), bool)
        for code in chosen:
            mask[code.rows] = True
        return mask

    @cached_property
    def is_jitted(self) -> Mask:
        """The rows in code that no ELF file describes."""
        executable = (code for code in self.code if code.mapping.record.prot & PROT_EXEC)
        return self._mask_of([code for code in executable if code.bias is None])

    @cached_property
    def is_inherited(self) -> Mask:
        """The rows in mappings that the process may have inherited from its parent."""
        records = ((code, code.mapping.record) for code in self.code)
        return self._mask_of(
            [code for code, each in records if each.pid != self.pid or not each.time]
        )

    @cached_property
    def functions(self) -> tuple[Column, Column]:
        """The function at each instruction address, and the offset into it."""
        names, offsets = self._kernel_symbols()
        names[self.positions == SEVERAL] = label(AMBIGUOUS)
        for code in self.code:
            if code.origin.binary and code.bias is not None:
                linked = self.values[code.rows] - np.uint64(code.bias)
                names[code.rows], offsets[code.rows] = code.origin.binary.symbols.find(linked)
        if jit := self.jit:
            # A runtime can also list code that is in a file. Its own list is more reliable than our
            # inference that a mapping is a copy.
            is_copy = self._mask_of([each for each in self.code if each.origin is not each.mapping])
            rows = np.flatnonzero(is_copy | ((names == NA) & (self.positions >= 0)))
            if len(rows):
                times = (self.first[rows], self.last[rows])
                found, at = jit.find(self.values[rows], *times, self.is_inherited[rows])
                known = found != NA
                names[rows[known]], offsets[rows[known]] = found[known], at[known]
        return names, offsets

    def places(self) -> Column:
        """The function at each address; failing that its file and offset, or the bare address."""
        names = self.functions[0].copy()
        is_unnamed = names == NA
        for code in self.code if is_unnamed.any() else ():
            if not (unnamed := is_unnamed[code.rows]).any():
                continue
            rows = np.arange(len(names))[code.rows][unnamed]
            prefix, base = "", 0
            if code.origin.binary and (
                code.bias is not None or not is_anonymous_code(code.mapping)
            ):
                prefix = os.path.basename(code.origin.binary.path) + "+"
                base = code.origin.record.start - code.origin.record.offset
                if code.origin is not code.mapping and code.bias is not None:
                    base = code.bias + code.origin.binary.code_shift
            distinct, inverse = np.unique(self.values[rows], return_inverse=True)
            texts = (f"{prefix}{address - base & NA:#x}" for address in distinct.tolist())
            names[rows] = np.array([*map(intern_evictable, texts)], np.uint64)[inverse]
        return names

    @cached_property
    def variables(self) -> tuple[Column, Column]:
        """The variable at each data address, and the offset into it."""
        names, offsets = self._kernel_symbols()
        names[(self._loaded_binaries != NONE) & (self.positions == SEVERAL)] = label(AMBIGUOUS)
        for data in self.data:
            linked = self.values[data.rows] - np.uint64(data.bias)
            names[data.rows], offsets[data.rows] = data.binary.symbols.find(linked)
        return names, offsets
