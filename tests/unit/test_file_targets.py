"""Whose samples -p picks from a file, and which interval each count falls in."""

import json
from dataclasses import replace

import pytest

from memtrace.cli.main import main
from memtrace.model.perf.records import Comm, Exit, Fork
from memtrace.model.stream import Accounting
from memtrace.model.text import label
from tests.support.batches import batch_of, example, write, write_example
from tests.support.harness import checked, samples_by
from tests.support.perf_files import Builder

SECOND = 10**9
INFO = replace(example()[0], fields=frozenset({"event", "time", "pid", "tid", "period"}))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def samples(*rows, records=(), **options):
    """Each row is a time and a pid."""
    times, pids = [time for time, _ in rows], [pid for _, pid in rows]
    events = [label("timer")] * len(rows)
    return batch_of(records, event=events, times=times, pid=pids, tid=pids, **options)


def born(time, pid, parent):
    return Fork(time, pid, parent, pid, parent, copies_mappings=bool(time))


def hist(capsys, *options):
    assert main(["hist", "--by", "pid", "--json", "-i", "perf.data", *options]) == 0
    out = capsys.readouterr().out
    documents = out.splitlines() if "--interval" in options else [out]
    return [checked(json.loads(document)) for document in documents]


def test_children_from_before_the_recording_in_any_order(capsys):
    records = [born(0, 7, 6), born(0, 6, 5), born(0, 9, 1), born(0, 5, 1), born(3, 8, 7)]
    write("perf.data", INFO, [samples(*((10, pid) for pid in (1, 5, 6, 7, 8, 9)), records=records)])
    assert samples_by(*hist(capsys, "-p", "5"), "pid") == {5: 1, 6: 1, 7: 1, 8: 1}
    assert samples_by(*hist(capsys, "-p", "7"), "pid") == {7: 1, 8: 1}


@pytest.mark.parametrize("first", [[], [born(1, 5, 1)], [Comm(0, 5, 5, "a"), born(1, 5, 1)]])
def test_a_later_holder_of_a_pid_is_not_counted(first, capsys):
    records = [*first, born(10, 6, 5), Exit(20, 6, 5, 6, 5), born(30, 6, 1), born(31, 7, 6)]
    records += [born(40, 5, 1), born(41, 8, 5)]
    rows = [(5, 5), (5, 6), (15, 6), (25, 5), (35, 6), (35, 7), (45, 5), (45, 8)]
    write("perf.data", INFO, [samples(*rows, records=records)])
    assert samples_by(*hist(capsys, "-p", "5"), "pid") == {5: 2, 6: 1}
    assert samples_by(*hist(capsys, "--tid", "5"), "pid") == {5: 2}


def phases(with_spans):
    """Ten seconds. Each has ten samples, and the even ones also 100 that were not of memory."""
    for second in range(10):
        begin, skipped = (100 + second) * SECOND, 100 if second % 2 == 0 else 0
        rows = [(begin + tenth * SECOND // 10, 5) for tenth in range(10)]
        batch = samples(*rows, time=begin, accounting=Accounting(10 + skipped, 10, 0, skipped))
        batch.span = (begin, begin + SECOND) if with_spans else (0, 0)
        yield batch


def not_memory(capsys, seconds):
    return [each["accounting"]["not_memory"] for each in hist(capsys, "--interval", seconds)]


def test_counts_fall_in_their_own_interval_even_in_a_copy(capsys):
    write("perf.data", INFO, phases(with_spans=True))
    assert not_memory(capsys, "1") == [100, 0] * 5
    assert not_memory(capsys, "0.5") == [50, 50, 0, 0] * 5
    assert main(["record", "-i", "perf.data"]) == 0
    assert not_memory(capsys, "1") == [100, 0] * 5


def test_counts_with_no_time_go_by_the_samples_beside_them(capsys):
    write("perf.data", INFO, phases(with_spans=False))
    found = not_memory(capsys, "1")
    assert sum(found) == 500 and found == pytest.approx([100, 0] * 5, abs=10)


def test_counts_before_the_first_sample_and_after_the_last(capsys):
    batches = [samples(accounting=Accounting(7, 0, 0, 7)) for _ in range(3)]
    batches[1] = samples((2 * SECOND + 5, 5))
    for second, batch in enumerate(batches, 1):
        batch.span = (second * SECOND, (second + 1) * SECOND)
    write("perf.data", INFO, batches)
    assert not_memory(capsys, "1") == [7, 0, 7]


def test_perfs_losses_fall_in_their_own_interval(capsys, tmp_path):
    perf = Builder()
    data = b"".join(perf.sample(time=second * SECOND) for second in (1, 2, 3))
    data += perf.record(2, perf.pack("QQ", 0, 9) + perf.trailer(2 * SECOND + 1))
    (tmp_path / "perf.data").write_bytes(perf.file(data))
    lost = [sum(each["accounting"]["lost"].values()) for each in hist(capsys, "--interval", "1")]
    assert lost == [0, 9, 0]


@pytest.mark.parametrize("wrong", [0, 1, 10**15, 1 << 63, (1 << 64) - 2, (1 << 64) - 1])
@pytest.mark.parametrize("place", [0, 17, 40])
def test_one_wrong_time_adds_one_interval(wrong, place, capsys, tmp_path):
    perf = Builder()
    rows = [perf.sample(time=10**14 + n * SECOND // 4) + perf.round() for n in range(40)]
    rows.insert(place, perf.sample(time=wrong, pid=2))
    (tmp_path / "perf.data").write_bytes(perf.file(b"".join(rows)))
    found = [samples_by(each, "pid") for each in hist(capsys, "--interval", "1")]
    assert [each for each in found if 2 not in each] == [{1: 4}] * 10 and len(found) == 11


@pytest.mark.parametrize("line", ["report t.data", "t.data", "script plain", "report no.data"])
def test_a_recording_in_place_of_a_command(line, capsys):
    write_example("t.data")
    write_example("plain")
    assert main(line.split()) == 2
    assert f"give -i {line.split()[-1]}" in capsys.readouterr().err


def test_the_timers_overhead_is_time(capsys):
    write_example("perf.data")
    assert main(["hist", "--by", "pid", "-i", "perf.data"]) == 0
    assert "Overhead is by time at accesses (3" in capsys.readouterr().out


@pytest.mark.parametrize("command", ["heatmap", "report", "advise"])
def test_a_huge_terminal_is_not_believed(command, capsys, monkeypatch):
    write_example("perf.data")
    with monkeypatch.context() as briefly:  # since pytest would believe it
        briefly.setenv("COLUMNS", "9" * 12)
        assert main([command, "-i", "perf.data"]) == 0
    assert max(map(len, capsys.readouterr().out.splitlines())) <= 1000
