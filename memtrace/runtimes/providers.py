"""Puts a runtime's names in the place of the native ones, in the rows that have them.

The field table names each function here as the `overlay` of a field. It takes the batch's lookup
and the field's native provider, and is called only for a batch in which a runtime named some row.
"""

from collections.abc import Callable

import numpy as np

from memtrace.dwarf.registry import DebugInfoRegistry
from memtrace.model.groupby import GroupBy
from memtrace.model.program.layouts import LAYOUTS
from memtrace.model.program.runtimes import RUNTIME_CODE, RUNTIME_DATA, RuntimeData, RuntimeFrame
from memtrace.model.resolver import not_available
from memtrace.model.samples import NA, Column, Mask, map_distinct
from memtrace.model.text import SYMBOLIZED_STACKS, intern_evictable
from memtrace.runtimes.stacks import merge_stacks
from memtrace.symbolize.lookup import BatchLookup

Provider = Callable[[BatchLookup], Column]


def _overlay(lookup: BatchLookup, native: Provider, column: Column, is_own: Mask) -> Column:
    """Ask `native` about the rows that are not the runtime's, and only about those."""
    if is_own.any() and native is not not_available:
        samples = int(lookup.samples["samples"][is_own].sum())
        DebugInfoRegistry.of(lookup.symbolizer).count_runtime_samples(native, samples)
    if is_own.all():
        return column
    column = column.copy()
    column[~is_own] = native(lookup.take(~is_own))
    return column


def _label(text: str) -> int:
    return intern_evictable(text) if text else NA


def sym(lookup: BatchLookup, native: Provider) -> Column:
    """The name of code that the runtime generated."""
    codes = lookup.samples["runtime_code"]
    column = map_distinct(codes, lambda code: _label(RUNTIME_CODE[code].symbol))
    if (column != NA).any():
        lookup.symbolizer.missing_symbols.has_runtime_names = True
    return _overlay(lookup, native, column, column != NA)


def _file_and_line(frame: RuntimeFrame) -> str:
    return f"{frame.file}:{frame.line}" if frame.file and frame.line else ""


def srcline(lookup: BatchLookup, native: Provider) -> Column:
    """The line of code that the runtime generated, which may be in a library."""

    def innermost(number: int) -> int:
        code = RUNTIME_CODE[number]
        return _label(_file_and_line(code.frames[0])) if code.symbol and code.frames else NA

    column = map_distinct(lookup.samples["runtime_code"], innermost)
    return _overlay(lookup, native, column, column != NA)


def _of_app_frame(
    lookup: BatchLookup, native: Provider, name: Callable[[RuntimeFrame], str]
) -> Column:
    def labelled(code: int) -> int:
        frame = RUNTIME_CODE[code].app_frame
        return _label(name(frame)) if frame else NA

    codes = lookup.samples["runtime_code"]
    has_frame = map_distinct(codes, lambda code: bool(RUNTIME_CODE[code].app_frame)) == 1
    return _overlay(lookup, native, map_distinct(codes, labelled), has_frame)


def app_sym(lookup: BatchLookup, native: Provider) -> Column:
    """The innermost function in the program's own code."""
    return _of_app_frame(lookup, native, lambda frame: frame.function)


def app_line(lookup: BatchLookup, native: Provider) -> Column:
    """The line of that function."""
    return _of_app_frame(lookup, native, _file_and_line)


def _of_data(lookup: BatchLookup, native: Provider, value: Callable[[RuntimeData], int]) -> Column:
    codes = lookup.samples["runtime_data"]
    column = map_distinct(codes, lambda code: value(RUNTIME_DATA[code]))
    return _overlay(lookup, native, column, codes != NA)


def type_name(lookup: BatchLookup, native: Provider) -> Column:
    """The class of the object."""
    return _of_data(lookup, native, lambda data: _label(LAYOUTS[data.layout].name))


def typeoff(lookup: BatchLookup, native: Provider) -> Column:
    """The offset in the object."""
    return _of_data(lookup, native, lambda data: data.offset)


def _member(data: RuntimeData) -> int:
    parts = LAYOUTS[data.layout].walk()
    paths = (part.path for part in parts if 0 <= data.offset - part.offset < part.size)
    return _label(max(paths, key=len, default=""))


def member(lookup: BatchLookup, native: Provider) -> Column:
    """The field or attribute."""
    return _of_data(lookup, native, _member)


def layout(lookup: BatchLookup, native: Provider) -> Column:
    """The fields of the class."""
    return _of_data(lookup, native, lambda data: data.layout)


def stack(lookup: BatchLookup, native: Provider) -> Column:
    """The call stack, with the language's frames among the native ones."""

    def merged(native_code: int, runtime_code: int) -> int:
        if runtime_code == NA or not RUNTIME_CODE[runtime_code].frames:
            return native_code
        names = () if native_code == NA else SYMBOLIZED_STACKS[native_code]
        return SYMBOLIZED_STACKS.code(
            merge_stacks(names, RUNTIME_CODE[runtime_code]), evictable=True
        )

    pairs = GroupBy(native(lookup), lookup.samples["runtime_code"], method="hash")
    stacks = list(map(merged, *(key.tolist() for key in pairs.keys)))
    return np.array(stacks, np.uint64)[pairs.ids]
