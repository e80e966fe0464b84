"""The tables that the HTML page shows below each heat map."""

from memtrace.analysis.result import EventRows, by_event
from memtrace.analysis.tally import Tally
from memtrace.analysis.types import FIELDS as TYPE_FIELDS
from memtrace.analysis.types import TypeCounts
from memtrace.model.samples import Samples
from memtrace.model.sources import Source
from memtrace.model.stream import Info

TABLE_KEYS = {
    "Page sizes": ("page_size",),
    "Latency": ("local_weight",),
    "Top code": ("sym", "dso"),
    "Top data": ("mapping", "data_sym"),
}


def table_fields(source: Source) -> tuple[str, ...]:
    """The columns that batches need."""
    names = ("page_size", "sym", "dso", "mapping", "data_sym", *TYPE_FIELDS)
    return (*names, "weight_bucket") if source.weight_is_latency else names


class HeatmapTables:
    """Sums the samples for each of TABLE_KEYS, and by data type."""

    def __init__(self) -> None:
        self._tallies = {title: Tally(keys) for title, keys in TABLE_KEYS.items()}
        self.types = TypeCounts()

    def add(self, samples: Samples) -> None:
        """Add a batch. Latencies are rounded down to powers of two."""
        self.types.add(samples)
        for tally in self._tallies.values():
            tally.add(Samples(samples.columns | {"local_weight": samples.get("weight_bucket")}))

    def by_event(self, info: Info) -> dict[str, dict[str, EventRows]]:
        """The rows of each table, by event name and then by title."""
        tables: dict[str, dict[str, EventRows]] = {}
        for title, tally in self._tallies.items():
            for event in by_event(info, tally.rows()):
                tables.setdefault(event.event.name, {})[title] = event
        return tables
