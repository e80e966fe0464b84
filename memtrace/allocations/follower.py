"""The Python end of lineage.c: a thread that gives probes to new processes and new code."""

import contextlib
import errno
import os
import select
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack

import numpy as np

from memtrace.allocations import tables
from memtrace.allocations.blocks import Blocks
from memtrace.allocations.probed import Probed, Refused
from memtrace.allocations.tables import Change, Stage
from memtrace.kernel.bpf import tracepoints
from memtrace.kernel.bpf.bcc import Module
from memtrace.kernel.bpf.ringbuffer import RingBuffer
from memtrace.kernel.fork_tracer import Catcher
from memtrace.kernel.proc import tasks
from memtrace.model.errors import MemtraceError

_TRACEPOINTS = {
    "task_newtask": "on_probed_birth",
    "sched_process_exec": "on_probed_exec",
    "sched_process_exit": "on_probed_exit",
}
_TICK_MS = 50
# All processes together wait for at most so many seconds, and that share of the run's time.
_FREE_WAIT, _WAIT_SHARE = 5.0, 0.1
_MAX_SCANS = 8
_MAX_NOTES = 4
_GONE = (ProcessLookupError, FileNotFoundError)


def _reason(error: OSError) -> str:
    """Why the kernel refused a probe."""
    if isinstance(error, PermissionError):
        return f"{error.strerror}; that needs CAP_SYS_ADMIN"
    if error.errno == errno.EINVAL:  # All probes at one address must name the same USDT semaphore.
        return f"{error.strerror}; if another tool, such as memleak, probes that library, end it"
    return str(error.strerror)


