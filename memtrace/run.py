"""A Run is the pipeline that every command and the Python API iterate over.

It takes batches from a live capture or a recording, symbolizes and filters them, and adds the
columns that the query asked for. Reports therefore need not know where the samples came from.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Protocol

from memtrace.capture.limits import Limits
from memtrace.model.field import Context
from memtrace.model.perf.attr import Attr
from memtrace.model.query import Query, Target
from memtrace.model.resolver import resolve
from memtrace.model.samples import Mask, Samples
from memtrace.model.sources import Source
from memtrace.model.stream import Accounting, Batch, Info
from memtrace.model.waiting import PROBE_FIELDS, Waiting, waiting_of_run
from memtrace.sources.plan import Sampling
from memtrace.symbolize.lookup import BatchLookup, ImageOfRows
from memtrace.symbolize.symbolizer import Symbolizer

# With Query.places, a file and offset stand in for a missing symbol.
_FALLBACK_FIELDS = {"sym": "sym_or_place", "stack": "stack_with_places"}
_FALLBACK_FIELDS["alloc_site"] = "alloc_site_or_place"
_URGENT_DEBUG_INFO_SECONDS = 2.2  # A run ends within 3 seconds of SIGTERM.


class Origin(Protocol):
    """The source of a run's batches: a live `capture.Capture`, or the `replay.Replay` of a file."""

    source: Source
    # Made by `start`; it has applied a batch's records by the time that the batch is yielded.
    symbolizer: Symbolizer
    attrs: list[Attr]  # the events that were opened, or that the file holds
    selects_by: tuple[str, ...]  # the columns that `mask` reads
    followed: tuple[int, ...]  # the pid of a launched command that is the target
    exit_status: int  # the launched command's, after `close`; otherwise 0

    @property
    def notes(self) -> list[str]:
        """Warnings for the user."""

    @property
    def is_cut_short(self) -> bool:
        """Whether the run was stopped before the end of its file."""

    @property
    def progress(self) -> tuple[int, int | None]:
        """The bytes of the file that have been read, and its size if that is known."""

    def start(self, query: Query) -> Info:
        """Start sampling or reading. A launched command is released only by `batches`."""

    def batches(self) -> Iterator[Batch]:
        """Yield the samples, which have yet to be filtered by `mask`."""

    def mask(self, samples: Samples) -> Mask:
        """The rows that pass the filters that could not be applied earlier."""

    def set_interval(self, seconds: float) -> None:
        """Change the length of a live run's intervals, from the current one on."""

    def stop(self, is_urgent: bool = False) -> None:
        """End the run soon. Safe in a signal handler or another thread, at any stage.

        With `is_urgent`, a launched command gets less time to exit, and a long backlog is dropped.
        """

    def close(self) -> None:
        """Release everything, and wait for a launched command."""


def _perf_clock_lead() -> int | None:
    from memtrace.kernel.perf.clock import perf_clock_lead

    return perf_clock_lead()


def _open_origin(target: Target, sampling: Sampling, limits: Limits) -> Origin:
    """Each origin is imported only here, so that a run does not pay for loading the other."""
    if target.file:
        from memtrace.replay import Replay

        return Replay(target, sampling, _perf_clock_lead)
    from memtrace.capture.capture import Capture

    return Capture(target, sampling, limits)


