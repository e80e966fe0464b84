"""The prior over how popularity is distributed among rarely sampled pages.

A page's *rate* is its expected number of visits in the run. A *distribution* gives the number of
pages at each of RATES, and is uniform, Zipf, log-normal or gamma at some scale. A *candidate* is
one distribution, alone or mixed with a second, uniform one.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from memtrace.model.samples import Floats, Index

_STEPS_PER_OCTAVE = 12  # grid points of RATES per doubling
RATES: Floats = 2.0 ** (
    np.arange(-18 * _STEPS_PER_OCTAVE, 9 * _STEPS_PER_OCTAVE) / _STEPS_PER_OCTAVE
)
FEW_VISITS = 12  # The distributions are fitted to the pages with up to this many visits.

_SCALES = np.flatnonzero(RATES <= 2 * FEW_VISITS)
_ZIPF_EXPONENTS = (0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0, 1.1, 1.2, 1.35, 1.5, 2.0)
_LOG_NORMAL_WIDTHS = (0.25, 0.5, 0.8, 1.2, 1.6, 2.0)
_GAMMA_SHAPES = (0.05, 0.5, 1.0)  # The first is popularity that falls exponentially with rank.
# The prior probability of each kind of candidate.
_UNIFORM, _TWO_LEVELS, _ZIPF, _SMOOTH, _SHAPE_AND_LEVEL = 0.35, 0.25, 0.2, 0.1, 0.1


class Candidates(NamedTuple):
    """All candidates. `first`, `second` and `log_prior` have an entry for each."""

    pages: Floats  # by distribution and rate, scaled so that one page has 1 to FEW_VISITS visits
    visits: Floats  # by distribution, the pages expected with 0 to FEW_VISITS visits
    first: Index  # the two distributions that the candidate mixes
    second: Index  # the same as `first` if it is not a mixture
    log_prior: Floats


def poisson(counts: Index) -> Floats:
    """The Poisson probability of each count at each of RATES, indexed by rate and count."""
    log_factorials = np.cumsum(np.log(np.maximum(np.arange(counts.max() + 1), 1)))
    logs = np.outer(np.log(RATES), counts) - RATES[:, None] - log_factorials[counts]
    probabilities: Floats = np.exp(np.maximum(logs, -200))
    return probabilities


def _families() -> Iterator[tuple[Floats, float]]:
    """Yield each non-uniform family, indexed by scale and rate, with its prior probability."""
    ratio = RATES / RATES[_SCALES, None]
    for exponent in _ZIPF_EXPONENTS:
        yield np.where(ratio >= 1, ratio ** (-1 / exponent), 0), _ZIPF / len(_ZIPF_EXPONENTS)
    smooth = _SMOOTH / len(_LOG_NORMAL_WIDTHS + _GAMMA_SHAPES)
    for width in _LOG_NORMAL_WIDTHS:
        deviations = np.log(ratio) / width
        yield np.where(abs(deviations) < 5, np.exp(-np.minimum(deviations**2, 25) / 2), 0), smooth
    for shape in _GAMMA_SHAPES:
        yield np.where(ratio > 1e-3, ratio**shape * np.exp(-np.minimum(ratio, 99)), 0), smooth


@functools.cache
def candidates() -> Candidates:
    """Build the candidates. The uniform distributions come first, each at the index of its rate."""
    families, priors = zip(*_families(), strict=True)
    pages = np.concatenate([np.eye(len(_SCALES), len(RATES)), *families])
    visits = pages @ poisson(np.arange(FEW_VISITS + 1))
    scale = visits[:, 1:].sum(axis=1, keepdims=True)

    count = len(_SCALES)
    uneven, prior = np.arange(count, len(pages)), np.repeat(priors, count)
    levels = _SCALES[RATES[_SCALES] >= 1 / 16]
    lower, upper = (grid.ravel() for grid in np.meshgrid(_SCALES, levels[::2]))
    is_apart = upper - lower >= _STEPS_PER_OCTAVE
    shape, level = (grid.ravel() for grid in np.meshgrid(uneven[::4], levels[::9]))
    kinds = (
        (_SCALES, _SCALES, np.ones(count), _UNIFORM),
        (uneven, uneven, prior, _ZIPF + _SMOOTH),
        (lower[is_apart], upper[is_apart], np.ones(is_apart.sum()), _TWO_LEVELS),
        (shape, level, prior[shape - count], _SHAPE_AND_LEVEL),
    )
    return Candidates(
        pages / scale,
        visits / scale,
        np.concatenate([kind[0] for kind in kinds]),
        np.concatenate([kind[1] for kind in kinds]),
        np.log(np.concatenate([each / each.sum() * total for _, _, each, total in kinds])),
    )
