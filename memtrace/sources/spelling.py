"""perf's way to spell hardware events: PMU/term=value,event/modifiers, in a list."""

import re
from dataclasses import dataclass

from memtrace.model.errors import UsageError

_GROUP = re.compile(r"\{([^{}]*)\}(?::(\w+))?")
_EVENT = re.compile(r"([\w.-]+)(?:/([^/{}]*)/)?:?(\w*)(?:,\s*(?=\S)|\Z)", re.ASCII)
_MODIFIERS = re.compile(r"[uk]*(?:P|p{0,3})[uk]*")
_MAX_LENGTH = 1024


@dataclass(frozen=True)
class Spelled:
    """One event of the list."""

    text: str
    pmu: str | None  # None for a bare name such as mem-loads, which is then the only term
    terms: tuple[tuple[str, str | None], ...]  # each with its value, if it has one
    modifiers: str


def _events(text: str, shared: str) -> list[Spelled]:
    found, at = [], 0
    while at < len(text):
        match = _EVENT.match(text, at)
        if not match:
            raise UsageError(
                f"bad event {text[at:]!r}; spell it PMU/term=value,.../, as in "
                "cpu/mem-loads,ldlat=30/P or ibs_op//"
            )
        name, terms, modifiers = match[1], match[2], match[3] + shared
        if not _MODIFIERS.fullmatch(modifiers):
            raise UsageError(f"bad modifiers {modifiers!r}; there are u, k, p, pp, ppp and P")
        words = (word.strip().partition("=") for word in (terms or "").split(",") if word.strip())
        pairs = tuple((term, value if sign else None) for term, sign, value in words)
        spelling = match[0].rstrip().rstrip(",")
        if terms is None:
            found.append(Spelled(spelling, None, ((name, None),), modifiers))
        else:
            found.append(Spelled(spelling, name, pairs, modifiers))
        at = match.end()
    return found


def parse_events(text: str) -> list[Spelled]:
    """The events in `text`. Braces only lend their modifiers: memtrace makes its own groups."""
    if len(text) > _MAX_LENGTH:
        raise UsageError(f"the list of events is longer than {_MAX_LENGTH} characters")
    found, at = [], 0
    for group in _GROUP.finditer(text):
        found += _events(text[at : group.start()].strip(", "), "")
        found += _events(group[1].strip(), group[2] or "")
        at = group.end()
    return found + _events(text[at:].strip(", "), "")
