"""The providers of the named fields. The field table refers to each by its name."""

import itertools
from collections.abc import Callable

import numpy as np

from memtrace.model.samples import NA, Column, map_distinct
from memtrace.model.text import CALLS, CUT, CUT_FRAME, LABELS, UNKNOWN, label
from memtrace.symbols.namer import Lookup
from memtrace.symbols.objects import Placing, placings_of
from memtrace.symbols.resolve import Addresses


def comm(lookup: Lookup) -> Column:
    """The thread's name."""
    return lookup.namer.threads.column(lookup.samples["tid"], lookup.samples["time"])


def process_comm(lookup: Lookup) -> Column:
    """The name of the process's first thread."""
    return lookup.namer.threads.column(lookup.samples["pid"], lookup.samples["time"])


def cgroup(lookup: Lookup) -> Column:
    """The cgroup's path."""
    return map_distinct(lookup.samples["cgroup_id"], lookup.namer.cgroups.label)


def _functions(code: Addresses) -> Column:
    return code.functions[0]


def sym(lookup: Lookup) -> Column:
    """The function."""
    for _, code in lookup.by_program("ip"):
        lookup.namer.gaps.note_code(code)
    return lookup.program_column("ip", _functions)


def sym_or_place(lookup: Lookup) -> Column:
    """The function or, where it has no name, the file and the offset."""
    for _, code in lookup.by_program("ip"):
        lookup.namer.gaps.note_code(code)
    return lookup.program_column("ip", Addresses.places)


def symoff(lookup: Lookup) -> Column:
    """The offset in the function."""
    return lookup.program_column("ip", lambda code: code.functions[1])


def dso(lookup: Lookup) -> Column:
    """The file that holds the code."""
    return lookup.program_column("ip", Addresses.shared_objects)


def mapping(lookup: Lookup) -> Column:
    """The name of the data's mapping."""
    return lookup.program_column(lookup.data, Addresses.mappings)


def in_bss(lookup: Lookup) -> Column:
    """Whether the data is anonymous memory, though it has a binary's name."""
    return lookup.program_column(lookup.data, lambda data: data.in_bss.astype(np.uint64))


def map_start(lookup: Lookup) -> Column:
    """Where the data's mapping starts."""
    return lookup.program_column(lookup.data, lambda data: data.image.view.starts[data.positions])


def map_end(lookup: Lookup) -> Column:
    """The first address after the data's mapping."""
    return lookup.program_column(lookup.data, lambda data: data.image.view.ends[data.positions])


def map_time(lookup: Lookup) -> Column:
    """When the data's mapping was made, or last grew; 0 if that was before the run."""
    return lookup.column(lookup.data, lambda data: data.image.view.times[data.positions])


def _placement_column(lookup: Lookup, member: str) -> Column:
    index, objects = Placing._fields.index(member), lookup.namer.objects
    return lookup.column(lookup.data, lambda data: placings_of(objects, data)[:, index])


def object_name(lookup: Lookup) -> Column:
    """The name of the memory object that holds the data."""
    return _placement_column(lookup, "name")


def object_start(lookup: Lookup) -> Column:
    """What to subtract from the data's address to get its offset in the memory object."""
    return _placement_column(lookup, "start")


def object_is_shared(lookup: Lookup) -> Column:
    """Whether other processes can map the same pages of the memory object."""
    return _placement_column(lookup, "is_shared")


def data_sym(lookup: Lookup) -> Column:
    """The variable."""
    for _, data in lookup.by_program("addr"):
        lookup.namer.gaps.note_data(data)
    return lookup.program_column("addr", lambda data: data.variables[0])


def data_symoff(lookup: Lookup) -> Column:
    """The offset in the variable."""
    return lookup.program_column("addr", lambda data: data.variables[1])


def stack(lookup: Lookup) -> Column:
    """The function and its callers."""
    return lookup.program_column("frames", lambda frames: _named_stacks(lookup, frames, _functions))


def stack_with_places(lookup: Lookup) -> Column:
    """The same, with the file and the offset for each that has no name."""
    return lookup.program_column(
        "frames", lambda frames: _named_stacks(lookup, frames, Addresses.places)
    )


def _named_stacks(lookup: Lookup, frames: Addresses, name: Callable[[Addresses], Column]) -> Column:
    code, depths, stack_of_row = lookup.call_sites(frames)
    lookup.namer.gaps.note_code(code)
    labels = np.where(code.values == CUT_FRAME, np.uint64(label(CUT)), name(code))
    names = (UNKNOWN if each == NA else LABELS[each] for each in labels.tolist())
    stacks = [
        CALLS.code(tuple(itertools.islice(names, depth)), passing=True) if depth else NA
        for depth in depths
    ]
    return np.array(stacks, np.uint64)[stack_of_row]
