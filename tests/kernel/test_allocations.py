"""--allocations, on programs whose true sites are known."""

import contextlib
import csv
import ctypes
import json
import os
import re
import select
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

import memtrace as api
from memtrace.kernel.perf.attacher import UprobeAttacher
from memtrace.kernel.perf.perf_event import open_event
from memtrace.kernel.proc import tasks
from memtrace.model.perf.attr import Attr
from memtrace.process import procfs
from tests.support import allocation_sites, sysfs
from tests.support.allocation_sites import ALLOCATORS, KEYS, WORKLOADS, verdicts
from tests.support.faults import REGION
from tests.support.harness import (
    MEMTRACE,
    ROOT,
    checked,
    memtrace,
    memtrace_json,
    running,
    samples_by,
    sampling,
    workload,
)

TIMER, FAULTS = ("-e", "timer", "--freq", 2999), ("-e", "faults")
OWNERS = [
    *("vector", "map", "hash", "string", "shared", "new", "aligned", "nothrow", "tagged"),
    *("tagged_too", "array", "array_too", "copy", "by_tail_call", "filled", "mapping"),
    *("mapping_inside", "remapping", "after_failure"),
]


def assert_accurate(report):
    counts = verdicts(report)
    assert all(counts[f"make_{site}", "right"] for site in "abcde"), counts
    assert counts["right"] >= 0.98 * counts["all"], counts
    assert counts["wrong"] < 0.005 * counts["all"], counts


def by_faults(*command):
    """Every fault is looked up at once. The timer's first samples at an instruction wait for
    Python, and are N/A if the block has gone by then, so their share depends on the machine's load.
    """
    environment = os.environ | {"OWNERS_FAULT": "1"}
    done = memtrace("hist", "--json", *FAULTS, *KEYS, "--", *command, env=environment)
    return checked(json.loads(done.stdout))


def cxx(folder, *flags, compiler="g++"):
    program = folder / "containers"
    command = [compiler, "-std=c++17", "-w", WORKLOADS / "containers.cc", "-o", program, *flags]
    subprocess.run(command, check=True)
    return program


def owners_by_toucher(*command, keys="sym,alloc_site"):
    options = ("--by", keys, "--filter", "sym ~ *touch*, mapping != [stack] || mapping == na")
    return memtrace_json("hist", *FAULTS, *options, "--", *command)


@pytest.mark.parametrize("allocator", ALLOCATORS)
def test_five_sites_in_threads_under_each_allocator(allocator):
    program = workload("owners", *ALLOCATORS[allocator])
    assert_accurate(by_faults(program, 100, "threads"))


def test_the_timer_finds_each_site_and_no_wrong_one():
    command = (workload("owners"), 400, "threads")
    counts = verdicts(memtrace_json("hist", *TIMER, *KEYS, "--", *command))
    assert all(counts[f"make_{site}", "right"] for site in "abcde"), counts
    assert counts["wrong"] < 0.005 * counts["all"], counts


@pytest.mark.parametrize("flags", [("-static",), ("-l:libjemalloc.a", "-lm"), ("-O0",)])
def test_an_allocator_inside_the_program_and_code_that_is_not_optimized(flags):
    program = workload("owners", *flags)
    assert_accurate(memtrace_json("hist", *FAULTS, *KEYS, "--", program, 60, "faults"))


def test_a_child_has_its_parents_blocks_and_its_own():
    assert_accurate(by_faults(workload("owners"), 100, "fork"))


@pytest.mark.parametrize("how", ["spawn", "shell"])
def test_a_program_that_the_command_starts_is_probed_from_its_first_call(how):
    program = workload("owners", *ALLOCATORS["jemalloc"])
    command = (program, 100, "spawn") if how == "spawn" else ("sh", "-c", f"{program} 100; true")
    assert_accurate(by_faults(*command))


def test_an_allocator_that_comes_with_dlopen():
    library = workload("owners", "-shared", "-fPIC", *ALLOCATORS["tcmalloc"])
    command = (workload("owners"), 100, "dlopen", library)
    assert_accurate(by_faults(*command))


