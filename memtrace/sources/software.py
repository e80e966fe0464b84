"""The default planner, for events that the kernel counts in software, such as page faults."""

from dataclasses import replace

from memtrace.model.errors import UsageError
from memtrace.model.fields import sample_type
from memtrace.model.perf.attr import Attr, Flag
from memtrace.model.sources import PAGE_FIELDS, Source
from memtrace.model.stream import Event
from memtrace.sources.plan import Plan, Sampling, Trigger


def counting_attr(attr: Attr, sampling: Sampling, wanted: frozenset[str]) -> Attr:
    """Configure `attr` to sample every occurrence, or at the rate that -c or --freq gives."""
    # PERF_SAMPLE_PERIOD is left out: with it, a software event ignores sample_period.
    return replace(
        attr,
        sample_period=sampling.freq or sampling.period or 1,
        sample_type=sample_type(wanted & (PAGE_FIELDS | {"addr"})),
        flags=sampling.exclusions | (Flag.FREQ if sampling.freq else 0),
    )


def plan(source: Source, sampling: Sampling, wanted: frozenset[str]) -> Plan:
    """Open all the attrs in the source's table entry, and report them as one event."""
    distinguishes_ops = "data_src" in source.fields
    if len(sampling.ops) == 1 and not distinguishes_ops:
        raise UsageError(
            f"the {source.name} source does not tell a load from a store; drop -t, or use -e timer"
        )
    attrs = [counting_attr(attr, sampling, wanted) for attr in source.attrs]
    unit = "ns" if "local_weight" in wanted & source.gives else None
    return Plan(
        source,
        [Event(source.name, unit, attrs[0])],
        [Trigger(attr, event=0) for attr in attrs],
        source.gives,
        samples_all=sampling.samples_every_event,
        period=sampling.period,
        filters_ops=distinguishes_ops,
    )
