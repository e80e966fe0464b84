"""The request that starts a run: a `Target` says whose samples, and a `Query` which fields."""

from dataclasses import dataclass, field

from memtrace.model.filter import Filter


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
    ordered: bool = False  # with `per_sample`: deliver the rows in time order
    recording: bool = False  # with `per_sample`: keep every record, and gather build ids
    interval: float | None = None  # seconds between batches marked `ends_interval`
    places: bool = False  # show code that has no symbol as a file and offset, instead of N/A
    probe: bool = False  # estimate the wait for memory, if the source or the file has probes

    @property
    def all_fields(self) -> tuple[str, ...]:
        """`fields`, and also the weight if that is to be summed."""
        return (*self.fields, "local_weight") if self.weight else self.fields
