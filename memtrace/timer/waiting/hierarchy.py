"""Where in the memory hierarchy each sample's data was, and what a load from there costs.

One probe is too noisy to say much, so the samples of an instruction, or of one loop, pool theirs.
`popularity` tells what fits the L1 cache, the L2 cache and the TLB. The probes tell the rest: how
often the data comes from RAM, and how long cache misses and page walks take.
"""

import numpy as np

from memtrace.model.samples import NA, Mask, Samples
from memtrace.timer.waiting.code import LINE, PAGE
from memtrace.timer.waiting.motion import Motion
from memtrace.timer.waiting.peers import Peers, only
from memtrace.timer.waiting.popularity import Popularity
from memtrace.timer.waiting.readings import ProbeReadings
from memtrace.timer.waiting.words import Calibration, Floats, Integers

# From the vendors' manuals, for the x86 servers of the last ten years.
_TLB_ENTRIES = 2048  # They have 1,536 to 4,096.
_FIRST_TLB_ENTRIES, _SECOND_TLB_CYCLES = 64, 7
_L1_SETS = PAGE // LINE
# The least evidence for a statistic. Groups that have less are merged with others.
FEWEST_PROBES, _FEWEST_THREAD_SAMPLES = 4, 100
SURE = 0.8  # A probability above this is treated as a fact.


def _usable_sets(samples: Samples, caches: Peers, has_address: Mask) -> Floats:
    """The fraction of a cache that the lines can use. Those of a wide stride fall in few sets."""
    lines = samples["addr"] // LINE
    is_distinct = Peers(caches.ids, lines).is_first & has_address
    distinct = caches.sum(is_distinct)
    in_same_set = Peers(caches.ids, lines % _L1_SETS).sum(is_distinct) - 1
    collision_rate = caches.mean(only(is_distinct, in_same_set)) / (distinct - 1)
    return np.where(distinct > _L1_SETS, 1 / _L1_SETS / collision_rate, 1)


def _hit_probabilities(
    samples: Samples, caches: Peers, motion: Motion, machine: Calibration
) -> Floats:
    """For the first and the second level, that of a hit in the cache and that of one in the TLB."""
    addresses = samples["addr"]
    has_address = addresses != NA
    usable = _usable_sets(samples, caches, has_address)
    lines = np.outer([machine.l1_lines, machine.l2_lines], usable)
    pages = np.outer([_FIRST_TLB_ENTRIES, _TLB_ENTRIES], np.ones(len(samples)))
    capacities = np.stack([lines, pages], axis=1)  # [level, kind, sample]
    popularity = Popularity([addresses // LINE, addresses // PAGE], caches, has_address)
    in_tile = np.minimum(capacities * [[LINE], [PAGE]] / motion.tile_bytes, 1)
    probabilities: Floats = np.fmax(popularity.hit_probabilities(capacities), in_tile)
    return probabilities


class Hierarchy:
    """Each attribute has a row for each sample. Latencies are nanoseconds above an L1 hit."""

    def __init__(
        self,
        samples: Samples,
        loops: Peers,
        motion: Motion,
        readings: ProbeReadings,
        machine: Calibration,
    ) -> None:
        self._readings, self._machine = readings, machine
        self._l2_ns = max(machine.l2_ns - machine.l1_ns, machine.cycle_ns)
        pid = samples["pid"]
        is_busy = Peers(samples["tid"]).size >= _FEWEST_THREAD_SAMPLES
        caches = Peers(pid, np.where(is_busy, samples["tid"], 0))
        hits = _hit_probabilities(samples, caches, motion, machine)
        self.in_l1: Floats = hits[0, 0]
        self.in_l2: Floats = hits[1, 0]
        in_first_tlb, self.in_tlb = hits[:, 1]
        self.on_small_page: Mask = samples["page_size"] == PAGE

        is_huge = (samples["page_size"] > PAGE) & (samples["page_size"] != NA)
        alike = (is_huge, self.in_l1 > SURE, self.in_l2 > SURE)
        self._loop, self._process = Peers(loops.ids, *alike), Peers(pid, *alike)
        earlier = readings.earlier_row
        self.probes = self._loop.count(readings.late, earlier)
        self.from_ram, self.late_ns = self._split(readings.late, earlier)

        # In a stream or a tile, a line beside the address is cached, and those of long ago are not.
        sides = (readings.above, readings.below)
        has_both = np.minimum(*map(self._process.count, sides)) >= 2 * FEWEST_PROBES
        self.beside_ns: Floats = np.maximum(np.minimum(*map(self._mean, sides)), self._l2_ns)
        self.has_locality: Mask = has_both & (self.late_ns > 3 * self.beside_ns)
        self.points_near: Mask = self._loop.mean(readings.points_near) > SURE

        walk = np.mean([self._mean(each, earlier) for each in readings.walk_by_order], axis=0)
        self.walk_ns = (1 - self.in_tlb) * np.fmax(walk, 0)
        has_small_entries = self.on_small_page | machine.host_has_small_pages
        misses_first_tlb = has_small_entries * (1 - in_first_tlb)
        self.second_tlb_ns = misses_first_tlb * _SECOND_TLB_CYCLES * machine.cycle_ns

    def _mean(self, reads: Floats, of: Integers | None = None) -> Floats:
        """A loop's mean, shrunk towards that of its process if it has only a few reads."""
        prior = FEWEST_PROBES * np.nan_to_num(self._process.mean(reads, of))
        return (self._loop.sum(reads, of) + prior) / (self._loop.count(reads, of) + FEWEST_PROBES)

    def _split(self, reads: Floats, of: Integers | None = None) -> tuple[Floats, Floats]:
        """The fraction of some reads that came from RAM, and the mean latency past the L1 cache."""
        half_of_ram = self._machine.ram_ns / 2
        is_miss = only(~np.isnan(reads), reads > half_of_ram)
        from_ram = np.fmax(self._mean(is_miss, of) - self._readings.false_miss_rate, 0)
        ram_ns = np.fmax(self._process.mean(only(is_miss == 1, reads), of), half_of_ram)
        cached_ns = np.fmax(self._mean(only(is_miss == 0, reads), of), self._l2_ns)
        mean_ns = from_ram * ram_ns + (1 - from_ram) * cached_ns
        fits_l2 = self.in_l2 > SURE
        return np.where(fits_l2, 0, from_ram), np.where(fits_l2, self._l2_ns, mean_ns)
