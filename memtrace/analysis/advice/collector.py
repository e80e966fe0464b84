"""Feeds an Advisor from a run, and reads the smaps of live processes while they still exist.

Reading smaps makes the kernel walk the target's page tables. So the interval between readings
grows with the length of the run, and an extra reading is taken only when the busiest mapping is
a new one.
"""

import contextlib
import threading
import time
from collections.abc import Iterable, Iterator

from memtrace.analysis.advice.advisor import MAX_SMAPS_PIDS, Advice, Advisor
from memtrace.analysis.advice.finding import most_common
from memtrace.analysis.tally import group
from memtrace.kernel.proc import smaps, tasks
from memtrace.kernel.thp import huge_page_settings
from memtrace.model.program.residence import SmapsHistory
from memtrace.model.samples import NA, Samples
from memtrace.model.stream import Accounting, Info
from memtrace.run import Run

DRAIN_SECONDS = 0.2  # Batches must come often, so that a short program is read before it exits.
_STALL_SECONDS = 0.5  # without a batch, in a young run
_EXTRA_READING_BUDGET = 0.005  # the share of the time that extra readings may take


class AdviceCollector:
    """Create it after the run has started. `accounting` is the caller's running total."""

    def __init__(self, run: Run, info: Info, accounting: Accounting) -> None:
        self._run, self._accounting = run, accounting
        self.advisor = Advisor(info, probed=run.probes)
        self._history = None if run.target.file else SmapsHistory(huge_page_settings())
        self._first_batch_time: float | None = None  # Starting a run can take seconds.
        self._next_reading = self._next_extra_reading = 0.0
        self._batch_count, self._history_lock = 0, threading.Lock()
        self._newest_map_time = -1  # of the mappings that have caused an extra reading

    def _read_smaps(self, pids: Iterable[int]) -> None:
        if self._history:
            with self._history_lock:
                for pid in pids:
                    smaps.read_into(self._history, pid)

    def _read_targets(self, pids: Iterable[int]) -> None:
        if self._history:
            self._read_smaps(tasks.with_descendants(pids)[:MAX_SMAPS_PIDS])

    def _read_during_stalls(self, done: threading.Event) -> None:
        began, seen = time.monotonic(), self._batch_count
        while not done.wait(max((time.monotonic() - began) / 2, _STALL_SECONDS)):
            if self._batch_count == seen:
                self._read_targets(self._run.origin.followed or self._run.target.pids)
            seen = self._batch_count

    @contextlib.contextmanager
    def reading_targets(self) -> Iterator[None]:
        """Take a first reading, and more whenever batches stop arriving within the block.

        Loading debug information can hold up a batch for longer than a mapping exists.
        """
        self._read_targets(self._run.target.pids)
        done = threading.Event()
        reader = threading.Thread(target=self._read_during_stalls, args=(done,), daemon=True)
        reader.start()
        try:
            yield
        finally:
            done.set()
            reader.join()

    def add(self, samples: Samples) -> None:
        """Add a batch, and read smaps if that is due."""
        self._batch_count += 1
        self.advisor.add(samples)
        if not (len(samples) and self._history) or self._run.source.shows_faults:
            return
        now, map_time = time.monotonic(), most_common(samples, "map_time")
        self._first_batch_time = self._first_batch_time or now
        is_new_mapping = map_time != NA and map_time > self._newest_map_time
        if is_new_mapping and now >= self._next_extra_reading:
            self._newest_map_time = map_time
        elif now < self._next_reading:
            return
        self._next_reading = now + max((now - self._first_batch_time) / 2, DRAIN_SECONDS)
        started = time.thread_time()
        self._read_smaps(self.advisor.pids_needing_smaps())
        self._next_extra_reading = now + (time.thread_time() - started) / _EXTRA_READING_BUDGET

    def advice(self) -> Advice:
        """Return the advice, after the run has ended."""
        self._read_smaps(self.advisor.pids_needing_smaps())
        accounting = self._accounting
        waiting = self._run.waiting(group(self.advisor.pages(), ["event"]), accounting)
        return self.advisor.advice(self._history, waiting)
