"""What each guest runs, in one process, as starting Python and bcc there takes long.

The file's name keeps it out of a plain pytest run: it needs two nodes and a disk to swap to.
"""

import contextlib
import os
import platform
import subprocess
import sys
import threading
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from memtrace.allocations import follower, tables
from memtrace.analysis.advice.advisor import Advisor, fields_for
from memtrace.capture.limits import Limits
from memtrace.doctor.check import CheckStatus
from memtrace.doctor.selftest import self_test
from memtrace.live.processes import Processes
from memtrace.model.fields import KEYS
from memtrace.model.filter_parser import parse_filter
from memtrace.model.query import Query, Target
from memtrace.model.samples import NA, Samples
from memtrace.model.sources import SOURCES
from memtrace.model.stream import Accounting
from memtrace.model.text import LABELS, SYMBOLIZED_STACKS
from memtrace.run import Run
from memtrace.sources.plan import Sampling
from tests.guests import compiling
from tests.guests.qemu import GUESTS
from tests.support import sysfs
from tests.support.allocation_sites import patched_target
from tests.support.faults import REGION
from tests.support.harness import running, workload

SERIES = os.environ["MEMTRACE_GUEST"]
SMALL, HUGE = 4096, 2 << 20
EMULATION = 20  # about how many times slower a guest is than its host
HALF = 16 * HUGE


