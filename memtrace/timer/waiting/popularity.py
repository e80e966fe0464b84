"""Which lines and pages are reused often enough to stay cached, from how their samples repeat.

The timer interrupt disturbs the L1 and L2 caches and the TLB, so probes cannot tell what they hold.
The sampled addresses can: data that is small or hot is sampled again and again.
"""

from collections.abc import Sequence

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

    `items` has a column for each kind of item. The kinds are independent of each other, but a fit's
    cost is nearly all in its number of numpy calls, so they are fitted side by side.
    """

    def __init__(self, items: Sequence[Column], caches: Peers, has_address: Mask) -> None:
        self._has_address = has_address
        repeats = np.array([Peers(caches.ids, each).size[has_address] - 1 for each in items])
        by_cache = GroupBy(caches.ids[has_address], method="hash")
        distinct_repeats = np.flatnonzero(np.bincount(repeats.ravel()))
        self._example_of_cache = np.flatnonzero(has_address)[by_cache.first_rows]
        # The fit needs only the number of samples in each cell of [kind, cache, repeats].
        shape = (len(items), len(by_cache), len(distinct_repeats))
        first_cells = (np.arange(len(items))[:, None] * shape[1] + by_cache.ids) * shape[2]
        self._cells = first_cells + distinct_repeats.searchsorted(repeats)  # [kind, sample]
        counts = np.bincount(self._cells.ravel(), minlength=np.prod(shape)).astype(np.float64)
        counts = counts.reshape(shape[0] * shape[1], shape[2])

        logs = distinct_repeats[:, None] * np.log(_RATES / (_RATES + _GAMMA_SHAPE))
        logs -= _GAMMA_SHAPE * np.log1p(_RATES / _GAMMA_SHAPE)
        likelihood = np.exp(logs - logs.max(axis=1, keepdims=True)) + _TINY  # [repeats, rate]
        self._likelihood = by_rate = likelihood.T
        samples_at_rate = np.ones((len(counts), len(_RATES)))
        for _ in range(_EM_ITERATIONS):
            prior = samples_at_rate + _TINY
            samples_at_rate = prior * (counts / prior.dot(by_rate)).dot(likelihood)
        self._prior = prior.reshape(*shape[:2], len(_RATES))
        self._items_at_rate = samples_at_rate.reshape(self._prior.shape) / _RATES

    def hit_probabilities(self, capacities: Floats) -> Floats:
        """The probability that the item is still in a cache of so many items at its next use.

        `capacities` and the result are indexed by [level, kind, sample].

        An LRU cache keeps an item for about the time in which enough others are used to fill it.
        That time is found by bisection. This is Che's approximation, but with a steeper curve,
        since the samples of rarely used items stand for more time and so for fewer accesses.
        """
        limits = capacities[..., self._example_of_cache, None]
        log_time = np.zeros_like(limits)
        for step in 0.5 ** np.arange(-4, 8):
            hits = 1 - np.exp(-((_RATES * 2**log_time) ** 2))
            is_full = (hits * self._items_at_rate).sum(axis=-1, keepdims=True) > limits
            log_time += np.where(is_full, -step, step)
        prior, likelihood = self._prior, self._likelihood
        posterior_mean = ((prior * hits) @ likelihood) / (prior @ likelihood)
        # A certain hit must be exactly 1, or rounding errors would count as rare misses.
        by_cell = posterior_mean.round(9).reshape(len(capacities), -1)
        result = np.zeros_like(capacities)
        result[..., self._has_address] = by_cell[:, self._cells]
        return result
