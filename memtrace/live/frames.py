"""memtop's data, apart from how it is shown: a window of the latest intervals."""

import time
from dataclasses import dataclass, field, replace

import numpy as np

from memtrace.live.intervals import TABLES, Interval
from memtrace.live.processes import Processes, Vitals
from memtrace.model.samples import Samples
from memtrace.model.stream import Accounting
from memtrace.reports.tally import group

WINDOW = 8  # intervals


@dataclass(frozen=True)
class Frame:
    """Everything that a screen can show at one moment. It never changes, so it can be paused."""

    window: tuple[Interval, ...] = ()  # the oldest first
    vitals: dict[int, Vitals] = field(default_factory=dict)
    names: dict[int, int] = field(default_factory=dict)
    total: Accounting = field(default_factory=Accounting)
    clock: float = field(default_factory=time.time)

    def table(self, name: str) -> Samples:
        """One of intervals.TABLES, over the whole window."""
        parts = [interval.tables[name] for interval in self.window]
        return Samples.concatenate([Samples.empty(TABLES[name]), *parts])

    def then(self, interval: Interval, processes: Processes) -> "Frame":
        """The next frame. A process that has exited stays for the one with its last samples."""
        known = self.names | interval.names
        latest = group(interval.tables["processes"], ["pid"])
        busiest = latest["pid"][np.argsort(latest["samples"])[::-1]].tolist()
        earlier = self.window[1 - WINDOW :]
        listed = dict.fromkeys([*busiest, *(pid for each in earlier for pid in each.names)])
        vitals = processes.read(pid for pid in listed if pid in known)
        gone = {pid for pid, v in vitals.items() if v.has_exited and pid not in interval.names}
        stale = gone | {pid for pid, v in vitals.items() if v.is_renewed}
        window = (*(_without(each, stale) for each in earlier), interval)
        total = Accounting()
        total.add(self.total)
        total.add(interval.accounting)
        names = {pid: known[pid] for each in window for pid in each.names}
        return Frame(window, vitals, names, total)


def _without(interval: Interval, pids: set[int]) -> Interval:
    if not (dropped := pids & interval.names.keys()):
        return interval
    column = np.array(list(dropped), np.uint64)
    tables = {name: t.take(~np.isin(t["pid"], column)) for name, t in interval.tables.items()}
    names = {pid: name for pid, name in interval.names.items() if pid not in dropped}
    return replace(interval, tables=tables, names=names)
