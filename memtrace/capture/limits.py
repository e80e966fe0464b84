"""How much locked memory a capture takes."""

from dataclasses import dataclass

MAP_ENTRIES = 1 << 18
MAX_MAP_ENTRIES = 1 << 23
_MIN_RING = 512 << 10


@dataclass(frozen=True)
class Limits:
    """--map-entries and --ring-size."""

    map_entries: int = MAP_ENTRIES
    ring_size: int | None = None

    def ring(self, budget: int, cpus: int) -> int:
        """Bytes in each CPU's ring, where by default they share `budget`."""
        return self.ring_size or max(budget // cpus, _MIN_RING)
