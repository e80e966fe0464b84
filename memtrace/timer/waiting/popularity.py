"""Which lines and pages are reused often enough to stay cached, from how their samples repeat.

The timer interrupt disturbs the L1 and L2 caches and the TLB, so probes cannot tell what they hold.
The sampled addresses can: data that is small or hot is sampled again and again.
"""

import numpy as np

from memtrace.model.groupby import GroupBy
from memtrace.model.samples import Column, Mask
from memtrace.timer.waiting.peers import Peers
from memtrace.timer.waiting.words import Floats

# These three set only the numerical resolution of the fit.
_RATES = 2.0 ** np.arange(-9, 17, 0.5)  # the numbers of samples that an item may be expected to get
_GAMMA_SHAPE = 16  # of a distribution around each rate, which fills the gaps between them
_EM_ITERATIONS = 200
_TINY = 1e-100  # It keeps probabilities from becoming zero or subnormal, which is slow.


class Popularity:
    """How often each sample's item, a line or a page, is used among the items of its cache.

    An item's own count says little: among equally popular items some get three samples and most get
    none. So a mixture of Poisson rates is fitted to all the counts of a cache, by expectation
    maximisation (EM), which gives each item its posterior probability of having each rate.
    """

    def __init__(self, items: Column, caches: Peers, has_address: Mask) -> None:
        self._has_address = has_address
        repeats = Peers(caches.ids, items).size[has_address] - 1
        by_cache = GroupBy(caches.ids[has_address], method="hash")
        by_repeats = GroupBy(repeats, method="hash")
        self._cells, self._example_of_cache = (by_cache.ids, by_repeats.ids), by_cache.first_rows
        # The fit needs only the number of samples for each cache and each number of repeats.
        counts = np.zeros((len(by_cache), len(by_repeats)))
        np.add.at(counts, self._cells, 1)

        logs = by_repeats.keys[0][:, None] * np.log(_RATES / (_RATES + _GAMMA_SHAPE))
        logs -= _GAMMA_SHAPE * np.log1p(_RATES / _GAMMA_SHAPE)
        likelihood = np.exp(logs - logs.max(axis=1, keepdims=True)) + _TINY  # [repeats, rate]
        samples_at_rate = np.ones((len(by_cache), len(_RATES)))
        for _ in range(_EM_ITERATIONS):
            prior = samples_at_rate + _TINY
            samples_at_rate = prior * ((counts / (prior @ likelihood.T)) @ likelihood)
        self._prior, self._likelihood = prior, likelihood
        self._items_at_rate = samples_at_rate / _RATES

    def hit_probability(self, capacity: Floats | float) -> Floats:
        """The probability that the item is still in a cache of so many items at its next use.

        An LRU cache keeps an item for about the time in which enough others are used to fill it.
        That time is found by bisection. This is Che's approximation, but with a steeper curve,
        since the samples of rarely used items stand for more time and so for fewer accesses.
        """
        capacities = np.broadcast_to(capacity, self._has_address.shape)[self._has_address]
        capacities = capacities[self._example_of_cache, None]
        log_time = np.zeros_like(capacities, np.float64)
        for step in 0.5 ** np.arange(-4, 8):
            hits = 1 - np.exp(-((_RATES * 2**log_time) ** 2))
            is_full = (hits * self._items_at_rate).sum(axis=1, keepdims=True) > capacities
            log_time += np.where(is_full, -step, step)
        prior, likelihood = self._prior, self._likelihood.T
        posterior_mean = ((prior * hits) @ likelihood) / (prior @ likelihood)
        result = np.zeros(len(self._has_address))
        # A certain hit must be exactly 1, or rounding errors would count as rare misses.
        result[self._has_address] = posterior_mean.round(9)[self._cells]
        return result
