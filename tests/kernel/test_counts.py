"""Counts from the kernel, against workloads whose counts are known and against pagemap."""

import json
import os
import subprocess
from collections import Counter

import pytest

from memtrace.model.fields import FIELDS
from tests.support.faults import IN_REGION, PAGE_COUNTS, REGION, attached, launched, pages_in
from tests.support.harness import checked, memtrace, samples_by, workload


@pytest.mark.parametrize("how", [launched, attached])
def test_every_page_counts_once_and_agrees_with_pagemap(how):
    keys = ("pid", "tid", "page", "page_size", "phys_page")
    report, output = how(("hist", "--by", ",".join(keys), *IN_REGION), workload("pages"))
    assert samples_by(report, "page_size") == PAGE_COUNTS
    expected = [(p.pid, p.tid, hex(p.address), p.size, hex(p.physical)) for p in pages_in(output)]
    assert samples_by(report, *keys) == Counter(expected)
    assert len(samples_by(report, "pid")) == 2 and len(samples_by(report, "tid")) == 4
    assert report["accounting"]["lost"] == {"map_full": 0, "ring_full": 0, "missed": 0}


def test_the_json_contract():
    report, _ = launched(("hist", "--by", "data_page_size", "-W", *IN_REGION), workload("pages"))
    assert (report["schema"], report["source"], report["keys"]) == (1, "faults", ["page_size"])
    assert report["events"] == [{"name": "faults", "weight_unit": "ns"}]
    rows = {row.pop("page_size"): row for row in report["rows"]}
    for size, count in PAGE_COUNTS.items():
        assert rows[size] | {"weight": 0} == {
            "samples": count,
            "period": count,
            "weight": 0,
            "weighted_samples": count,
        }
    # Clearing 512 times as much memory takes longer.
    assert rows[2 << 20]["weight"] / 13 > 20_000 > rows[4096]["weight"] / 1009 / 20


def test_every_key_at_once():
    keys = [name for name, entry in FIELDS.items() if entry.title]
    report, output = launched(("hist", "--by", ",".join(keys), *IN_REGION), workload("pages"))
    assert report["keys"] == keys
    pages = {page.address: page for page in pages_in(output)}
    assert len(report["rows"]) == len(pages)
    for row in report["rows"]:
        page = pages[int(row["page"], 16)]
        assert int(row["addr"], 16) == page.address + 8 == int(row["cacheline"], 16) + 8
        assert int(row["phys_addr"], 16) == page.physical + 8
        assert (row["comm"], row["sym"], row["mapping"]) == ("pages", "touch", "anon")
        assert (row["event"], row["code_page_size"], row["stack"][0]) == ("faults", 4096, "touch")
        assert os.path.exists(f"/sys/devices/system/node/node{row['cpu_node']}/cpu{row['cpu']}")
        assert row["remote"] is (row["node"] != row["cpu_node"])
        assert row["local_weight"] is None or row["local_weight"].bit_count() == 1
        assert row["cgroup"].startswith("/")
        assert all(row[key] is None for key in ("op", "mem", "tlb", "snoop", "locked", "data_sym"))
    assert "mem, tlb" in output and "will be N/A" in output


def test_seen_equals_the_count_that_perf_stat_gets(tmp_path):
    counts = tmp_path / "counts"
    stat = ("perf", "stat", "-x,", "-o", counts, "-e", "minor-faults,major-faults", "-p")

    def count_too(process, _):
        os.mkfifo(control := tmp_path / "control")
        os.mkfifo(answer := tmp_path / "answer")
        options = (str(process.pid), "-D", "-1", f"--control=fifo:{control},{answer}")
        count_too.perf = subprocess.Popen([*stat, *options], stderr=subprocess.DEVNULL)
        control.write_text("enable\n")
        with answer.open() as acknowledgement:
            acknowledgement.readline()

    options = ("hist", "--by", "page_size", "-e", "faults")
    report, _ = attached(options, workload("refault"), 1009, 7, meanwhile=count_too)
    count_too.perf.wait()
    lines = [line for line in counts.read_text().splitlines() if "faults" in line]
    assert report["accounting"]["seen"] == sum(int(line.split(",")[0]) for line in lines) > 7063


def births(microseconds):
    """How many threads had each number of samples, how many there were, and whether we warned."""
    options = ("hist", "--by", "tid", *IN_REGION)
    report, output = attached(options, workload("births"), 701, microseconds)
    threads, *warnings = output.splitlines()
    assert all("may not be sampled" in warning for warning in warnings), warnings
    assert report["accounting"]["lost"]["missed"] == 0
    return Counter(samples_by(report, "tid").values()), int(threads), bool(warnings)


