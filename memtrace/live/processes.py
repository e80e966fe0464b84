"""What the kernel says of the sampled processes, beside their samples."""

import time
from collections.abc import Iterable
from dataclasses import dataclass

from memtrace.kernel import tasks
from memtrace.kernel.connector import Connector
from memtrace.kernel.taskstats import Accounts

MAX_ASKED = 64  # the busiest processes, for which taskstats is asked


@dataclass(frozen=True)
class Vitals:
    """None is unknown. Rates and delays take two readings."""

    has_exited: bool = False
    is_renewed: bool = False  # its pid now stands for another process or program
    resident: int | None = None
    peak_resident: int | None = None
    faults: float | None = None  # a second
    major_faults: float | None = None
    swap_delay: float | None = None  # seconds waited a second, summed over threads
    io_delay: float | None = None


@dataclass(frozen=True)
class _Reading:
    usage: tasks.Usage
    delays: tuple[int, int] | None
    time: float


class Processes:
    """Remembers only the processes that it was last asked about."""

    def __init__(self) -> None:
        self._accounts, self._connector = Accounts(), Connector()
        self._readings: dict[int, _Reading] = {}
        self._ending: set[int] = set()

    @property
    def obstacles(self) -> list[str]:
        """Why some cells show a dash."""
        reasons = {
            "PEAK": self._accounts.obstacle,
            "SWAPIN and IO": self._accounts.delay_obstacle,
            "An exec does not clear a row": self._connector.obstacle,
        }
        return [f"{what}: {reason}" for what, reason in reasons.items() if reason]

    def read(self, pids: Iterable[int]) -> dict[int, Vitals]:
        """`pids` are in order, the busiest first."""
        changes = self._connector.changes()
        # An exit can be told just before the interval that holds the last samples.
        ending, self._ending = self._ending | changes.ending, changes.ending
        before, self._readings = self._readings, {}
        vitals = {}
        for pid in pids:
            if usage := tasks.usage(pid):
                vitals[pid] = self._living(pid, usage, before.get(pid), pid in changes.renewed)
            else:  # which may only be hidden from us (hidepid)
                is_gone = pid in ending or not changes.is_whole or not tasks.exists(pid)
                vitals[pid] = Vitals(has_exited=pid > 0 and is_gone)
        return vitals

    def _living(self, pid: int, usage: tasks.Usage, last: _Reading | None, is_new: bool) -> Vitals:
        is_asked = len(self._readings) < MAX_ASKED
        delays = self._accounts.delays(pid) if is_asked else None
        peak = self._accounts.peak_rss(pid) if is_asked else None
        now = self._readings[pid] = _Reading(usage, delays, time.monotonic())
        if not last or last.usage.started != usage.started:
            return Vitals(False, is_new or bool(last), usage.resident, peak)
        seconds = now.time - last.time
        waits: list[float] = []
        if delays and last.delays:
            waits = [
                max(a - b, 0) / 1e9 / seconds for a, b in zip(delays, last.delays, strict=True)
            ]
        faults = (usage.faults - last.usage.faults) / seconds
        major = (usage.major_faults - last.usage.major_faults) / seconds
        return Vitals(False, is_new, usage.resident, peak, faults, major, *waits)

    def close(self) -> None:
        """Close the netlink sockets."""
        self._accounts.close()
        self._connector.close()
