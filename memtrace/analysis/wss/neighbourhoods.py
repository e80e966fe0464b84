"""Classifying sampled pages by how densely their part of the address space was sampled.

Hot data tends to be contiguous. Pages of similar density are then similarly hot, and the size of
their address ranges limits how many more such pages there can be that got no sample.
"""

from collections.abc import Iterator

import numpy as np

from memtrace.model.samples import Floats, Mask

_SPLIT_COST = 6.0  # the gain in log-likelihood that a split needs, which is rare by chance
_CLASS_WIDTH = 3.0  # The densities within one class differ by up to this factor.


def _cost(count: Floats, length: Floats) -> Floats:
    """The negative log-likelihood that `count` of `length` equally likely pages were sampled."""
    length = np.maximum(length, 1)
    density = np.clip(count / length, 1e-18, 1 - 1e-12)
    cost: Floats = -count * np.log(density) - (length - count) * np.log1p(-density)
    return cost


def _mean_gaps(gaps: Floats) -> Floats:
    """Segment the gaps between sampled pages into runs of even density. Return each gap's run mean.

    This is change-point detection on a binary tree. Going up from single gaps, two halves are
    merged unless keeping them apart gains more than _SPLIT_COST.
    """
    size = 1 << (len(gaps) - 1).bit_length()
    count, length = (np.pad(array, (0, size - len(gaps))) for array in (np.ones(len(gaps)), gaps))
    best, means = np.where(count > 0, _cost(count, length), 0), length.copy()
    while len(count) > 1:
        count, length, split = (array[::2] + array[1::2] for array in (count, length, best))
        whole = np.where(count > 0, _cost(count, length), 0)
        is_whole = whole <= split + _SPLIT_COST
        best = np.where(is_whole, whole, split + _SPLIT_COST)
        means.reshape(len(count), -1)[is_whole] = (length / np.maximum(count, 1))[is_whole, None]
    return means[: len(gaps)]


def classes(page_numbers: Floats, mapped_pages: float) -> Iterator[tuple[Mask, float]]:
    """Yield each density class as a mask of its sampled pages, and the total pages in its ranges.

    `page_numbers` are the sampled pages' numbers in ascending order, from 0 up to `mapped_pages`.
    """
    means = _mean_gaps(np.diff(page_numbers, prepend=-1, append=mapped_pages))
    # A page at a boundary belongs to the denser side.
    gap_around = np.minimum(means[:-1], means[1:])
    class_of_page = (np.log(gap_around) / np.log(_CLASS_WIDTH) + 0.5).astype(np.intp)
    for number in np.unique(class_of_page).tolist():
        chosen = class_of_page == number
        yield chosen, min(float(gap_around[chosen].sum()), mapped_pages)
