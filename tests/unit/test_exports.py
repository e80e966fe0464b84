"""The profile and the call tree on made-up rows, and the options of the exports."""

import os
from pathlib import Path

import pytest

from memtrace.analysis.result import Result
from memtrace.analysis.stacks import StackCounts, call_tree
from memtrace.cli.main import main
from memtrace.model.perf.attr import Attr
from memtrace.model.program.runtimes import RUNTIME_CODE, RuntimeCode, RuntimeFrame
from memtrace.model.program.source_stacks import SOURCE_STACKS, SourceFrame
from memtrace.model.samples import Samples, constant
from memtrace.model.sources import SOURCES
from memtrace.model.stream import Accounting, Event, Info
from memtrace.model.text import label
from memtrace.render.pprof import as_pprof
from tests.support.batches import write_example
from tests.support.pprof import top_lines

INFO = Info(SOURCES["timer"], [Event("timer", "ns", Attr())], frozenset())


def row(*functions, wait_ns=1000, period=2000, **columns):
    stack = SOURCE_STACKS.code(tuple(map(SourceFrame, functions)))
    columns |= {"event": label("timer"), "source_stack": stack, "wait_ns": wait_ns}
    columns |= {"samples": 1, "period": period, "weight": period, "weighted_samples": 1}
    return Samples({name: constant(value, 1) for name, value in columns.items()})


def counted(rows, **options):
    counts = StackCounts(**options)
    for each in rows:
        counts.add(each)
    return counts.rows()


@pytest.fixture
def pprof(tmp_path):
    def read(rows, *options):
        (tmp_path / "profile").write_bytes(as_pprof(Result(INFO, (), rows, Accounting())))
        return top_lines(tmp_path / "profile", *options)

    return read


def test_rows_past_the_cap_keep_the_total(pprof):
    total, lines = pprof(counted((row(f"f{n}", "main") for n in range(50)), max_rows=10))
    assert total == 50_000 and lines["(other)"] == (40_000, 40_000) and len(lines) == 12


def test_time_goes_by_the_period_and_control_characters_are_spelled_out(pprof):
    rows = counted([row("early\x1b[2J", period=1000), row("late", period=8000)])
    _, lines = pprof(rows, "-sample_index=time")
    assert lines == {"early\\x1b[2J": (1000, 1000), "late": (8000, 8000)}


def test_a_languages_frames_replace_the_interpreters_and_keep_their_lines(pprof):
    frames = [RuntimeFrame("walk", "/src/a.py", line, True) for line in (7, 9)]
    frames.append(RuntimeFrame("run", "/src/a.py", 20, True, is_entry=True))
    code = RUNTIME_CODE.code(RuntimeCode(tuple(frames), evaluator="evaluate"))
    _, lines = pprof(counted([row("lookup", "evaluate", "main", runtime_code=code)]))
    callers = dict.fromkeys(("walk a.py:7", "walk a.py:9", "run a.py:20", "main"), (0, 1000))
    assert lines == {"lookup": (1000, 1000), **callers}


def test_the_flame_graph_nests_callees_and_leaves_out_slivers():
    waits = {("a", "main"): 3000, ("b", "main"): 5000, ("main",): 1999, ("tiny", "main"): 1}
    rows = counted(row(*stack, wait_ns=wait) for stack, wait in waits.items())
    tree = call_tree(rows["source_stack"], rows["wait_ns"])
    boxes = {node.function: (depth, start, node.amount) for depth, start, node in tree.walk()}
    assert boxes == {
        "": (0, 0, 10_000),
        "main": (1, 0, 10_000),
        "b": (2, 0, 5000),
        "a": (2, 5000, 3000),
    }


@pytest.fixture
def example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_example("perf.data")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("report --html a --pprof ./a", "--html and --pprof both name ./a"),
        ("report --json --html -", "the report and --html both name standard output"),
        ("report --pprof perf.data", "also the input"),
        ("report -D --pprof a", "-D prints samples"),
        ("report --bucket 2M --html a", "drop --bucket"),
        ("advise -i perf.data -o a --html a", "-o and --html both name a"),
        pytest.param(
            f"advise -p {os.getpid()} --try --html a", "--try samples twice", id="try and html"
        ),
    ],
)
def test_outputs_that_cannot_go_together_are_refused(example, capsys, line, words):
    assert main(line.split()) == 2
    assert words in capsys.readouterr().err and os.listdir() == ["perf.data"]


def test_a_run_with_no_samples_still_has_its_files(example):
    assert main(["report", "--filter", "pid == 0", "--html", "a", "--pprof", "b"]) == 0
    assert "<h1>No samples.</h1>" in Path("a").read_text() and Path("b").stat().st_size
