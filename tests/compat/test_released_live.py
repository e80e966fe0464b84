"""What the release offers only on a running program. The kernel tests check the numbers."""

import json
import os
import platform
import re
import signal
import subprocess
import time
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

import memtrace
from tests.compat.comparing import assert_holds, assert_same_shape
from tests.compat.running import SYMFS, frozen
from tests.support.harness import MEMTRACE, running, samples_by
from tests.support.harness import memtrace as in_a_process

pytestmark = [
    pytest.mark.skipif(os.geteuid() != 0, reason="needs root: run sudo tools/test"),
    pytest.mark.skipif(platform.machine() != "x86_64", reason="the workload is for x86-64"),
]
WORKLOAD = str(SYMFS / "mnt" / "workload")
# Its three threads each fault 33 times on these pages.
CHURNED = "addr >= 0x20000000, addr < 0x20003000"
EACH_THREAD = {"workload": 33, "child": 33, "helper": 33}
BUSY = ("sha1sum", "/dev/zero")
SERIES = {"event", "comm", "cgroup", "page_size", "node"}
METRICS = {
    "memtrace_info": {"source", "event", "weight_unit"},
    "memtrace_samples_total": SERIES,
    "memtrace_period_total": SERIES,
    "memtrace_weight_total": SERIES,
    "memtrace_weighted_samples_total": SERIES,
    "memtrace_lost_total": {"reason"},
    "memtrace_seen_total": set(),
    "memtrace_counted_total": set(),
    "memtrace_filtered_total": set(),
    "memtrace_not_memory_total": set(),
    "memtrace_throttled_total": set(),
    "memtrace_lost_records_total": set(),
    "process_cpu_seconds_total": set(),
    "process_resident_memory_bytes": set(),
}


def released_answer(line):
    return next(entry["answer"][0] for entry in frozen("answers") if line in entry["lines"])


def test_a_command_with_every_key_and_its_exit_status():
    keys = {key for entry in frozen("answers") for key in keys_of(entry)}
    options = ("-e", "faults", "--map-entries", 4096, "--ring-size", "1M", "-v", "--as-root")
    ours = f"{CHURNED}, uid == 0, gid == {os.getegid()}, time > 0, period == 1"
    done = in_a_process(
        *("hist", "--by", ",".join(sorted(keys)), "-W", "--json", *options, "--filter", ours),
        *("--", WORKLOAD, "faults", 7),
        status=7,
    )
    report = json.loads(done.stdout)
    assert samples_by(report, "comm") == EACH_THREAD
    assert set(report["rows"][0]) >= keys >= {"stack", "cgroup", "local_weight"}
    then = released_answer("report -i @faults --symfs @symfs --json")
    assert_holds(report, {member: then[member] for member in ("schema", "source", "events")})
    assert set(report["accounting"]) >= set(then["accounting"])
    assert set(report["accounting"]["lost"]) >= {"map_full", "missed"}


def keys_of(entry):
    return entry["answer"][0].get("keys", []) if entry["form"] == "json" else []


@pytest.mark.parametrize("rate", [("-F", 499), ("-c", 2_000_000)])
def test_the_timer_for_a_duration(rate):
    with running(*BUSY) as busy:
        target = ("-p" if "-F" in rate else "--tid", busy.pid, "--duration", 1)
        report = json.loads(in_a_process("-e", "timer", *rate, *target, "--json").stdout)
    assert (report["source"], report["events"][0]["name"]) == ("timer", "timer")
    assert report["accounting"]["seen"] > 0
    assert all(row["period"] / row["samples"] > 1_500_000 for row in report["rows"])


def test_record_stores_what_its_options_name():
    flags = ("-d", "-W", "-g", "--phys-data", "--data-page-size", "--code-page-size")
    in_a_process("record", "-e", "faults", *flags, "--all-cgroups", "--", WORKLOAD, "faults")
    fields = [*frozen("samples/faults")["columns"], "cgroup"]
    columns = memtrace.read("perf.data", fields, filter=CHURNED)
    assert columns["sym"].tolist() == ["touch"] * 99
    for name in ("local_weight", "stack", "phys_addr", "page_size", "code_page_size", "cgroup"):
        assert any(columns[name].tolist()), name


