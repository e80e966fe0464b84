"""The planner of the timer source: from the sampling options to a cpu-clock event."""

import functools
from dataclasses import replace

from memtrace.model.errors import UsageError
from memtrace.model.perf.attr import SW_CPU_CLOCK, TYPE_SOFTWARE, Attr, Flag
from memtrace.model.sources import Source
from memtrace.model.stream import Event
from memtrace.sources.plan import Plan, Sampling, Trigger
from memtrace.timer import deferred, recipe
from memtrace.timer.architecture import this_architecture
from memtrace.timer.waiting.code import PLACE_BITS

_SHORTEST_NS = 10_000  # The kernel rounds a shorter period up to this, but reports the original.
# The kernel does not throttle these interrupts by the time that they take. One costs about 8 µs in
# a guest, so at the shortest period a CPU can handle them back to back and run nothing else.
_FASTEST_HZ = 10_007


def _limit_rate(sampling: Sampling) -> Sampling:
    if sampling.freq:
        return replace(sampling, freq=min(sampling.freq, _FASTEST_HZ))
    return replace(sampling, period=max(sampling.period or 0, 10**9 // _FASTEST_HZ))


def plan(source: Source, sampling: Sampling, wanted: frozenset[str]) -> Plan:
    """Plan the event. Kernel time is sampled too, so that `seen` accounts for all CPU time."""
    architecture = this_architecture()
    if not sampling.user:
        raise UsageError("the timer finds accesses in user code only; drop --all-kernel")
    has_default_rate = not (sampling.freq or sampling.period)
    if has_default_rate:
        sampling = replace(sampling, freq=sampling.timer_hz)
    if (10**9 // sampling.freq if sampling.freq else sampling.period or 0) < _SHORTEST_NS:
        raise UsageError(
            f"the timer's period is in nanoseconds, and at least {_SHORTEST_NS}; "
            f"try --freq {Sampling.timer_hz}, or -e faults to sample by count"
        )
    safe = _limit_rate(sampling)
    rate_note = f"the timer runs at {_FASTEST_HZ:,} Hz, as a higher rate can lock a CPU up"
    attr = Attr(
        TYPE_SOFTWARE,
        config=SW_CPU_CLOCK,
        sample_period=safe.freq or safe.period or 0,
        flags=sampling.exclusions | Flag.EXCLUDE_IDLE | (Flag.FREQ if safe.freq else 0),
    )
    defines: dict[str, int | str] = {f"REG_{r.name}": r.value for r in architecture.registers}
    return Plan(
        source,
        [Event(source.name, "ns" if "local_weight" in wanted else None, attr)],
        [Trigger(attr, event=0)],
        source.gives,
        defines=defines | {"PLACE_BITS": PLACE_BITS, **recipe.DEFINES},
        # A per-thread timer starts a new period in each thread, and misses short-lived threads.
        per_cpu=True,
        per_second=safe.freq or 10**9 // attr.sample_period + 1,
        timer_period=10**9 // safe.freq if safe.freq else attr.sample_period,
        has_default_rate=has_default_rate,
        filters_ops=True,
        structs=(recipe.STEP, recipe.RECIPE, recipe.SLOT, deferred.PAGE, deferred.SNAPSHOT),
        side_channel=functools.partial(deferred.DeferredSamples, architecture, wanted),
        notes=() if safe == sampling else (rate_note,),
    )
