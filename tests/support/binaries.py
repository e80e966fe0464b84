"""Opening a file as a binary that a live process has mapped."""

from memtrace.model.perf.records import Mmap
from memtrace.symbolize.binaries.live import LiveBinaries


def binary_at(path):
    path = path.resolve()
    return LiveBinaries(True).of(Mmap(0, 0, 0, 0, 0, 0, str(path), inode=path.stat().st_ino))
