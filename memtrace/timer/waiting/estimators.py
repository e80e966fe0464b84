"""One estimator for each access pattern: how much of the time at an access is waiting.

A timer sample at an access stands for one period of CPU time. The estimators say which fraction of
it would go if the data were in the L1 cache, and which fraction if they were on 2M pages. There are
three kinds of evidence, and each pattern uses the most direct one that it has:

- The samples of a dense stream pile up where it enters a cache line, which shows the waiting.
- A microbenchmark of the loop has run the experiment itself, on memtrace's own memory.
- Otherwise a miss of latency L overlaps H nanoseconds of other work, so L / (L + H) is waiting.
"""

from typing import NamedTuple

import numpy as np

from memtrace.model.fields import PATTERNS
from memtrace.model.samples import Column, Floats, Mask
from memtrace.timer.waiting.code import LINE
from memtrace.timer.waiting.evidence import Evidence
from memtrace.timer.waiting.parameters import Parameters
from memtrace.timer.waiting.words import IRREGULAR, LoopKind


class Estimate(NamedTuple):
    """Each member has a row for each sample. The first three are in periods of the timer."""

    waiting: Floats
    translating: Floats
    error: Floats


def _choose(condition: Mask, chosen: Estimate, otherwise: Estimate) -> Estimate:
    return Estimate(*(np.where(condition, *pair) for pair in zip(chosen, otherwise, strict=True)))


def _by_latency(evidence: Evidence, cycles: Floats | float, parameters: Parameters) -> Estimate:
    data, machine = evidence.data, evidence.machine
    time_ns = evidence.latency_ns + cycles * machine.cycle_ns
    saved_ns = data.walk_ns + data.second_tlb_ns
    if machine.host_has_small_pages:
        saved_ns = data.walk_ns * parameters.nested_walk_saving
    waiting = evidence.latency_ns / time_ns
    error = parameters.error_of_modelled * np.sqrt(waiting * (1 - waiting))
    return Estimate(waiting, evidence.misses * saved_ns * ~data.has_locality / time_ns, error)


def _by_microbenchmark(evidence: Evidence, parameters: Parameters) -> Estimate:
    """The loop's slowdown is a mixture of those that were measured at each level."""
    data, measured = evidence.data, evidence.slowdowns
    in_ram = evidence.misses * data.from_ram
    in_l2 = np.maximum(data.in_l2 - data.in_l1, 0)
    in_l3 = np.maximum(evidence.misses - in_ram - in_l2, 0)
    cached = in_l2 * (measured.l2 - 1) + in_l3 * (measured.l3 - 1)
    extra = parameters.cached_transfer * cached
    extra += parameters.ram_transfer * in_ram * (measured.ram - 1)
    waiting = extra / (1 + extra)
    saved = np.maximum(1 - measured.ram_on_huge_pages / measured.ram, 0)
    translating = waiting * data.from_ram * saved
    error = parameters.error_of_measured * np.sqrt(waiting * (1 - waiting))
    return Estimate(*(evidence.ticks * each for each in (waiting, translating, error)))


def _dependent(evidence: Evidence, parameters: Parameters) -> Estimate:
    is_chain = evidence.shape.kind == LoopKind.CHAIN
    cycles = np.where(is_chain, parameters.chain_cycles, parameters.dependent_cycles)
    return _by_latency(evidence, cycles, parameters)


def _independent(evidence: Evidence, parameters: Parameters) -> Estimate:
    cycles = np.select(
        [evidence.is_prefetch, evidence.is_write],
        [parameters.prefetch_cycles, parameters.store_cycles],
        parameters.independent_cycles,
    )
    modelled = _by_latency(evidence, cycles, parameters)
    return _choose(evidence.slowdowns.exists, _by_microbenchmark(evidence, parameters), modelled)


def _strided(evidence: Evidence, parameters: Parameters) -> Estimate:
    return _independent(evidence, parameters)


def _stream(evidence: Evidence, parameters: Parameters) -> Estimate:
    modelled = _by_latency(evidence, parameters.stream_cycles, parameters)
    measured = _by_microbenchmark(evidence, parameters)
    estimate = _choose(evidence.slowdowns.exists, measured, modelled)
    waiting = evidence.pile_up * evidence.misses
    error = parameters.error_of_measured * np.sqrt(waiting * (1 - waiting))
    stride = evidence.shape.stride
    is_dense = (stride != IRREGULAR) & (stride < LINE)
    return _choose(is_dense, Estimate(waiting, 0 * waiting, error), estimate)


def _contended(evidence: Evidence, parameters: Parameters) -> Estimate:
    waiting = evidence.transfer_ns / (evidence.transfer_ns + 2 * evidence.machine.l1_ns)
    return Estimate(waiting, 0 * waiting, 0.1 * waiting)


_ESTIMATORS = {
    "dependent": _dependent,
    "strided": _strided,
    "stream": _stream,
    "contended": _contended,
}


def estimate(evidence: Evidence, patterns: Column, parameters: Parameters) -> Estimate:
    """Apply to each sample the estimator of its pattern."""
    result = _independent(evidence, parameters)
    for name, estimator in _ESTIMATORS.items():
        if (has_pattern := patterns == PATTERNS[name]).any():
            result = _choose(has_pattern, estimator(evidence, parameters), result)
    return result