class Follower:
    """Keeps the probes in step with the target's processes."""

    def __init__(self, module: Module, blocks: Blocks, stack: ExitStack) -> None:
        self._blocks, self._stack = blocks, stack
        self.probed = Probed(module)
        stack.callback(self.probed.close)
        self._catcher = Catcher()
        stack.callback(self._catcher.close)
        self._forking_since: dict[int, int] = {}  # by thread
        self._caught_ns = 0
        self.probed.load_programs()
        self._lineage = module.shared("lineages", tables.LINEAGE)
        self._lineage["outlives_leader"] = self.probed.uses_links
        self._lineage["may_wait"] = self._lineage["tickets"] = 1
        self._lineage["spaces"] = Blocks.FIRST_SPACE_OF_KERNEL
        self._news = RingBuffer(module.map_fd("lineage_news"))
        self._stopping = False
        self._failure: BaseException | None = None
        self._notes: dict[str, None] = {}
        for tracepoint, function in _TRACEPOINTS.items():
            program = module.load(function, "RAW_TRACEPOINT")
            stack.callback(os.close, tracepoints.attach(tracepoint, program))

    @property
    def notes(self) -> list[str]:
        """Warnings for the user."""
        notes = list(self._notes)[:_MAX_NOTES]
        if count := int(self._lineage["unfollowed"]):
            notes.append(
                f"the allocations of {count:,} processes are N/A: at most "
                f"{tables.MAX_PROCESSES:,} are probed at a time"
            )
        return notes

    @property
    def held_ns(self) -> int:
        """How long the target's threads have waited for us, in all."""
        return int(self._lineage["waited_ns"]) + self._caught_ns

    def add_command(self, pid: int, program: str) -> None:
        """Take in a command that has yet to exec."""
        self._lineage["follows_children"] = 1
        self._blocks.add_process(pid, Stage.IGNORED)
        with self._explained(pid):
            self.probed.prepare(pid, program)

    def add_processes(self, pids: Iterable[int], descendants: bool) -> list[int]:
        """Take in running processes, and return all that were. Only those named can be refused."""
        self._lineage["follows_children"] = self._lineage["follows_children"] or descendants
        family = named = list(pids)
        for pid in named:
            self._blocks.add_process(pid, Stage.WATCHED)
            with self._explained(pid):
                self.probed.cover(pid)
        # A process may have forked just before it was taken in, so look again.
        for _ in range(_MAX_SCANS if descendants else 0):
            new = [pid for pid in tasks.with_descendants(family) if pid not in family]
            for pid in new:
                if pid != os.getpid() and self._blocks.add_process(pid, Stage.WATCHED):
                    self._cover(pid)
            if not new:
                break
            family = family + new
        return family

    @contextlib.contextmanager
    def _explained(self, pid: int) -> Iterator[None]:
        try:
            yield
        except _GONE:
            pass
        except Refused as error:
            raise Refused(f"{error}; run without --allocations and the alloc_ keys") from None
        except OSError as error:
            raise MemtraceError(
                f"cannot probe the allocator of pid {pid}: {_reason(error)}"
            ) from None

    def _cover(self, pid: int) -> bool:
        """Returns whether the process has all its probes."""
        try:
            self.probed.cover(pid)
            return True
        except _GONE:
            pass
        except (Refused, OSError) as error:
            why = _reason(error) if isinstance(error, OSError) else error
            if len(self._notes) < _MAX_NOTES:
                self._notes[f"the allocations of some processes are N/A: {why}"] = None
        self._blocks.drop_process(pid)
        self.probed.release(pid)
        return False

    def _catch_child(self, pid: int, tid: int) -> None:
        if os.path.exists(f"/proc/{pid}/task/{tid}"):  # After old news, the id may be another's.
            self._catcher.catch_child_of(tid)
            self._forking_since[tid] = time.monotonic_ns()

    def _release_child(self, tid: int) -> None:
        if since := self._forking_since.pop(tid, None):
            self._catcher.release_child_of(tid)
            self._caught_ns += min(time.monotonic_ns() - since, tables.LONGEST_WAIT_NS)

    def _answer(self) -> bool:
        """Returns whether there was any news."""
        news = np.frombuffer(b"".join(self._news.messages()), tables.NEWS.dtype).tolist()
        ends = {pid: at for at, (pid, _, change, _) in enumerate(news) if change == Change.ENDED}
        for at, (pid, tid, change, ticket) in enumerate(news):
            is_ready = False
            if change == Change.ENDED:
                self.probed.release(pid, has_ended=True)
            elif change == Change.FORKING:
                self._catch_child(pid, tid)
            elif change != Change.FORKED and at > ends.get(pid, -1):
                is_ready = self._blocks.has_process(pid) and self._cover(pid)
            if change in (Change.BORN, Change.FORKED):  # A birth is told by the thread that forked.
                self._release_child(tid)
            if ticket:
                self._lineage["answers"][ticket % tables.MAX_WAITING] = 2 * ticket + is_ready
            self._blocks.has_garbage |= change in (Change.ENDED, Change.LOADED)
        return bool(news)

    def _run(self) -> None:
        poller, began = select.poll(), time.monotonic()
        poller.register(self._news.fd, select.POLLIN)
        answered_at = time.monotonic_ns()
        try:
            while not self._stopping:
                poller.poll(_TICK_MS)
                if self._answer():
                    answered_at = time.monotonic_ns()
                elif time.monotonic_ns() - answered_at > tables.LONGEST_WAIT_NS:
                    self.probed.closers.use_calm()
                allowed = _FREE_WAIT + _WAIT_SHARE * (time.monotonic() - began)
                self._lineage["may_wait"] = self.held_ns < allowed * 1e9
        except BaseException as error:
            self._failure = error
        finally:
            self._lineage["may_wait"] = 0

    def start(self) -> None:
        """Follow the processes until the stack is closed."""
        thread = threading.Thread(target=self._run, daemon=True)
        thread.start()
        self._stack.callback(thread.join)
        self._stack.callback(setattr, self, "_stopping", True)

    def check(self) -> None:
        """Raise what ended the thread, if anything has."""
        if self._failure:
            raise self._failure
