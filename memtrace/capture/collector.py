"""The collector thread, which drains the kernel's buffers however slow the report is.

It puts batches on a queue, which the main thread consumes. If the consumer falls too far behind,
the collector pauses, so that memory stays bounded and the kernel counts what is lost.
"""

import math
import queue
import select
import threading
import time
from collections.abc import Callable, Iterator

import numpy as np

from memtrace.capture.coverage import CpuCoverage
from memtrace.capture.drain import SampleDrain
from memtrace.capture.events import PerfEventSet
from memtrace.capture.sideband.reader import Sideband
from memtrace.capture.target.lifetime import TaskHandles
from memtrace.clock import kernel_time
from memtrace.kernel.outputs import full_outputs
from memtrace.model.samples import Samples
from memtrace.model.stream import Accounting, Batch

_TICK = 0.025  # seconds between checks of how full the buffers are
_DRAIN_SECONDS = 1.0
_MAX_BACKLOG = 4_000_000  # queued rows and records at which the collector pauses
_STUCK_SECONDS = 2.0  # It also pauses once the consumer has been blocked for this long.
_COMMIT_NS = 100_000_000  # ample time for a sample to get from its timestamp into a ring


class Collector:
    """An iterator of batches.

    It ends when it is told to stop, when the time is up, or when all the tasks of one of `handles`
    have exited. With `checks_count`, occurrences that the events counted but that the BPF program
    never saw are reported as lost.
    """

    def __init__(
        self,
        drain: SampleDrain,
        events: PerfEventSet,
        coverage: CpuCoverage,
        sideband: Sideband | None,
        handles: list[TaskHandles],
        checks_count: bool,
    ) -> None:
        self._drain, self._events, self._sideband = drain, events, sideband
        self._coverage = coverage
        self._handles, self._checks_count = handles, checks_count
        self._queue: queue.SimpleQueue[Batch | BaseException | None] = queue.SimpleQueue()
        self._rows_queued = self._rows_consumed = self._lost_records = self._last_drain_time = 0
        self._enabled = self._running = 0
        self._thread: threading.Thread | None = None
        self._consumer_clock = time.CLOCK_THREAD_CPUTIME_ID
        self._consumer_cpu_time, self._consumer_last_ran = 0, 0.0
        self.occurrences = 0  # the events' counters, read when sampling ends
        self.stopping = self.target_ended = False
        self.interval: float | None = None  # may be changed while it runs

    def start(self, duration: float | None, on_end: Callable[[], None]) -> None:
        """Start the thread. It calls `on_end` once the events are disabled and drained."""
        self._last_drain_time = kernel_time()
        self._consumer_clock = time.pthread_getcpuclockid(threading.get_ident())
        self._thread = threading.Thread(target=self._run, args=(duration, on_end), daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Stop the thread and wait for it."""
        self.stopping = True
        if self._thread:
            self._thread.join()

    def __iter__(self) -> Iterator[Batch]:
        self._consumer_clock = time.pthread_getcpuclockid(threading.get_ident())
        while (item := self._queue.get()) is not None:
            if isinstance(item, BaseException):
                raise item
            self._rows_consumed += len(item.samples) + len(item.records)
            yield item

    def _consumer_is_blocked(self, now: float) -> bool:
        """Whether batches are queued for a thread that is blocked writing to a full output.

        A blocked thread is recognized by its CPU clock, which stands still.
        """
        try:
            cpu_time = time.clock_gettime_ns(self._consumer_clock)
        except OSError:  # The thread has ended.
            return True
        if cpu_time != self._consumer_cpu_time or self._queue.empty():
            self._consumer_cpu_time, self._consumer_last_ran = cpu_time, now
        if now - self._consumer_last_ran <= _STUCK_SECONDS:
            return False
        if full_outputs():
            return True
        self._consumer_last_ran = now  # It waits for something finite, such as a download.
        return False

    def _take(self) -> Batch:
        now = kernel_time()
        batch = self._drain.take()
        batch.time, batch.span, self._last_drain_time = (
            now - _COMMIT_NS,
            (self._last_drain_time, now),
            now,
        )
        if self._sideband:
            lost, self._lost_records = self._lost_records, self._sideband.lost()
            batch.accounting.lost_records = self._lost_records - lost
        return batch

    def _end_interval(self, batch: Batch) -> None:
        """Mark the end of an interval.

        The events' times are read only here, because each read can interrupt another CPU.
        """
        batch.ends_interval = True
        enabled, running = self._events.times()
        batch.accounting.time_enabled = enabled - self._enabled
        batch.accounting.time_running = running - self._running
        self._enabled, self._running = enabled, running

    def _send(self, batch: Batch) -> None:
        """Attach the pending side-band records to a batch, and queue it unless it is empty."""
        batch.records = self._sideband.read() if self._sideband else []
        if batch.time or batch.records:
            self._rows_queued += len(batch.samples) + len(batch.records)
            self._queue.put(batch)

    def _run(self, duration: float | None, on_end: Callable[[], None]) -> None:
        try:
            self._collect(time.monotonic() + (duration or math.inf))
            self.occurrences = occurrences = self._events.disable()
            self.target_ended = self._handles[-1].have_exited()
            self._coverage.update()  # to collect its last warnings
            self._send(self._last_batch(occurrences))
            on_end()
            self._queue.put(None)
        except BaseException as error:
            self._queue.put(error)

    def _poller(self, pidfds: list[int]) -> select.poll:
        poller = select.poll()
        self._drain.wake(poller)
        if self._sideband:
            self._sideband.rings.wake(poller)
        for fd in pidfds:
            poller.register(fd, select.POLLIN)
        return poller

    def _collect(self, deadline: float) -> None:
        """The thread's main loop, which runs until sampling should end."""
        pidfds = [fd for tasks in self._handles for fd in tasks.pidfds.values()]
        poller = self._poller(pidfds)
        last_drain = interval_start = time.monotonic()
        while not (self.stopping or any(tasks.have_exited() for tasks in self._handles)):
            if self._coverage.update():
                poller = self._poller(pidfds)
            now = time.monotonic()
            if now >= deadline - _TICK / 2:  # This avoids a tiny last interval.
                time.sleep(max(deadline - now, 0))
                return
            interval_end = interval_start + (self.interval or math.inf)
            backlog = self._rows_queued - self._rows_consumed
            if backlog > _MAX_BACKLOG or self._consumer_is_blocked(now):
                time.sleep(_TICK)
                continue
            if now >= min(interval_end, last_drain + _DRAIN_SECONDS) or self._drain.is_due():
                batch, last_drain = self._take(), now
                if now >= interval_end:
                    self._end_interval(batch)
                    interval_start = interval_end if now - interval_end < _TICK else now
                    interval_end = math.inf
                self._send(batch)
            else:
                self._send(Batch())
            for fd, revents in poller.poll(1000 * min(_TICK, interval_end - now)):
                if revents & (select.POLLHUP | select.POLLERR) or fd in pidfds:
                    poller.unregister(fd)  # Otherwise poll() would never block again.

    def _last_batch(self, occurrences: int) -> Batch:
        """Drain what is left, and reconcile the accounting with the events' counters."""
        batch = self._take()
        self._end_interval(batch)
        accounting = batch.accounting
        accounting.seen -= self._drain.ahead  # This is 0 unless samples were miscounted.
        if self._checks_count:
            accounting.lost["missed"] = max(occurrences - self._drain.occurrences, 0)
            accounting.seen += accounting.lost["missed"]
        return batch


def in_time_order(batches: Collector) -> Iterator[Batch]:
    """Sort samples by time, holding each back until no CPU can deliver an earlier one."""
    held = Samples.empty()
    for batch in batches:
        if batch.time:
            samples = Samples.concatenate([held, batch.samples])
            samples = samples.take(np.argsort(samples["time"], kind="stable"))
            ready = int(np.searchsorted(samples["time"], np.uint64(batch.time)))
            batch.samples, held = samples.take(slice(ready)), samples.take(slice(ready, None))
            moved = ready - batch.accounting.counted  # Account for a sample in its own batch.
            batch.accounting.add(Accounting(seen=moved, counted=moved))
        yield batch
    yield Batch(held, accounting=Accounting(seen=len(held), counted=len(held)))
