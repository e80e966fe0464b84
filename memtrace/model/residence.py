"""What a running kernel says of a process's mappings and of transparent huge pages (THP)."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Area:
    """One entry of smaps."""

    start: int
    end: int
    resident: int  # bytes
    huge: int  # those of them that are mapped by huge pages
    flags: frozenset[str]  # VmFlags: hg for MADV_HUGEPAGE, nh for MADV_NOHUGEPAGE, sh for shared
    is_anonymous: bool


@dataclass(frozen=True)
class HugePageSettings:
    """/sys/kernel/mm/transparent_hugepage."""

    size: int = 2 << 20
    mode: str | None = None  # always, madvise or never, for that size; None without THP
    shmem_mode: str | None = None
    smaller_sizes: tuple[int, ...] = ()  # of multi-size THP, those that are on


@dataclass
class Residence:
    """Readings taken while the processes were alive."""

    settings: HugePageSettings
    readings: dict[int, list[list[Area]]] = field(default_factory=dict)  # by pid, oldest first
    opted_out: set[int] = field(default_factory=set)  # pids under PR_SET_THP_DISABLE
    obstacle: str = "it was gone before its smaps could be read"

    def areas(self, pid: int, start: int, end: int) -> list[Area]:
        """Those that hold a range, from the latest reading in which any was resident."""
        for reading in reversed(self.readings.get(pid, [])):
            found = [area for area in reading if area.start < end and start < area.end]
            if any(area.resident for area in found):
                return found
        return []
