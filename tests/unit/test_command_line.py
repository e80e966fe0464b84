"""What the command line says to bad input, and what it prints for a known file."""

import json
import os
import subprocess
import sys

import pytest

from memtrace.cli.main import COMMANDS, main
from tests.support.batches import write_example
from tests.support.harness import memtrace


@pytest.fixture
def example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_example(tmp_path / "perf.data")


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_examples(command, capsys):
    assert main([command, "--help"]) == 0
    assert "examples:" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("hist --by page_sise -i perf.data", 2, "did you mean 'page_size'"),
        ("hist -i perf.data", 2, "--by"),
        ("report -p", 2, "--phys-data"),
        ("report --phys", 2, "unrecognized"),
        ("reprot", 2, "did you mean 'report'"),
        ("report --filter pid=1", 2, "^"),
        ("report --filter code_page_size==4K", 1, "--code-page-size"),
        ("report -i missing", 1, "memtrace record"),
        ("report -o /no/such/folder/out", 1, "cannot write"),
        ("report -o perf.data", 2, "also the input"),
        ("report --duration 1", 2, "do not apply"),
        ("report -e cycles", 1, "timer"),
        ("script -F adr", 2, "addr"),
        ("diff perf.data", 2, "AFTER"),
        ("diff perf.data perf.data --by code_page_size", 1, "--code-page-size"),
        ("heatmap -i perf.data --html perf.data", 2, "also the input"),
        ("heatmap -i perf.data --bucket 3M", 2, "power of two"),
        ("top -d 0.001", 2, "from 0.1"),
        ("top -i perf.data", 2, "unrecognized"),
        ("serve --listen http://localhost", 2, "127.0.0.1:PORT"),
        ("serve --by cgrop", 2, "cgroup"),
    ],
)
def test_one_clear_message(example, capsys, line, status, words):
    assert main(line.split()) == status
    said = capsys.readouterr()
    assert said.out == "" and said.err.count("memtrace: error: ") == 1
    assert words in said.err


def test_without_privilege_it_gives_the_sudo_command():
    powerless = ("setpriv", "--bounding-set=-all") if not os.geteuid() else ()
    said = memtrace("hist", "--by", "pid", "--", "true", before=powerless, status=1).stderr
    assert said.strip().endswith("-m memtrace hist --by pid -- true") and "run: sudo /" in said


def printed(capsys, line):
    assert main(line.split()) == 0
    return capsys.readouterr().out


def test_a_histogram(example, capsys):
    assert printed(capsys, "hist --by op,page_size -i perf.data").splitlines()[-5:] == [
        "Op     Data Page Size  Overhead  Samples",
        "LOAD               4K    33.33%        1  ########################################",
        "LOAD              N/A    33.33%        1  ########################################",
        "STORE              1G    33.33%        1  ########################################",
        "",
    ]


def test_csv_and_folded_stacks(example, capsys):
    assert printed(capsys, "hist --by node,remote -i perf.data --csv").splitlines() == [
        "node,remote,samples,period,weight,weighted_samples",
        "0,false,1,1000,,0",
        "1,false,1,1000,,0",
        ",,1,1000,,0",
    ]
    folded = printed(capsys, "report --folded").splitlines()
    assert sorted(folded) == ["[unknown] 1", "program+0x200 1", "program+0x2ff;program+0x100 1"]


def test_diff(example, capsys):
    assert main(["record", "-i", "perf.data", "-t", "load", "-o", "loads.data"]) == 0
    rows = json.loads(printed(capsys, "diff perf.data loads.data --by op --json"))["rows"]
    counts = [(row["op"], row["before_samples"], row["after_samples"]) for row in rows]
    assert counts == [("LOAD", 2, 2), ("STORE", 1, 0)]
    loads = 2000 / (2000 + (1 << 33))
    assert [row["change"] for row in rows] == pytest.approx([1 - loads, loads - 1])


def test_an_early_sigint_ends_a_background_job_that_inherited_it_ignored():
    script = """import signal, memtrace.cli.main as program
signal.signal(signal.SIGINT, signal.SIG_IGN)
program._parse = lambda argv: signal.raise_signal(signal.SIGINT)
program.run()"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (130, "")
