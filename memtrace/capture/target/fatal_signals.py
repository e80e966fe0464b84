"""Warnings about processes of the target that a signal kills during the run.

bpf/fatal_signals.c sees them exit. The launched command itself is left to command.py, which gets
its status from waitpid() and so also covers the time after sampling has stopped.
"""

import os
import signal
from collections.abc import Collection
from contextlib import ExitStack

from memtrace.kernel.bpf import tracepoints
from memtrace.kernel.bpf.bcc import Module
from memtrace.kernel.caller import STOP_SIGNALS
from memtrace.model.structs import Struct

SLOTS = 1024  # deaths that can wait between two polls; further ones overwrite the oldest
KILLED_PROCESS = Struct("killed_process", is_ready="u64", pid="u32", signal="u32", comm=("u64", 2))
# Programs end their own children with these as a matter of course, as `yes | head` does.
_ROUTINE_SIGNALS = STOP_SIGNALS | {signal.SIGPIPE}
_MAX_WARNINGS = 10  # for processes that the user did not name by id
_TOO_MANY = "more of the target's processes were killed by signals; they are not listed"


def describe_death(name: str, pid: int, number: int) -> str:
    """The warning for one process."""
    known = {each.value: each.name for each in signal.Signals}
    cause = f"signal {number} ({known.get(number) or signal.strsignal(number)})"
    return f"{name} (pid {pid}) was killed by {cause}"


class FatalSignalMonitor:
    """Turns the deaths that the BPF program reports into warnings."""

    def __init__(
        self, module: Module, named_pids: Collection[int], command_pid: int | None, has_ids: bool
    ) -> None:
        """With `has_ids`, a process outside `named_pids` is a descendant of the named ones."""
        self._slots = module.shared("killed_processes", KILLED_PROCESS, SLOTS)
        self._named_pids, self._command_pid, self._has_ids = named_pids, command_pid, has_ids
        self._attachment = ExitStack()
        program = module.load("on_task_exit", "RAW_TRACEPOINT")
        self._attachment.callback(os.close, tracepoints.attach("sched_process_exit", program))
        self.notes: list[str] = []

    def poll(self, was_stopped: bool) -> None:
        """Add a warning for each new death. `was_stopped` says that the user ended the run."""
        for slot in self._slots["is_ready"].nonzero()[0]:
            killed = self._slots[slot].copy()
            self._slots["is_ready"][slot] = 0
            pid, number = int(killed["pid"]), int(killed["signal"])
            is_named = pid in self._named_pids
            if pid == self._command_pid or (was_stopped and number in STOP_SIGNALS):
                continue
            if self._has_ids and not is_named and number in _ROUTINE_SIGNALS:
                continue
            name = os.fsdecode(killed["comm"].tobytes().rstrip(b"\0"))
            is_listed = is_named or len(self.notes) < _MAX_WARNINGS
            note = describe_death(name, pid, number) if is_listed else _TOO_MANY
            if note not in self.notes:  # Two threads that exit at once may both report.
                self.notes.append(note)

    def detach(self) -> None:
        """Stop watching. Call this before memtrace itself signals the command."""
        self._attachment.close()
