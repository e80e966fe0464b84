"""The sizes of a CPU's caches and TLB, against which a working set is compared."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Caches:
    """One CPU's data caches and last-level TLB. A missing entry is unknown."""

    sizes: dict[str, int] = field(default_factory=dict)  # data cache bytes, by "L1", "L2" and so on
    tlb_reach: dict[int, int] = field(default_factory=dict)  # bytes mapped, by page size
