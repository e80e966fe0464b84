"""The collector thread, which drains the kernel's buffers however slow the report is.

It puts batches in a `Backlog`, which the main thread consumes. If the consumer falls too far
behind, the collector pauses, so that memory stays bounded and the kernel counts what is lost.

Waking up is most of what an idle profiler costs, so the thread sleeps for longer as the run goes
on. A ring buffer that is filling up wakes it early, as do an exec and the target's exit.
"""

import math
import select
import threading
import time
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from memtrace.capture.backlog import Backlog
from memtrace.capture.coverage import CpuCoverage
from memtrace.capture.drain import SampleDrain
from memtrace.capture.events import PerfEventSet
from memtrace.capture.rate import TimerRate
from memtrace.capture.sideband.execs import ExecEvents
from memtrace.capture.sideband.reader import Sideband
from memtrace.capture.target.lifetime import TaskHandles
from memtrace.clock import kernel_time
from memtrace.kernel.wakeup import Wakeup
from memtrace.model.perf.records import PROT_EXEC, Mmap
from memtrace.model.query import MAX_DELAY, Query
from memtrace.model.samples import Samples
from memtrace.model.stream import Accounting, Batch

_TICK = 0.025  # the shortest time between two rounds of checks, in seconds
_LONGEST_TICK = 1.0
_TICK_SHARE_OF_AGE = 1 / 8
_FAST_POLL_SECONDS = 0.2  # Ticks are short for this long after an exec or a dlopen.
_DRAIN_SECONDS = 1.0  # the least time between two drains, unless a buffer or an interval needs one
_COMMIT_NS = 100_000_000  # ample time for a sample to get from its timestamp into a ring


