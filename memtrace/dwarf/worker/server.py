"""The request loop of a worker process that calls libdw.

The files that it reads belong to other users, and libdw trusts its input more than root should. In
this process a malformed file can do little harm: the process has no privileges, a cap on its memory
and a time limit for each answer. `client` starts it, and restarts it if it dies.
"""

import contextlib
import json
import os
import resource
import signal
import socket
from collections.abc import Callable
from typing import Any, Protocol

from memtrace.dwarf.worker.protocol import DwarfError, DwarfQuery

MAX_MEMORY = 4 << 30
MAX_SECONDS = 20  # of CPU time, for one answer
_NOBODY = 65534


class QueryHandler(Protocol):
    """Answers the queries about one binary."""

    def answer(self, query: DwarfQuery, item: Any) -> object:
        """The answer for one item, which must be serializable as JSON."""


def _drop_privileges() -> None:
    for limit, value in ((resource.RLIMIT_DATA, MAX_MEMORY), (resource.RLIMIT_CORE, 0)):
        hard = resource.getrlimit(limit)[1]
        resource.setrlimit(limit, (value if hard < 0 else min(value, hard),) * 2)
    if os.geteuid() == 0:
        # Root in a container may be refused this, but it then has few privileges to lose.
        with contextlib.suppress(OSError):
            os.setgroups([])
            os.setgid(_NOBODY)
            os.setuid(_NOBODY)


def _receive(channel: socket.socket) -> tuple[bytearray, list[int]]:
    """One request and its file descriptors. The request is empty once memtrace has exited."""
    message, fds = bytearray(), []
    while not message.endswith(b"\n"):
        data, more, _, _ = socket.recv_fds(channel, 1 << 16, 3)
        if not data:
            return bytearray(), []
        message += data
        fds += more
    return message, fds


def _reply(handler: QueryHandler, query: DwarfQuery, item: object) -> tuple[object, str | None]:
    signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)  # SIGPROF kills us, even inside libdw.
    try:
        return handler.answer(query, item), None
    except DwarfError as error:
        return None, f"is damaged ({error})"
    except MemoryError:
        return None, f"needs more than {MAX_MEMORY >> 30} GiB of memory to read"
    except RecursionError:
        return None, "nests too deeply to follow"
    except Exception as error:  # Malformed data that libdw accepts can cause any exception.
        return None, f"is damaged, or has a form that is not understood ({type(error).__name__})"
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def serve_with(new_handler: Callable[[list[int]], QueryHandler]) -> None:
    """Answer requests on the socket that is standard input, until it closes."""
    channel = socket.socket(fileno=0)
    _drop_privileges()
    channel.sendall(b"[null, null]\n")  # tells the client that libdw has loaded
    handlers: dict[int, QueryHandler] = {}
    while (received := _receive(channel))[0]:
        code, number, items = json.loads(received[0])
        query = DwarfQuery(code)
        if query is DwarfQuery.OPEN:
            handlers[number] = new_handler(received[1])
        for item in items:
            channel.sendall(json.dumps(_reply(handlers[number], query, item)).encode() + b"\n")
    os._exit(0)
