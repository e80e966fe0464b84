"""Summing a run's samples by page, as the input of the working-set estimate.

A page of a shared object is identified by its offset, so it counts once for all processes.
"""

from collections import Counter

import numpy as np

from memtrace.analysis.tally import Accumulator, Tally, with_span
from memtrace.model.groupby import GroupBy
from memtrace.model.perf.records import Fork
from memtrace.model.samples import NA, OPTIONAL_MEASURES, Column, Mask, Samples, map_distinct
from memtrace.model.stream import Batch, Info

MAX_PAGES = 2_000_000  # Beyond this the granularity doubles.
MAX_EXTENTS = 100_000  # Beyond this the least sampled mappings are treated as of unknown extent.
_MAX_FORK_TIMES = 100_000  # Beyond this the older half is forgotten.
VISIT_WINDOW = 8  # A page that recurs within this many of a thread's samples is the same visit.
_MAPPING = ("map_start", "map_end", "map_time")
FIELDS = ("pid", "addr", "object", "object_start", "object_is_shared", *_MAPPING, "rss_bound")
# `owner` is the pid for private memory and N/A for shared. `block` is the page within the object.
PAGE_KEYS = ("event", "object", "owner", "block", "is_visit")
EXTENT_KEYS = ("object", "owner", "pid", "object_start", *_MAPPING)


def why_not(info: Info) -> str | None:
    """Why a working set cannot be estimated from this run, or None if it can."""
    if info.source.shows_faults:
        return "a page fault shows a page's first touch, and not its use; sample with -e timer"
    for name in ("addr", "pid"):
        if reason := info.why_not(name):
            return f"it needs {name}, but {reason}"
    return None


class PageCounts:
    """Samples, visits and time for each page, and the mappings in which the pages lie.

    Consecutive samples of a thread on one page are not independent draws, so the estimate counts
    them as one *visit*. Visits are found most accurately in single samples with `tid` and `time`.
    """

    def __init__(self, granularity: int) -> None:
        self.granularity = granularity  # the bytes in what is called a page here
        self.unplaced = 0  # samples with no address
        self.by_pid: Counter[int] = Counter()  # samples
        self.peak_rss: Counter[int] = Counter()  # the largest `rss_bound`, by pid
        self._fork_times: dict[int, int] = {}
        self._extents = Tally(EXTENT_KEYS, MAX_EXTENTS)
        self._pages = Accumulator(PAGE_KEYS)
        self._history = np.empty((2, 0), np.uint64)  # the thread and page of the latest samples

    def _begins_visit(self, threads: Column, pages: Column) -> Mask:
        """Mark the rows, given in time order, whose page their thread has not just been on."""
        window, carried = VISIT_WINDOW, self._history.shape[1]
        both = np.concatenate([self._history, [threads, pages]], axis=1)
        order = np.argsort(both[0], kind="stable")
        threads, pages = both = both[:, order]
        begins = np.ones(len(order), bool)
        for back in range(1, window + 1):
            begins[back:] &= (threads[back:] != threads[:-back]) | (pages[back:] != pages[:-back])
        # Carry the last rows of the threads that are still running over to the next batch.
        is_latest = np.ones(len(order), bool)
        is_latest[:-window] = threads[:-window] != threads[window:]
        self._history = both[:, is_latest & np.isin(threads, threads[order >= carried])]
        in_time_order = np.empty_like(begins)
        in_time_order[order] = begins
        return in_time_order[carried:]

    def _count_processes(self, samples: Samples) -> None:
        processes = GroupBy(samples["pid"])
        counts = processes.sum(samples["samples"]).tolist()
        peaks = processes.reduce(np.maximum, samples["rss_bound"]).tolist()
        for pid, count, peak in zip(processes.keys[0].tolist(), counts, peaks, strict=True):
            self.by_pid[pid] += count
            self.peak_rss[pid] = max(self.peak_rss[pid], peak)

    def add(self, batch: Batch) -> None:
        """Add a batch that has the FIELDS."""
        forks = self._fork_times
        forks |= {r.pid: r.time for r in batch.records if isinstance(r, Fork) and r.pid != r.ppid}
        if len(forks) > _MAX_FORK_TIMES:
            self._fork_times = dict(list(forks.items())[-_MAX_FORK_TIMES // 2 :])
        columns = batch.samples.columns
        samples = Samples({name: columns[name] for name in columns.keys() - {*OPTIONAL_MEASURES}})
        has_address = samples["addr"] != NA
        self.unplaced += int(samples["samples"][~has_address].sum())
        if not has_address.any():
            return
        chosen = np.flatnonzero(has_address)
        samples = samples.take(chosen[np.argsort(samples.get("time")[chosen], kind="stable")])
        samples["time"] = times = samples.get("time")
        address, start = samples["addr"], samples["object_start"]
        is_shared = (samples["object_is_shared"] == 1) | (address >> 63 == 1)
        samples["owner"] = np.where(is_shared, np.uint64(NA), samples["pid"])
        granularity = np.uint64(self.granularity)
        samples["block"] = np.where(start == NA, address, address - start) // granularity
        threads = samples["tid" if "tid" in samples else "pid"]
        samples["is_visit"] = self._begins_visit(threads, address // granularity).astype(np.uint64)
        # A child's copy of a mapping dates from the fork. A later fork is of a reused pid.
        forked = map_distinct(samples["pid"], lambda pid: forks.get(pid, 0))
        samples["map_time"] = np.maximum(samples["map_time"], forked * (forked <= times))
        self._count_processes(samples)
        self._extents.add(with_span(samples.take(start != NA)))
        if self._pages.add(samples):
            self.rows()

    def rows(self) -> Samples:
        """The sums by PAGE_KEYS. In a row with `is_visit` set, every sample began a visit."""
        while len(rows := self._pages.merge()) > MAX_PAGES and rows["block"].any():
            self.granularity *= 2
            self._pages.rekey(block=rows["block"] // np.uint64(2))
        return rows

    def extents(self) -> Samples:
        """The sampled mappings, by EXTENT_KEYS. `until` is the time of each one's last sample."""
        rows = self._extents.rows()
        return rows.take(rows["other"] == 0)
