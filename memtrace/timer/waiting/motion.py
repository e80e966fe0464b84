"""How an instruction's address moves between its samples: steadily, within a tile, or at random."""

import numpy as np

from memtrace.model.samples import Column, Mask, Samples
from memtrace.timer.waiting.code import LINE
from memtrace.timer.waiting.peers import Peers, only
from memtrace.timer.waiting.words import Floats, Integers

_FEWEST_MOVES = 20  # With so many, a random walk passes the tests below less than 1% of the time.
_ONE_WAY = 0.8
_WORD = 8
_RANDOM_DISTANCE = 1 / 3  # Two random points of a range are, on average, this much of it apart.


class Motion:
    """From one of a thread's samples at an instruction to its next. NaN is "does not apply"."""

    def __init__(self, samples: Samples, sites: Peers, has_address: Mask) -> None:
        tracks = Peers(sites.ids, samples["tid"], has_address).ids
        order = np.lexsort((samples["time"], tracks))
        follows = has_address[order][1:] & (np.diff(tracks[order]) == 0)
        moves, times = np.full((2, len(samples)), np.nan)
        moves[order[1:]] = only(follows, np.diff(samples["addr"][order].view(np.int64)))
        times[order[1:]] = np.diff(samples["time"][order].view(np.int64))
        moves[sites.count(moves) < _FEWEST_MOVES] = np.nan

        addresses = only(has_address, samples["addr"].astype(np.float64))
        span = sites.quantile(addresses, 0.98) - sites.quantile(addresses, 0.02)
        distance = sites.quantile(np.abs(moves), 0.5)
        upwards = sites.mean(only(~np.isnan(moves), moves > 0))
        is_steady = (np.maximum(upwards, 1 - upwards) >= _ONE_WAY) & (distance > 0)
        # Bytes per nanosecond, if it works its way through memory in one direction.
        self.speed: Floats = only(is_steady, sites.quantile(np.abs(moves) / times, 0.5))
        # The size of the tile that it stays in, if its moves are far shorter than random ones.
        tile_bytes = distance / _RANDOM_DISTANCE
        self.tile_bytes: Floats = only(tile_bytes < span / 4, tile_bytes)


def pile_up(addresses: Column, sites: Peers, stride: Integers) -> Floats:
    """The share of a site's samples that are in excess at some offsets within a cache line.

    A loop with a small stride comes to each offset equally often. If it waits for new lines, its
    samples pile up at the offset where it enters one.
    """
    width = np.clip(stride & -stride, _WORD, LINE)
    offsets = Peers(sites.ids, (addresses % LINE).astype(np.int64) // width)
    counts = only(offsets.is_first, offsets.size)
    expected = LINE // width
    missing = expected - sites.count(counts)
    # A loop that uses only a part of each line never comes to the other offsets.
    least = np.where(missing == expected - 1, 0, sites.quantile(counts, 0))
    usual = np.where(2 * missing >= expected, least, sites.quantile(counts, 0.5))
    is_significant = counts - usual > 3 * np.sqrt(usual + 1)
    return sites.sum(np.where(is_significant, counts - usual, 0)) / sites.size
