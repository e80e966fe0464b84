"""`memtrace diff` on made-up results, and on the recordings of earlier releases."""

import json
from dataclasses import replace

import numpy as np
import pytest

from memtrace.analysis.diff import ResultDiff, WaitChange, paging_increase
from memtrace.analysis.result import Result
from memtrace.cli.main import main
from memtrace.model.samples import Samples
from memtrace.model.stream import Accounting
from memtrace.model.text import label
from memtrace.model.waiting import Waiting
from memtrace.render.diff import diff_as_csv, diff_as_json, diff_as_text
from tests.support.batches import example
from tests.support.harness import ROOT

MS = 10**6
RECORDINGS = ROOT / "tests" / "compat" / "recordings"
PROBED, UNPROBED = str(RECORDINGS / "0.2.0" / "probes.data"), str(RECORDINGS / "timer.data")


def waiting(cpu_ms, share, error=0.05):
    return Waiting("probe", share, None if share is None else error, cpu_ns=cpu_ms * MS)


def result(rows, keys=("sym",), build=b"1"):
    """`rows` are (function, line, ms of CPU time, ms of waiting)."""
    names, lines, times, waits = zip(*rows, strict=True)
    columns = {
        "event": [label("timer")] * len(rows),
        "sym": list(map(label, names)),
        "srcline": list(map(label, lines)),
        "other": [0] * len(rows),
        **dict.fromkeys(("samples", "weighted_samples"), times),
        **{name: [time * MS for time in times] for name in ("period", "weight")},
        "wait_ns": [wait * MS for wait in waits],
    }
    samples = Samples({name: np.array(values, np.uint64) for name, values in columns.items()})
    info = replace(example()[0], build_ids={"/program": build})
    return Result(info, keys, samples, Accounting(), waiting(sum(times), sum(waits) / sum(times)))


def document(before, after):
    return json.loads("".join(diff_as_json(ResultDiff(before, after))))


@pytest.mark.parametrize(
    ("before", "after", "exceeds"),
    [
        (waiting(1000, 0.3), waiting(14000, 0.95), True),
        (waiting(1000, 0.8), waiting(1300, 0.85), True),
        (waiting(1000, 0.7, 0.2), waiting(1300, 0.77, 0.2), True),
        (waiting(14000, 0.95), waiting(1000, 0.3), False),
        (waiting(1000, 0.9), waiting(1120, 0.91), False),  # Two runs can differ by this much.
        (waiting(1000, 0.01, 0.01), waiting(1000, 0.08, 0.01), False),  # certain, but under 10%
        (waiting(1000, 0.3, 0.25), waiting(1000, 0.45, 0.25), False),  # over 10%, but uncertain
        (waiting(1000, 0.01), waiting(3000, 0.01), False),  # slower for another reason
        (waiting(100, None), waiting(2000, 0.9), True),  # The first cannot have waited over 100 ms.
        (waiting(2000, 0.9), waiting(100, None), False),
        (waiting(100, None), waiting(100, None), None),
    ],
)
def test_a_regression_must_exceed_the_limit_and_the_error(before, after, exceeds):
    assert WaitChange(before, after).exceeds(0.1) is exceeds


def test_rows_go_by_the_change_in_waiting_and_not_in_share():
    before = result([("walk", "a.c:1", 900, 800), ("parse", "a.c:9", 100, 0)])
    after = result([("walk", "a.c:1", 9000, 8900), ("parse", "a.c:9", 100, 0)])
    report = document(before, after)
    waits = [(row["sym"], row["before_wait_ns"], row["after_wait_ns"]) for row in report["rows"]]
    assert waits == [("walk", 800 * MS, 8900 * MS), ("parse", 0, 0)]
    assert (report["after"]["cpu_ns"], report["after"]["wait_ns"]) == (9100 * MS, 8900 * MS)
    assert report["before"]["memory"]["wait_share"] == 0.8 and report["change"]["significant"]
    lines = list(diff_as_text(ResultDiff(before, after), 0, None))
    assert lines[0].startswith("Waits for memory 8.1s longer, which is more than the error")
    assert ["CPU", "time", "1s", "9.1s", "+8.1s", "9.10x"] in [line.split() for line in lines]
    assert next(diff_as_csv(ResultDiff(before, after))).endswith(",before_wait_ns,after_wait_ns\n")


