"""Formats the values of fields for people. `model.fields.value_of` does so for programs."""

import os
from collections.abc import Callable

from memtrace.model.field import Kind
from memtrace.model.fields import FIELDS
from memtrace.model.samples import NA
from memtrace.model.text import LABELS, SYMBOLIZED_STACKS, UNKNOWN, printable
from memtrace.model.units import format_duration, format_size

_FORMATTERS: dict[Kind, Callable[[int], str]] = {
    Kind.NUMBER: str,
    Kind.SIZE: format_size,
    Kind.ADDRESS: hex,
    Kind.FLAG: lambda flag: "yes" if flag else "no",
    Kind.TEXT: LABELS.__getitem__,
    Kind.NAME: LABELS.__getitem__,
    Kind.PATH: lambda code: os.path.basename(LABELS[code]) or LABELS[code],
    Kind.STACK: lambda code: " <- ".join(SYMBOLIZED_STACKS[code]) or "-",
}


def text_of(name: str, value: int) -> str:
    """Format a value of the field `name` for a table, escaped for a terminal."""
    kind = FIELDS[name].kind
    if value == NA:
        return UNKNOWN if kind.is_name else "N/A"
    return printable(_FORMATTERS[kind](value))


def duration_text(nanoseconds: int) -> str:
    """Format a duration that may be N/A."""
    return "N/A" if nanoseconds == NA else format_duration(nanoseconds)


def weight_text(weight: float, unit: str | None) -> str:
    """Format a weight: a duration with its unit, or a bare number of cycles."""
    return format_duration(weight) if unit == "ns" else f"{weight:.0f}"
