"""Any layout, container and byte order gives back the values that were packed into it."""

from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from memtrace.model.errors import MemtraceError
from memtrace.model.perf.attr import Flag
from memtrace.model.perf.attr import Sample as S
from memtrace.model.perf.datasrc import LOAD, STORE
from memtrace.model.perf.records import Comm
from memtrace.model.text import LABELS, RAW_STACKS
from memtrace.perfdata import blocks, stacks
from tests.support.perf_files import SAMPLE_ID_ALL, USUAL, Builder, Event, read_bytes

WORD = st.integers(0, 2**64 - 2) | st.sampled_from([0, 9 | 16 << 48, 68 | 8 << 48])
HALF = st.integers(0, 2**32 - 2)
PLAIN = {"ip": S.IP, "time": S.TIME, "data_src": S.DATA_SRC, "txn": S.TRANSACTION}
HALVES = {"pid": S.TID, "tid": S.TID, "cpu": S.CPU}
NONZERO = {"addr": S.ADDR, "phys_addr": S.PHYS_ADDR, "cgroup_id": S.CGROUP}
NONZERO |= {"page_size": S.DATA_PAGE_SIZE, "code_page_size": S.CODE_PAGE_SIZE}
VALUES = st.fixed_dictionaries(
    {
        **dict.fromkeys([*PLAIN, *NONZERO, "weight"], WORD),
        **dict.fromkeys([*HALVES, "period"], HALF),
        "chain": st.lists(st.integers(0, 2**64 - 1), max_size=4),
        "filler": st.integers(0, 3),
        "misc": st.sampled_from([1, 2, 0x4002]),
    }
)


@st.composite
def builders(draw):
    count, attr_size = draw(st.integers(1, 3)), draw(st.sampled_from([64, 80, 96, 112, 128, 144]))
    events = []
    for index in range(count):
        parts = sum(bit for bit in S if draw(st.booleans()))
        parts &= ~int(S.WEIGHT) if parts & S.WEIGHT_STRUCT else -1
        events.append(
            Event(
                parts | (S.IDENTIFIER if count > 1 else 0),
                type=4,
                config=index,
                period=1000 + index,
                read_format=draw(st.integers(0, 31)),
                branch_type=draw(st.sampled_from([0, 1 << 17, 5 << 17])) * (attr_size >= 80),
                user_regs=draw(st.integers(0, 255)) * (attr_size >= 96),
                intr_regs=draw(st.integers(0, 255)) * (attr_size >= 104),
                ids=(100 - index, 200 + index),
            )
        )
    return Builder(events, draw(st.sampled_from("<>")), attr_size)


def expected(event, values):
    has = event.sample_type
    row = {name: values[name] if has & bit else None for name, bit in (PLAIN | HALVES).items()}
    row |= {name: values[name] or None if has & bit else None for name, bit in NONZERO.items()}
    row["period"] = values["period"] if has & S.PERIOD else event.period
    row["cpumode"] = values["misc"] & 7
    weight = values["weight"] if has & (S.WEIGHT | S.WEIGHT_STRUCT) else 0
    parts = (weight % 2**32, (weight >> 32) % 2**16, weight >> 48)
    parts = parts if has & S.WEIGHT_STRUCT else (weight, 0, 0)
    names = ("local_weight", "ins_lat", "retire_lat")
    return row | {name: part or None for name, part in zip(names, parts, strict=True)}


