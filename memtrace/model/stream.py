"""What a live capture and a file both yield: a description, then batches."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from memtrace.model.allocations import Allocations
from memtrace.model.attr import Attr
from memtrace.model.caches import Caches
from memtrace.model.errors import MemtraceError
from memtrace.model.fields import sampled_inputs
from memtrace.model.records import Record
from memtrace.model.samples import Mask, Samples
from memtrace.model.sources import Source
from memtrace.model.topology import Topology


@dataclass(frozen=True)
class Event:
    """Something sampled. The samples of different events are never added together."""

    name: str  # unique in its run; the `event` column holds its label
    weight_unit: str | None  # "cycles" or "ns"; None where no weight was sampled
    attr: Attr


@dataclass
class Info:
    """What is known of a run before its first sample."""

    source: Source
    events: list[Event]
    fields: frozenset[str]  # the sampled fields (those with no inputs) that rows can have
    missing: dict[str, str] = field(default_factory=dict)  # why a wanted one is not among them
    topology: Topology = field(default_factory=Topology)
    build_ids: dict[str, bytes] = field(default_factory=dict)  # of a file's binaries, by path
    why_empty: str | None = None  # why there was no sample, if the course of the run tells
    is_filtered: bool = False  # whether a filter has taken out some of the target's own samples
    allocations: Allocations | None = None  # for a run that tracks them, or a file that has them
    caches: Caches = field(default_factory=Caches)  # of the sampled machine, for recordings

    def withdraw(self, names: frozenset[str], reason: str) -> None:
        """Note that some sampled fields cannot be had after all."""
        self.fields -= names
        self.missing |= dict.fromkeys(names, reason)

    def why_not(self, name: str) -> str | None:
        """Why a field is N/A in every row; None if it need not be."""
        for lacking in sorted(sampled_inputs([name], optional=False) - self.fields):
            return self.missing.get(lacking, f"the {self.source.name} source does not give it")
        return None

    def require(self, names: Iterable[str]) -> None:
        """Refuse a filter on fields that are always N/A: it would keep nothing."""
        for name in names:
            if reason := self.why_not(name):
                raise MemtraceError(f"cannot filter by {name}: {reason}")


@dataclass
class Accounting:
    """Where every sample went: seen = counted + filtered + not_memory + all of lost."""

    seen: int = 0
    counted: int = 0
    filtered: int = 0
    not_memory: int = 0
    # map_full: the counting map had no row free. ring_full: a perf buffer had no room.
    # missed: the event counted it but the kernel did not run the program.
    lost: dict[str, int] = field(default_factory=lambda: {"map_full": 0})
    # Beside the identity:
    throttled: int = 0  # times that the kernel paused an event for sampling too fast
    lost_records: int = 0  # mmap, comm and task records
    lost_stacks: int = 0  # counted samples whose call stack is N/A
    deferred: int = 0  # timer samples that were settled in Python, not in the kernel
    time_enabled: int = 0  # ns that hardware events were to sample; 0 if that is not known
    time_running: int = 0  # how much of that they were on the PMU, on average

    @property
    def multiplexed_share(self) -> float | None:
        """The share of the time that was sampled; None unless the events had to share the PMU."""
        # A hybrid CPU's events are read one after another, so their times never quite agree.
        if self.time_running < 0.99 * self.time_enabled:
            return self.time_running / self.time_enabled
        return None

    @property
    def total_lost(self) -> int:
        """Samples lost for any reason."""
        return sum(self.lost.values())

    def add(self, other: "Accounting") -> None:
        """Take in the counts of `other`."""
        for name in (f.name for f in fields(self) if f.name != "lost"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        for reason, count in other.lost.items():
            self.lost[reason] = self.lost.get(reason, 0) + count

    def subtract(self, other: "Accounting") -> None:
        """Give up the counts of `other`."""
        self.add(other.part(-1, 1))

    def part(self, numerator: int, denominator: int) -> "Accounting":
        """A fraction of each count, rounded down so that the identity still holds."""
        names = (f.name for f in fields(self) if f.name != "lost")
        counts: dict[str, Any] = {n: getattr(self, n) * numerator // denominator for n in names}
        lost = {reason: count * numerator // denominator for reason, count in self.lost.items()}
        part = Accounting(**counts, lost=lost)
        if denominator > 1:
            part.seen = part.counted + part.filtered + part.not_memory + part.total_lost
        return part

    def as_json(self) -> dict[str, Any]:
        """The `accounting` object of --json."""
        return {**vars(self), "lost": dict(self.lost)}


class TimedCounts(NamedTuple):
    """Samples that a file only counts, and the times between which they were taken."""

    begin: int
    end: int
    counts: Accounting


@dataclass
class Batch:
    """Some samples, after the records needed to name them.

    Records are in time order, and may run ahead of the samples. The batches' accountings add
    up to the run's, and the `samples` of all rows add up to its `counted`.
    """

    samples: Samples = field(default_factory=Samples.empty)
    records: list[Record] = field(default_factory=list)
    accounting: Accounting = field(default_factory=Accounting)
    ends_interval: bool = False  # true for the last batch of each interval asked for
    time: int = 0  # no later batch has a sample from before this; 0 if that is not known
    span: tuple[int, int] = (0, 0)  # live: from the drain before to this one, in samples' time
    # From a file: those parts of `accounting` whose time is known, and the number of empty
    # intervals that are left out after this batch.
    timed_counts: list[TimedCounts] = field(default_factory=list)
    skipped_intervals: int = 0

    def keep(self, rows: Mask) -> None:
        """Drop the other rows, and count their samples as filtered."""
        dropped = int(self.samples["samples"][~rows].sum())
        self.samples = self.samples.take(rows)
        self.accounting.counted -= dropped
        self.accounting.filtered += dropped
