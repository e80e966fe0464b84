"""The symbols of a process's JIT code, from its perf map and its jitdump file.

A forked child runs the code that its parent had compiled, so a look-up falls back on the files of
the process's ancestors. `registry.py` finds the files, in a live run or for a recording.
"""

from __future__ import annotations

import contextlib
import os
import stat
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from memtrace.files.untrusted import File, OpenDirectory, open_regular
from memtrace.kernel.proc import tasks
from memtrace.model.perf.records import Mmap
from memtrace.model.samples import NA, Column, Mask
from memtrace.process import procfs

if TYPE_CHECKING:
    from memtrace.symbolize.jit.code_index import JitCodeIndex
    from memtrace.symbolize.jit.jitdump import JitDump
    from memtrace.symbolize.jit.perf_map import PerfMap

MAX_ANCESTORS = 8
# A map this much older than the process is from an earlier holder of its pid.
_STALE_NS = 50_000_000


def map_path(pid: int) -> str:
    """The path of a process's perf map, given its pid in its own namespace."""
    return f"/tmp/perf-{pid}.map"


class PerfMapFile:
    """Tracks the file of a perf map, which may appear late, grow, or be rewritten or replaced.

    If a file is found but not used, `refusal` says why.
    """

    def __init__(
        self, candidates: list[tuple[str, str]], owner: int | None, start_time: int
    ) -> None:
        """`candidates` are (path, root) pairs to try. `owner` is the process's uid, if known."""
        self.file: File | None = None
        self.refusal = ""
        self._candidates, self._owner, self._born = candidates, owner, start_time
        self._folder: OpenDirectory | None = None

    @classmethod
    def of_running(
        cls, process: procfs.ProcessInfo, held_root: OpenDirectory | None = None
    ) -> PerfMapFile:
        """The perf map of a running process.

        Its /tmp is kept open, because the map may be written just before its container goes away.
        `held_root` replaces the root folder of a process that has just exited.
        """
        path, root = map_path(process.namespace_pid), f"{tasks.folder(process.pid)}/root"
        found = cls([(path, root), (map_path(process.pid), "/")], process.uid, process.start_time)
        for each in (root, held_root.path) if held_root else (root,):
            with contextlib.suppress(OSError):
                found._folder = OpenDirectory("/tmp", each)
                found._candidates.insert(1, (os.path.basename(path), found._folder.path))
                break
        return found

    @cached_property
    def _map(self) -> PerfMap:
        from memtrace.symbolize.jit.perf_map import PerfMap

        return PerfMap()

    def _is_trusted(self, status: os.stat_result) -> bool:
        """Check the file's owner: anybody can create that name in /tmp, or link it to a secret."""
        if self._owner is None:
            is_readable = bool(status.st_mode & stat.S_IROTH) or status.st_uid == os.getuid()
            return is_readable and status.st_nlink == 1
        return status.st_uid in (self._owner, 0) and status.st_nlink == 1

    def reopen(self, wall_offset: int | None) -> None:
        """Open the file that is there now. If there is none, the one from before stays open."""
        for path, root in self._candidates:
            if not (file := open_regular(path, root, links=False)):
                continue
            if not self._is_trusted(file.status):
                self.refusal = "may not be the process's own, by its owner, mode or links"
            elif wall_offset and file.status.st_mtime_ns + wall_offset < self._born - _STALE_NS:
                self.refusal = "is older than the process"
            else:
                file.check_privacy(path, root)
                self.file, self.refusal = file, ""
                return

    def read(self, wall_offset: int | None, now: int | None) -> PerfMap | None:
        """Read any new entries, and return the map. `now` is None for a recording."""
        if now is not None or not self.file:
            self.reopen(wall_offset)
        if not self.file:
            return None
        self._map.update(self.file, wall_offset, now)
        if self._map.is_too_large:
            self.refusal = "is too large"
            return None
        return self._map


class JitSymbols:
    """The symbols of one process image's JIT code. Subclasses find the files."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.parent: JitSymbols | None = None
        self.forked = 0  # the time of the fork, as of which the parent's entries apply
        self.is_parent_followed = False  # whether the fork had a record, or was inferred from /proc
        self.map_file: PerfMapFile | None = None
        self.dump: JitDump | None = None

    def add_mapping(self, record: Mmap) -> None:
        """Note an executable mapping, which may be that of a jitdump file."""
        raise NotImplementedError

    def perf_map(self, sampled: int) -> PerfMap | None:
        """The process's own perf map, up to date. `sampled` is the time of any of its samples."""
        raise NotImplementedError

    def lineage(self) -> list[JitSymbols]:
        """This process, followed by the ancestors that it inherited JIT code from."""
        found = [self]
        while found[-1].parent and len(found) <= MAX_ANCESTORS:
            found.append(found[-1].parent)
        return found

    def listings(self, sampled: int) -> list[JitCodeIndex]:
        """The process's own files, up to date. A jitdump file comes first, as it has times."""
        perf_map = self.perf_map(sampled)
        if self.dump:
            self.dump.update()
        return [each for each in (self.dump, perf_map) if each and not each.is_too_large]

    def find(
        self, addresses: Column, first: Column, last: Column, inherited: Mask
    ) -> tuple[Column, Column]:
        """The label of the code at each address, and the offset into it.

        `inherited` marks the addresses in mappings that the process may have from its parent. Only
        those are also looked up in the ancestors' files, as of the time of the fork.
        """
        labels, offsets = np.full((2, len(addresses)), NA, np.uint64)
        sampled, is_eligible = int(last.max()), np.ones(len(addresses), bool)
        jit: JitSymbols | None = self
        for _ in range(MAX_ANCESTORS + 1):
            if not jit:
                break
            for listing in jit.listings(sampled):
                if len(rows := np.flatnonzero(is_eligible & (labels == NA))):
                    found = listing.find(addresses[rows], first[rows], last[rows])
                    labels[rows], offsets[rows] = found
            is_eligible, first = inherited, np.full_like(first, jit.forked)
            last = first if jit.forked else last
            jit = jit.parent
        return labels, offsets
