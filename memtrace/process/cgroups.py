"""The path of each cgroup id, from perf's cgroup records."""

from collections import OrderedDict

from memtrace.kernel.proc import cgroups
from memtrace.model.perf.records import Cgroup
from memtrace.model.samples import NA
from memtrace.model.text import intern_evictable
from memtrace.process.sweep import StaleKeySweep

MAX_CGROUPS = 100_000  # past this, the least recently used path is evicted


class CgroupPaths:
    """The removal of a cgroup has no record, so a live run checks which ones still exist."""

    def __init__(self, is_live: bool) -> None:
        self._paths: OrderedDict[int, str] = OrderedDict()
        self._sweep = StaleKeySweep(lambda _: cgroups.paths_by_id()) if is_live else None

    def __contains__(self, cgroup_id: int) -> bool:
        return cgroup_id in self._paths

    def add(self, record: Cgroup) -> None:
        """Remember the path of a cgroup."""
        self._paths[record.id] = record.path
        if len(self._paths) > MAX_CGROUPS:
            self._paths.popitem(last=False)

    def label(self, cgroup_id: int) -> int:
        """The label of a cgroup's path, or NA if it is unknown."""
        if cgroup_id not in self._paths:
            return NA
        self._paths.move_to_end(cgroup_id)
        if self._sweep:  # It may exist outside the part of the hierarchy that is mounted here.
            self._sweep.unmark(cgroup_id)
        return intern_evictable(self._paths[cgroup_id])

    def evict_before(self, time: int) -> None:
        """Evict the cgroups that were removed before `time`."""
        for cgroup_id in self._sweep.stale(self._paths, time) if self._sweep else ():
            del self._paths[cgroup_id]
