"""The planner of the watchpoint source: hardware data breakpoints, -e mem:ADDR[/LEN][:w|rw]."""

import re

from memtrace.model.errors import UsageError
from memtrace.model.perf.attr import TYPE_BREAKPOINT, Attr
from memtrace.model.sources import Source
from memtrace.model.stream import Event
from memtrace.sources.plan import Plan, Sampling, Trigger
from memtrace.sources.software import counting_attr

_SYNTAX = re.compile(r"mem:(0x[0-9a-f]{1,16}|[0-9]{1,19})(?:/([0-9]{1,4}))?(?::(\w+))?", re.I)
_BREAKPOINT_TYPES = {"w": 2, "rw": 3, "wr": 3}


def _parse(text: str, sampling: Sampling) -> Attr:
    """Turn one mem:... event into a breakpoint attr. The length defaults to 4, if it is aligned."""
    match = _SYNTAX.fullmatch(text)
    if not match:
        raise UsageError(f"bad watchpoint {text!r}; spell it mem:0xADDRESS[/LENGTH][:w|rw]")
    address = int(match[1], 16 if "x" in match[1].lower() else 10)
    length = int(match[2] or next(size for size in (4, 2, 1) if address % size == 0))
    access = match[3] or ("rw" if "load" in sampling.ops else "w")
    if length not in (1, 2, 4, 8) or address % length:
        raise UsageError(f"{text}: the length must be 1, 2, 4 or 8, and divide the address")
    if access not in _BREAKPOINT_TYPES or "store" not in sampling.ops:
        raise UsageError(f"{text}: a watchpoint sees stores (:w), or loads and stores (:rw)")
    if access != "w" and "load" not in sampling.ops:
        raise UsageError(f"{text} sees loads too; with -t store, end it in :w")
    return Attr(TYPE_BREAKPOINT, bp_type=_BREAKPOINT_TYPES[access], config1=address, config2=length)


def plan(source: Source, sampling: Sampling, wanted: frozenset[str]) -> Plan:
    """Plan one event for each watchpoint in the comma-separated list."""
    names = dict.fromkeys(name.strip() for name in sampling.event.split(","))
    events = [
        Event(name, None, counting_attr(_parse(name, sampling), sampling, wanted)) for name in names
    ]
    triggers = [Trigger(event.attr, index) for index, event in enumerate(events)]
    return Plan(source, events, triggers, source.gives, samples_all=sampling.samples_every_event)
