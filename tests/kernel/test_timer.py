"""The timer source, on programs whose addresses and times are known."""

import re

import pytest

from memtrace.kernel.proc.pagemap import physical_address
from tests.support import programs
from tests.support.busy import HOT_PAGE, busy
from tests.support.faults import REGION, launched
from tests.support.harness import memtrace, memtrace_json, samples_by, workload
from tests.support.phases import rows_in, timed

BUCKETS = ("--by", "page", "--bucket", "2M")


def test_each_phase_lands_in_its_own_region():
    """How closely the times agree is for tools/bench to say."""
    names = ("loads_4k", "loads_2m", "stores", "sum", "memcpy", "pointers", "indices", "search")
    report, phases = timed(BUCKETS, 0.5, *names)
    inside = {name: sum(row["samples"] for row in rows_in(report, phases[name])) for name in names}
    assert min(inside.values()) > report["accounting"]["seen"] / len(names) / 2
    assert sum(inside.values()) > 0.98 * report["accounting"]["counted"]


def test_arithmetic_is_not_memory():
    counts = timed(BUCKETS, 1, "arithmetic")[0]["accounting"]
    assert counts["not_memory"] > 0.98 * counts["seen"] > 500


def test_physical_pages_and_sizes_agree_with_pagemap():
    with busy("heavy", flags=["-DPINNED"]) as heavy:
        keys = ("--by", "addr,phys_addr,page_size,op,locked,attribution")
        report = memtrace_json("hist", "-e", "timer", *keys, "-p", heavy.pid, "--duration", 4)
        rows = [row for row in report["rows"] if row["phys_addr"] and row["locked"] == "Yes"]
        for row in rows:
            address = int(row["addr"], 16)
            assert int(row["phys_addr"], 16) == physical_address(heavy.pid, address)
            assert row["page_size"] == (4096 if address < REGION + (1 << 30) else 2 << 20)
    assert sum(row["samples"] for row in rows) > 0.8 * report["accounting"]["counted"] > 300
    assert report["accounting"]["deferred"] < 0.2 * report["accounting"]["seen"]


def test_thread_local_and_rip_relative_operands():
    report, said = launched(("hist", "-e", "timer", "--by", "addr"), workload("operands"), "thread")
    (addresses,) = re.findall(r"^(0x\w+) (0x\w+)$", said, re.M)
    assert {row["addr"] for row in report["rows"][:2]} == {*addresses}
    assert (
        sum(row["samples"] for row in report["rows"][:2]) > 0.95 * report["accounting"]["counted"]
    )


def test_a_recipe_does_not_outlive_its_code():
    options = ("-e", "timer", "-F", "addr", "--filter", f"addr >= {REGION}, addr < {2 * REGION}")
    addresses = memtrace("script", *options, "--", workload("operands"), "rewrite").stdout.split()
    first, second = (addresses.count(f"{REGION + offset:x}") for offset in (0, 4096))
    assert addresses == [f"{REGION:x}"] * first + [f"{REGION + 4096:x}"] * second
    assert min(first, second) > 200


def test_samples_that_come_before_their_recipe_are_filtered_and_not_dropped():
    with busy("heavy") as heavy:
        options = ("--by", "page", "--bucket", "2M", "--filter", f"page == {HOT_PAGE}")
        report = memtrace_json("hist", "-e", "timer", *options, "-p", heavy.pid, "--duration", 0.5)
    counts = report["accounting"]
    assert samples_by(report, "page") == {hex(HOT_PAGE): counts["counted"]}
    assert counts["deferred"] and counts["filtered"] and not any(counts["lost"].values())


def test_redis_under_load(tmp_path):
    with programs.redis(tmp_path, keys=300_000) as pid:
        said = memtrace("-e", "timer", "--phys-data", "-p", pid, "--duration", 3).stdout
    functions, mappings, _, pages = re.findall(r"^(?:Top|Page sizes).*\n((?: .*\n)+)", said, re.M)
    assert "redis" in functions and re.search(r"dict|lookupKey|sip|process", functions)
    assert "anon" in mappings and re.search(r"0x[0-9a-f]+000 +(4K|2M)", pages)
    assert "shares of time" in said
    assert "TLB access" in said and "are probed" in said


def test_a_weight_is_not_a_latency():
    said = memtrace("hist", "-e", "timer", "--by", "weight", "--", "true", status=2).stderr
    assert "not a latency" in said


@pytest.mark.parametrize(
    ("page", "before"),
    [("ram", ()), ("ram", ("setpriv", "--bounding-set=-all,+bpf,+perfmon")), ("special", ())],
)
def test_only_ordinary_memory_is_read_again(page, before):
    options = ("hist", "-e", "timer", "--by", "ip,addr")
    report, _ = launched(options, workload("reread"), page, before=before)
    samples = samples_by(report, "ip", "addr")
    code = REGION + (2 << 20)
    for ip in (hex(code + 3), hex(code + 4096 - 15)):
        if page == "ram":
            assert samples[ip, "0x10000000"] > 100
        else:
            assert samples[ip, None] > 100 and (ip, "0x10000000") not in samples


@pytest.mark.parametrize("rate", [("--freq", 20_000), ("-c", 10_000)])
def test_a_rate_that_could_lock_a_cpu_up_is_lowered(rate):
    options = ("-e", "timer", *rate, "-F", "period")
    done = memtrace("script", *options, "--", workload("reread"), "ram")
    assert "the timer runs at 10,007 Hz" in done.stderr
    assert min(map(int, done.stdout.split())) == 10**9 // 10_007
