"""Parses hardware events in perf's -e syntax, such as `cpu/mem-loads,ldlat=30/P,ibs_op//`."""

import re
from dataclasses import dataclass

from memtrace.model.errors import UsageError

_GROUP = re.compile(r"\{([^{}]*)\}(?::(\w+))?")
_EVENT = re.compile(r"([\w.-]+)(?:/([^/{}]*)/)?:?(\w*)(?:,\s*(?=\S)|\Z)", re.ASCII)
_MODIFIERS = re.compile(r"[uk]*(?:P|p{0,3})[uk]*")
_MAX_LENGTH = 1024


@dataclass(frozen=True)
class EventSpec:
    """One event of an -e list, split into its parts but not yet checked against a PMU."""

    text: str
    pmu: str | None  # None for a bare name such as mem-loads, which is then the only term
    terms: tuple[tuple[str, str | None], ...]  # (name, value), where a value is optional
    modifiers: str


def _parse_list(text: str, group_modifiers: str) -> list[EventSpec]:
    """Parse a comma-separated list of events that contains no braces."""
    events, position = [], 0
    while position < len(text):
        match = _EVENT.match(text, position)
        if not match:
            raise UsageError(
                f"bad event {text[position:]!r}; spell it PMU/term=value,.../, as in "
                "cpu/mem-loads,ldlat=30/P or ibs_op//"
            )
        name, terms, modifiers = match[1], match[2], match[3] + group_modifiers
        if not _MODIFIERS.fullmatch(modifiers):
            raise UsageError(f"bad modifiers {modifiers!r}; there are u, k, p, pp, ppp and P")
        words = (word.strip().partition("=") for word in (terms or "").split(",") if word.strip())
        pairs = tuple((term, value if sign else None) for term, sign, value in words)
        spelling = match[0].rstrip().rstrip(",")
        if terms is None:
            events.append(EventSpec(spelling, None, ((name, None),), modifiers))
        else:
            events.append(EventSpec(spelling, name, pairs, modifiers))
        position = match.end()
    return events


def parse_events(text: str) -> list[EventSpec]:
    """Parse an -e list.

    A {group} only passes its modifiers on to its members, because memtrace forms its own groups.
    """
    if len(text) > _MAX_LENGTH:
        raise UsageError(f"the list of events is longer than {_MAX_LENGTH} characters")
    events, position = [], 0
    for group in _GROUP.finditer(text):
        events += _parse_list(text[position : group.start()].strip(", "), "")
        events += _parse_list(group[1].strip(), group[2] or "")
        position = group.end()
    return events + _parse_list(text[position:].strip(", "), "")
