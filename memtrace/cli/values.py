"""Parsers for the values of options, for use as argparse `type` functions.

They accept values as people type them: in any case, with units, and with stray spaces or commas.
Each raises ArgumentTypeError with an example of what it expects.
"""

import re
from argparse import ArgumentTypeError
from collections.abc import Callable, Collection

from memtrace.model.errors import unknown_name
from memtrace.model.sources import event_choices
from memtrace.model.units import parse_cpus, parse_size

_DECIMAL = r"(?:[0-9]{1,19}(?:\.[0-9]{0,19})?|\.[0-9]{1,19})(?:e[-+]?[0-9]{1,2})?"
_SECONDS_PER_UNIT = {
    name: factor
    for factor, names in {
        1e-9: "ns nsec nsecs nanosecond nanoseconds",
        1e-6: "us µs μs usec usecs microsecond microseconds",
        1e-3: "ms msec msecs millisecond milliseconds",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
    }.items()
    for name in names.split()
}
_DURATION_TERM = re.compile(rf"({_DECIMAL})\s*([a-zµμ]+)\s*")
_MULTIPLIERS = {"k": 10**3, "m": 10**6, "g": 10**9, "ki": 1 << 10, "mi": 1 << 20, "gi": 1 << 30}
_THOUSANDS = re.compile(r"^[1-9][0-9]{0,2}(?:,[0-9]{3})+(?![0-9,])")
_UNBOUNDED = 1 << 62


def _trimmed(text: str) -> str:
    return text.strip().strip(",").strip()


def _numeric(text: str) -> str:
    """Lower-case a quantity, and remove its plus sign and digit separators (1,000 and 1_000)."""
    text = _trimmed(text).lower().removeprefix("+").replace("_", "")
    return _THOUSANDS.sub(lambda match: match[0].replace(",", ""), text)


def ids(text: str) -> list[int]:
    """Parse pids or tids that are separated by commas, or by white space as pgrep prints them."""
    words = text.replace(",", " ").split()
    if not words or not all(re.fullmatch(r"[0-9]{1,9}", each) and int(each) for each in words):
        raise ArgumentTypeError(f"expected ids such as 1234 or 12,34, not {text!r}")
    return list(map(int, words))


def pids(text: str) -> list[int]:
    """Parse the value of -p. In `perf mem` that option takes no value, so the error says so."""
    if not re.search("[0-9]", text):
        raise ArgumentTypeError("expected a pid; perf mem's -p is spelled --phys-data here")
    return ids(text)


def names(text: str) -> list[str]:
    """Parse a comma-separated list of names, which keep their case and their inner spaces."""
    found = [name.strip() for name in text.split(",") if name.strip()]
    if not found:
        raise ArgumentTypeError("expected a name")
    return found


def word(text: str) -> str:
    """Accept any text, such as a path, except the empty string of an unset shell variable."""
    if not text:
        raise ArgumentTypeError("is empty")
    return text


def event(text: str) -> str:
    """Parse the value of -e. The names of PMUs and of recorded events keep their case."""
    name = word(_trimmed(text))
    is_builtin = name.lower() in event_choices() or name.lower().startswith("mem:")
    return name.lower() if is_builtin else name


def one_of(what: str, choices: Collection[str]) -> Callable[[str], str]:
    """Return a parser for one of `choices`. Its error message calls the value a `what`."""

    def parse(text: str) -> str:
        if (choice := _trimmed(text).lower()) not in choices:
            raise ArgumentTypeError(unknown_name(what, choice, choices))
        return choice

    return parse


def cpus(text: str) -> frozenset[int]:
    """Parse a non-empty CPU list such as 0-3,8."""
    try:
        return parse_cpus(_trimmed(text) or "?")
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not a CPU list such as 0-3,8") from None


def ops(text: str) -> frozenset[str]:
    """Parse the kinds of access: load, store or both."""
    chosen = frozenset(op.removesuffix("s") for op in text.lower().replace(",", " ").split())
    if not chosen or chosen - {"load", "store"}:
        raise ArgumentTypeError(f"expected load, store or load,store, not {text!r}")
    return chosen


def percentage(text: str) -> float:
    """Parse a percentage such as 10 or 2.5%, and return it as a fraction."""
    if not (match := re.fullmatch(rf"({_DECIMAL})\s*%?", _numeric(text))):
        raise ArgumentTypeError(f"expected a percentage such as 10 or 2.5%, not {text!r}")
    return float(match[1]) / 100


def seconds(text: str) -> float:
    """Parse a positive duration such as 2.5, 500ms, "10 seconds" or 1m30s."""
    rest, total = _numeric(text), 0.0
    if re.fullmatch(_DECIMAL, rest):
        rest += "s"
    while (term := _DURATION_TERM.match(rest)) and term[2] in _SECONDS_PER_UNIT:
        total += float(term[1]) * _SECONDS_PER_UNIT[term[2]]
        rest = rest[term.end() :]
    if rest or not 0 < total < 1e9:
        raise ArgumentTypeError(f"expected a time above 0 such as 5, 0.5 or 500ms, not {text!r}")
    return total


def _whole_number(text: str) -> int | None:
    if re.fullmatch(r"0x[0-9a-f]{1,16}|[0-9]{1,19}", text):
        return int(text, 16 if "x" in text else 10)
    if not (match := re.fullmatch(rf"({_DECIMAL})\s*([kmg]i?)?", text)):
        return None
    from decimal import Decimal  # Few command lines need it, and start-up time matters.

    value = Decimal(match[1]) * _MULTIPLIERS.get(match[2], 1)
    return int(value) if value == int(value) else None


def number(least: int, most: int = _UNBOUNDED, unit: str = "") -> Callable[[str], int]:
    """Return a parser for an integer in a range, such as 5000, 5,000, 5k or 5e3.

    `unit` is a lower-case word that may follow the number, such as "hz".
    """

    def parse(text: str) -> int:
        value = _whole_number(_numeric(text).removesuffix(unit).strip())
        if value is None or not least <= value <= most:
            bounds = f"from {least} to {most}" if most < _UNBOUNDED else f"of {least} or more"
            raise ArgumentTypeError(f"expected a whole number {bounds}, not {text!r}")
        return value

    return parse


def size(text: str) -> int:
    """Parse a size in bytes such as 100, 4K or 1.5MB."""
    try:
        return parse_size(_numeric(text))
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None


def block_size(text: str) -> int:
    """Parse the size of an allocation, which must fit in a 48-bit address space."""
    if (value := size(text)) >> 48:
        raise ArgumentTypeError(f"no block is as large as {text}")
    return value


def power_of_two(least: str, most: str) -> Callable[[str], int]:
    """Return a parser for a size that is a power of two in a range."""

    def parse(text: str) -> int:
        value = size(text)
        if value & value - 1 or not parse_size(least) <= value <= parse_size(most):
            raise ArgumentTypeError(f"expected a power of two from {least} to {most}, not {text!r}")
        return value

    return parse


def is_unit(text: str) -> bool:
    """Whether `text` is a unit of time, size or frequency."""
    unit = _trimmed(text).lower()
    other_units = r"[kmgt]i?b?|b|bytes?|[km]?hz|cycles"
    return unit in _SECONDS_PER_UNIT or bool(re.fullmatch(other_units, unit))
