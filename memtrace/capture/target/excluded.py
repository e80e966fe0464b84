"""Finds the processes that create many mappings but that --comm or --cgroup excludes.

Any process can join such a target by changing its name or its cgroup, so the mmap records of all
processes are tracked. But tracking a process that calls mmap constantly would take much of a CPU.
Its records are therefore ignored, and its mappings are read from /proc if it does join.
"""

import contextlib
import os
import time
from collections.abc import Iterable
from pathlib import Path, PurePath

import numpy as np
from numpy.typing import NDArray

from memtrace.kernel.proc import cgroups, tasks
from memtrace.model.fields import COMM_LENGTH
from memtrace.model.query import Target

_MANY_MAPPINGS = 100  # in one read of the rings
_RECHECK_SECONDS = 0.5


class ExcludedProcesses:
    """Maintains `pids`, the processes whose mmap records are ignored."""

    def __init__(self, target: Target) -> None:
        self._comms = {os.fsencode(name)[:COMM_LENGTH] for name in target.comms}
        self._cgroup = cgroups.relative(target.cgroup) if target.cgroup else None
        self._checked: dict[int, float] = {}
        self.pids: set[int] = set()

    def _has_no_target_comm(self, folders: list[Path]) -> bool:
        names = ((folder / "comm").read_bytes()[:-1] for folder in folders)
        return bool(self._comms) and self._comms.isdisjoint(names)

    def _is_outside_cgroup(self, folder: Path) -> bool:
        if not self._cgroup:
            return False
        path = os.fsdecode((folder / "cgroup").read_bytes()).rpartition("0::")[2][:-1]
        return not PurePath(path).is_relative_to(self._cgroup)

    def _is_excluded(self, pid: int) -> bool:
        """Whether no thread of the process is in the target. False if that cannot be told."""
        folders = [Path(f"/proc/{pid}/task/{tid}") for tid in tasks.threads(pid)]
        with contextlib.suppress(OSError):
            if folders:
                return self._has_no_target_comm(folders) or all(
                    map(self._is_outside_cgroup, folders)
                )
        return False

    def update(self, mapping_pids: NDArray[np.uint32], changed: Iterable[int]) -> set[int]:
        """Re-examine processes, and return those that are no longer ignored.

        `mapping_pids` has the pid of each new mmap record. `changed` has the pids that were renamed
        or that now belong to a new process.
        """
        now = time.monotonic()
        self._checked = {p: at for p, at in self._checked.items() if at > now - _RECHECK_SECONDS}
        pids, counts = np.unique(mapping_pids, return_counts=True)
        busy = set(pids[counts >= _MANY_MAPPINGS].tolist())
        due = (busy | self.pids) - self._checked.keys() | self.pids.intersection(changed)
        self._checked |= dict.fromkeys(due, now)
        excluded = set(filter(self._is_excluded, due))
        no_longer_ignored = self.pids & due - excluded
        self.pids = self.pids - no_longer_ignored | excluded
        return no_longer_ignored
