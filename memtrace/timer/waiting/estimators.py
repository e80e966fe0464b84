"""One estimator for each access pattern: how much of the time at an access is waiting.

A timer sample at an access stands for one period of CPU time. The estimators say which fraction of
it would go if the data were in the L1 cache, and which fraction if they were on 2M pages. Each
pattern uses the most direct evidence that it has, of these three kinds:

- The samples of a dense stream pile up where it enters a cache line, which shows the waiting.
- A microbenchmark of the loop has run the experiment itself, in memtrace's own memory.
- A miss of latency L overlaps H nanoseconds of other work, so L / (L + H) of its time is waiting.
"""

from typing import NamedTuple

import numpy as np

from memtrace.model.fields import PATTERNS
from memtrace.model.samples import Column, Floats, Mask
from memtrace.timer.waiting.code import LINE, PAGE
from memtrace.timer.waiting.evidence import Evidence
from memtrace.timer.waiting.parameters import Parameters
from memtrace.timer.waiting.words import IRREGULAR, LoopKind

_LARGEST_ERROR = 1 / 4  # In the corpus, 98% of the estimates are closer than this.


class WaitEstimate(NamedTuple):
    """Each member has a row for each sample, and is in periods of the timer."""

    waiting: Floats
    error: Floats  # the half-width of the interval of `waiting`
    translating: Floats


def _choose(condition: Mask, chosen: WaitEstimate, otherwise: WaitEstimate) -> WaitEstimate:
    pairs = zip(chosen, otherwise, strict=True)
    return WaitEstimate(*(np.where(condition, *pair) for pair in pairs))


def _sensitivity(share: Floats) -> Floats:
    """How strongly a share of waiting follows a relative error in the time that is waited."""
    return np.maximum(share * (1 - share), 0)


