"""A thread that opens a process's files as soon as it calls exec.

The side-band records are read only every few tens of milliseconds. By then a very short program,
and its mount namespace, may be gone. This thread has its own events, which wake it at each exec.
"""

import mmap
import os
import select
import sys
import threading
from collections.abc import Callable

from memtrace.kernel.perf.ring import Rings
from memtrace.kernel.topology import online_cpus
from memtrace.model.perf import records
from memtrace.model.perf.attr import SW_DUMMY, TYPE_SOFTWARE, Attr, Flag
from memtrace.symbolize.binaries.exec_snapshot import RecentExecSnapshots

_IDLE_MS = 2500
_RING_PAGES = 4


class ExecEvents:
    """Reports the execs of one command and its descendants or, without one, of all `is_target`.

    Its ring buffers wake poll() at once. The kernel also wakes them at each fork and exit.
    """

    def __init__(self, command: int | None, is_target: Callable[[int], bool]) -> None:
        flags = Flag.COMM | Flag.COMM_EXEC
        if command:
            flags |= Flag.DISABLED | Flag.INHERIT | Flag.ENABLE_ON_EXEC
        attr = Attr(TYPE_SOFTWARE, config=SW_DUMMY, flags=flags, wakeup_events=1)
        self.rings = Rings(attr, online_cpus(), _RING_PAGES * mmap.PAGESIZE, command or -1)
        self._is_target = is_target

    def read(self) -> list[int]:
        """The processes that have called exec since the last call."""
        pids = (
            int.from_bytes(body[:4], sys.byteorder)
            for kind, misc, body in self.rings.records()
            if kind == records.COMM and misc & records.MISC_COMM_EXEC
        )
        return list(filter(self._is_target, pids))


class ExecWatcher:
    """Takes a snapshot of each process that `events` reports. Closing it closes `events` too."""

    def __init__(self, events: ExecEvents, snapshots: RecentExecSnapshots) -> None:
        self._events, self._rings = events, events.rings
        self._snapshots = snapshots
        self._stop = os.eventfd(0)
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def _run(self) -> None:
        poller = select.poll()
        poller.register(self._stop, select.POLLIN)
        self._rings.wake(poller)
        while self._stop not in (ready := dict(poller.poll(_IDLE_MS))):
            for pid in self._events.read():
                self._snapshots.hold(pid)
            self._snapshots.expire()
            for fd, happened in ready.items():
                if happened & (select.POLLHUP | select.POLLERR):
                    poller.unregister(fd)  # Otherwise poll() would never block again.

    def close(self) -> None:
        """Stop the thread, and release every snapshot that it holds."""
        os.eventfd_write(self._stop, 1)
        self._thread.join()
        os.close(self._stop)
        self._rings.close()
        self._snapshots.expire(0)
