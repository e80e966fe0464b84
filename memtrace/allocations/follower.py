"""The user-space side of bpf/lineage.c: a thread that probes new processes and new code.

The target's threads send it notifications, and most of them wait in the kernel for its reply.
"""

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
from memtrace.allocations.blocks import BlockTable
from memtrace.allocations.patches import process_memory
from memtrace.allocations.probe_manager import ProbeManager, UnsafeTarget
from memtrace.allocations.tables import Notification, ProcessStage
from memtrace.kernel.bpf import tracepoints
from memtrace.kernel.bpf.bcc import Module
from memtrace.kernel.bpf.ringbuffer import RingBuffer
from memtrace.kernel.fork_tracer import ForkTracer
from memtrace.kernel.proc import tasks
from memtrace.model.errors import MemtraceError

_TRACEPOINTS = {
    "task_newtask": "on_probed_fork",
    "sched_process_exec": "on_probed_exec",
    "sched_process_exit": "on_probed_exit",
}
_TICK_MS = 50
_RECHECK_TICKS = 5  # idle ticks between two checks of some process for patched code
# All processes together are held for at most so many seconds, plus this share of the run's time.
_HOLD_BUDGET_SECONDS, _HOLD_BUDGET_SHARE = 5.0, 0.1
_MAX_SCANS = 8  # for descendants, at the start
_PATH_MAX = 4096
_PROCESS_GONE = (ProcessLookupError, FileNotFoundError)


def _explain(error: OSError) -> str:
    """Say why a probe could not be attached."""
    if isinstance(error, PermissionError):
        return f"{error.strerror}; that needs CAP_SYS_ADMIN and CAP_SYS_PTRACE"
    if error.errno == errno.EINVAL:  # All probes at one address must name the same USDT semaphore.
        return f"{error.strerror}; if another tool, such as memleak, probes that library, end it"
    return str(error.strerror)


@contextlib.contextmanager
def _fatal_errors(pid: int) -> Iterator[None]:
    """End the run if a process that the user named cannot be probed."""
    try:
        yield
    except _PROCESS_GONE:
        pass
    except UnsafeTarget as error:
        raise UnsafeTarget(f"{error}; run without --allocations and the alloc_ keys") from None
    except OSError as error:
        raise MemtraceError(f"cannot probe the allocator of pid {pid}: {_explain(error)}") from None


