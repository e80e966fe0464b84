"""The control block and the per-CPU counters, which Python and the BPF program share by mmap.

Counters and aggregated rows are double-buffered. The program writes to the active buffer, while
Python reads and clears the other one.
"""

import os
import time
from enum import IntEnum
from typing import Any

from memtrace.capture.kernel_time import KernelProfile
from memtrace.kernel.barrier import memory_barrier
from memtrace.kernel.bpf.bcc import Module
from memtrace.kernel.proc import tasks
from memtrace.kernel.topology import cpu_limit
from memtrace.model.machine.topology import Topology
from memtrace.model.samples import NA
from memtrace.model.structs import Struct

# What became of a sample. A DEFERRED one was sent to the source's side channel to be completed.
Disposition = IntEnum(
    "Disposition", "COUNTED FILTERED NOT_MEMORY MAP_FULL RING_FULL DEFERRED", start=0
)
COUNTS = Struct(
    "counts",
    dispositions=("u64", len(Disposition)),
    seen="u64",
    throttled="u64",
    duplicates="u64",  # occurrences that a second copy of the event also counted
    in_32_bit_code="u64",  # This and the next two are included in NOT_MEMORY.
    in_unreadable_code="u64",
    in_kernel="u64",
    kernel_ips=("u64", 255),  # a reservoir of those samples' addresses; see kernel_time.py
)
CPU_STATE = Struct(
    "cpu_state",
    runs_started="u64",  # invocations of the program that have started on this CPU
    runs_finished="u64",  # invocations that have finished
    node="u64",
    is_selected="u64",  # whether -C lets this CPU's samples through
    has_events="u64",  # whether events sample this whole CPU
    target_arrival_time="u64",  # when the target first ran here while none did
    hotplug_time="u64",  # when the CPU last went online or offline; Python resets it to 0
    counts=(COUNTS, 2),  # double-buffered
    padding=("u64", 3),  # to whole cache lines
)
CONTROL = Struct(
    "control",
    buffer="u64",  # which buffer of counts and rows is active: 0 or 1
    may_duplicate="u64",  # whether a thread may have two copies of an event
    own_pid="u64",
    pid_namespace="u64",  # the inode number of memtrace's pid namespace
    direct_map="u64",  # the kernel address of physical address 0, for the page walk
    levels="u64",  # the paging levels: 4 or 5, or 0 if the walk is off
    address_mask="u64",  # the bits of a page table entry that hold an address
    memory_end="u64",  # the physical address at which RAM ends
    vmemmap="u64",  # for folios: where the kernel's array of `struct page` starts, or 0
    killed_count="u64",  # how many processes fatal_signals.c has reported
    last_killed_pid="u64",  # the most recent of those
    has_runtimes="u64",  # whether any process is known to run a language runtime
    padding=("u64", 4),
    rows_used=("u64", 2),  # in a cache line of its own, as every CPU writes it
)
STRUCTS = (COUNTS, CPU_STATE, CONTROL)


class SharedState:
    """numpy views of the control block and of each CPU's state."""

    def __init__(self, module: Module, topology: Topology, cpus: frozenset[int]) -> None:
        self.kernel_profile = KernelProfile()
        self.control = module.shared("controls", CONTROL)
        self.control["own_pid"] = os.getpid()
        self.control["pid_namespace"] = tasks.pid_namespace()
        self._rows_used = self.control["rows_used"].data  # Polling this is faster than numpy.
        self.cpus = module.shared("cpu_states", CPU_STATE, cpu_limit())
        self._seen = self.cpus["counts"]["seen"]
        self._filtered = self.cpus["counts"]["dispositions"][..., Disposition.FILTERED]
        for cpu, state in enumerate(self.cpus):
            state["node"] = topology.cpu_nodes.get(cpu, NA)
            state["is_selected"] = cpu in cpus or not cpus

    @property
    def rows_used(self) -> int:
        """How many rows of the active buffer are in use. The other has none between drains."""
        return max(self._rows_used)

    @property
    def undrained_samples(self) -> int:
        """How many samples the target has had since the last drain."""
        return int(self._seen.sum()) - int(self._filtered.sum())

    def switch_buffers(self) -> int:
        """Make the other buffer active. Returns the old one, once nothing writes to it.

        This is a grace period as in RCU: it waits for the invocations that had already started.
        """
        old = int(self.control["buffer"])
        memory_barrier()  # Finish clearing the other buffer before it becomes active.
        self.control["buffer"] = 1 - old
        memory_barrier()  # An invocation either sees the new buffer or is seen here as started.
        runs_started = self.cpus["runs_started"].copy()
        while (self.cpus["runs_finished"] < runs_started).any():
            time.sleep(0.0001)
        memory_barrier()  # Read the old buffer only after its last writer has finished.
        return old

    def take_counts(self, buffer: int) -> dict[str, Any]:
        """Return an inactive buffer's counters, summed over the CPUs, and reset them."""
        counts = self.cpus["counts"][:, buffer]
        names = (name for name in COUNTS.dtype.names or () if name != "kernel_ips")
        sums = {name: counts[name].sum(axis=0).tolist() for name in names}
        target_samples = sums["seen"] - sums["dispositions"][Disposition.FILTERED]
        self.kernel_profile.add(counts["in_kernel"], counts["kernel_ips"], target_samples)
        counts[:] = 0
        return sums
