"""The provider of `source_stack`, which expands each step of a call path into its source frames.

Debug information is read for the program and its libraries, but not for the toolchain's. That of
the C library is often installed, takes seconds to read, and holds none of the user's lines.
"""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from memtrace.dwarf.debug_info import InlineFrame
from memtrace.dwarf.providers import sampled_paths
from memtrace.dwarf.registry import DebugInfoRegistry
from memtrace.model.program.source_stacks import SOURCE_STACKS, SourceFrame, SourceStack, split_line
from memtrace.model.samples import Column
from memtrace.model.text import CUT, CUT_FRAME, KERNEL, UNKNOWN
from memtrace.process.binary import Binary
from memtrace.symbolize.call_paths import CodeLocation
from memtrace.symbolize.library_code import (
    BinaryOrigin,
    binary_origin,
    is_library_function,
    without_clone_suffix,
)
from memtrace.symbolize.lookup import BatchLookup


def _name(location: CodeLocation) -> str:
    """The function or, if it has no symbol, its binary in brackets, as in perf's flame graphs."""
    if location.symbol:
        return without_clone_suffix(location.symbol)
    if location.binary:
        return f"[{os.path.basename(location.binary.path).strip('[]')}]"
    if location.address == CUT_FRAME:
        return CUT
    return KERNEL if location.is_kernel else UNKNOWN


def _is_toolchain(binary: Binary) -> bool:
    return binary_origin(binary.path) is BinaryOrigin.TOOLCHAIN


def _expanded(location: CodeLocation, frames: Sequence[InlineFrame]) -> Iterator[SourceFrame]:
    """The frames of one instruction. The outermost is named by its symbol, which is qualified."""
    is_jit_code = bool(location.symbol) and not location.is_kernel
    may_be_app = not _is_toolchain(location.binary) if location.binary else is_jit_code
    for depth, frame in enumerate(frames, 1):
        is_inlined, (file, line) = depth < len(frames), split_line(frame.line)
        name = frame.function if is_inlined or not location.symbol else ""
        name = name or (UNKNOWN if is_inlined else _name(location))
        is_app = may_be_app and not is_library_function(name, file or frame.declared_in)
        yield SourceFrame(name, file or frame.declared_in, line, is_app, is_inlined)


def _describe(
    registry: DebugInfoRegistry, locations: set[CodeLocation]
) -> dict[CodeLocation, SourceStack]:
    by_binary: dict[Binary, list[CodeLocation]] = defaultdict(list)
    for location in sorted(locations, key=lambda each: each.address):
        if location.binary and not _is_toolchain(location.binary):
            by_binary[location.binary].append(location)
    frames: dict[CodeLocation, Sequence[InlineFrame]] = {
        at: [InlineFrame("", None)] for at in locations
    }
    for binary, own in by_binary.items():
        if queries := registry.binary(binary):
            addresses = [location.address for location in own]
            answers = zip(own, queries.frames(addresses), queries.lines(addresses), strict=True)
            # Split DWARF and folded templates have a line, but no frames.
            frames |= {at: inlined or [InlineFrame("", line)] for at, inlined, line in answers}
    return {location: tuple(_expanded(location, each)) for location, each in frames.items()}


def source_stack(lookup: BatchLookup) -> Column:
    """Each sample's frames. Without call stacks, they are those of the sampled instruction."""
    paths, path_of_row = sampled_paths(lookup)
    frames = _describe(
        DebugInfoRegistry.of(lookup.symbolizer), {at for path in paths for at in path}
    )
    stacks = (tuple(frame for location in path for frame in frames[location]) for path in paths)
    codes = [SOURCE_STACKS.code(stack, evictable=True) for stack in stacks]
    return np.array(codes, np.uint64)[path_of_row]
