"""The header lines and warnings that all reports share: what a sample means, and what was lost."""

import textwrap

from memtrace.analysis.result import EventRows
from memtrace.model.stream import Accounting, Info
from memtrace.model.text import printable
from memtrace.model.units import format_duration, format_size
from memtrace.render.values import weight_text

_LOSS_REMEDIES = {
    "map_full": "raise --map-entries, or count by fewer keys",
    "ring_full": "raise --ring-size, or sample less with -c or --freq",
    "missed": "the kernel skips samples while another BPF program or map call runs on their CPU",
    "unprocessed": "they were still queued after SIGTERM; sample less, or stop with Ctrl-C",
}


def comment(text: str, width: int | None) -> list[str]:
    """Escape and wrap `text` into lines that start with #."""
    wrapped = textwrap.wrap(printable(text), max((width or 100) - 2, 20), break_on_hyphens=False)
    return [f"# {line}" for line in wrapped]


def source_line(info: Info) -> str:
    """Name the source, and say what one of its samples means."""
    return f"Source: {info.source.name or 'another kind of event'}. {info.source.meaning}"


def event_line(info: Info, event: EventRows) -> str:
    """Give an event's totals, and say what its Overhead column is a share of."""
    line = f"Samples: {event.rows.total():,} of event '{event.event.name}'."
    if event.overhead_is_weight and not event.is_weighted:
        return f"{line} Overhead is by samples, as none has a weight."
    if not event.is_weighted and info.source.shares_of == "time":  # Its periods are in nanoseconds.
        amount = weight_text(event.rows.total("period"), "ns")
        return f"{line} Overhead is by {info.source.weight_meaning} ({amount} in all)."
    if not event.is_weighted:
        return f"{line} Overhead is by event count ({event.rows.total('period'):,} in all)."
    unit = event.event.weight_unit
    total = event.rows.total("weight")
    amount = weight_text(total, unit) if unit == "ns" else f"{total:,} {unit}"
    return f"{line} Overhead is by {info.source.weight_meaning} ({amount} in all)."


def accounting_line(counts: Accounting) -> str:
    """Account for every sample as an equation, followed by any throttling or other losses."""
    lost = ", ".join(f"{count:,} {reason}" for reason, count in counts.lost.items() if count)
    extras = {
        "times throttled": counts.throttled,
        "mmap or task records lost": counts.lost_records,
        "stacks lost": counts.lost_stacks,
    }
    line = (
        f"Seen {counts.seen:,} = {counts.counted:,} counted + {counts.filtered:,} filtered"
        f" + {counts.not_memory:,} not memory + {counts.total_lost:,} lost"
        + (f" ({lost})" if lost else "")
        + "".join(f"; {count:,} {what}" for what, count in extras.items() if count)
    )
    if counts.multiplexed_share is not None:
        line += f"; multiplexed: sampled {counts.multiplexed_share:.0%} of the time"
    return line


def allocation_lines(info: Info) -> list[str]:
    """Say what the uprobes on the allocator saw, what they missed and what they cost."""
    if not (stats := info.allocations):
        return []
    minimum = f" of {format_size(stats.min_size)} or more" if stats.min_size > 1 else ""
    cost = (
        f"Allocations: {stats.blocks:,} blocks{minimum} in {stats.calls:,} calls. The probes cost "
        f"the target an estimated {format_duration(stats.probe_ns)} of CPU time"
    )
    if stats.calls:
        cost += f" ({format_duration(stats.probe_ns / stats.calls)} a call)"
    if stats.held_ns:
        cost += f", and held it for {format_duration(stats.held_ns)} at fork, exec and dlopen"
    causes = ["stacks, globals and the allocator's own data"]
    if minimum:
        causes.append("smaller blocks")
    if stats.bytes_before_attach:
        causes.append(f"up to {format_size(stats.bytes_before_attach)} from before the attach")
    if stats.blocks_past_cap:
        size = format_size(stats.bytes_past_cap)
        causes.append(f"{stats.blocks_past_cap:,} blocks ({size}) past --max-blocks")
    if not stats.samples_with_address:
        return [f"{cost}."]
    share = stats.samples_without_block / stats.samples_with_address
    missed = f"{share:.1%} of the samples with an address are in no known block"
    return [f"{cost}.", f"{missed}: {'; '.join(causes)}."]


def loss_warnings(counts: Accounting) -> list[str]:
    """A warning for each kind of loss, with its remedy."""
    warnings = [
        f"{count:,} samples were lost ({reason})"
        + (f"; {_LOSS_REMEDIES[reason]}" if reason in _LOSS_REMEDIES else "")
        for reason, count in counts.lost.items()
        if count
    ]
    if counts.throttled:
        warnings.append(f"the kernel throttled sampling {counts.throttled:,} times; lower the rate")
    if counts.multiplexed_share is not None:
        warnings.append(
            f"the events were on the PMU only {counts.multiplexed_share:.0%} of the time "
            "(multiplexed), and the counts are not scaled up; stop other users of the PMU, such "
            "as perf, or sample fewer events"
        )
    if counts.lost_records:
        warnings.append(
            f"{counts.lost_records:,} mmap or task records were lost, so names may be missing or "
            "out of date; raise --ring-size"
        )
    return warnings


def why_no_samples(info: Info, counts: Accounting, is_file: bool) -> str:
    """The likely reason for an empty report."""
    if counts.filtered:
        return f"{counts.filtered:,} were seen, but none matched the target, -t and --filter"
    if counts.not_memory:
        return (
            f"all {counts.not_memory:,} fell in the kernel, in idle time or on other instructions"
        )
    if counts.total_lost:
        return "all were lost"
    if counts.time_enabled and not counts.time_running:
        return "the events never got a turn on the PMU"
    return "the file holds none" if is_file else info.why_empty or info.source.why_none