@settings(max_examples=200)
@given(
    builder=builders(),
    rows=st.lists(st.tuples(st.integers(0, 2), VALUES), max_size=8),
    piped=st.booleans(),
    compression=st.sampled_from([None, 81, 83]),
    odd=st.integers(0, 7),
    chunk=st.sampled_from([2048, blocks.CHUNK]),
)
def test_every_layout(tmp_path, builder, rows, piped, compression, odd, chunk):
    rows = [(event % len(builder.events), values) for event, values in rows]
    between = builder.round() + builder.record(14, bytes(odd))  # shifts all that follows
    data = between + between.join(builder.sample(event, **values) for event, values in rows)
    data = builder.compressed(data, compression, piece=61) if compression else data
    with mock.patch.object(blocks, "CHUNK", chunk):
        packed = builder.pipe(data) if piped else builder.file(data)
        found = read_bytes(tmp_path, packed, records=False)
    assert found.notes == []
    assert found.accounting.counted == found.accounting.seen == len(rows)
    if all(event.sample_type & S.TIME for event in builder.events):
        assert sorted(found["time"]) == sorted(values["time"] for _, values in rows)
    got = []
    for at in range(len(rows)):
        frames = found["frames"][at]
        row = {name: found[name][at] for name in expected(Event(), rows[0][1])}
        got.append((LABELS[found["event"][at]], row, () if frames is None else RAW_STACKS[frames]))
    wanted = []
    for event, values in rows:
        chain = values["chain"] if builder.events[event].sample_type & S.CALLCHAIN else ()
        frames = tuple(address for address in chain if address < 2**64 - 4095)
        wanted.append((f"raw {event:#x}", expected(builder.events[event], values), frames))
    assert sorted(got, key=repr) == sorted(wanted, key=repr)


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("long", "IQ")
def test_header_of_each_kind_of_machine(tmp_path, order, long):
    flags = SAMPLE_ID_ALL | Flag.EXCLUDE_KERNEL | 2 << 15
    builder = Builder([Event(flags=flags)], order)
    numa = builder.pack("I", 2) + b"".join(
        builder.pack("IQQ", node, 0, 0) + builder.string(cpus)
        for node, cpus in ((0, "0-1"), (3, "2,5"))
    )
    memory = builder.pack("3Q4Q4Q", 1, 1 << 27, 2, 0, 3, 3, 0b111, 3, 6, 6, 0b101100)
    builder.features = {12: builder.names("mine"), 14: numa, 22: memory}
    data = builder.comm(b"name", 7, time=5) + builder.sample(time=6, pid=7, tid=8, cpu=5)
    found = read_bytes(tmp_path, builder.file(data, long))
    (event,) = found.info.events
    assert (event.name, event.attr.flags, event.attr.precise_ip) == ("mine", flags, 2)
    assert found.records == [Comm(5, 7, 7, "name")]
    assert (found["pid"], found["tid"], found["cpu"]) == ([7], [8], [5])
    assert found.info.topology.cpu_nodes == {0: 0, 1: 0, 2: 3, 5: 3}
    blocks = [(start >> 27, end >> 27, node) for start, end, node in found.info.topology.memory]
    assert blocks == [(0, 2, 0), (3, 4, 3), (5, 6, 3)]  # both nodes claim block 2


def test_events_get_distinct_names_and_a_dummy_gets_none(tmp_path):
    user = SAMPLE_ID_ALL | Flag.EXCLUDE_KERNEL | Flag.EXCLUDE_HV
    kinds = [(1, 5, user), (1, 5, user), (1, 9, user), (0, 0, SAMPLE_ID_ALL | 3 << 15)]
    events = [
        Event(USUAL | S.ID, kind, config, flags=flags, ids=(at + 1,))
        for at, (kind, config, flags) in enumerate(kinds)
    ]
    info = read_bytes(tmp_path, Builder(events).pipe(b"")).info
    names = [event.name for event in info.events]
    assert names == ["minor-faults:u", "minor-faults:u#2", "cycles:ppp"]


@pytest.mark.parametrize(
    ("kind", "config", "parts", "source", "unit"),
    [
        (4, 0x1CD, S.DATA_SRC | S.WEIGHT_STRUCT, "hardware", "cycles"),
        (0, 0, S.DATA_SRC | S.STACK_USER, None, None),
        (1, 2, S.DATA_SRC | S.WEIGHT, "faults", None),
        (1, 0, S.DATA_SRC, None, None),
        (5, 0, 0, "watchpoint", None),
    ],
)
def test_source_of_a_foreign_file(tmp_path, kind, config, parts, source, unit):
    info = read_bytes(tmp_path, Builder([Event(USUAL | parts, kind, config)]).pipe(b"")).info
    assert (info.source.name or None, info.events[0].weight_unit) == (source, unit)
    assert info.why_not("phys_page") == "it was not recorded; record with --phys-data"


def test_sample_of_an_unknown_event_is_lost_and_not_misread(tmp_path):
    builder = Builder([Event(USUAL | S.ID, ids=(1,)), Event(USUAL | S.ID, ids=(2,))])
    found = read_bytes(tmp_path, builder.file(builder.sample(1) + builder.sample(id=3)))
    counts = found.accounting
    assert (counts.seen, counts.counted, counts.lost["unknown_event"]) == (2, 1, 1)


