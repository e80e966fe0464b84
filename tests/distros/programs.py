"""Every kind of BPF program that memtrace can generate compiles and loads with this bcc.

Options combine without end, so these commands are a covering set. The last tests check that each
program in bpf/ was loaded, and that each constant that switches C code on or off was seen both
ways. When one fails, add a case. Name this file to pytest to run it without a chroot.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import memtrace
from memtrace.model.fields import FIELDS
from tests.support import sysfs
from tests.support.harness import running

# Each source's options, and the sysfs that it needs. Software events stand in for the PMUs.
SOURCES = {
    "timer": ("-e timer", None),
    "faults": ("-e faults", None),
    "watchpoint": ("-e mem:0x1000,mem:0x2000:w", None),
    "pebs": ("-e hardware", "pretend_stores"),
    "power": ("-e hardware", "pretend_power"),
    "ibs-user": ("-e hardware -t load --ldlat 50 --all-user", "pretend_ibs"),
    "ibs-kernel": ("-e hardware --all-kernel", "pretend_ibs"),
}
# The timer refuses to count by weight, which is not a latency there.
KEYS = [name for name in FIELDS if FIELDS[name].title and name != "local_weight"]
OF_ANY_TARGET = [name for name in KEYS if not name.startswith("alloc_")]
FILTER = "uid>=0,gid>=0,id>0,time>0,period>0,page_size==4K||remote==yes||node>0,cgroup!=/"
JOBS = {
    "least": "hist --by cpu",
    "most": f"hist -W --by {','.join(OF_ANY_TARGET)} --filter {FILTER}",
    "all": f"hist -W --by {','.join(KEYS)} --filter {FILTER}",
    "sizes": "hist --by alloc_size --allocations=1K",
    "lines": "hist --by app_line,member",
    "memtop": "top -b",
    "latency": "hist --by weight --filter txn>0||mem_lvl==l3||mem_snoop==hitm,weight>30",
    "emit": "record -o {folder}/perf.data -g --phys-data --data-page-size --code-page-size",
}
# Whatever samples more than our own sleeper does so in a pid namespace of its own.
TARGETS = {
    "command": "-- true",
    "runtimes": "-- true python3 java",  # Naming a runtime loads its program.
    "pid": "-p {pid} -- true",
    "tid": "--tid {pid} -- true",
    "namespace-command": "-- true",
    "namespace-comm": "--comm no-such-name,nor-this -- true",
    "namespace-cgroup": "--cgroup / -- true",
    "namespace-cpu": "-C 0 -- true",
    "namespace-system": "-a -- true",
}
# A source, a job, a target, and perhaps "old-kernel".
CASES = [
    "timer all pid",
    "timer most namespace-cgroup",
    "timer least command",
    "timer memtop namespace-system",
    "timer emit namespace-system",
    "timer most runtimes",
    "faults lines runtimes",
    "faults all pid",
    "faults sizes command",
    "faults all command old-kernel",
    "faults most namespace-comm old-kernel",
    "faults least namespace-cpu",
    "faults emit namespace-command",
    "watchpoint most tid",
    "watchpoint emit command",
    "pebs all pid",
    "pebs latency command",
    "pebs emit pid old-kernel",
    "power most namespace-command",
    "ibs-user most namespace-comm",
    "ibs-kernel emit tid",
]
C_FILES = "".join(file.read_text() for file in Path(memtrace.__file__).parent.glob("bpf/*.c"))
# A name in capitals that is tested for truth, and not compared or computed with.
_SWITCH = re.compile(r"(?:if \(|!|&& |\|\|\s+| = |return )\(*([A-Z]{2,}\w*)(?=\)| &&| \|\|| \?)")


@pytest.fixture(scope="module")
def loaded():
    """For each case that has run, the C that it compiled and the functions that it loaded."""
    return {}


@pytest.mark.parametrize("case", CASES)
def test_it_loads(case, loaded, tmp_path, monkeypatch):
    source, job, target, *kernel = case.split()
    options, machine = SOURCES[source]
    if machine:
        monkeypatch.setenv("SYSFS_PATH", str(sysfs.build(tmp_path, machine)))
    namespace = ["unshare", "--pid", "--fork", "--mount-proc"] if "namespace" in target else []
    pretend = [sys.executable, "-m", "tests.distros.pretend", tmp_path / "log", *kernel]
    # The timer has another program for a target that may not use every CPU.
    with running("taskset", "-c", min(os.sched_getaffinity(0)), "sleep", 600) as sleeper:
        line = f"{JOBS[job]} {options} --map-entries 4096 {TARGETS[target]}"
        arguments = line.format(pid=sleeper.pid, folder=tmp_path).split()
        done = subprocess.run([*namespace, *pretend, *arguments], capture_output=True, text=True)
    assert (done.returncode, "Warning" in done.stderr) == (0, False), done.stderr
    assert "lines and classes are N/A" not in done.stderr
    loaded[case] = json.loads((tmp_path / "log").read_text())
    assert loaded[case]["functions"]


def test_the_cases_load_every_program(loaded):
    assert set(loaded) == set(CASES), "this needs all the cases before it"
    programs = set(re.findall(r"^int (\w+)\(", C_FILES, re.M))
    assert len(programs) > 4
    assert not programs.difference(*(each["functions"] for each in loaded.values()))


def test_the_cases_turn_every_switch_on_and_off(loaded):
    assert set(loaded) == set(CASES), "this needs all the cases before it"
    settings = {}
    for each in loaded.values():
        for name, value in re.findall(r"^#define (\w+) (\d+)$", "\n".join(each["texts"]), re.M):
            settings.setdefault(name, set()).add(value != "0")
    switches = {name: settings[name] for name in _SWITCH.findall(C_FILES) if name in settings}
    del switches["FILTER"]  # which is an expression, and a number only when it keeps everything
    assert len(switches) > 20
    assert not {name: seen for name, seen in switches.items() if seen != {False, True}}
