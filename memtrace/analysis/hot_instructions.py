"""Finds the source lines and types of the hottest instructions, for the default report's overview.

Reading debug information is slow, so nothing is read while samples arrive. They are counted by
instruction, and at the end only the instructions that can appear in the overview are looked up.
"""

import os

import numpy as np

from memtrace.analysis.overview import (
    LEAST_SHARE,
    ROW_KEYS,
    Overview,
    amounts,
    can_be_ranked,
    leading_event,
)
from memtrace.analysis.result import Result
from memtrace.analysis.tally import Tally, group
from memtrace.model.samples import NA, Column, Index, Samples
from memtrace.model.text import label
from memtrace.run import Run
from memtrace.symbolize.representatives import COLUMNS, ReferenceImages
from memtrace.symbolize.source_text import SourceFiles

# The keys that come from debug information, each with its counterpart for Python and Java.
_RUNTIME_KEYS = {
    "app_sym": "runtime_sym",
    "app_line": "runtime_line",
    "member": "runtime_member",
    "type": "runtime_type",
}
_COUNTED_KEYS = (
    *("sym", "dso", "data_sym", "alloc_site", "mapping", "page_size", "pattern"),
    *("app_sym", "app_line", *_RUNTIME_KEYS.values()),
)
_MAX_INSTRUCTIONS = 500
_MIN_BINARY_SHARE = 0.05  # A binary with a smaller share is not worth reading.
_SKIPPED_TAIL = 0.05  # The many coldest instructions that add up to this share are not looked up.


def overview_fields(has_data: bool, has_stacks: bool) -> tuple[str, ...]:
    """The fields that a run's query must have, for HotInstructions to count its samples.

    With stacks, the user's line may be that of a caller, so it is resolved for every sample.
    """
    code = ("sym", "dso", "process_comm", "runtime_sym", "runtime_line")
    data = ("data_sym", "mapping", "page_size", "pattern", "runtime_member", "runtime_type")
    return (*code, *(data if has_data else ()), *(("app_sym", "app_line") if has_stacks else ()))


def _first_known(*columns: Column) -> Column:
    """Each row's first value that is not NA."""
    first, *rest = columns
    return np.where(first != NA, first, _first_known(*rest)) if rest else first


class HotInstructions:
    """Counts the samples of a run that has started."""

    def __init__(self, run: Run, max_rows: int) -> None:
        self._references = ReferenceImages(run.origin.symbolizer, run.resolve)
        self._source_files = SourceFiles.of(run.origin.symbolizer)
        self._tally = Tally((*_COUNTED_KEYS, *COLUMNS), max_rows)

    def add(self, samples: Samples) -> None:
        """Add a batch."""
        if len(samples):
            counted = {name: samples.get(name) for name in _COUNTED_KEYS}
            self._tally.add(Samples(samples.columns | counted | self._references.place(samples)))

    def totals(self) -> Samples:
        """The sum of all samples, for each event."""
        return group(self._tally.rows(), ("event", "other"))

    def lacks_debug_info(self, path: str) -> bool:
        """Whether a sampled binary, or the one behind a link, was found to have no DWARF."""
        lacking = self._references.lacking
        return path in lacking or ("\0" not in path and os.path.realpath(path) in lacking)

    def _rows_to_look_up(self, result: Result, rows: Samples) -> Index:
        if not can_be_ranked(group(rows, ["other"])).any():
            return np.empty(0, np.intp)
        total = amounts(result, rows).sum() or 1
        is_native = (rows["reference"] != NA) & (rows["runtime_line"] == NA)
        binaries = group(rows.take(is_native), ["reference"])
        is_hot_binary = amounts(result, binaries) / total >= _MIN_BINARY_SHARE
        is_chosen = is_native & np.isin(rows["reference"], binaries["reference"][is_hot_binary])
        instructions = group(rows.take(is_chosen), ["reference_ip"])
        shares = amounts(result, instructions) / total
        order = np.argsort(shares)
        is_tail = (np.cumsum(shares[order]) < _SKIPPED_TAIL) & (shares[order] < LEAST_SHARE)
        hottest = instructions["reference_ip"][order[~is_tail][-_MAX_INSTRUCTIONS:]]
        return np.flatnonzero(is_chosen & np.isin(rows["reference_ip"], hottest))

    def answer(self, result: Result) -> Overview:
        """Look up the hottest instructions of the result's main event, and rank them."""
        if not result.events:
            return Overview(result, Samples.empty(ROW_KEYS))
        rows = self._tally.rows()
        rows = rows.take(rows["event"] == label(leading_event(result).event.name))
        counted = Samples(dict(rows.columns))
        self._references.describe(rows, self._rows_to_look_up(result, rows), tuple(_RUNTIME_KEYS))
        for key, runtime_key in _RUNTIME_KEYS.items():
            rows[key] = _first_known(rows[runtime_key], counted.get(key), rows[key])
        rows["app_sym"] = _first_known(rows["app_sym"], rows["sym"])
        # Do not split a line by the libraries that it calls, or a managed object by its mapping.
        rows["dso"] = np.where(rows["app_line"] == NA, rows["dso"], np.uint64(NA))
        for key in ("mapping", "data_sym"):
            rows[key] = np.where(rows["runtime_type"] == NA, rows[key], np.uint64(NA))
        return Overview(result, group(rows, ROW_KEYS), self._source_files.text)
