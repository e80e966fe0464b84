"""Reads the BPF program's output, and converts it to batches of Samples with their accounting.

Samples arrive in up to three ways: as rows that bpf/count.c aggregated, one by one from bpf/emit.c,
and through the source's side channel if Python must complete them. Call stacks arrive separately,
and samples refer to them by id.
"""

import math
import os
import select
from typing import TYPE_CHECKING

import numpy as np

from memtrace.capture.layout import BUCKET, KeyLayout, index_buckets
from memtrace.capture.limits import Limits
from memtrace.capture.program import takes_stacks
from memtrace.capture.state import Disposition, SharedState
from memtrace.clock import kernel_time
from memtrace.kernel.bpf.bcc import Module
from memtrace.kernel.perf.ring import Rings
from memtrace.kernel.topology import cpu_limit, online_cpus
from memtrace.model.field import Context
from memtrace.model.fields import SAMPLED
from memtrace.model.filter import Filter
from memtrace.model.resolver import resolve
from memtrace.model.samples import NA, Column, Samples, constant, map_distinct
from memtrace.model.stream import Accounting, Batch
from memtrace.model.structs import Structs
from memtrace.model.text import intern_evictable, label
from memtrace.sources.plan import Plan, SideChannel
from memtrace.unwind.live.stacks import StackChannel

if TYPE_CHECKING:
    from memtrace.allocations.tracker import AllocationTracker
    from memtrace.unwind.live.unwinder import Unwinder

_UNDECODABLE = {
    "in_32_bit_code": "32-bit code",
    "in_unreadable_code": "code that cannot be read, such as execute-only code",
}
# About 16 deferred samples wake the collector. Code that is hot gets its recipe at once that way,
# and the rare samples in cold code wait for others, or for the next drain.
_DEFERRED_BYTES = 16 << 10
_MAX_SAMPLES_PER_SECOND = 1_000_000  # on one CPU; a page fault and its sample take a microsecond
_WARNING_SHARE = 0.01  # of all samples; any page of code can be paged out for a moment


def _comm_labels(words: Column) -> Column:
    """Intern a column of 16-byte comms, and return their codes."""
    names, inverse = np.unique(np.ascontiguousarray(words).view("S16")[:, 0], return_inverse=True)
    labels = [intern_evictable(os.fsdecode(name)) for name in names.tolist()]
    return np.array(labels, np.uint64)[inverse]


