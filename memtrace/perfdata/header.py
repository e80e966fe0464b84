"""Reads a recording's header, and the attrs and feature sections that it points to."""

import struct
from dataclasses import dataclass, field

import numpy as np

from memtrace.model.errors import MemtraceError
from memtrace.perfdata.description import RecordingMetadata
from memtrace.perfdata.format import (
    FILE_HEADER_SIZE,
    MAGIC,
    PIPE_HEADER_SIZE,
    CorruptRecording,
    Feature,
)
from memtrace.perfdata.input import RecordingInput

_OLDEST_HEADER_SIZE = 72  # This oldest header has no feature bitmap
_SMALLEST_ATTR = 64
_MAX_PLAUSIBLE_SIZE = 1 << 44  # a larger size means a damaged file, not a truncated one
_COMPRESSOR_MAGIC = {
    b"\x1f\x8b": "gzip",
    b"\xfd7zXZ": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"BZh": "bzip2",
}


@dataclass
class FileHeader:
    """The size of the data section, and the metadata that is known before its first record."""

    metadata: RecordingMetadata
    data_size: int | None = None  # None if the data runs to the end of the input
    notes: list[str] = field(default_factory=list)


def _byte_order(recording: RecordingInput, start: bytes) -> str:
    """The file's byte order, from its magic number. Raises MemtraceError for other files."""
    for order in "<>":
        if start[:8] == struct.pack(order + "Q", MAGIC):
            return order
    if not start:
        raise MemtraceError(f"{recording.name} is empty; make a recording with `memtrace record`")
    advice = "make one with `memtrace record` or `perf record`"
    if start[:8] == b"PERFFILE":
        advice = "it has the format of perf before 3.4, so record it again"
    for signature, compressor in _COMPRESSOR_MAGIC.items():
        if start.startswith(signature):
            advice = f"it is packed with {compressor}, so pipe `{compressor} -dc` into `-i -`"
    raise MemtraceError(f"{recording.name} is not a perf.data file that memtrace reads; {advice}")


def read_header(recording: RecordingInput) -> FileHeader:
    """Read everything that precedes the records, and leave `recording` at the first of them."""
    start = recording.read_exactly(PIPE_HEADER_SIZE)
    order = _byte_order(recording, start)
    if len(start) < PIPE_HEADER_SIZE:
        raise CorruptRecording("it ends inside its header")
    header = FileHeader(RecordingMetadata(order))
    (size,) = struct.unpack_from(order + "Q", start, 8)
    if size == PIPE_HEADER_SIZE:
        return header
    if size < _OLDEST_HEADER_SIZE:
        raise CorruptRecording(f"its header claims a size of {size} bytes")
    if recording.size is None:
        recording.spool(start)
    whole = recording.section(0, size, "header").ljust(FILE_HEADER_SIZE, b"\0")
    entry_size, *attrs, data_offset, data_size = struct.unpack_from(order + "5Q", whole, 16)
    _read_attrs(recording, header.metadata, entry_size, *attrs)
    if data_offset < size or not recording.holds(data_offset, 0) or data_size > _MAX_PLAUSIBLE_SIZE:
        raise CorruptRecording(
            f"its data ({data_size} bytes from byte {data_offset}) is outside the file"
        )
    recording.position = data_offset
    if not data_size:
        header.notes.append(f"{recording.name} was not finished; reading what it holds")
    else:
        header.data_size = data_size
        if recording.holds(data_offset, data_size):
            _read_features(recording, header, _feature_bits(whole, order), data_offset + data_size)
    return header


def _read_attrs(
    recording: RecordingInput, metadata: RecordingMetadata, entry_size: int, offset: int, size: int
) -> None:
    table = recording.section(offset, size, "list of events")
    if entry_size < _SMALLEST_ATTR + 16 or size % entry_size:
        raise CorruptRecording(f"its list of events has {size} bytes in entries of {entry_size}")
    for end in range(entry_size, size + 1, entry_size):
        ids_offset, ids_size = struct.unpack_from(metadata.order + "QQ", table, end - 16)
        ids = recording.section(ids_offset, ids_size, "list of event ids")
        metadata.add_event(table[end - entry_size : end - 16], ids)


def _feature_bits(header: bytes, order: str) -> list[int]:
    """The features that are present, from a bitmap that is an array of the writer's longs.

    The width of a long is not stored. perf always sets HEADER_HOSTNAME, which shows the right one.
    """
    readings = []
    for width in (8, 4):
        longs = np.frombuffer(header[72:104], f"{order}u{width}").astype(f"<u{width}")
        bits = np.unpackbits(longs.view(np.uint8), bitorder="little")
        readings.append(np.flatnonzero(bits).tolist())
    return next((bits for bits in readings if Feature.HOSTNAME in bits), readings[0])


def _read_features(
    recording: RecordingInput, header: FileHeader, bits: list[int], table_offset: int
) -> None:
    metadata = header.metadata
    is_truncated = not recording.holds(table_offset, 16 * len(bits))
    table = (
        b"" if is_truncated else recording.section(table_offset, 16 * len(bits), "feature table")
    )
    sections = list(struct.iter_unpack(metadata.order + "QQ", table))
    for index, (bit, (offset, size)) in enumerate(zip(bits, sections, strict=False)):
        if not recording.holds(offset, size):
            # Sections are written in order, so truncation removes all the later ones too.
            if offset + size > _MAX_PLAUSIBLE_SIZE or any(
                later[1] and recording.holds(*later) for later in sections[index:]
            ):
                raise CorruptRecording(f"its feature {bit} would end outside the file")
            is_truncated = True
        elif bit in set(Feature):
            metadata.add_feature(bit, recording.section(offset, size, f"feature {bit}"))
    if is_truncated:
        header.notes.append(
            f"{recording.name} is truncated after its samples; names of events, build ids and "
            "nodes may be missing"
        )
