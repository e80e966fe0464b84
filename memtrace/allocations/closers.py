"""Closing probes, which is slow, in threads of its own.

A close waits for every running program, also for one that holds the target until we have attached
a probe. A perf event waits under the lock that attaching needs, so the hold can then only run out.
Perf events that are in nobody's way are therefore kept until no hold is likely.
"""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait

from memtrace.kernel.perf import uprobes

MAX_KEPT = 256  # which bounds the time to close them at the end
_THREADS = 16


class Closers:
    """Takes over the descriptors that it is given."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_THREADS)
        self._kept: deque[int] = deque()
        self._closing: list[Future[None]] = []

    def begin(self, fds: list[int]) -> None:
        """Close probes now, without waiting for that."""
        self._closing = [each for each in self._closing if not each.done()]
        self._closing += [self._threads.submit(uprobes.remove, fd) for fd in fds]

    def wait(self) -> None:
        """Wait for the closes that have begun."""
        wait(self._closing)

    def keep(self, fds: list[int]) -> None:
        """Close probes later."""
        self._kept.extend(fds)
        self.begin([self._kept.popleft() for _ in range(len(self._kept) - MAX_KEPT)])

    def use_calm(self) -> None:
        """Close one kept probe. With more at once, those in line could meet the next hold."""
        if self._kept and all(each.done() for each in self._closing):
            self.begin([self._kept.popleft()])

    def close(self) -> None:
        """Close all probes, and wait for that."""
        self.begin(list(self._kept))
        self._kept.clear()
        self._threads.shutdown()