class Run:
    """One run: create it, call `start`, and iterate over its batches.

    Starting is a separate step, because what a command asks for can depend on `source`.
    """

    def __init__(
        self, target: Target, sampling: Sampling | None = None, limits: Limits | None = None
    ) -> None:
        self.target, self._sampling = target, sampling or Sampling()
        self.origin = _open_origin(target, self._sampling, limits or Limits())
        self.source, self.close = self.origin.source, self.origin.close
        self.companions: list[Run] = []  # other runs of the same target, which stop with this one
        self._query, self._context = Query(()), Context()
        self._available: frozenset[str] = frozenset()
        self._info: Info | None = None
        self._is_filtered = False
        self._substitutes: dict[str, str] = {}

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def stop(self, is_urgent: bool = False) -> None:
        """End the run soon, as `Origin.stop` does."""
        for run in (self, *self.companions):
            run.origin.stop(is_urgent)
            if is_urgent and run._info:
                run.origin.symbolizer.deadline.set(_URGENT_DEBUG_INFO_SECONDS)

    @property
    def notes(self) -> list[str]:
        """Warnings for the user, complete once the run has ended."""
        return self.origin.notes + self.origin.symbolizer.notes

    @property
    def is_cut_short(self) -> bool:
        """Whether the run was stopped before the end of its file."""
        return self.origin.is_cut_short

    @property
    def exit_status(self) -> int:
        """The exit status of the launched command, after `close`; otherwise 0."""
        return self.origin.exit_status

    @property
    def probes(self) -> bool:
        """Whether the query asked for probes, and the source or the file has them."""
        return self._query.probe and self._available.issuperset(PROBE_FIELDS)

    def waiting(self, rows: Samples, accounting: Accounting) -> Waiting | None:
        """Estimate the time spent waiting for memory, from all rows of the run or an interval.

        Returns None if there can be no estimate.
        """
        if not self.probes or (self._is_filtered and self.target.drops_others):
            return None  # In the second case, the target's total CPU time is unknown.
        assert self._info
        return waiting_of_run(rows, accounting, self._info)

    def start(self, query: Query) -> Info:
        """Start sampling or reading. A launched command is released by the iteration."""
        self._substitutes = {
            name: _FALLBACK_FIELDS[name]
            for name in query.fields
            if query.places and name in _FALLBACK_FIELDS
        }
        query = replace(
            query, fields=tuple(self._substitutes.get(name, name) for name in query.fields)
        )
        info = self.origin.start(query)
        self.origin.symbolizer.reads_runtime_debug_info = query.runtime_debug_info
        self._query, self._context = query, Context(info.topology, query.bucket)
        info.is_filtered |= bool(query.filter.clauses) or len(self._sampling.ops) == 1
        self._is_filtered = info.is_filtered
        self._available, self._info = info.fields, info
        if query.recording and not self.target.file:
            from memtrace.kernel.caches import read_caches

            info.caches = read_caches()
        return info

    def begin(self) -> None:
        """Begin to sample now, in a live run whose query `is_held`."""
        from memtrace.capture.capture import Capture

        assert isinstance(self.origin, Capture)
        self.origin.begin()

    def resolve(
        self, samples: Samples, fields: Iterable[str], image: ImageOfRows | None = None
    ) -> None:
        """Add the columns of `fields` to samples of the current batch.

        Older samples need their `image`, because their process may have been evicted.
        """
        lookup = BatchLookup(self.origin.symbolizer, samples, self._info, image)
        resolve(samples, fields, self._available, self._context, lookup)

    def __iter__(self) -> Iterator[Batch]:
        origin = self.origin
        batches, deferred = origin.batches(), None
        if self.probes:
            from memtrace.timer.waiting.stage import with_waiting

            batches = with_waiting(batches, self._query, is_live=not self.target.file)
        if not (self.target.file or self._query.each):
            # Reading a recording does not need it.
            from memtrace.symbolize.jit.pending import DeferredJitRows

            deferred = DeferredJitRows(
                origin.symbolizer, (*origin.selects_by, *self._query.fields), self.resolve
            )
        # A caller that lets its intervals stretch has one result, so warnings cover the whole run.
        shows_intervals = not self._query.max_delay
        for batch in batches:
            BatchLookup(origin.symbolizer, batch.samples).archive_sampled_files()
            if deferred:
                deferred.exchange(batch)
            if origin.selects_by:
                self.resolve(batch.samples, origin.selects_by)
                batch.keep(origin.mask(batch.samples))
            self.resolve(batch.samples, self._query.fields)
            for name, substitute in self._substitutes.items():
                batch.samples[name] = batch.samples.columns.pop(substitute)
            origin.symbolizer.diagnostics.is_result_due |= batch.ends_interval and shows_intervals
            yield batch
            if batch.time:
                origin.symbolizer.evict_before(batch.time)
        origin.symbolizer.diagnostics.is_result_due = True
