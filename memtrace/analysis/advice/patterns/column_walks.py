"""The `sparse_lines` finding for loops that walk down the columns of a matrix.

Such a loop uses one element of each cache line, and comes back for the next only after a whole
column. The instructions must show the walk: either a wide stride, or a table of row pointers with a
fixed index. They must also show a long loop, since a tile and the taps of a filter look the same
but are harmless by themselves. All the matrices that one loop nest walks are one finding.
"""

from collections.abc import Iterator

import numpy as np

from memtrace.analysis.advice.finding import Finding
from memtrace.analysis.advice.gain import Saving, speedup_without
from memtrace.analysis.advice.languages import Language
from memtrace.analysis.advice.patterns.accesses import (
    AccessScope,
    HotAccess,
    clusters,
    cpu_time,
    data_size,
    rows_of,
    wait_share,
)
from memtrace.analysis.advice.patterns.elements import address_deltas, matrix_row_length
from memtrace.model.perf import datasrc
from memtrace.model.program.footprint import LINE
from memtrace.model.program.traits import UNKNOWN_STRIDE, AddressForm
from memtrace.model.samples import Samples, distinct_values
from memtrace.model.units import format_size

_MIN_SIZE = 256 << 10  # A smaller matrix stays in the L2 cache, and its columns in the L1.
_MIN_ROWS, _MIN_COLUMNS = 16, 6
_MAX_TILE_ROWS = 160  # Tiles have up to 128 rows, and the estimate of a trip count is rough.
_MAX_TAPS, _MIN_DELTAS = 12, 20
_MIN_TIME_SHARE = 0.1
_SHORT_LOOP, _UNROLLED_ROW = 96, 16  # instructions
_LOOP_BYTES, _BYTES_PER_INSTRUCTION = 128, 5
# These constants are assumed. An exchange also lets the compiler vectorize a short loop, which
# gains even where little waiting was measured. Tiles still fetch every line once from far away.
_VECTOR_FACTOR, _MIN_EXCHANGE_SPEEDUP = 1.4, 6.0
_TILE_EXPONENT, _MIN_TILE_SPEEDUP, _MAX_TILE_SPEEDUP = 0.55, 2.0, 3.4
# After an exchange, each line is still fetched once, but in order, at this share of its cost now.
_PREFETCHED_COST, _USUAL_ELEMENT = 0.5, 4


def _row_stride(access: HotAccess) -> int:
    """The bytes from one row to the next, or 0 if the instruction has no wide stride."""
    stride = access.traits.stride
    if stride == UNKNOWN_STRIDE:
        return matrix_row_length(access.rows)
    return stride if stride >= 2 * LINE else 0


def visits_many_columns(access: HotAccess, stride: int) -> bool:
    """A loop over an array of structs has a wide stride too, but it stays at one offset."""
    return len(distinct_values(access.rows["addr"] % np.uint64(stride))) >= _MIN_COLUMNS


def _jumps_between_rows(access: HotAccess, size: int) -> bool:
    """Whether consecutive samples are far apart, as they are if each column is soon finished."""
    deltas = np.abs(address_deltas(access.rows))
    return bool(len(deltas) >= _MIN_DELTAS and np.median(deltas) > size / 16)


def _moves_down_columns(access: HotAccess, size: int, stride: int) -> bool:
    """Whether consecutive samples are on unrelated rows, but in nearly the same column."""
    angles = 2 * np.pi * address_deltas(access.rows) / stride
    return _jumps_between_rows(access, size) and bool(np.cos(angles).mean() > 0.7)


def _walks_whole_columns(access: HotAccess) -> bool:
    size, trips = data_size(access.rows), access.traits.trip_count
    if size < _MIN_SIZE or not access.is_own_code:
        return False
    is_tall = trips > _MAX_TILE_ROWS if trips else _jumps_between_rows(access, size)
    if access.traits.form == AddressForm.ROW_TABLE:
        return is_tall
    stride = _row_stride(access)
    if not stride or size < _MIN_ROWS * stride or not visits_many_columns(access, stride):
        return False
    if 2 < trips <= _MAX_TAPS and not access.traits.is_copy:  # The outer loops then decide.
        return _moves_down_columns(access, size, stride)
    return is_tall or (trips >= _MIN_ROWS and 4 * trips * stride >= size)


def _is_unrolled_copy(access: HotAccess, walk: HotAccess) -> bool:
    """Whether it is another row of an unrolled walk, though its own stride could not be traced."""
    is_untraced = walk.traits.stride == UNKNOWN_STRIDE and not access.traits.stride
    return is_untraced and access.is_near(walk) and access.shares_data_with(walk)


def _has_same_rows(one: HotAccess, other: HotAccess) -> bool:
    return one.is_near(other) and one.traits[:2] == other.traits[:2]  # the form and the stride


