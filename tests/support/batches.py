"""Synthetic batches, for tests of the perf.data writer and of the readers of its files."""

import contextlib

import numpy as np

from memtrace.model.machine.topology import Topology
from memtrace.model.perf.attr import Attr
from memtrace.model.perf.records import Cgroup, Comm, Exit, Fork, Mmap
from memtrace.model.samples import Samples
from memtrace.model.sources import SOURCES
from memtrace.model.stream import Accounting, Batch, Event, Info
from memtrace.model.text import RAW_STACKS, label
from memtrace.perfdata.writer import PerfDataWriter

TOPOLOGY = Topology({0: 0, 1: 1}, ((0, 1 << 30, 0), (1 << 32, 1 << 33, 1)))
RECORDS = [
    Cgroup(0, 77, "/a/b"),
    Comm(0, 5, 5, "main"),
    Mmap(0, 5, 5, 0x1000, 0x8000, 0, "/no/such/program", 5, 2, (8, 1), 99, 3),
    Mmap(1, 5, 5, 0x10000, 0x8000, 0, "//anon", 3, 2),
    Mmap(2, 5, 5, 0x20000, 0x1000, 0x3000, "/no/such/\udcff", 5, build_id=b"\1\2\3"),
    Fork(3, 6, 5, 6, 5),
    Comm(4, 6, 6, "child", exec=True),
    Exit(5, 6, 5, 6, 5),
]


def batch_of(records=(), time=0, accounting=None, **columns):
    length = len(columns["event"])
    arrays = {name: np.array(values, np.uint64) for name, values in columns.items()}
    arrays["time"] = arrays.pop("times")
    counts = accounting or Accounting(length, length)
    return Batch(Samples.single(arrays, length), list(records), counts, time=time)


def write(path, info, batches, build_ids=None, finish=True):
    with contextlib.closing(PerfDataWriter(str(path), info)) as writer:
        for batch in batches:
            writer.write(batch, build_ids or {})
        if finish:
            writer.finish()


def example():
    """Three samples of a timer, as an Info and a Batch."""
    columns = {
        "event": [label("timer")] * 3,
        "pid": [5] * 3,
        "tid": [5] * 3,
        "cpu": [0, 1, 1],
        "period": [1000] * 3,
        "cpumode": [2] * 3,
        "ip": [0x1100, 0x1200, 0x1200],
        "addr": [0x10008, 0x11000, 2**64 - 1],
        "data_src": [0x1E05080022, 0x1E05080024, 0x1E05080022],
        "local_weight": [1000, 1 << 33, 1000],
        "phys_addr": [0x5008, 1 << 32, 2**64 - 1],
        "page_size": [4096, 1 << 30, 2**64 - 1],
        "cgroup_id": [77] * 3,
        "attribution_code": [1, 2, 3],
        "frames": [RAW_STACKS.code((0x1100, 0x1300)), RAW_STACKS.code((0x1200,)), 2**64 - 1],
    }
    events = [Event("timer", "ns", Attr(1, sample_period=1000))]
    info = Info(SOURCES["timer"], events, frozenset({*columns, "time"}), {}, TOPOLOGY)
    counts = Accounting(20, 3, 6, 7, {"map_full": 0, "ring_full": 4}, 2, 1, 1, 5)
    return info, batch_of(RECORDS, 9, counts, times=[10_000, 2_000_000_000, 3 * 10**9], **columns)


def write_example(path, **options):
    info, batch = example()
    write(path, info, [batch], {"/no/such/program": b"\xab" * 20}, **options)
