"""The name (comm) of each thread over time, from the records of a recording.

A live run does not need this, because its BPF program reads the name with each sample.
"""

import bisect
from collections import deque
from operator import itemgetter

import numpy as np

from memtrace.model.groupby import groups
from memtrace.model.perf.records import Comm, Exit, Fork
from memtrace.model.samples import NA, Column
from memtrace.model.text import intern_evictable
from memtrace.process.spaces import EXIT_GRACE_NS

_TIME = itemgetter(0)


class ThreadNames:
    """A new thread has the name of the one that created it, until a comm record changes that."""

    def __init__(self) -> None:
        # For each tid, its (time, name) pairs in time order. A name is None if it is unknown.
        self._names: dict[int, list[tuple[int, str | None]]] = {0: [(0, "swapper")]}
        self._renamed: set[int] = set()  # the tids that have more than one pair
        self._running: dict[int, set[int]] = {}  # the tids of each pid
        self._exits: deque[tuple[int, int]] = deque()  # (time, tid), pending eviction

    def _name_at(self, tid: int, time: int) -> str | None:
        names = self._names.get(tid, [(0, None)])
        return names[max(bisect.bisect(names, time, key=_TIME) - 1, 0)][1]

    def follow(self, record: Comm | Fork | Exit) -> None:
        """Apply a task's fork, change of name or exit."""
        running = self._running.setdefault(record.pid, set())
        if isinstance(record, Exit):
            running.discard(record.tid)
            if record.tid != record.pid:
                self._exits.append((record.time, record.tid))
            if not running:  # The leader's name is the process's, so it outlives the leader.
                self._exits.append((record.time, record.pid))
                del self._running[record.pid]
            return
        running.add(record.tid)
        name = record.name if isinstance(record, Comm) else self._name_at(record.ptid, record.time)
        if name is not None or record.time:
            names = self._names.setdefault(record.tid, [])
            bisect.insort(names, (record.time, name), key=_TIME)
            if len(names) > 1:
                self._renamed.add(record.tid)

    def column(self, tids: Column, times: Column) -> Column:
        """The label of each thread's name at each time."""
        labels = np.full(len(tids), NA, np.uint64)
        for tid, rows in groups(tids):
            if names := self._names.get(tid):
                sampled = times[rows]
                span = (int(sampled.min()), int(sampled.max()))
                begin, end = (bisect.bisect(names, time, key=_TIME) for time in span)
                pairs = [
                    (time, NA if name is None else intern_evictable(name))
                    for time, name in names[max(begin - 1, 0) : max(end, 1)]
                ]
                since, codes = np.array(pairs, np.uint64).T
                labels[rows] = codes[np.searchsorted(since[1:], sampled, side="right")]
        return labels

    def evict_before(self, time: int) -> None:
        """Evict the threads that exited well before `time`, and the names replaced by then."""
        cutoff = time - EXIT_GRACE_NS
        while self._exits and self._exits[0][0] < cutoff:
            exited, tid = self._exits.popleft()
            is_reused = tid not in self._names or self._names[tid][-1][0] > exited
            if not is_reused and tid not in self._running:
                del self._names[tid]
        for tid in list(self._renamed):
            names = self._names.get(tid, [])
            del names[: max(bisect.bisect(names, cutoff, key=_TIME) - 1, 0)]
            if len(names) <= 1:
                self._renamed.remove(tid)
