"""The data that `--allocations` adds to a run: allocation sites, and the totals of the probes."""

from dataclasses import dataclass
from typing import NamedTuple

from memtrace.model.text import Interner

BLOCK_FIELDS = frozenset({"alloc_origin", "alloc_size"})  # the sampled fields that need probes
MAX_BLOCKS, MAX_BLOCKS_LIMIT = 1 << 22, 1 << 26


class Site(NamedTuple):
    """An allocation site: the code that asked for a block."""

    function: str | None
    line: str | None  # "path:number"
    place: str | None  # the function or, where it has no name, its file and offset


SITES: Interner[Site] = Interner()  # the `alloc_origin` column holds codes in it


@dataclass
class Allocations:
    """The probes' totals since the run began. Recordings store the names of these members."""

    min_size: int = 0
    calls: int = 0  # of the allocator, frees included
    blocks: int = 0
    blocks_past_cap: int = 0
    bytes_past_cap: int = 0
    blocks_without_stack: int = 0
    bytes_before_attach: int = 0  # the anonymous memory that was resident at the attach
    samples_with_address: int = 0
    samples_without_block: int = 0  # among the samples with an address
    probe_ns: int = 0  # an estimate of the CPU time that the probes took from the target
    held_ns: int = 0  # how long the target's threads waited for memtrace, as after a fork or dlopen
