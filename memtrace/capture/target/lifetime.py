"""Checks that the processes and threads named by -p and --tid exist, and notices when they exit.

Each is held by a file descriptor, so a reused id is never mistaken for the target.
"""

import os
import select
from collections.abc import Iterable
from contextlib import ExitStack

from memtrace.kernel.proc import tasks
from memtrace.model.errors import MemtraceError


def _process_is_running(pidfd: int) -> bool:
    poller = select.poll()
    poller.register(pidfd, select.POLLIN)
    return not poller.poll(0)


def _thread_is_running(stat_fd: int) -> bool:
    try:
        return os.pread(stat_fd, 4096, 0).rpartition(b") ")[2][:1] not in b"ZX"
    except ProcessLookupError:
        return False


class TaskHandles:
    """A set of processes and threads.

    An id that does not exist is left out with a warning. If none exists, that is an error.
    """

    def __init__(self, pids: Iterable[int], tids: Iterable[int], stack: ExitStack) -> None:
        self.pidfds: dict[int, int] = {}  # by pid
        self.thread_fds: dict[int, int] = {}  # /proc/TID/task/TID/stat, by tid
        missing, zombies = [], []
        for pid in dict.fromkeys(pids):
            if (process := tasks.process_of(pid)) not in (pid, None):
                raise MemtraceError(f"{pid} is a thread; use --tid {pid}, or -p {process}")
            try:
                self.pidfds[pid] = fd = tasks.open_pidfd(pid)
            except OSError:
                missing.append(f"no such process: {pid}; look its pid up with pgrep")
                continue
            stack.callback(os.close, fd)
            if not _process_is_running(fd):
                zombies.append(f"process {pid} has already exited")
        for tid in dict.fromkeys(tids):
            try:
                fd = os.open(f"/proc/{tid}/task/{tid}/stat", os.O_RDONLY)
            except OSError:
                missing.append(f"no such thread: {tid}; look its id up with ps -L")
                continue
            stack.callback(os.close, fd)
            if _thread_is_running(fd) or len(tasks.threads(tid)) <= 1:
                self.thread_fds[tid] = fd
            else:
                missing.append(f"thread {tid} has exited; for the others, use -p {tid}")
        if missing and not (self.pidfds or self.thread_fds):
            raise MemtraceError(missing[0])
        self.notes = missing + zombies

    def have_exited(self) -> bool:
        """Whether all of them have exited. An empty set never has."""
        return bool(self.pidfds or self.thread_fds) and not (
            any(map(_process_is_running, self.pidfds.values()))
            or any(map(_thread_is_running, self.thread_fds.values()))
        )
