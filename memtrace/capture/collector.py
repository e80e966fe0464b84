"""The thread that keeps maps and rings empty, however long a report takes over each batch."""

import math
import queue
import select
import threading
import time
from collections.abc import Callable, Iterator

from memtrace.capture.coverage import Coverage
from memtrace.capture.drain import Drain
from memtrace.capture.events import Events
from memtrace.capture.lifetime import Lifetime
from memtrace.capture.sideband import Sideband
from memtrace.kernel.outputs import full_outputs
from memtrace.model.clock import kernel_time
from memtrace.model.stream import Batch

_TICK = 0.025  # seconds between looks at how full the map is
_DRAIN_EVERY = 1.0
_BACKLOG = 4_000_000  # rows and records waiting, past which the kernel is left to count losses
_STUCK_SECONDS = 2.0  # The same holds once the reader of batches has been blocked this long.
_COMMIT_NS = 100_000_000  # ample time for a sample to get from its timestamp into a ring


class Collector:
    """Yields batches until told to stop, the time is up, or one of the lifetimes is over."""

    def __init__(
        self,
        drain: Drain,
        events: Events,
        coverage: Coverage,
        sideband: Sideband | None,
        lifetimes: list[Lifetime],
        checks_count: bool,
    ) -> None:
        self._drain, self._events, self._sideband = drain, events, sideband
        self._coverage = coverage
        self._lifetimes, self._checks_count = lifetimes, checks_count
        self._queue: queue.SimpleQueue[Batch | BaseException | None] = queue.SimpleQueue()
        self._put = self._got = self._lost_records = self._drained = 0
        self._enabled = self._running = 0
        self._thread: threading.Thread | None = None
        self._reader_clock = time.CLOCK_THREAD_CPUTIME_ID
        self._reader_cpu_time, self._reader_ran = 0, 0.0
        self.occurrences = 0  # by the events' own count, once they are off
        self.stopping = self.target_ended = False
        self.interval: float | None = None  # may be changed while it runs

    def start(self, duration: float | None, on_end: Callable[[], None]) -> None:
        """Begin. `on_end` runs as soon as the events are off."""
        self._drained = kernel_time()
        self._reader_clock = time.pthread_getcpuclockid(threading.get_ident())
        self._thread = threading.Thread(target=self._run, args=(duration, on_end), daemon=True)
        self._thread.start()

    def close(self) -> None:
        """End the thread."""
        self.stopping = True
        if self._thread:
            self._thread.join()

    def __iter__(self) -> Iterator[Batch]:
        self._reader_clock = time.pthread_getcpuclockid(threading.get_ident())
        while (item := self._queue.get()) is not None:
            if isinstance(item, BaseException):
                raise item
            self._got += len(item.samples) + len(item.records)
            yield item

    def _reader_is_stuck(self, now: float) -> bool:
        """Whether batches wait for a thread that itself waits for room in an output."""
        try:
            cpu_time = time.clock_gettime_ns(self._reader_clock)
        except OSError:  # The thread has ended.
            return True
        if cpu_time != self._reader_cpu_time or self._queue.empty():
            self._reader_cpu_time, self._reader_ran = cpu_time, now
        if now - self._reader_ran <= _STUCK_SECONDS:
            return False
        if full_outputs():
            return True
        self._reader_ran = now  # It waits for something that will end, such as a debug file.
        return False

    def _take(self) -> Batch:
        now = kernel_time()
        batch = self._drain.take()
        batch.time, batch.span, self._drained = now - _COMMIT_NS, (self._drained, now), now
        if self._sideband:
            lost, self._lost_records = self._lost_records, self._sideband.lost()
            batch.accounting.lost_records = self._lost_records - lost
        return batch

    def _end_interval(self, batch: Batch) -> None:
        """The events' times are read only now, as each read can interrupt another CPU."""
        batch.ends_interval = True
        enabled, running = self._events.times()
        batch.accounting.time_enabled = enabled - self._enabled
        batch.accounting.time_running = running - self._running
        self._enabled, self._running = enabled, running

    def _send(self, batch: Batch) -> None:
        batch.records = self._sideband.read() if self._sideband else []
        if batch.time or batch.records:
            self._put += len(batch.samples) + len(batch.records)
            self._queue.put(batch)

    def _run(self, duration: float | None, on_end: Callable[[], None]) -> None:
        try:
            self._collect(time.monotonic() + (duration or math.inf))
            self.occurrences = occurrences = self._events.disable()
            self.target_ended = self._lifetimes[-1].is_over()
            self._coverage.update()  # for its notes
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
        pidfds = [fd for lifetime in self._lifetimes for fd in lifetime.pidfds.values()]
        poller = self._poller(pidfds)
        drained = interval_began = time.monotonic()
        while not (self.stopping or any(lifetime.is_over() for lifetime in self._lifetimes)):
            if self._coverage.update():
                poller = self._poller(pidfds)
            now = time.monotonic()
            if now >= deadline - _TICK / 2:  # so that no sliver of an interval is left at the end
                time.sleep(max(deadline - now, 0))
                return
            interval_ends = interval_began + (self.interval or math.inf)
            if self._put - self._got > _BACKLOG or self._reader_is_stuck(now):
                time.sleep(_TICK)
                continue
            if now >= min(interval_ends, drained + _DRAIN_EVERY) or self._drain.is_due():
                batch, drained = self._take(), now
                if now >= interval_ends:
                    self._end_interval(batch)
                    interval_began = interval_ends if now - interval_ends < _TICK else now
                    interval_ends = math.inf
                self._send(batch)
            else:
                self._send(Batch())
            for fd, happened in poller.poll(1000 * min(_TICK, interval_ends - now)):
                if happened & (select.POLLHUP | select.POLLERR) or fd in pidfds:
                    poller.unregister(fd)  # it would be ready for ever

    def _last_batch(self, occurrences: int) -> Batch:
        batch = self._take()
        self._end_interval(batch)
        accounting = batch.accounting
        accounting.seen -= self._drain.ahead  # a miscount must show, not be hidden
        if self._checks_count:
            accounting.lost["missed"] = max(occurrences - self._drain.occurrences, 0)
            accounting.seen += accounting.lost["missed"]
        return batch
