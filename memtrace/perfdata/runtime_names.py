"""Stores the frames and classes of Python and Java samples, as JSON lines of extras.py.

Each frame, stack, layout and place in an object is defined once, under a number. A further line
then gives those numbers for some samples, which it identifies by their thread and time. So the
samples themselves are unchanged, and a recording of a native program has none of these lines.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from memtrace.model.program.layouts import LAYOUTS, Layout, Part
from memtrace.model.program.runtimes import (
    RUNTIME_CODE,
    RUNTIME_DATA,
    RUNTIME_FIELDS,
    RuntimeCode,
    RuntimeData,
    RuntimeFrame,
)
from memtrace.model.samples import NA, Column, Samples, constant, distinct_values, map_distinct

Line = dict[str, Any]
_MAX_UNMATCHED = 1 << 20  # samples that lines have named, and that have yet to be read


def _sample_keys(times: Column, tids: Column) -> Column:
    """One word that tells samples apart: no thread has two at the same time."""
    return times ^ tids << np.uint64(41)


def _as_list(column: Column) -> list[int]:
    """Convert a column for JSON. N/A becomes -1."""
    values: list[int] = column.view(np.int64).tolist()
    return values


class RuntimeNameWriter:
    """Encodes the names of one recording, and defines each of them only once."""

    def __init__(self) -> None:
        self._frames: dict[RuntimeFrame, int] = {}
        self._code, self._data, self._layouts = {NA}, {NA}, {NA}

    def _define_code(self, number: int) -> Iterator[Line]:
        code = RUNTIME_CODE[number]
        for frame in code.frames:
            if frame not in self._frames:
                self._frames[frame] = len(self._frames)
                yield {"runtime_frame": [self._frames[frame], *frame]}
        frames = [self._frames[frame] for frame in code.frames]
        yield {"runtime_code": [number, frames, code.symbol, code.evaluator, code.is_cut]}

    def _define_data(self, number: int) -> Iterator[Line]:
        data = RUNTIME_DATA[number]
        if data.layout not in self._layouts:
            self._layouts.add(data.layout)
            kind, name, size, alignment, parts = LAYOUTS[data.layout][:5]
            stored = [[p.kind, p.name, p.type, p.path, p.offset, p.size] for p in parts]
            yield {"runtime_layout": [data.layout, kind, name, size, alignment, stored]}
        yield {"runtime_data": [number, data.layout, data.offset]}

    def lines(self, samples: Samples) -> Iterator[Line]:
        """The lines that must precede `samples` in the file."""
        code, data = samples.get("runtime_code"), samples.get("runtime_data")
        is_named = (code != NA) | (data != NA)
        if not is_named.any():
            return
        for column, known, define in (
            (code, self._code, self._define_code),
            (data, self._data, self._define_data),
        ):
            for number in distinct_values(column).tolist():
                if number not in known:
                    known.add(number)
                    yield from define(number)
        steps = np.diff(samples["time"][is_named], prepend=np.uint64(0))
        columns = (steps, samples.get("tid")[is_named], code[is_named], data[is_named])
        yield {"runtime_samples": [_as_list(column) for column in columns]}


def _size(value: object) -> int:
    if type(value) is not int or value >> 62:
        raise ValueError(value)
    return value


def _part(stored: list[Any]) -> Part:
    kind, name, type_name, path = map(str, stored[:4])
    offset, size = map(_size, stored[4:6])
    return Part(kind, name, type_name, path, offset, size, None, ())


class RuntimeNameReader:
    """Parses those lines, and gives their names to the samples that follow."""

    def __init__(self) -> None:
        self._frames: dict[int, RuntimeFrame] = {}
        self._layouts: dict[int, int] = {}
        self._code: dict[int, RuntimeCode] = {}
        self._data: dict[int, RuntimeData] = {}
        self._unmatched: list[Column] = []  # each has three rows: keys, code and data

    def parse(self, line: Line) -> None:
        """Parse one JSON line. Raises ValueError, TypeError or KeyError if it is malformed."""
        if "runtime_frame" in line:
            number, function, file, line_number, is_app, is_entry = line["runtime_frame"][:6]
            self._frames[number] = RuntimeFrame(
                str(function), str(file), _size(line_number), bool(is_app), bool(is_entry)
            )
        if "runtime_code" in line:
            number, stored, symbol, evaluator, is_cut = line["runtime_code"][:5]
            frames = tuple(self._frames[each] for each in stored)
            self._code[number] = RuntimeCode(frames, str(symbol), str(evaluator), bool(is_cut))
        if "runtime_layout" in line:
            number, kind, name, size, alignment, stored = line["runtime_layout"][:6]
            parts = tuple(map(_part, stored))
            layout = Layout(str(kind), str(name), _size(size), _size(alignment), parts)
            self._layouts[number] = LAYOUTS.code(layout)
        if "runtime_data" in line:
            number, layout_number, offset = line["runtime_data"][:3]
            self._data[number] = RuntimeData(self._layouts[layout_number], _size(offset))
        if "runtime_samples" in line:
            try:
                table = np.array(line["runtime_samples"][:4], np.int64).view(np.uint64)
            except OverflowError:
                raise ValueError from None
            if table.ndim != 2:
                raise ValueError
            steps, tids, code, data = table
            self._unmatched.append(np.stack([_sample_keys(steps.cumsum(), tids), code, data]))

    def _code_of(self, number: int) -> int:
        return RUNTIME_CODE.code(self._code[number], evictable=True) if number in self._code else NA

    def _data_of(self, number: int) -> int:
        return RUNTIME_DATA.code(self._data[number], evictable=True) if number in self._data else NA

    def complete(self, samples: Samples, wanted: frozenset[str]) -> None:
        """Add the `wanted` runtime columns to samples that have `time` and `tid`."""
        for name in wanted & RUNTIME_FIELDS:
            samples[name] = constant(NA, len(samples))
        if not (self._unmatched and len(samples) and wanted & RUNTIME_FIELDS):
            self._unmatched = self._unmatched if wanted & RUNTIME_FIELDS else []
            return
        table = np.concatenate(self._unmatched, axis=1)
        keys = _sample_keys(samples.get("time"), samples.get("tid"))
        order = np.argsort(keys)
        rows = order[np.minimum(keys[order].searchsorted(table[0]), len(order) - 1)]
        is_here = keys[rows] == table[0]
        self._unmatched = [table[:, ~is_here][:, -_MAX_UNMATCHED:]]
        for name, numbers, translate in (
            ("runtime_code", table[1], self._code_of),
            ("runtime_data", table[2], self._data_of),
        ):
            if name in wanted:
                column = np.full(len(samples), NA, np.uint64)
                column[rows[is_here]] = map_distinct(numbers[is_here], translate)
                samples[name] = column
