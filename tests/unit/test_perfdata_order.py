"""Samples come in time order, after the records that name them, from bounded memory."""

from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

import memtrace
from memtrace.model.perf.attr import Sample as S
from memtrace.perfdata import blocks, reader, rounds
from tests.support.perf_files import USUAL, Builder, Event, read_bytes

# For each pass over the CPUs, how far each record's time is into that pass and the next.
PASSES = st.lists(st.lists(st.tuples(st.integers(1, 199), st.booleans()), max_size=12), max_size=10)


@given(passes=PASSES, ordered=st.booleans(), chunk=st.sampled_from([128, 700, 1 << 20]))
def test_rounds(tmp_path, passes, ordered, chunk):
    builder, data, times, record_times = Builder(), b"", [], []
    for number, events in enumerate(passes):
        for offset, is_sample in events:
            time = 100 * number + offset
            (times if is_sample else record_times).append(time)
            data += builder.sample(time=time) if is_sample else builder.comm(b"x", time=time)
        data += builder.round()
    with mock.patch.object(blocks, "CHUNK", chunk), mock.patch.object(reader, "MAX_ROWS", 5):
        found = read_bytes(tmp_path, builder.pipe(data), ordered=ordered)
    assert found.notes == []
    assert (found["time"] if ordered else sorted(found["time"])) == sorted(times)
    assert [record.time for record in found.records] == sorted(record_times)
    known = promised = 0
    for batch in found.batches:
        known += len(batch.records)
        own = batch.samples["time"].tolist()
        assert len(own) == batch.accounting.counted <= 5
        assert min(own, default=promised) >= promised
        assert known >= sum(time <= max(own, default=0) for time in record_times)
        promised = max(promised, batch.time)


def test_file_without_rounds_is_sorted_whole_up_to_a_limit(tmp_path):
    builder = Builder()
    times = [*range(2, 400, 2), *range(1, 400, 2)]  # one CPU's buffer, then another's
    data = builder.file(b"".join(builder.sample(time=time) for time in times))
    with mock.patch.object(blocks, "CHUNK", 1024):
        assert read_bytes(tmp_path, data, ordered=True)["time"] == sorted(times)
        with mock.patch.object(rounds, "MAX_HELD", 50):
            found = read_bytes(tmp_path, data, ordered=True)
    assert sorted(found["time"]) == sorted(times)
    assert max(len(batch.samples) for batch in found.batches) <= 70
    assert "out of time order" in found.notes[0]


def test_mappings_apply_by_time_and_not_by_place_in_the_file(tmp_path):
    it = Builder()
    data = it.sample(time=30, addr=0x1000) + it.sample(time=10, addr=0x1000) + it.round()
    data += it.mmap(b"/second", 0x1000, 0x1000, time=20) + it.mmap(
        b"/first", 0x1000, 0x1000, time=5
    )
    (tmp_path / "a").write_bytes(it.file(data))
    assert list(memtrace.read(tmp_path / "a", "mapping")["mapping"]) == ["/first", "/second"]


@pytest.mark.parametrize("event", [Event(USUAL & ~S.TIME), Event(flags=0)])
def test_records_without_times_apply_in_the_files_order(tmp_path, event):
    it = Builder([event])
    data = it.mmap(b"/first", 0x1000, 0x1000) + it.sample(time=10, addr=0x1000)
    data += it.mmap(b"/second", 0x1000, 0x1000) + it.sample(time=30, addr=0x1000)
    (tmp_path / "a").write_bytes(it.file(data))
    columns = memtrace.read(tmp_path / "a")
    assert list(columns["mapping"]) == ["/first", "/second"]
    assert ("time" in columns) == bool(event.sample_type & S.TIME)
