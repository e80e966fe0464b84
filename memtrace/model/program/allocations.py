"""What a run knows of allocations beside its samples: the sites, and what the probes saw."""

from dataclasses import dataclass
from typing import NamedTuple

from memtrace.model.text import Interner

BLOCK_FIELDS = frozenset({"alloc_origin", "alloc_size"})  # the sampled fields that need probes
MAX_BLOCKS, MOST_MAX_BLOCKS = 1 << 22, 1 << 26


class Site(NamedTuple):
    """Who asked for a block."""

    function: str | None
    line: str | None  # "path:number"
    place: str | None  # the function or, where it has no name, its file and offset


SITES: Interner[Site] = Interner()  # the `alloc_origin` column holds codes in it


@dataclass
class Allocations:
    """Totals since the run began. They grow while it is sampled or read."""

    min_size: int = 0
    calls: int = 0  # of the allocator, frees included
    blocks: int = 0
    blocks_past_cap: int = 0
    bytes_past_cap: int = 0
    blocks_without_stack: int = 0
    bytes_before_attach: int = 0  # the anonymous memory that was resident by then
    samples_with_address: int = 0
    samples_without_block: int = 0  # among those
    probe_ns: int = 0  # an estimate of the CPU time that the probes took from the target
    held_ns: int = 0  # for how long processes waited for their probes, after fork, exec or dlopen
