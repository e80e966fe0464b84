"""Finding the keys of a table that no longer exist in the system, so that they can be evicted."""

from collections.abc import Callable, Collection, Iterable, Iterator

from memtrace.clock import kernel_time
from memtrace.kernel.proc import tasks
from memtrace.model.perf.records import KERNEL_PID

MIN_ENTRIES = 256  # a smaller table is never swept
GRACE_NS = 1_000_000_000  # a task runs on in the kernel for a while after it has gone from /proc


def _existing_pids(pids: Iterable[int]) -> Iterator[int]:
    return (pid for pid in pids if pid == KERNEL_PID or tasks.exists(pid))


class StaleKeySweep:
    """A mark-and-sweep for a table that is keyed by pid or cgroup id.

    Samples are processed some time after they were taken, so a key cannot be evicted at the moment
    when it is found to be gone. It is marked then, and evicted once the samples have passed the
    time of the mark. The system is asked only when the table has doubled since the last sweep, so
    the cost for each entry is constant.
    """

    def __init__(self, existing: Callable[[Iterable[int]], Iterable[int]] = _existing_pids) -> None:
        """`existing` lists at least those of some keys that still exist."""
        self._existing = existing
        self._threshold = MIN_ENTRIES
        self._marked: set[int] = set()
        self._marked_at = 0

    def unmark(self, key: int) -> None:
        """Note that the key is in use again, as when the kernel reuses a pid."""
        self._marked.discard(key)

    def stale(self, keys: Collection[int], time: int) -> set[int]:
        """Those of `keys` to evict now, given that all samples before `time` are done with."""
        if self._marked and time > self._marked_at + GRACE_NS:
            stale, self._marked = self._marked.intersection(keys), set()
            return stale
        if not self._marked and len(keys) > self._threshold:
            self._marked = set(keys).difference(self._existing(keys))
            self._marked_at = kernel_time()
            self._threshold = 2 * (len(keys) - len(self._marked)) + MIN_ENTRIES
        return set()
