"""Parses and encodes the feature sections (HEADER_*) that memtrace uses.

Each `pack_` function is the inverse of the parser before it.
"""

import math
import os
import re
import struct
from collections.abc import Iterator, Sequence

import numpy as np

from memtrace.model.perf.attr import Attr
from memtrace.model.perf.records import MODE_KERNEL, MODE_USER
from memtrace.model.units import MAX_CPUS, parse_cpus
from memtrace.perfdata.format import MISC_BUILD_ID_SIZE, RECORD_HEADER, UserRecordType

Ranges = tuple[tuple[int, int, int], ...]
_SMALLEST_BLOCK = 16 << 20
_MAX_RANGES = 1 << 16


class SectionCursor:
    """Reads a section sequentially. Reading past its end raises ValueError."""

    def __init__(self, data: bytes, order: str) -> None:
        self._data, self._at, self.order = data, 0, order

    @property
    def left(self) -> int:
        """The number of bytes not yet read."""
        return len(self._data) - self._at

    def take(self, size: int) -> bytes:
        """Read `size` bytes."""
        if not 0 <= size <= self.left:
            raise ValueError("a size points outside it")
        self._at += size
        return self._data[self._at - size : self._at]

    def numbers(self, layout: str) -> tuple[int, ...]:
        """Read the integers of a `struct` format."""
        return struct.unpack(self.order + layout, self.take(struct.calcsize("=" + layout)))

    def string(self) -> str:
        """Read a string, which is stored as a length and that many bytes of padded text."""
        return c_string(self.take(*self.numbers("I")))


def c_string(data: bytes) -> str:
    """The text before the first NUL."""
    return os.fsdecode(data.partition(b"\0")[0])


def padded(text: str) -> bytes:
    """Encode text, terminated and padded with NULs to a multiple of 8 bytes."""
    data = os.fsencode(text)
    return data + bytes(8 - len(data) % 8)


def pack_string(text: str) -> bytes:
    """Encode text as SectionCursor.string reads it."""
    return struct.pack("=I", len(padded(text))) + padded(text)


def event_names(cursor: SectionCursor) -> Iterator[str]:
    """Parse HEADER_EVENT_DESC: the name of each event, in the order of the attrs."""
    count, attr_size = cursor.numbers("II")
    for _ in range(count):
        cursor.take(attr_size)
        (ids,) = cursor.numbers("I")
        yield cursor.string()
        cursor.take(8 * ids)


def pack_event_names(events: Sequence[tuple[Attr, str, int]]) -> bytes:
    """Encode HEADER_EVENT_DESC for events given as (attr, name, id)."""
    return struct.pack("=II", len(events), Attr.size) + b"".join(
        attr.pack() + struct.pack("=I", 1) + pack_string(name) + struct.pack("=Q", number)
        for attr, name, number in events
    )


def build_ids(cursor: SectionCursor) -> Iterator[tuple[str, bytes]]:
    """Parse HEADER_BUILD_ID, a series of records: (path, build id) for the host's binaries.

    Before perf 5.11 the size is not stored, and a shorter id is padded to 20 bytes with zeros.
    """
    while cursor.left:
        _, misc, size = cursor.numbers(RECORD_HEADER)
        _pid, stored, path = cursor.take(4), cursor.take(24), c_string(cursor.take(size - 36))
        if misc & 7 in (0, MODE_KERNEL, MODE_USER):
            yield path, stored[: min(stored[20], 20) if misc & MISC_BUILD_ID_SIZE else 20]


def pack_build_id(path: str, build_id: bytes) -> bytes:
    """Encode one record of HEADER_BUILD_ID, which is also valid in the data section."""
    in_kernel = (path.startswith("[") and path != "[vdso]") or ".ko" in path[-7:]
    misc = MISC_BUILD_ID_SIZE | (MODE_KERNEL if in_kernel else MODE_USER)
    body = struct.pack("=i20sB3x", -1, build_id, min(len(build_id), 20)) + padded(path) + bytes(4)
    return struct.pack("=" + RECORD_HEADER, UserRecordType.BUILD_ID, misc, 8 + len(body)) + body


