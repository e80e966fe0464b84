"""Reads a recording's data section as blocks of kernel records, decompressed and of bounded size.

perf's own records, which describe the recording, are passed to its metadata instead. This is also
where a truncated or unfinished file is noticed.
"""

import struct
from collections.abc import Iterator

from memtrace.perfdata.format import CorruptRecording, UserRecordType
from memtrace.perfdata.framing import NotARecord, RecordBlock, RecordFramer, RecordRun
from memtrace.perfdata.header import FileHeader
from memtrace.perfdata.input import RecordingInput

CHUNK = 8 << 20
_DECOMPRESS_STEP = 256  # compressed bytes at a time, as zstd can expand each to 32,768
# A guard against decompression bombs: real samples take several compressed bytes each.
_INITIAL_RECORD_BUDGET, _RECORDS_PER_BYTE = 1 << 19, 16


class Decompressor:
    """Decompresses the single zstd stream that continues through all compressed records."""

    def __init__(self, order: str) -> None:
        import zstandard

        self._order = order
        self._stream = zstandard.ZstdDecompressor().decompressobj(read_across_frames=True)
        self._error = zstandard.ZstdError
        self._record_budget = _INITIAL_RECORD_BUDGET
        self.framer = RecordFramer(order)

    def feed(self, record: bytes) -> Iterator[RecordRun | bytes]:
        """Decompress one record, and yield its contents as RecordFramer.feed does."""
        payload = record[8:]
        if _record_type(record, self._order) == UserRecordType.COMPRESSED2:
            (size,) = struct.unpack_from(self._order + "Q", payload)
            if size > len(payload) - 8:
                raise CorruptRecording(f"{size} compressed bytes would end outside their record")
            payload = payload[8 : 8 + size]
        self._record_budget += _RECORDS_PER_BYTE * len(payload)
        pieces = bytearray()
        try:
            for at in range(0, len(payload), _DECOMPRESS_STEP):
                pieces += self._stream.decompress(payload[at : at + _DECOMPRESS_STEP])
                if len(pieces) > CHUNK // 4 or at + _DECOMPRESS_STEP >= len(payload):
                    yield from self._frame(bytes(pieces))
                    pieces.clear()
        except (self._error, NotARecord) as error:
            raise CorruptRecording(f"its compressed data is not valid: {error}") from None

    def _frame(self, data: bytes) -> Iterator[RecordRun | bytes]:
        for item in self.framer.feed(data):
            self._record_budget -= len(item.starts) if isinstance(item, RecordRun) else 1
            if self._record_budget < 0:
                raise CorruptRecording(
                    f"it unpacks to over {_RECORDS_PER_BYTE} records for each byte"
                )
            yield item


def _record_type(record: bytes, order: str) -> int:
    return int(struct.unpack_from(order + "I", record)[0])


def read_blocks(
    recording: RecordingInput, header: FileHeader, chunk_size: int | None = None
) -> Iterator[RecordBlock]:
    """Yield the blocks. perf's own records reach the metadata before their block is yielded."""
    order, chunk_size = header.metadata.order, chunk_size or CHUNK
    runs: list[RecordRun] = []
    size = 0
    for run in _read_runs(recording, header, chunk_size):
        if run:
            runs.append(run)
            size += len(run.data) + 256  # Each run has an overhead of its own.
        if runs and (not run or size >= chunk_size):
            block, runs, size = RecordBlock(runs, order), [], 0
            yield block


def _read_runs(
    recording: RecordingInput, header: FileHeader, chunk_size: int
) -> Iterator[RecordRun | None]:
    """Yield runs of kernel records, and None after the last run of each read."""
    metadata = header.metadata
    framer, decompressor = RecordFramer(metadata.order), None
    end = recording.position + (header.data_size or 1 << 64)
    has_garbage = any_run = False
    while not has_garbage and (chunk := _next_chunk(recording, framer, end, chunk_size)):
        try:
            for item in framer.feed(chunk):
                items = iter([item])
                if isinstance(item, bytes) and _record_type(item, metadata.order) in _COMPRESSED:
                    decompressor = decompressor or Decompressor(metadata.order)
                    items = decompressor.feed(item)
                for inner in items:
                    if isinstance(inner, RecordRun):
                        any_run = True
                        yield inner
                    else:
                        metadata.add_record(inner)
        except NotARecord as error:
            # A stream can end in perf's own messages, and a file in zeros after a crash.
            if header.data_size or not any_run:
                raise CorruptRecording(
                    f"{error} at byte {recording.position - len(framer.rest)}"
                ) from None
            has_garbage = True
        yield None
    stop = recording.position - len(framer.rest)
    unfinished = framer.rest or framer.skip or (decompressor and decompressor.framer.rest)
    if has_garbage:
        header.notes.append(
            f"{recording.name} has no records from byte {stop} on; ignoring the rest"
        )
    elif (framer.rest or framer.skip) and recording.position == end:
        raise CorruptRecording(f"the record at byte {stop} would end outside its data")
    elif unfinished or (header.data_size and recording.position < end):
        header.notes.append(
            f"{recording.name} is truncated at byte {recording.position}; "
            "only the samples before the cut were read"
        )
    elif metadata.extras.present and not metadata.extras.ended:
        header.notes.append(f"{recording.name} was not finished; reading what it holds")


_COMPRESSED = (UserRecordType.COMPRESSED, UserRecordType.COMPRESSED2)


def _next_chunk(recording: RecordingInput, framer: RecordFramer, end: int, size: int) -> bytes:
    if recording.position >= end:
        return b""
    until = min(recording.position + size, end)
    if recording.size is not None and recording.position < recording.size:
        # Reading a partial record again is cheaper than joining it to the next chunk.
        recording.position -= len(framer.rest)
        framer.rest = b""
    return recording.read(until - recording.position)
