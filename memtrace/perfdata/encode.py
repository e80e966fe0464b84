"""Encodes samples and sideband records exactly as the kernel would have written them."""

import struct
from dataclasses import replace

import numpy as np

from memtrace.model.fields import SAMPLED, sample_type
from memtrace.model.perf import datasrc, records
from memtrace.model.perf.attr import PRECISE_SHIFT, Attr, Flag, Sample
from memtrace.model.perf.records import Cgroup, Comm, Fork, Mmap, Record
from memtrace.model.samples import NA, Column, Index, Samples, constant, map_distinct
from memtrace.model.stream import Info
from memtrace.model.text import RAW_STACKS, label
from memtrace.perfdata.decode import WEIGHT_PARTS
from memtrace.perfdata.extras import raw_fields
from memtrace.perfdata.features import padded
from memtrace.perfdata.format import CONTEXT_KERNEL, CONTEXT_USER, RECORD_HEADER, SAMPLE_ORDER

# For each PERF_SAMPLE_* part, the first field that the field table stores in it.
_FIELD_OF = {sampled.bit: name for name, sampled in reversed(SAMPLED.items())}
_FIELD_OF[Sample.WEIGHT] = "local_weight"
_KEPT_FLAGS = (
    Flag.EXCLUDE_USER
    | Flag.EXCLUDE_KERNEL
    | Flag.EXCLUDE_HV
    | Flag.FREQ
    | 3 << PRECISE_SHIFT
    | Flag.USE_CLOCKID
)
_SIDEBAND_FLAGS = Flag.MMAP | Flag.MMAP2 | Flag.MMAP_DATA | Flag.COMM | Flag.COMM_EXEC | Flag.TASK
_UNKNOWN_ID = 0xFFFFFFFF
_MAX_FRAMES = 8000  # The size of a record, a 16-bit number, allows no more


def stored_attrs(info: Info) -> list[Attr]:
    """The attr to store for each event. It gives the samples' layout, not how BPF took them."""
    in_body = info.fields - {"id", "event", "cpumode"}
    parts = sample_type(in_body) | Sample.TID | Sample.TIME | Sample.PERIOD
    if "addr" in info.fields:
        parts |= Sample.DATA_SRC  # `perf mem report` refuses a file without it.
    if raw_fields(info):
        parts |= Sample.RAW
    if parts & Sample.WEIGHT_STRUCT and not info.fields & {"ins_lat", "retire_lat"}:
        parts ^= Sample.WEIGHT_STRUCT | Sample.WEIGHT  # 32 bits of nanoseconds are only 4 s
    if len(info.events) > 1:
        parts |= Sample.IDENTIFIER
    return [
        replace(
            event.attr,
            size=Attr.size,
            sample_type=int(parts),
            read_format=0,
            flags=int(event.attr.flags & _KEPT_FLAGS | _SIDEBAND_FLAGS | Flag.SAMPLE_ID_ALL),
        )
        for event in info.events
    ]


def record(kind: int, body: bytes = b"", misc: int = 0) -> bytes:
    """Put a record header in front of `body`."""
    return struct.pack("=" + RECORD_HEADER, kind, misc, 8 + len(body)) + body


def _na_as(column: Column, otherwise: int = 0) -> Column:
    """Replace NA by `otherwise`."""
    return np.where(column == NA, np.uint64(otherwise), column)


def _pack_u32_pair(first: Column, second: Column) -> Column:
    """Pack two columns of u32 into one of words. NA becomes -1."""
    return np.stack([first, second], axis=1).astype(np.uint32).view(np.uint64)[:, 0]


def _call_chain(code: int) -> list[int]:
    """The words of a call chain: its length, and its frames with PERF_CONTEXT_* markers."""
    if code == NA:
        return [0]
    words = []
    previous = None
    for address in RAW_STACKS[code][:_MAX_FRAMES]:
        context = CONTEXT_KERNEL if address >> 63 else CONTEXT_USER
        if context != previous:
            words.append(context)
        words.append(address)
        previous = context
    return [len(words[:_MAX_FRAMES]), *words[:_MAX_FRAMES]]


def _concatenated_ranges(starts: Index, lengths: Index) -> Index:
    """Concatenate range(start, start + length) for each start and length."""
    return np.repeat(starts - np.cumsum(lengths) + lengths, lengths) + np.arange(lengths.sum())


