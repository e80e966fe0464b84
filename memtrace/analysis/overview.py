"""The overview that opens a report on a terminal: the code and the data that wait the most."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from memtrace.analysis.result import EventRows, Result
from memtrace.analysis.tally import group, overhead, ranked
from memtrace.model.samples import NA, Column, Samples

CODE_KEYS = ("sym", "dso", "srcline")
DATA_KEYS = ("member", "type", "data_sym", "alloc_site", "mapping")
_MIN_WAIT_SHARE = 0.05  # of the CPU time. A breakdown of less waiting than this is mostly noise.
LEAST_SHARE = 0.005  # the smallest share that rounds to 1%


def waits(result: Result) -> bool:
    """Whether the target waits enough for rows to be ranked by their waiting time."""
    return bool(result.waiting and (result.waiting.wait_share or 0) >= _MIN_WAIT_SHARE)


def leading_event(result: Result) -> EventRows:
    """The event with the most weight (usually loads, not stores), or else the most samples."""
    return max(result.events, key=lambda event: (event.rows.total("weight"), event.rows.total()))


def amounts(result: Result, rows: Samples) -> Column:
    """The quantity by which rows of the leading event are ranked: waiting time or overhead."""
    if waits(result):
        return rows.get("wait_ns")
    return overhead(rows, leading_event(result).goes_by_weight)


class Ranking(NamedTuple):
    """Rows in descending order, and the share of the whole that each one has."""

    rows: Samples
    shares: list[float]


@dataclass(frozen=True)
class Answer:
    """Ranks the leading event's `rows`, which have the CODE_KEYS, DATA_KEYS and `page_size`."""

    result: Result
    rows: Samples

    def _rank(self, rows: Samples, keys: tuple[str, ...], count: int) -> Ranking:
        """The largest `count` groups (0 for all). After the first, negligible ones are dropped."""
        groups = group(rows.take(rows["other"] == 0), (*keys, "other"))
        top = ranked(groups, keys, amounts(self.result, groups), count)
        shares = amounts(self.result, top) / (amounts(self.result, self.rows).sum() or 1)
        kept = slice(max(int(np.count_nonzero(shares >= LEAST_SHARE)), 1))
        return Ranking(top.take(kept), shares[kept].tolist())

    def code(self, count: int) -> Ranking:
        """The top source lines, or whole functions where the line is unknown."""
        return self._rank(self.rows, CODE_KEYS, count)

    def top_code(self, count: int) -> Samples:
        """The rows of `code`."""
        return self.code(count).rows

    def data(self, count: int, accessed_by: Samples | None = None) -> Ranking:
        """The top data, either overall or for one row of `code`.

        Samples about whose data nothing is known are left out, as they are not one object.
        """
        chosen = np.any([self.rows[key] != NA for key in DATA_KEYS], axis=0)
        if accessed_by:
            chosen &= np.all([self.rows[key] == accessed_by[key][0] for key in CODE_KEYS], axis=0)
        return self._rank(self.rows.take(chosen), DATA_KEYS, count)

    def page_sizes(self) -> Ranking:
        """The share of each page size."""
        return self._rank(self.rows, ("page_size",), 0)
