"""Counts the timer's samples of kernel code by function, for the list of top kernel functions.

Kernel code is never decoded or probed, so these samples are not rows of a batch. bpf/timer.c counts
them, and keeps a uniform sample of their addresses for each CPU and drain (reservoir sampling).
"""

from collections import Counter

import numpy as np

from memtrace.model.samples import NA, Column
from memtrace.model.text import LABELS, UNKNOWN
from memtrace.model.waiting import NOTABLE_KERNEL_SHARE
from memtrace.symbolize.kallsyms import Kallsyms

_MIN_SAMPLES = 20


class KernelProfile:
    """Sums the reservoirs of a run. Its size is bounded by the size of the kernel's code."""

    def __init__(self) -> None:
        self._samples_by_ip: Counter[int] = Counter()
        self._target_samples = 0

    def add(self, counts: Column, reservoirs: Column, target_samples: int) -> None:
        """Add a drain: each CPU's number of kernel samples, and its reservoir of addresses."""
        self._target_samples += target_samples
        for cpu in np.flatnonzero(counts).tolist():
            total = int(counts[cpu])
            kept = reservoirs[cpu][:total]
            ips, repeats = np.unique(kept, return_counts=True)
            scaled = repeats * (total / len(kept))
            self._samples_by_ip.update(dict(zip(ips.tolist(), scaled.tolist(), strict=True)))

    def functions(self) -> dict[str, int]:
        """The samples in each function, once sampling has ended.

        Reading the kernel's symbols is slow, so this is empty if there were too few to be shown.
        """
        least = max(NOTABLE_KERNEL_SHARE * self._target_samples, _MIN_SAMPLES)
        if self._samples_by_ip.total() < least:
            return {}
        symbols, _ = Kallsyms().symbols.find(np.array(list(self._samples_by_ip), np.uint64))
        totals: Counter[str] = Counter()
        for symbol, samples in zip(symbols.tolist(), self._samples_by_ip.values(), strict=True):
            totals[UNKNOWN if symbol == NA else LABELS[symbol]] += samples
        return {name: round(samples) for name, samples in totals.most_common()}