class _Estimators:
    """The estimators of the patterns, and the kinds of evidence that they share."""

    def __init__(self, evidence: Evidence, fitted: Parameters) -> None:
        self._evidence, self._fitted = evidence, fitted
        # What 2M pages would save of an access. A guest on small pages still walks its host's.
        self._saved_ns = np.where(
            evidence.machine.host_has_small_pages,
            evidence.walk_ns * fitted.nested_walk_saving,
            evidence.walk_ns + evidence.misses * evidence.data.second_tlb_ns,
        )

    def _by_latency(self, latency_ns: Floats, overlap_cycles: Floats | float) -> WaitEstimate:
        evidence = self._evidence
        time_ns = latency_ns + overlap_cycles * evidence.machine.cycle_ns
        waiting = latency_ns / time_ns
        error = self._fitted.latency_error * _sensitivity(waiting)
        # A small tile counts as a hit, and its interval reaches towards the cost of L2.
        error += (
            evidence.is_in_small_tile * evidence.misses / (2 + time_ns / evidence.machine.l1_ns)
        )
        return WaitEstimate(waiting, error, self._saved_ns * ~evidence.data.has_locality / time_ns)

    def _by_microbenchmark(self) -> WaitEstimate:
        """The loop's slowdown is a mixture of those that were measured at each level."""
        evidence, fitted = self._evidence, self._fitted
        data, measured, misses = evidence.data, evidence.slowdowns, np.minimum(evidence.misses, 1)
        in_ram = misses * data.from_ram
        in_l2 = np.maximum(data.in_l2 - data.in_l1, 0)
        in_l3 = np.maximum(misses - in_ram - in_l2, 0)
        cached = in_l2 * (measured.l2 - 1) + in_l3 * (measured.l3 - 1)
        extra = cached * np.where(measured.is_exact, 1, fitted.cached_scale)
        extra += in_ram * (measured.ram - 1) * fitted.ram_scale
        waiting = extra / (1 + extra)
        error = fitted.microbenchmark_error * _sensitivity(waiting)
        saved = in_ram * np.maximum(1 - measured.ram_on_huge_pages / measured.ram, 0)
        # These are shares of the whole loop's time, of which its accesses have only a part.
        scale = evidence.ticks * np.maximum(evidence.misses, 1)
        return WaitEstimate(scale * waiting, scale * error, scale * waiting * saved)

    def _with_walks_in_order(self, estimate: WaitEstimate) -> WaitEstimate:
        """A loop that moves steadily through memory walks the page tables once for each page."""
        evidence, fitted = self._evidence, self._fitted
        pages_per_ns = evidence.motion.speed / np.maximum(evidence.shape.stride, PAGE)
        walking = fitted.exposed_walk * pages_per_ns * self._saved_ns * evidence.ticks
        walking = np.minimum(walking, estimate.waiting * fitted.most_walking)
        return estimate._replace(translating=np.where(walking >= 0, walking, estimate.translating))

    def dependent(self) -> WaitEstimate:
        """The misses follow one another, so each costs nearly its whole latency."""
        evidence, fitted = self._evidence, self._fitted
        is_chain = evidence.shape.kind == LoopKind.CHAIN
        cycles = np.where(is_chain, fitted.chain_cycles, fitted.dependent_cycles)
        # The prefetchers find the next node of a list that lies in order.
        is_in_order = evidence.data.points_near & evidence.slowdowns.exists
        in_order = self._with_walks_in_order(self._by_microbenchmark())
        return _choose(is_in_order, in_order, self._by_latency(evidence.latency_ns, cycles))

    def _overlap_cycles(self) -> Floats:
        """The work that an independent miss overlaps."""
        evidence, fitted, shape = self._evidence, self._fitted, self._evidence.shape
        # Outside a known loop, the samples around an access tell how far apart its misses are.
        cycles_apart = evidence.latency_ns / evidence.machine.cycle_ns * (1 / evidence.density - 1)
        crowding = np.nan_to_num(1 / (1 + cycles_apart.clip(0) / fitted.crowded_within_cycles))
        iteration = np.maximum(shape.free_cycles, shape.fed_cycles)
        cases = (
            (evidence.is_locked, fitted.locked_cycles),
            (evidence.is_prefetch & (iteration > 0), fitted.iterations_ahead * iteration),
            (evidence.is_prefetch, fitted.prefetch_cycles),
            (~evidence.is_read, fitted.store_cycles),
            (shape.kind == LoopKind.INDEPENDENT, fitted.iterations_ahead * shape.free_cycles),
        )
        otherwise = fitted.chain_cycles + fitted.crowded_cycles * crowding
        return np.select([case for case, _ in cases], [cycles for _, cycles in cases], otherwise)

    def independent(self) -> WaitEstimate:
        """The misses overlap. The model and the microbenchmark err differently, so both count."""
        evidence = self._evidence
        modelled = self._by_latency(evidence.latency_ns, self._overlap_cycles())
        measured = self._by_microbenchmark()
        both = WaitEstimate(
            (measured.waiting + modelled.waiting) / 2,
            (measured.error + modelled.error) / 2,
            # Only the microbenchmark notices a CPU that can walk few page tables at a time.
            np.maximum(measured.translating, modelled.translating),
        )
        was_measured = evidence.slowdowns.exists & (evidence.shape.stride == IRREGULAR)
        return _choose(was_measured, both, modelled)

    def strided(self) -> WaitEstimate:
        """What prefetchers make of a stride is particular to the CPU, so it is best measured."""
        evidence, fitted = self._evidence, self._fitted
        latency_ns = evidence.misses * evidence.data.late_ns + evidence.walk_ns
        modelled = self._by_latency(latency_ns, fitted.strided_cycles)
        # The prefetchers keep up with a loop that needs only a part of the memory's bandwidth.
        lines_in_flight = evidence.motion.speed / LINE * evidence.machine.ram_ns
        fraction = np.fmin((lines_in_flight / fitted.most_lines_in_flight) ** 2, 1)
        modelled = WaitEstimate(*(each * fraction for each in modelled))
        estimate = _choose(evidence.slowdowns.exists, self._by_microbenchmark(), modelled)
        return self._with_walks_in_order(estimate)

    def stream(self) -> WaitEstimate:
        """The loop waits for bandwidth, if at all."""
        evidence, stride = self._evidence, self._evidence.shape.stride
        waiting = evidence.pile_up * evidence.misses * self._fitted.pile_up_scale
        error = self._fitted.pile_up_error * _sensitivity(waiting)
        piled_up = self._with_walks_in_order(WaitEstimate(waiting, error, 0 * waiting))
        return _choose((stride != IRREGULAR) & (stride <= LINE / 2), piled_up, self.strided())

    def contended(self) -> WaitEstimate:
        """Every write waits to get the line back. A read waits only once for each write."""
        evidence = self._evidence
        waiting, error, _ = self._by_latency(evidence.latency_ns, self._fitted.dependent_cycles)
        fraction = np.where(evidence.is_write, 1, np.fmin(evidence.write_rate * evidence.ticks, 1))
        return WaitEstimate(waiting * fraction, error * np.sqrt(fraction), 0 * waiting)

    def unseen(self) -> WaitEstimate:
        """With no address to probe, only the time tells: a hit would take a limited share of it."""
        evidence = self._evidence
        waiting = (1 - self._fitted.hit_to_other_time * (1 / evidence.density - 1)).clip(0, 1)
        translating = waiting * self._saved_ns / evidence.latency_ns
        return WaitEstimate(waiting, np.minimum(1 - waiting, 1 / 2), translating)


def estimate(evidence: Evidence, patterns: Column, fitted: Parameters) -> WaitEstimate:
    """Apply to each sample the estimator of its pattern. An unknown one counts as independent."""
    estimators = _Estimators(evidence, fitted)
    result = estimators.independent()
    for applies, estimator in (
        (patterns == PATTERNS["dependent"], estimators.dependent),
        (patterns == PATTERNS["strided"], estimators.strided),
        (patterns == PATTERNS["stream"], estimators.stream),
        (patterns == PATTERNS["contended"], estimators.contended),
        (evidence.is_hot_and_unseen, estimators.unseen),
    ):
        if applies.any():
            result = _choose(applies, estimator(), result)
    waiting, error, translating = map(np.nan_to_num, result)
    error *= 1 - np.nan_to_num(evidence.data.from_ram) * (1 - fitted.ram_error)
    error = np.minimum(error, _LARGEST_ERROR * np.fmax(evidence.ticks, 1))
    error += waiting * evidence.doubt
    return WaitEstimate(waiting, error, np.minimum(translating, waiting) * evidence.on_small_page)
