"""Inferring how many pages have each visit rate, from how many got 1, 2, 3 or more visits.

A page's visits are modelled as Poisson with an unknown rate, so the counts are a Poisson mixture.
Rarely visited pages are fitted with the parametric candidates in prior.py, which also predict the
pages with no visit. Frequently visited pages need no prior.
"""

import numpy as np

from memtrace.analysis.wss.prior import FEW_VISITS, RATES, candidates, poisson
from memtrace.model.samples import Floats, Index

DRAWS = 400  # from the posterior
_TOLERANCE = 0.02  # the relative misfit of a count that is allowed on top of Poisson noise
# Data often fills its address range. A candidate whose pages just fill the range gets these extra
# prior odds, within this relative error.
_FILL_ODDS, _FILL_ERROR = 25.0, 0.04
_EM_ITERATIONS = 300


def _draw_mixing_weights(
    counts: Floats, first: Floats, step: Floats, random: np.random.Generator
) -> tuple[Floats, Floats]:
    """Draw each candidate's mixing proportion near its least-squares fit, with its log weight.

    This is importance sampling. The weight penalises a candidate that fits only when finely tuned.
    """
    weights = 1 / (counts + 1 + (_TOLERANCE * counts) ** 2)
    precision = np.maximum(step**2 @ weights, 1e-9)
    best = np.clip((step * (counts - first)) @ weights / precision, 0, 1)
    error, noise = np.minimum(precision**-0.5, 0.4), random.standard_normal(len(best))
    shares = best + error * noise
    log_weights = np.log(error * np.sqrt(2 * np.pi)) + noise**2 / 2
    return np.clip(shares, 0, 1), np.where((shares > 0) & (shares < 1), log_weights, -np.inf)


def _half_deviance(counts: Floats, expected: Floats) -> Floats:
    """Half the Poisson deviance of each candidate, with large counts discounted by _TOLERANCE."""
    expected = np.maximum(expected, 1e-30)
    terms = expected - counts + counts * (np.log(np.maximum(counts, 1)) - np.log(expected))
    misfit: Floats = terms @ (1 / (1 + _TOLERANCE**2 * counts))
    return misfit


def of_rare_pages(
    counts: Floats, seen: int, mapped_pages: float, random: np.random.Generator
) -> Floats:
    """The pages with up to FEW_VISITS visits or none, indexed by posterior draw and rate.

    `counts` gives the number of pages with 1, 2 and so on visits. In all, `seen` pages were
    sampled, in address ranges that hold `mapped_pages`. Each draw is one candidate, picked by its
    posterior probability.
    """
    prior, total = candidates(), counts.sum()
    first = total * prior.visits[prior.first]
    step = total * prior.visits[prior.second] - first
    shares, log_weights = _draw_mixing_weights(counts, first[:, 1:], step[:, 1:], random)
    is_unmixed = prior.first == prior.second
    expected = first + shares[:, None] * step
    log_prior = prior.log_prior + np.where(is_unmixed, 0, log_weights)

    error = np.hypot(_FILL_ERROR, 1 / seen)
    excess = np.log((seen + expected[:, 0]) / mapped_pages) / error
    log_prior += np.log1p(_FILL_ODDS * np.exp(-np.minimum(excess**2, 99) / 2))
    misfit = _half_deviance(counts, expected[:, 1:])
    log_prior[excess > 2] = -np.inf
    # If no candidate fits, as when a scan spreads its samples evenly, temper the likelihood.
    dispersion = max(2 * misfit[log_prior > -np.inf].min() / FEW_VISITS, 1)
    log_posterior = log_prior - misfit / dispersion
    cumulative = np.cumsum(np.exp(log_posterior - log_posterior.max()))
    drawn = np.searchsorted(cumulative, random.random(DRAWS) * cumulative[-1])

    share = shares[drawn, None]
    shapes = (1 - share) * prior.pages[prior.first[drawn]] + share * prior.pages[
        prior.second[drawn]
    ]
    unseen = np.minimum(expected[drawn, 0], max(mapped_pages - seen, 0))
    found = np.column_stack([unseen, np.broadcast_to(counts, (DRAWS, FEW_VISITS))])
    probabilities = poisson(np.arange(FEW_VISITS + 1))
    # Distribute the pages with each number of visits among the rates, by Bayes' rule.
    pages: Floats = shapes * ((found / (shapes @ probabilities)) @ probabilities.T)
    return pages


def of_frequent_pages(visits: Index, counts: Floats) -> Floats:
    """The pages with over FEW_VISITS visits, by rate. `counts[i]` pages had `visits[i]` visits.

    Poisson noise makes pages look more unequal than they are. These have enough visits to undo that
    without a prior, so we take the maximum-likelihood mixture, found by expectation-maximisation.
    """
    probabilities, pages = poisson(visits), np.where(RATES > 0.1, 1.0, 0.0)
    for _ in range(_EM_ITERATIONS):
        pages = pages * (probabilities @ (counts / (pages @ probabilities)))
        pages[pages < 1e-30] = 0
    frequent: Floats = pages * (
        probabilities @ (np.where(visits > FEW_VISITS, counts, 0) / (pages @ probabilities))
    )
    return frequent
