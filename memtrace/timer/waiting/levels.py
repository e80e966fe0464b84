"""The cache level, TLB outcome and snoop of the samples whose probes leave little doubt of them."""

import numpy as np

from memtrace.model.fields import PATTERNS
from memtrace.model.perf.datasrc import DTLB, LEVELS, LVL, LVL_NUM, SNOOP, Bits
from memtrace.model.samples import Column, Mask
from memtrace.timer.waiting.evidence import Evidence
from memtrace.timer.waiting.hierarchy import FEWEST_PROBES, SURE

# The values of the bit fields of `union perf_mem_data_src`.
_NOT_AVAILABLE, _HIT, _MISS = 1, 2, 4
_NO_LEVEL = 15
_LVL_FLAGS = {"l1": 8, "l2": 32, "l3": 64, "ram": 128}
_FIRST_TLB, _SECOND_TLB = 8, 16
_HITM = 16


def _with(data_src: Column, bits: Bits, cases: list[tuple[Mask, int]], otherwise: int) -> Column:
    values = np.select([mask for mask, _ in cases], [value for _, value in cases], otherwise)
    return data_src & ~np.uint64(bits.mask) | values.astype(np.uint64) << np.uint64(bits.shift)


def with_levels(evidence: Evidence, patterns: Column) -> Column:
    """The samples' `data_src`, with what the evidence says of the level, the TLB and snooping."""
    data, data_src = evidence.data, evidence.samples["data_src"]
    is_contended = evidence.transfer_ns > 0
    is_private = evidence.has_address & ~is_contended
    # In a stream or a tile, the data were cached when they were used, whatever a late probe finds.
    is_scattered = is_private & ~data.has_locality & (patterns != PATTERNS["stream"])
    is_probed = is_scattered & (data.probes >= 2 * FEWEST_PROBES)
    is_cached = is_probed & (data.from_ram < 1 - SURE) & (data.in_l1 < 1 - SURE)
    levels = {
        "l1": is_private & (data.in_l1 > SURE),
        "l2": is_cached & (data.in_l2 > SURE),
        "l3": is_cached & (data.in_l2 < 1 - SURE) & (data.late_ns > evidence.machine.l2_ns),
        "ram": is_probed & (data.from_ram > SURE),
    }
    flags = [(mask, _HIT | _LVL_FLAGS[name]) for name, mask in levels.items()]
    numbers = [(mask, LEVELS[name]) for name, mask in levels.items()]
    hits_tlb = levels["l1"] | is_scattered & data.on_small_page & (data.in_tlb > SURE)
    misses_tlb = is_probed & data.on_small_page & (data.in_tlb < 1 - SURE)
    tlb = [(hits_tlb, _HIT | _FIRST_TLB | _SECOND_TLB), (misses_tlb, _MISS | _SECOND_TLB)]
    data_src = _with(data_src, LVL, flags, _NOT_AVAILABLE)
    data_src = _with(data_src, LVL_NUM, numbers, _NO_LEVEL)
    data_src = _with(data_src, DTLB, tlb, _NOT_AVAILABLE)
    return _with(data_src, SNOOP, [(is_contended, _HITM)], _NOT_AVAILABLE)
