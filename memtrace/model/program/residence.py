"""Snapshots of /proc/PID/smaps and the huge page settings, as plain data for the analyses."""

from dataclasses import dataclass, field

THP = "/sys/kernel/mm/transparent_hugepage"
MAX_SNAPSHOTS = 32  # snapshots per process; at the cap, every second one is dropped


@dataclass(frozen=True)
class SmapsEntry:
    """One mapping, as smaps describes it. Sizes are in bytes and include hugetlb pages."""

    start: int
    end: int
    resident: int
    huge: int  # the part of `resident` that is mapped by huge pages
    # VmFlags: hg for MADV_HUGEPAGE, nh for MADV_NOHUGEPAGE, sh for shared, nr for MAP_NORESERVE.
    flags: frozenset[str]
    is_anonymous: bool
    malloc_end: int = 0  # glibc's malloc is known to own the range from `start` to this address
    pss: int = 0  # proportional set size: each page is divided among the processes that map it
    shared_file: tuple[bytes, ...] | None = None  # identifies a shared object across processes


@dataclass(frozen=True)
class SmapsSnapshot:
    """A process's resident mappings at one moment."""

    time: int  # on the same clock as the samples
    areas: list[SmapsEntry]  # in address order
    opted_out: bool = False  # PR_SET_THP_DISABLE is in effect


@dataclass(frozen=True)
class HugePageSettings:
    """The transparent huge page (THP) settings in sysfs, and the size of the hugetlb pool."""

    size: int = 2 << 20
    mode: str | None = None  # always, madvise or never, for that size; None without THP
    shmem_mode: str | None = None
    smaller_sizes: tuple[int, ...] = ()  # the multi-size THP sizes that are enabled
    mode_file: str = f"{THP}/enabled"  # the sysfs file that determines `mode`
    pool: int = 0  # vm.nr_hugepages


@dataclass
class SmapsHistory:
    """The snapshots that were taken during a run, while the processes were still alive."""

    settings: HugePageSettings
    readings: dict[int, list[SmapsSnapshot]] = field(default_factory=dict)  # by pid, oldest first
    obstacle: str = "it was gone before its smaps could be read"  # why a process has no snapshot

    def add(self, pid: int, reading: SmapsSnapshot) -> None:
        """Append a snapshot. That of an exited process is empty, and is ignored."""
        if not reading.areas:
            return
        snapshots = self.readings.setdefault(pid, [])
        if len(snapshots) >= MAX_SNAPSHOTS:
            del snapshots[1::2]
        snapshots.append(reading)
