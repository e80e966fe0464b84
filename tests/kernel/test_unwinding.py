"""Call stacks of code without frame pointers, against known chains, eu-stack and perf."""

import contextlib
import os
import re
import shutil
import subprocess
from collections import Counter

import pytest

from memtrace.kernel.bpf import features
from memtrace.model.filter_parser import parse_filter
from memtrace.model.query import Query, Target
from memtrace.model.text import SYMBOLIZED_STACKS
from memtrace.run import Run
from memtrace.sources.plan import Sampling
from memtrace.unwind.live import stacks
from tests.support import programs
from tests.support.faults import IN_REGION, attached, launched
from tests.support.harness import ROOT, memtrace, memtrace_json, workload
from tests.support.perf import perf
from tests.support.stacks import stopped_stacks, whole_share

PAGES = 23
BY_STACK = ("hist", "--by", "stack", *IN_REGION)
# The frames of workloads/calls.c in each scene, innermost first. A * is one or more of others'.
MAIN = "scene main * _start"
SCENES = {
    "frames": f"touch large_frame variable_frame realigned_frame {MAIN}",
    "callback": f"touch compare * {MAIN}",
    "signal": f"touch handler * {MAIN}",
    "thread": "touch thread *",
    "fork": f"touch large_frame {MAIN}",
    "kernel": f"* {MAIN}",
    "vdso": f"* {MAIN}",
    "deep": f"touch {'recurse ' * 101}{MAIN}",
    "too_deep": f"touch {'recurse ' * 126}[cut]",
    "with_pointer": f"touch with_pointer keeps_pointer {MAIN}",
    "without_pointer": f"touch without_pointer keeps_pointer {MAIN}",
    "unknown_frame": "touch unknown_frame [cut]",
    "jit": f"touch * keeps_pointer {MAIN}",
    "wild_jit": "touch * [cut]",
}
if not features.checks_long_loops():  # Every stack then goes up as a copy, which holds only one.
    SCENES["signal"] = "touch handler * [cut]"
IN_LIBRARY = f"touch in_library {MAIN}"
OWN = set(" ".join([*SCENES.values(), IN_LIBRARY]).split())


def outlines(report):
    """The samples of each stack, spelled as in SCENES."""
    counts = Counter()
    for row in report["rows"]:
        # Newer releases of clang make copies such as keeps_pointer.specialized.1.
        stack = (str(name).partition(".specialized")[0] for name in row["stack"])
        names = " ".join(name if name in OWN else "*" for name in stack)
        counts[re.sub(r"\*( \*)+", "*", names)] += row["samples"]
    return counts


def expected(*outlined):
    return Counter(list(outlined) * PAGES)


def library():
    return workload("calls", "-DLIBRARY", "-shared", "-fPIC")


@pytest.mark.parametrize(
    ("compiler", "flags"),
    [("gcc", ()), ("clang", ("-fuse-ld=lld",)), ("gcc", ("-O0", "-no-pie"))],
)
def test_every_scene(compiler, flags):
    program = workload("calls", *flags, compiler=compiler)
    report, _ = launched(BY_STACK, program, *SCENES, library())
    assert outlines(report) == expected(*SCENES.values(), IN_LIBRARY)
    assert report["accounting"]["lost_stacks"] == 0


def test_a_program_that_ends_before_its_rules_are_loaded():
    """Nothing is known of a static program that a shell runs, so Python finishes its stacks."""
    scenes = [name for name in SCENES if name != "signal"]  # a copy holds only one stack
    program = workload("calls", "-static")
    report, _ = launched(BY_STACK, "sh", "-c", f"{program} {' '.join(scenes)}; true")
    assert outlines(report) == expected(*(SCENES[name] for name in scenes))


def test_a_running_process_that_opens_a_library_and_forks():
    report, _ = attached(BY_STACK, workload("calls"), "wait", library(), "fork", "signal")
    assert outlines(report) == expected(IN_LIBRARY, SCENES["fork"], SCENES["signal"])


def test_rules_do_not_outlive_a_file_that_is_written_over(tmp_path):
    first, second, path = workload("calls"), workload("calls", "-O0"), tmp_path / "calls"
    script = f"for each in {first} {second}; do cp $each {path}; {path} frames; sleep 1; done"
    report, _ = launched(("hist", "--by", "pid,stack", *IN_REGION), "sh", "-c", script)
    # The first build's names are gone with it, but its stack is as deep as the second's.
    assert [(len(row["stack"]), row["samples"]) for row in report["rows"]] == [(9, PAGES)] * 2
    assert not any("[cut]" in row["stack"] for row in report["rows"])


NO_EH_FRAME = ("-fno-asynchronous-unwind-tables", "-fno-unwind-tables")


@pytest.mark.parametrize("flags", [("-g",), ("-g0", "-O0"), ("-g0",)])
def test_a_program_without_eh_frame(flags):
    """Its rules come from .debug_frame, from its frame pointers, or from its code alone."""
    report, _ = launched(BY_STACK, workload("calls", *NO_EH_FRAME, *flags), "fork", "callback")
    assert outlines(report) == expected(SCENES["fork"], SCENES["callback"])


def test_debug_frame_in_a_separate_compressed_file(tmp_path):
    program = workload("calls", *NO_EH_FRAME, "-ffunction-sections", "-Wl,--gc-sections")
    for options in (
        ("--only-keep-debug", "--compress-debug-sections", program, "calls.debug"),
        ("--strip-all", "--add-gnu-debuglink=calls.debug", program, "calls"),
    ):
        subprocess.run(["objcopy", *options], check=True, cwd=tmp_path)
    report, _ = launched(BY_STACK, tmp_path / "calls", "frames")
    assert outlines(report) == expected(SCENES["frames"])


