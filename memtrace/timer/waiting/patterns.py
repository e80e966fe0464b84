"""Classifying each sampled instruction by how it walks memory. This is the key `pattern`.

The code says whether an address advances by a stride, and which loads it comes from. The samples
say whether those loads miss, and reveal strides that the code hides behind calls.
"""

import numpy as np

from memtrace.model.fields import PATTERNS
from memtrace.model.program.traits import FORM_MASK, AddressForm
from memtrace.model.samples import NA, Column, Mask
from memtrace.timer.waiting.code import LINE
from memtrace.timer.waiting.evidence import Evidence
from memtrace.timer.waiting.peers import Peers, only
from memtrace.timer.waiting.words import IRREGULAR, UNKNOWN_STRIDE, Floats, LoopKind, OriginKind

# A load delays the one that it feeds if it has at least this fraction of that one's misses.
_SUBSTANTIAL = 1 / 5
_FUNCTION_BYTES = 256  # Instructions that are so close together are taken to walk one structure.


def is_sequential(evidence: Evidence) -> Mask:
    """Whether the address advances by a stride, for long enough that prefetchers can follow."""
    data, stride = evidence.data, evidence.shape.stride
    # A short run, such as a string's characters, waits for its first line like any single load.
    is_short = (stride <= 2 * LINE) & (data.from_ram > 1 / 2) & ~data.has_locality
    is_regular: Mask = (stride != IRREGULAR) & ~is_short | (evidence.motion.speed > 0)
    return evidence.sites.mean(only(evidence.has_address, is_regular)) > 1 / 2


def _misses_at(evidence: Evidence, misses: Floats, distance: np.ndarray) -> Floats:
    """For each sample, the misses of the instruction that is `distance` bytes from its own.

    `misses` has the total of each sample's own instruction.
    """
    is_first = evidence.sites.is_first
    pid, ip = evidence.samples["pid"][is_first], evidence.samples["ip"][is_first]
    other_ip = ip + distance[is_first].astype(np.uint64)
    both = Peers(np.tile(pid, 2), np.concatenate([ip, other_ip]))
    sums = both.sum(np.append(misses[is_first], np.zeros(len(ip))))
    by_site = np.empty(len(ip))
    by_site[evidence.sites.ids[is_first]] = sums[len(ip) :]
    return np.where(distance, by_site[evidence.sites.ids], 0)


def _dependence(evidence: Evidence, sequential: Mask) -> tuple[Mask, Mask]:
    """Whether the address is known to come from a load that misses, and whether known not to."""
    origin, samples = evidence.origin, evidence.samples
    misses = (1 - evidence.data.in_l1) * ~sequential * ~evidence.is_prefetch
    own = evidence.sites.sum(misses)
    feeding = np.max([_misses_at(evidence, own, each) for each in origin.feeders], axis=0)
    is_linked = (origin.kind == OriginKind.LINKED) | (evidence.shape.kind >= LoopKind.CHAIN)
    is_dependent = is_linked | (feeding > _SUBSTANTIAL * own)

    # Where the address came from unseen code, the rest of the process can still settle it.
    is_unseen = (origin.kind == OriginKind.UNKNOWN) & (evidence.shape.kind != LoopKind.INDEPENDENT)
    nearby = Peers(samples["pid"], samples["ip"] // _FUNCTION_BYTES)
    is_dependent |= is_unseen & (nearby.sum(misses * is_linked) > _SUBSTANTIAL * own)
    nothing_else_misses = evidence.processes.sum(misses) - own < _SUBSTANTIAL * own
    was_analyzed = evidence.sites.sum(samples.get("address_origin") != NA) > 0
    cannot_be_fed = was_analyzed & nothing_else_misses & (origin.loads_pointer == 0)
    return is_dependent, ~is_unseen | cannot_be_fed | evidence.is_prefetch


def classify(evidence: Evidence) -> Column:
    """The column `pattern_code`, which is the same for all samples of a site."""
    shape, sites = evidence.shape, evidence.sites
    sequential = is_sequential(evidence)
    is_dependent, is_independent = _dependence(evidence, sequential)
    has_stride = (shape.stride != IRREGULAR) & (shape.stride != UNKNOWN_STRIDE)
    has_locality = sites.mean(only(evidence.has_address, evidence.data.has_locality)) > 1 / 2
    uses_every_line = np.where(has_stride, shape.stride <= LINE * shape.lines, has_locality)
    cases = {
        "contended": sites.mean(only(evidence.has_address, evidence.transfer_ns > 0)) > 1 / 2,
        "dependent": is_dependent & (shape.stride == IRREGULAR),
        "stream": sequential & uses_every_line,
        "strided": sequential,
    }
    codes = [PATTERNS[name] for name in cases]
    otherwise = np.where(is_independent, np.uint64(PATTERNS["independent"]), np.uint64(NA))
    otherwise = np.where(is_dependent, np.uint64(PATTERNS["dependent"]), otherwise)
    return np.select(list(cases.values()), np.array(codes, np.uint64), otherwise)


def as_shown(patterns: Column, traits: Column) -> Column:
    """Call a walk down a column `strided`, even if the rows are allocated separately.

    No prefetcher follows such a walk, so its waiting is estimated as that of independent loads.
    """
    is_column = (traits != NA) & (traits & np.uint64(FORM_MASK) == AddressForm.ROW_TABLE)
    is_column &= patterns == PATTERNS["independent"]
    return np.where(is_column, np.uint64(PATTERNS["strided"]), patterns)
