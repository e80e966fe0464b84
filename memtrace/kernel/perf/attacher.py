"""Attaching uprobes from a process of its own.

If SIGKILL reaches a thread while it attaches a uprobe, the kernel can neither finish nor undo the
work, and breakpoints stay in the target. A kill of memtrace does not reach this process. It
finishes, finds that nobody takes the probe, closes it and ends.
"""

import contextlib
import errno
import json
import os
import socket
import struct
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from memtrace import workers
from memtrace.kernel.perf import uprobes

_MAX_REQUEST = 1 << 20
_ERRNO = struct.Struct("i")
_ENDED = "the process that attaches probes has ended"


def _pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(type=socket.SOCK_SEQPACKET)


class Attacher:
    """`uprobes.link` and `uprobes.event`, for any number of threads at once."""

    def __init__(self) -> None:
        self._requests, theirs = _pair()
        with theirs:
            self._process = workers.start(__name__, theirs)

    def _ask(self, function: str, program: int, file: int, *arguments: object) -> int:
        request = json.dumps([function, *arguments]).encode()
        replies, theirs = _pair()
        with replies:
            with theirs, contextlib.suppress(ConnectionError):  # Then there is no reply.
                socket.send_fds(self._requests, [request], [theirs.fileno(), program, file])
            reply, fds, _, _ = socket.recv_fds(replies, _ERRNO.size, 1)
        if fds:
            os.set_inheritable(fds[0], False)
            return fds[0]
        if not reply:
            raise OSError(errno.EPIPE, _ENDED)
        # A descriptor for which we have no room is dropped on its way.
        number = _ERRNO.unpack(reply)[0] or errno.EMFILE
        raise OSError(number, os.strerror(number))

    def link(
        self, program: int, file: int, points: Sequence[tuple[int, int]], pid: int, returns: bool
    ) -> int:
        """See `uprobes.link`."""
        return self._ask("link", program, file, points, pid, returns)

    def event(
        self, program: int, file: int, point: tuple[int, int], pid: int, returns: bool
    ) -> int:
        """See `uprobes.event`."""
        return self._ask("event", program, file, point, pid, returns)

    def close(self) -> None:
        """End the process. The probes that it made are ours, and stay."""
        self._requests.shutdown(socket.SHUT_WR)  # A child of ours may hold a copy of the socket.
        self._requests.close()
        self._process.wait()


def _answer(request: bytes, reply_to: int, program: int, file: int) -> None:
    function, *arguments = json.loads(request)
    with socket.socket(fileno=reply_to) as replies, contextlib.ExitStack() as opened:
        opened.callback(os.close, program)
        opened.callback(os.close, file)
        try:
            probe = (uprobes.link if function == "link" else uprobes.event)(
                program, file, *arguments
            )
        except OSError as error:
            replies.send(_ERRNO.pack(error.errno))
        else:
            opened.callback(os.close, probe)
            socket.send_fds(replies, [_ERRNO.pack(0)], [probe])


def serve() -> None:
    """Answer each request in a thread, as attaching a perf event can wait for a long time."""
    with socket.socket(fileno=sys.stdin.fileno()) as requests, ThreadPoolExecutor() as threads:
        while True:
            request, fds, _, _ = socket.recv_fds(requests, _MAX_REQUEST, 3)
            if not request:
                return
            threads.submit(_answer, request, *fds)
