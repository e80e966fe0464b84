"""Selects the samples of a recording for -p and -t: processes with their descendants, or threads.

The kernel reuses pids, so an id alone does not identify a task. The filter follows the fork
records, and keeps for each id the spans of time in which a selected task held it.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from memtrace.model.groupby import groups
from memtrace.model.perf.records import Cgroup, Fork, Record
from memtrace.model.samples import NA, Column, Mask, Samples
from memtrace.model.stream import Batch

_MAX_TOGGLES = 64  # kept for one id, which an endless pipe can reuse without limit


class _SelectedIds:
    """A set of pids or tids, each of which is selected only while a selected task holds it."""

    def __init__(self, ids: Iterable[int]) -> None:
        # For each id, the times at which it became selected, unselected, selected and so on.
        self._toggles: dict[int, list[int]] = {task_id: [0] for task_id in ids}
        # For the ids that the user gave, when each was first seen in use.
        self._first_seen = dict.fromkeys(self._toggles, NA)

    def __contains__(self, task_id: int) -> bool:
        return len(self._toggles.get(task_id, ())) % 2 == 1

    def note_use(self, task_id: int, time: int) -> None:
        """Note that some task had this id at `time`."""
        if task_id in self._first_seen:
            self._first_seen[task_id] = min(self._first_seen[task_id], time)

    def note_samples(self, ids: Column, times: Column) -> None:
        """Call `note_use` for the first sample of each id that the user gave."""
        for task_id in [task_id for task_id, seen in self._first_seen.items() if seen == NA]:
            self.note_use(task_id, int(times[ids == task_id].min(initial=NA)))

    def assign(self, task_id: int, time: int, is_selected: bool) -> None:
        """Note that a new task got this id. An id that the user gave means its first holder."""
        if self._first_seen.get(task_id, 0) >= max(time, 1):
            self.note_use(task_id, time)
        elif (task_id in self) != is_selected:
            toggles = self._toggles.setdefault(task_id, [])
            toggles.append(max([time, *toggles[-1:]]))
            if len(toggles) > _MAX_TOGGLES:
                del toggles[:2]

    def mask(self, ids: Column, times: Column) -> Mask:
        """The rows whose id was selected at their time."""
        keep = np.zeros(len(ids), bool)
        for task_id, rows in groups(ids) if self._toggles else ():
            if task_id in self._toggles:
                toggles = np.array(self._toggles[task_id], np.uint64)
                keep[rows] = toggles.searchsorted(times[rows], side="right") % 2 == 1
        return keep


class TaskSelection:
    """Tracks which tasks are selected, from a recording's records in time order."""

    def __init__(self, pids: Iterable[int], tids: Iterable[int]) -> None:
        self._processes, self._threads = _SelectedIds(pids), _SelectedIds(tids)
        # By the pid of a parent that is not yet known to be selected.
        self._existing_children: dict[int, list[int]] = {}

    def _add_existing_process(self, record: Fork) -> None:
        """Add a process that predates the recording. Its parent's record may come later."""
        self._existing_children.setdefault(record.ppid, []).append(record.pid)
        parents = [record.ppid] if record.ppid in self._processes else []
        for parent in parents:
            for child in self._existing_children.pop(parent, ()):
                self._processes.assign(child, 0, is_selected=True)
                parents.append(child)

    def _add_fork(self, record: Fork) -> None:
        is_process = record.pid == record.tid != record.ppid
        if not (record.time and record.copies_mappings):
            if is_process:
                self._add_existing_process(record)
            return
        self._threads.assign(record.tid, record.time, is_selected=False)
        if is_process:
            self._processes.assign(record.pid, record.time, record.ppid in self._processes)
        self._processes.note_use(record.ppid, record.time)

    def follow(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Pass the batches through, and update the selection from each."""
        for batch in batches:
            self._follow_batch(batch.records, batch.samples)
            yield batch

    def _follow_batch(self, records: list[Record], samples: Samples) -> None:
        self._processes.note_samples(samples.get("pid"), samples.get("time"))
        self._threads.note_samples(samples.get("tid"), samples.get("time"))
        for record in records:
            if isinstance(record, Fork):
                self._add_fork(record)
            elif record.time and not isinstance(record, Cgroup):
                # A record with time 0 does not show that the id was in use: it came from /proc, and
                # may describe a task whose fork has a record too.
                self._processes.note_use(record.pid, record.time)
                self._threads.note_use(record.tid, record.time)

    def mask(self, samples: Samples) -> Mask:
        """The rows that belong to selected tasks."""
        times = samples.get("time")
        of_process = self._processes.mask(samples.get("pid"), times)
        return of_process | self._threads.mask(samples.get("tid"), times)