def test_threads_born_while_we_attach_count_once():
    counts, threads, _ = births(3000)
    assert counts == {7: threads}


def test_a_chain_that_can_outrun_the_attach_is_never_doubled_nor_missed_in_silence():
    counts, threads, warned = births(200)
    assert counts == {7: threads} or (warned and set(counts) == {7} and counts[7] < threads)


def test_a_small_map_overfills_and_says_so():
    options = ("hist", "--by", "page", "--map-entries", 64, *IN_REGION)
    report, output = launched(options, workload("refault"), 50_021, 1)
    counts = report["accounting"]
    assert counts["lost"]["map_full"] > 0 and counts["counted"] >= 64
    assert counts["counted"] + counts["lost"]["map_full"] == 50_021
    assert "--map-entries" in output


def test_a_map_is_drained_before_it_fills():
    options = ("hist", "--by", "page", *IN_REGION)
    report, _ = launched(options, workload("refault"), 300_007, 1, "lean")
    assert samples_by(report, "page") == {hex(REGION + 4096 * n): 1 for n in range(300_007)}


def test_rows_past_the_cap_fold_into_other():
    options = ("hist", "--by", "page", "--max-rows", 100, *IN_REGION)
    report, output = launched(options, workload("refault"), 1009, 3)
    *kept, other = report["rows"]
    assert [row["samples"] for row in kept] == [3] * 100
    assert (other["other"], other["page"], other["samples"]) == (True, None, 909 * 3)
    assert "--max-rows" in output


@pytest.mark.parametrize("weight", [(), ("-W",)])
def test_a_period_takes_one_in_so_many(weight):
    options = ("hist", "--by", "page_size", "-c", 7, *weight, *IN_REGION)
    (row,) = launched(options, workload("refault"), 1009, 7)[0]["rows"]
    assert abs(row["samples"] - 1009) <= 2 and row["period"] == 7 * row["samples"]
    assert row["weighted_samples"] == (row["samples"] if weight else 0)


@pytest.mark.parametrize(
    ("expression", "count"),
    [
        ("page_size == 2M", 13),
        ("data_pgsz < 2M", 1009),
        ("page_size == 1G || page_size == 2M, addr & 8", 13),
        (f"page == {REGION:#x} || page >= {REGION + (7 << 30):#x}", 1 + 3),
        ("weight > 0, node >= 0, uid == 0", 1022),
        ("phys_addr == 0", 0),
    ],
)
def test_filters_run_in_the_kernel(expression, count):
    options = ("hist", "--by", "pid", *IN_REGION, "--filter", expression)
    assert launched(options, workload("pages"))[0]["accounting"]["counted"] == count


def test_buckets():
    options = ("hist", "--by", "page", "--bucket", "2G", *IN_REGION)
    report, _ = launched(options, workload("pages"))
    counts = (254, 262, 265, 241)
    assert samples_by(report, "page") == {hex(REGION + (n << 31)): counts[n] for n in range(4)}


def test_intervals_add_up():
    options = ("hist", "--by", "page_size", "--json", "--interval", "50ms", *IN_REGION)
    done = memtrace(*options, "--", workload("refault"), 10_007, 29, stdin=subprocess.DEVNULL)
    frames = [checked(json.loads(line)) for line in done.stdout.splitlines()]
    assert [frame["interval"] for frame in frames] == list(range(1, len(frames) + 1))
    assert len(frames) > 1
    assert sum(frame["accounting"]["counted"] for frame in frames) == 10_007 * 29


@pytest.mark.parametrize(("level", "count"), [("--all-user", 17), ("--all-kernel", 3)])
def test_privilege_levels(level, count):
    report, _ = launched(("hist", "--by", "pid", level, *IN_REGION), workload("named"))
    assert report["accounting"]["counted"] == count


def test_watchpoints_count_exactly():
    program = workload("named", "-no-pie")
    symbols = subprocess.check_output(["nm", program], text=True).splitlines()
    (address,) = (line.split()[0] for line in symbols if line.endswith(" watched"))
    stores, both = f"mem:0x{address}/8:w", f"mem:0x{address}/8:rw"
    options = ("hist", "--by", "data_sym,sym,page_size", "--all-user", "-e", stores, "-e", both)
    report, _ = attached(options, program)
    assert report["source"] == "watchpoint" and report["keys"][0] == "event"
    assert samples_by(report, "event", "data_sym", "sym", "page_size") == {
        (stores, "watched", "main", 4096): 101,
        (both, "watched", "main", 4096): 154,
    }


def test_a_fifth_watchpoint_is_refused():
    five = ",".join(f"mem:{REGION + 8 * n:#x}" for n in range(5))
    assert "four watchpoints" in memtrace("-e", five, "--", "true", status=1).stderr
