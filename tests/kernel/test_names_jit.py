"""Names of JIT code, from perf maps and jitdump files, live and from both tools' recordings."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.faults import IN_REGION, attached, launched
from tests.support.harness import memtrace, running, samples_by, workload
from tests.support.symbol_names import (
    FAULTS,
    PERF_RECORD,
    WAYS,
    at_home,
    read_names,
    remove_maps,
    sampled,
    side_by_side,
)

AMBIGUOUS = "[ambiguous]"
JAVA = "void Cart.add(int, java.lang.String)"
NODE = "JS:*add /srv/my shop/cart.js:3:14"
PYTHON = "py::Cart.add:/srv/cart.py"
DOTNET = "instance void [shop] Cart::Add(int32)[OptimizedTier1]"
DRAIN = ("sleep", 1300)  # long enough for a live run to have read the map
PAUSE = ("sleep", 30)  # longer than the doubt about perf's own clock


def line(name, size=0x100, offset=0):
    return "line", f"%lx {size:x} {name}\n", f"{offset:x}"


def run(count):
    return "run", count


DUMPED = ("anon", "load", "old", *run(7))
# Each has the steps of workloads/compiler.c, and the samples by name.
CASES = {
    "openjdk": (("anon", "line", f"0x%016lx 0x{256:016x} {JAVA}\n", 0, *run(7)), {JAVA: 7}),
    "node": (("anon", *line(NODE), *run(7)), {NODE: 7}),
    "cpython": (("anon", *line(PYTHON), *run(7)), {PYTHON: 7}),
    "dotnet": (("memfd", "line", f"%016lX 100 {DOTNET}\n", 0, *run(7)), {DOTNET: 7}),
    "tabs": (("anon", "line", "0X%lX\t100\tadd \r\n", 0, *run(7)), {"add": 7}),
    "no newline": (("anon", "line", "%lx 100 add", 0, *run(7)), {"add": 7}),
    "in a file": (("file", "code.bin", *line("add"), *run(7)), {"add": 7}),
    "at exit": (("anon", *run(7), *DRAIN, *line("add")), {"add": 7}),
    "just short": (("anon", *line("add", 0x40), *run(7)), {None: 7}),
    "later is wider": (("anon", *line("old", 8, 0x3C), *line("new"), *run(7)), {"new": 7}),
    "later is inside": (("anon", *line("old"), *line("new", 8, 0x3C), *run(7)), {"new": 7}),
    "past the later": (("anon", *line("outer"), *line("inner", 8, 8), *run(7)), {"outer": 7}),
    "later is short": (("anon", *line("long"), *line("short", 8), *run(7)), {"long": 7}),
    "said twice": (("anon", *line("add"), *run(7), *DRAIN, *line("add")), {"add": 7}),
    "forked": (("anon", *line("add"), "fork", *run(7)), {"add": 7}),
    "forked twice": (("anon", *line("add"), "fork", "fork", *run(7)), {"add": 7}),
    "child's own": (("anon", *line("old"), "fork", *line("new"), *run(7)), {"new": 7}),
    "dump": ((*DUMPED, *PAUSE, "load", "new", *PAUSE, *run(5)), {"old": 7, "new": 5}),
    "dump is held": (
        (*DUMPED, "flush", *PAUSE, "load", "new", *PAUSE, *run(5), *DRAIN),
        {"old": 7, "new": 5},
    ),
    "dump moves": ((*DUMPED, *PAUSE, "move", *PAUSE, *run(5)), {"old": 7, "moved": 5}),
    "dump forked": (("anon", "load", "add", "flush", "fork", *run(7)), {"add": 7}),
}
TURNS = {"reused": (), "truncated": ("truncate",), "replaced": ("replace",)}


@pytest.fixture(scope="module", params=WAYS)
def result(request, tmp_path_factory):
    steps = {name: case[0] for name, case in CASES.items()}
    wait = () if request.param == "perf record" else ("await_read",)  # perf never reads the map.
    for name, turn in TURNS.items():
        before, after = (*line("old"), *run(7), *wait, *DRAIN), (*line("new"), *run(5))
        steps[name] = ("anon", *before, *turn, *after)
    script = side_by_side((workload("compiler"), name, *steps[name]) for name in steps)
    return request.param, sampled(request.param, tmp_path_factory.mktemp("jit"), script)


@pytest.mark.parametrize("case", CASES)
def test_jit_code(result, case):
    assert result[1].count(case, "sym") == CASES[case][1]


@pytest.mark.parametrize("turn", TURNS)
def test_an_address_that_gets_other_code(result, turn):
    way, names = result
    counts = names.count(turn, "sym")
    if way != "perf record":
        assert counts == {"old": 7, "new": 5}
    elif turn == "reused":  # Read after the run, the map cannot say when each line was written.
        assert counts == {AMBIGUOUS: 7, "new": 5}
    else:  # nothing is left of the first map
        assert counts["new"] >= 5


def test_the_object_of_jit_code(result):
    for case in ("node", "dotnet"):
        (dso,) = result[1].count(case, "dso")
        assert dso.startswith("/tmp/perf-")
    (dso,) = result[1].count("in a file", "dso")
    assert dso.endswith("/code.bin")


def test_stacks_and_filters_wait_for_a_map_that_comes_at_exit():
    options = ("hist", "--by", "sym", "-g", *IN_REGION, "--filter", "sym == add")
    report, said = launched(options, workload("compiler"), "late", *CASES["at exit"][0])
    remove_maps(said)
    assert [(row["stack"][0], row["samples"]) for row in report["rows"]] == [("add", 7)]
    assert "no names" not in said


@pytest.mark.parametrize("clock", [("-k", "mono"), ()])
def test_jitdump_code_that_changes_at_once(tmp_path, clock):
    steps = ("quick", *DUMPED, "load", "new", *run(5))
    command = (*PERF_RECORD, "-N", *clock, workload("compiler"), *steps)
    subprocess.run([*map(str, command)], check=True, **at_home(tmp_path))
    counts = read_names(tmp_path).count("quick", "sym")
    if clock:
        assert counts == {"old": 7, "new": 5}
    assert counts.get("old", 0) <= 7 and counts.get("new", 0) <= 5 and None not in counts


def test_the_files_that_perf_inject_makes_of_a_jitdump(tmp_path):
    steps = ("injected", *DUMPED, "load", "new", *run(5))
    command = (*PERF_RECORD, "-N", "-k", "mono", workload("compiler"), *steps)
    subprocess.run([*map(str, command)], check=True, **at_home(tmp_path))
    (tmp_path / "perf.data").rename(tmp_path / "raw.data")
    inject = ("perf", "inject", "--jit", "-i", "raw.data", "-o", "perf.data")
    subprocess.run(inject, check=True, **at_home(tmp_path))
    assert read_names(tmp_path).count("injected", "sym") == {"old": 7, "new": 5}


def child_of(pid):
    return "-p", Path(f"/proc/{pid}/task/{pid}/children").read_text().split()[0]


def test_a_child_that_was_forked_before_the_run(tmp_path):
    command = (workload("compiler"), "worker", "anon", *line("add"), "fork", "go", *run(7))
    maps = []

    def target(pid):
        maps.append(Path(f"/tmp/perf-{pid}.map"))
        return child_of(pid)

    report, _ = attached(("hist", "--by", "sym", *IN_REGION), *command, target=target)
    maps.pop().unlink()
    assert samples_by(report, "sym") == {"add": 7}
    with running(*command) as parent:
        parent.stdout.readline()
        release = ("sh", "-c", f"echo > /proc/{parent.pid}/fd/0; sleep 9")
        memtrace("record", *FAULTS, *target(parent.pid), "--", *release, **at_home(tmp_path))
    maps.pop().unlink()
    assert read_names(tmp_path).count("worker", "sym") == {"add": 7}


def test_a_map_written_as_its_mount_namespace_ends():
    script = 'exec 3<"$0"; mount -t tmpfs none /tmp; exec /proc/self/fd/3 "$@"'
    steps = ("boxed", "anon", "go", *run(7), *line("add"))
    command = ("unshare", "--mount", "sh", "-ec", script, workload("compiler"), *steps)
    report, _ = attached(("hist", "--by", "sym", *IN_REGION), *command)
    assert samples_by(report, "sym") == {"add": 7}


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """A recording by perf of a program that calls itself node, and the text of its map."""
    folder = tmp_path_factory.mktemp("recorded")
    shutil.copy(workload("compiler"), folder / "node")
    command = (*PERF_RECORD, "-N", "./node", "node", "anon", *line("add"), *map(str, run(7)))
    done = subprocess.run(command, capture_output=True, text=True, **at_home(folder))
    path = Path(done.stderr.split()[1])
    text = path.read_text()
    path.unlink()
    return folder, path, text


@pytest.mark.parametrize("trap", ["none", "absent", "link", "hard link", "private", "stale"])
def test_a_map_that_is_not_the_processs_own(recorded, tmp_path, trap):
    folder, path, text = recorded
    other = tmp_path / "other"
    other.write_text(text)
    other.chmod(0o644)
    if trap == "link":
        path.symlink_to(other)
    elif trap == "hard link":
        os.link(other, path)
    elif trap != "absent":
        shutil.copy(other, path)
    if trap == "private":
        os.chown(path, 65534, 65534)
        path.chmod(0o600)
    if trap == "stale":
        os.utime(path, (1, 1))
    try:
        names = read_names(folder)
    finally:
        path.unlink(missing_ok=True)
    assert names.count("node", "sym") == {"add" if trap == "none" else None: 7}
    said = {"none": "", "stale": "older than", "absent": "--perf-basic-prof"}
    assert said.get(trap, "JIT code") in names.said
    assert names.said.count("JIT code") == (trap != "none")
