"""Infers the size of the elements that an instruction walks over, and which bytes of them it uses.

The evidence is the instruction's `Footprint`, which comes from decoding the surrounding loop, and
the pattern of its sampled addresses. No debug information is needed. Throughout, `site` holds the
rows of one instruction.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from memtrace.analysis.advice.finding import most_common
from memtrace.analysis.advice.patterns.accesses import footprint_of
from memtrace.analysis.tally import group
from memtrace.model.groupby import groups
from memtrace.model.program.footprint import IRREGULAR, LINE, SOME_STRIDE, Footprint
from memtrace.model.samples import NA, Column, Samples, distinct_values

MAX_STRIDE = 1 << 16
_GCD_WINDOW = 8  # This many random gaps have a common factor only one time in 250.
_DEFAULT_ACCESS_SIZE = 8
_NEARBY_CODE_BYTES = 1024
_MAX_USED_RUNS = 8  # With more separate runs of used bytes, the code uses the whole element.
_MAX_DELTAS = 300  # how many address deltas are searched for a matrix's row length


class ElementUse(NamedTuple):
    """How a piece of code uses the elements that it visits."""

    stride: int
    offsets: frozenset[int]  # the used bytes, relative to the sampled access and modulo the stride
    fetched: float  # the average bytes per element of the cache lines that hold the used bytes
    is_sequential: bool  # It goes from each element to the next.


def _address_spacing(addresses: Column) -> int:
    """Return the step of the grid on which most addresses lie, or 0 if there is none.

    The GCD is taken over short windows and put to a vote, which tolerates several arrays with
    different bases, and a few wrong addresses.
    """
    gaps = np.diff(distinct_values(addresses))
    windows = gaps[: len(gaps) // _GCD_WINDOW * _GCD_WINDOW].reshape(-1, _GCD_WINDOW)
    steps, counts = np.unique(np.gcd.reduce(windows, axis=1), return_counts=True)
    return int(steps[counts.argmax()]) if 2 * counts.max(initial=0) > len(windows) else 0


def address_deltas(site: Samples) -> NDArray[np.float64]:
    """Return the change of address from each sample to the same thread's next sample."""
    order = np.lexsort((site["since"], site["tid"]))
    same_thread = np.diff(site["tid"][order]) == 0
    return np.array(np.diff(site["addr"][order].view(np.int64))[same_thread], np.float64)


def _is_sweep(site: Samples) -> bool:
    """Whether the addresses advance by about the same distance between samples, modulo their span.

    This is the Rayleigh test: each delta is an angle, and the length of the mean unit vector is
    near 1 if they agree, and near 0 if they are random.
    """
    deltas, span = address_deltas(site), int(site["addr"].max() - site["addr"].min())
    if len(deltas) <= 20:
        return False
    agreement = abs(np.exp(2j * np.pi * deltas / span).mean())
    return bool(agreement > max(0.3, 3 / np.sqrt(len(deltas))))


def matrix_row_length(site: Samples) -> int:
    """Return the row length of a matrix whose stride the registers did not reveal, or 0.

    Between samples the row is arbitrary, but the column advances by about the same amount. So the
    deltas agree modulo the row length, and the Rayleigh test is tried for every possible length.
    """
    deltas = address_deltas(site)[:_MAX_DELTAS]
    if len(deltas) < _MAX_DELTAS // 4:
        return 0
    lengths = np.arange(2 * LINE, MAX_STRIDE + 1, 4)
    vectors = (np.exp(2j * np.pi * delta / lengths) for delta in deltas)
    agreement = abs(sum(vectors, np.zeros(len(lengths), complex))) / len(deltas)
    length = int(lengths[agreement.argmax()])
    _, counts = np.unique(np.round(deltas / length), return_counts=True)
    rows_vary = 8 * counts.max() < len(deltas)
    return length if agreement.max() > 0.5 and rows_vary else 0


