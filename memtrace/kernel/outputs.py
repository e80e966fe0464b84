"""Detects back-pressure on this process's output, as when a pager has stopped reading."""

import contextlib
import fcntl
import os
import select
import stat


def full_outputs() -> set[int]:
    """The descriptors, among stdout, stderr and our pipes, on which a write would block."""
    poller, outputs = select.poll(), set()
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # The fd was closed after the listing.
            is_writable = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
            if is_writable and (fd in (1, 2) or stat.S_ISFIFO(os.fstat(fd).st_mode)):
                poller.register(fd, select.POLLOUT)
                outputs.add(fd)
    return outputs - {fd for fd, _ in poller.poll(0)}