def test_blocks_from_before_the_attach_are_unknown_and_the_report_says_so():
    with (
        running(workload("owners"), 1500, "wait") as target,
        sampling(
            "hist", "--json", *TIMER, *KEYS, "-p", target.stdout.readline() and target.pid
        ) as run,
    ):
        print(file=target.stdin)
        report = checked(json.loads(run.stdout.read()))
    counts, totals = verdicts(report), report["allocations"]
    assert counts["make_a", "none"] and not counts["make_a", "right"]
    assert counts["make_b", "right"] > 2 * counts["make_b", "none"]
    assert counts["wrong"] < 0.005 * counts["all"]
    assert totals["bytes_before_attach"] >= 1000 * 128
    assert totals["samples_without_block"] >= counts["none"]
    assert totals["probe_ns"] > 100 * totals["calls"] > 0


def test_blocks_past_the_cap_are_unknown_and_counted():
    options = ("--json", "--max-blocks", 500, *FAULTS, *KEYS)
    done = memtrace("hist", *options, "--", workload("owners"), 60, "faults")
    report = json.loads(done.stdout)
    counts = verdicts(report)
    assert counts["right"] and counts["none"] and not counts["wrong"]
    assert report["allocations"]["blocks_past_cap"] >= 500
    assert report["allocations"]["bytes_past_cap"] >= 500 * 8192
    assert "raise --max-blocks" in done.stderr


def test_the_blocks_of_processes_that_ended_make_room():
    script = f"for i in 1 2 3; do {workload('owners')} 10 faults; sleep 1.3; done"
    report = memtrace_json("hist", "--max-blocks", 2500, *FAULTS, *KEYS, "--", "sh", "-c", script)
    assert report["allocations"]["blocks"] > 3000
    assert not report["allocations"]["blocks_past_cap"]


def test_a_least_size_and_a_filter_by_size():
    command = ("--", workload("owners"), 60, "faults")
    report = memtrace_json("hist", *FAULTS, "--allocations=64K", "--by", "alloc_size", *command)
    sizes = set(samples_by(report, "alloc_size"))
    assert sizes == {None, *range(64 << 10, 128 << 10, 4096)}
    options = ("--by", "alloc_size,alloc_site", "--filter", "alloc_size == 8K, alloc_site ~ *_[ab]")
    chosen = samples_by(
        memtrace_json("hist", *FAULTS, *options, *command), "alloc_size", "alloc_site"
    )
    assert set(chosen) == {(8192, "make_a"), (8192, "make_b")}


@pytest.mark.parametrize(
    ("compiler", "flags"),
    [
        ("g++", ("-O2", "-g")),
        ("g++", ("-O0", "-g", *ALLOCATORS["jemalloc"])),
        ("clang++", ("-O2", "-g", *ALLOCATORS["tcmalloc"])),
    ],
)
def test_containers_new_and_mmap_have_their_owners_and_exceptions_pass(tmp_path, compiler, flags):
    program = cxx(tmp_path, *flags, compiler=compiler)
    report = owners_by_toucher(program, keys="sym,alloc_site,alloc_line")
    found = {(re.search(r"<(\d+)>", row["sym"])[1], row["alloc_site"]) for row in report["rows"]}
    assert found == {(str(number), f"own_{name}") for number, name in enumerate(OWNERS)}
    lines = {row["alloc_site"]: row["alloc_line"] for row in report["rows"]}
    for number, text in enumerate((WORKLOADS / "containers.cc").read_text().splitlines(), 1):
        if "// LINE" in text:
            assert lines[text.split()[-1]] == f"{WORKLOADS}/containers.cc:{number}"


def test_wrappers_are_told_without_debug_information():
    program = workload("owners", "-g0")
    report = memtrace_json("hist", *FAULTS, *KEYS, "--", program, 60, "faults")
    assert_accurate(report)


@pytest.mark.parametrize("level", ["0", "2"])
def test_rusts_containers(tmp_path, level):
    program = tmp_path / "containers"
    command = ["rustc", "--edition", "2021", "-g", "-C", f"opt-level={level}", "-o", program]
    subprocess.run([*command, WORKLOADS / "containers.rs"], check=True)
    found = samples_by(owners_by_toucher(program), "sym", "alloc_site")
    names = ("vec", "box", "map", "collected")
    assert set(found) == {(f"containers::touch_{it}", f"containers::own_{it}") for it in names}