def test_advise_counts_faults_beside_its_source():
    advice = json.loads(in_a_process("advise", "--json", "--", WORKLOAD, "faults").stdout)
    then = released_answer("advise -i @made-up --symfs @symfs --json")
    assert set(advice) >= set(then)
    assert_same_shape(advice["fault_accounting"], then["accounting"])
    assert advice["fault_accounting"]["counted"] > 99


@pytest.mark.parametrize(
    ("view", "shown"),
    [("processes", "workload"), ("sizes", "4K"), ("functions", "touch"), ("physical", "0x")],
)
def test_top_prints_each_view(view, shown):
    options = ("-b", "-d", 1, "-n", 3, "--top", 5, "--view", view, "-e", "faults")
    frames = in_a_process("top", *options, "--", WORKLOAD, "faults").stdout
    assert shown in frames.replace(WORKLOAD, "")


def scrape(url):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(url) as response:
        families = text_string_to_metric_families(response.read().decode())
    metrics = {}
    for sample in (sample for family in families for sample in family.samples):
        metrics.setdefault(sample.name, []).append(sample)
    return metrics


def test_every_metric_and_label():
    options = ("--listen", "127.0.0.1:0", "--by", "comm,cgroup", "--max-series", 1)
    command = ("-e", "faults", "--filter", CHURNED, "--", WORKLOAD, "stay")
    with running(*MEMTRACE, "serve", *options, *command, stderr=subprocess.PIPE) as server:
        try:
            said = (re.search(r"http://127\.0\.0\.1:\d+/metrics", line) for line in server.stderr)
            url = next(filter(None, said))[0]
            deadline = time.monotonic() + 50
            while (metrics := scrape(url))["memtrace_counted_total"][0].value < 99:
                assert time.monotonic() < deadline
                time.sleep(0.2)
        finally:
            server.send_signal(signal.SIGTERM)
        assert server.wait() == 0
    for name, labels in METRICS.items():
        assert set(metrics[name][0].labels) >= labels, name
    about = {"source": "faults", "event": "faults", "weight_unit": "ns"}
    assert metrics["memtrace_info"][0].labels.items() >= about.items()
    assert "map_full" in {sample.labels["reason"] for sample in metrics["memtrace_lost_total"]}
    series = metrics["memtrace_samples_total"]
    assert sum(sample.value for sample in series) == 99
    assert {sample.labels["page_size"] for sample in series} == {"4K"}
    assert "other" in {sample.labels["comm"] for sample in series}


def test_doctor():
    """All that it offers a program is its exit status."""
    said = in_a_process("doctor").stdout
    assert all(source in said for source in ("hardware", "timer", "faults"))
    unprivileged = ("setpriv", "--bounding-set", "-sys_admin,-bpf,-perfmon")
    in_a_process("doctor", "--self-test", before=unprivileged, status=1)


def test_sample_a_command():
    columns = memtrace.sample(
        target=[WORKLOAD, "watched", "3"],
        fields=["sym", "data_sym", "period"],
        event="mem:0x600008/8:w",
        filter="addr == 0x600008",
        period=1,
    )
    assert columns["sym"].tolist() == ["count"] * 21
    assert set(columns["data_sym"]) == {"watched"}
    assert (columns.source, columns.exit_status) == ("watchpoint", 3)
    assert columns.weight_units == {"mem:0x600008/8:w": None}
    assert_same_shape(columns.accounting, frozen("samples/made-up")["accounting"])


def test_sample_a_pid():
    with running(*BUSY) as busy:
        columns = memtrace.sample(busy.pid, event="timer", duration=1, freq=499)
    assert set(columns) >= {"time", "event", "comm", "pid", "tid", "cpu", "period", "ip", "sym"}
    assert set(columns) >= {"dso", "addr", "mapping", "op", "mem", "weight"}
    assert set(columns["pid"].tolist()) == {busy.pid}
