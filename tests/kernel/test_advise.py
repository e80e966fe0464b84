"""memtrace advise and diff, on workloads that each have one known fault."""

import json
import signal
import subprocess
import sys
import time

import pytest

from memtrace.cli import advising
from memtrace.cli.main import main
from tests.support.advice import sampled
from tests.support.faults import REGION
from tests.support.harness import memtrace, running, sampling, workload

MIB = 1 << 20


def advised(*args):
    done = memtrace("advise", "--json", *args, stdin=subprocess.DEVNULL)
    advice = json.loads(done.stdout)
    counts = advice["accounting"]
    settled = counts["counted"] + counts["filtered"] + counts["not_memory"]
    assert counts["seen"] == settled + sum(counts["lost"].values())
    return advice, done.stderr


def findings(*args):
    """A finding that is called negligible is neither found nor absent, so there must be none."""
    advice, _ = advised(*args)
    assert advice["negligible"] == []
    return advice["findings"]


def assert_is_the_table(finding):
    """The cold region starts where the table ends, in the same mapping."""
    assert finding["kind"] == "huge_pages"
    assert abs(int(finding["start"], 16) - REGION) < 8 * MIB
    assert abs(int(finding["end"], 16) - REGION - 256 * MIB) < 16 * MIB
    assert 0.3 < finding["share"] < 0.85
    assert (finding["mapping"], finding["code"][0]["sym"]) == ("anon", "probe_table")


def test_one_finding_for_the_hot_region_on_small_pages():
    (finding,) = findings("--", workload("regions"), 1000)
    assert_is_the_table(finding)
    assert (finding["resident_bytes"], finding["huge_bytes"]) == (512 * MIB, 0)
    assert finding["obstacle"] == "nohugepage"


def test_a_running_process_in_words():
    with running(workload("regions"), 1 << 30) as process:
        process.stdout.readline()
        print(file=process.stdin)
        said = sampled("advise", process.pid, 1, "--no-probe", as_json=False)
    assert "\n1. huge_pages: " in said and "\n2. " not in said
    for words in (f"pid {process.pid} (regions)", "probe_table", "512M resident", "MADV_HUGEPAGE"):
        assert words in said


def test_a_second_source_that_is_slow_to_start_does_not_use_up_the_duration(monkeypatch, capsys):
    """Its first start compiles a BPF program, which can take longer than the whole run."""
    start_companion = advising.start_companion
    churn = "import mmap\nprint(flush=True)\nwhile True: mmap.mmap(-1, 4096).write(b'x')"

    def start_slowly(*args):
        time.sleep(1.5)
        return start_companion(*args)

    monkeypatch.setattr(advising, "start_companion", start_slowly)
    with running(sys.executable, "-c", churn) as process:
        process.stdout.readline()
        main(["advise", "--json", "-p", str(process.pid), "--duration", "1"])
    assert json.loads(capsys.readouterr().out)["fault_accounting"]["counted"] > 100


def test_after_the_remedy_it_is_gone_and_diff_shows_the_move(tmp_path):
    files = before, after = tmp_path / "before", tmp_path / "after"
    for file, remedy in zip(files, ([], ["fixed"]), strict=True):
        command = (workload("regions"), 1000, *remedy)
        memtrace("record", "-e", "timer", "--data-page-size", "-o", file, "--", *command, input="")
    (finding,) = findings("-i", before)
    assert_is_the_table(finding)
    assert finding["resident_bytes"] is None
    assert findings("-i", after) == []
    assert "Looked for and not found: huge_pages" in memtrace("advise", "-i", after).stdout
    rows = json.loads(memtrace("diff", *files, "--by", "sym,page_size", "--json").stdout)["rows"]
    moves = {(row["sym"], row["page_size"]): row["change"] for row in rows}
    assert moves["probe_table", 4096] < -0.3 and moves["probe_table", 2 * MIB] > 0.3


