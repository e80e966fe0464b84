"""Other people's recordings, against their index and against perf."""

import csv
import json
import re

import pytest

from tests.support.harness import RECORDINGS, memtrace, memtrace_json, recording
from tests.support.perf import perf, script_lines

INDEX = RECORDINGS / "INDEX.tsv"
ENTRIES = (
    list(csv.DictReader(INDEX.read_text().splitlines(), delimiter="\t")) if INDEX.exists() else []
)
CONTENDED = "mem-coffeelake-c2c-contended.data"
MEMORY = (  # perf 6.1 refuses the original's longer attrs
    "mem-skylakesp-weight-struct.data",
    "mem-ivybridge-rhel6-c4986.data",
    "mem-coffeelake-c2c-contended.attr128.data",
)


@pytest.mark.parametrize("entry", ENTRIES or [{"file": "INDEX.tsv"}], ids=lambda e: e["file"])
def test_counts_and_weights(entry):
    report = memtrace_json("hist", "--by", "event", "-W", "-i", recording(entry["file"]))
    assert report["accounting"]["counted"] == int(entry["samples"])
    assert sum(row["weight"] or 0 for row in report["rows"]) == int(entry["total_weight"] or 0)


@pytest.mark.parametrize("name", MEMORY)
def test_the_raw_dump_is_perfs(name):
    def samples(text):
        lines = (line.split(",") for line in text.splitlines() if not line.startswith("#"))
        return sorted(line[:-1] for line in lines)  # perf names its own kernel's symbols

    ours = memtrace("report", "-D", "-x,", "-i", recording(name)).stdout
    theirs = perf("mem", "report", "-D", "-x,", "-f", "-i", recording(name), may_warn=True)
    assert samples(ours) == samples(theirs) != []
    assert ours.splitlines()[0] == theirs.splitlines()[0]


@pytest.mark.parametrize("name", MEMORY)
def test_script_is_perfs(name):
    fields = ("-F", "comm,pid,tid,time,event,addr,weight,ip", "-i", recording(name))
    ours, theirs = memtrace("script", *fields).stdout, perf("script", "-f", *fields, may_warn=True)
    assert script_lines(ours) == script_lines(theirs) != []


@pytest.mark.parametrize("name", MEMORY)
def test_overhead_by_level_is_perfs(name):
    """The labels have changed since perf 6.1, so the shares are compared."""
    options = ("--sort", "mem", "-i", recording(name))
    ours = memtrace("report", *options).stdout
    theirs = perf("report", "--mem-mode", "--stdio", "-n", "-f", *options, may_warn=True)
    shares = [re.findall(r"^ *([0-9.]+%) +([0-9]+) ", text, re.M) for text in (ours, theirs)]
    assert sorted(shares[0]) == sorted(shares[1]) != []


def test_a_foreign_file_gets_none_of_our_symbols_or_nodes():
    report = memtrace_json("hist", "--by", "sym,data_sym", "-i", recording(CONTENDED))
    assert {(row["sym"], row["data_sym"]) for row in report["rows"]} == {(None, None)}
    report = memtrace_json("hist", "--by", "node", "-i", recording(MEMORY[0]))
    assert [row["node"] for row in report["rows"]] == [None]


def test_the_lines_that_perf_c2c_found():
    findings = json.loads(memtrace("advise", "--json", "-i", recording(CONTENDED)).stdout)[
        "findings"
    ]
    lines = [(f["kind"], f["start"], f["hitm"], f["suspected"]) for f in findings]
    assert lines == [
        ("contended_line", "0x643765f2a280", 295, False),
        ("contended_line", "0x643765f2a380", 4, False),
    ]
    assert [sum(offset["hitm"] for offset in f["offsets"]) for f in findings] == [295, 4]
    assert findings[0]["sharing"] == "both"  # five counters, and the lock beside them


@pytest.mark.parametrize("entry", ENTRIES or [{"file": "INDEX.tsv"}], ids=lambda e: e["file"])
def test_every_command_reads_it_or_says_why_not(entry, tmp_path, capsys):
    from memtrace.cli.main import main

    file, out = str(recording(entry["file"])), str(tmp_path / "out")
    for command in ("report", "script", "dump", "advise"):
        assert main([command, "-i", file, "-o", out]) == 0
    assert main(["diff", file, file, "--by", "event", "-o", out]) == 0
    assert main(["report", "-i", file, "--html", out, "--pprof", f"{out}.pb.gz"]) == 0
    drawn = main(["heatmap", "-i", file, "--html", out])
    assert drawn == ("a heat map needs" in capsys.readouterr().err)
