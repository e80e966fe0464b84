"""Which samples of a file are those of some processes and their descendants, or of some threads."""

from collections.abc import Iterable, Iterator

import numpy as np

from memtrace.model.records import Cgroup, Fork, Record
from memtrace.model.samples import NA, Column, Mask, Samples, groups
from memtrace.model.stream import Batch

_MAX_TURNS = 64  # kept for one id, which an endless pipe can reuse without limit


class _Holders:
    """Ids that are wanted, each for as long as a wanted task holds it."""

    def __init__(self, ids: Iterable[int]) -> None:
        # For each id, the times at which it became wanted, unwanted, wanted and so on.
        self._turns: dict[int, list[int]] = {id_: [0] for id_ in ids}
        # For the ids that the user gave, when each was first seen in use.
        self._first_seen = dict.fromkeys(self._turns, NA)

    def __contains__(self, id_: int) -> bool:
        return len(self._turns.get(id_, ())) % 2 == 1

    def see(self, id_: int, time: int) -> None:
        """Note that a task has the id."""
        if id_ in self._first_seen:
            self._first_seen[id_] = min(self._first_seen[id_], time)

    def see_samples(self, ids: Column, times: Column) -> None:
        """The same, for a batch."""
        for id_ in [id_ for id_, seen in self._first_seen.items() if seen == NA]:
            self.see(id_, int(times[ids == id_].min(initial=NA)))

    def give(self, id_: int, time: int, is_wanted: bool) -> None:
        """A new task has the id. Of an id that the user gave, the first holder is meant."""
        if self._first_seen.get(id_, 0) >= max(time, 1):
            self.see(id_, time)
        elif (id_ in self) != is_wanted:
            turns = self._turns.setdefault(id_, [])
            turns.append(max([time, *turns[-1:]]))
            if len(turns) > _MAX_TURNS:
                del turns[:2]

    def mask(self, ids: Column, times: Column) -> Mask:
        """The rows whose id was wanted at their time."""
        keep = np.zeros(len(ids), bool)
        for id_, rows in groups(ids) if self._turns else ():
            if id_ in self._turns:
                turns = np.array(self._turns[id_], np.uint64)
                keep[rows] = turns.searchsorted(times[rows], side="right") % 2 == 1
        return keep


class Family:
    """Follows a file's records in time order."""

    def __init__(self, pids: Iterable[int], tids: Iterable[int]) -> None:
        self._processes, self._threads = _Holders(pids), _Holders(tids)
        self._earlier_children: dict[int, list[int]] = {}  # of parents not known to be wanted

    def _adopt(self, record: Fork) -> None:
        """Take in a process that was there before the recording. Its parent's may come later."""
        self._earlier_children.setdefault(record.ppid, []).append(record.pid)
        parents = [record.ppid] if record.ppid in self._processes else []
        for parent in parents:
            for child in self._earlier_children.pop(parent, ()):
                self._processes.give(child, 0, is_wanted=True)
                parents.append(child)

    def _fork(self, record: Fork) -> None:
        is_process = record.pid == record.tid != record.ppid
        if not (record.time and record.copies_mappings):
            if is_process:
                self._adopt(record)
            return
        self._threads.give(record.tid, record.time, is_wanted=False)
        if is_process:
            self._processes.give(record.pid, record.time, record.ppid in self._processes)
        self._processes.see(record.ppid, record.time)

    def following(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Take in each batch as it passes."""
        for batch in batches:
            self._follow(batch.records, batch.samples)
            yield batch

    def _follow(self, records: list[Record], samples: Samples) -> None:
        self._processes.see_samples(samples.get("pid"), samples.get("time"))
        self._threads.see_samples(samples.get("tid"), samples.get("time"))
        for record in records:
            if isinstance(record, Fork):
                self._fork(record)
            elif record.time and not isinstance(record, Cgroup):
                # Time 0 proves nothing: /proc may have shown a task whose birth is recorded too.
                self._processes.see(record.pid, record.time)
                self._threads.see(record.tid, record.time)

    def mask(self, samples: Samples) -> Mask:
        """The rows to keep."""
        times = samples.get("time")
        of_process = self._processes.mask(samples.get("pid"), times)
        return of_process | self._threads.mask(samples.get("tid"), times)