class SampleDrain:
    """Owns the maps and ring buffers through which samples leave the kernel."""

    def __init__(
        self,
        module: Module,
        state: SharedState,
        plan: Plan,
        layout: KeyLayout,
        limits: Limits,
        selection: Filter,
        context: Context,
        unwinder: "Unwinder | None" = None,
    ) -> None:
        self._state, self._layout = state, layout
        self._entries = limits.entries(plan.per_second, cpu_limit())
        self._most_per_second = (plan.per_second or _MAX_SAMPLES_PER_SECOND) * cpu_limit()
        self._filter, self._context = selection, context
        self._events = [label(event.name) for event in plan.events]
        self._module = module
        self._rings: dict[str, Rings] = {}

        def rings(name: str, budget: int, wake_at: int = 0) -> Rings:
            cpus = online_cpus()
            size = limits.ring(budget, len(cpus))
            self._rings[name] = module.output(name, cpus, size, min(wake_at, size // 4))
            return self._rings[name]

        self._emitted = rings("emitted", 64 << 20) if layout.emits else None
        if not layout.emits:
            self._rows = module.shared("rows", layout.row, 2, self._entries)
            self._index = module.shared("buckets", BUCKET, 2, index_buckets(self._entries))
        self._stacks = StackChannel(rings("stacks", 16 << 20)) if takes_stacks(layout.key) else None
        if self._stacks and "alloc_origin" in layout.key:
            self._stacks.add_uprobe_ring(module.map_fd("uprobe_stacks"))
        self.tracker: AllocationTracker | None = None
        if self._stacks and unwinder:
            self._stacks.finish_with(unwinder, rings("stack_copies", 32 << 20, wake_at=1))
        self._channel: SideChannel | None = None
        if plan.side_channel:
            self._channel = plan.side_channel(module, rings("deferred", 4 << 20, _DEFERRED_BYTES))
        self._totals = dict.fromkeys(("seen", *_UNDECODABLE), 0)
        self.is_prompt = True  # whether to take emitted samples at once, not in large batches
        self.occurrences = 0  # how much of the events' counters the program has accounted for
        self.ahead = 0  # samples read before their counts were; 0 once the events are off

    @property
    def notes(self) -> list[str]:
        """Warnings for the user."""
        return [
            f"the timer cannot decode {what}: time there counts as not memory; -e faults works"
            for name, what in _UNDECODABLE.items()
            if self._totals[name] > _WARNING_SHARE * self._totals["seen"]
        ]

    def wake(self, poller: select.poll) -> None:
        """Register the ring buffers with `poller`, so that it wakes when one is filling up."""
        for rings in self._rings.values():
            rings.wake(poller)
        if self._stacks:
            self._stacks.wake(poller)

    def renew_rings(self, cpu: int) -> None:
        """Give new ring buffers to a CPU that has come online."""
        for name, rings in self._rings.items():
            if rings.renew(cpu):
                self._module.store_descriptor(name, cpu, rings.by_cpu[cpu].fd)

    def _read_stacks(self) -> None:
        if self._stacks:
            began = kernel_time()
            self._stacks.read()
            if self.tracker:
                self.tracker.stacks_were_read(began)

    def stack_code(self, stack_id: int) -> int:
        """The code in RAW_STACKS of a stack that a taken sample refers to, or NA."""
        return self._stacks.code(stack_id) if self._stacks else NA

    @property
    def needs_short_ticks(self) -> bool:
        """Whether `is_due` must be called often, even if no ring buffer wakes the collector."""
        return bool(self.tracker or (self._emitted and self.is_prompt))

    @property
    def is_filling(self) -> bool:
        """Whether the table of rows is a quarter full."""
        return not self._emitted and self._state.rows_used > self._entries // 4

    @property
    def undrained_samples(self) -> int:
        """How many samples the target has had since the last call of `take`."""
        return self._state.undrained_samples

    @property
    def max_poll_seconds(self) -> float:
        """The table cannot wake anyone, so it is polled before it can be three quarters full."""
        if self._emitted:
            return math.inf
        return (self._entries * 3 / 4 - self._state.rows_used) / self._most_per_second

    def is_due(self) -> bool:
        """Read the pending stacks and deferred samples, and say whether to call `take` now."""
        # This comes first, as its small buffer cannot wait for unwinding.
        if self._channel and self._rings["deferred"].pending_bytes >= _DEFERRED_BYTES // 2:
            self._channel.read()
        self._read_stacks()
        # A deferred sample must be matched to its allocation before that is freed.
        if (
            self.tracker
            and self._state.cpus["counts"]["dispositions"][..., Disposition.DEFERRED].any()
        ):
            return True
        if not self._emitted:
            return self.is_filling
        # Each batch costs some milliseconds, however few samples it has.
        pending = int(self._state.cpus["counts"]["dispositions"][..., Disposition.COUNTED].sum())
        capacity = self._emitted.size // self._layout.key_struct.dtype.itemsize
        return self.is_prompt or pending > capacity // 8

    def _columns(self, structs: Structs) -> dict[str, Column]:
        """Convert structs to columns, with interned codes for comms, events and stacks."""
        columns = {}
        for name in structs.dtype.names or ():
            words = structs[name]
            columns[name] = words.copy() if words.ndim == 1 else _comm_labels(words)
        columns["event"] = map_distinct(columns["event"], self._events.__getitem__)
        if self._stacks and "frames" in columns:
            columns["frames"] = self._stacks.codes(columns["frames"])
        return columns

    def _aggregated_rows(self, buffer: int) -> Samples:
        """Copy out the rows of the inactive buffer, and clear it for reuse."""
        used = min(int(self._state.control["rows_used"][buffer]), self._entries)
        rows = self._rows[buffer, :used]
        columns = dict.fromkeys(("weight", "weighted_samples"), constant(0, used))
        columns |= self._columns(rows["key"])
        columns |= {name: rows[name][:, 0].copy() for name in self._layout.values}
        if used:
            rows.view(np.uint8)[:] = self._index[buffer].view(np.uint8)[:] = 0
            self._state.control["rows_used"][buffer] = 0
        return Samples(columns)

    def _deferred_samples(self, channel: SideChannel) -> Batch:
        """The side channel's samples, filtered and reduced to the columns that BPF would keep."""
        accesses, others = channel.take()
        layout, seen = self._layout, len(accesses) + others
        accounting = Accounting(seen, len(accesses), not_memory=others, deferred=seen)
        if not len(accesses):
            return Batch(accounting=accounting)
        samples = Samples.single(self._columns(accesses), len(accesses))
        if self.tracker:
            self.tracker.find_blocks(samples)
        resolve(samples, (*layout.key, *self._filter.fields), frozenset(SAMPLED), self._context)
        samples["last_time"] = samples["time"]
        if not ("local_weight" in layout.key if layout.emits else layout.weights):
            samples["weight"] = samples["weighted_samples"] = constant(0, len(samples))
        batch = Batch(samples, accounting=accounting)
        batch.keep(self._filter.mask(samples))
        batch.samples = batch.samples.select(layout.key + layout.values)
        return batch

    def take(self) -> Batch:
        """Switch buffers, and return everything that was sampled since the last call."""
        buffer = self._state.switch_buffers()
        counts = self._state.take_counts(buffer)
        dispositions = counts["dispositions"]
        self._totals = {name: total + counts[name] for name, total in self._totals.items()}
        if self._emitted:
            keys = self._emitted.structs(self._layout.key_struct)
            samples = Samples.single(self._columns(keys), len(keys))
        else:
            samples = self._aggregated_rows(buffer)
        self.occurrences += counts["seen"] + counts["duplicates"]
        accounting = Accounting(
            seen=counts["seen"],
            counted=samples.total(),
            filtered=dispositions[Disposition.FILTERED],
            not_memory=dispositions[Disposition.NOT_MEMORY],
            lost={
                "map_full": dispositions[Disposition.MAP_FULL],
                "ring_full": dispositions[Disposition.RING_FULL],
            },
            throttled=counts["throttled"],
            in_kernel=counts["in_kernel"],
            undecodable=sum(counts[name] for name in _UNDECODABLE),
        )
        if self._emitted:
            # The ring buffers are read after the counters, so they can be ahead of them. Count each
            # sample as seen in the batch that holds it.
            accounting.seen += len(samples) - dispositions[Disposition.COUNTED]
            self.ahead += len(samples) - dispositions[Disposition.COUNTED]
        if self._channel:
            deferred = self._deferred_samples(self._channel)
            samples = Samples.concatenate([samples, deferred.samples])
            self._channel.complete(samples)
            accounting.add(deferred.accounting)
            accounting.seen -= dispositions[Disposition.DEFERRED]
            self.ahead += deferred.accounting.seen - dispositions[Disposition.DEFERRED]
        if self.tracker:
            self._read_stacks()
        if "frames" in self._layout.key:
            accounting.lost_stacks = int(samples["samples"][samples["frames"] == NA].sum())
        return Batch(samples, accounting=accounting)
