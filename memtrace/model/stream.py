"""What a run yields, live or from a file: one `Info`, and then a stream of `Batch` objects."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from memtrace.model.errors import MemtraceError
from memtrace.model.fields import sampled_inputs
from memtrace.model.machine.caches import Caches
from memtrace.model.machine.topology import Topology
from memtrace.model.perf.attr import Attr
from memtrace.model.perf.records import Record
from memtrace.model.program.allocations import Allocations
from memtrace.model.samples import Mask, Samples
from memtrace.model.sources import Source


@dataclass(frozen=True)
class Event:
    """A perf event that is sampled. Samples of different events are never added together."""

    name: str  # unique in its run; the `event` column holds its label
    weight_unit: str | None  # "cycles" or "ns"; None where no weight was sampled
    attr: Attr


@dataclass
class Info:
    """The description of a run, which is available before its first sample."""

    source: Source
    events: list[Event]
    fields: frozenset[str]  # the sampled fields (those with no inputs) that rows can have
    missing: dict[str, str] = field(default_factory=dict)  # why a requested field is absent
    topology: Topology = field(default_factory=Topology)
    build_ids: dict[str, bytes] = field(default_factory=dict)  # of a file's binaries, by path
    why_empty: str | None = None  # why there were no samples, if the run found out
    is_filtered: bool = False  # whether a filter dropped some of the target's own samples
    allocations: Allocations | None = None  # for a run that tracks them, or a file that has them
    caches: Caches = field(default_factory=Caches)  # of the sampled machine, for recordings
    # Gives the samples in each kernel function, after the last batch. It is None where the target's
    # time in the kernel cannot be told, and `Accounting.in_kernel` then means nothing.
    kernel_functions: Callable[[], dict[str, int]] | None = None

    def withdraw(self, names: frozenset[str], reason: str) -> None:
        """Record that some sampled fields have turned out to be unavailable."""
        self.fields -= names
        self.missing |= dict.fromkeys(names, reason)

    def why_not(self, name: str) -> str | None:
        """Why a field is N/A in every row, or None if it is available."""
        for absent in sorted(sampled_inputs([name], optional=False) - self.fields):
            return self.missing.get(absent, f"the {self.source.name} source does not give it")
        return None

    def require(self, names: Iterable[str]) -> None:
        """Reject a filter on unavailable fields, since it would drop every sample."""
        for name in names:
            if reason := self.why_not(name):
                raise MemtraceError(f"cannot filter by {name}: {reason}")


@dataclass
class Accounting:
    """The fate of every sample: seen = counted + filtered + not_memory + total_lost."""

    seen: int = 0
    counted: int = 0
    filtered: int = 0
    not_memory: int = 0
    # map_full: the counting map had no row free. ring_full: a perf buffer had no room.
    # missed: the event counted it but the kernel did not run the program.
    # unprocessed: it was still queued shortly after SIGTERM.
    lost: dict[str, int] = field(default_factory=lambda: {"map_full": 0})
    # These are reported too, but are not terms of the equation.
    throttled: int = 0  # times that the kernel paused an event for sampling too fast
    lost_records: int = 0  # mmap, comm and task records
    lost_stacks: int = 0  # counted samples whose call stack is N/A
    deferred: int = 0  # timer samples that BPF passed to Python to finish
    in_kernel: int = 0  # the part of `not_memory` that is timer samples of kernel code
    undecodable: int = 0  # the part that is timer samples of 32-bit or unreadable code
    time_enabled: int = 0  # nanoseconds for which hardware events were enabled, or 0 if unknown
    time_running: int = 0  # the part of that time for which they were on the PMU, on average
    # The CPU time that some of those counts stand for, which counts alone do not tell once the
    # timer's rate has been lowered. They are 0 for other sources, and in recordings before 0.3.0.
    cpu_ns: int = 0  # of the samples that were seen and not lost
    filtered_ns: int = 0  # of those that BPF filtered
    not_memory_ns: int = 0
    in_kernel_ns: int = 0
    undecodable_ns: int = 0
    squared_periods: int = 0  # summed over the samples of `cpu_ns - filtered_ns`, in square µs

    @property
    def effective_period(self) -> float:
        """The constant period that would have sampled the target as precisely, or 0 if unknown.

        Samples of unequal periods tell less than as many equal ones (Kish's effective sample size).
        """
        return self.squared_periods * 10**6 / max(self.cpu_ns - self.filtered_ns, 1)

    @property
    def multiplexed_share(self) -> float | None:
        """The share of the time that was sampled, or None if the PMU was not multiplexed."""
        # A hybrid CPU's events are read one after another, so their times never quite agree.
        if self.time_running < 0.99 * self.time_enabled:
            return self.time_running / self.time_enabled
        return None

    @property
    def total_lost(self) -> int:
        """Samples lost for any reason."""
        return sum(self.lost.values())

    def set_period(self, period: int) -> None:
        """Fill in the times, for timer samples that were all taken `period` nanoseconds apart."""
        self.cpu_ns = (self.seen - self.total_lost) * period
        self.filtered_ns, self.not_memory_ns = self.filtered * period, self.not_memory * period
        self.in_kernel_ns, self.undecodable_ns = self.in_kernel * period, self.undecodable * period
        self.squared_periods = (self.cpu_ns - self.filtered_ns) * period // 10**6

    def add(self, other: "Accounting") -> None:
        """Add the counts of `other` in place."""
        for name in (f.name for f in fields(self) if f.name != "lost"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        for reason, count in other.lost.items():
            self.lost[reason] = self.lost.get(reason, 0) + count

    def subtract(self, other: "Accounting") -> None:
        """Subtract the counts of `other` in place."""
        self.add(other.part(-1, 1))

    def part(self, numerator: int, denominator: int) -> "Accounting":
        """A fraction of each count, rounded down so that the equation still holds."""
        names = (f.name for f in fields(self) if f.name != "lost")
        counts: dict[str, Any] = {n: getattr(self, n) * numerator // denominator for n in names}
        lost = {reason: count * numerator // denominator for reason, count in self.lost.items()}
        part = Accounting(**counts, lost=lost)
        if denominator > 1:
            part.seen = part.counted + part.filtered + part.not_memory + part.total_lost
        return part

    def as_json(self) -> dict[str, Any]:
        """The `accounting` object of --json. It omits the counts that not every run has."""
        omitted = ("in_kernel", "undecodable", "_ns", "squared_periods")
        counts = {name: count for name, count in vars(self).items() if not name.endswith(omitted)}
        return counts | {"lost": dict(self.lost)}


class TimedCounts(NamedTuple):
    """Samples of which a recording stores only the number, and the period in which they fell."""

    begin: int
    end: int
    counts: Accounting


@dataclass
class Batch:
    """Some samples, with the sideband records that are needed to symbolize them.

    Records are in time order, and may be newer than the samples. The accountings of all batches add
    up to the run's, and the `samples` measures of all rows add up to its `counted`.
    """

    samples: Samples = field(default_factory=Samples.empty)
    records: list[Record] = field(default_factory=list)
    accounting: Accounting = field(default_factory=Accounting)
    ends_interval: bool = False  # true for the last batch of each interval asked for
    time: int = 0  # no later batch has a sample from before this; 0 if that is not known
    span: tuple[int, int] = (0, 0)  # live: the times of the previous drain and of this one
    # From a file: those parts of `accounting` whose time is known, and the number of empty
    # intervals that are left out after this batch.
    timed_counts: list[TimedCounts] = field(default_factory=list)
    skipped_intervals: int = 0

    @property
    def size(self) -> int:
        """The number of rows and records, by which queues and buffers are bounded."""
        return len(self.samples) + len(self.records)

    @classmethod
    def merge(cls, batches: list["Batch"]) -> "Batch":
        """Join consecutive batches, so that the fixed cost of symbolization is paid once."""
        if len(batches) == 1:
            return batches[0]
        drained = [batch for batch in batches if batch.time] or batches
        merged = cls(
            Samples.concatenate([batch.samples for batch in batches]),
            [record for batch in batches for record in batch.records],
            ends_interval=any(batch.ends_interval for batch in batches),
            time=drained[-1].time,
            span=(drained[0].span[0], drained[-1].span[1]),
        )
        for batch in batches:
            merged.accounting.add(batch.accounting)
        return merged

    def keep(self, rows: Mask) -> None:
        """Keep only `rows`, and account for the other samples as filtered."""
        dropped = int(self.samples["samples"][~rows].sum())
        self.samples = self.samples.take(rows)
        self.accounting.counted -= dropped
        self.accounting.filtered += dropped