class RecordEncoder:
    """Encodes the records of one recording. The events of `info` get ids from 1 up."""

    def __init__(self, info: Info) -> None:
        self.attrs = stored_attrs(info)
        self._raw_fields = raw_fields(info)
        self._ids = {label(event.name): at + 1 for at, event in enumerate(info.events)}
        self._parts = [part for part in SAMPLE_ORDER if self.attrs[0].sample_type & part]

    def _words(self, part: Sample, samples: Samples) -> list[Column]:
        """The words of one PERF_SAMPLE_* part, other than the call chain, as columns."""
        zeros = constant(0, len(samples))
        if part == Sample.IDENTIFIER:
            return [map_distinct(samples["event"], self._ids.__getitem__)]
        if part == Sample.TID:
            return [_pack_u32_pair(samples.get("pid"), samples.get("tid"))]
        if part == Sample.CPU:
            return [_pack_u32_pair(samples["cpu"], zeros)]
        if part == Sample.DATA_SRC:
            return [_na_as(samples.get("data_src"), datasrc.NOT_AVAILABLE)]
        if part == Sample.RAW:  # This holds its size, four bytes of padding, and the fields.
            size = constant(4 + 8 * len(self._raw_fields), len(samples))
            return [_pack_u32_pair(size, zeros), *(samples[name] for name in self._raw_fields)]
        if part == Sample.WEIGHT_STRUCT:
            word = zeros
            for name, (shift, width) in WEIGHT_PARTS.items():
                value = np.minimum(_na_as(samples.get(name)), (1 << width) - 1)
                word = word | value << np.uint64(shift)
            return [word]
        return [_na_as(samples[_FIELD_OF[part]])]

    def samples(self, samples: Samples) -> memoryview:
        """Encode a sample record for each row.

        The fixed-size parts are built as one table, and the call chains are then inserted into it.
        """
        words = [constant(0, len(samples))]  # the header
        for part in self._parts:
            if part == Sample.CALLCHAIN:
                chain_at = len(words)
            else:
                words += self._words(part, samples)
        table = np.stack(words, axis=1, out=np.empty((len(samples), len(words)), np.uint64))
        headers = table.view(np.uint16)
        table.view(np.uint32)[:, 0] = records.SAMPLE
        headers[:, 2] = _na_as(samples.get("cpumode"), records.MODE_USER)
        headers[:, 3] = 8 * table.shape[1]
        if Sample.CALLCHAIN not in self._parts:
            return table.data.cast("B")
        codes, inverse = np.unique(samples["frames"], return_inverse=True)
        chains = [_call_chain(code) for code in codes.tolist()]
        pool = np.array([word for chain in chains for word in chain], np.uint64)
        sizes = np.array([len(chain) for chain in chains])
        lengths = sizes[inverse]
        headers[:, 3] += (8 * lengths).astype(np.uint16)
        positions = np.arange(len(table)) * table.shape[1] + chain_at
        chained = pool[_concatenated_ranges((np.cumsum(sizes) - sizes)[inverse], lengths)]
        return np.insert(table.ravel(), np.repeat(positions, lengths), chained).data.cast("B")

    def _trailer(self, time: int, pid: int = _UNKNOWN_ID, tid: int = _UNKNOWN_ID) -> bytes:
        """The sample_id that ends every record other than a sample."""
        trailer = struct.pack("=IIQ", pid, tid, time)
        if Sample.CPU in self._parts:
            trailer += bytes(8)
        if Sample.IDENTIFIER in self._parts:
            trailer += struct.pack("=Q", 1)
        return trailer

    def lost(self, samples: int, others: int, time: int) -> bytes:
        """Encode losses as both LOST and LOST_SAMPLES records, since perf reports each apart."""
        packed = record(records.LOST, struct.pack("=QQ", 1, samples + others) + self._trailer(time))
        if samples:
            packed += record(records.LOST_SAMPLES, struct.pack("=Q", samples) + self._trailer(0))
        return packed

    def record(self, item: Record) -> bytes:
        """Encode a sideband record. This is the inverse of `records.parse_record`."""
        if isinstance(item, Cgroup):
            body = struct.pack("=Q", item.id) + padded(item.path)
            return record(records.CGROUP, body + self._trailer(item.time))
        misc = records.MODE_KERNEL if item.pid == records.KERNEL_PID else records.MODE_USER
        if isinstance(item, Mmap):
            kind = records.MMAP2
            if not item.prot & records.PROT_EXEC:
                misc |= records.MISC_MMAP_DATA
            body = struct.pack("=IIQQQ", item.pid, item.tid, item.start, item.length, item.offset)
            if item.build_id:
                misc |= records.MISC_MMAP_BUILD_ID
                body += struct.pack("=B3x20s", len(item.build_id), item.build_id)
            else:
                body += struct.pack("=IIQQ", *item.device, item.inode, item.generation)
            body += struct.pack("=II", item.prot, item.flags) + padded(item.path[:8192])
        elif isinstance(item, Comm):
            kind = records.COMM
            if item.exec:
                misc |= records.MISC_COMM_EXEC
            body = struct.pack("=II", item.pid, item.tid) + padded(item.name)
        else:
            kind = records.FORK if isinstance(item, Fork) else records.EXIT
            if isinstance(item, Fork) and not item.copies_mappings:
                misc |= records.MISC_FORK_EXEC
            body = struct.pack("=IIIIQ", item.pid, item.ppid, item.tid, item.ptid, item.time)
        return record(kind, body + self._trailer(item.time, item.pid, item.tid), misc)
