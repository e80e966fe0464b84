"""Tells bpf/membership.c which of the existing tasks belong to the target."""

import contextlib
import os
from contextlib import ExitStack
from enum import IntEnum

from memtrace.kernel.bpf import tracepoints
from memtrace.kernel.bpf.bcc import Module
from memtrace.kernel.proc import tasks
from memtrace.model.query import Target
from memtrace.model.structs import Struct

# A launched command is AWAITING_EXEC, which counts as WHOLE_PROCESS once it has called exec.
TaskRole = IntEnum("TaskRole", "NOT_TARGET WHOLE_PROCESS ONE_THREAD AWAITING_EXEC", start=0)
ROLES_PER_PAGE = 4096
ROLE_PAGES = (4 << 20) // ROLES_PER_PAGE  # No setting of kernel.pid_max allows more ids.
ROLE_PAGE = Struct("role_page", roles=("u8", ROLES_PER_PAGE))
_MAX_SCANS = 8
_STILL_FORKING = (
    "the target kept making processes during the attach: if each was made by the one before, "
    "some may not be sampled (--comm and --cgroup miss none)"
)


class TargetMembership:
    """Gives a role to each task of the target. The BPF program does so for later ones."""

    def __init__(self, module: Module, target: Target, stack: ExitStack) -> None:
        self._roles = module.shared("roles", ROLE_PAGE, ROLE_PAGES)["roles"].reshape(-1)
        self._target, self._pids = target, list(target.pids)
        self.notes: list[str] = []
        program = module.load("on_new_task", "RAW_TRACEPOINT")
        stack.callback(os.close, tracepoints.attach("task_newtask", program))
        self._roles[list(target.tids)] = TaskRole.ONE_THREAD
        if target.command:
            self._roles[self._pids] = TaskRole.AWAITING_EXEC
        elif target.pids:
            self._add_process_trees()

    def _add_process_trees(self) -> None:
        """A process can fork just before it gets its role, so scan until nothing new is found."""
        new = self._pids
        for _ in range(_MAX_SCANS):
            self._roles[new] = TaskRole.WHOLE_PROCESS
            self._pids = tasks.with_descendants(self._pids)
            new = [pid for pid in self._pids if self._roles[pid] != TaskRole.WHOLE_PROCESS]
            if not new:
                return
        self.notes.append(_STILL_FORKING)

    def includes(self, pid: int) -> bool:
        """Whether a process, or its main thread, is part of the target."""
        return bool(self._roles[pid] != TaskRole.NOT_TARGET)

    def allowed_cpus(self) -> set[int]:
        """The CPUs that the target may run on now. A command may yet widen its affinity."""
        if self._target.command:
            return tasks.permitted_cpus()
        cpus: set[int] = set()
        for tid in (*self._target.tids, *(tid for pid in self._pids for tid in tasks.threads(pid))):
            with contextlib.suppress(ProcessLookupError):
                cpus |= os.sched_getaffinity(tid)
        return cpus