class Collector:
    """Fills `backlog` with batches.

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
        query: Query,
        rate: TimerRate | None,
    ) -> None:
        self._query, self._rate = query, rate
        self._drain, self._events, self._sideband = drain, events, sideband
        self._coverage = coverage
        self._handles, self._checks_count = handles, checks_count
        self._pidfds = {fd for tasks in handles for fd in tasks.pidfds.values()}
        self.backlog = Backlog(may_merge=bool(query.max_delay) and not query.recording)
        self._lost_records = self._last_drain_time = 0
        self._enabled = self._running = 0
        self._thread: threading.Thread | None = None
        self.occurrences = 0  # the events' counters, read when sampling ends
        self._stopping = self.target_ended = False
        self._interval = query.interval
        self._fast_poll_until = self._execs_muted_until = self._last_round = 0.0
        self._hung_up: set[int] = set()  # the exec events of a command that has ended
        self._wakeup = Wakeup()
        self.execs: ExecEvents | None = None  # `close` closes them.

    def start(self, duration: float | None, on_end: Callable[[], None]) -> None:
        """Start the thread. It calls `on_end` once the events are disabled and drained."""
        self._last_drain_time = kernel_time()
        self._thread = threading.Thread(target=self._run, args=(duration, on_end), daemon=True)
        self._thread.start()

    def set_interval(self, seconds: float) -> None:
        """Change the length of intervals, from the current one on."""
        self._interval = seconds
        self._wakeup.set()

    def stop(self, is_urgent: bool = False) -> None:
        """End sampling soon. Safe in a signal handler or another thread."""
        self._stopping = True
        if is_urgent and not self._query.recording:  # Writing a backlog to a file is quick.
            self.backlog.start_grace_period()
        self._wakeup.set()

    def close(self) -> None:
        """Stop the thread and wait for it."""
        self.stop()
        if self._thread:
            self._thread.join()
        self._wakeup.close()
        if self.execs:
            self.execs.rings.close()

    def _take(self) -> Batch:
        now = kernel_time()
        batch = self._drain.take()
        if self._rate:
            self._rate.account(batch.accounting)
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

    def _send(self, batch: Batch | None) -> None:
        """Queue a batch with the pending side-band records, or just those if there are any."""
        records = self._sideband.read() if self._sideband else []
        if self.execs and any(isinstance(r, Mmap) and r.prot & PROT_EXEC for r in records):
            self._fast_poll_until = time.monotonic() + _FAST_POLL_SECONDS
        if batch or records:
            batch = batch or Batch()
            batch.records = records
            self.backlog.put(batch)

    def _run(self, duration: float | None, on_end: Callable[[], None]) -> None:
        try:
            self._collect(time.monotonic() + (duration or math.inf))
            self.occurrences = occurrences = self._events.disable()
            self.target_ended = self._handles[-1].have_exited()
            self._coverage.update()  # to collect its last warnings
            self._send(self._last_batch(occurrences))
            on_end()
            self.backlog.put(None)
        except BaseException as error:
            self.backlog.put(error)

    def _new_poller(self) -> select.poll:
        poller = select.poll()
        self._drain.wake(poller)
        if self._sideband:
            self._sideband.rings.wake(poller)
        for fd in (*self._pidfds, self._wakeup.fileno()):
            poller.register(fd, select.POLLIN)
        return poller

    def _target_called_exec(self, now: float) -> bool:
        """Read the exec events. They are then muted, so that a storm of forks wakes us rarely."""
        assert self.execs
        self._execs_muted_until = now + _TICK
        return bool(self.execs.read())

    def _poll(self, poller: select.poll, until: float) -> dict[int, int]:
        """Wait for descriptors, or until the time `until`, or until the table is filling up."""
        ready = []
        while (left := until - time.monotonic()) > 0:
            step = max(self._drain.max_poll_seconds, _TICK)
            if (ready := poller.poll(1000 * min(left, step))) or self._drain.is_filling:
                break
        return dict(ready)

    def _sleep(self, poller: select.poll, until: float) -> None:
        """Wait for the time `until`, or for anything that needs attention sooner."""
        execs = {ring.fd for ring in self.execs.rings.by_cpu.values()} if self.execs else set()
        while (now := time.monotonic()) < until:
            is_muted = now < self._execs_muted_until
            for fd in execs - self._hung_up:
                poller.register(fd, 0 if is_muted else select.POLLIN)
            ready = self._poll(poller, min(until, now + _TICK) if is_muted else until)
            for fd, events in ready.items():
                if fd == self._wakeup.fileno():
                    self._wakeup.clear()
                elif events & (select.POLLHUP | select.POLLERR) or fd in self._pidfds:
                    poller.unregister(fd)  # Otherwise poll() would never block again.
                    self._hung_up |= execs & {fd}
            has_execs = self.execs and self.execs.rings.pending_bytes
            if has_execs and self._target_called_exec(now := time.monotonic()):
                self._fast_poll_until = now + _FAST_POLL_SECONDS
                until = min(until, self._last_round + _TICK)
            if ready.keys() - execs or self._drain.is_filling:
                return

    def _tick(self, now: float, age: float) -> float:
        """The seconds until the next round of checks."""
        if now < self._fast_poll_until or self._drain.needs_short_ticks:
            return _TICK
        return min(max(age * _TICK_SHARE_OF_AGE, _TICK), _LONGEST_TICK)

    def _longer_period(self, age: float, left: float) -> int | None:
        """The period that is now due, in a run that has had `age` seconds and has `left` to go."""
        if not self._rate:
            return None
        return self._rate.longer_period(age, left, self._drain.undrained_samples)

    def _take_and_set_period(self, period: int | None) -> Batch:
        """Take a batch, and change to a new period if there is one."""
        if period:  # This comes first, so that all the samples of the batch have the old period.
            self._events.set_period(period)
        batch = self._take()
        if self._rate and period:
            self._rate.period = period
        return batch

    def _collect(self, deadline: float) -> None:
        """The thread's main loop, which runs until sampling should end."""
        poller = self._new_poller()
        began = last_drain = interval_start = time.monotonic()
        while not (self._stopping or any(tasks.have_exited() for tasks in self._handles)):
            if self._coverage.update():
                poller = self._new_poller()
            self._last_round = now = time.monotonic()
            if now >= deadline - _TICK / 2:  # This avoids a tiny last interval.
                time.sleep(max(deadline - now, 0))
                return
            if self.backlog.is_full(now):
                time.sleep(_TICK)
                continue
            delay = self._query.delay_at(last_drain - began)
            interval = max(self._interval or math.inf, delay)
            gap = min(max(self._interval or 0, delay, _DRAIN_SECONDS), MAX_DELAY)
            interval_end = interval_start + interval
            period = self._longer_period(now - began, deadline - now)
            if period or now >= min(interval_end, last_drain + gap) or self._drain.is_due():
                batch, last_drain = self._take_and_set_period(period), now
                if now >= interval_end:
                    # With back-off, a consumer that is behind gets fewer intervals, to catch up.
                    if not self._query.max_delay or self.backlog.is_empty:
                        self._end_interval(batch)
                    interval_start = interval_end if now - interval_end < _TICK else now
                self._send(batch)
            else:
                self._send(None)
            tick = self._tick(now, now - began)
            due = min(now + tick, interval_start + interval, last_drain + gap, deadline)
            self._sleep(poller, due)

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


def in_time_order(batches: Iterable[Batch]) -> Iterator[Batch]:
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