def _transposes(scope: AccessScope, walk: HotAccess) -> bool:
    """Whether the loop copies between a column and a row, so that an exchange only swaps them."""
    if not walk.traits.is_copy:
        return False
    rows, other_side = scope.rows, datasrc.STORE if walk.is_load else datasrc.LOAD
    is_in_loop = abs(rows["ip"].view(np.int64) - walk.ip) < _LOOP_BYTES
    is_partner = (rows["mem_op"] & np.uint64(other_side) != 0) & (rows["ip"] != walk.ip)
    partners = rows.take(is_in_loop & is_partner)
    # If the other side is a small vector, such as a sum for each row, an exchange does help.
    is_vector = walk.is_load and partners.total() >= 8 and data_size(partners) < _MIN_SIZE
    return not is_vector


def _is_short_loop(walk: HotAccess) -> bool:
    """A loop that the compiler has unrolled is longer, but it also visits more lines."""
    limit = max(_SHORT_LOOP, _UNROLLED_ROW * int(walk.loop.lines[0]))
    return not walk.traits.has_calls and bool(walk.loop.instructions[0] <= limit)


def _loop_rows(scope: AccessScope, walks: list[HotAccess]) -> Samples:
    """The rows of the walks, and of the other accesses in their short loops.

    A fix rewrites the whole loop, and any of its accesses may be where the samples land.
    """
    ips = scope.rows["ip"].view(np.int64)
    is_inside = np.zeros(len(ips), bool)
    for walk in walks:
        length = int(walk.loop.instructions[0]) if _is_short_loop(walk) else 0
        is_inside |= abs(ips - walk.ip) <= length * _BYTES_PER_INSTRUCTION
    return scope.rows.take(is_inside)


def _finding(scope: AccessScope, walks: list[HotAccess], first: HotAccess) -> Finding:
    rows, needs_tiles = rows_of(walks), any(_transposes(scope, each) for each in walks)
    finding, stride = scope.new_finding("sparse_lines", rows), _row_stride(first)
    if first.traits.stride == UNKNOWN_STRIDE:  # If it is unrolled, each instruction skips rows.
        same_matrix = rows_of(each for each in walks if each.shares_data_with(first))
        stride = matrix_row_length(same_matrix) or stride
    used = len(first.footprint.runs[0]) if first.footprint else None
    finding.details = {"stride": stride or None, "bytes_used": used, "members": [], "type": None}
    finding.details["fix"] = "tile" if needs_tiles else "exchange"
    layout = f"are {stride:,} bytes apart" if stride else "are allocated separately"
    finding.evidence = [
        f"The inner loop goes down the columns of {format_size(data_size(rows))} of data, whose "
        f"rows {layout}. So each step needs another cache line"
        + (f", and uses {used} of its {LINE} bytes." if used else ".")
    ]
    loop = _loop_rows(scope, walks)
    if needs_tiles:
        finding.evidence.append("The same loop goes along the rows of another array.")
        finding.remedy = (
            "Work in tiles of about 32 by 32 elements: two outer loops choose a tile, and the "
            "present two stay inside it. Exchanging the loops would only move the problem to the "
            "other array."
        )
        speedup = speedup_without(wait_share(loop)) ** _TILE_EXPONENT
        speedup = min(max(speedup, _MIN_TILE_SPEEDUP), _MAX_TILE_SPEEDUP)
    else:
        still_fetched = _PREFETCHED_COST * (used or _USUAL_ELEMENT) / LINE
        speedup = speedup_without(wait_share(loop) * (1 - still_fetched))
        finding.remedy = (
            "Exchange the loops, so that the inner one steps through adjacent elements. If their "
            "order is fixed, store the data transposed, or process a strip of columns at a time."
        )
        if _is_short_loop(first):
            factor = 1 if first.language is Language.GO else _VECTOR_FACTOR  # Go has no vectorizer.
            speedup = max(factor * speedup, _MIN_EXCHANGE_SPEEDUP)
    if stride and stride % (8 * LINE) == 0:
        finding.remedy += (
            f" For a part of the gain, pad each row by {LINE} bytes, since rows of this length "
            "compete for a few cache sets."
        )
    finding.saving = Saving.by_speedup(cpu_time(loop), speedup)
    return finding


def find(scope: AccessScope) -> Iterator[Finding]:
    """Yield a finding for each loop nest that walks whole columns."""
    strided = [
        each
        for each in scope.accesses
        if each.traits.stride >= 2 * LINE or each.traits.form == AddressForm.ROW_TABLE
    ]
    nests = clusters(strided, HotAccess.is_near)
    for nest in (n for n in nests if scope.matters(rows_of(n), _MIN_TIME_SHARE, "cpu_ns")):
        if whole := list(filter(_walks_whole_columns, nest)):
            # A short loop inside a column walk, such as a filter's, has the same cause.
            walks = [each for each in nest if any(_has_same_rows(each, one) for one in whole)]
            walks += [a for a in scope.accesses if any(_is_unrolled_copy(a, w) for w in walks)]
            if scope.matters(rows_of(walks), _MIN_TIME_SHARE, "cpu_ns"):
                yield _finding(scope, walks, whole[0])