def cpu_nodes(cursor: SectionCursor) -> dict[int, int]:
    """Parse HEADER_NUMA_TOPOLOGY: the node of each CPU."""
    nodes: dict[int, int] = {}
    listed = 0
    for _ in range(*cursor.numbers("I")):
        node, _total, _free = cursor.numbers("IQQ")
        for part in cursor.string().split(","):
            cpus = parse_cpus(part)
            nodes |= dict.fromkeys(cpus, node)
            if (listed := listed + len(cpus)) > MAX_CPUS:
                raise ValueError("it lists too many CPUs")
    return nodes


def pack_cpu_nodes(nodes: dict[int, int], memory: Ranges) -> bytes:
    """Encode HEADER_NUMA_TOPOLOGY. Free memory is unknown, and is written as 0."""
    numbers = sorted({*nodes.values(), *(node for _, _, node in memory)})
    return struct.pack("=I", len(numbers)) + b"".join(
        struct.pack(
            "=IQQ",
            number,
            sum(end - start for start, end, owner in memory if owner == number) >> 10,
            0,
        )
        + pack_string(",".join(str(cpu) for cpu in sorted(nodes) if nodes[cpu] == number))
        for number in numbers
    )


def cache_sizes(cursor: SectionCursor) -> dict[str, int]:
    """Parse HEADER_CACHE: the bytes of each level of data cache that the first CPU has."""
    version, count = cursor.numbers("II")
    if version != 1:
        raise ValueError(f"it has version {version}")
    sizes: dict[str, int] = {}
    for _ in range(count):  # perf lists each distinct cache, in the order of the CPUs.
        level, _line_size, _sets, _ways = cursor.numbers("IIII")
        kind, size, _cpus = cursor.string(), cursor.string(), cursor.string()
        if kind in ("Data", "Unified") and (kilobytes := re.fullmatch(r"([1-9]\d{0,9})K", size)):
            sizes.setdefault(f"L{level}", int(kilobytes[1]) << 10)
    return dict(sorted(sizes.items()))


def memory_ranges(cursor: SectionCursor) -> Ranges:
    """Parse HEADER_MEM_TOPOLOGY, a bitmap of memory blocks per node, into (start, end, node).

    A block that two nodes claim is left out.
    """
    version, block_size, count = cursor.numbers("QQQ")
    if version != 1 or count > 4096:
        raise ValueError(f"it has version {version} and {count} nodes")
    owners = np.full(0, -1, np.int32)  # -1 for no node, -2 for several
    for _ in range(count):
        node, _, bits = cursor.numbers("QQQ")
        if bits > 1 << 22 or node > 4096 or bits * block_size >> 64:
            raise ValueError("a node is too large")
        longs = np.frombuffer(cursor.take((bits + 63) // 64 * 8), cursor.order + "u8")
        flags = np.unpackbits(longs.astype("<u8").view(np.uint8), count=bits, bitorder="little")
        blocks = np.flatnonzero(flags)
        if bits > len(owners):
            owners = np.pad(owners, (0, bits - len(owners)), constant_values=-1)
        owners[blocks] = np.where(owners[blocks] == -1, node, -2)
    edges = np.flatnonzero(np.diff(owners, prepend=-1, append=-1))
    if len(edges) > _MAX_RANGES:
        raise ValueError("it has too many ranges")
    runs = zip(edges[:-1].tolist(), edges[1:].tolist(), owners[edges[:-1]].tolist(), strict=True)
    return tuple(
        (start * block_size, end * block_size, node) for start, end, node in runs if node >= 0
    )


def pack_memory_ranges(memory: Ranges) -> bytes:
    """Encode HEADER_MEM_TOPOLOGY, with the largest block size that fits the ranges."""
    block_size = math.gcd(*(edge for start, end, _ in memory for edge in (start, end)))
    block_size = max(block_size, _SMALLEST_BLOCK)
    maps: dict[int, int] = {}
    for start, end, node in memory:
        blocks = (1 << -(-end // block_size)) - (1 << start // block_size)
        maps[node] = maps.get(node, 0) | blocks
    packed = struct.pack("=QQQ", 1, block_size, len(maps))
    for node, blocks in sorted(maps.items()):
        bits = blocks.bit_length()
        longs = np.frombuffer(blocks.to_bytes((bits + 63) // 64 * 8, "little"), "<u8")
        packed += struct.pack("=QQQ", node, bits, bits) + longs.astype("=u8").tobytes()
    return packed
