"""All that the samples of one time window say, gathered for `patterns` and `estimators`."""

from functools import cached_property

import numpy as np

from memtrace.model.perf import datasrc
from memtrace.model.samples import NA, Column, Mask, Samples
from memtrace.timer.waiting.code import LINE
from memtrace.timer.waiting.hierarchy import FEWEST_PROBES, Hierarchy
from memtrace.timer.waiting.motion import Motion, pile_up
from memtrace.timer.waiting.peers import Peers, only
from memtrace.timer.waiting.readings import ProbeReadings
from memtrace.timer.waiting.words import (
    AddressOrigins,
    Calibration,
    Floats,
    LoopShapes,
    SlowdownColumns,
)

_LOOP_BYTES = 1024  # Accesses with one shape that are so close together are in the same loop.
_HOT = 1 / 5  # of the samples of a process


def thread_samples(samples: Samples) -> Floats:
    """How many timer ticks of its thread each sample stands for, those at no access included."""
    counts = samples["thread_samples"]
    return np.where(counts == NA, 0, counts).astype(np.float64)


class Evidence:
    """Each attribute has a row for each sample. A *site* is one instruction of one process."""

    def __init__(self, samples: Samples, machine: Calibration) -> None:
        self.samples, self.machine = samples, machine
        pid, ip, data_src = samples["pid"], samples["ip"], samples["data_src"]
        self.has_address: Mask = samples["addr"] != NA
        self.is_write: Mask = data_src & np.uint64(datasrc.STORE) != 0
        self.is_read: Mask = data_src & np.uint64(datasrc.LOAD) != 0
        self.is_locked: Mask = datasrc.LOCK_PART.evaluate(data_src) == datasrc.LOCKED
        self.is_prefetch: Mask = data_src & np.uint64(datasrc.PREFETCH) != 0
        self.processes, self.sites = Peers(pid), Peers(pid, ip)

        # A site's first samples came before its code was analysed, and use the later results.
        shape_words = self._latest("loop_shape")
        self.shape = LoopShapes(shape_words)
        self.origin = AddressOrigins(self._latest("address_origin"))
        self.traits = self._latest("access_traits")
        self.slowdowns = SlowdownColumns(self._latest("slowdowns"))
        place = np.where(self.shape.instructions > 0, ip // _LOOP_BYTES, ip)
        self.loops = Peers(pid, place, shape_words)

        self.readings = ProbeReadings(samples, machine)
        self.motion = Motion(samples, self.sites, self.has_address)
        self.data = Hierarchy(samples, self.loops, self.motion, self.readings, machine)
        self.ticks = self.loops.mean(thread_samples(samples))  # per sample of the loop
        self.transfer_ns, self.write_rate = self._contention()
        # Whether no sample of the site, or of its loop, has an address that could be probed.
        self.is_unseen: Mask = self.loops.sum(self.has_address) < FEWEST_PROBES
        self.misses = self._or_of_peers(self._misses())
        self.latency_ns = self._or_of_peers(self._latency_ns())
        self.walk_ns = self._or_of_peers(self.misses * self.data.walk_ns)
        self.density = self._density()
        self.on_small_page = self._or_of_peers(self.data.on_small_page.astype(np.float64))
        # What the rest of a process does says nothing of an access that takes much of its time.
        self.is_hot_and_unseen = self.is_unseen & (self.sites.size > _HOT * self.processes.size)
        # The relative error that comes from having few probes, which matters only in short runs.
        probes = self.processes.sum(self.readings.is_valid)
        self.doubt: Floats = np.where(self.is_hot_and_unseen, 0, 1 / (1 + probes / FEWEST_PROBES))

    @cached_property
    def pile_up(self) -> Floats:
        """See `motion.pile_up`. Only streams need it."""
        return pile_up(self.samples["addr"], self.sites, self.shape.stride)

    def _or_of_peers(self, values: Floats) -> Floats:
        """A sample whose address was lost gets the mean of the nearest peers that have one."""
        known = only(self.has_address, values)
        # The samples of a chain name the node after the one that they waited for, which may be any.
        filled = only(self.shape.names_next_node == 0, known)
        for peers in (self.sites, self.loops, self.processes):
            filled = np.where(np.isnan(filled), peers.mean(known), filled)
        return np.nan_to_num(filled)

    def _misses(self) -> Floats:
        """The probability that the access missed the L1 cache."""
        misses = 1 - self.data.in_l1
        # The samples of `rep movs` name its source and its destination in turn. If one of those is
        # cached, the other accounts for the time of both.
        is_copy = self.shape.instructions == 1
        usual = self.sites.mean(only(self.has_address, misses))
        return np.where(is_copy, misses * np.minimum(misses / usual, 2), misses)

    def _latency_ns(self) -> Floats:
        """What a load from the sample's data costs, beyond a hit in the L1 cache."""
        data = self.data
        scattered_ns = data.late_ns + data.walk_ns + data.second_tlb_ns
        # The interrupt evicts some of L1, so a probe cannot tell a tile in L1 from one in L2.
        tile_ns = data.beside_ns * ~self.is_in_small_tile
        latency = (1 - data.in_l1) * np.where(data.has_locality, tile_ns, scattered_ns)
        return np.where(self.transfer_ns > 0, self.transfer_ns, latency)

    @property
    def is_in_small_tile(self) -> Mask:
        """Whether the data near the sample are in L1 or L2, though earlier ones are not."""
        return self.data.has_locality & (self.data.beside_ns < 2 * self.machine.l2_ns)

    def _density(self) -> Floats:
        """The share of time at accesses that may miss, in the phases in which the site runs."""
        samples = self.samples
        order = np.lexsort((samples["time"], samples["tid"]))
        before = np.empty(len(order))
        before[order] = np.roll(np.where(self.is_unseen, 1, np.minimum(self.misses, 1))[order], 1)
        return self.sites.sum(before) / self.sites.sum(thread_samples(samples))

    def _latest(self, name: str) -> Column:
        words = self.samples.get(name)
        return self.sites.last(words, words != NA)

    def _contention(self) -> tuple[Floats, Floats]:
        """For lines that other CPUs take away, the latency of fetching one back; otherwise 0.

        Also the fraction of probes during which another CPU wrote to the line.
        """
        readings, machine = self.readings, self.machine
        lines = Peers(self.samples["pid"], self.samples["addr"] // LINE)
        was_used = self.has_address & (self.shape.names_next_node == 0)
        own, changed = only(was_used, readings.own), only(was_used, readings.changed)

        def exceeds(events: Mask, probes: Floats, rate: float) -> Mask:
            """Whether the events are three standard deviations more common than `rate`."""
            count, expected = lines.sum(events), lines.count(probes) * rate
            is_significant: Mask = count - expected > 3 * np.sqrt(expected * (1 - rate))
            return is_significant & (count >= FEWEST_PROBES)

        # On a busy host, up to two in three reads of a private line are slow, half of them twice in
        # a row. The core's other hardware thread can evict a line, but then its neighbour too.
        is_slow_twice = np.minimum(own, readings.own_again) > 3 * machine.l2_ns
        is_slow = own > np.fmax(lines.quantile(readings.beside, 0.5), machine.ram_ns / 5)
        is_taken = exceeds(is_slow_twice, own, 1 / 2) | exceeds(is_slow | is_slow_twice, own, 2 / 3)
        # A change of the line's bytes needs no clock, but not every write makes one.
        is_taken |= exceeds(changed == 1, changed, 1 / 100)
        rate = np.fmax(lines.mean(changed), lines.sum(is_slow_twice) / lines.count(own))
        return np.where(is_taken, np.fmax(lines.mean(own), machine.l2_ns), 0), rate
