"""Reads a perf.data file or stream, written by memtrace or by perf, as batches of samples."""

import struct
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from memtrace.model.errors import MemtraceError
from memtrace.model.perf import records
from memtrace.model.perf.records import Mmap
from memtrace.model.program.runtimes import RUNTIME_FIELDS
from memtrace.model.stream import Accounting, Batch
from memtrace.perfdata.blocks import read_blocks
from memtrace.perfdata.description import ARM_SPE
from memtrace.perfdata.directory import DirectoryParts, header_file
from memtrace.perfdata.format import CorruptRecording
from memtrace.perfdata.framing import RecordBlock
from memtrace.perfdata.header import read_header
from memtrace.perfdata.input import RecordingInput
from memtrace.perfdata.parser import BlockParser
from memtrace.perfdata.rounds import MAX_HELD, ReorderBuffer
from memtrace.perfdata.stackcopies import PendingStackCopies

MAX_ROWS = 1 << 18  # the most in one batch
_MAX_LOOK_AHEAD = 32 << 20  # bytes of records held while looking for the first sample


class PerfDataReader:
    """An open recording, where the path "-" is standard input. It can be iterated only once."""

    def __init__(self, path: str) -> None:
        self.path = header_file(path)
        self._only_code = False
        self._input = RecordingInput(self.path)
        self._stack = ExitStack()
        self._stack.callback(self._input.close)
        self._parts: DirectoryParts | None = None
        # Set by a caller that will unwind copied stacks.
        self.copies: PendingStackCopies | None = None
        try:
            with self._user_errors():
                self._header = read_header(self._input)
                self._metadata = self._header.metadata
                self.notes = self._header.notes
                self._blocks = read_blocks(self._input, self._header)
                self._read_ahead: deque[RecordBlock] = deque()
                if self._metadata.is_part_of_directory:
                    self._parts = DirectoryParts(self.path, self._header, self._stack)
                self._check(self._look_ahead())
                self.info = self._metadata.info()
        except BaseException:
            self.close()
            raise

    @property
    def size(self) -> int | None:
        """The size of the recording in bytes, or None for a stream."""
        if self._input.size is None:
            return None
        return sum(each.size or 0 for each in self._inputs)

    @property
    def _inputs(self) -> list[RecordingInput]:
        return [self._input, *(self._parts.inputs if self._parts else ())]

    @property
    def position(self) -> int:
        """The number of bytes read so far."""
        return sum(each.position for each in self._inputs)

    def close(self) -> None:
        """Close the recording's files."""
        self._stack.close()

    @contextmanager
    def _user_errors(self) -> Iterator[None]:
        """Turn low-level errors into messages that name the file."""
        name = self._input.name
        try:
            yield
        except (CorruptRecording, struct.error) as error:
            cause = (
                error
                if isinstance(error, CorruptRecording)
                else "a record is too short for its type"
            )
            raise MemtraceError(f"{name} is damaged: {cause}; copy or record it again") from None
        except OSError as error:
            raise MemtraceError(f"cannot read {name}: {error.strerror}") from None

    def _look_ahead(self) -> bool:
        """Read up to the first sample, as the metadata precedes it. Returns whether one came."""
        size = 0
        for block in self._blocks:
            self._read_ahead.append(block)
            if (block.kinds == records.SAMPLE).any():
                return True
            if (size := size + len(block.data) + 1024) > _MAX_LOOK_AHEAD:
                break
        return False

    def _check(self, has_samples: bool) -> None:
        """Reject a recording that cannot be read, and warn of the parts that are skipped."""
        name, metadata = self._input.name, self._metadata
        if not metadata.attrs:
            raise CorruptRecording("it describes no event")
        if metadata.is_part_of_directory and len(self._inputs) == 1 and not has_samples:
            raise MemtraceError(
                f"{name} is a part of what `perf record --threads` wrote; name its directory, "
                "which also has data.0 and the others"
            )
        if metadata.trace == ARM_SPE:
            message = (
                f"{name} holds Arm SPE trace data, which memtrace does not decode; convert it to "
                "samples with `perf inject --itrace=M --strip -i FILE -o NEW`"
            )
            if not has_samples:
                raise MemtraceError(message)
            self.notes.append(message)
        elif metadata.trace:
            self.notes.append(f"{name} also holds {metadata.trace} trace data, which is skipped")
        for feature, reason in metadata.unreadable.items():
            self.notes.append(f"ignoring the damaged {feature} section of {name}: {reason}")

    def batches(self, fields: frozenset[str], records: bool, ordered: bool) -> Iterator[Batch]:
        """Yield the samples, with those of the sampled `fields` that the recording has.

        With `records`, each batch has the sideband records needed to symbolize its samples, and a
        `time` column to look them up by. If the file has no times, that column is the order in the
        file. With `ordered`, rows are in time order. A `data_src` that says "not available" is not
        changed to NA.
        """
        with self._user_errors():
            for batch in self._batches(fields, records, ordered):
                samples = batch.samples
                while len(samples) > MAX_ROWS:
                    part = Batch(samples.take(slice(MAX_ROWS)), batch.records)
                    samples, batch.records = samples.take(slice(MAX_ROWS, None)), []
                    part.time = min(int(samples["time"].min()), batch.time)
                    part.timed_counts, batch.timed_counts = batch.timed_counts, []
                    part.accounting, batch.accounting = batch.accounting, Accounting()
                    yield _count_samples(part)
                batch.samples = samples
                yield _count_samples(batch)

    def mappings(self) -> Iterator[Mmap]:
        """Yield every executable mapping. Use this instead of `batches`, not as well."""
        self._only_code = True
        for batch in self.batches(frozenset(), records=True, ordered=False):
            yield from (record for record in batch.records if isinstance(record, Mmap))

    def _all_blocks(self) -> Iterator[RecordBlock]:
        while self._read_ahead:
            yield self._read_ahead.popleft()
        yield from self._blocks

    def _blocks_with_watermarks(self, in_order: bool) -> Iterator[tuple[RecordBlock, int]]:
        """Yield each block with a time that nothing after it precedes, or 0 if none is known."""
        yield from ((block, 0) for block in self._all_blocks())
        if self._parts and in_order:
            time_parser = BlockParser(self._metadata, frozenset({"time"}), sideband=False)
            yield from self._parts.in_time_order(time_parser.earliest)
        elif self._parts:
            yield from ((block, 0) for block in self._parts.in_any_order())

    def _batches(self, fields: frozenset[str], sideband: bool, ordered: bool) -> Iterator[Batch]:
        extras = self._metadata.extras
        wanted = (fields | {"time"} if sideband or ordered else fields) & self.info.fields
        if wanted & RUNTIME_FIELDS:
            wanted |= {"time", "tid"}
        parser = BlockParser(
            self._metadata, wanted, sideband, times_losses=ordered, copies=self.copies
        )
        parser.only_code = self._only_code
        rounds = (
            ReorderBuffer(ordered, self.size is None) if parser.timed and "time" in wanted else None
        )
        watermarks: deque[int] = deque()

        def blocks() -> Iterator[RecordBlock]:
            for block, watermark in self._blocks_with_watermarks(in_order=bool(rounds)):
                watermarks.append(watermark)
                yield block

        for block in parser.prepared(blocks()):
            parsed, watermark = parser.parse(block, not extras.present), watermarks.popleft()
            if "alloc_origin" in parsed.samples:
                parsed.samples["alloc_origin"] = extras.site_codes(parsed.samples["alloc_origin"])
            extras.runtime_names.complete(parsed.samples, wanted)
            if rounds:
                rounds.advance_watermark(watermark)
                batch = rounds.add(parsed.samples, parsed.records, parsed.rounds)
            else:
                batch = Batch(parsed.samples, parsed.records)
            batch.accounting = parsed.accounting
            stored, timed = extras.take_counts(parsed.samples["time"] if rounds else None)
            batch.accounting.add(stored)
            batch.timed_counts = parsed.timed_counts + timed
            yield batch
        last = rounds.finish() if rounds else Batch()
        last.accounting, last.timed_counts = extras.take_counts(np.empty(0, np.uint64))
        if rounds and rounds.late and (ordered or rounds.forced):
            why = f"; memtrace sorts {MAX_HELD:,} at a time" if rounds.forced else ""
            self.notes.append(f"{rounds.late:,} samples were read out of time order{why}")
        yield last


def _count_samples(batch: Batch) -> Batch:
    batch.accounting.add(Accounting(seen=len(batch.samples), counted=len(batch.samples)))
    return batch
