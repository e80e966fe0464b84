"""Names in recordings: builds that share a path, the build-id cache, and perf's other forms."""

import contextlib
import os
import pwd
import re
import shlex
import shutil
import stat
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest

from memtrace.capture.sideband.execs import ExecEvents, ExecWatcher
from memtrace.clock import kernel_time
from memtrace.kernel.proc import cgroups
from memtrace.model.perf.records import PROT_EXEC
from memtrace.model.samples import NA
from memtrace.model.text import LABELS
from memtrace.process import procfs
from memtrace.symbolize.symbolizer import Symbolizer
from tests.support.faults import IN_REGION
from tests.support.harness import memtrace, memtrace_json, running, samples_by, workload
from tests.support.perf import script_lines
from tests.support.symbol_names import FAULTS, PERF_RECORD, WAYS, at_home, read_names, sampled

NOBODY = pwd.getpwnam("nobody")
NO_ID = "-Wl,--build-id=none"
REPLACEMENTS = {
    "renamed": "mv new work",
    "in-place": "cp new work",
    "again": "rm work; cp new work",
}


def output_of(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("way", WAYS)
def test_two_builds_with_one_path(tmp_path, way):
    """The old build's samples may have no name, but never the new one's."""
    cases = {name: (step, ()) for name, step in REPLACEMENTS.items()}
    cases["no-id"] = ("mv new work", (NO_ID,))
    script = ""
    for name, (step, flags) in cases.items():
        (folder := tmp_path / name).mkdir()
        for build, file in (("old", "work"), ("new", "new")):
            shutil.copy(workload("linked", f"-DTOUCH={build}_touch", *flags), folder / file)
        for build in ("old", "new"):
            (folder / f"{name}-{build}").symlink_to("work")
        script += f"(cd {name}; ./{name}-old; sleep 0.2; {step}; ./{name}-new; sleep 0.2) & "
    names = sampled(way, tmp_path, script + "wait")
    for name in cases:
        assert names.count(f"{name}-new", "sym") == {"new_touch": 17}, name
        old = names.count(f"{name}-old", "sym")
        assert old in ({"old_touch": 17}, {None: 17}), name
        assert way != "perf record" or "replaced while it was recorded" in names.said


def test_both_builds_keep_their_names_in_our_recording(tmp_path):
    for build, file in (("old", "work"), ("new", "new")):
        shutil.copy(workload("linked", f"-DTOUCH={build}_touch"), tmp_path / file)
    script = "sleep 1 | ./work; mv new work; sleep 1 | ./work; rm work"
    assert sampled("memtrace record", tmp_path, script).count("work", "sym") == {
        "old_touch": 17,
        "new_touch": 17,
    }


def test_a_build_that_came_after_the_last_run(tmp_path):
    for build, file in (("old", "work"), ("new", "new")):
        shutil.copy(workload("linked", f"-DTOUCH={build}_touch"), tmp_path / file)
    names = sampled("perf record", tmp_path, "./work; mv new work")
    assert names.count("work", "sym") == {None: 17}


def test_a_container_that_has_gone(tmp_path):
    """Its programs, debug file and perf map were on file systems that ended with it."""
    program = workload("linked")
    output_of("objcopy", "--only-keep-debug", program, tmp_path / "bare.debug")
    output_of("objcopy", "-S", "--add-gnu-debuglink=bare.debug", program, "bare", cwd=tmp_path)
    shutil.copy(workload("linked", "-DTOUCH=plain_touch"), tmp_path / "plain")
    shutil.copy(workload("linked", "-DTOUCH=no_id_touch", NO_ID), tmp_path / "no-id")
    shutil.copy(workload("compiler"), tmp_path / "compiler")
    (tmp_path / "inside").write_text(r"""
        mount -t tmpfs none /mnt; mv bare bare.debug plain no-id compiler /mnt; cd /mnt
        mount -t tmpfs none /tmp
        for program in bare plain no-id; do sleep 1.5 | ./$program & done
        sleep 1.5 | ./compiler jitted anon go run 7 line '%lx 100 add' 0; wait""")
    names = sampled("memtrace record", tmp_path, "unshare --mount --pid --fork sh -e inside")
    assert not Path("/mnt/plain").exists()
    assert names.count("bare", "sym", "dso") == {("touch_region", "/mnt/bare"): 17}
    assert names.count("plain", "sym") == {"plain_touch": 17}
    assert names.count("no-id", "sym") == {"no_id_touch": 17}
    assert names.count("jitted", "sym") == {"add": 7}
    assert names.count("plain", "data_sym", in_region=False)["zeroed"] == 13
    script = ("perf", "script", "-i", "perf.data", "-F", "ip,sym")
    assert output_of(*script, **at_home(tmp_path)).count("plain_touch") == 17


@pytest.mark.parametrize("end", ["the namespace ends", "the program is deleted"])
def test_what_is_gone_before_its_mappings_are_read(tmp_path, end):
    shutil.copy(workload("compiler"), tmp_path / "work")
    steps = "brief anon line '%lx 100 add' 0 go"
    script = f"exec ./work {steps}"
    if end == "the namespace ends":
        mounts = "mount -t tmpfs none /mnt; cp work /mnt; cd /mnt; mount -t tmpfs none /tmp"
        script = shlex.join(("exec", "unshare", "--mount", "sh", "-ec", f"{mounts}; {script}"))
    symbolizer = Symbolizer(["sym"])
    with running("sh", "-c", f"echo; read line; {script}", cwd=tmp_path) as process:
        process.stdout.readline()
        events = ExecEvents(process.pid, lambda pid: True)
        with contextlib.closing(ExecWatcher(events, symbolizer.exec_snapshots)):
            print(file=process.stdin, flush=True)
            assert process.stdout.readline() == "ready\n"
            program, deadline = os.stat(f"/proc/{process.pid}/exe"), time.monotonic() + 30
            while not any(
                it.program and os.path.samestat(it.program.status, program)
                for it in symbolizer.exec_snapshots.all()
            ):
                assert time.monotonic() < deadline
                time.sleep(0.01)
            mappings = [it for it in procfs.mappings(process.pid) if it.prot & PROT_EXEC]
            process.communicate("\n")
            (tmp_path / "work").unlink()
            symbolizer.apply_records(mappings)
    (code,) = (it for it in mappings if it.path.endswith("/work"))
    (jitted,) = (it for it in mappings if it.path == "//anon")
    values = np.array([*range(code.start, code.start + code.length), jitted.start], np.uint64)
    times = np.full(len(values), kernel_time(), np.uint64)
    found = symbolizer.addresses(
        process.pid, symbolizer.spaces.image(process.pid, NA), values, times, times
    )
    names = {LABELS[each] for each in found.functions[0].tolist() if each != NA}
    Path(f"/tmp/perf-{process.pid}.map").unlink(missing_ok=True)
    assert {"main", "add"} <= names


def test_perfs_cache_serves_us(tmp_path):
    shutil.copy(workload("linked"), tmp_path / "work")
    output_of(*PERF_RECORD, "./work", **at_home(tmp_path))
    (tmp_path / "work").unlink()
    assert read_names(tmp_path).count("work", "sym") == {"touch_region": 17}


def test_no_cache_when_asked(tmp_path):
    memtrace("record", "-N", *FAULTS, "--", "true", **at_home(tmp_path))
    assert [path.name for path in tmp_path.iterdir()] == ["perf.data"]


def test_under_sudo_the_caller_gets_only_what_they_may_read(tmp_path):
    with tempfile.TemporaryDirectory() as name:
        top = Path(name)
        top.chmod(0o755)
        (home := top / "home").mkdir()
        (top / "closed").mkdir(0o700)
        os.chown(home, NOBODY.pw_uid, NOBODY.pw_gid)
        for path, mode in (("public", 0o755), ("private", 0o700), ("closed/hidden", 0o755)):
            shutil.copy(workload("linked", f"-DTOUCH={Path(path).name}_touch"), top / path)
            (top / path).chmod(mode)
        sudo = {"SUDO_UID": str(NOBODY.pw_uid), "SUDO_GID": str(NOBODY.pw_gid), "HOME": str(home)}
        # With HOME the caller's, as after `sudo -E`, root's cache is in root's own home.
        script = f'mount --bind {tmp_path} ~root; exec "$@"'
        memtrace(
            *(
                "record",
                *FAULTS,
                "--as-root",
                "--",
                "sh",
                "-c",
                "./public; ./private; closed/hidden",
            ),
            before=("unshare", "--mount", "sh", "-ec", script, "sh"),
            **at_home(top) | {"env": at_home(home)["env"] | sudo},
        )
        for cache, uid, kept in (
            (home, NOBODY.pw_uid, {"public"}),
            (tmp_path, 0, {"public", "private", "hidden"}),
        ):
            paths = [path for path in (cache / ".debug").rglob("*") if not path.is_symlink()]
            assert {path.name for path in paths} & {"public", "private", "hidden"} == kept
            modes = {(path.stat().st_uid, stat.S_IMODE(path.stat().st_mode)) for path in paths}
            assert modes == {(uid, 0o700), (uid, 0o600)}


@pytest.mark.parametrize("options", [("--threads",), ("--threads", "-z"), ("--threads=package",)])
def test_a_directory_from_perf_record_threads(tmp_path, options):
    program = workload("linked")
    cpus = sorted(os.sched_getaffinity(0))
    script = "; ".join(f"taskset -c {cpu} {program}" for cpu in (cpus[-1], cpus[0], cpus[-1]))
    output_of(*PERF_RECORD, "-N", *options, "sh", "-c", script, **at_home(tmp_path))
    assert (tmp_path / "perf.data").is_dir()
    assert read_names(tmp_path).count("linked", "sym") == {"touch_region": 51}
    arguments = ("script", "-i", "perf.data", "-F", "pid,tid,time,ip")
    theirs = output_of("perf", *arguments, cwd=tmp_path)
    assert script_lines(memtrace(*arguments, cwd=tmp_path).stdout) == script_lines(theirs)
    arguments = ("hist", "--by", "ip", "-i", tmp_path / "perf.data" / "data")
    assert memtrace_json(*arguments)["accounting"]["counted"] == theirs.count("\n")


def test_script_prints_the_stacks_that_a_file_has(tmp_path):
    program = workload("linked", "-O0", "-fno-omit-frame-pointer")
    memtrace("record", "-g", *IN_REGION, "--", program, **at_home(tmp_path))
    text = memtrace("script", **at_home(tmp_path)).stdout
    assert len(re.findall(r"faults\S*: *\n\t +\w+ touch_region\+.*\n\t +\w+ main\+", text)) == 17
    assert memtrace("script", "-G", **at_home(tmp_path)).stdout.count("\n") == 17


def test_script_names_a_caller_whose_last_instruction_is_the_call(tmp_path):
    (tmp_path / "last.c").write_text("""#include <unistd.h>
        char page[1 << 20];
        _Noreturn void leave(void) { page[1 << 19] = 1; _exit(0); }
        void caller(void) { leave(); }
        int main(void) { caller(); }""")
    output_of("gcc", "-O0", "last.c", "-o", "last", cwd=tmp_path)
    output_of(*PERF_RECORD, "-N", "-g", "./last", **at_home(tmp_path))
    text = memtrace("script", **at_home(tmp_path)).stdout
    assert re.search(r" leave\+.*\n.* caller\+0x9 .*\n.* main\+", text)


@pytest.mark.parametrize("way", ["memtrace", "perf"])
def test_a_cgroup_that_has_gone(tmp_path, way):
    group = cgroups.mount_point() / f"memtrace-gone-{os.getpid()}"
    program = workload("linked")
    if way == "memtrace":  # one that is older than the run has no record of its own
        (group / "below").mkdir(parents=True)
    script = f"""{program}; mkdir -p {group}/below
        sh -c 'echo $$ > {group}/below/cgroup.procs; exec {program}'; rmdir {group}/below {group}"""
    if way == "perf":
        output_of(*PERF_RECORD, "-N", "--all-cgroups", "sh", "-c", script, **at_home(tmp_path))
    else:
        memtrace("record", *FAULTS, "--all-cgroups", "--", "sh", "-c", script, **at_home(tmp_path))
    for spelling in (group, f"{group}/", group.name, f"/{group.name}//below", f"./{group.name}"):
        names = read_names(tmp_path, "--cgroup", spelling)
        assert names.count("linked", "sym") == {"touch_region": 17}, spelling


def test_code_with_no_name_shows_its_file_and_offset(tmp_path):
    program = workload("linked", "-O0", "-fno-omit-frame-pointer")
    output_of("strip", program, "-o", tmp_path / "bare")
    memtrace("record", "-g", *IN_REGION, "--", "./bare", **at_home(tmp_path))
    options = ("hist", "--by", "sym", "-i", "perf.data")
    done = memtrace(*options, "-g", **at_home(tmp_path))
    (offset,) = re.findall(r"^bare\+(0x\w+) +100.00% +17", done.stdout, re.M)
    assert output_of("addr2line", "-fe", program, offset).startswith("touch_region\n")
    assert f"bare+{offset} <- bare+0x" in done.stdout
    assert done.stderr.count("install the debug package, or set DEBUGINFOD_URLS") == 1
    assert samples_by(memtrace_json(*options, **at_home(tmp_path)), "sym") == {None: 17}
    assert f";bare+{offset} 17" in memtrace(*options, "--folded", **at_home(tmp_path)).stdout
    assert f"bare+{offset}" in memtrace("diff", *["perf.data"] * 2, **at_home(tmp_path)).stdout
    assert "bare+" not in memtrace("report", "-U", **at_home(tmp_path)).stdout


def test_a_live_run_says_once_what_would_bring_names(tmp_path):
    for name in ("one", "two", "three"):
        output_of("strip", workload("linked"), "-o", tmp_path / name)
    script = "./one; sleep 0.5; ./two; sleep 0.5; ./three; sleep 0.5"
    for options in ((), ("--interval", 0.2)):
        command = ("hist", "--by", "sym,srcline", *FAULTS, *options, "--", "sh", "-c", script)
        said = memtrace(*command, cwd=tmp_path).stderr
        assert said.count("the symbols were stripped") == said.count("no lines or types") == 1
