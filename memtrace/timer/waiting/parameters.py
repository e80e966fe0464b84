"""The constants of the estimators, all fitted on the corpus in tests/corpus.

`python -m benchmarks.waiting.fit` fits them again and prints the new values. Whatever depends on
the CPU is not here: it is measured during the run, by probes and microbenchmarks.
"""

from typing import NamedTuple


class Parameters(NamedTuple):
    """The defaults are the fitted values."""

    # The cycles of an access's time that would remain if it hit, because they pay for the work
    # and the mispredicted branches that its miss overlaps.
    chain_cycles: float = 4
    dependent_cycles: float = 28
    independent_cycles: float = 28
    store_cycles: float = 130
    prefetch_cycles: float = 350
    stream_cycles: float = 300
    # How much of a microbenchmark's slowdown the real loop has, for cached data and for RAM.
    cached_transfer: float = 0.7
    ram_transfer: float = 1
    # The share of a page walk that 2M pages save when the host maps them as 4K.
    nested_walk_saving: float = 0.5
    # The half-width of the interval, as a share of the time at an access that misses.
    error_of_measured: float = 0.2
    error_of_modelled: float = 0.3
    error_of_translation: float = 0.4


FITTED = Parameters()
