"""The queue of batches between the collector thread and the thread that consumes them.

It is usually empty. A consumer that cannot keep up gets fewer and larger batches, and the collector
pauses if that is not enough. After SIGTERM there is time for only a part of a long backlog.
"""

import queue
import threading
import time
from collections.abc import Iterator

from memtrace.kernel.outputs import full_outputs
from memtrace.model.deadline import Deadline
from memtrace.model.query import MAX_DELAY
from memtrace.model.stream import Accounting, Batch

_MAX_ROWS = 4_000_000  # queued rows and records at which the collector pauses
_STUCK_SECONDS = 2.0  # It also pauses once the consumer has been blocked for this long.
_MERGED_ROWS = 1 << 16  # A batch of this size takes the slowest report about a second.
_GRACE_SECONDS = 0.5  # After SIGTERM, batches are consumed as usual for this long.


class Backlog:
    """With `may_merge`, batches that have waited long are merged, even across intervals."""

    def __init__(self, may_merge: bool) -> None:
        self._may_merge = may_merge
        # Each item comes with the time at which it was queued. None marks the end.
        self._queue = queue.SimpleQueue[tuple[Batch | BaseException | None, float]]()
        self._rows_queued = self._rows_consumed = 0
        self._has_ended, self._waited = False, 0.0
        self.deadline = Deadline()  # the end of the grace period
        self._consumer_clock = time.pthread_getcpuclockid(threading.get_ident())
        self._consumer_cpu_time, self._consumer_last_ran = 0, 0.0

    def put(self, item: Batch | BaseException | None) -> None:
        """Queue a batch, an error for the consumer to raise, or None for the end of the run."""
        self._rows_queued += item.size if isinstance(item, Batch) else 0
        self._queue.put((item, time.monotonic()))

    def start_grace_period(self) -> None:
        """Drop a long backlog once the period is over. The collector must be stopping too."""
        self.deadline.set(_GRACE_SECONDS)

    @property
    def is_empty(self) -> bool:
        """Whether the consumer has taken every batch."""
        return self._queue.empty()

    def is_full(self, now: float) -> bool:
        """Whether the collector should pause."""
        return self._rows_queued - self._rows_consumed > _MAX_ROWS or self._consumer_is_blocked(now)

    def _consumer_is_blocked(self, now: float) -> bool:
        """Whether batches are queued for a thread that is blocked writing to a full output.

        A blocked thread is recognized by its CPU clock, which stands still.
        """
        try:
            cpu_time = time.clock_gettime_ns(self._consumer_clock)
        except OSError:  # The thread has ended.
            return True
        if cpu_time != self._consumer_cpu_time or self.is_empty:
            self._consumer_cpu_time, self._consumer_last_ran = cpu_time, now
        if now - self._consumer_last_ran <= _STUCK_SECONDS:
            return False
        if full_outputs():
            return True
        self._consumer_last_ran = now  # It waits for something finite, such as a download.
        return False

    def _next(self) -> Batch | None:
        """Wait for the next batch. Returns None at the end."""
        if self._has_ended:
            return None
        item, queued_at = self._queue.get()
        if isinstance(item, BaseException):
            raise item
        self._has_ended, self._waited = item is None, time.monotonic() - queued_at
        self._rows_consumed += item.size if item else 0
        return item

    def _merged(self, first: Batch, waits: bool) -> Batch:
        """Add the following batches to one, up to a size. With `waits`, also those yet to come."""
        batches, size = [first], first.size
        while size < _MERGED_ROWS and (waits or not self.is_empty) and (batch := self._next()):
            batches.append(batch)
            size += batch.size
        return Batch.merge(batches)

    def _last(self, first: Batch) -> Batch:
        """One more batch, which counts the samples that do not fit in it as lost."""
        last = self._merged(first, waits=True)
        while batch := self._next():
            counts = batch.accounting
            lost = counts.lost | {"unprocessed": counts.seen - counts.total_lost}
            last.accounting.add(Accounting(seen=counts.seen, lost=lost))
            last.ends_interval = True
        return last

    def __iter__(self) -> Iterator[Batch]:
        self._consumer_clock = time.pthread_getcpuclockid(threading.get_ident())
        while batch := self._next():
            if self.deadline.has_passed():
                yield self._last(batch)
            elif self._may_merge and self._waited > MAX_DELAY:
                yield self._merged(batch, waits=False)
            else:
                yield batch
