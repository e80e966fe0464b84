"""Asking the worker process, and carrying on when it dies."""

import json
import signal
import socket
import subprocess
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from memtrace import workers
from memtrace.dwarf.worker.protocol import MAX_MESSAGE, Question
from memtrace.files.untrusted import File

MAX_OPEN = 64  # binaries, after which a new worker starts, as libdw's memory is never given back
MAX_DEATHS = 3  # of the worker over one binary, which is then left alone
PATIENCE = 90  # seconds for one answer, should the worker be blocked and so use no CPU time


class Job(NamedTuple):
    """What a worker is for."""

    module: str  # with a function serve()
    if_damaged: str  # a warning, with room for a path and a reason
    if_no_libdw: str


DWARF = Job(
    "memtrace.typeinfer.worker",
    "the debug information of {} is damaged or cannot be read ({}), "
    "so lines and types there may be N/A",
    "lines and types are N/A: they need elfutils' libdw.so.1 (Debian: libdw1)",
)


@dataclass(eq=False)
class Subject:
    """A binary that has debug information."""

    path: str
    files: Sequence[File]  # itself, the file with its DWARF, and any that dwz shares with others
    deaths: int = 0


class _Died(Exception):
    """The worker gave no answer."""


def _end(process: "subprocess.Popen[bytes]", *streams: Any) -> None:
    process.kill()
    process.wait()
    for stream in streams:
        stream.close()


class _Worker:
    def __init__(self, module: str) -> None:
        self._channel, theirs = socket.socketpair()
        with theirs:
            self._process = workers.start(module, theirs)
        self._channel.settimeout(PATIENCE)
        self._replies = self._channel.makefile("rb")
        self.end = weakref.finalize(self, _end, self._process, self._replies, self._channel)
        self.opened: dict[Subject, int] = {}
        self.is_ready = False

    @property
    def timed_out(self) -> bool:
        """After `end`: whether it hung, and did not crash."""
        return self._process.returncode in (-signal.SIGPROF, -signal.SIGKILL)

    def send(self, request: object, files: Sequence[File] = ()) -> None:
        message = json.dumps(request).encode() + b"\n"
        try:
            sent = socket.send_fds(self._channel, [message], [f.fd for f in files]) if files else 0
            self._channel.sendall(message[sent:])
        except OSError:
            raise _Died from None

    def receive(self) -> tuple[Any, str | None]:
        try:
            answer, damage = json.loads(self._replies.readline(MAX_MESSAGE))
        except (OSError, ValueError):
            raise _Died from None
        return answer, damage


class Client:
    """Any answer may be None. `notes` then says why, unless the DWARF just does not tell."""

    def __init__(self, job: Job = DWARF) -> None:
        self._job = job
        self.notes: list[str] = []
        self._worker: _Worker | None = None
        self._damaged: set[str] = set()
        self._cannot_start = False

    def warn(self, subject: Subject, why: str) -> None:
        """Note, once for each binary, that some of its answers will be missing."""
        if subject.path not in self._damaged:
            self._damaged.add(subject.path)
            self.notes.append(self._job.if_damaged.format(subject.path, why))

    def start(self) -> None:
        """Let a worker get ready, so that the first question need not wait for it."""
        self._worker = self._worker or _Worker(self._job.module)

    def close(self) -> None:
        """End the worker."""
        if self._worker:
            self._worker.end()
        self._worker = None

    def _worker_for(self, subject: Subject) -> _Worker:
        """One that has the binary open."""
        if self._worker and subject not in self._worker.opened:
            self._worker = self._worker if len(self._worker.opened) < MAX_OPEN else None
        worker = self._worker = self._worker or _Worker(self._job.module)
        if not worker.is_ready:
            worker.receive()
            worker.is_ready = True
        if subject not in worker.opened:
            worker.opened[subject] = len(worker.opened)
            worker.send([Question.OPEN, worker.opened[subject], [None]], subject.files)
            if damage := worker.receive()[1]:
                self.warn(subject, damage)
                subject.deaths = MAX_DEATHS
        return worker

    def _bury(self, subject: Subject) -> None:
        assert self._worker
        worker, self._worker = self._worker, None
        worker.end()
        if not worker.is_ready:
            self._cannot_start = True
            self.notes.append(self._job.if_no_libdw)
        elif worker.timed_out:
            subject.deaths = MAX_DEATHS
            self.warn(subject, "reading it took too long")
        else:
            subject.deaths += 1
            self.warn(subject, "it crashed libdw")

    def ask(self, subject: Subject, question: Question, items: Sequence[object]) -> list[Any]:
        """An answer for each item."""
        answers: list[Any] = []
        while len(answers) < len(items) and subject.deaths < MAX_DEATHS and not self._cannot_start:
            try:
                worker = self._worker_for(subject)
                if subject.deaths < MAX_DEATHS:
                    worker.send([question, worker.opened[subject], items[len(answers) :]])
                    for _ in range(len(items) - len(answers)):
                        answer, damage = worker.receive()
                        answers.append(answer)
                        if damage:
                            self.warn(subject, damage)
            except _Died:
                self._bury(subject)
                answers.append(None)
        return answers + [None] * (len(items) - len(answers))
