"""The README's three commands that sample, as an installed memtrace runs them on a known program.

The file's name keeps it out of a plain pytest run. `tools/test --distros` runs it in each chroot.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

import pytest

import memtrace
from tests.support.harness import checked, running, samples_by, sampling, workload

REGION, SIZE, SMALL, HUGE = 0x100000000000, 256 << 20, 4096, 2 << 20
# Where each function of tests/workloads/regions.c loads from.
STARTS = {"probe_table": REGION, "probe_cache": REGION + 4 * SIZE}


@pytest.fixture(scope="module")
def pid():
    with running(workload("regions", "-DPINNED"), 1 << 30) as process:
        process.stdout.readline()
        print(file=process.stdin)
        yield process.pid


def cpu_seconds(pid):
    user_ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()[11]
    return int(user_ticks) / os.sysconf("SC_CLK_TCK")


def after_ctrl_c(pid, *args):
    """The command's JSON, after two seconds of the program's CPU time, however long those take."""
    with sampling(*args, "--json", "-p", pid) as process:
        end = cpu_seconds(pid) + 2
        while cpu_seconds(pid) < end:
            time.sleep(0.1)
        process.send_signal(signal.SIGINT)
        report, said = process.communicate()
    assert (process.returncode, "Warning" in said) == (0, False), said
    return json.loads(report)


def physical(pid, address):
    with open(f"/proc/{pid}/pagemap", "rb", buffering=0) as pagemap:
        entry = int.from_bytes(os.pread(pagemap.fileno(), 8, address // SMALL * 8), "little")
    return entry % (1 << 55) * SMALL + address % SMALL


def test_it_is_the_installed_copy():
    assert Path(memtrace.__file__).is_relative_to(sys.prefix)


def test_the_report_names_the_code_and_agrees_with_pagemap(pid):
    report = checked(after_ctrl_c(pid, "--phys-data"))
    rows = [row for row in report["rows"] if row["sym"] in STARTS and row["phys_addr"]]
    assert {row["sym"] for row in rows} == set(STARTS)
    assert sum(row["samples"] for row in rows) > max(0.8 * report["accounting"]["counted"], 500)
    for row in rows:
        address = int(row["addr"], 16)
        assert 0 <= address - STARTS[row["sym"]] < SIZE, row
        assert int(row["phys_addr"], 16) == physical(pid, address), row


def test_the_histogram_has_both_page_sizes(pid):
    report = checked(after_ctrl_c(pid, "hist", "--by", "page_size"))
    samples, counted = samples_by(report, "page_size"), report["accounting"]["counted"]
    assert samples[SMALL] + samples[HUGE] > max(0.8 * counted, 500)
    assert min(samples[SMALL], samples[HUGE]) > 0.1 * counted


def test_the_advice_is_for_the_table_on_small_pages(pid):
    (finding,) = after_ctrl_c(pid, "advise")["findings"]
    assert (finding["kind"], finding["obstacle"]) == ("huge_pages", "nohugepage")
    assert abs(int(finding["start"], 16) - REGION) < SIZE / 16
    assert abs(int(finding["end"], 16) - REGION - SIZE) < SIZE / 16
    assert finding["code"][0]["sym"] == "probe_table"
