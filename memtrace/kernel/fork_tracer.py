"""Keeping a forked child from running, by tracing the thread that forks for the length of the fork.

A return probe on fork would reach the child too, but from Linux 6.14 it can make parent and child
free the same memory of the kernel's (docs/limits.md).

The tracer is a process of its own, since a tracer's stops would confuse our waits for a command.
Each fork gets a thread there. When that ends, however it does, the kernel lets its tracees go on.
Neither is sent a signal, and their parents see no stop.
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

LONGEST_HOLD = 1.0  # seconds
_POLL = 0.0002  # seconds
_REQUEST = struct.Struct("=?I")  # whether to catch or to release, and a thread
_CONTINUE, _DETACH, _SEIZE = 7, 17, 0x4206  # for ptrace
_EVENTS = (1, 2)  # PTRACE_EVENT_FORK and PTRACE_EVENT_VFORK
_OPTIONS = sum(1 << event for event in _EVENTS)
_FORKED = [signal.SIGTRAP | event << 8 for event in _EVENTS]  # the status of a tracee at each
_ANY_THREAD = 0x40000000  # __WALL
# A signal that a wait has not consumed is still delivered if the tracer dies.
_PEEK = os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT | _ANY_THREAD

_libc = ctypes.CDLL(None, use_errno=True)


class Catcher:
    """For one thread of ours. A child that cannot be caught just runs."""

    def __init__(self) -> None:
        self._requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._process = workers.start(__name__, theirs)

    def catch_child_of(self, tid: int) -> None:
        """Once this returns, the thread's next child stops before its first instruction."""
        with contextlib.suppress(ConnectionError):
            self._requests.send(_REQUEST.pack(True, tid))
            self._requests.recv(1)

    def release_child_of(self, tid: int) -> None:
        """Let it go on, as happens anyway after LONGEST_HOLD."""
        with contextlib.suppress(ConnectionError):
            self._requests.send(_REQUEST.pack(False, tid))

    def close(self) -> None:
        """End the process, which releases every child."""
        self._process.kill()
        self._process.wait()
        self._requests.close()


def _ptrace(request: int, tid: int, data: int = 0) -> bool:
    return not _libc.ptrace(request, tid, None, ctypes.c_long(data))


def _awaits_fork(tid: int, released: threading.Event, deadline: float) -> bool:
    """Whether a tracee has forked and stopped. Signals that reach it first are passed on."""
    while time.monotonic() < deadline and not released.wait(_POLL):
        if stop := os.waitid(os.P_PID, tid, _PEEK):
            if stop.si_code != os.CLD_TRAPPED or stop.si_status >= signal.NSIG:
                return stop.si_status in _FORKED  # Or else it has ended, or job control stops it.
            _ptrace(_CONTINUE, tid, stop.si_status)
    return False


def _hold(tid: int, requests: socket.socket, released: threading.Event) -> None:
    deadline = time.monotonic() + LONGEST_HOLD
    is_traced = _ptrace(_SEIZE, tid, _OPTIONS)  # not if a debugger has it
    requests.send(b"\0")
    if is_traced and _awaits_fork(tid, released, deadline):
        _ptrace(_DETACH, tid)
        released.wait(deadline - time.monotonic())


def serve() -> None:
    """Answer requests until memtrace has gone."""
    holds: dict[int, threading.Event] = {}
    with socket.socket(fileno=sys.stdin.fileno()) as requests:
        while request := requests.recv(_REQUEST.size):
            catches, tid = _REQUEST.unpack(request)
            if tid in holds:
                holds.pop(tid).set()
            if catches:
                holds[tid] = released = threading.Event()
                threading.Thread(target=_hold, args=(tid, requests, released), daemon=True).start()
