"""The parser of --filter. The grammar is that of `perf record --filter`, extended with names."""

import re
from typing import NoReturn

from memtrace.model.errors import UsageError, unknown_name
from memtrace.model.field import Field
from memtrace.model.fields import FIELDS
from memtrace.model.filter import OPERATORS, Comparison, Condition, Filter, NameMatch
from memtrace.model.samples import NA
from memtrace.model.text import LABELS, UNKNOWN, label, printable
from memtrace.model.units import parse_size

MAX_COMPARISONS = 64
TERMS = {
    term: FIELDS[entry.filtered_as or entry.name]
    for entry in FIELDS.values()
    if entry.title or entry.in_filters
    for term in (entry.name, *entry.aliases)
}
_NAME_OPERATORS = ("==", "!=", "~", "!~")
_TOKEN = re.compile(r"\s*(\|\||&&|[=!<>]=|!~|[^\s,|&=!<>()~]+|\S)")
# A value is a token, except that a size may have a space before its unit, as in "2 MB".
_VALUE = re.compile(r"\s*([0-9.]+ +(?:[kmgt]i?)?b?(?<! )\b|[^\s,|&=!<>()~]+|\S)", re.IGNORECASE)
# A name is either quoted, or runs up to the next ',', '||' or '&&'.
_NAME = re.compile(r"""\s*("[^"]*"|'[^']*'|(?:(?!\|\||&&)[^,])+)""")
_SECOND_COMPARISON = re.compile(r"^[=~]|\s(==|!=|!?~|[<>]=?\s+\d)")


class _FilterParser:
    """A recursive-descent parser whose errors point at the offending token."""

    def __init__(self, text: str) -> None:
        self._text = re.sub(r"\s", " ", text)
        self._start = self._end = 0  # the span of the current token, for error messages

    def _next(self, pattern: re.Pattern[str] = _TOKEN) -> str:
        match = pattern.match(self._text, self._end)
        self._start, self._end = match.span(1) if match else (self._end, self._end + 1)
        return match[1] if match else ""

    def _fail(self, problem: str) -> NoReturn:
        before, token = self._text[: self._start], self._text[self._start : self._end]
        carets = " " * len(printable(before)) + "^" * max(len(printable(token)), 1)
        raise UsageError(f"bad filter: {problem}\n  {printable(self._text)}\n  {carets}")

    def parse(self) -> Filter:
        clauses: list[list[Condition]] = [[]]
        for _ in range(MAX_COMPARISONS):
            clauses[-1].append(self._condition())
            connective = self._next()
            if not connective or (connective == "," and not self._text[self._end :].strip(", ")):
                break
            if connective == ",":
                clauses.append([])
            elif connective != "||":
                self._fail("expected ',' (and) or '||' (or)")
        else:
            self._fail(f"more than {MAX_COMPARISONS} comparisons")
        return Filter(tuple(map(tuple, clauses)))

    def _condition(self) -> Condition:
        term = self._next().lower()
        if term == "(":
            self._fail("there are no parentheses: '||' binds tighter than ','")
        if term not in TERMS:
            self._fail(unknown_name("term", term, TERMS) if term else "expected a term")
        entry, operator = TERMS[term], self._next()
        allowed = _NAME_OPERATORS if entry.kind.is_text else tuple(OPERATORS)
        if operator not in allowed:
            self._fail(f"expected one of {' '.join(allowed)}")
        return self._name(entry, operator) if entry.kind.is_text else self._number(entry, operator)

    def _not_available(self, entry: Field, operator: str) -> Comparison:
        if operator not in ("==", "!="):
            self._fail("'na' can only follow == or !=")
        return Comparison(entry.name, operator, NA)

    def _name(self, entry: Field, operator: str) -> Condition:
        name = self._next(_NAME).strip()
        if not name:
            self._fail("expected a name")
        if name.lower() in ("na", UNKNOWN):
            return self._not_available(entry, operator)
        if name[0] in "\"'":
            if len(name) < 2 or name[-1] != name[0]:
                self._fail("the quote is not closed")
            name = name[1:-1]
        elif _SECOND_COMPARISON.search(name):
            self._fail("expected one name; join comparisons with ',' or '||', or put it in quotes")
        elif name.count("<") > name.count(">") and "operator<" not in name:
            self._fail("put a name that holds a comma in quotes")
        is_glob = "~" in operator
        escaped = LABELS[label(name if is_glob else entry.normalise(name))]
        return NameMatch(entry.name, escaped, is_glob, is_negated="!" in operator)

    def _number(self, entry: Field, operator: str) -> Comparison:
        word = self._next(_VALUE)
        if not word:
            self._fail("expected a value")
        if word.lower() == "na":
            return self._not_available(entry, operator)
        if entry.words and not word[0].isdigit():
            if word.lower() not in entry.words:
                self._fail(unknown_name("value", word, entry.words))
            value = entry.words[word.lower()]
            # Compare only that flag, so that a read-modify-write matches both load and store.
            tests_flags = entry.is_bit_set and operator in ("==", "!=")
            return Comparison(entry.name, operator, value, value if tests_flags else NA)
        try:
            # The largest number is reserved for N/A, so clamp to the one below it.
            return Comparison(entry.name, operator, min(parse_size(word), NA - 1))
        except ValueError as error:
            self._fail(str(error))


def parse_filter(text: str) -> Filter:
    """Parse an expression such as "page_size == 4K, sym == dictFind || weight > 100"."""
    return _FilterParser(text).parse()