def test_perfs_closing_total_of_losses_is_not_counted_twice(tmp_path):
    it = Builder()
    data = it.record(2, it.pack("QQ", 0, 30) + it.trailer(5)) + it.sample(time=6)
    data += it.record(13, it.pack("Q", 2) + it.trailer(7)) + it.record(5, bytes(24) + it.trailer(8))
    data += it.record(13, it.pack("Q", 37) + it.trailer(0))
    data += it.record(13, it.pack("Q", 100) + it.trailer(0), misc=1 << 15)
    counts = read_bytes(tmp_path, it.file(data)).accounting
    assert counts.lost == {"map_full": 0, "ring_full": 37, "missed": 2}
    assert (counts.seen, counts.filtered, counts.throttled) == (140, 100, 1)


KERNEL, USER_DEFERRED = 2**64 - 128, 2**64 - 640
DEFERRING = Event(USUAL | S.CALLCHAIN, flags=SAMPLE_ID_ALL | 3 << 38)


def chains(found):
    return [None if code is None else RAW_STACKS[code] for code in found["frames"]]


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("chunk", [128, 1 << 20])
def test_deferred_user_frames_join_their_samples(tmp_path, order, chunk):
    it = Builder([DEFERRING], order)
    data = it.deferred(9, [0x900])  # from another CPU's buffer, and so before its sample
    data += it.sample(time=1, chain=[KERNEL, 0xA1, 0xA2, USER_DEFERRED, 7])
    data += it.sample(time=2, chain=[KERNEL, 0xB1, USER_DEFERRED, 7]) + it.round()
    data += it.sample(time=3, chain=[USER_DEFERRED, 8]) + it.round()
    data += it.sample(time=4, chain=[KERNEL, 0xC1, USER_DEFERRED, 9]) + it.round()
    data += it.sample(time=5, chain=[KERNEL, 0xD1])  # a kernel thread
    data += it.sample(time=6, chain=[KERNEL, 0xE1, USER_DEFERRED, 10])  # its record was lost
    data += it.deferred(8, [0x800]) + it.deferred(7, [0x701, 0x702])
    with mock.patch.object(blocks, "CHUNK", chunk):
        found = read_bytes(tmp_path, it.file(data), ordered=True)
    assert chains(found) == [
        (0xA1, 0xA2, 0x701, 0x702),
        (0xB1, 0x701, 0x702),
        (0x800,),
        (0xC1, 0x900),
        (0xD1,),
        None,
    ]
    assert (found.accounting.counted, found.accounting.lost_stacks, found.notes) == (6, 1, [])


def test_deferred_frames_are_waited_for_only_so_long(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "CHUNK", 256)
    monkeypatch.setattr(stacks, "MAX_DEFERRAL", 4000)
    monkeypatch.setattr(stacks, "_MAX_COOKIES", 20)
    it = Builder([DEFERRING])
    data = it.sample(chain=[USER_DEFERRED, 1000])
    for cookie in range(100):
        data += it.sample(chain=[USER_DEFERRED, cookie]) + it.deferred(cookie, [cookie])
    found = read_bytes(tmp_path, it.file(data + it.deferred(1000, [0x1000])))
    assert chains(found) == [None, *((cookie,) for cookie in range(100))]
    assert found.accounting.lost_stacks == 1


def test_deferred_frames_must_fit_in_their_record(tmp_path):
    it = Builder([DEFERRING])
    data = it.sample(chain=[USER_DEFERRED, 1]) + it.record(22, it.pack("QQ", 1, 2**63))
    with pytest.raises(MemtraceError, match="deferred call chain would end outside"):
        read_bytes(tmp_path, it.file(data))


def test_e_core_stores_that_were_recorded_as_loads_are_stores(tmp_path):
    layout, precise = USUAL | S.IDENTIFIER | S.DATA_SRC, SAMPLE_ID_ALL | 2 << 15
    it = Builder(
        [Event(layout, 8, config, flags=precise, ids=(config,)) for config in (0x5D0, 0x6D0)]
    )
    l1_hit = 0x10268100140
    data = it.sample(0, data_src=l1_hit | LOAD) + it.sample(1, data_src=l1_hit | LOAD)
    data += it.sample(1, data_src=l1_hit | STORE)
    found = read_bytes(tmp_path, it.file(data))
    assert found["data_src"] == [l1_hit | LOAD, l1_hit | STORE, l1_hit | STORE]
