"""Names of code and data in live runs, against what the workloads were built with, and perf."""

import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.support.faults import IN_REGION, REGION, attached, launched
from tests.support.harness import memtrace, samples_by, workload
from tests.support.perf import perf, with_plain_names

NAMES = ("hist", "--by", "sym,dso,data_sym,mapping", "-e", "faults")
IN_USER = (*IN_REGION, "--all-user")


@pytest.mark.parametrize("flags", [(), ("-no-pie",), ("-static",)])
@pytest.mark.parametrize("how", [launched, attached])
def test_code_and_data(how, flags):
    program = workload("named", *flags)
    report, _ = how(NAMES, program)
    counts = samples_by(report, "sym", "dso", "data_sym")
    assert counts["touch_region", str(program), None] == 17
    assert counts["store::Table<int>::grow", str(program), "zeroed"] == 31
    assert counts["store::table::fill", str(program), "filled"] == 19
    mappings = samples_by(report, "sym", "mapping")
    assert mappings["store::table::fill", str(program)] == 19
    assert mappings["touch_region", "anon"] == 17
    assert mappings["main", "[heap]"] >= 1 and mappings["dig", "[stack]"] >= 1


def test_kernel_code():
    report, _ = launched(
        ("hist", "--by", "sym,dso,ip", "--all-kernel", *IN_REGION), workload("named")
    )
    lines = (line.split() for line in Path("/proc/kallsyms").read_text().splitlines())
    symbols = [(int(words[0], 16), words[2]) for words in lines]
    assert report["rows"]
    for row in report["rows"]:
        start = max(address for address, _ in symbols if address <= int(row["ip"], 16))
        assert (start, row["sym"]) in symbols and row["dso"] == "[kernel.kallsyms]"


