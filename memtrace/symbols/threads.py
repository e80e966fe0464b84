"""Thread names over time, for files; live, the kernel reads them with each sample."""

import bisect
from collections import deque
from operator import itemgetter

import numpy as np

from memtrace.model.records import Comm, Exit, Fork
from memtrace.model.samples import NA, Column, groups
from memtrace.model.text import label
from memtrace.symbols.spaces import AFTERLIFE_NS


class ThreadNames:
    """For each tid, its (time, label) pairs in time order."""

    def __init__(self) -> None:
        self._names: dict[int, list[tuple[int, int]]] = {0: [(0, label("swapper"))]}
        self._exits: deque[Exit] = deque()

    def _at(self, tid: int, time: int) -> int:
        names = self._names.get(tid, [(0, NA)])
        return names[max(bisect.bisect(names, time, key=itemgetter(0)) - 1, 0)][1]

    def follow(self, record: Comm | Fork | Exit) -> None:
        """Take in a change of a task."""
        if isinstance(record, Exit):
            if record.tid != record.pid:  # a leader's name is its process's, which may live on
                self._exits.append(record)
            return
        name = (
            label(record.name) if isinstance(record, Comm) else self._at(record.ptid, record.time)
        )
        if name != NA or record.time:
            names = self._names.setdefault(record.tid, [])
            bisect.insort(names, (record.time, name), key=itemgetter(0))

    def column(self, tids: Column, times: Column) -> Column:
        """The name of each thread at each time."""
        labels = np.full(len(tids), NA, np.uint64)
        for tid, rows in groups(tids):
            if names := self._names.get(tid):
                own = times[rows]
                span = (int(own.min()), int(own.max()))
                begin, end = (bisect.bisect(names, time, key=itemgetter(0)) for time in span)
                since, codes = np.array(names[max(begin - 1, 0) : max(end, 1)], np.uint64).T
                labels[rows] = codes[np.searchsorted(since[1:], own, side="right")]
        return labels

    def forget_before(self, time: int) -> None:
        """Drop the threads that were long gone by then."""
        while self._exits and self._exits[0].time < time - AFTERLIFE_NS:
            gone = self._exits.popleft()
            if self._names.get(gone.tid, [(NA, NA)])[-1][0] <= gone.time:
                del self._names[gone.tid]
