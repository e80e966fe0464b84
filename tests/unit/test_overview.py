"""The headline and the first screen, from made-up results."""

import io
import os
import re
import sys
from dataclasses import replace

import numpy as np
import pytest

from memtrace.analysis.overview import ROW_KEYS, Overview
from memtrace.analysis.program_names import with_invoked_names
from memtrace.analysis.result import Result
from memtrace.capture.kernel_time import KernelProfile
from memtrace.cli import status
from memtrace.cli.main import main
from memtrace.live import draw, views
from memtrace.live.frames import MemtopFrame
from memtrace.live.intervals import IntervalSummary
from memtrace.live.views import ViewScope
from memtrace.model.samples import Samples
from memtrace.model.stream import Accounting
from memtrace.model.text import LABELS, label
from memtrace.model.waiting import Waiting, waiting_of_run
from memtrace.perfdata.reader import PerfDataReader
from memtrace.render.screen import Screen
from memtrace.render.table import Style
from memtrace.render.waiting import as_json, headline
from tests.support.batches import example, write
from tests.support.harness import ROOT

MS = 10**6


def rows_of(*rows):
    """Each row is a dict of keys, with its number of `samples`. Half of their time is waiting."""
    parts = []
    for row in rows:
        time = row["samples"] * MS
        columns = {key: label(v) if isinstance(v, str) else v for key, v in row.items()}
        columns |= {"event": label("timer"), "other": 0, "weighted_samples": row["samples"]}
        columns |= {"period": time, "weight": time, "wait_ns": time // 2}
        columns |= {"probed_samples": 0, "probe_ns": 0}
        parts.append(Samples({key: np.array([v], np.uint64) for key, v in columns.items()}))
    return Samples.concatenate([Samples.empty((*ROW_KEYS, "addr")), *parts])


def screen_of(rows, kernel=None, kernel_share=0, source_text=lambda _: None):
    info = replace(example()[0], kernel_functions=lambda: kernel or {})
    waiting = Waiting("probe", 0.4, 0.05, kernel_share=kernel_share)
    result = Result(info, ("addr",), rows, Accounting(), waiting)
    screen = Screen(Overview(result, rows, source_text), result, "Next: more", 80)
    lines = screen.fitted(Style(top=20), 80, 22, [])
    assert len(lines) <= 22 and max(map(len, lines)) <= 80
    return "\n".join(" ".join(line.split()) for line in lines)


def idle_headline(is_counted=True, **counts):
    """That of a run of 1,000 samples, of which those at accesses do not wait."""
    accounting = Accounting(1000, 1000 - counts["not_memory"], **counts)
    rows = rows_of({"samples": accounting.counted})
    rows["wait_ns"] = rows["wait_ns"] * np.uint64(0)
    info = replace(example()[0], kernel_functions=dict if is_counted else None)
    waiting = waiting_of_run(rows, accounting, info)
    return headline(waiting), as_json(waiting)["kernel_share"]


def test_it_does_not_wait_only_if_most_of_its_time_was_examined():
    text, share = idle_headline(not_memory=900, in_kernel=50)
    assert text.startswith("Does not wait") and "kernel" not in text and share == 0.05
    text, _ = idle_headline(not_memory=900, in_kernel=200)
    assert text.startswith("Does not wait") and "Another 20% is in the kernel" in text
    text, share = idle_headline(not_memory=990, in_kernel=980)
    assert text.startswith("Spends 98% of its CPU time in the kernel") and "Does not" not in text
    assert "Does not wait" not in idle_headline(not_memory=990, undecodable=980)[0]


def test_an_older_recording_does_not_tell_its_kernel_time():
    text, share = idle_headline(is_counted=False, not_memory=990)
    assert share is None and "Does not wait" not in text and "kernel is unknown" in text
    assert idle_headline(is_counted=False, not_memory=100)[0].startswith("Does not wait")


def test_other_programs_samples_are_not_the_targets_time():
    info = replace(example()[0], kernel_functions=dict)
    accounting = Accounting(5000, 500, filtered=4000, not_memory=500, in_kernel=400)
    waiting = waiting_of_run(rows_of({"samples": 500}), accounting, info)
    assert (waiting.kernel_share, waiting.wait_share, waiting.cpu_ns) == (0.4, 0.25, 1000 * MS)


def test_a_wide_interval_is_a_range():
    assert headline(Waiting("probe", 0.5, 0.1)).startswith("Waits for memory 50% ±10 of")
    assert headline(Waiting("probe", 0.9, 0.2, 0.2, 0.15)) == (
        "Waits for memory 70% to 100% of its CPU time; 5 to 35 points of that are address "
        "translation."
    )


def test_kernel_time_is_stored_and_copied_unless_processes_are_picked(tmp_path, capsys):
    info, batch = example()
    batch.accounting.in_kernel = 5
    write(tmp_path / "a", replace(info, kernel_functions=lambda: {"clear_page": 5}), [batch])
    for options, is_kept in (([], True), (["-p", "5"], False)):
        assert main(["record", "-i", str(tmp_path / "a"), "-o", str(tmp_path / "b"), *options]) == 0
        reader = PerfDataReader(str(tmp_path / "b"))
        batches = list(reader.batches(frozenset(), False, False))
        reader.close()
        assert bool(reader.info.kernel_functions) == is_kept
        if is_kept:
            assert reader.info.kernel_functions() == {"clear_page": 5}
            assert sum(each.accounting.in_kernel for each in batches) == 5


def test_few_kernel_samples_are_not_worth_reading_its_symbols():
    profile = KernelProfile()
    profile.add(np.array([30], np.uint64), np.ones((1, 255), np.uint64), target_samples=1000)
    assert profile.functions() == {}


BFS = {"app_sym": "bfs", "app_line": "/src/graph.py:14", "member": "Node.seen"}


def test_a_row_has_its_line_data_pattern_and_text():
    rows = rows_of(BFS | {"samples": 900, "pattern": "dependent"}, BFS | {"samples": 100})
    shown = screen_of(rows, source_text={"/src/graph.py:14": "if not node.seen:" + "x" * 99}.get)
    assert "100% bfs graph.py:14 Node.seen dependent\n| if not node.seen:x" in shown


def test_a_long_type_or_file_gives_way_to_its_member_or_line():
    long = {"app_line": f"/src/{'account_' * 5}.cc:14", "member": "Account" * 6 + ".balance"}
    shown = screen_of(rows_of(BFS | long | {"samples": 900, "mapping": "anon"}))
    assert re.search(r"bfs account_\w*…:14 Account\w*…\.balance\n", shown), shown


def test_memtop_drops_other_columns_before_it_cuts_a_member():
    member = "CustomerAccountRecord.outstanding_balance"
    row = BFS | {"samples": 900, "member": member, "sym": "bfs", "pattern": "dependent", "pid": 1}
    tables = dict.fromkeys(("lines", "processes"), rows_of(row | {"cpu_ns": 900 * MS}))
    frame = MemtopFrame((IntervalSummary(tables, {}, Accounting(), 1, 0),))
    table = views.lines(ViewScope(frame, example()[0].events[0], has_latency=False))
    line = draw.table_lines(table, table.rows, 80)[1].plain
    assert len(line) <= 80 and "graph.py:14" in line and member in line


def test_rows_with_a_handful_of_samples_are_not_ranked():
    assert "rare" not in screen_of(
        rows_of(BFS | {"samples": 60}, {"app_sym": "rare", "samples": 4})
    )
    assert "No code has enough samples" in screen_of(rows_of(BFS | {"samples": 4}))


def test_single_addresses_are_shown_only_if_they_matter():
    spread = [BFS | {"addr": 0x1000 + 8 * at, "samples": 12} for at in range(200)]
    assert "0x1" not in screen_of(rows_of(*spread))
    shown = screen_of(rows_of(*spread, BFS | {"addr": 0xABC0, "samples": 600}))
    assert "20.00%" in shown and "0xabc0" in shown and "0x1" not in shown


def test_the_top_kernel_functions_are_listed_when_they_matter():
    rows, kernel = rows_of(BFS | {"samples": 500}), {"clear_page_erms": 300, "evil\x1b": 100}
    shown = screen_of(rows, kernel, kernel_share=0.4)
    assert "30% clear_page_erms zeroing new pages\n10% evil\\x1b" in shown
    assert "clear_page" not in screen_of(rows, kernel, kernel_share=0.08)


def test_a_program_has_the_name_of_the_link_that_started_it(tmp_path):
    real = tmp_path.resolve() / "redis-check-rdb"
    real.touch()
    (tmp_path / "redis-server").symlink_to(real.name)
    row = {"dso": str(real), "mapping": "anon", "sym": "redis-check-rdb+0x10", "samples": 1}
    rows = rows_of(row | {"process_comm": "redis-server"}, row | {"process_comm": "renamed"})
    rows = with_invoked_names(rows)
    names = [
        os.path.basename(LABELS[code]) for key in ("dso", "sym") for code in rows[key].tolist()
    ]
    assert names == ["redis-server", real.name, "redis-server+0x10", "redis-check-rdb+0x10"]


def test_a_pipe_keeps_the_answer_above_the_table(capsys):
    compat = ROOT / "tests" / "compat"
    file = compat / "recordings" / "0.2.0" / "probes.data"
    assert main(["report", "-i", str(file), "--symfs", str(compat / "symfs")]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("Waits for memory") and "orders.c:" in lines[3]
    assert any(line.startswith("Overhead") for line in lines[10:])


@pytest.mark.parametrize("command", [[], ["report"], ["hist"], ["diff"], ["advise"], ["top"]])
def test_help_starts_with_examples_and_leaves_out_the_keys(command, capsys):
    assert main([*command, "--help"]) == 0
    text = capsys.readouterr().out
    assert "examples:" in text.splitlines()[:10] and "folio_size" not in text


def test_the_status_line_stays_away_once_a_pipe_has_output(monkeypatch):
    ours, theirs = os.openpty()
    reading, writing = os.pipe()
    with open(theirs, "w") as terminal, open(writing, "w") as pipe, io.FileIO(ours) as shown:
        monkeypatch.setattr(sys, "stderr", terminal)
        monkeypatch.setattr(status, "_last_line", status._LastLine())
        line = status.StatusLine(True)
        line.sampling("first", Accounting())
        status.erase_status_for(pipe)
        line.sampling("second", Accounting())
        status.say("end")
        text = b""
        while not text.endswith(b"end\r\n"):
            text += shown.read(4096)
    os.close(reading)
    assert (
        b"first" in text and text.endswith(b"\r\x1b[Kmemtrace: end\r\n") and b"second" not in text
    )
