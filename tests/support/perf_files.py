"""Synthetic perf.data files of any layout, packed field by field independently of memtrace."""

import struct
from dataclasses import dataclass, field

import zstandard

from memtrace.model.perf.attr import Sample as S
from memtrace.model.samples import NA, Samples
from memtrace.model.stream import Accounting
from memtrace.perfdata.reader import PerfDataReader

USUAL = S.IP | S.TID | S.TIME | S.ADDR | S.CPU | S.PERIOD
SAMPLE_ID_ALL = 1 << 18


@dataclass
class Event:
    sample_type: int = USUAL
    type: int = 1
    config: int = 2
    period: int = 1
    flags: int = SAMPLE_ID_ALL
    read_format: int = 0
    branch_type: int = 0
    user_regs: int = 0
    intr_regs: int = 0
    ids: tuple = ()


@dataclass
class Builder:
    """Packs records and whole files, in a given byte order and attr size."""

    events: list = field(default_factory=lambda: [Event()])
    order: str = "<"
    attr_size: int = 128
    features: dict = field(default_factory=dict)

    def pack(self, layout, *values):
        return struct.pack(self.order + layout, *values)

    def record(self, kind, body=b"", misc=0):
        return self.pack("IHH", kind, misc, 8 + len(body)) + body

    def round(self):
        return self.record(68)

    def string(self, text):
        return self.pack("I", 64) + text.encode().ljust(64, b"\0")

    def attr(self, it):
        flags = it.flags.to_bytes(8, "little")
        if self.order == ">":
            flags = bytes(int(f"{byte:08b}"[::-1], 2) for byte in flags)
        head = (it.type, self.attr_size, it.config, it.period, it.sample_type, it.read_format)
        tail = self.pack("24xQQ8xQ", it.branch_type, it.user_regs, it.intr_regs)
        return (self.pack("IIQQQQ", *head) + flags + tail + bytes(256))[: self.attr_size]

    def _read_values(self, it, count):
        times = bin(it.read_format & 3).count("1")
        each = 1 + bin(it.read_format & 20).count("1")
        if it.read_format & 8:
            return self.pack("Q", count) + b"\7" * 8 * (times + count * each)
        return b"\7" * 8 * (times + each)

    def sample(self, event=0, misc=2, chain=(), filler=0, **values):
        """`filler` sizes the parts that memtrace skips, which are full of false headers."""
        it = self.events[event]
        junk = self.pack("IHH", 9, 2, 16)

        def word(name):
            return self.pack("Q", values.get(name, 0))

        def regs(mask):
            return self.pack("Q", 2) + junk * bin(mask).count("1") if filler else bytes(8)

        number = self.pack("Q", values.get("id", it.ids[-1] if it.ids else 0))
        entry = 4 if it.branch_type >> 19 & 1 else 3
        parts = [
            (S.IDENTIFIER, number),
            (S.IP, word("ip")),
            (S.TID, self.pack("II", values.get("pid", 1), values.get("tid", values.get("pid", 1)))),
            (S.TIME, word("time")),
            (S.ADDR, word("addr")),
            (S.ID, number),
            (S.STREAM_ID, junk),
            (S.CPU, self.pack("II", values.get("cpu", 0), 0)),
            (S.PERIOD, self.pack("Q", values.get("period", 1))),
            (S.READ, self._read_values(it, filler)),
            (S.CALLCHAIN, self.pack(f"{1 + len(chain)}Q", len(chain), *chain)),
            (S.RAW, self.pack("II", 4 + 8 * filler, 0) + junk * filler),
            (
                S.BRANCH_STACK,
                self.pack("Q", filler) + junk * ((it.branch_type >> 17 & 1) + entry * filler),
            ),
            (S.REGS_USER, regs(it.user_regs)),
            (S.STACK_USER, self.pack("Q", 8 * filler) + junk * (filler and filler + 1)),
            (S.WEIGHT | S.WEIGHT_STRUCT, word("weight")),
            (S.DATA_SRC, word("data_src")),
            (S.TRANSACTION, word("txn")),
            (S.REGS_INTR, regs(it.intr_regs)),
            (S.PHYS_ADDR, word("phys_addr")),
            (S.CGROUP, word("cgroup_id")),
            (S.DATA_PAGE_SIZE, word("page_size")),
            (S.CODE_PAGE_SIZE, word("code_page_size")),
            (S.AUX, self.pack("Q", 8 * filler) + junk * filler),
        ]
        return self.record(9, b"".join(data for bit, data in parts if it.sample_type & bit), misc)

    def trailer(self, time, pid=1, event=0):
        it = self.events[event]
        number = self.pack("Q", it.ids[0] if it.ids else 0)
        parts = [(S.TID, self.pack("II", pid, pid)), (S.TIME, self.pack("Q", time)), (S.ID, number)]
        parts += [(S.STREAM_ID, number), (S.CPU, bytes(8)), (S.IDENTIFIER, number)]
        wanted = it.sample_type if it.flags & SAMPLE_ID_ALL else 0
        return b"".join(data for bit, data in parts if wanted & bit)

    def comm(self, name, pid=1, time=0, event=0):
        body = self.pack("II", pid, pid) + name.ljust(16, b"\0")
        return self.record(3, body + self.trailer(time, pid, event))

    def mmap(self, path, start, length, pid=1, time=0):
        body = self.pack("IIQQQ", pid, pid, start, length, 0) + path + bytes(8 - len(path) % 8)
        return self.record(1, body + self.trailer(time, pid), misc=2)

    def deferred(self, cookie, frames):
        """The user half of a call chain."""
        body = self.pack(f"{2 + len(frames)}Q", cookie, len(frames), *frames)
        return self.record(22, body + self.trailer(0), misc=2)

    def names(self, *names):
        """An EVENT_DESC feature."""
        return self.pack("II", len(names), self.attr_size) + b"".join(
            self.attr(it) + self.pack("I", 0) + self.string(name)
            for it, name in zip(self.events, names, strict=True)
        )

    def compressed(self, data, kind=81, piece=60_000):
        """Records of one unfinished zstd stream, which are cut without regard to its contents."""
        packer = zstandard.ZstdCompressor().compressobj()
        stream = packer.compress(data) + packer.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)
        pieces = [stream[at : at + piece] for at in range(0, len(stream), piece)]
        if kind == 83:
            pieces = [self.pack("Q", len(p)) + p + bytes(-len(p) % 8) for p in pieces]
        return b"".join(self.record(kind, piece) for piece in pieces)

    def _ids(self, it):
        return self.pack(f"{len(it.ids)}Q", *it.ids)

    def pipe(self, data):
        head = self.pack("QQ", 0x32454C4946524550, 16)
        head += b"".join(self.record(64, self.attr(it) + self._ids(it)) for it in self.events)
        for bit, section in self.features.items():
            head += self.record(80, self.pack("Q", bit) + section)
        return head + data

    def file(self, data, long="Q"):
        """`long` is the writer's unsigned long."""
        ids = attrs = b""
        for it in self.events:
            attrs += self.attr(it) + self.pack("QQ", 104 + len(ids), 8 * len(it.ids))
            ids += self._ids(it)
        features = {3: self.string("host"), **self.features}
        start = 104 + len(ids) + len(attrs)
        table = sections = b""
        for _, section in sorted(features.items()):
            at = start + len(data) + 16 * len(features) + len(sections)
            table += self.pack("QQ", at, len(section))
            sections += section
        places = (104 + len(ids), len(attrs), start, len(data))
        head = self.pack("7Q16x", 0x32454C4946524550, 104, self.attr_size + 16, *places)
        head += self.pack(long, sum(1 << bit for bit in features)).ljust(32, b"\0")
        return head + ids + attrs + data + table + sections


@dataclass
class Contents:
    """Everything that PerfDataReader yields for one file."""

    info: object
    samples: Samples
    records: list
    accounting: Accounting
    notes: list
    batches: list

    def __getitem__(self, name):
        """A column as a list, with None for N/A."""
        return [None if value == NA else value for value in self.samples.get(name).tolist()]


def read_all(path, records=True, ordered=False):
    reader = PerfDataReader(str(path))
    try:
        batches = list(reader.batches(reader.info.fields, records, ordered))
    finally:
        reader.close()
    accounting = Accounting()
    for batch in batches:
        accounting.add(batch.accounting)
    samples = Samples.concatenate([batch.samples for batch in batches])
    found = [record for batch in batches for record in batch.records]
    return Contents(reader.info, samples, found, accounting, reader.notes, batches)


def read_bytes(folder, data, **options):
    (folder / "perf.data").write_bytes(data)
    return read_all(folder / "perf.data", **options)
