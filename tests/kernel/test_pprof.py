"""--pprof and --folded agree with the report, and a recording can be read on another machine."""

import json
import os
import re
import shutil
import subprocess

import pytest

from tests.support.harness import ROOT, memtrace, memtrace_json, workload
from tests.support.pprof import sample_types, top_lines
from tests.support.python_programs import OBJECTS, marked_lines, record_job


def line_with(words, name="ledger.c"):
    lines = (ROOT / "tests/workloads" / name).read_text().splitlines()
    (number,) = (number for number, line in enumerate(lines, 1) if words in line)
    return f"{name}:{number}"


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    path = tmp_path_factory.mktemp("pprof") / "perf.data"
    memtrace("record", "-N", "-g", "-e", "timer", "-o", path, "--", workload("ledger"), 1)
    return path


def test_functions_lines_members_and_the_total_are_the_reports(recording, tmp_path):
    profile = tmp_path / "profile.pb.gz"
    rows = memtrace_json("report", "-i", recording, "--sort", "member")["rows"]
    memtrace("report", "-i", recording, "--pprof", profile)
    assert sample_types(profile) == [
        *("samples/count", "time/nanoseconds", "tlb_wait/nanoseconds", "wait/nanoseconds[dflt]")
    ]
    total, lines = top_lines(profile)
    assert total == sum(row["wait_ns"] for row in rows) > 0
    assert top_lines(profile, "-sample_index=samples")[0] == sum(row["samples"] for row in rows)
    hottest = "next_order " + line_with("the list's line")
    assert max(lines, key=lines.get) == hottest
    flat, cumulative = lines["settle " + line_with("the call's line")]
    assert flat == 0 and 0.4 < cumulative / lines[hottest][0] < 0.9

    _, of_member = top_lines(profile, r"-tagfocus=member=^order\.next$")
    (row,) = (row for row in rows if row["member"] == "order.next")
    assert sum(flat for flat, _ in of_member.values()) == row["wait_ns"]
    assert max(of_member, key=of_member.get) == hottest


def test_a_live_profile_of_faults_has_exact_counts_and_the_sort_keys(tmp_path):
    profile = tmp_path / "profile.pb.gz"
    options = ("-e", "faults", "--sort", "object", "--pprof", profile)
    memtrace(*options, "--", workload("orders"))
    assert sample_types(profile)[-1] == "weight/nanoseconds[dflt]"
    _, lines = top_lines(profile, "-sample_index=samples", "-tagfocus=object=.")
    assert lines["set_prices " + line_with("the first line", "orders.c")] == (1009, 1009)
    assert lines["fill_shelves " + line_with("the second line", "orders.c")] == (503, 503)
    assert sum(cum for name, (_, cum) in lines.items() if name.startswith("main ")) >= 1512


def test_folded_stacks_by_wait_add_up_to_the_waiting(recording):
    rows = memtrace_json("report", "-i", recording, "--sort", "stack")["rows"]
    folded = memtrace("report", "-i", recording, "--folded", "--order", "wait").stdout
    waits = {line.rpartition(" ")[0]: int(line.split()[-1]) for line in folded.splitlines()}
    assert sum(waits.values()) == sum(row["wait_ns"] for row in rows) and min(waits.values()) > 0
    assert next(iter(waits)).endswith(";skip_orders")


def test_a_recording_moves_with_its_binaries(tmp_path):
    """The recipe of docs/sharing.md. The program is gone by the time that the copy is read."""
    here, there = tmp_path / "here", tmp_path / "there"
    for folder in (here / "capture", there):
        folder.mkdir(parents=True)
    program = shutil.copy(workload("orders"), tmp_path / "orders")
    cache = os.environ | {"PERF_BUILDID_DIR": "capture/binaries"}
    record = ("record", "-e", "faults", "-g", "-o", "capture/perf.data", "--", program)
    memtrace(*record, cwd=here, env=cache)
    subprocess.run(["tar", "-czf", there / "capture.tar.gz", "capture"], cwd=here, check=True)
    shutil.rmtree(here)
    os.unlink(program)
    subprocess.run(["tar", "-xzf", "capture.tar.gz"], cwd=there, check=True)

    def counts(**settings):
        report = ("report", "-i", "capture/perf.data", "--json", "--sort", "app_line,member")
        rows = json.loads(memtrace(*report, cwd=there, **settings).stdout)["rows"]
        return {(os.path.basename(r["app_line"] or ""), r["member"]): r["samples"] for r in rows}

    key = line_with("the first line", "orders.c"), "order.price"
    assert counts(env=cache)[key] == 1009
    assert key not in counts(env=os.environ | {"PERF_BUILDID_DIR": "elsewhere"})


def test_a_python_program_has_its_own_function_line_and_member(tmp_path):
    data, _ = record_job("/usr/bin/python3", "slots", tmp_path, 1, "-g", OBJECTS=200_000)
    profile = tmp_path / "profile.pb.gz"
    rows = memtrace_json("report", "-i", data, "--sort", "member", "--pprof", profile)["rows"]
    assert top_lines(profile)[0] == sum(row["wait_ns"] for row in rows)
    total, lines = top_lines(profile, "-sample_index=samples")
    hot = [f"chase {os.path.basename(line)}" for line in marked_lines(OBJECTS, "slots")]
    assert sum(lines.get(line, (0, 0))[1] for line in hot) > 0.9 * total
    row = max((row for row in rows if row["member"]), key=lambda row: row["samples"])
    focus = f"-tagfocus=member=^{re.escape(row['member'])}$"
    _, of_member = top_lines(profile, "-sample_index=samples", focus)
    assert sum(flat for flat, _ in of_member.values()) == row["samples"]
