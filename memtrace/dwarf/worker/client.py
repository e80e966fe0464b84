"""Sending queries to a libdw worker process, and recovering when it crashes or hangs.

`protocol` describes the messages, and `server` is the other end. The unwinder uses the same client
with a worker of its own.
"""

import json
import signal
import socket
import subprocess
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from memtrace import workers
from memtrace.dwarf.worker.protocol import MAX_MESSAGE, DwarfQuery
from memtrace.files.untrusted import File

MAX_OPEN = 64  # binaries in one worker. A new worker then starts, as libdw's memory is never freed.
MAX_CRASHES = 3  # of the worker on one binary, after which that binary is no longer queried
TIMEOUT = 90  # seconds for one answer. This catches a blocked worker, which uses no CPU time.
_SLOW_START = f"debug information is left unread: its reader took over {TIMEOUT} s to start"


class WorkerKind(NamedTuple):
    """Which worker to start, and how to word its failures."""

    module: str  # It must have a function serve().
    if_damaged: str  # a warning to format with a path and a problem, such as "is damaged (why)"
    if_no_libdw: str  # the warning for a worker that cannot start


# Only the worker process imports this module, which sits above both `dwarf` and `typeinfer`.
DEBUG_INFO_WORKER = WorkerKind(
    "memtrace.typeinfer.worker",
    "the debug information of {} {}, so lines and types there may be N/A",
    "lines and types are N/A: they need elfutils' libdw.so.1 (Debian: libdw1)",
)


@dataclass(eq=False)
class WorkerBinary:
    """A binary as the worker is to open it."""

    path: str
    files: Sequence[File]  # the binary, the file with its DWARF, and any dwz supplementary file
    crashes: int = 0


class _WorkerDiedError(Exception):
    """The worker exited or timed out without answering."""


def _terminate(process: "subprocess.Popen[bytes]", *streams: Any) -> None:
    process.kill()
    process.wait()
    for stream in streams:
        stream.close()


class _WorkerConnection:
    """A running worker and the socket to it. The worker ends when this object is collected."""

    def __init__(self, module: str) -> None:
        self._channel, worker_end = socket.socketpair()
        with worker_end:
            self._process = workers.start(module, worker_end)
        self._channel.settimeout(TIMEOUT)
        self._replies = self._channel.makefile("rb")
        self.terminate = weakref.finalize(
            self, _terminate, self._process, self._replies, self._channel
        )
        self.binary_numbers: dict[WorkerBinary, int] = {}
        self.is_ready = self.read_timed_out = False

    @property
    def timed_out(self) -> bool:
        """After `terminate`: whether the worker ran out of time, as opposed to crashing."""
        return self._process.returncode in (-signal.SIGPROF, -signal.SIGKILL)

    def send(self, request: object, files: Sequence[File] = ()) -> None:
        message = json.dumps(request).encode() + b"\n"
        try:
            sent = socket.send_fds(self._channel, [message], [f.fd for f in files]) if files else 0
            self._channel.sendall(message[sent:])
        except OSError:
            raise _WorkerDiedError from None

    def receive(self) -> tuple[Any, str | None]:
        try:
            answer, problem = json.loads(self._replies.readline(MAX_MESSAGE))
        except (OSError, ValueError) as error:
            self.read_timed_out = isinstance(error, TimeoutError)
            raise _WorkerDiedError from None
        return answer, problem


class WorkerClient:
    """Queries a worker, which starts on first use.

    Any answer may be None. If that is due to a failure, `notes` has a warning for the user.
    """

    def __init__(
        self, kind: WorkerKind = DEBUG_INFO_WORKER, is_overdue: Callable[[], bool] = lambda: False
    ) -> None:
        """Once `is_overdue()`, no further answer is waited for."""
        self._kind, self._is_overdue = kind, is_overdue
        self.notes: list[str] = []
        self.warned_paths: set[str] = set()
        self._worker: _WorkerConnection | None = None
        self._cannot_start = False

    def warn(self, binary_files: WorkerBinary, problem: str) -> None:
        """Warn that some of a binary's answers will be missing. Only its first problem is told."""
        if binary_files.path not in self.warned_paths:
            self.warned_paths.add(binary_files.path)
            self.notes.append(self._kind.if_damaged.format(binary_files.path, problem))

    def start(self) -> None:
        """Start a worker now, so that the first query does not have to wait for it."""
        self._worker = self._worker or _WorkerConnection(self._kind.module)

    def wait_until_ready(self) -> None:
        """Wait for the worker to start. If it cannot, the first query finds that out again."""
        try:
            self._ready_worker()
        except _WorkerDiedError:
            self.close()

    def _ready_worker(self) -> _WorkerConnection:
        worker = self._worker = self._worker or _WorkerConnection(self._kind.module)
        if not worker.is_ready:
            worker.receive()
            worker.is_ready = True
        return worker

    def close(self) -> None:
        """End the worker."""
        if self._worker:
            self._worker.terminate()
        self._worker = None

    def _worker_for(self, binary_files: WorkerBinary) -> _WorkerConnection:
        """A worker that has the binary open."""
        numbers = self._worker.binary_numbers if self._worker else {}
        if binary_files not in numbers and len(numbers) >= MAX_OPEN:
            self.close()
        worker = self._ready_worker()
        if binary_files not in worker.binary_numbers:
            number = worker.binary_numbers[binary_files] = len(worker.binary_numbers)
            worker.send([DwarfQuery.OPEN, number, [None]], binary_files.files)
            if problem := worker.receive()[1]:
                self.warn(binary_files, problem)
                binary_files.crashes = MAX_CRASHES
        return worker

    def _handle_worker_crash(self, binary_files: WorkerBinary) -> None:
        assert self._worker
        worker = self._worker
        self.close()
        if not worker.is_ready:
            self._cannot_start = True
            self.notes.append(_SLOW_START if worker.read_timed_out else self._kind.if_no_libdw)
        elif worker.timed_out:
            binary_files.crashes = MAX_CRASHES
            self.warn(binary_files, "took too long to read")
        else:
            binary_files.crashes += 1
            self.warn(binary_files, "is damaged (it crashed libdw)")

    def ask(
        self, binary_files: WorkerBinary, query: DwarfQuery, items: Sequence[object]
    ) -> list[Any]:
        """An answer for each item. After a crash, a new worker resumes with the next item."""
        answers: list[Any] = []
        while len(answers) < len(items) and binary_files.crashes < MAX_CRASHES:
            if self._cannot_start:
                break
            if self._is_overdue():
                self.warn(binary_files, "was left unread after SIGTERM")
                self.close()
                break
            try:
                worker = self._worker_for(binary_files)
                if binary_files.crashes < MAX_CRASHES:
                    pending = items[len(answers) :]
                    worker.send([query, worker.binary_numbers[binary_files], pending])
                    for _ in pending:
                        answer, problem = worker.receive()
                        answers.append(answer)
                        if problem:
                            self.warn(binary_files, problem)
                        if self._is_overdue():
                            break
            except _WorkerDiedError:
                self._handle_worker_crash(binary_files)
                answers.append(None)
        return answers + [None] * (len(items) - len(answers))
