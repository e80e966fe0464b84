"""The overview that opens the default report: the code and the data that wait the most."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from memtrace.analysis.result import EventRows, Result
from memtrace.analysis.tally import group, overhead, ranked
from memtrace.model.samples import NA, Column, Mask, Samples
from memtrace.model.text import UNKNOWN
from memtrace.model.waiting import NOTABLE_KERNEL_SHARE

CODE_KEYS = ("app_sym", "app_line", "dso")  # `dso` is N/A where the line is known.
DATA_KEYS = ("member", "type", "data_sym", "alloc_site", "mapping")
ROW_KEYS = (*CODE_KEYS, *DATA_KEYS, "page_size", "pattern", "other")
LEAST_SHARE = 0.005  # the smallest share that rounds to 1%
_MIN_WAIT_SHARE = 0.05  # of the CPU time. A breakdown of less waiting than this is mostly noise.
_MIN_SAMPLES = 10  # The order of rows with fewer samples is a matter of chance.
_MIN_TABLE_SHARE = 0.02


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
    return overhead(rows, bool(result.events) and leading_event(result).overhead_is_weight)


def can_be_ranked(rows: Samples) -> Mask:
    """The rows that have enough samples, or that count every occurrence of their event."""
    has_enough = (rows["samples"] >= _MIN_SAMPLES) | (rows["period"] == rows["samples"])
    is_rankable: Mask = has_enough & (rows["other"] == 0)
    return is_rankable


def heavy_rows(event: EventRows, keys: tuple[str, ...], most: int) -> int:
    """How many of a table's top rows, which are single addresses, matter on their own."""
    top = event.top(keys, most)
    is_heavy = can_be_ranked(top) & (event.shares(top) >= _MIN_TABLE_SHARE)
    return int(np.logical_and.accumulate(is_heavy).sum())


class Ranking(NamedTuple):
    """Rows in descending order, and the share of the whole that each one has."""

    rows: Samples
    shares: list[float]


@dataclass(frozen=True)
class Overview:
    """Ranks the leading event's `rows`, which have the ROW_KEYS."""

    result: Result
    rows: Samples
    source_text: Callable[[str], str | None] = lambda _: None  # of a value of `app_line`

    def _rank(self, rows: Samples, keys: tuple[str, ...], count: int) -> Ranking:
        """The largest `count` groups (0 for all), except the negligible and the uncertain."""
        groups = group(rows, (*keys, "other"))
        groups = groups.take(can_be_ranked(groups))
        top = ranked(groups, keys, amounts(self.result, groups), count)
        shares = amounts(self.result, top) / (amounts(self.result, self.rows).sum() or 1)
        kept = slice(max(int(np.count_nonzero(shares >= LEAST_SHARE)), 1))
        return Ranking(top.take(kept), shares[kept].tolist())

    def _of_code(self, code: Samples) -> Mask:
        is_same: Mask = np.all([self.rows[key] == code[key][0] for key in CODE_KEYS], axis=0)
        return is_same

    def code(self, count: int) -> Ranking:
        """The top source lines, or whole functions where the line is unknown."""
        return self._rank(self.rows, CODE_KEYS, count)

    def data(self, count: int, accessed_by: Samples | None = None) -> Ranking:
        """The top data, either overall or for one row of `code`.

        Samples about whose data nothing is known are left out, as they are not one object.
        """
        chosen = np.any([self.rows[key] != NA for key in DATA_KEYS], axis=0)
        if accessed_by:
            chosen &= self._of_code(accessed_by)
        return self._rank(self.rows.take(chosen), DATA_KEYS, count)

    def pattern(self, code: Samples) -> int:
        """The access pattern behind most of one row of `code`, or NA if there is none."""
        patterns = group(self.rows.take(self._of_code(code)), ["pattern"])
        sizes = amounts(self.result, patterns)
        return int(patterns["pattern"][sizes.argmax()]) if sizes.max() > sizes.sum() / 2 else NA

    def page_sizes(self) -> Ranking:
        """The share of each page size."""
        return self._rank(self.rows, ("page_size",), 0)

    @cached_property
    def kernel(self) -> list[tuple[str, float]]:
        """The top kernel functions and their shares of the CPU time, if the kernel matters."""
        waiting, read_functions = self.result.waiting, self.result.info.kernel_functions
        kernel_share = (waiting.kernel_share or 0) if waiting else 0
        if not read_functions or kernel_share <= NOTABLE_KERNEL_SHARE:
            return []
        functions = read_functions()
        scale = kernel_share / (sum(functions.values()) or 1)
        return [
            (name, samples * scale)
            for name, samples in sorted(functions.items(), key=lambda item: -item[1])
            if name != UNKNOWN and samples >= _MIN_SAMPLES and samples * scale >= LEAST_SHARE
        ]
