"""Collecting a working set during a run, for `wss` and `heatmap --html`.

Besides counting pages, it reads smaps while the processes are still alive.
"""

import contextlib
import time

from memtrace.analysis.wss.counts import PageCounts, why_not
from memtrace.analysis.wss.resident import ResidentSizes
from memtrace.analysis.wss.working_set import WorkingSet, working_set
from memtrace.clock import kernel_time
from memtrace.kernel.caches import read_caches
from memtrace.kernel.proc.smaps import read_smaps
from memtrace.model.program.residence import SmapsSnapshot
from memtrace.model.stream import Batch, Info

MAX_PROCESSES = 512  # smaps is read for this many of the busiest processes.
_BACKOFF = 10  # The pause after reading smaps is at least this many times as long as the reading.
_GROWTH = 1.05  # A target that has grown by this factor is read again without further delay.


class WorkingSetCollector:
    """Create it once the session has started, and give it every batch."""

    def __init__(self, info: Info, is_file: bool, granularity: int = 4096) -> None:
        self._info, self._is_file = info, is_file
        self.obstacle = why_not(info)
        self.caches = info.caches if is_file else read_caches()
        self._counts, self._resident = PageCounts(granularity), ResidentSizes()
        self._began = self._earliest_read = self._next_read = time.monotonic()
        self._rss_at_read = 0

    def add(self, batch: Batch) -> None:
        """Add a batch. smaps is read less often as the run goes on, unless the target grows."""
        if self.obstacle:
            return
        self._counts.add(batch)
        began, rss = time.monotonic(), self._counts.peak_rss.total()
        is_due = began >= self._next_read or rss > _GROWTH * self._rss_at_read
        if len(batch.samples) and is_due and began >= self._earliest_read:
            self._read_smaps()
            now, self._rss_at_read = time.monotonic(), rss
            self._earliest_read = now + (now - began) * _BACKOFF
            self._next_read = now + max((now - self._began) / 4, 0.2)

    def _read_smaps(self) -> None:
        for pid, _ in () if self._is_file else self._counts.by_pid.most_common(MAX_PROCESSES):
            with contextlib.suppress(FileNotFoundError, ProcessLookupError, PermissionError):
                self._resident.add(pid, SmapsSnapshot(kernel_time(), read_smaps(pid)))

    def estimate(self, top: int) -> WorkingSet:
        """Estimate the curves, once the run has ended."""
        self._read_smaps()
        return working_set(self._info, self._counts, self._resident, top)