def test_go(tmp_path):
    source, program = ROOT / "tests/workloads/calls.go", tmp_path / "calls"
    environment = os.environ | {"GOCACHE": str(tmp_path / "cache"), "CGO_ENABLED": "0"}
    subprocess.run(["go", "build", "-o", program, source], check=True, env=environment)
    report, _ = launched(BY_STACK, program)
    (row,) = report["rows"]
    assert row["stack"][:4] == ["main.touch", "main.outer", "main.main", "runtime.main"]
    assert (row["stack"][4].startswith("runtime.goexit"), len(row["stack"])) == (True, 5)


def test_the_cut_shows_in_every_output_and_perf_reads_it(tmp_path):
    file = tmp_path / "perf.data"
    scenes = ("frames", "unknown_frame")
    memtrace("record", "-g", *IN_REGION, "-o", file, "--", workload("calls"), *scenes)
    report = memtrace_json("hist", "--by", "stack", "-i", file)
    assert outlines(report) == expected(*(SCENES[name] for name in scenes))
    assert "touch <- unknown_frame <- [cut]" in memtrace("report", "-g", "-i", file).stdout
    assert f"[cut];unknown_frame;touch {PAGES}\n" in memtrace("--folded", "-i", file).stdout
    assert memtrace("script", "-g", "-i", file).stdout.count(" [cut] ") == PAGES
    by_perf = perf("script", "-f", "--no-inline", "-F", "ip,sym", "-i", file)
    assert by_perf.count(" realigned_frame\n") == by_perf.count("7fffffffffffffff") == PAGES
    assert file.stat().st_size < 40_000  # which has no room for copies of the stacks


def test_a_recording_of_perfs_with_copies_of_the_stacks(tmp_path):
    file, copy = tmp_path / "perf.data", tmp_path / "copy.data"
    options = ("-q", "-N", "-m", "64M", "-e", "minor-faults", "-c", 1, "-d")
    # perf's copy ends at the first page that has never been touched, so no frame may span one.
    command = (workload("calls", "-DLARGE=2000"), *SCENES, library())
    perf("record", *options, "--call-graph", "dwarf,32768", "-o", file, "--", *command)
    wanted = SCENES | {"signal": "touch handler * [cut]"}  # whose caller is on another stack
    by_stack = ("hist", "--by", "stack", *IN_REGION[2:])
    assert outlines(memtrace_json(*by_stack, "-i", file)) == expected(*wanted.values(), IN_LIBRARY)
    callers = "touch <- large_frame <- variable_frame <- realigned_frame"
    assert callers in memtrace("--sort", "sym", "-g", *IN_REGION[2:], "-i", file).stdout
    assert memtrace("script", "-g", *IN_REGION[2:], "-i", file).stdout.count(" compare") == PAGES
    memtrace("record", "-g", "-i", file, "-o", copy)
    assert outlines(memtrace_json(*by_stack, "-i", copy)) == expected(*wanted.values(), IN_LIBRARY)


def test_a_copy_that_is_too_short_is_cut(tmp_path):
    file = tmp_path / "perf.data"
    options = ("-q", "-N", "-m", "8M", "-e", "minor-faults", "-c", 1, "-d", "--call-graph", "dwarf")
    perf("record", *options, "-o", file, "--", workload("calls"), "frames")
    report = memtrace_json("hist", "--by", "stack", *IN_REGION[2:], "-i", file)
    assert outlines(report) == expected("touch large_frame [cut]")


def stacks_in_region(*command):
    with Run(Target(command=tuple(map(str, command))), Sampling("faults")) as run:
        run.start(Query(("stack",), parse_filter(IN_REGION[-1])))
        return {
            SYMBOLIZED_STACKS[code] for batch in run for code in batch.samples["stack"].tolist()
        }


def test_frame_pointers_serve_where_the_unwinder_cannot(monkeypatch):
    monkeypatch.setattr(stacks, "can_unwind", lambda: False)
    found = stacks_in_region(workload("calls", "-O0"), "fork")
    assert {stack[:4] for stack in found} == {("touch", "large_frame", "scene", "main")}


def test_python_finishes_every_stack_where_the_verifier_cannot_check_the_loop(monkeypatch):
    monkeypatch.setattr(features, "checks_long_loops", lambda: False)
    scenes = ("deep", "too_deep", "fork")
    found = stacks_in_region(workload("calls"), *scenes)
    rows = [{"stack": stack, "samples": PAGES} for stack in found]
    assert outlines({"rows": rows}) == expected(*(SCENES[name] for name in scenes))


@pytest.fixture(scope="module", params=["redis", "cpython"])
def busy_pid(request, tmp_path_factory):
    assert shutil.which("eu-stack"), "install elfutils"
    small = {"redis": {"keys": 20_000}, "cpython": {"python": "/usr/bin/python3"}}[request.param]
    with contextlib.ExitStack() as stack:
        program = getattr(programs, request.param)(tmp_path_factory.mktemp("busy"), **small)
        yield stack.enter_context(program)


def test_the_stacks_of_debians_programs_are_whole(busy_pid):
    share, count = whole_share(busy_pid, 2)
    assert count >= 20 and share >= 0.95


def test_they_are_those_that_elfutils_finds(busy_pid):
    pairs = stopped_stacks(busy_pid, 8)
    assert len(pairs) >= 8
    assert [ours for ours, _ in pairs] == [theirs for _, theirs in pairs]