def test_redis_sites_are_the_callers_of_its_wrappers(tmp_path):
    with allocation_sites.redis("redis-server", tmp_path) as (server, client):
        options = (*TIMER, "--by", "alloc_site", "-p", server.pid)
        report = memtrace_json("hist", *options, "--", *client(30_000, 400_000))
    sites = set(samples_by(report, "alloc_site")) - {None}
    assert "_sdsnewlen" in sites
    assert sites & {"dictAddRaw", "dictInsertAtPosition"}  # in Redis 7.0, and in 8.0
    assert not [site for site in sites if allocation_sites.REDIS_WRAPPERS.fullmatch(site)]


def test_watchpoints_and_the_hardware_source(tmp_path, monkeypatch):
    command = ("--by", "alloc_site,alloc_size", "--", workload("upheaval"), "once")
    report = memtrace_json("hist", "--all-user", "-e", f"mem:{REGION - 4096:#x}/8:w", *command)
    assert samples_by(report, "alloc_site", "alloc_size") == {("main", 4096 + (4 << 20)): 128}
    monkeypatch.setenv("SYSFS_PATH", str(sysfs.build(tmp_path, "pretend_pebs")))
    report = memtrace_json("hist", "-c", 1, *KEYS, "--", workload("owners"), 60, "faults")
    assert report["source"] == "hardware"
    assert_accurate(report)


def test_a_recording_keeps_the_sites_for_every_reader(tmp_path):
    program, path, copy = tmp_path / "owners", tmp_path / "a.data", tmp_path / "b.data"
    shutil.copy(workload("owners"), program)
    memtrace("record", "-N", *FAULTS, "-o", path, "--allocations", program, 30, "faults")
    report = memtrace_json("hist", *KEYS, "-i", path)
    assert_accurate(report)
    assert report["allocations"]["blocks"] > 1000
    program.unlink()
    sites = samples_by(memtrace_json("report", "--sort", "alloc_site", "-i", path), "alloc_site")
    table = csv.DictReader(
        memtrace("hist", "--csv", "--by", "alloc_site", "-i", path).stdout.split()
    )
    assert {row["alloc_site"] or None: int(row["samples"]) for row in table} == sites
    assert "make_a" in memtrace("report", "--allocations", "--top", 0, "-i", path).stdout
    assert " make_b " in memtrace("script", "--allocations", "-i", path).stdout
    columns = api.read(path)
    assert (columns["alloc_site"] == "make_c").sum() == sites["make_c"] > 0
    assert all(
        "owners.c:" in line for line in columns["alloc_line"][columns["alloc_site"] == "make_c"]
    )
    memtrace("record", "-i", path, "-o", copy, "--filter", "alloc_site == make_d")
    moved = json.loads(memtrace("diff", path, copy, "--by", "alloc_site", "--json").stdout)
    assert moved["rows"][0]["alloc_site"] == "make_d"
    done = subprocess.run(
        ["perf", "script", "-i", path], capture_output=True, text=True, check=True
    )
    assert (len(done.stdout.splitlines()), done.stderr) == (sum(sites.values()), "")


def test_the_python_api():
    command = [workload("owners"), "30", "faults"]
    columns = api.sample(command, event="faults", allocations=0)
    assert set(columns["alloc_site"][columns["sym"] == "touch_e"]) == {"make_e"}
    assert columns.allocations["blocks"] > 1000


def breakpoints(pid):
    """How many bytes of a process's code differ from its files."""
    differing = 0
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        for mapping in procfs.mappings(pid):
            if mapping.prot & 4 and mapping.inode:
                stored = Path(mapping.path).read_bytes()[mapping.offset :][: mapping.length]
                loaded = os.pread(memory.fileno(), len(stored), mapping.start)
                differing += loaded != stored and sum(map(int.__ne__, loaded, stored))
    return differing


def assert_no_breakpoints_soon(pid):
    deadline = time.monotonic() + 30  # The kernel may close a link a moment after the exit.
    while breakpoints(pid) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not breakpoints(pid)


