"""The memory that Python shares with the program: its controls, and each CPU's counts."""

import os
import time
from enum import IntEnum
from typing import Any

from memtrace.kernel import tasks
from memtrace.kernel.barrier import memory_barrier
from memtrace.kernel.bcc import Module
from memtrace.kernel.topology import cpu_limit
from memtrace.model.samples import NA
from memtrace.model.structs import Struct
from memtrace.model.topology import Topology

# What became of a sample. A deferred one was sent up to the source's side channel.
Fate = IntEnum("Fate", "COUNTED FILTERED NOT_MEMORY MAP_FULL RING_FULL DEFERRED", start=0)
COUNTS = Struct(
    "counts",
    fates=("u64", len(Fate)),
    seen="u64",
    throttled="u64",
    echoes="u64",
    in_32_bit_code="u64",  # These two are among NOT_MEMORY.
    in_unreadable_code="u64",
)
CPU_STATE = Struct(
    "cpu_state",
    entered="u64",  # runs of the program that have begun on this CPU
    left="u64",  # and those that have ended
    node="u64",
    wanted="u64",  # whether -C lets this CPU's samples through
    has_events="u64",  # whether events sample this whole CPU
    target_arrived="u64",  # when the target first ran here while none did
    plugged="u64",  # when it last went online or offline; 0 once Python has caught up
    counts=(COUNTS, 2),
    padding=("u64", 3),  # to whole cache lines
)
CONTROL = Struct(
    "control",
    half="u64",  # the half of the counts and rows that the program writes
    echoes="u64",  # whether a thread may have two copies of an event
    own_pid="u64",
    pid_namespace="u64",  # the inode number of ours
    direct_map="u64",  # for the page walk: where physical address 0 is mapped,
    levels="u64",  # 4 or 5, or 0 until the walk is proved,
    address_mask="u64",  # the bits of an entry that are an address,
    memory_end="u64",  # and the physical address at which RAM ends
    vmemmap="u64",  # for folios: where the kernel's array of `struct page` starts, or 0
    killed_count="u64",  # for fatal_signals.c: how many processes it has reported,
    last_killed_pid="u64",  # and the latest of them
    padding=("u64", 5),
    rows_used=("u64", 2),  # in a cache line of its own, as every CPU writes it
)
STRUCTS = (COUNTS, CPU_STATE, CONTROL)


class State:
    """A view of both structures."""

    def __init__(self, module: Module, topology: Topology, cpus: frozenset[int]) -> None:
        self.control = module.shared("controls", CONTROL)
        self.control["own_pid"] = os.getpid()
        self.control["pid_namespace"] = tasks.pid_namespace()
        self.cpus = module.shared("cpu_states", CPU_STATE, cpu_limit())
        for cpu, state in enumerate(self.cpus):
            state["node"] = topology.cpu_nodes.get(cpu, NA)
            state["wanted"] = cpu in cpus or not cpus

    @property
    def rows_used(self) -> int:
        """How many rows of the half being filled are taken."""
        return int(self.control["rows_used"][self.control["half"]])

    def switch(self) -> int:
        """Send the program to the other half. Returns the old one once nobody writes to it."""
        old = int(self.control["half"])
        memory_barrier()  # The other half is cleared before the program is sent there.
        self.control["half"] = 1 - old
        memory_barrier()  # A run either sees the new half, or is seen here to have entered.
        entered = self.cpus["entered"].copy()
        while (self.cpus["left"] < entered).any():
            time.sleep(0.0001)
        memory_barrier()  # The old half is read only after its last run has left.
        return old

    def take_counts(self, half: int) -> dict[str, Any]:
        """The members of an idle half's counts, summed over the CPUs. They start again from 0."""
        counts = self.cpus["counts"][:, half]
        sums = {name: counts[name].sum(axis=0).tolist() for name in COUNTS.dtype.names or ()}
        counts[:] = 0
        return sums
