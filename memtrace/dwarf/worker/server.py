"""The loop of a process that calls libdw.

What it reads is other people's, and libdw trusts it more than root should. Here it can crash or
hang only a process that has no privilege, a cap on its memory, and a time limit for each answer.
"""

import contextlib
import json
import os
import resource
import signal
import socket
from collections.abc import Callable
from typing import Any, Protocol

from memtrace.dwarf.libdw import Damaged
from memtrace.dwarf.worker.protocol import Question

MAX_MEMORY = 4 << 30
MAX_SECONDS = 20  # of CPU time, for one answer
_NOBODY = 65534


class Answerer(Protocol):
    """What a worker knows of one binary."""

    def answer(self, question: Question, item: Any) -> object:
        """Anything that JSON can hold."""


def _confine() -> None:
    for limit, value in ((resource.RLIMIT_DATA, MAX_MEMORY), (resource.RLIMIT_CORE, 0)):
        hard = resource.getrlimit(limit)[1]
        resource.setrlimit(limit, (value if hard < 0 else min(value, hard),) * 2)
    if os.geteuid() == 0:
        # Root in a container may be refused this, and has little to lose then.
        with contextlib.suppress(OSError):
            os.setgroups([])
            os.setgid(_NOBODY)
            os.setuid(_NOBODY)


def _receive(channel: socket.socket) -> tuple[bytearray, list[int]]:
    """One request; empty once memtrace has gone."""
    message, fds = bytearray(), []
    while not message.endswith(b"\n"):
        data, more, _, _ = socket.recv_fds(channel, 1 << 16, 3)
        if not data:
            return bytearray(), []
        message += data
        fds += more
    return message, fds


def _reply(binary: Answerer, question: Question, item: object) -> tuple[object, str | None]:
    signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)  # its signal kills, even inside libdw
    try:
        return binary.answer(question, item), None
    except Damaged as error:
        return None, str(error)
    except Exception as error:  # Nonsense that libdw lets through can surface as any of them.
        return None, type(error).__name__
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def serve_with(new_binary: Callable[[list[int]], Answerer]) -> None:
    """Answer on the socket that is stdin, until it closes."""
    channel = socket.socket(fileno=0)
    _confine()
    channel.sendall(b"[null, null]\n")
    binaries: dict[int, Answerer] = {}
    while (received := _receive(channel))[0]:
        code, number, items = json.loads(received[0])
        question = Question(code)
        if question is Question.OPEN:
            binaries[number] = new_binary(received[1])
        for item in items:
            channel.sendall(json.dumps(_reply(binaries[number], question, item)).encode() + b"\n")
    os._exit(0)
