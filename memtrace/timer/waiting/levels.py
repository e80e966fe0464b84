"""The cache level, TLB outcome and snoop of the samples whose probes leave little doubt of them."""

import numpy as np

from memtrace.model.perf.datasrc import DTLB, LEVELS, LVL, LVL_NUM, SNOOP, Bits
from memtrace.model.samples import Column, Mask
from memtrace.timer.waiting.calibration import Calibration
from memtrace.timer.waiting.latency import Latencies

_SURE = 0.8
_FEWEST_PROBES = 8
_NOT_AVAILABLE, _HIT, _MISS = 1, 2, 4
_NO_LEVEL = 15
_LVL_FLAGS = {"l1": 8, "l2": 32, "l3": 64, "ram": 128}
_FIRST_TLB, _SECOND_TLB = 8, 16
_HITM = 16


def _with(data_src: Column, bits: Bits, cases: list[tuple[Mask, int]], otherwise: int) -> Column:
    values = np.select([mask for mask, _ in cases], [value for _, value in cases], otherwise)
    return data_src & ~np.uint64(bits.mask) | values.astype(np.uint64) << np.uint64(bits.shift)


def with_levels(
    data_src: Column, latencies: Latencies, moving: Mask, contended: Mask, machine: Calibration
) -> Column:
    """`moving` samples are in a stream or a tile, where late probes mislead."""
    settled = latencies.known & ~moving & ~contended
    probed = settled & ~latencies.is_rare & (latencies.probes >= _FEWEST_PROBES)
    cached = probed & (latencies.late_from_ram < 1 - _SURE) & (latencies.in_l1 < 1 - _SURE)
    levels = {
        "l1": latencies.known & ~contended & (latencies.in_l1 > _SURE),
        "l2": cached & (latencies.in_l2 > _SURE),
        "l3": cached & (latencies.in_l2 < 1 - _SURE) & (latencies.cached > machine.l2_ns),
        "ram": probed & (latencies.late_from_ram > _SURE),
    }
    flags = [(mask, _HIT | _LVL_FLAGS[name]) for name, mask in levels.items()]
    numbers = [(mask, LEVELS[name]) for name, mask in levels.items()]
    is_small = settled & latencies.on_small_page
    tlb = [
        (
            levels["l1"] | is_small & (latencies.tlb_misses < 1 - _SURE),
            _HIT | _FIRST_TLB | _SECOND_TLB,
        ),
        (is_small & probed & (latencies.tlb_misses > _SURE), _MISS | _SECOND_TLB),
    ]
    data_src = _with(data_src, LVL, flags, _NOT_AVAILABLE)
    data_src = _with(data_src, LVL_NUM, numbers, _NO_LEVEL)
    data_src = _with(data_src, DTLB, tlb, _NOT_AVAILABLE)
    return _with(data_src, SNOOP, [(contended, _HITM)], _NOT_AVAILABLE)
