"""Synthesizes records that the kernel does not send, once samples turn out to need them."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from memtrace.kernel.proc import cgroups
from memtrace.model.groupby import groups
from memtrace.model.perf.records import Cgroup, Mmap, Record
from memtrace.model.samples import NA, Samples
from memtrace.process.cgroups import CgroupPaths
from memtrace.process.spaces import AddressSpaces
from memtrace.symbolize.symbolizer import Symbolizer

_REREAD_SECONDS = 0.5


def _initial_heaps(samples: Samples, spaces: AddressSpaces) -> Iterator[Record]:
    """The kernel's record of a program's first brk() says //anon. Add one that says [heap]."""
    for pid, image, rows in spaces.by_image(samples) if "heap_start" in samples else ():
        start = samples["heap_start"][rows][-1]
        heaps = [
            image.view.mappings[at].record for at in np.flatnonzero(image.view.starts[:-2] == start)
        ]
        if heaps and heaps[0].path == "//anon":
            since = max(heaps[0].time, image.start_time)
            if not any(heap.time <= since for heap in heaps[1:]):
                yield replace(heaps[0], time=since, pid=pid, tid=pid, path="[heap]")


class MissingRecords:
    """Finds the missing records of a run. `snapshot(pid, time)` reads a process from /proc."""

    def __init__(self, snapshot: Callable[[int, int], list[Record]], names_cgroups: bool) -> None:
        self._snapshot = snapshot
        self._unknown_cgroups: set[int] = set()  # those that the last search did not find
        # A cgroup can have been removed by the time that its first sample is read.
        self._cgroups_at_start = cgroups.paths_by_id() if names_cgroups else {}
        self._last_read: dict[int, float] = {}

    def _existing_cgroups(self, samples: Samples, known: CgroupPaths) -> list[Record]:
        """A cgroup that was created before the run has no record, so look for its id in /sys."""
        ids = {
            cgroup_id for cgroup_id, _ in groups(samples.get("cgroup_id")) if cgroup_id not in known
        }
        ids -= {NA}
        paths = self._cgroups_at_start
        if not ids - self._unknown_cgroups <= paths.keys():
            paths = paths | cgroups.paths_by_id()
            self._unknown_cgroups = ids - paths.keys()
        return [Cgroup(0, cgroup_id, paths[cgroup_id]) for cgroup_id in ids if cgroup_id in paths]

    def _unreported_mappings(self, samples: Samples, spaces: AddressSpaces) -> Iterator[Record]:
        """Look in /proc for the addresses that lie in no known mapping.

        That happens after lost records, and after an mremap() that could not be traced. A mapping
        is dated by the first sample that hit it.
        """
        now = time.monotonic()
        self._last_read = {
            pid: at for pid, at in self._last_read.items() if at > now - _REREAD_SECONDS
        }
        column = next((name for name in ("small_page", "addr", "ip") if name in samples), None)
        if not (column and "pid" in samples and "time" in samples):
            return
        unmapped = samples.take(spaces.uncovered(samples, column) & (samples[column] >> 63 == 0))
        for pid, rows in groups(unmapped["pid"]):
            if pid not in self._last_read:
                self._last_read[pid] = now
                order = np.argsort(unmapped[column][rows])
                addresses, times = unmapped[column][rows][order], unmapped["time"][rows][order]
                for record in self._snapshot(pid, 0):
                    if isinstance(record, Mmap):
                        bounds = np.array([record.start, record.start + record.length], np.uint64)
                        if len(hits := times[slice(*np.searchsorted(addresses, bounds))]):
                            yield replace(record, time=int(hits.min()))

    def find(self, samples: Samples, symbolizer: Symbolizer) -> list[Record]:
        """The records that `samples` need and that the symbolizer has not had."""
        spaces = symbolizer.spaces
        mappings = (*self._unreported_mappings(samples, spaces), *_initial_heaps(samples, spaces))
        return [*self._existing_cgroups(samples, symbolizer.cgroups), *mappings]
