"""The request that starts a run: a `Target` says whose samples, and a `Query` which fields."""

from dataclasses import dataclass, field, replace

from memtrace.model.filter import Filter

MAX_DELAY = 5.0  # seconds; see Query.delay_at
# The seconds of the target's CPU time after which the timer's rate halves, from 997 Hz down to 16.
HALVING_TIMES = (2.5, 5.0, 10.0, 20.0, 40.0, 80.0)
# Advice downsamples a whole run to its final rate, so runs that feed it lower the rate later.
LATE_HALVING_TIMES = (5.0, 10.0, 20.0, 40.0, 160.0, 640.0)


@dataclass(frozen=True)
class Target:
    """Which tasks to sample, and for how long. With nothing set, it is the whole system."""

    pids: tuple[int, ...] = ()  # with all their threads and descendants
    tids: tuple[int, ...] = ()
    comms: tuple[str, ...] = ()  # names of threads or of their processes
    cgroup: str | None = None  # including its descendants
    cpus: frozenset[int] = frozenset()
    system: bool = False
    command: tuple[str, ...] = ()
    as_root: bool = False  # do not run the command as the user who called sudo
    command_output_to_stderr: bool = False
    duration: float | None = None
    file: str | None = None  # a recording to read, which the other members then filter
    symfs: str | None = None

    @property
    def follows_command(self) -> bool:
        """Whether the command is the target. With another target, it only sets the duration."""
        others = (self.pids, self.tids, self.comms, self.cgroup, self.cpus, self.system)
        return bool(self.command) and not any(others)

    @property
    def drops_others(self) -> bool:
        """Whether other tasks are sampled too, and their samples then counted as filtered."""
        ids = self.file and (self.pids or self.tids)
        return bool(ids or self.comms or self.cgroup or self.cpus)

    @property
    def is_endless_and_system_wide(self) -> bool:
        """Whether nothing limits the run, either to some tasks or to some time."""
        limits = (self.pids, self.tids, self.comms, self.cgroup, self.cpus, self.command)
        return not (any(limits) or self.duration or self.file)

    def describe(self) -> str:
        """A short description for titles and status lines."""
        if self.follows_command:
            return self.command[0]
        lists = {"pid": self.pids, "thread": self.tids, "comm": self.comms}
        lists |= {"cgroup": (self.cgroup,) if self.cgroup else (), "CPU": tuple(sorted(self.cpus))}
        parts = [f"{what} {','.join(map(str, values))}" for what, values in lists.items() if values]
        return ", ".join([self.file, *parts] if self.file else parts) or "the whole system"


@dataclass(frozen=True)
class Query:
    """The rows and columns that a report needs."""

    fields: tuple[str, ...]  # every batch has these columns, which are N/A if unavailable
    filter: Filter = field(default_factory=Filter)
    weight: bool = False  # sum weights, where the source has them
    bucket: int = 0  # --bucket in bytes, or 0
    each: bool = False  # deliver a row per sample, instead of counting in the kernel
    ordered: bool = False  # with `each`: deliver the rows in time order
    recording: bool = False  # with `each`: keep every record, and gather build ids
    interval: float | None = None  # seconds between batches marked `ends_interval`
    places: bool = False  # show code that has no symbol as a file and offset, instead of N/A
    probe: bool = False  # estimate the wait for memory, if the source or the file has probes
    callers: bool = True  # A live run may take call stacks, for `app_sym` and `app_line`.
    runtime_debug_info: bool = True  # Read the DWARF of libc, CPython, the JVM and their like too.
    is_held: bool = False  # Sampling, and its duration, wait for `Run.begin` or the iteration.
    # The next two make a long live run cheaper. See `with_backoff`.
    max_delay: float = 0  # seconds to which drains, and intervals that are shorter, may stretch
    halve_at: tuple[float, ...] = ()  # such as HALVING_TIMES; ignored if the user chose the rate

    def with_backoff(self, halve_at: tuple[float, ...] = HALVING_TIMES) -> "Query":
        """The same query for a caller that does not show batches as they come.

        It must take shares from `period` or `weight`, since samples then stand for unequal times.
        """
        return replace(self, max_delay=MAX_DELAY, halve_at=halve_at)

    def delay_at(self, age: float) -> float:
        """How long samples may wait in a run that is `age` seconds old.

        A batch costs some milliseconds however small it is, so batches get rarer as a run goes on.
        They are frequent at first, so that a short program is examined before it exits.
        """
        return min(max(age - 1, 0) / 2, self.max_delay)

    @property
    def all_fields(self) -> tuple[str, ...]:
        """`fields`, and also the weight if that is to be summed."""
        return (*self.fields, "local_weight") if self.weight else self.fields
