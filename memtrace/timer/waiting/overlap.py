"""From a latency to waiting: how much of the time at an access would go if it hit.

A core works on while a load is under way, so that depends on the code round the access.
"""

import numpy as np

from memtrace.model.perf import datasrc
from memtrace.model.samples import Mask, Samples
from memtrace.timer.waiting.calibration import Calibration
from memtrace.timer.waiting.groups import Groups, Numbers
from memtrace.timer.waiting.shape import Pattern, Shapes

# Code that branches on its data gets little further than the next branch that it mispredicts. That
# takes some 20 cycles to put right, and it hides about as much work again.
_BRANCHING_CYCLES = 40
_LOCKED_CYCLES = 10  # of an atomic instruction that hits: 5 to 8 on AMD's cores, 20 on Intel's
_USUAL_AT_A_HIT, _MOST_AT_A_HIT = 0.55, 0.9
_NEARBY_CODE = 512  # bytes
_FEW_WALKS = 2.5  # at a time; a core that manages more runs out of room for misses first


class Overlap:
    """What the shape of its loop says of each sample's access."""

    def __init__(
        self, samples: Samples, shapes: Shapes, loops: Groups, machine: Calibration
    ) -> None:
        self._shapes, self._machine = shapes, machine
        # A search is as a chain if it seldom ends, and then it has its part of the code to itself.
        nearby = Groups(samples["pid"], samples["ip"] // _NEARBY_CODE)
        is_long = (shapes.pattern == Pattern.SEARCH) & (loops.size() > 0.9 * nearby.size())
        self.is_chain: Mask = (shapes.pattern == Pattern.CHAIN) | is_long
        self.is_locked: Mask = datasrc.LOCK_PART.evaluate(samples["data_src"]) == datasrc.LOCKED
        self._only_stores = samples["data_src"] & np.uint64(datasrc.OP.mask) == datasrc.STORE
        self.is_independent: Mask = (shapes.pattern == Pattern.INDEPENDENT) & ~self.is_locked
        self.parallel_misses: Numbers = np.where(
            self._only_stores, machine.parallel_stores, machine.parallel_misses
        )
        self._issue_ns = shapes.instructions / machine.width * machine.cycle_ns
        self._free_ns = np.maximum(shapes.free_cycles * machine.cycle_ns, self._issue_ns)
        self._fed_ns = shapes.fed_cycles * machine.cycle_ns
        self._slow_ns = np.maximum(shapes.free_cycles, shapes.fed_cycles) * machine.cycle_ns
        # If every access hits. Where both limits are near, each costs the other something.
        self.round_ns: Numbers = np.hypot(self._slow_ns, self._issue_ns)
        # The share of a loop's samples that fall at its one load, if that hits.
        in_chain = np.minimum(machine.l1_ns / self._slow_ns, _MOST_AT_A_HIT)
        self.time_at_hit: Numbers = np.where(self.is_chain, in_chain, _USUAL_AT_A_HIT)

    def _by_walks(self, walk: Numbers | float) -> Numbers | float:
        """The least time between two misses, if each must wait its turn for a page walk."""
        machine = self._machine
        is_known = machine.host_has_small_pages  # Otherwise the calibration met no walk.
        if not is_known or machine.parallel_walks > _FEW_WALKS:
            return 0
        return walk / machine.parallel_walks

    def _of_independent(self, latency: Numbers, walk: Numbers | float) -> Numbers:
        """Misses overlap, as far as the core looks ahead and as many as it can keep track of."""
        shapes, machine = self._shapes, self._machine
        lines = np.maximum(shapes.lines, 1)
        # A store waits in a buffer of its own, and lets the instructions after it finish.
        by_window = np.where(self._only_stores, 0, shapes.instructions / machine.window)
        waits = latency * np.minimum(np.hypot(lines / self.parallel_misses, by_window), 1)
        waits = np.maximum(waits, np.minimum(lines * self._by_walks(walk), latency))
        # The core issues nothing while it is stalled. Slow arithmetic goes on, in part.
        share = 1 - self.round_ns / np.hypot(self._slow_ns, self._issue_ns + waits)
        # Behind slower work that it feeds, a load that is in time gets no samples at all.
        is_hidden = self._fed_ns > self._free_ns + machine.cycle_ns
        return np.where(is_hidden, waits / (waits + machine.l1_ns), share)

    def _of_chain(self, latency: Numbers) -> Numbers:
        l1_ns = self._machine.l1_ns
        beside = np.where(self._free_ns > self._fed_ns, self._free_ns, l1_ns)
        return np.maximum(1 - beside / (latency + l1_ns), 0)

    def waiting(self, latency: Numbers, walk: Numbers | float = 0) -> Numbers:
        """The share of the time at the access that `latency` more than a hit accounts for.

        `walk` is the part of the latency that goes on page tables.
        """
        cycles = np.where(self.is_locked, _LOCKED_CYCLES, _BRANCHING_CYCLES)
        otherwise = latency / (latency + cycles * self._machine.cycle_ns)
        shares = [self._of_chain(latency), self._of_independent(latency, walk)]
        return np.select([self.is_chain, self.is_independent], shares, otherwise)
