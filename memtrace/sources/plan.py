"""The input and the output of every planner: Sampling and Plan."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from memtrace.model.errors import MemtraceError
from memtrace.model.perf.attr import Attr, Flag
from memtrace.model.samples import Samples
from memtrace.model.sources import Source
from memtrace.model.stream import Event
from memtrace.model.structs import Struct, Structs

if TYPE_CHECKING:
    from memtrace.kernel.bpf.bcc import Module
    from memtrace.kernel.perf.ring import Rings


class SourceUnavailable(MemtraceError):
    """A source cannot be used on this machine. The message says why, and what to do instead."""


@dataclass(frozen=True)
class Sampling:
    """The options that say what to sample and how often."""

    event: str = "auto"
    ops: frozenset[str] = frozenset({"load", "store"})
    ldlat: int | None = None
    period: int | None = None
    freq: int | None = None
    user: bool = True
    kernel: bool = True
    timer_hz: int = 997  # the timer's default; not a multiple of the tick, to avoid lockstep
    allocations: int | None = None  # the smallest block to track; None without --allocations

    @property
    def samples_every_event(self) -> bool:
        """Whether the options leave a software event sampling every occurrence."""
        return not self.freq and self.period in (None, 1)

    @property
    def exclusions(self) -> int:
        """The attr flags for --all-user and --all-kernel."""
        return (0 if self.user else Flag.EXCLUDE_USER) | (0 if self.kernel else Flag.EXCLUDE_KERNEL)


@dataclass(frozen=True)
class Trigger:
    """A perf event to open on each thread or CPU, and the BPF function to attach to it.

    The capture adds the `disabled` and `inherit` flags.
    """

    attr: Attr
    event: int | None  # its index in Plan.events, or None if it runs `helper` instead
    cpus: frozenset[int] | None = None  # the CPUs that have its PMU, or None for all
    leader: Attr | None = None  # a counting event that must lead its group
    helper: str = ""  # a function in the source's C file

    @property
    def function(self) -> str:
        """The name of the BPF function to attach."""
        return self.helper or f"on_event_{self.event}"


class SideChannel(Protocol):
    """Completes in Python the samples that a source's BPF code could not complete.

    The BPF code submits them to the perf buffer named `deferred`.
    """

    def read(self) -> None:
        """Consume the pending messages. The collector calls this often."""

    def take(self) -> tuple[Structs, int]:
        """Return the `struct sample`s completed since the last call, and how many had no access."""

    def complete(self, samples: Samples) -> None:
        """Fill in the fields that only Python can provide, for all samples of a batch."""


@dataclass(frozen=True)
class Plan:
    """Everything that a capture needs to know to sample from one source."""

    source: Source
    events: list[Event]
    triggers: list[Trigger]
    fields: frozenset[str]  # the sampled fields that the source provides
    missing: dict[str, str] = field(default_factory=dict)  # why other fields are unavailable
    defines: dict[str, int | str] = field(default_factory=dict)  # for the source's C file
    per_cpu: bool = False  # Events are opened on CPUs, and BPF selects the target's samples.
    samples_all: bool = False  # Every occurrence is sampled, so the counters can verify `seen`.
    per_second: int | None = None  # the most samples that one CPU can take, if that is known
    timer_period: int = 0  # the nanoseconds between two samples of a timer
    has_default_rate: bool = False  # The user chose no rate, so a long run may lower it.
    period: int | None = None  # the occurrences that each sample stands for, if that is exact
    filters_ops: bool = False  # -t is applied as a filter on data_src, not by the choice of event
    structs: tuple[Struct, ...] = ()  # the structs that its C file shares with Python
    files: tuple[str, ...] = ()  # further files of bpf/ to compile
    needs: tuple[str, ...] = ()  # fields that its C file uses, whatever the report asks for
    side_channel: "Callable[[Module, Rings], SideChannel] | None" = None
    notes: tuple[str, ...] = ()  # warnings for the user
