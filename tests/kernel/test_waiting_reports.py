"""What the commands say of waiting, on a program with one loop that waits and one that does not."""

import contextlib
import json
import re
import subprocess
import time
import urllib.request

import pytest

import memtrace as api
from tests.support.harness import MEMTRACE, memtrace, memtrace_json, running, workload

DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
HEADLINE = re.compile(r"Waits for memory (\d+)% (?:±\d+|to (\d+)%) of its CPU time")


@contextlib.contextmanager
def halves(seconds=2):
    """Start the workload, and yield options that attach to it once its page faults are over."""
    with running(workload("halves"), 600, stderr=subprocess.PIPE) as program:
        program.stderr.readline()
        yield "-e", "timer", "-p", program.pid, "--duration", seconds


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    path = tmp_path_factory.mktemp("waiting") / "perf.data"
    with halves(3) as target:
        memtrace("record", "-o", path, *target)
    return path


def assert_is_about_half(text):
    low, high = HEADLINE.search(text).groups()
    assert 25 <= (int(low) + int(high or low)) / 2 <= 65, text


def test_the_rows_add_up_to_the_headline(recording):
    report = memtrace_json("report", "--sort", "sym", "--order", "wait", "-i", recording)
    memory, rows = report["memory"], report["rows"]
    assert memory["method"] == "probe" and 0 <= memory["tlb_share"] <= memory["wait_share"]
    waits = [row["wait_ns"] for row in rows]
    assert rows[0]["sym"] == "far" and waits == sorted(waits, reverse=True)
    cpu_ns = report["accounting"]["seen"] * rows[0]["period"] / rows[0]["samples"]
    assert sum(waits) / cpu_ns == pytest.approx(memory["wait_share"], abs=0.01)
    latencies = {row["sym"]: row["latency_ns"] for row in rows}
    assert latencies["far"] > 40 > latencies["near"]
    assert 0 < rows[0]["probed_samples"] <= rows[0]["samples"]


@pytest.mark.parametrize("command", ["report", "advise", "hist --by sym -W", "heatmap --html -"])
def test_each_report_has_the_headline_and_says_that_it_is_probed(recording, command):
    said = memtrace(*command.split(), "-i", recording).stdout
    assert_is_about_half(said)
    assert "are probed" in said


def test_every_format_gives_the_same_estimate(recording):
    memory = memtrace_json("report", "-i", recording)["memory"]
    assert json.loads(memtrace("advise", "--json", "-i", recording).stdout)["memory"] == memory
    columns = api.read(recording, "sym,wait_ns,latency_ns")
    assert columns.memory == pytest.approx(memory, abs=0.02)
    waited = columns["wait_ns"]
    assert waited[columns["sym"] == "far"].sum() > 0.8 * waited.sum()
    header = memtrace("hist", "--by", "sym", "-W", "--csv", "-i", recording).stdout.split()[0]
    assert header.endswith(",weighted_samples,wait_ns,latency_ns,probed_samples")


def test_a_filter_leaves_the_waiting_of_what_it_keeps(recording):
    said = memtrace("report", "--filter", "sym == near", "-i", recording).stdout
    said = " ".join(said.split())
    assert re.search("(Does not wait|hardly waits) for memory at what the filter keeps", said)


def test_a_probed_key_turns_probing_on(recording):
    with halves() as target:
        report = memtrace_json("hist", "--by", "sym,mem", *target)
    levels = {row["sym"]: row["mem"] for row in reversed(report["rows"]) if row["mem"]}
    assert (levels["far"], levels["near"]) == ("RAM hit", "L1 hit")


@pytest.mark.parametrize("command", ["report --no-probe", "hist --by sym"])
def test_without_probes_nothing_is_claimed(command):
    with halves(1) as target:
        report = memtrace_json(*command.split(), *target)
    assert report["memory"] is None and report["rows"]
    assert {(row["wait_ns"], row["latency_ns"]) for row in report["rows"]} == {(None, None)}


def test_too_few_samples_are_said_to_be():
    assert "Too few samples to tell" in memtrace("-e", "timer", "--", "true").stdout
    assert memtrace_json("report", "-e", "timer", "--", "true")["memory"] is None


def test_no_order_by_a_wait_that_is_not_measured():
    refused = memtrace("--order", "wait", "-e", "faults", "--", "true", status=1)
    assert "use -e timer" in refused.stderr
    memtrace("--order", "wait", "--no-probe", "--", "true", status=2)


def test_memtop_has_the_headline_and_a_column():
    with halves(3) as target:
        frames = memtrace("top", "-b", "-d", 1, "--view", "functions", *target).stdout
    last = frames[frames.rindex("memtop ") :]
    assert_is_about_half(last)
    assert "WAIT" in last


def test_the_metrics_have_the_waiting():
    command = (*MEMTRACE, "serve", "--listen", 0)
    with halves(60) as target, running(*command, *target, stderr=subprocess.PIPE) as server:
        url, values = next(line for line in server.stderr if "serving" in line).split()[-1], {}
        # serve soon lowers its rate, and the estimate settles only as the samples add up.
        while values.get("memtrace_cpu_seconds_total", 0) < 12:
            assert server.poll() is None
            values = {}
            for line in DIRECT.open(url).read().decode().splitlines():
                if not line.startswith("#"):
                    name = re.match(r"\w+", line)[0]
                    values[name] = values.get(name, 0) + float(line.split()[-1])
            time.sleep(0.2)
        server.terminate()
        server.wait()
    share = values["memtrace_wait_seconds_total"] / values["memtrace_cpu_seconds_total"]
    assert 0.25 < share < 0.65
    assert values["memtrace_wait_share"] == pytest.approx(share, abs=0.05)
