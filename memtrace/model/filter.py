"""Filters on samples, in conjunctive normal form. filter_parser.py builds them from --filter.

A numeric comparison can run either in BPF or in numpy. A comparison of names runs only in Python,
after symbolization.
"""

import operator
import os
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from memtrace.model.field import Kind
from memtrace.model.fields import FIELDS
from memtrace.model.samples import NA, Mask, Samples, map_distinct
from memtrace.model.text import LABELS, SYMBOLIZED_STACKS

OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<=": operator.le,
    ">=": operator.ge,
    "<": operator.lt,
    ">": operator.gt,
    "&": lambda column, bits: column & bits != 0,
}


@dataclass(frozen=True)
class Comparison:
    """A numeric condition. It is false where the field is N/A, unless `value` is NA too."""

    field: str
    operator: str
    value: int
    bits: int = NA  # a mask of the field's bits to compare

    @property
    def fits_kernel(self) -> bool:
        """Whether BPF can evaluate it. BPF does not know the codes of interned text."""
        entry = FIELDS[self.field]
        return len(entry.c) == 1 and not entry.kind.is_text

    def mask(self, samples: Samples) -> Mask:
        """Evaluate it for each row."""
        column = samples[self.field]
        compared = column if self.bits == NA else column & np.uint64(self.bits)
        matches: Mask = OPERATORS[self.operator](compared, np.uint64(self.value))
        return matches if self.value == NA else matches & (column != NA)

    def c(self) -> str:
        """The condition as a C expression, made only of numbers and the field table's own text."""
        (expression,) = FIELDS[self.field].c
        matches = f"((({expression}) & {self.bits:#x}ULL) {self.operator} {self.value:#x}ULL)"
        return matches if self.value == NA else f"({matches} && ({expression}) != NA)"


@dataclass(frozen=True)
class NameMatch:
    """A condition on a name. It is false where the name is N/A, even if it is negated.

    A path also matches by its last component, and a stack matches if any of its functions does.
    """

    field: str
    text: str
    is_glob: bool = False
    is_negated: bool = False
    fits_kernel = False

    def _matches(self, code: int) -> bool:
        kind = FIELDS[self.field].kind
        names = SYMBOLIZED_STACKS[code] if kind is Kind.STACK else (LABELS[code],)
        if kind is Kind.PATH:
            names = (*names, os.path.basename(LABELS[code]))
        matches = self.text in names
        if self.is_glob and not matches:
            matches = any(fnmatchcase(name, self.text) for name in names)
        return matches != self.is_negated

    def mask(self, samples: Samples) -> Mask:
        """Evaluate it for each row."""
        matches: Mask = map_distinct(samples[self.field], self._matches) == 1
        return matches

    def c(self) -> str:
        """Refuse: names are untrusted text, and must never reach C source."""
        raise TypeError("the kernel cannot compare names")


Condition = Comparison | NameMatch


@dataclass(frozen=True)
class Filter:
    """Keeps a sample if every clause has at least one condition that is true."""

    clauses: tuple[tuple[Condition, ...], ...] = ()

    @classmethod
    def any_of(cls, conditions: Iterable[Condition]) -> "Filter":
        """A filter of one clause; it keeps everything if there are no conditions."""
        clause = tuple(conditions)
        return cls((clause,) if clause else ())

    def __and__(self, other: "Filter") -> "Filter":
        return Filter(self.clauses + other.clauses)

    @property
    def fields(self) -> tuple[str, ...]:
        """The columns that it reads."""
        return tuple(
            dict.fromkeys(condition.field for clause in self.clauses for condition in clause)
        )

    def split(self, later: Collection[str] = ()) -> tuple["Filter", "Filter"]:
        """Split into the clauses for BPF, and those that need names or the `later` fields."""
        in_kernel = tuple(
            clause
            for clause in self.clauses
            if all(condition.fits_kernel and condition.field not in later for condition in clause)
        )
        in_python = tuple(clause for clause in self.clauses if clause not in in_kernel)
        return Filter(in_kernel), Filter(in_python)

    def mask(self, samples: Samples) -> Mask:
        """The rows to keep."""
        keep = np.ones(len(samples), dtype=bool)
        for clause in self.clauses:
            keep &= np.logical_or.reduce([condition.mask(samples) for condition in clause])
        return keep

    def c(self) -> str:
        """A C expression over `struct sample *s`."""
        clauses = (" || ".join(condition.c() for condition in clause) for clause in self.clauses)
        return " && ".join(f"({clause})" for clause in clauses) or "1"


def ops_filter(ops: frozenset[str]) -> Filter:
    """The filter that implements -t for an event that samples both loads and stores."""
    bits = FIELDS["mem_op"].words or {}
    return Filter.any_of(Comparison("mem_op", "&", bits[op]) for op in ops if len(ops) == 1)
