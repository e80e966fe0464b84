"""The timer: a cpu-clock event, whose samples get their address from the interrupted code."""

import os
import platform

from memtrace.model.attr import SW_CPU_CLOCK, TYPE_SOFTWARE, Attr, Flag
from memtrace.model.errors import UsageError
from memtrace.model.stream import Event
from memtrace.sources import recipe
from memtrace.sources.plan import PAGE_FIELDS, TASK_FIELDS, Plan, Probe, Sampling, Unavailable

DEFAULT_HZ = 997  # no multiple of the tick, so that the two do not run in lockstep
_SHORTEST_NS = 10_000  # the kernel waits at least this long, but reports the period asked for


def plan(sampling: Sampling, wanted: frozenset[str]) -> Plan:
    """One event. Time in the kernel is sampled too, so that `seen` is all of the CPU time."""
    if platform.machine() != "x86_64":
        raise Unavailable(
            f"the timer decodes x86-64 code only, and this is {platform.machine()}; use -e faults"
        )
    if not sampling.user:
        raise UsageError("the timer finds accesses in user code only; drop --all-kernel")
    freq = sampling.freq or (0 if sampling.period else DEFAULT_HZ)
    if (10**9 // freq if freq else sampling.period or 0) < _SHORTEST_NS:
        raise UsageError(
            f"the timer's period is in nanoseconds, and at least {_SHORTEST_NS}; "
            f"try --freq {DEFAULT_HZ}, or -e faults to sample by count"
        )
    attr = Attr(
        TYPE_SOFTWARE,
        config=SW_CPU_CLOCK,
        sample_period=freq or sampling.period or 0,
        flags=sampling.exclusions | Flag.EXCLUDE_IDLE | (Flag.FREQ if freq else 0),
    )
    return Plan(
        "timer",
        [Event("timer", "ns" if "local_weight" in wanted else None, attr)],
        [Probe(attr, event=0)],
        TASK_FIELDS | PAGE_FIELDS | {"addr", "data_src", "local_weight", "attribution_code"},
        defines={"OWN_PID": os.getpid(), **recipe.DEFINES},
        filters_ops=True,
    )
