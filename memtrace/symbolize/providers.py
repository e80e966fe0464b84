"""The providers of the fields that come from symbolization, such as `sym`, `dso` and `mapping`.

Each takes the BatchLookup of one batch and returns a column. The field table in model/fields.py
refers to them by name, so they have no direct callers.
"""

import itertools
from collections.abc import Callable

import numpy as np

from memtrace.model.samples import NA, Column, map_distinct
from memtrace.model.text import CUT, CUT_FRAME, LABELS, SYMBOLIZED_STACKS, UNKNOWN, label
from memtrace.symbolize.lookup import BatchLookup
from memtrace.symbolize.objects import ObjectPlacement, placements_of
from memtrace.symbolize.resolve import AddressLookup


def comm(lookup: BatchLookup) -> Column:
    """The name of the thread."""
    return lookup.symbolizer.threads.column(lookup.samples["tid"], lookup.samples["time"])


def process_comm(lookup: BatchLookup) -> Column:
    """The name of the process, which is that of its main thread."""
    return lookup.symbolizer.threads.column(lookup.samples["pid"], lookup.samples["time"])


def cgroup(lookup: BatchLookup) -> Column:
    """The path of the task's cgroup."""
    return map_distinct(lookup.samples["cgroup_id"], lookup.symbolizer.cgroups.label)


def _functions(code: AddressLookup) -> Column:
    return code.functions[0]


def sym(lookup: BatchLookup) -> Column:
    """The function that holds the instruction."""
    for _, code in lookup.by_program("ip"):
        lookup.symbolizer.missing_symbols.note_code(code)
    return lookup.program_column("ip", _functions)


def sym_or_place(lookup: BatchLookup) -> Column:
    """The function or, if it has no symbol, the file and the offset of the instruction."""
    for _, code in lookup.by_program("ip"):
        lookup.symbolizer.missing_symbols.note_code(code)
    return lookup.program_column("ip", AddressLookup.places)


def symoff(lookup: BatchLookup) -> Column:
    """The offset of the instruction into its function."""
    return lookup.program_column("ip", lambda code: code.functions[1])


def dso(lookup: BatchLookup) -> Column:
    """The program or shared library that holds the instruction."""
    return lookup.program_column("ip", AddressLookup.shared_objects)


def mapping(lookup: BatchLookup) -> Column:
    """The name of the data's mapping."""
    return lookup.program_column(lookup.data, AddressLookup.mappings)


def in_bss(lookup: BatchLookup) -> Column:
    """Whether the data is in a .bss: anonymous memory that is shown under its binary's name."""
    return lookup.program_column(lookup.data, lambda data: data.in_bss.astype(np.uint64))


def map_start(lookup: BatchLookup) -> Column:
    """The start address of the data's mapping."""
    return lookup.program_column(lookup.data, lambda data: data.image.view.starts[data.positions])


def map_end(lookup: BatchLookup) -> Column:
    """The first address past the data's mapping."""
    return lookup.program_column(lookup.data, lambda data: data.image.view.ends[data.positions])


def map_time(lookup: BatchLookup) -> Column:
    """When the data's mapping was made, moved or last resized; 0 if that was before the run."""
    return lookup.column(lookup.data, lambda data: data.image.view.times[data.positions])


def _placement_column(lookup: BatchLookup, member: str) -> Column:
    index, objects = ObjectPlacement._fields.index(member), lookup.symbolizer.objects
    return lookup.column(lookup.data, lambda data: placements_of(objects, data)[:, index])


def object_name(lookup: BatchLookup) -> Column:
    """The name of the memory object that holds the data."""
    return _placement_column(lookup, "name")


def object_start(lookup: BatchLookup) -> Column:
    """What to subtract from the data's address to get its offset in the memory object."""
    return _placement_column(lookup, "start")


def object_is_shared(lookup: BatchLookup) -> Column:
    """Whether other processes can map the same pages of the memory object."""
    return _placement_column(lookup, "is_shared")


def data_sym(lookup: BatchLookup) -> Column:
    """The static variable that holds the data."""
    for _, data in lookup.by_program("addr"):
        lookup.symbolizer.missing_symbols.note_data(data)
    return lookup.program_column("addr", lambda data: data.variables[0])


def data_symoff(lookup: BatchLookup) -> Column:
    """The offset of the data into its static variable."""
    return lookup.program_column("addr", lambda data: data.variables[1])


def stack(lookup: BatchLookup) -> Column:
    """The call stack as function names, innermost first."""
    return lookup.program_column("frames", lambda frames: _named_stacks(lookup, frames, _functions))


def stack_with_places(lookup: BatchLookup) -> Column:
    """Like `stack`, with the file and the offset for each frame that has no symbol."""
    return lookup.program_column(
        "frames", lambda frames: _named_stacks(lookup, frames, AddressLookup.places)
    )


def _named_stacks(
    lookup: BatchLookup, frames: AddressLookup, name: Callable[[AddressLookup], Column]
) -> Column:
    code, depths, stack_of_row = lookup.call_sites(frames)
    lookup.symbolizer.missing_symbols.note_code(code)
    labels = np.where(code.values == CUT_FRAME, np.uint64(label(CUT)), name(code))
    names = (UNKNOWN if each == NA else LABELS[each] for each in labels.tolist())
    stacks = [
        SYMBOLIZED_STACKS.code(tuple(itertools.islice(names, depth)), evictable=True)
        if depth
        else NA
        for depth in depths
    ]
    return np.array(stacks, np.uint64)[stack_of_row]
