"""Files that are opened at the moment of an exec, in case the process is gone a moment later.

Its mmap records are read tens of milliseconds after the kernel wrote them. By then a short program
has exited, and its file, or its whole container, may be gone too. `capture.execs` takes these
snapshots, and the code that opens mapped files falls back on them.
"""

import contextlib
import os
import time
from collections import deque
from dataclasses import dataclass

from memtrace.files.untrusted import File, OpenDirectory, open_regular
from memtrace.process import procfs

MAX_SNAPSHOTS = 64
LIFETIME_SECONDS = 5.0


@dataclass
class ExecSnapshot:
    """What was opened at one exec: the program, and more for a process in a container."""

    pid: int
    since: float
    program: File | None = None
    namespace: File | None = None  # holding it open keeps the mounts below `root` in place
    root: OpenDirectory | None = None
    process: procfs.ProcessInfo | None = None


class RecentExecSnapshots:
    """The snapshots of recent execs. One thread adds and expires them while another reads."""

    def __init__(self) -> None:
        self._snapshots: deque[ExecSnapshot] = deque(maxlen=MAX_SNAPSHOTS)

    def hold(self, pid: int) -> None:
        """Take a snapshot of a process that has just called exec."""
        snapshot = ExecSnapshot(pid, time.monotonic())
        with contextlib.suppress(OSError):
            namespace = File(os.open(f"/proc/{pid}/ns/mnt", os.O_RDONLY))
            if not os.path.samestat(namespace.status, os.stat("/proc/self/ns/mnt")):
                snapshot.namespace, snapshot.root = (
                    namespace,
                    OpenDirectory("/", f"/proc/{pid}/root"),
                )
                snapshot.process = procfs.process(pid)
        snapshot.program = open_regular(f"/proc/{pid}/exe")
        if snapshot.program or snapshot.root:
            self._snapshots.append(snapshot)

    def expire(self, seconds: float = LIFETIME_SECONDS) -> None:
        """Close the snapshots that are older than `seconds`."""
        while self._snapshots and time.monotonic() - self._snapshots[0].since >= seconds:
            self._snapshots.popleft()

    def all(self) -> list[ExecSnapshot]:
        """All the snapshots, newest first."""
        return list(self._snapshots)[::-1]

    def container_of(self, pid: int) -> ExecSnapshot | None:
        """The snapshot of a process's latest exec in another mount namespace than ours."""
        return next((each for each in self.all() if each.pid == pid and each.root), None)
