"""The short top lists that precede the report's table.

On a large heap each row of that table has a tiny share, so the lists sum by a few coarser keys.
"""

from collections.abc import Iterator

from memtrace.analysis.result import EventRows, by_event
from memtrace.analysis.tally import Tally
from memtrace.model.samples import NA, Samples
from memtrace.model.sources import Source
from memtrace.model.stream import Info

_LISTS = {
    "Top functions": ("sym", "dso"),
    "Top mappings": ("mapping",),
    "Page sizes": ("page_size",),
    "Top physical pages": ("phys_page", "page_size"),
    "Attribution": ("attribution",),
}


class TopLists:
    """Keeps a tally per list, so the lists stay exact when the main table overflows its cap."""

    def __init__(self, source: Source, data: bool, physical: bool, max_rows: int) -> None:
        has_attribution = "attribution_code" in source.fields
        wanted = {"sym": True, "phys_page": physical, "attribution": has_attribution}
        self._tallies = {
            title: Tally(keys, max_rows)
            for title, keys in _LISTS.items()
            if wanted.get(keys[0], data)
        }
        self.fields = tuple(key for title in self._tallies for key in _LISTS[title])

    def add(self, samples: Samples) -> None:
        """Add a batch."""
        for tally in self._tallies.values():
            tally.add(samples)

    def lists(self, info: Info) -> Iterator[tuple[str, tuple[str, ...], EventRows]]:
        """Yield the title, keys and rows of each event's lists, skipping those that are all N/A."""
        for title, tally in self._tallies.items():
            keys = _LISTS[title]
            for event in by_event(info, tally.rows()):
                if keys[0] == "sym" or (event.rows[keys[0]] != NA).any():
                    yield title, keys, event
