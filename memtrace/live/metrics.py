"""The Prometheus collector behind `memtrace serve`.

Batches are summed into counters. The number of label sets is capped, so that a host with many
short-lived programs cannot exhaust the memory of memtrace or of the Prometheus server.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from memtrace.analysis.tally import group
from memtrace.model.fields import value_of
from memtrace.model.samples import MEASURES, Samples
from memtrace.model.stream import Accounting, Batch, Info
from memtrace.model.waiting import Waiting
from memtrace.render import waiting
from memtrace.render.values import text_of

OWNERS = {"comm": "process_comm", "cgroup": "cgroup"}  # the field behind each label of --by
OTHER = "other"
IDLE_SECONDS = 3600  # A series that has been idle for this long can be evicted at the cap.
_MEASURES = {
    "samples": "Samples counted.",
    "period": "Events that those samples stand for; for the timer, nanoseconds.",
    "weight": "Sum of the samples' weights, in the unit that memtrace_info gives.",
    "weighted_samples": "Samples that had a weight.",
}
# For sources with probes: the name and the help text of each measure's counter.
_PROBED = {
    "wait_ns": ("wait_seconds", "CPU time that would go if the data were in L1 (probed)."),
    "tlb_wait_ns": ("tlb_wait_seconds", "CPU time that would go on 2M pages (probed)."),
    "cpu_ns": ("cpu_seconds", "All the CPU time of the sampled threads."),
}
_SUMMED = (*MEASURES, *_PROBED)
_SHARES = {
    "wait_share": "Share of the target's CPU time spent waiting for memory, recently (probed).",
    "wait_error": "The estimated error of memtrace_wait_share, either way.",
    "tlb_share": "Share of the target's CPU time that would go on 2M pages, recently (probed).",
    "tlb_error": "The estimated error of memtrace_tlb_share, either way.",
}
RECENT_NS = 60 * 10**9  # The shares cover the intervals that ended within this time.
# Samples stay in the kernel until a scrape asks for them, within these bounds in seconds.
SHORTEST_INTERVAL, LONGEST_INTERVAL = 1.0, 30.0
_SCRAPE_TIMEOUT = 2.0  # A scrape that has waited this long for a drain gets the older counts.
_ACCOUNTING = {
    "seen": "Samples taken: counted + filtered + not_memory + lost.",
    "counted": "Samples that are in memtrace_samples_total.",
    "filtered": "Samples outside the target or the filter.",
    "not_memory": "Timer samples that fell on no access.",
    "throttled": "Times that the kernel paused an event for sampling too fast.",
    "lost_records": "Task and cgroup records that were lost.",
}
# The name and the help text of the counter for each time in the accounting.
_PMU_TIMES = {
    "time_enabled": ("enabled_seconds", "Time for which the hardware events were to sample."),
    "time_running": ("running_seconds", "How much of that they sampled; less when multiplexed."),
}

Labels = tuple[str, ...]
Estimate = Callable[[Samples, Accounting], Waiting | None]


@dataclass
class _Series:
    """The counters of one set of labels, in the order of _SUMMED."""

    sums: list[int] = field(default_factory=lambda: [0] * len(_SUMMED))
    last_updated: float = 0


def _label(name: str, value: int) -> str:
    """The text of a label. N/A becomes the empty string, which Prometheus treats as absent."""
    if value_of(name, value) is None:
        return ""
    text = text_of(name, value)
    # A program that is called "other" must not be mistaken for the overflow series.
    return "\\x6fther" if text == OTHER else text


class Metrics(Collector):
    """Sums samples by event, `owners`, page size and node. Scrapes run in other threads."""

    def __init__(
        self, info: Info, owners: tuple[str, ...], max_series: int, estimate: Estimate | None = None
    ) -> None:
        self._info, self._max_series, self._owner_count = info, max_series, len(owners)
        self._names = ("event", *owners, "page_size", "node")
        self._keys = tuple(OWNERS.get(name, name) for name in self._names)
        self._named: dict[Labels, _Series] = {}  # least recently updated first
        self._overflow: dict[Labels, _Series] = {}  # for samples past the cap
        self._accounting = Accounting()
        self._estimate = estimate if info.source.has_probes else None
        self._recent: deque[Batch] = deque([Batch()])  # the totals of each interval
        self._lock = threading.Lock()

    def _series(self, labels: Labels, now: float) -> _Series:
        """Find or add a series. At the cap, evict an idle one or else use an overflow series."""
        if labels not in self._named and len(self._named) >= self._max_series:
            oldest = next(iter(self._named))
            if now - self._named[oldest].last_updated < IDLE_SECONDS:
                overflow_labels = (labels[0], *[OTHER] * self._owner_count, *labels[-2:])
                return self._overflow.setdefault(overflow_labels, _Series())
            del self._named[oldest]
        series = self._named[labels] = self._named.pop(labels, _Series())
        series.last_updated = now
        return series

    def add(self, batch: Batch) -> None:
        """Add a batch. Its busiest rows go first, so that they get any series that are left."""
        if not (len(batch.samples) or batch.time or batch.accounting.seen):
            return
        rows = group(batch.samples, self._keys)
        rows = rows.take(rows["samples"].argsort()[::-1])
        keys = zip(*(rows[key].tolist() for key in self._keys), strict=True)
        amounts = zip(*(rows.get(measure).tolist() for measure in _SUMMED), strict=True)
        with self._lock:
            self._accounting.add(batch.accounting)
            latest = self._recent[-1]
            latest.samples = group(Samples.concatenate([latest.samples, rows]), ["event"])
            latest.accounting.add(batch.accounting)
            if batch.ends_interval:
                latest.time = batch.time
                while self._recent[0].time <= batch.time - RECENT_NS:
                    self._recent.popleft()
                self._recent.append(Batch())
            for key, increments in zip(keys, amounts, strict=True):
                series = self._series(tuple(map(_label, self._keys, key)), time.monotonic())
                series.sums = [a + b for a, b in zip(series.sums, increments, strict=True)]

    def _waiting_metrics(
        self, estimate: Estimate, series: list[tuple[Labels, list[int]]]
    ) -> Iterator[Metric]:
        for measure, (name, help_text) in _PROBED.items():
            family = CounterMetricFamily(f"memtrace_{name}", help_text, labels=self._names)
            for labels, sums in series:
                family.add_metric(labels, sums[_SUMMED.index(measure)] / 1e9)
            yield family
        accounting = Accounting()
        with self._lock:
            rows = Samples.concatenate([batch.samples for batch in self._recent])
            for batch in self._recent:
                accounting.add(batch.accounting)
        shares = waiting.as_json(estimate(rows, accounting)) or {}
        for name, help_text in _SHARES.items():
            if isinstance(share := shares.get(name), float):
                yield GaugeMetricFamily(f"memtrace_{name}", help_text, share)

    def collect(self) -> Iterator[Metric]:
        """Produce all metrics for one scrape, from a consistent snapshot of the counters."""
        with self._lock:
            series = [
                (k, s.sums) for table in (self._named, self._overflow) for k, s in table.items()
            ]
            counts = self._accounting.as_json()
        about = ("source", "event", "weight_unit")
        info = GaugeMetricFamily("memtrace_info", "What is being sampled.", labels=about)
        for event in self._info.events:
            info.add_metric([self._info.source.name, event.name, event.weight_unit or ""], 1)
        yield info
        weighted = {event.name for event in self._info.events if event.weight_unit}
        for at, measure in enumerate(MEASURES):
            family = CounterMetricFamily(
                f"memtrace_{measure}", _MEASURES[measure], labels=self._names
            )
            for labels, sums in series:
                if "weight" not in measure or labels[0] in weighted:
                    family.add_metric(labels, sums[at])
            yield family
        if self._estimate:
            yield from self._waiting_metrics(self._estimate, series)
        for name, help_text in _ACCOUNTING.items():
            yield CounterMetricFamily(f"memtrace_{name}", help_text, counts[name])
        if counts["time_enabled"]:
            for time_name, (name, help_text) in _PMU_TIMES.items():
                yield CounterMetricFamily(f"memtrace_{name}", help_text, counts[time_name] / 1e9)
        lost = CounterMetricFamily("memtrace_lost", "Samples lost, by reason.", labels=["reason"])
        for reason, count in counts["lost"].items():
            lost.add_metric([reason], count)
        yield lost


class DrainOnScrape(Collector):
    """Ends the run's current interval when a scrape begins, and waits until it has been counted.

    Register it before `Metrics`. Between scrapes, memtrace then has next to nothing to do.
    """

    def __init__(self, set_interval: Callable[[float], None]) -> None:
        self._set_interval = set_interval
        self._counted = threading.Condition()
        self._counted_at = time.monotonic()

    def interval_was_counted(self) -> None:
        """Release the scrapes that are waiting."""
        with self._counted:
            self._set_interval(LONGEST_INTERVAL)
            self._counted_at = time.monotonic()
            self._counted.notify_all()

    def collect(self) -> Iterable[Metric]:
        """Bring the counters up to date, unless they are fresh. It has no metrics of its own."""
        with self._counted:
            if time.monotonic() - self._counted_at >= SHORTEST_INTERVAL:
                self._set_interval(SHORTEST_INTERVAL)
                self._counted.wait(_SCRAPE_TIMEOUT)
        return ()
