"""Per-process statistics that memtop shows beside the samples.

RSS and faults come from /proc/PID/stat, peak RSS and delays from taskstats, and notice of an exec
or an exit from the process connector.
"""

import time
from collections.abc import Iterable
from dataclasses import dataclass

from memtrace.kernel.proc import tasks
from memtrace.kernel.proc.connector import Connector
from memtrace.kernel.proc.taskstats import TaskstatsSocket

MAX_TASKSTATS_QUERIES = 64  # Taskstats is queried for only this many of the busiest processes.


@dataclass(frozen=True)
class ProcessStats:
    """The statistics of one process. None means unknown, as rates are until a second reading."""

    has_exited: bool = False
    has_new_image: bool = False  # It has called exec, or its pid has been reused.
    resident: int | None = None
    peak_resident: int | None = None
    faults: float | None = None  # per second
    major_faults: float | None = None
    swap_delay: float | None = None  # seconds of waiting per second, summed over threads
    io_delay: float | None = None


@dataclass(frozen=True)
class _UsageReading:
    usage: tasks.Usage
    delays: tuple[int, int] | None
    time: float


class Processes:
    """Reads statistics. To compute rates, it keeps the last reading of each process asked for."""

    def __init__(self) -> None:
        self._taskstats, self._connector = TaskstatsSocket(), Connector()
        self._readings: dict[int, _UsageReading] = {}
        self._ending: set[int] = set()

    @property
    def obstacles(self) -> list[str]:
        """The reasons why some statistics are unavailable, for the help screen."""
        reasons = {
            "PEAK": self._taskstats.obstacle,
            "SWAPIN and IO": self._taskstats.delay_obstacle,
            "An exec does not clear a row": self._connector.obstacle,
        }
        return [f"{what}: {reason}" for what, reason in reasons.items() if reason]

    def read(self, pids: Iterable[int]) -> dict[int, ProcessStats]:
        """Read the statistics of some processes. `pids` must have the busiest first."""
        changes = self._connector.changes()
        # An exit can be reported one interval before the last samples arrive, so keep it for two.
        ending, self._ending = self._ending | changes.ending, changes.ending
        before, self._readings = self._readings, {}
        stats = {}
        for pid in pids:
            if usage := tasks.usage(pid):
                stats[pid] = self._measure(pid, usage, before.get(pid), pid in changes.new_images)
            else:  # The process may still exist, if /proc is mounted with hidepid.
                is_gone = pid in ending or not changes.is_whole or not tasks.exists(pid)
                stats[pid] = ProcessStats(has_exited=pid > 0 and is_gone)
        return stats

    def _measure(
        self, pid: int, usage: tasks.Usage, last: _UsageReading | None, is_new: bool
    ) -> ProcessStats:
        use_taskstats = len(self._readings) < MAX_TASKSTATS_QUERIES
        delays = self._taskstats.delays(pid) if use_taskstats else None
        peak = self._taskstats.peak_rss(pid) if use_taskstats else None
        now = self._readings[pid] = _UsageReading(usage, delays, time.monotonic())
        if not last or last.usage.started != usage.started:
            return ProcessStats(False, is_new or bool(last), usage.resident, peak)
        seconds = now.time - last.time
        waits: list[float] = []
        if delays and last.delays:
            waits = [
                max(a - b, 0) / 1e9 / seconds for a, b in zip(delays, last.delays, strict=True)
            ]
        faults = (usage.faults - last.usage.faults) / seconds
        major = (usage.major_faults - last.usage.major_faults) / seconds
        return ProcessStats(False, is_new, usage.resident, peak, faults, major, *waits)

    def close(self) -> None:
        """Close the netlink sockets."""
        self._taskstats.close()
        self._connector.close()
