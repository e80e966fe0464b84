"""Manages the target of a live run, from launching or finding it to reaping it."""

import os
from contextlib import ExitStack
from dataclasses import replace

from memtrace.capture import program
from memtrace.capture.coverage import CpuCoverage
from memtrace.capture.events import PerfEventSet
from memtrace.capture.state import SharedState
from memtrace.capture.target.command import LaunchedCommand
from memtrace.capture.target.fatal_signals import FatalSignalMonitor
from memtrace.capture.target.lifetime import TaskHandles
from memtrace.capture.target.membership import TargetMembership
from memtrace.kernel import caller
from memtrace.kernel.bpf.bcc import Module
from memtrace.kernel.proc import cgroups, tasks
from memtrace.model.perf.attr import Flag
from memtrace.model.query import Target
from memtrace.sources.plan import Plan

_CTRL_C_GRACE = 0.25  # seconds for a command to act on the signal that stopped memtrace


class TargetController:
    """Forks the command, if there is one, and opens the processes and threads that were named.

    `target` is the user's Target in the form that the rest of a capture works with. Ids that do
    not exist are removed. If the command is the target, `pids` holds its pid. If the command only
    sets the length of the run, `command` is empty.
    """

    def __init__(self, target: Target, stack: ExitStack) -> None:
        self._stack = stack
        self._deaths: FatalSignalMonitor | None = None
        self._members: TargetMembership | None = None
        self.was_stopped = False  # whether the user ended the run
        self.exit_status = 0  # the command's, once `stack` is closed
        # Fork first, so that the command does not inherit our raised limits.
        self.command = LaunchedCommand(target) if target.command else None
        stack.callback(self._finish)
        caller.raise_limits(stack)
        named = TaskHandles(target.pids, target.tids, stack)
        self._notes = named.notes
        self.handles = [named]  # The run ends when all the tasks of one of these have exited.
        self.target = replace(target, pids=(*named.pidfds,), tids=(*named.thread_fds,))
        if self.command:
            self.handles.append(TaskHandles((self.command.pid,), (), stack))
            if target.follows_command:
                self.target = replace(target, pids=(self.command.pid,))
            else:
                self.target = replace(self.target, command=())
        self._cgroup = cgroups.folder(target.cgroup) if target.cgroup else None

    @property
    def notes(self) -> list[str]:
        """Warnings for the user."""
        parts = (self._deaths, self.command)
        return self._notes + [note for part in parts if part for note in part.notes]

    def attach(
        self,
        plan: Plan,
        module: Module,
        state: SharedState,
        events: PerfEventSet,
        coverage: CpuCoverage,
    ) -> None:
        """Open the plan's events, disabled, on the target's threads or on the CPUs it may use."""
        target = self.target
        if self._cgroup:
            fd = os.open(self._cgroup, os.O_RDONLY)
            self._stack.callback(os.close, fd)
            module.store_descriptor("target_cgroup", 0, fd)
        if target.pids or target.tids:
            self._members = TargetMembership(module, target, self._stack)
        members = self._members
        if members or target.comms or target.cgroup:
            named = {*target.pids, *filter(None, map(tasks.process_of, target.tids))}
            command_pid = self.command.pid if self.command else None
            self._deaths = FatalSignalMonitor(module, named, command_pid, bool(members))
            self._stack.callback(self._deaths.detach)

        if not members:
            coverage.cover(target.cpus)
        elif not program.follows_threads(plan, target):
            coverage.follow(members.allowed_cpus())
            self._notes += members.notes
        elif target.command:
            events.open_on_threads(target.pids, Flag.INHERIT | Flag.ENABLE_ON_EXEC)
        else:
            attached, state.control["may_duplicate"] = events.open_on_process_trees(target.pids)
            events.open_on_threads(set(target.tids) - attached)
            self._notes += events.notes

    def may_include(self, pid: int) -> bool:
        """False for a process that is certainly not part of the target."""
        return self._members.includes(pid) if self._members else True

    def check_for_deaths(self) -> None:
        """Add a warning for each process that a signal has killed since the last call."""
        if self._deaths:
            self._deaths.poll(self.was_stopped)

    def terminate_command(self) -> None:
        """Ask the command to exit, once sampling is over."""
        if self._deaths:
            self._deaths.detach()
        if self.command:
            self.command.terminate(_CTRL_C_GRACE if self.was_stopped else 0)

    def _finish(self) -> None:
        self.check_for_deaths()
        if self.command:
            self.exit_status = self.command.wait(self.was_stopped)
