"""The sizes of a capture's BPF table and ring buffers, all of which are locked memory."""

from dataclasses import dataclass

from memtrace.model.program.allocations import MAX_BLOCKS

MAP_ENTRIES = 1 << 18
MAX_MAP_ENTRIES = 1 << 23
_SECONDS_BUFFERED = 16  # The table has room for this long a run of samples with distinct keys.
_MIN_RING = 512 << 10


@dataclass(frozen=True)
class Limits:
    """The values of --map-entries, --ring-size and --max-blocks. None selects the default."""

    map_entries: int | None = None
    ring_size: int | None = None
    max_blocks: int = MAX_BLOCKS

    def entries(self, per_second: int | None, cpus: int) -> int:
        """How many rows the table in bpf/count.c gets.

        The kernel zeroes them all at start-up, so a source with a known rate gets only what it can
        fill.
        """
        needed = _SECONDS_BUFFERED * per_second * cpus if per_second else MAP_ENTRIES
        return self.map_entries or min(1 << max(needed, 4096).bit_length(), MAP_ENTRIES)

    def ring(self, budget: int, cpus: int) -> int:
        """The size in bytes of each CPU's ring buffer. By default the CPUs share `budget`."""
        return self.ring_size or max(budget // cpus, _MIN_RING)
