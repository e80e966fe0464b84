"""Finds the innermost frame in the program's own code, for the keys `app_sym` and `app_line`.

Each step of a sample's call path is expanded into its inlined frames, and frames of libraries are
passed over. The first of these that exists is the answer:

1. A frame of the user's binaries that debug information places in the user's sources.
2. A function of those binaries that has no debug information, and does not have a library's name.
3. The same two in installed binaries, as when the target is a program of the distribution.
4. The innermost frame that has a line, or else the sampled function.

Debug information is read only as far up each path as is needed. So that of the C library, which is
large and often installed, is not read for a sample in memcpy whose caller is known.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from memtrace.dwarf.debug_info import InlineFrame
from memtrace.dwarf.registry import DebugInfoRegistry
from memtrace.process.binary import Binary
from memtrace.symbolize.call_paths import CallPath, CodeLocation
from memtrace.symbolize.library_code import (
    BinaryOrigin,
    binary_origin,
    is_library_function,
    without_clone_suffix,
)

# Paths are searched together up to each of these depths, because a query has a high fixed cost.
_DEPTHS = (1, 4, 16, None)
# Where to look, in bytes from an instruction that has no line: first ahead, and then behind.
_NEIGHBORS = (*range(2, 34, 2), *range(-2, -34, -2))
# The C library calls main and each thread's function from these, which say nothing of a sample.
_THREAD_ENTRIES = ("start_thread", "__libc_start", "_start", "clone", "__clone", "__GI___clone")


class AppFrame(NamedTuple):
    """The frame that a sample is attributed to."""

    function: str  # empty if it has no name
    line: str | None  # "path:number"
    location: CodeLocation
    is_own: bool  # False if it is a library's, for lack of any better frame


def _origin(location: CodeLocation) -> BinaryOrigin:
    if location.binary:
        return binary_origin(location.binary.path)
    return BinaryOrigin.TOOLCHAIN if location.is_kernel else BinaryOrigin.OWN  # JIT code


def _own_frame(location: CodeLocation, frames: Iterable[InlineFrame]) -> AppFrame | None:
    for function, line, declared_in in frames:
        if line and not is_library_function(function, line.rpartition(":")[0]):
            return AppFrame(function, line, location, True)
        # The instruction has no line, or has that of a library's macro.
        if declared_in and not is_library_function(function, declared_in):
            return AppFrame(function, None, location, True)
    return None


def _neighbors(location: CodeLocation) -> list[CodeLocation]:
    """The places around a location that are in the same symbol, nearest following ones first."""
    assert location.binary
    addresses = [max(location.address + step, 0) for step in (0, *_NEIGHBORS)]
    own, *names = location.binary.symbols.find(np.array(addresses, np.uint64))[0].tolist()
    pairs = zip(addresses[1:], names, strict=True)
    return [location._replace(address=address) for address, name in pairs if name == own]


class AppFrameSearch:
    """One search of some call paths, which reads each of their locations at most once."""

    def __init__(self, registry: DebugInfoRegistry) -> None:
        self._registry = registry
        self._frames: dict[CodeLocation, tuple[InlineFrame, ...]] = {}
        self._own: dict[CodeLocation, AppFrame | None] = {}
        self._described: set[CodeLocation] = set()  # those whose inlined frames are known

    def _read_binary(self, binary: Binary, locations: list[CodeLocation]) -> None:
        if not (queries := self._registry.binary(binary)):
            return
        stacks = queries.frames([each.address for each in locations])
        for location, frames in zip(locations, stacks, strict=True):
            if frames:  # A symbol is better qualified than some of DWARF's names.
                name = without_clone_suffix(location.symbol) or frames[-1].function
                self._frames[location] = (*frames[:-1], frames[-1]._replace(function=name))
                self._described.add(location)
        # Split DWARF and folded templates have a line, but no frames.
        rest = [each for each in locations if each not in self._described]
        for location, line in zip(rest, queries.lines([e.address for e in rest]), strict=True):
            self._frames[location] = (InlineFrame(without_clone_suffix(location.symbol), line),)

    def _read(self, locations: Iterable[CodeLocation]) -> None:
        by_binary: dict[Binary | None, list[CodeLocation]] = defaultdict(list)
        for location in set(locations).difference(self._own):
            by_binary[location.binary].append(location)
        for binary, unread in by_binary.items():
            if binary:
                self._read_binary(binary, sorted(unread, key=lambda each: each.address))
            self._own.update((at, _own_frame(at, self._frames.get(at, ()))) for at in unread)

    def _by_symbol(self, path: CallPath) -> AppFrame | None:
        for location in path:
            if location not in self._described and not is_library_function(location.symbol):
                return AppFrame(without_clone_suffix(location.symbol), None, location, True)
        return None

    def _search(self, paths: dict[int, CallPath], origin: BinaryOrigin) -> dict[int, AppFrame]:
        """Apply rules 1 and 2 to the steps that are in binaries of one origin."""
        chosen = {at for path in paths.values() for at in path}
        chosen = {at for at in chosen if _origin(at) is origin}
        pending = {key: tuple(filter(chosen.__contains__, path)) for key, path in paths.items()}
        found = {}
        for depth in _DEPTHS:
            self._read(at for path in pending.values() for at in path[:depth])
            for key, path in list(pending.items()):
                if frame := next(filter(None, map(self._own.get, path[:depth])), None):
                    found[key] = frame
                    del pending[key]
        named = {key: self._by_symbol(path) for key, path in pending.items()}
        return found | {key: frame for key, frame in named.items() if frame}

    def _innermost_with_line(self, path: CallPath) -> AppFrame:
        for location in path:
            for function, line, _ in self._frames.get(location, ()):
                if line:
                    return AppFrame(function, line, location, False)
        return AppFrame(without_clone_suffix(path[0].symbol), None, path[0], False)

    def _with_nearby_lines(self, found: dict[int, AppFrame]) -> dict[int, AppFrame]:
        """Give each frame of a described function that has no line the nearest one in it.

        LLVM removes the line of an instruction that it has merged or hoisted, as it often does to
        the load of a list's next node. The instructions that use the value keep theirs.
        """
        neighbors = {
            frame: _neighbors(at)
            for frame in set(found.values())
            if not frame.line and (at := frame.location) in self._described
        }
        self._read(at for locations in neighbors.values() for at in locations)
        lined = {}
        for frame, locations in neighbors.items():
            nearby = filter(None, map(self._own.get, locations))
            lines = (each.line for each in nearby if each.function == frame.function and each.line)
            lined[frame] = frame._replace(line=next(lines, None))
        return {key: lined.get(frame, frame) for key, frame in found.items()}

    def find(self, paths: Sequence[CallPath]) -> list[AppFrame]:
        """The frame for each path."""
        pending, found = dict(enumerate(paths)), {}
        for origin in (BinaryOrigin.OWN, BinaryOrigin.INSTALLED):
            for key, frame in self._search(pending, origin).items():
                # A stripped function has nothing to show, but its callers must not stand for it.
                path = pending[key][: pending[key].index(frame.location)]
                if frame.function or frame.line or not path:
                    found[key] = frame
                    del pending[key]
                else:
                    pending[key] = path
        found = self._with_nearby_lines(found)
        for key, (first, *callers) in pending.items():
            inner = takewhile(lambda at: not at.symbol.startswith(_THREAD_ENTRIES), callers)
            pending[key] = (first, *inner)
        self._read(at for path in pending.values() for at in path)
        found |= {key: self._innermost_with_line(path) for key, path in pending.items()}
        return [found[key] for key in range(len(paths))]
