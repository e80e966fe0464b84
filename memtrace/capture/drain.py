"""Taking what the program has counted or emitted, with the accounting that goes with it."""

import os
import select
from collections.abc import Sequence

import numpy as np

from memtrace.capture.deferred import Deferred
from memtrace.capture.limits import Limits
from memtrace.capture.program import Layout, index_buckets
from memtrace.capture.stacks import Stacks
from memtrace.capture.state import ROWS_USED, State, Tally
from memtrace.kernel.bcc import Module
from memtrace.kernel.topology import online_cpus
from memtrace.model.fields import FIELDS, Context
from memtrace.model.query import Query
from memtrace.model.samples import NA, Column, Samples, constant, map_distinct
from memtrace.model.stream import Accounting, Batch
from memtrace.model.text import label
from memtrace.model.topology import Topology
from memtrace.sources.plan import Plan


def _comm_labels(words: Column) -> Column:
    names, inverse = np.unique(np.ascontiguousarray(words).view("S16")[:, 0], return_inverse=True)
    return np.array([label(os.fsdecode(name)) for name in names.tolist()], np.uint64)[inverse]


class Drain:
    """The Python end of count.c or emit.c, and of the side channels of stack.c and timer.c."""

    def __init__(
        self,
        module: Module,
        state: State,
        plan: Plan,
        layout: Layout,
        limits: Limits,
        query: Query,
        topology: Topology,
    ) -> None:
        self._state, self._layout, self._entries = state, layout, limits.map_entries
        self._events = [label(event.name) for event in plan.events]
        cpus = online_cpus()
        self._emitted = self._stacks = None
        if layout.emits:
            self._emitted = module.output("emitted", cpus, limits.ring(64 << 20, len(cpus)))
        else:
            width = 1 + layout.words + len(layout.values)
            self._rows = module.shared("rows", 2, self._entries, width)
            self._index = module.shared("buckets", 2, 2 * index_buckets(self._entries))
        if "frames" in layout.key:
            self._stacks = Stacks(module.output("stacks", cpus, limits.ring(16 << 20, len(cpus))))
        self._deferred = None
        if plan.source == "timer":
            rings = module.output("deferred", cpus, limits.ring(4 << 20, len(cpus)), urgent=True)
            context = Context(topology, query.bucket)
            self._deferred = Deferred(module, rings, layout, query.filter, context)
        self.occurrences = 0  # how much of the events' own counts the program has accounted for
        self.ahead = 0  # samples taken from rings before their tally; none once events are off

    def wake(self, poller: select.poll) -> None:
        """Let `poller` return when a ring is filling."""
        channels = (self._stacks, self._deferred)
        for rings in (self._emitted, *(channel.rings for channel in channels if channel)):
            if rings:
                rings.wake(poller)

    def is_due(self) -> bool:
        """Keep the side channels flowing, and say whether samples should be taken now."""
        if self._stacks:
            self._stacks.read()
        if self._deferred:
            self._deferred.read()
        return self._layout.emits or self._state.rows_used > self._entries // 4

    def decode(self, names: Sequence[str], words: Column) -> dict[str, Column]:
        """Columns for rows of words that hold `names` as the program has them."""
        columns, at = {}, 0
        for name in names:
            if name in FIELDS and len(FIELDS[name].c) == 2:
                columns[name] = _comm_labels(words[:, at : at + 2])
                at += 2
            else:
                columns[name] = words[:, at].copy()
                at += 1
        columns["event"] = map_distinct(columns["event"], self._events.__getitem__)
        if self._stacks:
            columns["frames"] = self._stacks.codes(columns["frames"])
        return columns

    def _counted(self, half: int) -> Samples:
        used = min(int(self._state.control[ROWS_USED + half]), self._entries)
        rows = self._rows[half, :used]
        columns = self.decode(self._layout.key + self._layout.values, rows[:, 1:])
        if used:
            rows[:] = self._index[half] = self._state.control[ROWS_USED + half] = 0
        unweighted = dict.fromkeys(("weight", "weighted_samples"), constant(0, used))
        return Samples(unweighted | columns)

    def take(self) -> Batch:
        """Everything since the last call."""
        half = self._state.switch()
        tally = self._state.take_tallies(half)
        if self._emitted:
            words = self._emitted.rows(self._layout.words)
            samples = Samples.single(self.decode(self._layout.key, words), len(words))
        else:
            samples = self._counted(half)
        self.occurrences += tally[Tally.SEEN] + tally[Tally.ECHOES]
        accounting = Accounting(
            seen=tally[Tally.SEEN],
            counted=samples.total(),
            filtered=tally[Tally.FILTERED],
            not_memory=tally[Tally.NOT_MEMORY],
            lost={"map_full": tally[Tally.MAP_FULL], "ring_full": tally[Tally.RING_FULL]},
            throttled=tally[Tally.THROTTLED],
        )
        if self._emitted:
            # Rings run ahead of the tallies, so a sample is `seen` in the batch that holds it.
            accounting.seen += len(samples) - tally[Tally.COUNTED]
            self.ahead += len(samples) - tally[Tally.COUNTED]
        if self._deferred:
            settled, fates = self._deferred.take(self.decode)
            samples = Samples.concatenate([samples, settled])
            accounting.add(fates)
            accounting.seen -= tally[Tally.DEFERRED]
            self.ahead += fates.seen - tally[Tally.DEFERRED]
        if self._stacks:
            accounting.lost_stacks = int(samples["samples"][samples["frames"] == NA].sum())
        return Batch(samples, accounting=accounting)
