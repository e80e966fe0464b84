"""What is written reads back the same, here and in perf, however the writing ended."""

import os
import resource
import stat
import struct
from dataclasses import replace
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from memtrace import MemtraceError
from memtrace.model.machine.topology import Topology
from memtrace.model.perf.attr import Attr
from memtrace.model.samples import NA
from memtrace.model.sources import SOURCES
from memtrace.model.stream import Event, Info
from memtrace.model.text import RAW_STACKS, label
from memtrace.perfdata import extras
from memtrace.perfdata.format import UserRecordType
from memtrace.perfdata.writer import PerfDataWriter
from tests.support.batches import RECORDS, TOPOLOGY, batch_of, example, write, write_example
from tests.support.perf import perf
from tests.support.perf_files import read_all, read_bytes


def known(bits, least=1):
    return st.integers(least, 2**bits - 2) | st.just(NA)


ADDRESS = st.integers(1, 2**64 - 4096)
ALWAYS = {"pid": known(32, 0), "tid": known(32, 0), "period": st.integers(0, 2**40)}
ALWAYS |= {"cpumode": st.integers(1, 2), "times": st.integers(0, 2**63)}
OPTIONAL = {
    **dict.fromkeys(("addr", "phys_addr", "page_size", "code_page_size", "cgroup_id"), known(64)),
    **dict.fromkeys(("ip", "data_src", "txn"), ADDRESS),
    **dict.fromkeys(("ins_lat", "retire_lat"), known(16)),
    "cpu": known(32, 0),
    "local_weight": known(32),
    "attribution_code": known(2),
    "frames": st.lists(ADDRESS, min_size=1, max_size=5).map(tuple).map(RAW_STACKS.code)
    | st.just(NA),
}


def piped(tmp_path, write_to):
    """What goes through a pipe, as a file."""
    with open(tmp_path / "piped", "wb") as file:
        write_to(f"/proc/self/fd/{file.fileno()}")
    return tmp_path / "piped"


@given(st.data(), st.sets(st.sampled_from(sorted(OPTIONAL))), st.integers(1, 3), st.booleans())
def test_write_then_read(tmp_path, data, optional, event_count, as_pipe):
    events = [Event(f"event {n}", "cycles", Attr(4, config=n)) for n in range(event_count)]
    kinds = ALWAYS | {name: OPTIONAL[name] for name in sorted(optional)}
    kinds["event"] = st.sampled_from([label(event.name) for event in events])
    pieces = data.draw(st.lists(st.lists(st.fixed_dictionaries(kinds), max_size=4), max_size=3))
    batches = [batch_of(**{name: [row[name] for row in rows] for name in kinds}) for rows in pieces]
    info = Info(SOURCES["hardware"], events, frozenset(kinds) - {"times"} | {"time"})
    if as_pipe:
        found = read_all(piped(tmp_path, lambda path: write(path, info, batches)), ordered=True)
    else:
        write(tmp_path / "file", info, batches)
        found = read_all(tmp_path / "file", ordered=True)
    rows = sorted((row for rows in pieces for row in rows), key=lambda row: row["times"])
    for name in kinds:
        column = found.samples["time" if name == "times" else name]
        assert column.tolist() == [row[name] for row in rows], name
    assert found.info.fields == info.fields
    assert [event.name for event in found.info.events] == [event.name for event in events]
    assert found.notes == []


@pytest.mark.parametrize("ending", ["file", "pipe", "unfinished"])
def test_everything_beside_the_samples(tmp_path, ending):
    path = tmp_path / "file"
    if ending == "pipe":
        path = piped(tmp_path, write_example)
    else:
        write_example(path, finish=ending == "file")
    found, (info, batch) = read_all(path), example()
    assert found.records == RECORDS
    assert found.accounting == batch.accounting
    assert (found.info.source.name, found.info.topology) == ("timer", TOPOLOGY)
    assert [(event.name, event.weight_unit) for event in found.info.events] == [("timer", "ns")]
    assert found.info.build_ids == {"/no/such/program": b"\xab" * 20}
    assert found.info.fields == info.fields
    assert found["local_weight"][1] == 1 << 33
    assert ["not finished" in note for note in found.notes] == [True] * (ending == "unfinished")

    command = ["script", "-G", "-F", "comm,event,addr,weight,phys_addr,data_page_size"]
    with path.open("rb") as file:
        source = "-" if ending == "pipe" else path
        printed = perf(*command, "-i", source, stdin=file, may_warn=True)  # of the lost samples
    assert printed.splitlines()[1].split() == (
        ["main", "timer:", "11000", str(1 << 33), "100000000", "1024M"]
    )


