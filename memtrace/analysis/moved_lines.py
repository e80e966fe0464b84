"""Matching source lines between recordings of two builds, for `memtrace diff`.

An edit near the top of a file renumbers every line below it, and another checkout changes the
paths. Compared as they are, each hot line would seem to have vanished, and a new one to have
appeared. So the lines of each function are shifted by the offset at which its two profiles overlap
most. An edit inside a hot function is followed only as far as one offset can.
"""

import os
from collections import Counter, defaultdict

import numpy as np

from memtrace.analysis.result import Result
from memtrace.analysis.tally import group
from memtrace.model.groupby import GroupBy
from memtrace.model.samples import NA, Samples
from memtrace.model.text import LABELS, label

LINE_KEYS = {"srcline": "sym", "app_line": "app_sym"}  # each with the key of its function
_HOT_LINES = 30  # of a function, on which its offset is judged
_MIN_GAIN = 2  # An offset must multiply the overlap by this much.
# Source in these languages can change while every binary keeps its build id.
_NOT_IN_BINARIES = (".py", ".java", ".kt", ".scala")

_Function = tuple[str, int]  # its file's base name, and its own name as a label


class _LineProfile:
    """The time at each line of each function, in one recording."""

    def __init__(self, rows: Samples, key: str) -> None:
        self.times: dict[_Function, Counter[int]] = defaultdict(Counter)
        self.paths: dict[_Function, str] = {}
        rows = group(rows.take(rows[key] != NA), (key, LINE_KEYS[key]))
        columns = (rows[name].tolist() for name in (key, LINE_KEYS[key], "period"))
        for line, name, time in zip(*columns, strict=True):
            if place := _parsed(line):
                function = (os.path.basename(place[0]), name)
                self.times[function][place[1]] += time
                self.paths[function] = place[0]


def _parsed(line: int) -> tuple[str, int] | None:
    path, _, number = ("" if line == NA else LABELS[line]).rpartition(":")
    return (path, int(number)) if number.isdecimal() else None


def _best_offset(before: Counter[int], after: Counter[int]) -> int:
    overlaps: dict[int, float] = defaultdict(float)
    old_total, new_total = before.total() or 1, after.total() or 1
    for old, old_time in before.most_common(_HOT_LINES):
        for new, new_time in after.most_common(_HOT_LINES):
            overlaps[new - old] += min(old_time / old_total, new_time / new_total)
    best = max(overlaps, key=lambda offset: (overlaps[offset], -abs(offset)))
    return best if overlaps[best] > _MIN_GAIN * overlaps[0] else 0


def follow_moved_lines(before: Result, after: Result, key: str) -> tuple[Samples, dict[int, int]]:
    """Return `before`'s rows with `key` as `after` spells it, and each moved line's old label."""
    rows, former_lines = before.rows, {}
    if not len(rows):
        return rows, {}
    old, new = _LineProfile(rows, key), _LineProfile(after.rows, key)
    old_ids, new_ids = (set(side.info.build_ids.values()) for side in (before, after))
    is_same_build = bool(old_ids and new_ids) and (old_ids <= new_ids or new_ids <= old_ids)
    offsets = {
        function: _best_offset(times, new.times[function])
        for function, times in old.times.items()
        if function in new.times and (not is_same_build or function[0].endswith(_NOT_IN_BINARIES))
    }
    pairs = GroupBy(rows[key], rows[LINE_KEYS[key]])
    lines = []
    for line, name in zip(*(column.tolist() for column in pairs.keys), strict=True):
        path, number = _parsed(line) or ("", 0)
        function = (os.path.basename(path), name)
        if function not in offsets or number + offsets[function] < 1:
            lines.append(line)
            continue
        lines.append(label(f"{new.paths[function]}:{number + offsets[function]}"))
        if offsets[function]:
            former_lines[lines[-1]] = line
    return Samples(rows.columns | {key: np.array(lines, np.uint64)[pairs.ids]}), former_lines
