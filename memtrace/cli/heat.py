"""Collecting a heat map during a run, for `heatmap` and the HTML page.

A live run's samples are counted in the kernel and have no times of their own, so the map's steps of
time are the run's drains. This module chooses their length, and stretches it as the map coarsens.
"""

from dataclasses import replace

from memtrace.analysis.advice.collector import DRAIN_SECONDS
from memtrace.analysis.heatmap import bands, counts
from memtrace.analysis.result import at_first_rate, by_event
from memtrace.model.query import LATE_HALVING_TIMES, Query
from memtrace.model.stream import Batch, Info
from memtrace.run import Run

_FINEST_GRAIN = 4096  # bytes
_FILE_STEP = 1000  # nanoseconds; it doubles until the recording fits


class HeatCollector:
    """Create it before the run starts, pass the query through `widen`, and give it every batch.

    `grain` is the finest step of addresses in bytes, and `interval` that of time in seconds.
    """

    def __init__(
        self,
        run: Run,
        physical: bool = False,
        grain: int | None = None,
        interval: float | None = None,
    ) -> None:
        self._run, is_file = run, bool(run.target.file)
        self._seconds = interval or min(max((run.target.duration or 10) / 200, 0.02), 1)
        self._step = _FILE_STEP if is_file and not interval else max(round(self._seconds * 1e9), 1)
        self._clock = ("time",) if is_file else ()
        self._drains_give_time = False
        self.cells = counts.HeatCounts(physical, grain or _FINEST_GRAIN, self._step)

    def widen(self, query: Query) -> Query:
        """Add the fields and the drains that the map needs."""
        fields = (*query.fields, *counts.fields_for(self.cells.physical), *self._clock)
        query = replace(query, fields=tuple(dict.fromkeys(fields)), halve_at=LATE_HALVING_TIMES)
        if self._run.target.file:
            return query
        # Probed samples arrive one by one with their own times, so they need no frequent drains.
        if query.probe and self._run.source.has_probes:
            query = replace(query, interval=max(self._seconds, DRAIN_SECONDS))
            return query.with_backoff(LATE_HALVING_TIMES)
        self._drains_give_time = True
        return replace(query, interval=self._seconds, max_delay=0)

    def obstacle(self, info: Info) -> str | None:
        """Why the run cannot give a map, or None if it can."""
        for name in (counts.fields_for(self.cells.physical)[0], *self._clock):
            if reason := info.why_not(name):
                return f"a heat map needs {name}, but {reason}"
        return None

    def add(self, batch: Batch) -> None:
        """Add a batch."""
        self.cells.add(batch)
        if self._drains_give_time and self.cells.step > self._step:
            self._step = self.cells.step
            self._run.origin.set_interval(self._step / 1e9)

    def maps(self, info: Info, height: int) -> dict[str, list[bands.Band]]:
        """The bands of each event, by its name, in at most `height` rows."""
        return {
            event.event.name: list(bands.bands(self.cells, event.rows, info.topology, height))
            for event in by_event(info, at_first_rate(info, self.cells.rows()))
        }
