"""Estimating a working-set curve, with intervals, from a sample of the pages.

Most pages get no sample, so this is an unseen-species problem: the number of pages that were
visited once, twice and so on shows how many were never visited. The pages are sorted into *levels*
of equal heat. Heavily sampled pages are measured directly, and for the rest `repeats` draws
possible populations from a posterior. Each draw gives a curve, and their quantiles give the
interval.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from memtrace.analysis.wss import neighbourhoods, repeats
from memtrace.analysis.wss.prior import FEW_VISITS, RATES, poisson
from memtrace.analysis.wss.repeats import DRAWS
from memtrace.model.groupby import GroupBy
from memtrace.model.samples import Floats, Index, Mask

# A point is unknown if the ends of its interval differ by more than this factor.
_MAX_INTERVAL_RATIO = 10
_MIN_TAIL_SAMPLES = 5  # A point is also unknown with fewer samples than this on either side of it.
_MEASURED_SAMPLES = 256  # With this many samples, a page's time is taken as measured, not inferred.
# Relative errors for what the model omits, such as pages that the cache makes cheaper and ranges
# that look dense by chance. The second is scaled by the share of the estimate that was not sampled.
_ERROR_FLOOR, _ERROR_OF_UNSEEN = 0.1, 0.2


class Pages(NamedTuple):
    """The estimator's input: the sampled pages of some mappings that are laid end to end."""

    page_numbers: Floats  # in ascending order
    samples: Index
    visits: Index  # Samples of one thread that come close together on a page are one visit.
    time: Floats  # in any unit
    mapped_pages: float  # the total number of pages in those mappings


class PageEstimate(NamedTuple):
    """The fewest pages that take a share of the time, with a 95% interval."""

    share: float
    pages: float | None  # None if there are too few samples to tell
    low: float  # a lower bound, which is known even then
    high: float | None


class _HeatLevels(NamedTuple):
    """Classes of pages that each take the same time."""

    time: Floats  # the time that one page of each level takes
    pages: Floats  # the number of pages, indexed by posterior draw and level


def _is_measured(pages: Pages) -> Mask:
    """Mark the pages with many samples, and those that a thread rarely leaves (its stack)."""
    length = pages.samples / pages.visits
    is_outlier = (length > 4 * np.median(length)) | (pages.samples > pages.samples.sum() / 200)
    is_measured: Mask = (pages.samples >= _MEASURED_SAMPLES) | (
        is_outlier & (pages.samples > FEW_VISITS)
    )
    return is_measured


def _measured_levels(time: Floats) -> _HeatLevels:
    """Bin pages by their time, 16 levels to each doubling."""
    levels = GroupBy(np.round(16 * np.log2(time)))
    pages = np.broadcast_to(levels.sizes.astype(float), (DRAWS, len(levels)))
    return _HeatLevels(levels.mean(time), pages)


def _inferred_levels(
    visits: Index, time: Floats, seen: int, mapped_pages: float, random: np.random.Generator
) -> _HeatLevels:
    """Infer a level for each of RATES, including the unsampled pages of one density class."""
    counts = np.bincount(visits, minlength=FEW_VISITS + 1).astype(np.float64)
    present = np.flatnonzero(counts)
    pages = np.zeros((DRAWS, len(RATES)))
    if present[0] <= FEW_VISITS:
        pages += repeats.of_rare_pages(counts[1 : FEW_VISITS + 1], seen, mapped_pages, random)
    if present[-1] > FEW_VISITS:
        pages += repeats.of_frequent_pages(present, counts[present])
    # The time per visit depends on the rate, because hot pages tend to be in the cache.
    probabilities = poisson(present)
    time_per_visit = (probabilities @ np.bincount(visits, time)[present]) / (
        probabilities @ (present * counts[present])
    )
    time_per_page = RATES * time_per_visit
    return _HeatLevels(time_per_page * time.sum() / np.median(pages @ time_per_page), pages)


def _levels(pages: Pages, random: np.random.Generator) -> Iterator[_HeatLevels]:
    is_measured = _is_measured(pages)
    if is_measured.any():
        yield _measured_levels(pages.time[is_measured])
    for members, mapped_pages in neighbourhoods.classes(pages.page_numbers, pages.mapped_pages):
        if (chosen := members & ~is_measured).any():
            seen = int(members.sum())
            yield _inferred_levels(
                pages.visits[chosen], pages.time[chosen], seen, mapped_pages, random
            )


def _point(share: float, needed: Floats, pages: Pages) -> PageEstimate:
    low, middle, high = np.quantile(np.maximum(needed, 1), [0.025, 0.5, 0.975]).tolist()
    floor = _ERROR_FLOOR + _ERROR_OF_UNSEEN * max(1 - len(pages.page_numbers) / middle, 0)
    low = max(middle / np.exp(np.hypot(np.log(middle / low), floor)), 1)
    high = min(middle * np.exp(np.hypot(np.log(high / middle), floor)), pages.mapped_pages)
    if (
        pages.samples.sum() * min(share, 1 - share) < _MIN_TAIL_SAMPLES
        or high > _MAX_INTERVAL_RATIO * low
    ):
        return PageEstimate(share, None, min(low, high), None)
    return PageEstimate(share, min(middle, high), min(low, high), high)


def curve(pages: Pages, shares: Sequence[float]) -> list[PageEstimate]:
    """Estimate a point for each share. The seed is fixed, so the result is reproducible."""
    if not len(pages.page_numbers):
        return [PageEstimate(share, None, 0, None) for share in shares]
    random = np.random.default_rng(0)
    levels = list(_levels(pages, random))
    time = np.concatenate([level.time for level in levels])
    order = np.argsort(-time)
    counts = np.concatenate([level.pages for level in levels], axis=1)[:, order]
    total_time, total_pages = (np.cumsum(it, axis=1) for it in (counts * time[order], counts))

    # The samples' split between hot and cold pages has a sampling error too, which matters most
    # near a knee in the curve. So each draw is read at a slightly perturbed share.
    targets = np.array(shares)
    visit_length = float(np.median(pages.samples / pages.visits))
    error = np.sqrt(targets * (1 - targets) * visit_length / pages.samples.sum())
    drawn = np.clip(targets + np.outer(random.standard_normal(DRAWS), error), 0, 1 - 1e-9)
    needed = np.array(
        [
            np.interp(
                drawn[draw] * total_time[draw, -1],
                np.append(0, total_time[draw]),
                np.append(0, total_pages[draw]),
            )
            for draw in range(DRAWS)
        ]
    )
    return [_point(share, needed[:, index], pages) for index, share in enumerate(shares)]