class ProcessFollower:
    """Keeps the probes in step with the target's processes, until `stack` is closed."""

    def __init__(self, module: Module, blocks: BlockTable, stack: ExitStack) -> None:
        self._blocks, self._stack = blocks, stack
        self.probes = ProbeManager(module)
        stack.callback(self.probes.close)
        self._fork_tracer = ForkTracer()
        stack.callback(self._fork_tracer.close)
        self._forking_since: dict[int, int] = {}  # by thread
        self._traced_ns = 0
        self.probes.load_programs()
        self._state = module.shared("follower_states", tables.FOLLOWER_STATE)
        self._state["probes_outlive_leader"] = self.probes.uses_links
        self._state["may_hold"] = self._state["next_ticket"] = 1
        self._notifications = RingBuffer(module.map_fd("notifications"))
        self._stopping = False
        self._failure: BaseException | None = None
        for tracepoint, function in _TRACEPOINTS.items():
            program = module.load(function, "RAW_TRACEPOINT")
            stack.callback(os.close, tracepoints.attach(tracepoint, program))

    @property
    def notes(self) -> list[str]:
        """Warnings for the user."""
        notes = list(self.probes.notes)
        if count := int(self._state["untracked_processes"]):
            notes.append(
                f"the allocations of {count:,} processes are N/A: at most "
                f"{tables.MAX_PROCESSES:,} are probed at a time"
            )
        return notes

    @property
    def held_ns(self) -> int:
        """The total time for which the target's threads have waited for us."""
        return int(self._state["held_ns"]) + self._traced_ns

    def add_command(self, pid: int, program: str) -> None:
        """Follow a child of ours that is about to execute `program`, and its descendants."""
        self._state["follows_children"] = 1
        self._blocks.add_process(pid, ProcessStage.IGNORED)
        with _fatal_errors(pid):
            self.probes.prepare_exec(pid, program)

    def add_processes(self, pids: Iterable[int], descendants: bool) -> list[int]:
        """Follow running processes. Returns their pids, with those of any descendants."""
        self._state["follows_children"] = self._state["follows_children"] or descendants
        followed = list(pids)
        for pid in followed:
            self._blocks.add_process(pid, ProcessStage.TRACKED)
            with _fatal_errors(pid):
                self.probes.update(pid)
        # A process may have forked just before it was registered, so scan until nothing is new.
        for _ in range(_MAX_SCANS if descendants else 0):
            if not (
                new := [pid for pid in tasks.with_descendants(followed) if pid not in followed]
            ):
                break
            for pid in new:
                if pid != os.getpid() and self._blocks.add_process(pid, ProcessStage.TRACKED):
                    self._update_probes(pid)
            followed += new
        return followed

    def _update_probes(self, pid: int) -> bool:
        """Returns whether the process has all its probes. If not, it is no longer followed."""
        try:
            self.probes.update(pid)
            return True
        except _PROCESS_GONE:
            pass
        except (UnsafeTarget, OSError) as error:
            reason = _explain(error) if isinstance(error, OSError) else error
            self.probes.warn(f"the allocations of some processes are N/A: {reason}")
        self._blocks.remove_process(pid)
        self.probes.detach(pid)
        return False

    def _prepare_exec(self, pid: int, path_address: int) -> None:
        # The exec may yet fail, so a program that cannot be probed is reported only once it runs.
        with contextlib.suppress(UnsafeTarget, OSError), process_memory(pid) as read:
            path = read(path_address, _PATH_MAX).partition(b"\0")[0]
            self.probes.prepare_exec(pid, os.fsdecode(path))

    def _trace_fork(self, pid: int, tid: int) -> None:
        # This notification may be stale, and the kernel can have reused the thread id since.
        if os.path.exists(f"/proc/{pid}/task/{tid}"):
            self._fork_tracer.stop_child_of(tid)
            self._forking_since[tid] = time.monotonic_ns()

    def _release_child(self, tid: int) -> None:
        if since := self._forking_since.pop(tid, None):
            self._fork_tracer.release_child_of(tid)
            self._traced_ns += min(time.monotonic_ns() - since, tables.HOLD_TIMEOUT_NS)

    def _handle_notifications(self) -> bool:
        """Returns whether there were any."""
        data = b"".join(self._notifications.messages())
        pending = np.frombuffer(data, tables.NOTIFICATION.dtype).tolist()
        exits = {each[0]: at for at, each in enumerate(pending) if each[2] == Notification.EXITED}
        for at, (pid, tid, event, ticket, argument) in enumerate(pending):
            is_alive = at > exits.get(pid, -1) and self._blocks.has_process(pid)
            has_probes = False
            if event == Notification.EXITED:
                self.probes.detach(pid, has_exited=True)
            elif event == Notification.FORKING:
                self._trace_fork(pid, tid)
            elif event == Notification.EXECUTING and is_alive:
                self._prepare_exec(pid, argument)
            elif event != Notification.FORKED and is_alive:
                has_probes = self._update_probes(pid)
            if event in (Notification.NEW_CHILD, Notification.FORKED):
                self._release_child(tid)  # A new child is reported by the thread that forked it.
            if ticket:
                self._state["replies"][ticket % tables.MAX_HELD_THREADS] = 2 * ticket + has_probes
            self._blocks.has_garbage |= event in (Notification.EXITED, Notification.LOADED)
        return bool(pending)

    def _recheck(self, turn: int) -> None:
        """Check the processes in turn for patches that were written without a call of mprotect."""
        if pids := self.probes.pids:
            with contextlib.suppress(UnsafeTarget, OSError):  # A notification will report these.
                self.probes.update(pids[turn % len(pids)])

    def _run(self) -> None:
        poller, began = select.poll(), time.monotonic()
        poller.register(self._notifications.fd, select.POLLIN)
        busy_at, idle_ticks = time.monotonic_ns(), 0
        try:
            while not self._stopping:
                poller.poll(_TICK_MS)
                if self._handle_notifications():
                    busy_at = time.monotonic_ns()
                elif time.monotonic_ns() - busy_at > tables.HOLD_TIMEOUT_NS:
                    self.probes.reaper.close_when_idle()
                    if (idle_ticks := idle_ticks + 1) % _RECHECK_TICKS == 0:
                        self._recheck(idle_ticks // _RECHECK_TICKS)
                budget = _HOLD_BUDGET_SECONDS + _HOLD_BUDGET_SHARE * (time.monotonic() - began)
                self._state["may_hold"] = self.held_ns < budget * 1e9
        except BaseException as error:
            self._failure = error
        finally:
            self._state["may_hold"] = 0

    def start(self) -> None:
        """Start the thread."""
        thread = threading.Thread(target=self._run, daemon=True)
        thread.start()
        self._stack.callback(thread.join)
        self._stack.callback(setattr, self, "_stopping", True)

    def raise_failure(self) -> None:
        """Raise the exception that ended the thread, if there was one."""
        if self._failure:
            raise self._failure