def test_the_rows_of_a_run_without_an_estimate_have_no_waiting_time():
    before = result([("walk", "a.c:1", 900, 800)])
    after = replace(result([("walk", "a.c:1", 50, 0)]), waiting=waiting(50, None))
    (row,) = document(before, after)["rows"]
    assert (row["before_wait_ns"], row["after_wait_ns"]) == (800 * MS, None)
    lines = [line.split() for line in diff_as_text(ResultDiff(before, after), 0, None)]
    assert ["800ms", "N/A", "N/A", "900", "->", "50", "walk"] in lines


def in_kernel(cpu_ms, kernel_ms, function):
    info = replace(example()[0], kernel_functions=lambda: {function: kernel_ms})
    estimate = replace(waiting(cpu_ms, 0), kernel_share=kernel_ms / cpu_ms)
    return Result(info, (), Samples.empty(), Accounting(), estimate)


@pytest.mark.parametrize(
    ("before", "after", "function", "increase_ms"),
    [
        ((1000, 10), (1500, 510), "clear_page_erms", 500),
        ((1000, 10), (1500, 510), "copy_page_to_iter", 0),
        ((1000, 800), (1200, 1000), "do_user_addr_fault", 0),  # Two runs can differ by this much.
    ],
)
def test_more_paging_is_a_cost_of_memory_too(before, after, function, increase_ms):
    increase = paging_increase(in_kernel(*before, function), in_kernel(*after, function))
    assert increase == pytest.approx(increase_ms * MS)


OLD_LINES = [("walk", "/old/a.c:10", 600, 500), ("walk", "/old/a.c:12", 300, 200)]


def lines_after(rows, build):
    keys = ("srcline",)
    rows = document(result(OLD_LINES, keys), result(rows, keys, build))["rows"]
    return {
        row["srcline"]: (row.get("before_srcline"), row["after_wait_ns"] - row["before_wait_ns"])
        for row in rows
    }


def test_lines_that_moved_between_builds_are_compared_with_themselves():
    moved = [("walk", "/new/a.c:12", 600, 500), ("walk", "/new/a.c:14", 200, 100)]
    assert lines_after([*moved, ("added", "/new/a.c:3", 50, 30)], build=b"2") == {
        "/new/a.c:12": ("/old/a.c:10", 0),
        "/new/a.c:14": ("/old/a.c:12", -100 * MS),
        "/new/a.c:3": (None, 30 * MS),
    }


def test_in_one_build_no_line_has_moved():
    assert lines_after([("walk", "/old/a.c:20", 600, 500)], build=b"1") == {
        "/old/a.c:10": (None, -500 * MS),
        "/old/a.c:12": (None, -200 * MS),
        "/old/a.c:20": (None, 500 * MS),
    }


@pytest.mark.parametrize("limit", ["10", "0", "2.5%", " 10 % "])
def test_a_recording_is_no_regression_of_itself(limit, capsys):
    assert main(["diff", PROBED, PROBED, "--max-increase", limit]) == 0
    assert capsys.readouterr().out.startswith("No clear change in waiting: +0ns")


def test_a_regression_has_its_own_status(tmp_path, capsys):
    assert main(["script", "-i", PROBED, "-F", "time"]) == 0
    times = capsys.readouterr().out.replace(":", "").split()
    early, short = int(float(times[len(times) // 3]) * 1e9), str(tmp_path / "short.data")
    assert main(["record", "-i", PROBED, "--filter", f"time < {early}", "-o", short]) == 0
    assert main(["diff", short, PROBED, "--max-increase", "10"]) == 3
    assert "regression: the waiting grew" in capsys.readouterr().err
    assert main(["diff", PROBED, short, "--max-increase", "10"]) == 0


def test_without_probes_shares_are_compared_and_no_limit_can_pass(capsys):
    assert main(["diff", UNPROBED, PROBED, "--json"]) == 0
    printed = capsys.readouterr()
    report = json.loads(printed.out)
    assert "only one of the recordings has probes" in printed.err
    assert report["change"] is report["before"]["wait_ns"] is report["rows"][0]["after_wait_ns"]
    assert report["change"] is None
    assert main(["diff", UNPROBED, PROBED, "--max-increase", "10"]) == 1
    assert "has no probes" in capsys.readouterr().err
    assert main(["diff", PROBED, PROBED, "--max-increase=-1"]) == 2
