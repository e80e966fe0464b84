"""What faults and watchpoints share: both are events that the kernel counts in software."""

from dataclasses import replace

from memtrace.model.attr import Attr, Flag
from memtrace.model.fields import sample_type
from memtrace.sources.plan import PAGE_FIELDS, Sampling


def counting_attr(attr: Attr, sampling: Sampling, wanted: frozenset[str]) -> Attr:
    """Make `attr` sample every occurrence, or as -c or --freq say."""
    # PERIOD stays out of sample_type: with it, the kernel ignores sample_period.
    return replace(
        attr,
        sample_period=sampling.freq or sampling.period or 1,
        sample_type=sample_type(wanted & (PAGE_FIELDS | {"addr"})),
        flags=sampling.exclusions | (Flag.FREQ if sampling.freq else 0),
    )
