"""Commands on recordings of a few samples, each made so that one mistake changes the answer."""

import csv
import json

import pytest

import memtrace
from memtrace.cli import values
from memtrace.cli.main import main
from memtrace.model.perf.attr import Attr
from memtrace.model.perf.records import Cgroup, Comm, Fork
from memtrace.model.samples import NA
from memtrace.model.sources import SOURCES
from memtrace.model.stream import Event, Info
from memtrace.model.text import RAW_STACKS, label
from tests.support.batches import batch_of, write
from tests.support.harness import samples_by
from tests.support.perf_files import Builder, read_all


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def batch_with(records=(), time=0, **columns):
    length = len(next(iter(columns.values())))
    usual = {"event": [label("e")] * length, "times": range(10, 10 + length)}
    ids = columns.get("pid", [5] * length)
    return batch_of(records, time, **usual | {"pid": ids, "tid": ids} | columns)


def record_batches(batches, path="perf.data"):
    fields = frozenset(batches[0].samples.columns) - {"samples", "weight", "weighted_samples"}
    unit = "cycles" if "local_weight" in fields else None
    write(path, Info(SOURCES["hardware"], [Event("e", unit, Attr(4))], fields), batches)


def record(records=(), path="perf.data", **columns):
    record_batches([batch_with(records, **columns)], path)


@pytest.fixture
def printed(capsys):
    def run(line):
        assert main(line.split()) == 0
        return capsys.readouterr().out

    return run


def test_a_pid_brings_its_descendants(printed):
    record([Fork(1, 6, 5, 6, 5), Fork(2, 7, 6, 7, 6), Fork(3, 8, 1, 8, 1)], pid=[5, 6, 7, 8])
    report = json.loads(printed("hist --by pid -p 5 -i perf.data --json"))
    assert samples_by(report, "pid") == {5: 1, 6: 1, 7: 1}


def test_a_cgroup_brings_those_below_it_but_not_a_longer_name(printed):
    paths = ("/a", "/a/b", "/ab")
    record([Cgroup(0, at, path) for at, path in enumerate(paths, 1)], cgroup_id=[1, 2, 3])
    report = json.loads(printed("hist --by cgroup --cgroup /a -i perf.data --json"))
    assert samples_by(report, "cgroup") == {"/a": 1, "/a/b": 1}


def test_a_sample_at_the_end_of_an_interval_starts_the_next(printed):
    record(times=[1, 10**9, 1 + 10**9, 2 * 10**9, 1 + 2 * 10**9])
    lines = printed("hist --by pid --interval 1 -i perf.data --json").splitlines()
    assert [json.loads(line)["accounting"]["counted"] for line in lines] == [2, 2, 1]


def test_a_guests_mappings_are_not_the_hosts(tmp_path):
    it = Builder()
    host = it.mmap(b"/host", 0x1000, 0x1000, time=1)
    guest = it.record(1, it.mmap(b"/guest", 0x1000, 0x1000, time=2)[8:], misc=5)
    (tmp_path / "perf.data").write_bytes(it.file(host + guest + it.sample(time=3, addr=0x1000)))
    assert memtrace.read("perf.data", "mapping")["mapping"].tolist() == ["/host"]


def test_a_latency_that_is_too_large_to_store_does_not_spill_into_the_next():
    record(local_weight=[1 << 33], ins_lat=[1 << 17], retire_lat=[3])
    found = read_all("perf.data")
    stored = [found[name] for name in ("local_weight", "ins_lat", "retire_lat")]
    assert stored == [[(1 << 32) - 1], [(1 << 16) - 1], [3]]


def test_stacks_of_the_same_frames_in_another_order_stay_apart():
    stacks = [RAW_STACKS.code(frames) for frames in ((0x10, 0x20), (0x20, 0x10))]
    record(frames=stacks)
    assert read_all("perf.data")["frames"] == stacks


def test_a_round_is_not_marked_while_older_samples_may_follow(monkeypatch):
    monkeypatch.setattr("memtrace.perfdata.blocks.CHUNK", 128)
    record_batches([batch_with(time=1, times=[time] * 9) for time in (50, 60, 70, 80, 20)])
    found = read_all("perf.data", ordered=True)
    assert found["time"] == sorted(found["time"]) and found.notes == []


def test_large_numbers_with_gaps_stay_whole_in_a_data_frame():
    import pandas

    record(local_weight=[(1 << 53) + 1, NA])
    assert pandas.DataFrame(memtrace.read("perf.data", "weight"))["weight"][0] == (1 << 53) + 1


def test_a_sample_with_no_weight_counts_as_one_and_stays_out_of_the_mean(printed):
    record(pid=[5, 5, 6], local_weight=[5, NA, 2])
    rows = printed("report --sort pid").splitlines()[-3:-1]
    assert [row.split() for row in rows] == [["75.00%", "2", "5", "5"], ["25.00%", "1", "2", "6"]]


def test_a_table_says_what_share_it_leaves_out(printed):
    record(pid=[5, 5, 5, 6])
    assert "1 more rows (25.00%) are left out" in printed("report --sort pid --top 1")


def test_past_the_cap_the_rows_with_the_most_samples_stay(printed):
    record(pid=[5, 5, 6], local_weight=[1, 1, 90])
    report = json.loads(printed("report --sort pid --max-rows 1 --json"))
    assert samples_by(report, "pid") == {5: 2, None: 1}


def test_diff_puts_the_largest_move_first_whichever_way_it_goes(printed):
    record(path="before", pid=[5] * 8 + [6, 7])
    record(path="after", pid=[5] * 2 + [6] * 5 + [7] * 3)
    rows = json.loads(printed("diff before after --by pid --json"))["rows"]
    assert [(row["pid"], round(row["change"], 1)) for row in rows] == [
        (5, -0.6),
        (6, 0.4),
        (7, 0.2),
    ]


def test_a_name_stays_one_cell_and_one_frame(printed):
    record([Comm(0, 5, 5, 'a,"b";c')], frames=[NA])
    rows = csv.reader(printed("report --sort comm --csv").splitlines())
    assert [row[0] for row in rows] == ["comm", 'a,"b";c']
    assert printed("report --sort comm --folded") == 'a,"b":c;[unknown] 1\n'


def test_the_output_replaces_an_old_file_but_not_the_input_by_another_name(printed, tmp_path):
    record(pid=[5])
    (tmp_path / "out").write_text("old\n" * 1000)
    printed("report -o out")
    assert (tmp_path / "out").read_text() == printed("report")
    assert main(["report", "-o", "./perf.data"]) == 2


def test_units_of_time():
    spellings = ("90", "90s", "1.5m", "1.5min", "0.025h", "90000ms")
    assert [values.seconds(text) for text in spellings] == pytest.approx([90] * len(spellings))
