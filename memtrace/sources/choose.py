"""Selects the source that -e asks for, or the best one that works, and returns its plan."""

import errno
from dataclasses import replace

from memtrace.kernel.perf.perf_event import max_sample_rate
from memtrace.model.errors import MemtraceError, UsageError, unknown_name
from memtrace.model.perf.attr import Attr, Flag
from memtrace.model.resolver import function_at
from memtrace.model.sources import SOURCES, Source, event_choices
from memtrace.sources import trial
from memtrace.sources.plan import Plan, Sampling, SourceUnavailable


class _PmuUnusable(SourceUnavailable):
    """sysfs lists the PMU, but its events do not work. `auto` warns when it skips such a source."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"{reason}; use -e timer or faults")
        self.reason = reason


def _candidates(sampling: Sampling) -> list[Source]:
    """The sources that -e and --ldlat allow, in order of preference."""
    event = sampling.event
    if event == "auto":
        sources = [source for source in SOURCES.values() if source.is_automatic]
    else:
        sources = [source for source in SOURCES.values() if source.is_selected_by(event)]
    if not sources:
        raise UsageError(unknown_name("source", event, event_choices()))
    if sampling.ldlat is not None:
        sources = [source for source in sources if source.uses_pmu]
    if not sources:
        raise UsageError("--ldlat is for -e hardware; elsewhere use --filter 'weight > N'")
    return sources


def _checked_by_trial(plan: Plan, is_automatic: bool) -> Plan:
    """Raise unless the plan's PMU events work here. They may need to be opened on each CPU."""
    names = ", ".join(event.name for event in plan.events)
    if error := trial.open_error(plan.triggers, plan.per_cpu):
        # IBS events can follow a thread only from Linux 6.2.
        if error.errno == errno.EINVAL and not trial.open_error(plan.triggers, per_cpu=True):
            return replace(plan, per_cpu=True)
        raise _PmuUnusable(f"the kernel refuses {names} ({error.strerror})")
    if is_automatic and trial.samples_lack_addresses(plan.triggers):
        raise _PmuUnusable(
            f"the samples of {names} carry no data address, as in some virtual machines"
        )
    return plan


def _within_rate_limit(plan: Plan) -> Plan:
    """Lower a default frequency that exceeds kernel.perf_event_max_sample_rate, with a warning."""
    limit = max_sample_rate()
    # An event at the limit itself would be throttled. An odd rate avoids lockstep with the tick.
    rate = (limit * 3 // 4) | 1

    def lowered(attr: Attr) -> Attr:
        if attr.flags & Flag.FREQ and attr.sample_period > limit:
            return replace(attr, sample_period=rate)
        return attr

    triggers = [replace(trigger, attr=lowered(trigger.attr)) for trigger in plan.triggers]
    if triggers == plan.triggers:
        return plan
    events = [replace(event, attr=lowered(event.attr)) for event in plan.events]
    note = (
        f"the rate was lowered to {rate:,} samples a second, as the sysctl "
        f"kernel.perf_event_max_sample_rate is {limit:,}; raise it to sample faster"
    )
    return replace(plan, events=events, triggers=triggers, notes=(*plan.notes, note))


def make_plan(sampling: Sampling, wanted: frozenset[str]) -> Plan:
    """Plan the source that `sampling` names or, for auto, the first one that works.

    `wanted` holds the sampled fields that the run needs.
    """
    if sampling.freq and sampling.freq > max_sample_rate():
        raise MemtraceError(
            f"--freq {sampling.freq} is over this kernel's limit of {max_sample_rate()}; lower "
            "it, or raise the sysctl kernel.perf_event_max_sample_rate"
        )
    failures: list[SourceUnavailable] = []
    for source in _candidates(sampling):
        try:
            plan = _within_rate_limit(function_at(source.planner)(source, sampling, wanted))
            notes = [
                f"{failure.reason}, so the source is {source.name}; `memtrace doctor` says more"
                for failure in failures
                if isinstance(failure, _PmuUnusable)
            ]
            plan = replace(plan, notes=(*notes, *plan.notes))
            return _checked_by_trial(plan, sampling.event == "auto") if source.uses_pmu else plan
        except SourceUnavailable as error:
            failures.append(error)
    raise failures[0]
