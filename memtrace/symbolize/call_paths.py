"""The instruction of each sample and the calls that led to it, as places in binaries.

Unlike a stack of addresses, such a path is the same in every process that runs the same code, and
it stays meaningful after the process has gone. `dwarf.app_frames` searches it for the user's line.
"""

from typing import NamedTuple

import numpy as np

from memtrace.model.groupby import GroupBy
from memtrace.model.samples import NA, Column, Index
from memtrace.model.text import LABELS
from memtrace.process.binary import Binary
from memtrace.symbolize.lookup import BatchLookup
from memtrace.symbolize.resolve import AddressLookup


class CodeLocation(NamedTuple):
    """One instruction."""

    binary: Binary | None  # None for the kernel, JIT code and unmapped addresses
    address: int  # at link time, if there is a binary
    symbol: str  # empty if it has none
    is_kernel: bool


CallPath = tuple[CodeLocation, ...]  # innermost first


def _locations(code: AddressLookup, back: Column | int = 0) -> tuple[list[CodeLocation], Index]:
    """The distinct locations of some addresses, each moved `back`, and the one for each row."""
    addresses, symbols = code.values - np.asarray(back, np.uint64), code.functions[0]
    binaries: list[Binary | None] = [None]
    binary_of_row = np.zeros(len(addresses), np.uint64)
    for group in code.code:
        if group.origin.binary and group.bias is not None:
            binary_of_row[group.rows] = len(binaries)
            binaries.append(group.origin.binary)
            addresses[group.rows] -= np.uint64(group.bias)
    distinct = GroupBy(binary_of_row, addresses, symbols, code.values >> np.uint64(63))
    keys = zip(*(key.tolist() for key in distinct.keys), strict=True)
    locations = [
        CodeLocation(binaries[binary], address, "" if name == NA else LABELS[name], bool(is_kernel))
        for binary, address, name, is_kernel in keys
    ]
    return locations, distinct.ids


def _stacks(lookup: BatchLookup, frames: AddressLookup) -> tuple[list[CallPath], Index]:
    code, depths, stack_of_row = lookup.call_sites(frames)
    locations, ids = _locations(code) if len(code.values) else ([], np.zeros(0, np.intp))
    flat, ends = [locations[at] for at in ids.tolist()], np.cumsum(depths).tolist()
    stacks = [tuple(flat[end - depth : end]) for end, depth in zip(ends, depths, strict=True)]
    return stacks, stack_of_row


def _joined(sampled: CodeLocation, stack: CallPath) -> CallPath:
    """A stack starts where the interrupt arrived, which can be a little past the sampled access."""
    starts_there = bool(stack) and stack[0].is_kernel == sampled.is_kernel
    return (sampled, *stack[starts_there:])


def call_paths(lookup: BatchLookup, is_after_access: Column) -> tuple[list[CallPath], Index]:
    """The distinct paths of a batch, and the one for each row. With no stacks, each has one step.

    `is_after_access` is 1 in the rows whose ip is that of the instruction after the access.
    """
    paths: list[CallPath] = []
    path_of_row = np.zeros(len(lookup.samples), np.intp)
    stack_lookups = lookup.by_program("frames") if "frames" in lookup.samples else []
    for at, (rows, code) in enumerate(lookup.by_program("ip")):
        sampled, ids = _locations(code, is_after_access[rows])
        if stack_lookups:
            stacks, stack_of_row = _stacks(lookup, stack_lookups[at][1])
            pairs = GroupBy(ids.astype(np.uint64), stack_of_row.astype(np.uint64))
            path_of_row[rows] = len(paths) + pairs.ids
            keys = zip(*(key.tolist() for key in pairs.keys), strict=True)
            paths += [_joined(sampled[location], stacks[stack]) for location, stack in keys]
        else:
            path_of_row[rows] = len(paths) + ids
            paths += [(location,) for location in sampled]
    return paths, path_of_row
