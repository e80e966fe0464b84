"""The planner of the faults source, which samples page faults and can time them."""

from dataclasses import replace

from memtrace.model.perf.attr import SW_PAGE_FAULTS, TYPE_SOFTWARE, Attr
from memtrace.model.sources import Source
from memtrace.sources import software
from memtrace.sources.plan import Plan, Sampling, Trigger


def plan(source: Source, sampling: Sampling, wanted: frozenset[str]) -> Plan:
    """Sample each completed fault. If durations are wanted, a second event records each start."""
    completions = software.plan(source, sampling, wanted)
    if "local_weight" not in wanted:
        return completions
    attr = Attr(TYPE_SOFTWARE, config=SW_PAGE_FAULTS, sample_period=1, flags=sampling.exclusions)
    start = Trigger(attr, event=None, helper="on_fault_start")
    return replace(completions, triggers=[start, *completions.triggers], needs=("time",))
