"""Keeps perf events and ring buffers on every CPU that needs them.

Two things can leave a CPU without them. The target can widen its affinity to a CPU that was left
out, and a CPU can go offline, which makes the kernel drop its events for good. bpf/cpu_coverage.c
notices both.
"""

import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack

import numpy as np

from memtrace.capture.events import PerfEventSet
from memtrace.capture.state import SharedState
from memtrace.clock import kernel_time
from memtrace.kernel.bpf import tracepoints
from memtrace.kernel.bpf.bcc import Module
from memtrace.kernel.topology import is_online, online_cpus


class CpuCoverage:
    """Opens per-CPU events, and repairs the gaps that the BPF program reports."""

    def __init__(
        self, module: Module, state: SharedState, events: PerfEventSet, stack: ExitStack
    ) -> None:
        self._module, self._cpus, self._events, self._stack = module, state.cpus, events, stack
        self._wants_events: Callable[[int], bool] = lambda cpu: False
        self._gaps: dict[str, int] = {}  # ns without events, by cause
        self.on_cpu_online: list[Callable[[int], None]] = []
        self._attach("cpuhp_exit", "on_hotplug")

    def _attach(self, tracepoint: str, function: str) -> None:
        program = self._module.load(function, "RAW_TRACEPOINT")
        self._stack.callback(os.close, tracepoints.attach(tracepoint, program))

    def _cover(self, cpus: Iterable[int]) -> None:
        for cpu in cpus:
            self._events.open_on_cpu(cpu)
            self._cpus["has_events"][cpu] = True

    def cover(self, chosen: frozenset[int]) -> None:
        """Sample these CPUs, or every CPU if the set is empty."""
        self._wants_events = lambda cpu: cpu in chosen or not chosen
        self._cover(chosen or online_cpus())

    def follow(self, allowed: set[int]) -> None:
        """Sample the CPUs that the target may use now, and any other once it runs there."""
        self._cover(allowed)
        if allowed.issuperset(online_cpus()):
            self._wants_events = lambda cpu: True
        else:
            self._wants_events = lambda cpu: bool(self._cpus["has_events"][cpu])
            self._attach("sched_switch", "on_switch")

    def _note_gap(self, what: str, since: int) -> None:
        self._gaps[what] = self._gaps.get(what, 0) + kernel_time() - since

    def update(self) -> bool:
        """Act on hotplugs and migrations. Returns whether ring buffers may have been replaced."""
        hotplugged = np.flatnonzero(self._cpus["hotplug_time"]).tolist()
        for cpu in hotplugged:
            came_online = is_online(cpu)
            since, self._cpus["hotplug_time"][cpu] = int(self._cpus["hotplug_time"][cpu]), 0
            if came_online:
                for callback in self.on_cpu_online:
                    callback(cpu)
                if self._wants_events(cpu):
                    self._cover([cpu])
                self._note_gap(f"CPU {cpu} came online", since)
        for cpu in np.flatnonzero(self._cpus["target_arrival_time"]).tolist():
            if not self._cpus["has_events"][cpu]:
                self._cover([cpu])
                since = int(self._cpus["target_arrival_time"][cpu])
                self._note_gap(f"the target moved out of its affinity to CPU {cpu}", since)
        return bool(hotplugged)

    @property
    def notes(self) -> list[str]:
        """Warnings for the user."""
        return [
            f"{what}, so up to {gap / 1e6:,.0f} ms of samples and names there may be missing"
            for what, gap in list(self._gaps.items())
        ]
