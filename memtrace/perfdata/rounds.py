"""Puts a recording's samples and records in time order, as perf's ordered_events does.

perf record copies one CPU's buffer after another, and writes a FINISHED_ROUND record, called a mark
here, after each pass. Everything after a mark is at least as new as everything before the previous
mark. So that older part can be released, while the rest is buffered.
"""

import bisect
from operator import attrgetter

import numpy as np

from memtrace.model.perf.records import Record
from memtrace.model.samples import NA, Column, Index, Samples
from memtrace.model.stream import Batch

MAX_HELD = 1 << 21  # samples; past this, the older half is released early
MAX_HELD_RECORDS = 1 << 19
# A time this far beyond all others is taken for an outlier, unless more than a few samples are
# there. That keeps samples buffered for longer, which a reader of a stream would notice, so its
# threshold is higher.
_FILE_JUMP_NS, _STREAM_JUMP_NS, _MAX_OUTLIERS = 10**9, 86_400 * 10**9, 16
_TIME = attrgetter("time")


class ReorderBuffer:
    """Turns blocks in the file's order into batches that follow each other in time.

    With `ordered`, the rows within each batch are sorted too.
    """

    def __init__(self, ordered: bool, is_stream: bool = False) -> None:
        self._ordered = ordered
        self._max_jump = _STREAM_JUMP_NS if is_stream else _FILE_JUMP_NS
        self._held: list[tuple[Samples, int, int]] = []  # each with its first and last time
        self._records: list[Record] = []
        self._latest = self._latest_at_mark = self._watermark = self._released = 0
        self.forced = False  # whether the size limits forced an early release
        self.late = 0  # the samples that arrived after newer ones were released

    def _plausible_latest(self, times: Column) -> int:
        """The latest time so far, without outliers, which would release everything too early."""
        if not len(times):
            return self._latest
        latest, baseline = int(times.max()), self._latest or int(times.min())
        if latest - baseline > self._max_jump:
            highest = np.sort(times)[-_MAX_OUTLIERS - 1 :].tolist()
            latest = max(baseline, highest[0]) if len(highest) > _MAX_OUTLIERS else baseline
            for time in highest:
                if time - latest <= self._max_jump:
                    latest = max(latest, time)
        return max(self._latest, latest)

    def _apply_marks(self, times: Column, marks: Index) -> None:
        for mark in marks[-2:].tolist():
            self._watermark = max(self._watermark, self._latest_at_mark)
            self._latest_at_mark = self._plausible_latest(times[:mark])

    def _hold(self, samples: Samples) -> None:
        if len(samples):
            self._held.append((samples, int(samples["time"].min()), int(samples["time"].max())))

    def add(self, samples: Samples, records: list[Record], marks: Index) -> Batch:
        """Buffer a block, and return what is ready. `marks` counts the samples before each mark."""
        times = samples["time"]
        self._apply_marks(times, marks)
        self._hold(samples)
        self._records += records
        if len(samples):
            self._latest = self._plausible_latest(times)
            if self._held[-1][1] < self._released:
                self.late += int((times < self._released).sum())
        batch = (
            self._release(self._watermark)
            if len(marks) or self._watermark > self._released
            else Batch()
        )
        limit = 0
        if sum(len(piece) for piece, _, _ in self._held) > MAX_HELD:
            times = np.concatenate([piece["time"] for piece, _, _ in self._held])
            limit = int(np.partition(times, len(times) // 2)[len(times) // 2]) + 1
        if len(self._records) > MAX_HELD_RECORDS:
            limit = max(limit, sorted(map(_TIME, self._records))[len(self._records) // 2] + 1)
        if limit:
            self.forced = True
            more = self._release(limit)
            samples = Samples.concatenate([batch.samples, more.samples])
            batch = Batch(samples, batch.records + more.records, time=more.time)
        return batch

    def advance_watermark(self, time: int) -> None:
        """Note that nothing older than `time` will come after the next block."""
        self._watermark = max(self._watermark, time)

    def finish(self) -> Batch:
        """Release everything that is still buffered."""
        batch = self._release(NA + 1)
        batch.time = self._latest
        return batch

    def _release(self, limit: int) -> Batch:
        """Release everything older than `limit`."""
        ready = []
        held, self._held = self._held, []
        for piece, first, last in held:
            if last < limit:
                ready.append(piece)
            elif first >= limit:
                self._held.append((piece, first, last))
            else:
                early = piece["time"] < limit
                count = int(np.count_nonzero(early))
                in_front = early[:count].all()
                ready.append(piece.take(slice(count) if in_front else early))
                self._hold(piece.take(slice(count, None) if in_front else ~early))
        samples = Samples.concatenate(ready)
        if self._ordered and (samples["time"][1:] < samples["time"][:-1]).any():
            samples = samples.take(np.argsort(samples["time"], kind="stable"))
        self._records.sort(key=_TIME)
        count = bisect.bisect_left(self._records, limit, key=_TIME)
        records, self._records = self._records[:count], self._records[count:]
        self._released = max(self._released, min(limit, NA))
        return Batch(samples, records, time=self._released)
