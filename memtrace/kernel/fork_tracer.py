"""Stops a forked child before its first instruction, by tracing the forking thread with ptrace.

A new child has none of its parent's uprobes, so it must not run until it has its own. The parent is
traced only for the length of the fork. Neither process is sent a signal, and their parents see no
stop.

The tracer is a worker process, because ptrace stops would confuse our own waits for a command. Each
fork gets a thread in the worker. When that thread ends, for whatever reason, the kernel resumes its
tracees.
"""

import contextlib
import ctypes
import os
import signal
import socket
import struct
import sys
import threading
import time

from memtrace import workers

TIMEOUT = 1.0  # seconds
_POLL_INTERVAL = 0.0002  # seconds
_REQUEST = struct.Struct("=?I")  # whether to stop or to release a child, and the forking thread
_PTRACE_CONT, _PTRACE_DETACH, _PTRACE_SEIZE = 7, 17, 0x4206
_EVENTS = (1, 2)  # PTRACE_EVENT_FORK and PTRACE_EVENT_VFORK
_OPTIONS = sum(1 << event for event in _EVENTS)
_FORKED = [signal.SIGTRAP | event << 8 for event in _EVENTS]  # the status of a tracee at each
_WALL = 0x40000000
# A signal that a wait has not consumed is still delivered if the tracer dies.
_PEEK = os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT | _WALL

_libc = ctypes.CDLL(None, use_errno=True)


class ForkTracer:
    """The client of the worker, for use by one thread. A child that cannot be stopped runs."""

    def __init__(self) -> None:
        self._requests, worker_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with worker_end:
            self._process = workers.start(__name__, worker_end)

    def stop_child_of(self, tid: int) -> None:
        """Once this returns, the thread's next child stops before its first instruction."""
        with contextlib.suppress(ConnectionError):
            self._requests.send(_REQUEST.pack(True, tid))
            self._requests.recv(1)

    def release_child_of(self, tid: int) -> None:
        """Resume the thread's child. That also happens by itself after TIMEOUT."""
        with contextlib.suppress(ConnectionError):
            self._requests.send(_REQUEST.pack(False, tid))

    def close(self) -> None:
        """End the worker, which resumes every child."""
        self._process.kill()
        self._process.wait()
        self._requests.close()


def _ptrace(request: int, tid: int, data: int = 0) -> bool:
    return not _libc.ptrace(request, tid, None, ctypes.c_long(data))


def _wait_for_fork(tid: int, released: threading.Event, deadline: float) -> bool:
    """Return whether a tracee has stopped at a fork. Signals that come first are delivered."""
    while time.monotonic() < deadline and not released.wait(_POLL_INTERVAL):
        if stop := os.waitid(os.P_PID, tid, _PEEK):
            if stop.si_code != os.CLD_TRAPPED or stop.si_status >= signal.NSIG:
                return stop.si_status in _FORKED  # Otherwise it has exited, or got SIGSTOP.
            _ptrace(_PTRACE_CONT, tid, stop.si_status)
    return False


def _trace_fork(tid: int, requests: socket.socket, released: threading.Event) -> None:
    deadline = time.monotonic() + TIMEOUT
    is_traced = _ptrace(_PTRACE_SEIZE, tid, _OPTIONS)  # This fails if a debugger has the thread.
    requests.send(b"\0")
    if is_traced and _wait_for_fork(tid, released, deadline):
        _ptrace(_PTRACE_DETACH, tid)
        released.wait(deadline - time.monotonic())


def serve() -> None:
    """The worker's main loop, which runs until memtrace has gone."""
    holds: dict[int, threading.Event] = {}
    with socket.socket(fileno=sys.stdin.fileno()) as requests:
        while request := requests.recv(_REQUEST.size):
            stops, tid = _REQUEST.unpack(request)
            if tid in holds:
                holds.pop(tid).set()
            if stops:
                holds[tid] = released = threading.Event()
                arguments = (tid, requests, released)
                threading.Thread(target=_trace_fork, args=arguments, daemon=True).start()