def test_filling_memory_once_is_not_hot():
    assert findings("-e", "timer", "-F", 10_000, "--", workload("regions"), 0) == []


def test_a_later_mapping_at_the_same_address_is_not_cited():
    with running(workload("reused")) as process:
        process.stdout.readline()
        with sampling("advise", "-e", "timer", "--no-probe", "--json", "-p", process.pid) as run:
            print(file=process.stdin)
            assert process.stdout.readline() == "done\n"
            run.send_signal(signal.SIGINT)
            advice = json.loads(run.communicate()[0])
    (finding,) = advice["findings"]
    assert (finding["obstacle"], finding["resident_bytes"]) == ("nohugepage", 64 * MIB)


def test_the_allocation_site_of_a_finding():
    options = ("-e", "timer", "--no-probe", "--allocations", "--", workload("regions"), 300)
    (finding,) = findings(*options)
    assert "region" in finding["alloc_sites"][0]["alloc_line"]


def shared_lines(stride, how, who, *options):
    """The contended_line findings, once each is seen to be about the right line."""
    advice, said = advised("-e", "timer", *options, "--", workload("sharing"), stride, how, who, 2)
    assert "contended_line" not in [each["kind"] for each in advice["negligible"]]
    lines = [each for each in advice["findings"] if each["kind"] == "contended_line"]
    for finding in lines:
        assert finding["start"] in said.split()
        assert len(finding["pids"]) == {"threads": 1, "processes": 2}[who]
        uses = {(each["offset"], each["tid"], each["sym"]) for each in finding["offsets"]}
        assert sorted(use[0] for use in uses) == [0, stride]
        assert {use[2] for use in uses} == {"count"}
    return [(finding["sharing"], finding["suspected"]) for finding in lines]


@pytest.mark.parametrize("who", ["threads", "processes"])
@pytest.mark.parametrize("how", ["atomic", "plain"])
@pytest.mark.parametrize(("stride", "verdicts"), [(8, ["false"]), (0, ["true"]), (128, [])])
def test_sharing(stride, verdicts, how, who):
    assert shared_lines(stride, how, who) == [(verdict, False) for verdict in verdicts]


def test_without_probes_sharing_is_only_suspected():
    assert shared_lines(8, "atomic", "threads", "--no-probe") == [("false", True)]


@pytest.mark.parametrize("source", ["auto", "faults"])
def test_churn_with_its_caller(source):
    (finding,) = findings("-e", source, "-g", "--", workload("churn", "-O0"), 53)
    assert (finding["kind"], finding["source"]) == ("fault_churn", "faults")
    assert (int(finding["start"], 16), int(finding["end"], 16)) == (REGION, REGION + 1009 * 4096)
    assert (finding["faults"], finding["pages"]) == (53 * 1009, 1009)
    assert 100 < finding["time_ns"] / finding["faults"] < 100_000
    assert finding["code"][0]["stack"][:3] == ["fill", "handle_request", "main"]


def test_churn_from_a_recording(tmp_path):
    file = tmp_path / "perf.data"
    memtrace("record", "-e", "faults", "-g", "-o", file, "--", workload("churn", "-O0"), 53)
    (finding,) = findings("-i", file, "-g")
    assert finding["faults"] == 53 * 1009
    assert "handle_request" in finding["code"][0]["stack"]
    folded = memtrace("report", "-i", file, "--folded").stdout
    assert f";main;handle_request;fill {53 * 1009}\n" in folded


@pytest.mark.parametrize("source", ["auto", "faults"])
def test_touching_once_is_no_churn(source):
    advice, _ = advised("-e", source, "--", workload("churn", "-O0"), 1)
    assert advice["findings"] == [] and "fault_churn" not in advice["not_checked"]


def test_too_few_samples_are_not_called_clean():
    said = memtrace("advise", "-e", "timer", "--", "true").stdout
    assert "too few samples" in " ".join(said.split()) and "Nothing to change" not in said
