"""Finds the source lines and types of the hottest instructions, for the default report's overview.

Reading debug information is slow, so nothing is read while samples arrive. They are counted by
instruction, and at the end only the instructions that can appear in the overview are looked up.
"""

import numpy as np

from memtrace.analysis.overview import CODE_KEYS, DATA_KEYS, LEAST_SHARE, amounts, leading_event
from memtrace.analysis.result import Result
from memtrace.analysis.tally import Tally, group
from memtrace.model.samples import NA, Index, Samples
from memtrace.model.text import label
from memtrace.run import Run
from memtrace.symbolize.representatives import COLUMNS, ReferenceImages

_COUNTED_KEYS = ("sym", "dso", "data_sym", "alloc_site", "mapping", "page_size")
_DEBUG_INFO_KEYS = ("srcline", "member", "type")
_MAX_INSTRUCTIONS = 500
_MIN_BINARY_SHARE = 0.05  # A binary with a smaller share is not worth reading.
_SKIPPED_TAIL = 0.05  # The many coldest instructions that add up to this share are not looked up.


class HotInstructions:
    """Counts the samples of a run that has started."""

    def __init__(self, run: Run, max_rows: int) -> None:
        self._references = ReferenceImages(run.origin.namer, run.resolve)
        self._tally = Tally((*_COUNTED_KEYS, *COLUMNS), max_rows)

    def add(self, samples: Samples) -> None:
        """Add a batch."""
        if len(samples):
            counted = {name: samples.get(name) for name in _COUNTED_KEYS}
            self._tally.add(Samples(samples.columns | counted | self._references.place(samples)))

    def lacks_debug_info(self, path: str) -> bool:
        """Whether a sampled binary was found to have no DWARF."""
        return path in self._references.lacking

    def _rows_to_look_up(self, result: Result, rows: Samples) -> Index:
        total = amounts(result, rows).sum() or 1
        binaries = group(rows.take(rows["example"] != NA), ["example"])
        is_hot_binary = amounts(result, binaries) / total >= _MIN_BINARY_SHARE
        in_hot_binary = np.isin(rows["example"], binaries["example"][is_hot_binary])
        instructions = group(rows.take(in_hot_binary), ["example_ip"])
        shares = amounts(result, instructions) / total
        order = np.argsort(shares)
        is_tail = (np.cumsum(shares[order]) < _SKIPPED_TAIL) & (shares[order] < LEAST_SHARE)
        hottest = instructions["example_ip"][order[~is_tail][-_MAX_INSTRUCTIONS:]]
        return np.flatnonzero(in_hot_binary & np.isin(rows["example_ip"], hottest))

    def rows(self, result: Result) -> Samples:
        """Return the samples of the result's main event, by code, data and page size."""
        rows = self._tally.rows()
        rows = rows.take(rows["event"] == label(leading_event(result).event.name))
        self._references.describe(rows, self._rows_to_look_up(result, rows), _DEBUG_INFO_KEYS)
        return group(rows, (*CODE_KEYS, *DATA_KEYS, "page_size", "other"))