def related_accesses(site: Samples, rows: Samples, footprint: Footprint) -> Samples:
    """Select the rows of other instructions that work on the same elements at the same time."""
    ip, addresses = int(site["ip"][0]), site["addr"]
    inside = (rows["addr"] + np.uint64(MAX_STRIDE) >= addresses.min()) & (rows["ip"] != ip)
    others = rows.take(inside & (rows["addr"] <= addresses.max() + np.uint64(MAX_STRIDE)))
    if footprint.is_whole:
        others = others.take(abs(others["ip"].view(np.int64) - ip) < _NEARBY_CODE_BYTES)
    began, ended = int(site["since"].min()), int(site["until"].max())
    margin = (ended - began) // 10  # This excludes code that only initializes the elements.
    others = others.take((others["until"] >= began + margin) & (others["since"] <= ended - margin))
    kept = np.ones(len(others), bool)
    for _, chosen in groups(others["ip"]) if footprint.is_whole else ():
        other = footprint_of(others.take(chosen))
        if other and other.is_whole and other.stride >= LINE:
            kept[chosen] = False  # If it is in the same loop, `footprint` includes its bytes.
    return others.take(kept)


def _bytes_used_by(others: Samples, site: Samples, stride: int) -> set[int] | None:
    """Return the offsets that related accesses use, or None if they are all over the element."""
    addresses = np.sort(site["addr"])
    nearest = addresses[np.minimum(np.searchsorted(addresses, others["addr"]), len(addresses) - 1)]
    offsets = ((others["addr"] - nearest).view(np.int64) % stride).astype(np.uint64)
    accesses = group(Samples(others.columns | {"offset": offsets}), ["offset", "footprint"])
    counts = np.bincount(offsets.astype(np.intp), others["samples"].astype(float), stride)
    is_frequent = counts >= max(2, site.total() / 500)  # A few samples have a wrong address.
    if counts[~is_frequent].sum() > site.total() / 10:
        return None
    used: set[int] = set()
    accesses = accesses.take(is_frequent[accesses["offset"].astype(np.intp)])
    decoded = set(accesses["offset"][accesses["footprint"] != NA].tolist())
    pairs = zip(accesses["offset"].tolist(), accesses["footprint"].tolist(), strict=True)
    for offset, packed in pairs:
        if packed != NA:
            footprint = Footprint.unpack(packed)
            if IRREGULAR < footprint.stride < LINE:
                return None  # This is an inner loop over the element.
            used.update((offset + each) % stride for each in footprint.offsets)
        elif offset not in decoded:
            used.update(each % stride for each in range(offset, offset + _DEFAULT_ACCESS_SIZE))
    return used


def _fetched_bytes(site: Samples, offsets: set[int], stride: int) -> float:
    """Return the average bytes per element of the cache lines that hold the used offsets."""
    step = int(np.gcd(stride, LINE))
    first = most_common(Samples(site.columns | {"phase": site["addr"] % np.uint64(step)}), "phase")
    cycle = LINE // step  # After this many elements, their alignment within a line repeats.
    starts = first + stride * np.arange(cycle)[:, None]
    lines = (starts + np.array(list(offsets))) % (stride * cycle) // LINE
    return LINE * len(distinct_values(lines.ravel())) / cycle


def element_use(
    site: Samples, others: Samples, footprint: Footprint, type_size: int
) -> ElementUse | None:
    """Return None if the instruction walks no elements, or if their size cannot be told.

    `others` comes from `related_accesses`. `type_size` comes from debug information, or is 0.
    """
    spacing = _address_spacing(site["addr"])
    stride = spacing if footprint.stride in (IRREGULAR, SOME_STRIDE) else footprint.stride
    is_matrix = 0 < spacing < LINE <= stride  # Each pass starts at another offset.
    if is_matrix or not 0 < stride <= MAX_STRIDE:
        return None
    also_used = _bytes_used_by(others, site, stride) if len(others) else set()
    if also_used is None:
        return None
    offsets = {offset % stride for offset in footprint.offsets} | also_used
    if sum((offset - 1) % stride not in offsets for offset in offsets) > _MAX_USED_RUNS:
        return None
    if stride < type_size <= MAX_STRIDE and type_size % stride == 0 and footprint.stride:
        # Evenly spaced members of one struct look like the elements of an unrolled loop.
        offsets = {each + start for each in offsets for start in range(0, type_size, stride)}
        stride = type_size
    is_sequential = footprint.stride != IRREGULAR or _is_sweep(site)
    fetched = _fetched_bytes(site, offsets, stride)
    return ElementUse(stride, frozenset(offsets), fetched, is_sequential)
