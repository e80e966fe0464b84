"""All that the samples of one time window say, gathered for `patterns` and `estimators`."""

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
        self.is_prefetch: Mask = data_src & np.uint64(datasrc.PREFETCH) != 0
        self.processes, self.sites = Peers(pid), Peers(pid, ip)

        # A site's first samples came before its code was analysed, and use the later results.
        shape_words = self._latest("loop_shape")
        self.shape = LoopShapes(shape_words)
        self.origin = AddressOrigins(self._latest("address_origin"))
        self.slowdowns = SlowdownColumns(self._latest("slowdowns"))
        place = np.where(self.shape.instructions > 0, ip // _LOOP_BYTES, ip)
        self.loops = Peers(pid, place, shape_words)

        self.readings = ProbeReadings(samples, machine)
        self.motion = Motion(samples, self.sites, self.has_address)
        self.data = Hierarchy(samples, self.loops, self.motion, self.readings, machine)
        self.pile_up = pile_up(samples["addr"], self.sites, self.shape.stride)
        self.ticks = self.loops.mean(thread_samples(samples))  # per sample of the loop
        self.transfer_ns, self.write_rate = self._contention()
        self.misses = self._or_of_peers(1 - self.data.in_l1)
        self.latency_ns = self._or_of_peers(self._latency_ns())

    def _or_of_peers(self, values: Floats) -> Floats:
        """A sample whose address was lost gets the mean of the nearest peers that have one."""
        filled = known = only(self.has_address, values)
        for peers in (self.sites, self.loops, self.processes):
            filled = np.where(np.isnan(filled), peers.mean(known), filled)
        return np.nan_to_num(filled)

    def _latency_ns(self) -> Floats:
        """What a load from the sample's data costs, beyond a hit in the L1 cache."""
        data = self.data
        scattered_ns = data.late_ns + data.walk_ns + data.second_tlb_ns
        latency = (1 - data.in_l1) * np.where(data.has_locality, data.beside_ns, scattered_ns)
        # The samples of a chain name the node after the one that they waited for, which may be any.
        of_site = self.sites.mean(only(self.has_address, latency))
        latency = np.where(self.shape.names_next_node, of_site, latency)
        return np.where(self.transfer_ns > 0, self.transfer_ns, latency)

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