@pytest.mark.parametrize("links", [True, False])
def test_only_the_target_is_probed_and_sigkill_leaves_no_probe(links, tmp_path):
    # Without links, this is what runs on kernels before 6.12.
    patch = "from memtrace.kernel.perf import uprobes; uprobes.have_links = lambda: False"
    (tmp_path / "sitecustomize.py").write_text("" if links else patch)
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}:{ROOT}"}
    with running(workload("pairs")) as target, running(workload("pairs")) as other:
        assert target.stdout.readline() and other.stdout.readline()
        options = ("hist", *FAULTS, "--by", "alloc_site", "-p", target.pid)
        with sampling(*options, env=environment) as run:
            assert breakpoints(target.pid) and not breakpoints(other.pid)
            print("pairs 200000", file=target.stdin)
            time.sleep(0.05)
            run.send_signal(signal.SIGKILL)
            run.wait()
        assert_no_breakpoints_soon(target.pid)
        assert float(target.stdout.readline()) > 0


def attacher_of(pid):
    """The child that attaches its probes, once there is one."""
    while True:
        for child in tasks.with_descendants([pid])[1:]:
            with contextlib.suppress(OSError):  # It has ended.
                if b"kernel.perf.attacher" in Path(f"/proc/{child}/cmdline").read_bytes():
                    return child
        time.sleep(0.005)


def first_byte_of_malloc(pid):
    """Its address in a process that has our own libc."""
    ours = ctypes.cast(ctypes.CDLL("libc.so.6").malloc, ctypes.c_void_p).value
    libc = next(it for it in procfs.mappings(os.getpid()) if 0 <= ours - it.start < it.length)
    same = (it for it in procfs.mappings(pid) if (it.inode, it.offset) == (libc.inode, libc.offset))
    return next(same).start + ours - libc.start


@pytest.mark.parametrize("attempt", range(3))
def test_sigkill_in_the_middle_of_attaching_leaves_no_probe(attempt):
    with running(workload("pairs")) as target:
        assert target.stdout.readline()
        malloc = first_byte_of_malloc(target.pid)
        options = ("hist", *FAULTS, "--by", "alloc_site", "-p", target.pid)
        with open(f"/proc/{target.pid}/mem", "rb", buffering=0) as memory:
            original = os.pread(memory.fileno(), 1, malloc)
            with running(*MEMTRACE, *options) as run:
                attacher = os.pidfd_open(attacher_of(run.pid))
                while os.pread(memory.fileno(), 1, malloc) == original:
                    assert run.poll() is None
                run.kill()
        with open(attacher, "rb") as ended:
            assert select.select([ended], [], [], 60)[0]
        assert_no_breakpoints_soon(target.pid)


def test_an_attacher_that_has_died_is_named():
    attacher = UprobeAttacher()
    os.kill(attacher_of(os.getpid()), signal.SIGKILL)
    with open(workload("pairs"), "rb") as file:
        for _ in range(2):
            with pytest.raises(OSError, match="the process that attaches probes has ended"):
                attacher.attach(file.fileno(), file.fileno(), [(0, 0)], os.getpid(), False)
    attacher.close()


def test_another_tools_probe_on_malloc_is_named_as_the_obstacle(tmp_path):
    library = shutil.copy("/lib/x86_64-linux-gnu/libc.so.6", tmp_path)
    symbols = subprocess.check_output(["nm", "-D", library], text=True)
    malloc = int(re.search(r"(\w+) T malloc@", symbols)[1], 16)
    path = ctypes.create_string_buffer(os.fsencode(library))
    uprobe = int(Path("/sys/bus/event_source/devices/uprobe/type").read_text())
    semaphore = 8  # in the ELF header, which is never mapped for writing
    attr = Attr(uprobe, config=semaphore << 32, config1=ctypes.addressof(path), config2=malloc)
    with running("env", f"LD_LIBRARY_PATH={tmp_path}", workload("pairs")) as target:
        assert target.stdout.readline()
        with open(open_event(attr, target.pid), "rb"):
            done = memtrace("--allocations", *FAULTS, "--duration", 1, "-p", target.pid, status=1)
    assert "another tool" in done.stderr


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (("--allocations", "-a"), "need a command or -p"),
        (("--sort", "alloc_size", "--comm", "x"), "need a command or -p"),
        (("--allocations=much", "true"), "not a number or a size"),
    ],
)
def test_mistakes(words, said):
    assert said in memtrace(*FAULTS, *words, status=2).stderr


def test_the_option_takes_no_word_and_leaves_the_commands_alone():
    done = memtrace(*FAULTS, "--allocations", "echo", "--allocations", "x")
    assert done.stdout.startswith("--allocations x\n")
    assert "The probes cost the target" in done.stdout
    assert "no malloc" not in done.stderr
