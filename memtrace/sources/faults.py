"""Page faults, sampled when they have been handled, so that the new page is known."""

from memtrace.model.attr import (
    SW_MAJOR_FAULTS,
    SW_MINOR_FAULTS,
    SW_PAGE_FAULTS,
    TYPE_SOFTWARE,
    Attr,
)
from memtrace.model.errors import UsageError
from memtrace.model.stream import Event
from memtrace.sources.plan import PAGE_FIELDS, TASK_FIELDS, Plan, Probe, Sampling
from memtrace.sources.software import counting_attr


def plan(sampling: Sampling, wanted: frozenset[str]) -> Plan:
    """Minor and major faults as one event; for a duration, the start of each fault too."""
    if len(sampling.ops) == 1:
        raise UsageError("a fault does not tell a load from a store; drop -t, or use -e timer")
    ends = [
        Probe(counting_attr(Attr(TYPE_SOFTWARE, config=config), sampling, wanted), event=0)
        for config in (SW_MINOR_FAULTS, SW_MAJOR_FAULTS)
    ]
    start = Attr(TYPE_SOFTWARE, config=SW_PAGE_FAULTS, sample_period=1, flags=sampling.exclusions)
    timed = "local_weight" in wanted
    return Plan(
        "faults",
        [Event("faults", "ns" if timed else None, ends[0].attr)],
        [Probe(start, event=None), *ends] if timed else ends,
        TASK_FIELDS | PAGE_FIELDS | {"addr", "local_weight"},
        samples_all=sampling.takes_every_one,
    )
