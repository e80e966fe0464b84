"""One run, live or from a file: batches that are filtered, and have the columns asked for."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from memtrace.capture.limits import Limits
from memtrace.model.attr import Attr
from memtrace.model.fields import Context, compute, is_named
from memtrace.model.query import Query, Target
from memtrace.model.records import Record
from memtrace.model.samples import Samples
from memtrace.model.stream import Batch, Info
from memtrace.replay import Replay
from memtrace.sources.plan import Sampling
from memtrace.symbols.namer import Namer

if TYPE_CHECKING:
    from memtrace.capture.capture import Capture


class Run:
    """Made in two steps, since what to ask for can depend on `source`."""

    def __init__(
        self, target: Target, sampling: Sampling | None = None, limits: Limits | None = None
    ) -> None:
        self.target = target
        self._origin: Capture | Replay
        if target.file:
            self._origin = Replay(target, sampling or Sampling())
        else:
            from memtrace.capture import capture

            self._origin = capture.Capture(target, sampling or Sampling(), limits or Limits())
        self.source = self._origin.source
        self.namer = Namer(())
        self._opening: list[Record] = []
        self._query, self._context = Query(()), Context()

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def notes(self) -> list[str]:
        """Warnings for the user, complete once the run has ended."""
        return self._origin.notes + self.namer.notes

    @property
    def exit_status(self) -> int:
        """That of the launched command, after `close`; otherwise 0."""
        return self._origin.exit_status

    @property
    def followed(self) -> tuple[int, ...]:
        """The pid of a launched command that is the target, which waits for the iteration."""
        return () if isinstance(self._origin, Replay) else self._origin.followed

    @property
    def attrs(self) -> list[Attr]:
        """The events that were opened, or that the file holds."""
        if isinstance(self._origin, Replay):
            return [event.attr for event in self._origin.reader.info.events]
        return self._origin.attrs

    @property
    def progress(self) -> tuple[int, int | None]:
        """Bytes of the file that have been read, and its size where that is known."""
        if isinstance(self._origin, Replay):
            return self._origin.reader.position, self._origin.reader.size
        return 0, None

    def start(self, query: Query) -> Info:
        """Begin to sample or read. A launched command starts with the iteration."""
        info = self._origin.start(query)
        self._query, self._context = query, Context(info.topology, query.bucket)
        recorded = self._origin.binaries if isinstance(self._origin, Replay) else None
        self.namer = Namer(query.fields, recorded, gather=query.recording and not recorded)
        if not isinstance(self._origin, Replay):
            # Now, so that the target's files are open even if it exits with its first sample.
            self._opening = self._origin.opening_records()
            self.namer.learn(self._opening)
            self._origin.enable()
        return info

    def _annotate(self, samples: Samples, fields: tuple[str, ...]) -> None:
        self.namer.name(samples, filter(is_named, fields))
        compute(samples, [name for name in fields if not is_named(name)], self._context)
        samples.columns |= {name: samples[name] for name in fields}

    def _select(self, batch: Batch, replay: Replay) -> None:
        self._annotate(batch.samples, replay.selects_by)
        before = batch.samples.total()
        batch.samples = batch.samples.take(replay.mask(batch.samples))
        batch.accounting.count_as_filtered(before - batch.samples.total())

    def __iter__(self) -> Iterator[Batch]:
        origin = self._origin
        for batch in origin.batches():
            self.namer.learn(batch.records)
            batch.records, self._opening = self._opening + batch.records, []
            if not isinstance(origin, Replay):
                origin.refine(batch, self.namer)
            elif origin.selects_by:
                self._select(batch, origin)
            self._annotate(batch.samples, self._query.fields)
            yield batch
            if batch.time:
                self.namer.forget_before(batch.time)

    def set_interval(self, seconds: float) -> None:
        """Change the length of a live run's intervals, from the current one on."""
        if not isinstance(self._origin, Replay):
            self._origin.set_interval(seconds)

    def stop(self) -> None:
        """End the run soon. Safe in a signal handler or another thread."""
        self._origin.stop()

    def close(self) -> None:
        """Release everything, and wait for a launched command."""
        self._origin.close()
