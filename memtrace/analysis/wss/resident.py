"""The resident size of the sampled processes, from smaps, with shared objects counted once."""

import bisect
from collections import Counter
from collections.abc import Iterable

from memtrace.model.program.residence import SmapsEntry, SmapsSnapshot

_NEAR_PEAK = 0.95  # A newer snapshot is preferred to the largest one if it has this much of it.


def _total(entries: Iterable[tuple[int, SmapsEntry]]) -> int:
    """Sum (pid, mapping) pairs.

    smaps does not say which pages of a shared object each process has. Together they have at least
    the sum of their PSS, and at least the RSS of any one of them, so the larger bound is used.
    """
    private = 0
    shared: Counter[object] = Counter()
    rss_by_process: Counter[tuple[object, int]] = Counter()
    for pid, entry in entries:
        if entry.shared_file:
            shared[entry.shared_file] += entry.pss
            rss_by_process[entry.shared_file, pid] += entry.resident
        else:
            private += entry.resident
    for (file, _), resident in rss_by_process.items():
        shared[file] = max(shared[file], resident)
    return private + sum(shared.values())


class ResidentSizes:
    """One smaps snapshot of each process: the latest that was near the process's peak."""

    def __init__(self) -> None:
        self.snapshots: dict[int, SmapsSnapshot] = {}
        self._peaks: Counter[int] = Counter()

    def add(self, pid: int, snapshot: SmapsSnapshot) -> None:
        """Offer a newer snapshot. That of an exited process is empty, and is ignored."""
        size = sum(entry.resident for entry in snapshot.areas)
        if size and size >= _NEAR_PEAK * self._peaks[pid]:
            self.snapshots[pid], self._peaks[pid] = snapshot, max(size, self._peaks[pid])

    def _entries(self, pids: Iterable[int]) -> list[tuple[int, SmapsEntry]]:
        snapshots = self.snapshots
        return [(pid, entry) for pid in pids if pid in snapshots for entry in snapshots[pid].areas]

    def total(self) -> int:
        """The resident bytes of all the processes that were read."""
        return _total(self._entries(self.snapshots))

    def within(self, ranges: list[tuple[int, int, int]]) -> int | None:
        """The resident bytes of the one mapping or shared object at these (pid, start, end).

        It is None if that was not read, or if the kernel has merged the mapping with a neighbour
        so that its own part cannot be told.
        """
        found = {
            (pid, entry)
            for pid, start, end in ranges
            for _, entry in self._entries([pid])
            if entry.start < end and start < entry.end
        }
        if files := {entry.shared_file for _, entry in found} - {None}:
            everywhere = self._entries(self.snapshots)
            return _total((pid, entry) for pid, entry in everywhere if entry.shared_file in files)
        size = max(end for _, _, end in ranges) - min(start for _, start, _ in ranges)
        return _total(found) if found and _total(found) <= size else None

    def last_seen(self, pid: int, start: int, end: int) -> int:
        """When a snapshot showed this whole range as mapped, or 0 if none did."""
        snapshot = self.snapshots.get(pid, SmapsSnapshot(0, []))
        at = bisect.bisect(snapshot.areas, start, key=lambda entry: entry.start)
        return snapshot.time if at and end <= snapshot.areas[at - 1].end else 0
