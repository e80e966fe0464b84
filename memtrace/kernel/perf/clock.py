"""Measures the offset between perf's default clock and CLOCK_MONOTONIC.

perf stamps samples with the scheduler's clock unless told otherwise, and no system call reads that
clock. The offset is needed to compare such a recording with timestamps from other sources.
"""

import contextlib
import mmap
import sys

from memtrace.clock import kernel_time
from memtrace.kernel.perf.ring import Ring
from memtrace.model.errors import MemtraceError
from memtrace.model.perf.attr import SW_DUMMY, TYPE_SOFTWARE, Attr, Flag, Sample

_TRIES = 4


def perf_clock_lead() -> int | None:
    """How many ns perf's clock is ahead of CLOCK_MONOTONIC, or None if perf is not permitted.

    Each try makes the kernel emit one record between two readings of CLOCK_MONOTONIC. The try whose
    readings are closest together is the most accurate.
    """
    flags = Flag.MMAP_DATA | Flag.SAMPLE_ID_ALL | Flag.EXCLUDE_KERNEL
    attr = Attr(TYPE_SOFTWARE, config=SW_DUMMY, sample_type=Sample.TIME, flags=flags)
    try:
        ring = Ring(attr, 0, -1, mmap.PAGESIZE)
    except (OSError, MemtraceError):
        return None
    readings = []
    with contextlib.closing(ring):
        for _ in range(_TRIES):
            before = kernel_time()
            with mmap.mmap(-1, mmap.PAGESIZE):  # Its MMAP record ends with a perf timestamp.
                after = kernel_time()
            if records := ring.read():
                readings.append(
                    (after - before, int.from_bytes(records[-8:], sys.byteorder) - after)
                )
    return min(readings)[1] if readings else None
