"""Attaches uprobes from a worker process, which passes their descriptors back.

If SIGKILL reaches a thread while it attaches a uprobe, the kernel can neither finish nor undo the
work, and breakpoints stay in the target. Killing memtrace does not kill the worker. It finishes the
attach, finds that nobody receives the probe, closes it and exits.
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
_WORKER_ENDED = "the process that attaches probes has ended"


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(type=socket.SOCK_SEQPACKET)


class UprobeAttacher:
    """The client of the worker. Any number of threads may use it at once."""

    def __init__(self) -> None:
        self._requests, worker_end = _socket_pair()
        with worker_end:
            self._process = workers.start(__name__, worker_end)

    def attach(
        self, program: int, file: int, points: Sequence[tuple[int, int]], pid: int, as_link: bool
    ) -> int:
        """Run `uprobes.attach_link` or `uprobes.attach_event` in the worker. Raises OSError."""
        request = json.dumps([points, pid, as_link]).encode()
        replies, worker_end = _socket_pair()
        with replies:
            with worker_end, contextlib.suppress(ConnectionError):  # The reply is then empty.
                socket.send_fds(self._requests, [request], [worker_end.fileno(), program, file])
            reply, fds, _, _ = socket.recv_fds(replies, _ERRNO.size, 1)
        if fds:
            os.set_inheritable(fds[0], False)
            return fds[0]
        if not reply:
            raise OSError(errno.EPIPE, _WORKER_ENDED)
        # Success without a descriptor means that the kernel dropped it, as our table is full.
        number = _ERRNO.unpack(reply)[0] or errno.EMFILE
        raise OSError(number, os.strerror(number))

    def close(self) -> None:
        """End the worker. The probes that it attached belong to us, and stay."""
        self._requests.shutdown(socket.SHUT_WR)  # A child of ours may hold a copy of the socket.
        self._requests.close()
        self._process.wait()


def _handle_request(request: bytes, reply_to: int, program: int, file: int) -> None:
    points, pid, as_link = json.loads(request)
    with socket.socket(fileno=reply_to) as replies, contextlib.ExitStack() as opened:
        opened.callback(os.close, program)
        opened.callback(os.close, file)
        attach = uprobes.attach_link if as_link else uprobes.attach_event
        try:
            probe = attach(program, file, points, pid)
        except OSError as error:
            replies.send(_ERRNO.pack(error.errno))
        else:
            opened.callback(os.close, probe)
            socket.send_fds(replies, [_ERRNO.pack(0)], [probe])


def serve() -> None:
    """The worker's main loop. Each request gets a thread, as attaching can block for long."""
    with socket.socket(fileno=sys.stdin.fileno()) as requests, ThreadPoolExecutor() as threads:
        while True:
            request, fds, _, _ = socket.recv_fds(requests, _MAX_REQUEST, 3)
            if not request:
                return
            threads.submit(_handle_request, request, *fds)
