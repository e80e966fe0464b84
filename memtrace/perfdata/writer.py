"""Writes a perf.data file that is valid at every moment, however the run ends.

The data size in the header is updated after each write of whole records, and the feature sections
are announced only once they are complete. Standard output or a pipe gets the pipe format.
"""

import contextlib
import os
import struct
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from memtrace.files.destination import Owner, RecordingDestination
from memtrace.model.errors import MemtraceError
from memtrace.model.perf.attr import Attr
from memtrace.model.program.allocations import Allocations
from memtrace.model.samples import NA
from memtrace.model.stream import Accounting, Batch, Info
from memtrace.perfdata import extras, features
from memtrace.perfdata.encode import RecordEncoder, record
from memtrace.perfdata.format import (
    FILE_HEADER_SIZE,
    MAGIC,
    MAX_RECORD_SIZE,
    PIPE_HEADER_SIZE,
    UPDATE_NAME,
    Feature,
    UserRecordType,
)
from memtrace.perfdata.runtime_names import RuntimeNameWriter

_SAMPLES_PER_WRITE = 4096  # the most samples that a full disk can lose
_DATA_SIZE_AT, _FEATURE_MAP_AT = 48, 72


class PerfDataWriter:
    """Writes one recording: call `write` for each batch, then `finish` and `close`."""

    def __init__(
        self, path: str, info: Info, owner: Owner | None = None, copy_of: str | None = None
    ) -> None:
        """`copy_of` is the file that the samples come from, or None in a live run.

        A live recording replaces an existing file as soon as it has samples, because those could
        not be taken again. A copy replaces one only when it is complete.
        """
        self.size = self.samples = 0
        self._info, self._is_live = info, not copy_of
        self._encoder = RecordEncoder(info)
        self._build_ids: dict[str, bytes] = {}
        self._pending_counts = Accounting()
        self._sites, self._totals = {NA}, Allocations()
        self._runtime_names = RuntimeNameWriter()
        self._data_offset = self._latest = self._latest_at_mark = self._marks_needed = 0
        self._destination = destination = RecordingDestination(path, owner, [copy_of], grows=True)
        self.name, self.replaces = destination.name, destination.replaces
        self._fd, self._is_stream = destination.fd, destination.is_stream
        self._publishes_early = not (self.replaces and copy_of and os.path.isfile(copy_of))
        try:
            if os.isatty(self._fd):
                raise MemtraceError(
                    "a recording is binary; pipe it to a program, or give -o a file"
                )
            self._write_header()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Close the file, whether or not it was finished."""
        self._destination.close()

    @contextlib.contextmanager
    def _user_errors(self) -> Iterator[None]:
        """After a failed write, remove the partial record and say what can still be read."""
        try:
            yield
        except BrokenPipeError:
            raise
        except OSError as error:
            with contextlib.suppress(OSError):
                if not self._is_stream:
                    os.ftruncate(self._fd, self.size)
            outcome = "no file was changed"
            if self._destination.is_published:
                outcome = f"its first {self.samples:,} samples can be read"
            raise MemtraceError(
                f"{self._destination.failure(error)}; {outcome}. Make room, or record less with "
                "--filter or -c"
            ) from None

    def _write_all(self, data: bytes | memoryview) -> None:
        view = memoryview(data)
        while view:
            view = view[os.write(self._fd, view) :]

    def _append(self, records: bytes | memoryview) -> None:
        """Write whole records, and then extend the header's data size over them."""
        if not records:
            return
        with self._user_errors():
            self._write_all(records)
            if self._data_offset:
                data_size = self.size + len(records) - self._data_offset
                os.pwrite(self._fd, struct.pack("=Q", data_size), _DATA_SIZE_AT)
        self.size += len(records)

    def _events(self) -> list[tuple[Attr, str, int]]:
        pairs = zip(self._encoder.attrs, self._info.events, strict=True)
        return [(attr, event.name[:4096], at) for at, (attr, event) in enumerate(pairs, 1)]

    def _write_header(self) -> None:
        events = self._events()
        # The event names and the extension go in the data section, so they survive truncation.
        first = b"".join(
            record(
                UserRecordType.EVENT_UPDATE,
                struct.pack("=QQ", UPDATE_NAME, at) + features.padded(name),
            )
            for _, name, at in events
        ) + extras.pack_info(self._info)
        if self._is_stream:
            head = struct.pack("=QQ", MAGIC, PIPE_HEADER_SIZE)
            for attr, _, at in events:
                head += record(UserRecordType.ATTR, attr.pack() + struct.pack("=Q", at))
            for feature, data in self._machine_features().items():
                if len(data) <= MAX_RECORD_SIZE - 24:
                    body = struct.pack("=Q", feature) + data + bytes(-len(data) % 8)
                    head += record(UserRecordType.FEATURE, body)
            self._append(head + first)
            return
        entry = Attr.size + 16
        attrs_at = FILE_HEADER_SIZE + 8 * len(events)
        data_at = attrs_at + entry * len(events)
        sections = (attrs_at, data_at - attrs_at, data_at, len(first))
        head = struct.pack("=7Q48x", MAGIC, FILE_HEADER_SIZE, entry, *sections)
        head += b"".join(struct.pack("=Q", at) for _, _, at in events)
        for attr, _, at in events:
            head += attr.pack() + struct.pack("=QQ", FILE_HEADER_SIZE + 8 * (at - 1), 8)
        self._append(head + first)
        self._data_offset = data_at

    def _machine_features(self) -> dict[Feature, bytes]:
        """The feature sections that describe the sampled machine."""
        topology, system = self._info.topology, os.uname()
        sections = {}
        if self._is_live:
            sections[Feature.HOSTNAME] = features.pack_string(system.nodename)
            sections[Feature.OSRELEASE] = features.pack_string(system.release)
            sections[Feature.ARCH] = features.pack_string(system.machine)
        if cpus := topology.cpu_nodes:
            sections[Feature.NRCPUS] = struct.pack("=II", max(cpus) + 1, len(cpus))
            sections[Feature.NUMA_TOPOLOGY] = features.pack_cpu_nodes(cpus, topology.memory)
        if topology.memory:
            sections[Feature.MEM_TOPOLOGY] = features.pack_memory_ranges(topology.memory)
        return sections

    def _encode_losses(self, counts: Accounting) -> bytes:
        if counts.total_lost <= 0 and not counts.lost_records:
            return b""
        return self._encoder.lost(max(counts.total_lost, 0), counts.lost_records, self._latest)

    def _encode_accounting(self, batch: Batch) -> list[bytes]:
        """Encode the counts of samples that were lost or dropped, with their spans of time."""
        self._pending_counts.add(batch.accounting)
        packed = [self._encode_losses(batch.accounting)]
        for timed in batch.timed_counts:
            self._pending_counts.subtract(timed.counts)
            packed.append(extras.pack_accounting(timed.counts, (timed.begin, timed.end)))
        counts = self._pending_counts
        has_cpu_time = counts.cpu_ns and self._is_live
        if counts.seen != counts.counted or counts.throttled or counts.lost_records or has_cpu_time:
            packed.append(extras.pack_accounting(counts, batch.span))
            self._pending_counts = Accounting()
        return packed

    def _encode_allocations(self, batch: Batch) -> list[bytes]:
        """Encode the allocation sites that are new, and the totals if they have changed."""
        packed = []
        if "alloc_origin" in self._info.fields:
            new = set(np.unique(batch.samples["alloc_origin"]).tolist()) - self._sites
            self._sites |= new
            packed.append(extras.pack_sites(sorted(new)))
        if (totals := self._info.allocations) and totals != self._totals:
            self._totals = replace(totals)
            packed.append(extras.pack_allocations(totals))
        return packed

    def write(self, batch: Batch, build_ids: Mapping[str, bytes]) -> None:
        """Append a batch, and those of `build_ids` that are new."""
        samples = batch.samples
        new = {path: id_ for path, id_ in build_ids.items() if self._build_ids.get(path) != id_}
        self._build_ids |= new
        packed = [features.pack_build_id(*item) for item in new.items()]
        packed += map(self._encoder.record, batch.records)
        self._latest = max(self._latest, int(samples["time"].max(initial=0)))
        self._latest = max([self._latest, *(each.time for each in batch.records)])
        packed += self._encode_accounting(batch)
        packed += self._encode_allocations(batch)
        self._append(b"".join(packed))
        for at in range(0, len(samples), _SAMPLES_PER_WRITE):
            piece = samples.take(slice(at, at + _SAMPLES_PER_WRITE))
            self._append(extras.pack_runtime_names(self._runtime_names, piece))
            self._append(self._encoder.samples(piece))
            self.samples += len(piece)
            if self._publishes_early:
                with self._user_errors():
                    self._destination.publish()
        if len(samples) or batch.records:
            self._marks_needed = 2  # A reader releases a record at the second mark after it.
        # A FINISHED_ROUND mark promises that nothing will follow that is older than the newest
        # record before the previous mark.
        if self._marks_needed and batch.time >= max(self._latest_at_mark, 1):
            self._append(record(UserRecordType.FINISHED_ROUND))
            self._latest_at_mark = self._latest
            self._marks_needed -= 1

    def finish(self) -> None:
        """Mark the recording as complete, and append the feature sections."""
        self._append(extras.pack_accounting(self._pending_counts) + extras.pack_end(self._info))
        if self._is_stream:
            return
        sections = self._machine_features()
        sections[Feature.EVENT_DESC] = features.pack_event_names(self._events())
        if self._build_ids:
            packed = (features.pack_build_id(*item) for item in self._build_ids.items())
            sections[Feature.BUILD_ID] = b"".join(packed)
        table, body = b"", b""
        for _, data in sorted(sections.items()):
            table += struct.pack("=QQ", self.size + 16 * len(sections) + len(body), len(data))
            body += data
        with self._user_errors():
            self._write_all(table + body)
            os.pwrite(self._fd, struct.pack("=Q", sum(1 << f for f in sections)), _FEATURE_MAP_AT)
        self.size += len(table + body)
        with self._user_errors():
            self._destination.complete()
