"""Replays a perf.data file as if it were being captured, with the same targets and filters.

In a live run the kernel and BPF select the samples. Here `Replay.mask` does that instead.
"""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from memtrace.model.errors import MemtraceError, UsageError, unknown_name
from memtrace.model.fields import as_cgroup, as_comm, named_inputs, sampled_inputs
from memtrace.model.filter import Comparison, Filter, ops_filter
from memtrace.model.perf.records import Mmap
from memtrace.model.query import Query, Target
from memtrace.model.samples import Mask, Samples, map_distinct
from memtrace.model.stream import Batch, Event, Info
from memtrace.model.text import LABELS, label
from memtrace.model.waiting import PROBE_FIELDS, PROBE_INPUTS
from memtrace.perfdata.intervals import IntervalSplitter
from memtrace.perfdata.reader import PerfDataReader
from memtrace.perfdata.stackcopies import PendingStackCopies, register_names
from memtrace.process.selection import TaskSelection
from memtrace.sources.plan import Sampling
from memtrace.symbolize.binaries.recorded import RecordedBinaries
from memtrace.symbolize.buildid.cache import caches
from memtrace.symbolize.jit.clocks import ClockOffset, SampleClock
from memtrace.symbolize.symbolizer import Symbolizer

if TYPE_CHECKING:
    from memtrace.unwind.recorded import RecordedUnwinder

_KERNEL_MODES = (1, 4)  # of the host and of a guest


def _chosen_events(info: Info, wanted: str) -> list[Event]:
    """The events that -e selects: by a whole name, a list, or a part such as mem-loads."""
    if wanted in ("auto", info.source.name):
        return info.events
    names = [event.name for event in info.events]
    chosen: set[str] = set()
    for word in [wanted] if wanted in names else wanted.split(","):
        matches = [word] if word in names else [name for name in names if word and word in name]
        if not matches:
            raise MemtraceError("in this file: " + unknown_name("event", word, names))
        chosen.update(matches)
    return [event for event in info.events if event.name in chosen]


