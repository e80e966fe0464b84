"""The constants of the estimators, all fitted on the corpus in tests/corpus.

`python -m benchmarks.waiting.fit` fits them again and prints the new values. Whatever depends on
the CPU is not here: it is measured during the run, by probes and microbenchmarks.
"""

from typing import NamedTuple


class Parameters(NamedTuple):
    """The defaults are the fitted values."""

    # H in L / (L + H): the cycles of other work and of mispredicted branches that a miss overlaps.
    chain_cycles: float = 3.8  # in a loop that does nothing but follow a chain
    dependent_cycles: float = 14.2
    locked_cycles: float = 4.21
    store_cycles: float = 200
    prefetch_cycles: float = 1200
    strided_cycles: float = 130
    iterations_ahead: float = 16.8  # In a loop of independent accesses, H is so many iterations.
    # Elsewhere H grows from `chain_cycles` by up to the first value, as the misses come closer
    # together than the second.
    crowded_cycles: float = 27
    crowded_within_cycles: float = 210

    most_lines_in_flight: float = 25  # at which a stream has used up its bandwidth
    hit_to_other_time: float = 1.23  # the time at an access that hits, over that at no access
    # What a real loop waits, over what its microbenchmark or its piled-up samples show.
    cached_scale: float = 0.661
    ram_scale: float = 1.29
    pile_up_scale: float = 0.9

    nested_walk_saving: float = 0.575  # the share of a walk that 2M pages save on a host's 4K ones
    exposed_walk: float = 0.45  # the share of that saving that a stream would gain
    most_walking: float = 0.32  # the largest share of a stream's waiting that is translation

    # The half-width of the interval, as a multiple of share * (1 - share).
    latency_error: float = 4
    microbenchmark_error: float = 1.68
    pile_up_error: float = 1.76
    ram_error: float = 0.315  # the share of those that is left for data in RAM
    translation_error: float = 0.648  # relative to the estimate of translation


FITTED = Parameters()
