"""Filter expressions, in the grammar of `perf record --filter`, for both BPF and numpy."""

import operator
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from memtrace.model.errors import UsageError, unknown_name
from memtrace.model.fields import FIELDS, KEYS, Kind
from memtrace.model.samples import NA, Mask, Samples
from memtrace.model.text import label, printable
from memtrace.model.units import parse_size

MAX_COMPARISONS = 64

_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<=": operator.le,
    ">=": operator.ge,
    "<": operator.lt,
    ">": operator.gt,
    "&": lambda column, bits: column & bits != 0,
}
_NUMBERS = (Kind.NUMBER, Kind.ADDRESS, Kind.SIZE, Kind.FLAG)
_NUMERIC = (
    *(entry.name for entry in FIELDS.values() if entry.title and entry.kind in _NUMBERS),
    *("uid", "gid", "id", "time", "period", "txn", "retire_lat", "data_src"),
    *(name for name in FIELDS if name.startswith("mem_")),
)
TERMS = {term: name for name in _NUMERIC for term in (name, *FIELDS[name].aliases)} | {
    "cgroup": "cgroup",
    "attribution": "attribution_code",
    "mem_lvlnum": "mem_lvl",
    "op": "mem_op",
    "mem": "mem_lvl",
    "snoop": "mem_snoop",
    "locked": "mem_lock",
    "tlb": "mem_dtlb",
    "blocked": "mem_blk",
}
_TOKEN = re.compile(r"\|\||&&|[=!<>]=|[^\s,|&=!<>()]+|\S")


@dataclass(frozen=True)
class Comparison:
    """`field operator value`. It is false where the field is N/A, unless the value is `na`."""

    field: str
    operator: str
    value: int

    def mask(self, samples: Samples) -> Mask:
        """The rows for which it holds."""
        column = samples[self.field]
        holds: Mask = _OPERATORS[self.operator](column, np.uint64(self.value))
        return holds if self.value == NA else holds & (column != NA)

    def c(self) -> str:
        """The same in C. Only the field table's text and a number reach it."""
        (expression,) = FIELDS[self.field].c
        holds = f"(({expression}) {self.operator} {self.value:#x}ULL)"
        return holds if self.value == NA else f"({holds} && ({expression}) != NA)"


@dataclass(frozen=True)
class Filter:
    """Keeps a sample when at least one comparison holds in every clause."""

    clauses: tuple[tuple[Comparison, ...], ...] = ()

    @classmethod
    def any_of(cls, comparisons: Iterable[Comparison]) -> "Filter":
        """A filter of one clause; it keeps everything if there are no comparisons."""
        clause = tuple(comparisons)
        return cls((clause,) if clause else ())

    def __and__(self, other: "Filter") -> "Filter":
        return Filter(self.clauses + other.clauses)

    @property
    def fields(self) -> tuple[str, ...]:
        """The columns that it reads."""
        return tuple(dict.fromkeys(each.field for clause in self.clauses for each in clause))

    def mask(self, samples: Samples) -> Mask:
        """The rows to keep."""
        keep = np.ones(len(samples), dtype=bool)
        for clause in self.clauses:
            keep &= np.logical_or.reduce([each.mask(samples) for each in clause])
        return keep

    def c(self) -> str:
        """A C expression over `struct sample *s`."""
        clauses = (" || ".join(each.c() for each in clause) for clause in self.clauses)
        return " && ".join(f"({clause})" for clause in clauses) or "1"


class _Parser:
    def __init__(self, text: str) -> None:
        self._text = printable(re.sub(r"\s", " ", text))
        self._tokens = _TOKEN.finditer(self._text)
        self._place = (0, 0)

    def _next(self) -> str:
        match = next(self._tokens, None)
        self._place = match.span() if match else (len(self._text), len(self._text) + 1)
        return match[0] if match else ""

    def _fail(self, problem: str) -> NoReturn:
        start, end = self._place
        pointer = " " * start + "^" * (end - start)
        raise UsageError(f"bad filter: {problem}\n  {self._text}\n  {pointer}")

    def parse(self) -> Filter:
        clauses: list[list[Comparison]] = [[]]
        for _ in range(MAX_COMPARISONS):
            clauses[-1].append(self._comparison())
            joiner = self._next()
            if not joiner:
                break
            if joiner == ",":
                clauses.append([])
            elif joiner != "||":
                self._fail("expected ',' (and) or '||' (or)")
        else:
            self._fail(f"more than {MAX_COMPARISONS} comparisons")
        return Filter(tuple(map(tuple, clauses)))

    def _comparison(self) -> Comparison:
        term = self._next().lower()
        if term not in TERMS:
            if term in KEYS:
                self._fail(f"'{term}' is a name, and filters compare numbers; see --comm and --by")
            if term == "(":
                self._fail("there are no parentheses: '||' binds tighter than ','")
            self._fail(unknown_name("term", term, TERMS) if term else "expected a term")
        sign = self._next()
        if sign not in _OPERATORS:
            self._fail(f"expected one of {' '.join(_OPERATORS)}")
        return Comparison(TERMS[term], sign, self._value(TERMS[term], sign))

    def _value(self, field: str, sign: str) -> int:
        word = self._next()
        if not word:
            self._fail("expected a value")
        if field == "cgroup" or word.lower() == "na":
            if sign not in ("==", "!="):
                self._fail(f"{word!r} can only follow == or !=")
            return label("/" + word.strip("/")) if field == "cgroup" else NA
        names = FIELDS[field].values
        if names and not word[0].isdigit():
            if word.lower() not in names:
                self._fail(unknown_name("value", word, names))
            return names[word.lower()]
        try:
            # The largest number stands for N/A, so the next one takes its place as a bound.
            return min(parse_size(word), NA - 1)
        except ValueError as error:
            self._fail(str(error))


def parse_filter(text: str) -> Filter:
    """Read an expression such as "page_size == 4K, mem_op == load || weight > 100"."""
    return _Parser(text).parse()


def ops_filter(ops: frozenset[str]) -> Filter:
    """What -t means for an event that samples loads and stores alike."""
    bits = FIELDS["mem_op"].values or {}
    return Filter.any_of(Comparison("mem_op", "&", bits[op]) for op in ops if len(ops) == 1)
