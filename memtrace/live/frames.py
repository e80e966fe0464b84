"""memtop's data model: a sliding window of the latest intervals, independent of the display."""

import time
from dataclasses import dataclass, field, replace

import numpy as np

from memtrace.analysis.tally import group
from memtrace.live.intervals import TABLES, IntervalSummary
from memtrace.live.processes import Processes, ProcessStats
from memtrace.model.samples import Samples
from memtrace.model.stream import Accounting

WINDOW = 8  # the number of intervals in a frame


@dataclass(frozen=True)
class MemtopFrame:
    """Everything that the screen can show at one moment. It is immutable, so pausing is free."""

    window: tuple[IntervalSummary, ...] = ()  # oldest first
    stats: dict[int, ProcessStats] = field(default_factory=dict)  # by pid
    names: dict[int, int] = field(default_factory=dict)  # the interned command name of each pid
    total: Accounting = field(default_factory=Accounting)  # since the start or the last reset
    clock: float = field(default_factory=time.time)

    def table(self, name: str) -> Samples:
        """The rows of one of `intervals.TABLES`, for all intervals of the window."""
        parts = [interval.tables[name] for interval in self.window]
        return Samples.concatenate([Samples.empty(TABLES[name]), *parts])

    def then(self, interval: IntervalSummary, processes: Processes) -> "MemtopFrame":
        """The next frame, which adds `interval` to the window and drops the oldest.

        A process that has exited stays until the frame that has its last samples. The history of a
        pid is cleared when it execs or is reused.
        """
        known = self.names | interval.names
        latest = group(interval.tables["processes"], ["pid"])
        busiest = latest["pid"][np.argsort(latest["samples"])[::-1]].tolist()
        earlier = self.window[1 - WINDOW :]
        listed = dict.fromkeys([*busiest, *(pid for each in earlier for pid in each.names)])
        stats = processes.read(pid for pid in listed if pid in known)
        gone = {pid for pid, v in stats.items() if v.has_exited and pid not in interval.names}
        stale = gone | {pid for pid, v in stats.items() if v.has_new_image}
        window = (*(_drop_processes(each, stale) for each in earlier), interval)
        total = Accounting()
        total.add(self.total)
        total.add(interval.accounting)
        names = {pid: known[pid] for each in window for pid in each.names}
        return MemtopFrame(window, stats, names, total)


def _drop_processes(interval: IntervalSummary, pids: set[int]) -> IntervalSummary:
    """A copy of an interval without the rows of some processes."""
    if not (dropped := pids & interval.names.keys()):
        return interval
    column = np.array(list(dropped), np.uint64)
    tables = {name: t.take(~np.isin(t["pid"], column)) for name, t in interval.tables.items()}
    names = {pid: name for pid, name in interval.names.items() if pid not in dropped}
    return replace(interval, tables=tables, names=names)
