"""Closes probes in background threads, because closing one is slow.

A close waits for every running BPF program, including one that holds the target until a new probe
is attached. A perf event does that waiting under the lock that attaching needs, so the hold could
only end by timing out. The closing of perf events that do no harm is therefore deferred until no
hold is likely.
"""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait

from memtrace.kernel.perf import uprobes

MAX_DEFERRED = 512  # This bounds the time that it takes to close them at the end of a run.
_THREADS = 16


class ProbeReaper:
    """Takes ownership of the descriptors that it is given."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_THREADS)
        self._deferred: deque[int] = deque()
        self._closing: list[Future[None]] = []

    def close_now(self, fds: list[int]) -> None:
        """Start closing probes, without waiting for that to finish."""
        self._closing = [each for each in self._closing if not each.done()]
        self._closing += [self._threads.submit(uprobes.remove, fd) for fd in fds]

    def wait(self) -> None:
        """Wait for the closes that have been started."""
        wait(self._closing)

    def defer(self, fds: list[int]) -> None:
        """Queue probes to be closed later. Past the cap, the oldest are closed now."""
        self._deferred.extend(fds)
        excess = len(self._deferred) - MAX_DEFERRED
        self.close_now([self._deferred.popleft() for _ in range(excess)])

    def close_when_idle(self) -> None:
        """Close one deferred probe. If more were started, they could delay the next attach."""
        if self._deferred and all(each.done() for each in self._closing):
            self.close_now([self._deferred.popleft()])

    def close(self) -> None:
        """Close all probes, and wait for that."""
        self.close_now(list(self._deferred))
        self._deferred.clear()
        self._threads.shutdown()
