"""Decoding what each sample's probe measured. bpf/probe.c describes the probes."""

import numpy as np

from memtrace.model.samples import NA, Column, Mask, Samples
from memtrace.model.waiting import ProbeFlag
from memtrace.timer.waiting.code import PAGE
from memtrace.timer.waiting.peers import only
from memtrace.timer.waiting.words import Calibration, Floats, Integers

_OUTLIER = 12  # times the latency of RAM; no read takes so long unless a hypervisor steps in


def _row_with(wanted: Column, among: Column) -> Integers:
    """For each wanted value, a row that holds it, or else its own row."""
    order = np.argsort(among)
    rows = order[np.searchsorted(among, wanted, sorter=order) % len(among)]
    return np.where(among[rows] == wanted, rows, np.arange(len(wanted)))


def _adjacent_hit(samples: Samples, hit: Floats, is_sure_hit: Mask) -> Floats:
    """The slower of the certain hits just before and just after each sample in its thread.

    A core's speed changes with the work of its other hardware thread, so only these are comparable.
    """
    if not is_sure_hit.any():
        return hit
    order = np.lexsort((samples["time"], samples["tid"]))
    sure_ranks = np.flatnonzero(is_sure_hit[order])
    after = np.searchsorted(sure_ranks, np.argsort(order))
    sure_hits = hit[order][sure_ranks]
    slower: Floats = np.maximum(*(sure_hits.take(at, mode="clip") for at in (after - 1, after)))
    return slower


class ProbeReadings:
    """Latencies in nanoseconds above that of an L1 hit, and NaN where a sample has no such read."""

    def __init__(self, samples: Samples, machine: Calibration) -> None:
        words, flags = samples["probe"], samples["probe_addr"]
        times = [(words >> np.uint64(shift) & np.uint64(0xFFFF)) for shift in (0, 16, 32, 48)]
        first, second, hit, table_entry = np.array(times, np.float64)
        is_late, neighbour_first, points_near, changed = (
            flags & np.uint64(flag) != 0 for flag in ProbeFlag
        )
        is_valid = (words != NA) & (np.max(times, axis=0) < _OUTLIER * machine.ram_ns)

        # The third reads should all take the same time, so they show the noise of a reading. Those
        # of the sample's own line are left out, since another CPU may take it between two reads.
        is_sure_hit = is_valid & ~neighbour_first
        hits = hit[is_sure_hit] if is_sure_hit.any() else np.zeros(1)
        slowest_hit = np.median(hits) + machine.ram_ns / 2
        self.false_miss_rate = float(np.mean(hits > slowest_hit))

        # The line that the thread has just used, and the same line a moment later.
        is_own = is_valid & neighbour_first & ~is_late
        true_hit = np.minimum(hit, _adjacent_hit(samples, hit, is_sure_hit))
        self.own, self.own_again = only(is_own, second - true_hit), only(is_own, hit - true_hit)
        # 1 if another CPU wrote to that line during the probe, and 0 if not.
        self.changed = only((words != NA) & ~is_late, changed)

        self.is_valid: Mask = is_valid & (hit <= slowest_hit)
        is_beside = self.is_valid & ~is_late & ~neighbour_first
        is_late &= self.is_valid
        # The lines half a page above and below the sample's own.
        self.above = only(is_beside & (flags & PAGE // 2 == 0), second - hit)
        self.below = only(is_beside & (flags & PAGE // 2 != 0), second - hit)
        self.beside: Floats = np.fmax(self.above, self.below)
        # The line of an earlier sample, and the row of that sample.
        self.late = only(is_late & neighbour_first, second - hit)
        thread = samples["tid"] << np.uint64(45)
        probed = np.where(is_late, flags, samples["addr"])
        word = np.uint64(8)
        self.earlier_row = _row_with(probed // word ^ thread, samples["addr"] // word ^ thread)
        # The first read of a late probe also walks the page tables. If its two lines are in
        # different caches, that cancels out between the two orders in which they are read.
        self.walk_by_order = [
            only(is_late & each, first - second + table_entry)
            for each in (neighbour_first, ~neighbour_first)
        ]
        # 1 if the word that was read points to a nearby line, and 0 if not.
        self.points_near = only(self.is_valid & neighbour_first, points_near)