def test_two_files_at_one_address_and_a_mapping_that_moves(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    for file in (first, second):
        file.write_bytes(bytes(32 * 4096))
    pinned = ("taskset", "-c", min(os.sched_getaffinity(0)), workload("turns"), first, second)
    report, _ = launched(("hist", "--by", "page,mapping", *IN_REGION), *pinned)
    names = {}
    for row in report["rows"]:
        names.setdefault((int(row["page"], 16) - REGION) // 4096, []).append(row["mapping"])
    assert all(names[page] == [str(first)] for page in range(11))
    assert all(names[page] == [str(second)] for page in (*range(11, 20), 23))
    for page in (20, 21, 22):  # unless a drain came between the two
        assert sorted(names[page]) in (["[ambiguous]"], [str(first), str(second)])
    assert all(names[(1 << 18) + page] == [str(second)] for page in range(5))


def test_a_program_before_and_after_exec():
    before = workload("named", "-no-pie", "-DTOUCH=before_exec", "-DCOUNT=11")
    after = workload("named", "-no-pie", "-DTOUCH=after_exec", "-DCOUNT=13")
    for how in (launched, attached):
        report, _ = how(("hist", "--by", "sym,dso,ip", *IN_USER), before, after)
        assert len(samples_by(report, "ip")) == 1  # the same address in both
        assert samples_by(report, "sym", "dso") == {
            ("before_exec", str(before)): 11,
            ("after_exec", str(after)): 13,
        }


@pytest.mark.parametrize("way", ["build id", "link", "another build"])
def test_a_stripped_program_in_another_mount_namespace(tmp_path, way):
    program, debug = workload("named"), tmp_path / "named.debug"
    source = workload("named", "-DTOUCH=wrong") if way == "another build" else program
    subprocess.run(["objcopy", "--only-keep-debug", source, debug], check=True)
    strip = ["objcopy", "--strip-all", f"--add-gnu-debuglink={debug}", program, tmp_path / "bare"]
    subprocess.run(strip, check=True)
    notes = subprocess.check_output(["readelf", "-n", program], text=True)
    first, rest = re.search(r"Build ID: (\w\w)(\w+)", notes).groups()
    place = (
        "/mnt/named.debug" if way == "link" else f"/usr/lib/debug/.build-id/{first}/{rest}.debug"
    )
    script = f"""mount -t tmpfs none /mnt; mount -t tmpfs none /usr/lib/debug
        install -D {debug} {place}; cp {tmp_path}/bare /mnt/inside; exec /mnt/inside"""
    options = ("hist", "--by", "sym,dso", *IN_USER)
    report, _ = attached(options, "unshare", "--mount", "sh", "-ec", script)
    name = None if way == "another build" else "touch_region"
    assert samples_by(report, "sym", "dso") == {(name, "/mnt/inside"): 17}


@pytest.mark.parametrize("inside", [(), ("unshare", "--pid", "--fork")])
def test_a_jit_map(inside):
    private_tmp = (
        'exec 3<"$0"; mount -t tmpfs none /tmp; exec /proc/self/fd/3 "LazyCompile:*hot loop"'
    )
    command = (*inside, "unshare", "--mount", "sh", "-ec", private_tmp, workload("jitted"))
    report, _ = attached(("hist", "--by", "sym", *IN_REGION), *command)
    assert samples_by(report, "sym") == {"LazyCompile:*hot loop": 23}


def test_stacks():
    program = workload("named", "-O0", "-fno-omit-frame-pointer")
    report, _ = launched(("hist", "--by", "dso", "-g", *IN_REGION), program)
    stacks = Counter()
    for row in report["rows"]:
        stacks[tuple(row["stack"][:3]) if row["dso"] == str(program) else "kernel"] += row[
            "samples"
        ]
        assert row["dso"] == str(program) or any("read" in name for name in row["stack"])
    assert stacks == {("touch_region", "calls_touch", "main"): 17, "kernel": 3}
    assert report["accounting"]["lost_stacks"] == 0
    folded = memtrace("--folded", *IN_USER, "--", program, stdin=subprocess.DEVNULL).stdout
    assert re.fullmatch(r".*main;calls_touch;touch_region 17\n", folded)


def test_stacks_that_find_no_room_are_counted(monkeypatch):
    from memtrace.model.query import Query, Target
    from memtrace.model.samples import NA
    from memtrace.run import Run
    from memtrace.sources.plan import Sampling
    from memtrace.unwind.live import stacks

    monkeypatch.setattr(stacks, "MAX_STACKS", 3)
    with Run(Target(command=("true",)), Sampling("faults")) as run:
        run.start(Query(("stack",)))
        batches = list(run)
    unnamed = sum(b.samples.take(b.samples["stack"] == NA).total() for b in batches)
    assert sum(batch.accounting.lost_stacks for batch in batches) == unnamed > 0


def agree_with_perf(tmp_path, *command):
    """Both tools sample the same faults of one run; perf must name each ip as we do."""
    data = tmp_path / "perf.data"
    record = ("perf", "record", "-q", "-N", "-e", "minor-faults:u", "-c", 1, "-o", data, "--")
    report, _ = launched(("report", "--sort", "pid,ip,sym", "-e", "faults"), *record, *command)
    ours = {(row["pid"], int(row["ip"], 16)): row["sym"] or "[unknown]" for row in report["rows"]}
    script = with_plain_names(perf("script", "-i", data, "-F", "pid,ip,sym", may_warn=True))
    rows = (line.split(maxsplit=2) for line in script.splitlines())
    # perf 6.1 mixes up the stubs of a library that has indirect functions.
    theirs = {(int(pid), int(ip, 16)): name for pid, ip, name in rows if "@plt" not in name}
    # Nor does it name the vdso without its cache of builds.
    theirs = {place: name for place, name in theirs.items() if "vdso" not in ours[place]}
    # And it stretches this label, which has no size, over the nameless code that follows.
    theirs = {place: name for place, name in theirs.items() if name != "_Py_trampoline_func_end"}
    assert {place: ours[place] for place in theirs} == theirs
    return set(theirs.values())


def test_cpython_symbols_agree_with_perf(tmp_path):
    work = "import json, re; json.dumps({str(n): [n] * 3 for n in range(200_000)})"
    assert len(agree_with_perf(tmp_path, sys.executable, "-c", work)) > 50


def test_redis_symbols_agree_with_perf(tmp_path):
    script = f"""cd {tmp_path}; redis-server --port 0 --unixsocket r.sock --save '' >/dev/null &
        until redis-cli -s r.sock ping 2>/dev/null; do sleep 0.1; done
        redis-benchmark -s r.sock -t set -n 50000 -r 50000 -d 200 -P 16 -q >/dev/null
        redis-cli -s r.sock shutdown nosave; wait"""
    assert any(name.startswith("dict") for name in agree_with_perf(tmp_path, "sh", "-c", script))
