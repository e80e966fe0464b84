"""Indexes the records read from a perf ring buffer with numpy, without a Python loop.

A busy machine emits far more mmap and fork records than a run needs. The index lets the caller
select by type and pid, and parse only those.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

_TYPE_LIMIT = 64  # The kernel's record types are all below this.


def _record_starts(kinds: NDArray[np.uint32], sizes: NDArray[np.uint16]) -> NDArray[np.intp]:
    """Find the 8-byte words that are record headers.

    `kinds` and `sizes` hold what each word's type and size would be if it were a header. Every word
    with a plausible pair is a candidate. A candidate's record normally ends where the next
    candidate starts. Where it does not, which is rare, the candidates inside it are payload and are
    struck out. The first word is known to be a header, so working forwards settles them all.
    """
    starts = np.flatnonzero((kinds < _TYPE_LIMIT) & (sizes != 0))
    ends = starts + sizes[starts] // 8
    is_header = np.ones(len(starts), bool)
    for candidate in np.flatnonzero(ends != np.append(starts[1:], len(kinds))).tolist():
        if is_header[candidate]:
            is_header[candidate + 1 : np.searchsorted(starts, ends[candidate])] = False
    return starts[is_header]


class RecordIndex:
    """The type, pid and time of each record in `data`, as arrays.

    Every record must end with its timestamp. `pids` is meaningful for the types whose body starts
    with a pid, which most do.
    """

    def __init__(self, data: bytes) -> None:
        u32s, u16s = np.frombuffer(data, np.uint32), np.frombuffer(data, np.uint16)
        starts = _record_starts(u32s[::2], u16s[3::4])
        self._data, self._starts = data, starts
        self._ends = starts + u16s[3::4][starts] // 8
        self._miscs = u16s[2::4][starts]
        self.kinds = u32s[::2][starts]
        self.pids = u32s[2::2][starts]
        self.parents = u32s[3::2][starts]  # meaningful only for PERF_RECORD_FORK
        self.times = np.frombuffer(data, np.uint64)[self._ends - 1]

    def take(self, rows: NDArray[np.bool_]) -> Iterator[tuple[int, int, bytes, int]]:
        """Yield the type, misc field, body and time of the records that the mask selects."""
        columns = (self.kinds, self._miscs, self._starts, self._ends, self.times)
        for kind, misc, start, end, time in zip(*(c[rows].tolist() for c in columns), strict=True):
            yield kind, misc, self._data[8 * start + 8 : 8 * end], time