def test_perf_reads_the_nodes_and_build_ids(tmp_path):
    write_example(tmp_path / "a")
    header = perf("report", "--header-only", "-I", "-i", tmp_path / "a")
    assert "node1 cpu list : 1" in header
    assert "1 [4G]: 4-7" in header
    assert f"{'ab' * 20} /no/such/program" in perf("buildid-list", "-i", tmp_path / "a")


def test_no_record_of_ours_is_too_short_for_perf(tmp_path):
    """perf 7.2 wants 80 bytes, and the last piece of a long line can be as short as any."""
    info, batch = example()
    for size in (0, *range(65_000, 65_600, 40)):
        missing = {"txn": "x" * size}
        path = piped(tmp_path, partial(write, info=replace(info, missing=missing), batches=[batch]))
        data, at, sizes = path.read_bytes(), 16, []
        while at < len(data):
            kind, _, length = struct.unpack_from("=IHH", data, at)
            if kind == UserRecordType.EVENT_TYPE:
                sizes.append(length)
            at += length
        assert min(sizes) >= 80
        assert read_all(path).info.missing["txn"] == missing["txn"]


def test_description_longer_than_a_record(tmp_path):
    info, batch = example()
    topology = Topology({cpu: cpu % 8 for cpu in range(20_000)}, TOPOLOGY.memory)
    path = piped(tmp_path, lambda path: write(path, replace(info, topology=topology), [batch]))
    assert read_all(path).info.topology == topology


def test_newer_version_is_refused(tmp_path):
    write_example(tmp_path / "a")
    old, new = (b'"version":%d' % version for version in (extras.VERSION, extras.VERSION + 1))
    with pytest.raises(MemtraceError, match="upgrade"):
        read_bytes(tmp_path, (tmp_path / "a").read_bytes().replace(old, new))


def test_what_fitted_can_be_read(tmp_path):
    info = replace(example()[0], fields=frozenset({"event", "time", "pid", "tid", "period"}))
    batch = batch_of(event=[label("timer")] * 20_000, times=range(1, 20_001))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (300_001, limits[1]))
    try:
        with pytest.raises(MemtraceError, match="first 8,192 samples can be read"):
            write(tmp_path / "a", info, [batch])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    found = read_all(tmp_path / "a")
    assert found["time"] == list(range(1, 8193))
    assert found.accounting.seen == 8192


def test_private_and_keeps_the_old_file(tmp_path):
    path = tmp_path / "a"
    path.write_text("precious")
    path.chmod(0o666)
    write_example(path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    path.write_text("")
    write_example(path)
    assert (tmp_path / "a.old").read_text() == "precious"  # an empty file does not push it out


def test_link_is_not_followed(tmp_path):
    (tmp_path / "other").write_text("precious")
    (tmp_path / "a").symlink_to(tmp_path / "other")
    write_example(tmp_path / "a")
    assert (tmp_path / "other").read_text() == "precious"
    assert len(read_all(tmp_path / "a").samples) == 3


def test_places_that_cannot_take_a_recording(tmp_path):
    for path, message in ((tmp_path, "is a directory"), (tmp_path / "no" / "a", "No such file")):
        with pytest.raises(MemtraceError, match=message):
            PerfDataWriter(str(path), example()[0])
    controller, terminal = os.openpty()
    with pytest.raises(MemtraceError, match="binary"):
        PerfDataWriter(os.ttyname(terminal), example()[0])
    os.close(controller)
    os.close(terminal)
