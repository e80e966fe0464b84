"""Reading a recording's header, and the sections that it points at."""

import struct
from dataclasses import dataclass, field

import numpy as np

from memtrace.model.errors import MemtraceError
from memtrace.perfdata.description import Description
from memtrace.perfdata.format import FILE_HEADER_SIZE, MAGIC, PIPE_HEADER_SIZE, Damaged, Feature
from memtrace.perfdata.input import Input

_OLDEST_HEADER_SIZE = 72  # it has no feature map
_SMALLEST_ATTR = 64
_IMPOSSIBLE = 1 << 44  # no recording that was merely cut short was this large
_PACKED = {b"\x1f\x8b": "gzip", b"\xfd7zXZ": "xz", b"\x28\xb5\x2f\xfd": "zstd", b"BZh": "bzip2"}


@dataclass
class Header:
    """Where the records are, and what is known before the first."""

    description: Description
    data_size: int | None = None  # None: up to the end of the input
    notes: list[str] = field(default_factory=list)


def _byte_order(source: Input, start: bytes) -> str:
    for order in "<>":
        if start[:8] == struct.pack(order + "Q", MAGIC):
            return order
    if not start:
        raise MemtraceError(f"{source.name} is empty; make a recording with `memtrace record`")
    cure = "make one with `memtrace record` or `perf record`"
    if start[:8] == b"PERFFILE":
        cure = "it has the format of perf before 3.4, so record it again"
    for signature, packer in _PACKED.items():
        if start.startswith(signature):
            cure = f"it is packed with {packer}, so pipe `{packer} -dc` into `-i -`"
    raise MemtraceError(f"{source.name} is not a perf.data file that memtrace reads; {cure}")


def read_header(source: Input) -> Header:
    """Read what comes before the records, and leave `source` at the first of them."""
    start = source.read_exactly(PIPE_HEADER_SIZE)
    order = _byte_order(source, start)
    if len(start) < PIPE_HEADER_SIZE:
        raise Damaged("it ends inside its header")
    header = Header(Description(order))
    (size,) = struct.unpack_from(order + "Q", start, 8)
    if size == PIPE_HEADER_SIZE:
        return header
    if size < _OLDEST_HEADER_SIZE:
        raise Damaged(f"its header claims a size of {size} bytes")
    if source.size is None:
        source.spool(start)
    whole = source.section(0, size, "header").ljust(FILE_HEADER_SIZE, b"\0")
    entry_size, *attrs, data_offset, data_size = struct.unpack_from(order + "5Q", whole, 16)
    _read_attrs(source, header.description, entry_size, *attrs)
    if data_offset < size or not source.holds(data_offset, 0) or data_size > _IMPOSSIBLE:
        raise Damaged(f"its data ({data_size} bytes from byte {data_offset}) is outside the file")
    source.position = data_offset
    if not data_size:
        header.notes.append(f"{source.name} was not finished; reading what it holds")
    else:
        header.data_size = data_size
        if source.holds(data_offset, data_size):
            _read_features(source, header, _feature_bits(whole, order), data_offset + data_size)
    return header


def _read_attrs(source: Input, into: Description, entry_size: int, offset: int, size: int) -> None:
    table = source.section(offset, size, "list of events")
    if entry_size < _SMALLEST_ATTR + 16 or size % entry_size:
        raise Damaged(f"its list of events has {size} bytes in entries of {entry_size}")
    for end in range(entry_size, size + 1, entry_size):
        ids_offset, ids_size = struct.unpack_from(into.order + "QQ", table, end - 16)
        ids = source.section(ids_offset, ids_size, "list of event ids")
        into.add_event(table[end - entry_size : end - 16], ids)


def _feature_bits(header: bytes, order: str) -> list[int]:
    """The map is an array of longs. perf always names the host, which tells how wide they are."""
    readings = []
    for width in (8, 4):
        longs = np.frombuffer(header[72:104], f"{order}u{width}").astype(f"<u{width}")
        bits = np.unpackbits(longs.view(np.uint8), bitorder="little")
        readings.append(np.flatnonzero(bits).tolist())
    return next((bits for bits in readings if Feature.HOSTNAME in bits), readings[0])


def _read_features(source: Input, header: Header, bits: list[int], table_offset: int) -> None:
    description = header.description
    cut = not source.holds(table_offset, 16 * len(bits))
    table = b"" if cut else source.section(table_offset, 16 * len(bits), "feature table")
    sections = list(struct.iter_unpack(description.order + "QQ", table))
    for index, (bit, (offset, size)) in enumerate(zip(bits, sections, strict=False)):
        if not source.holds(offset, size):
            # Sections are written in order, so a cut takes all the later ones too.
            if offset + size > _IMPOSSIBLE or any(
                later[1] and source.holds(*later) for later in sections[index:]
            ):
                raise Damaged(f"its feature {bit} would end outside the file")
            cut = True
        elif bit in set(Feature):
            description.add_feature(bit, source.section(offset, size, f"feature {bit}"))
    if cut:
        header.notes.append(
            f"{source.name} is truncated after its samples; names of events, build ids and "
            "nodes may be missing"
        )