class Replay:
    """The `run.Origin` for a recording."""

    exit_status = 0
    followed: tuple[int, ...] = ()

    def __init__(self, target: Target, sampling: Sampling, perf_clock_lead: ClockOffset) -> None:
        assert target.file
        live_only = (target.command, target.duration, sampling.period, sampling.freq)
        if any(live_only) or sampling.ldlat is not None:
            raise UsageError(
                f"a command, --duration, -c, --freq and --ldlat do not apply to {target.file}; "
                "to sample, drop -i and give a target such as -a or -p PID"
            )
        if target.symfs and not os.path.isdir(target.symfs):
            raise MemtraceError(f"--symfs {target.symfs} is not a folder")
        self._target, self._sampling = target, sampling
        self.reader = PerfDataReader(target.file)
        self.symbolizer = Symbolizer((), self._find_binaries(perf_clock_lead))
        self.attrs = [event.attr for event in self.reader.info.events]
        self.source = self.reader.info.source
        self._descendants = (
            TaskSelection(target.pids, target.tids) if target.pids or target.tids else None
        )
        self._query = Query(())
        self._unwinder: RecordedUnwinder | None = None
        self._stopped = False
        self.filter = Filter()
        self.selects_by: tuple[str, ...] = ()

    def _find_binaries(self, lead: ClockOffset) -> RecordedBinaries:
        def all_mappings() -> Iterator[Mmap]:
            if self.reader.path != "-" and os.path.isfile(self.reader.path):
                second_pass = PerfDataReader(self.reader.path)
                # Damage is reported when the main pass comes to it.
                with contextlib.closing(second_pass), contextlib.suppress(MemtraceError):
                    yield from second_pass.mappings()

        build_ids, symfs = self.reader.info.build_ids, self._target.symfs
        clock = SampleClock.of_recording(self.reader.path, self.reader.info.events[0].attr, lead)
        return RecordedBinaries(build_ids, symfs, clock, caches(), all_mappings)

    @property
    def notes(self) -> list[str]:
        """Warnings for the user."""
        notes = self.reader.notes + (self._unwinder.notes if self._unwinder else [])
        if self._stopped:
            return [*notes, "interrupted: the rest of the file was not read"]
        return notes

    @property
    def is_cut_short(self) -> bool:
        """Whether it was stopped before the end of a file. Stopping is a pipe's normal end."""
        return self._stopped and self.reader.size is not None

    @property
    def progress(self) -> tuple[int, int | None]:
        """The bytes that have been read, and the file's size if that is known."""
        return self.reader.position, self.reader.size

    def start(self, query: Query) -> Info:
        """Check that the file can answer `query`, and return the description of its events."""
        target, sampling, info = self._target, self._sampling, self.reader.info
        events = _chosen_events(info, sampling.event)
        if info.fields.issuperset(PROBE_FIELDS):
            info.fields |= {"pattern_code"}  # It is not stored, but derived from the probes.
        self.filter = query.filter & ops_filter(sampling.ops)
        if len(events) < len(info.events):
            self.filter &= Filter.any_of(Comparison("event", "==", label(e.name)) for e in events)
        selectors = {
            "pid": target.pids,
            "tid": target.tids,
            "comm": target.comms,
            "process_comm": target.comms,
            "cgroup": target.cgroup,
            "cpu": target.cpus,
            "cpumode": not (sampling.user and sampling.kernel),
        }
        self.selects_by = (*self.filter.fields, *(name for name in selectors if selectors[name]))
        info.require(self.selects_by)
        if query.interval and (reason := info.why_not("time")):
            raise MemtraceError(f"intervals need each sample's time, but {reason}")
        self._query = query
        if "local_weight" not in sampled_inputs(query.all_fields):
            events = [replace(event, weight_unit=None) for event in events]
        if target.drops_others:  # The file does not say whose its kernel samples were.
            info = replace(info, kernel_functions=None)
        return replace(info, events=events)

    def batches(self) -> Iterator[Batch]:
        """Yield the file's samples, which have yet to be filtered by `mask`."""
        query = self._query
        names = (*query.all_fields, *self.selects_by)
        if query.probe and self.reader.info.fields.issuperset(PROBE_FIELDS):
            names = (*names, *PROBE_INPUTS)
        needs_records = bool(self._descendants or query.recording or named_inputs(names))
        wanted = sampled_inputs((*names, "event", "period"))
        if needs_records or query.interval or query.ordered:
            wanted |= {"time"}
        if "frames" in wanted and any(map(register_names, self.attrs)):
            from memtrace.unwind.recorded import RecordedUnwinder

            self.reader.copies, self._unwinder = (
                PendingStackCopies(),
                RecordedUnwinder(self.symbolizer.spaces),
            )
        batches = self.reader.batches(wanted, needs_records, query.ordered or bool(query.interval))
        if self._descendants:
            batches = self._descendants.follow(batches)
        if query.interval:
            batches = IntervalSplitter(query.interval, self.reader.notes).cut(batches)
        for batch in batches:
            self.symbolizer.apply_records(batch.records)
            if self._unwinder and self.reader.copies and "frames" in batch.samples:
                self._unwinder.finish(
                    batch, self.reader.copies.take_copies(batch.samples["frames"])
                )
            yield batch
            if self._stopped:
                return

    def mask(self, samples: Samples) -> Mask:
        """The rows that match the target, the chosen events and the filter."""
        target, keep = self._target, self.filter.mask(samples)
        if self._descendants:
            keep &= self._descendants.mask(samples)
        if target.comms:
            names = np.array([label(as_comm(name)) for name in target.comms], np.uint64)
            keep &= np.isin(samples["comm"], names) | np.isin(samples["process_comm"], names)
        if target.cgroup:
            prefix = os.path.join(as_cgroup(target.cgroup), "")
            is_inside = map_distinct(
                samples["cgroup"], lambda c: f"{LABELS[c]}/".startswith(prefix)
            )
            keep &= is_inside == 1
        if target.cpus:
            keep &= np.isin(samples["cpu"], np.array(list(target.cpus), np.uint64))
        if "cpumode" in self.selects_by:
            keep &= np.isin(samples["cpumode"], _KERNEL_MODES) == self._sampling.kernel
        return keep

    def set_interval(self, seconds: float) -> None:
        """Do nothing: the intervals of a file cannot be changed while it is read."""

    def stop(self, is_urgent: bool = False) -> None:
        """Stop after the current batch."""
        self._stopped = True

    def close(self) -> None:
        """Close the file."""
        self.reader.close()
        if self._unwinder:
            self._unwinder.close()