class Workload:
    def __init__(self, process):
        self.process, self.pid = process, process.pid
        self.region = int(process.stdout.readline())
        self.inside = parse_filter(f"addr >= {self.region}, addr < {self.region + 2 * HALF}")

    def do(self, job, first=0, count=0):
        print(job, first, count, file=self.process.stdin)
        return int(self.process.stdout.readline())

    def fill(self):
        self.do("touch", 0, HALF // SMALL)
        self.do("touch", HALF, HALF // HUGE)

    def pagemap(self, addresses):
        with open(f"/proc/{self.pid}/pagemap", "rb") as pagemap:
            raw = os.pread(pagemap.fileno(), 2 * HALF // SMALL * 8, self.region // SMALL * 8)
        frames = np.frombuffer(raw, np.uint64) & np.uint64((1 << 55) - 1)
        pages, offsets = np.divmod(addresses - np.uint64(self.region), np.uint64(SMALL))
        return (frames[pages] * np.uint64(SMALL) + offsets).tolist()

    def pages_on_node(self, node):
        """In small pages, by the kernel's own account."""
        lines = Path(f"/proc/{self.pid}/numa_maps").read_text().splitlines()
        words = (word for line in lines if " bind:" in line for word in line.split())
        return sum(int(word.split("=")[1]) for word in words if word.startswith(f"N{node}="))


@pytest.fixture(scope="session", autouse=True)
def _compile_on_the_host():
    compiling.leave_to_host()


@pytest.fixture(scope="session", autouse=True)
def _no_proactive_compaction():
    """It would migrate pages before pagemap is read. The setting ends with the guest."""
    Path("/proc/sys/vm/compaction_proactiveness").write_text("0")


@pytest.fixture
def program():
    with running(workload("guest")) as process:
        yield Workload(process)


@contextlib.contextmanager
def sampled(target, sampling, query, lost=0):
    """Yields Samples that are filled in at the end of the block."""
    result, tally, batches = Samples.empty(), Accounting(), []
    with Run(target, sampling, Limits(1 << 15, 2 << 20)) as run:
        info = result.info = run.start(query)
        result.run = run
        assert not any(info.why_not(name) for name in query.fields), info.missing
        reader = threading.Thread(target=lambda: batches.extend(run))
        reader.start()
        try:
            yield result
        finally:
            run.stop()
            reader.join()
    for batch in batches:
        tally.add(batch.accounting)
    result.columns = Samples.concatenate([batch.samples for batch in batches]).columns
    assert tally.seen == tally.counted + tally.filtered + tally.not_memory + tally.total_lost
    assert (tally.counted, tally.total_lost) == (result.total(), lost), tally


def totals(samples, *keys):
    sums = Counter()
    for *key, count in zip(*(samples[name].tolist() for name in (*keys, "samples")), strict=True):
        sums[tuple(key) if len(key) > 1 else key[0]] += count
    return sums


def test_the_guest_is_what_was_asked_for(program):
    assert SERIES == "sid" or platform.release().startswith(f"{SERIES}.")
    assert Path("/sys/devices/system/node/has_memory").read_text() == "0-1\n"
    assert (program.region >> 47 > 0) == (GUESTS[SERIES].levels == 5)


def test_the_emulated_cpu_sorts_correctly():
    for length in (100, 1000, 10_000):
        numbers = np.random.default_rng(length).integers(0, 1 << 60, length, np.uint64)
        assert numbers[np.argsort(numbers)].tolist() == sorted(numbers.tolist())


def test_faults_are_exact_and_agree_with_pagemap(program):
    fields = ("tid", "pid", "addr", "page_size", "phys_addr", "code_page_size", "sym", "mapping")
    query = Query(fields, program.inside, weight=True)
    with sampled(Target(pids=(program.pid,)), Sampling("faults"), query) as rows:
        program.do("child", 2000 * SMALL, 101)
        program.do("touch", 0, 503)
        program.do("thread", 1000 * SMALL, 307)
        program.do("thread", HALF, 7)
    assert totals(rows, "page_size") == {SMALL: 911, HUGE: 7}
    assert sorted(totals(rows, "tid").values()) == [7, 101, 307, 503]
    assert rows.total("weighted_samples") == 918
    assert totals(rows, "code_page_size") == {SMALL: 918}
    assert {LABELS[code] for code in rows["sym"].tolist()} <= {"touch", "main"}
    own = rows.take(rows["pid"] == program.pid)
    assert own.total() == 817
    assert own["phys_addr"].tolist() == program.pagemap(own["addr"])


def test_timer_addresses_agree_with_the_program_and_pagemap(program):
    program.do("bind", 0)  # or NUMA balancing would move the pages before we look them up
    program.fill()
    query = Query(("addr", "page_size", "phys_addr"), program.inside, weight=True)
    with sampled(Target(pids=(program.pid,)), Sampling("timer", freq=199), query) as rows:
        program.do("scan", 4000)
    assert rows.total() > 100
    assert {*(rows["addr"] % np.uint64(64)).tolist()} == {40}
    walked = rows.take(rows["page_size"] != NA)
    assert walked.total() > 0.9 * rows.total()
    assert walked["phys_addr"].tolist() == program.pagemap(walked["addr"])
    sizes = np.where(walked["addr"] < program.region + HALF, SMALL, HUGE)
    assert walked["page_size"].tolist() == sizes.tolist()
    assert {*sizes.tolist()} == {SMALL, HUGE}


def test_nodes_of_memory_and_of_cpus(program):
    query = Query(("node", "cpu_node", "remote"), program.inside)
    with sampled(Target(tids=(program.pid,)), Sampling("faults"), query) as rows:
        for place, (node, cpu, pages) in enumerate(
            [(1, 0, 211), (1, 1, 53), (0, 1, 17), (0, 0, 5)]
        ):
            program.do("cpu", cpu)
            program.do("bind", node)
            program.do("touch", place * 1000 * SMALL, pages)
    assert (program.pages_on_node(0), program.pages_on_node(1)) == (22, 264)
    expected = {(1, 0, 1): 211, (1, 1, 0): 53, (0, 1, 1): 17, (0, 0, 0): 5}
    assert totals(rows, "node", "cpu_node", "remote") == expected


def test_advice_on_memory_that_is_bound_to_the_far_node(program):
    program.do("cpu", 0)
    program.do("bind", 1)
    program.fill()
    query = Query(fields_for(SOURCES["timer"], stacks=False), program.inside, weight=True)
    with sampled(Target(pids=(program.pid,)), Sampling("timer", freq=199), query) as rows:
        program.do("scan", 4000)
    advisor = Advisor(rows.info)
    advisor.add(rows)
    (finding,) = (f for f in advisor.advice(None).findings if f.kind == "remote_node")
    assert finding.details == {"node": 1, "cpu_node": 0, "remote_share": 1}
    assert finding.start - program.region < 2 * HUGE and finding.share > 0.4
    assert program.pages_on_node(0) == 0


def test_probes_and_the_unwinder_never_read_a_device(capfd):
    cards = Path("/sys/bus/pci/devices").iterdir()
    (card,) = (each for each in cards if (each / "device").read_text() == "0x100e\n")
    (card / "enable").write_text("1")
    target = Target(command=(str(workload("device")), str(card / "resource0")), as_root=True)
    with Run(target, Sampling("timer", freq=199)) as run:
        run.start(Query(("addr", "stack"), probe=True))
        rows = Samples.concatenate([batch.samples for batch in run])
    at_card = rows.take(rows["addr"] == REGION + 0x8C0)
    assert at_card.total() > 50 and not at_card.total("probed_samples")
    assert {SYMBOLIZED_STACKS[code] for code in at_card["stack"].tolist()} == {
        ("read_often", "[cut]")
    }
    assert capfd.readouterr().out == "unread\n"


def launched(command, sampling, query):
    """The command gets a CPU to itself.

    While it is held, its emulated CPU seldom switches tasks. Each answer from the host's file
    system could wake one of our threads on that CPU, to wait there.
    """
    cpus = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {0})
    try:
        with Run(Target(command=tuple(map(str, command)), as_root=True), sampling) as run:
            run.start(query)
            os.sched_setaffinity(run.origin.followed[0], {1})
            return Samples.concatenate([batch.samples for batch in run])
    finally:
        os.sched_setaffinity(0, cpus)


def test_stacks_without_frame_pointers():
    query = Query(("stack",), parse_filter("sym == touch"))
    rows = launched((workload("calls"), "frames"), Sampling("faults"), query)
    callers = ("large_frame", "variable_frame", "realigned_frame", "scene", "main")
    stacks = {SYMBOLIZED_STACKS[code] for code in rows["stack"].tolist()}
    assert {(stack[1:6], stack[-1]) for stack in stacks} == {(callers, "_start")}


@pytest.fixture
def long_holds(monkeypatch):
    """An emulated CPU needs seconds to attach probes, so a program is held that much longer."""
    monkeypatch.setattr(tables, "HOLD_TIMEOUT_NS", EMULATION * tables.HOLD_TIMEOUT_NS)
    monkeypatch.setattr(follower, "_HOLD_BUDGET_SECONDS", EMULATION * follower._HOLD_BUDGET_SECONDS)


@pytest.mark.timeout(600)
@pytest.mark.parametrize("when", ["early", "late"])
def test_allocation_probes_follow_a_patched_munmap_and_leave_it_intact(long_holds, when):
    query = Query(("sym", "alloc_site"), parse_filter("sym ~ touch_*"))
    with (
        patched_target("absolute", when) as (pid, work, sites),
        sampled(Target(pids=(pid,)), Sampling("faults"), query) as rows,
    ):
        work()
    found = totals(rows, "sym", "alloc_site").items()
    assert {(LABELS[sym], LABELS[at] if at != NA else None): n for (sym, at), n in found} == sites


@pytest.mark.timeout(600)
def test_allocation_sites_with_stacks(long_holds):
    """By faults: an emulated CPU decodes the timer's first samples after their blocks are gone."""
    query = Query(("pid", "sym", "alloc_site", "stack"), parse_filter("sym ~ touch_*"))
    # The second is held when the probes of the first are due to be closed.
    twice = ("sh", "-c", '"$0" 500 faults; exec "$0" 500 faults', workload("owners"))
    rows = launched(twice, Sampling("faults"), query)
    owned = rows.take(rows["alloc_site"] != NA)
    pairs = {(LABELS[sym], LABELS[site]) for sym, site in totals(owned, "sym", "alloc_site")}
    assert [count > 5 for count in totals(owned, "pid").values()] == [True, True]
    assert pairs <= {(f"touch_{site}", f"make_{site}") for site in "abcde"}
    assert "_start" in {SYMBOLIZED_STACKS[code][-1] for code in owned["stack"].tolist()}


@contextlib.contextmanager
def offline(cpu):
    switch = Path(f"/sys/devices/system/cpu/cpu{cpu}/online")
    switch.write_text("0")
    try:
        yield
    finally:
        switch.write_text("1")


def until_noticed(result):
    deadline = time.monotonic() + 60
    while "CPU 1 came online" not in str(result.run.notes):
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_a_cpu_that_is_offline_goes_offline_or_comes_back(program):
    query = Query(("cpu", "sym"), program.inside)
    with contextlib.ExitStack() as away:
        with sampled(Target(system=True), Sampling("faults"), query) as before:
            program.do("cpu", 1)
            program.do("touch", 0, 11)
            program.do("cpu", 0)
            away.enter_context(offline(1))
            program.do("touch", 100 * SMALL, 13)
        assert totals(before, "cpu") == {1: 11, 0: 13}
        each = replace(query, each=True)
        with sampled(Target(pids=(program.pid,)), Sampling("faults"), each) as after:
            program.do("touch", 200 * SMALL, 17)
            away.close()
            until_noticed(after)
            program.do("cpu", 1)
            program.do("touch", 300 * SMALL, 19)
        assert totals(after, "cpu") == {0: 17, 1: 19}


def test_the_timer_returns_to_a_cpu_that_was_away():
    with running("sh", "-c", "while :; do :; done") as spinner:
        target, query = Target(pids=(spinner.pid,)), Query(("cpu", "time"), each=True)
        with sampled(target, Sampling("timer", freq=199), query) as result:
            with offline(1):
                pass
            until_noticed(result)
            os.sched_setaffinity(spinner.pid, {1})
            back = time.monotonic_ns()
            time.sleep(2)
    assert totals(result.take(result["time"] > back), "cpu")[1] > 10


@pytest.fixture
def delays():
    Path("/proc/sys/kernel/task_delayacct").write_text("1")  # before the process starts
    with contextlib.closing(Processes()) as processes:
        yield processes


def test_major_faults_through_swap(delays, program):
    Path("/proc/sys/vm/page-cluster").write_text("0")  # no read-ahead, which makes faults minor
    subprocess.run(["mkswap", "--quiet", "/dev/ram0"], check=True)
    subprocess.run(["swapon", "/dev/ram0"], check=True)
    try:
        program.do("touch", 0, 401)
        program.do("swap")
        query = Query(("addr", "phys_addr", "page_size"), program.inside, weight=True)
        with sampled(Target(pids=(program.pid,)), Sampling("faults"), query) as rows:
            delays.read([program.pid])
            major = program.do("touch", 0, 401)
            vitals = delays.read([program.pid])[program.pid]
    finally:
        subprocess.run(["swapoff", "/dev/ram0"], check=True)
    assert major > 200
    assert 0 < vitals.swap_delay < 1 and vitals.major_faults / vitals.faults > 0.45
    assert totals(rows, "addr") == {program.region + 8 + page * SMALL: 1 for page in range(401)}
    assert rows.total("weighted_samples") == 401
    assert rows["phys_addr"].tolist() == program.pagemap(rows["addr"])


def test_the_whole_system(program):
    query = Query(("pid", "comm", "cpu", "addr", "cgroup"), each=True, ordered=True)
    with sampled(Target(system=True), Sampling("faults"), query) as rows:
        for cpu, pages in enumerate((131, 137)):
            program.do("cpu", cpu)
            program.do("touch", cpu * 1000 * SMALL, pages)
        with running("true") as other:
            other.wait()
    inside = rows.take(program.inside.mask(rows) & (rows["pid"] == program.pid))
    assert totals(inside, "cpu") == {0: 131, 1: 137}
    assert {LABELS[code] for code in inside["comm"].tolist()} == {"guest"}
    assert "true" in {LABELS[code] for code in rows["comm"][rows["pid"] == other.pid].tolist()}


def test_the_hardware_sources_program_with_stacks(program, tmp_path, monkeypatch):
    monkeypatch.setenv("SYSFS_PATH", str(sysfs.build(tmp_path, "pretend_pebs")))
    query = Query(("addr", "phys_addr", "stack"), program.inside)
    with sampled(Target(pids=(program.pid,)), Sampling("hardware", period=1), query) as rows:
        program.do("touch", 0, 31)
    assert rows.total() == 31
    assert rows["phys_addr"].tolist() == program.pagemap(rows["addr"])
    assert {SYMBOLIZED_STACKS[code][0] for code in rows["stack"].tolist()} <= {"touch", "main"}


@pytest.mark.timeout(900)
@pytest.mark.parametrize("source", ["faults", "timer"])
def test_the_verifier_takes_every_key_at_once(program, source):
    """And the largest of everything else: a filter, stacks, weights, and threads that are born."""
    program.fill()
    fields = tuple({entry.name: 0 for entry in KEYS.values()})
    with Run(Target(pids=(program.pid,)), Sampling(source), Limits(1 << 12, 2 << 20)) as run:
        run.start(Query(fields, parse_filter("node >= 0, weight > 0"), weight=True))
        program.do("child", 0, 101) if source == "faults" else program.do("scan", 4000)
        run.stop()
        assert sum(batch.samples.total() for batch in run) > 50


def test_time_in_execute_only_code_is_explained():
    """The emulated CPU has protection keys, without which all code can be read."""
    with running(workload("odd"), "hidden") as process:
        process.stdout.readline()
        with sampled(Target((process.pid,)), Sampling("timer"), Query(("ip",))) as result:
            process.communicate("\n")
    assert process.returncode == 0 and "execute-only" in str(result.run.notes)
    assert not any(ip >> 12 == 0x10000 for ip in result["ip"].tolist())


def test_the_self_test_of_watchpoints():
    findings = list(self_test(SOURCES["watchpoint"]))
    assert {finding.verdict for finding in findings} == {CheckStatus.OK}, findings


def test_debians_strictest_paranoid_level_is_named_with_its_cure():
    def refusal(level):
        Path("/proc/sys/kernel/perf_event_paranoid").write_text(str(level))
        script = "from memtrace.kernel.privilege import require_sampling; require_sampling()"
        command = ("setpriv", "--bounding-set=-all,+bpf,+perfmon", sys.executable, "-c", script)
        return subprocess.run(command, capture_output=True, text=True).stderr

    assert refusal(2) == ""
    said = refusal(3)  # which is where Debian's kernels start
    assert "CAP_SYS_ADMIN while kernel.perf_event_paranoid is 3" in said
    assert "sysctl kernel.perf_event_paranoid=2" in said


def test_the_kernel_did_not_warn():
    log = subprocess.check_output(["dmesg", "--level", "emerg,alert,crit,err,warn"], text=True)
    assert Path("/proc/sys/kernel/tainted").read_text() == "0\n", log
