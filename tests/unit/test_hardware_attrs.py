"""The hardware source's attrs, against those that perf mem builds from the same sysfs."""

import os
import re
import subprocess

import pytest

from memtrace.kernel.bpf import features
from memtrace.model.perf.attr import Flag, Sample
from memtrace.model.sources import SOURCES
from memtrace.sources import hardware
from memtrace.sources.plan import Sampling
from tests.support import sysfs
from tests.support.harness import workload

MACHINES = ("skylake", "sapphire_rapids", "hybrid", "zen3")
DEFAULT = frozenset({"addr", "data_src", "local_weight"})
# BPF reads these by itself, and they cost time in every sample that the kernel prepares.
OWN_READING = {"IP", "TID", "TIME", "ID", "IDENTIFIER", "PERIOD", "CPU"}
FLAGS = {"freq", "exclude_user", "exclude_kernel"}
# On a hybrid CPU, newer perf tries out an event on itself for each kind of core. 7.2 does that in
# the middle of printing another attr.
TRIAL = re.compile(r"-+\nperf_event_attr:\n(?:  .*\n)*-+\nsys_perf_event_open: pid 0 +cpu -1 .*\n")


def perf_attrs(tmp_path, vendor, command):
    """What `perf ... -vv` says of each event that it opens, by type and config."""
    shim = workload("any_event", "-shared", "-fPIC")
    done = subprocess.run(
        ["perf", *command, "-vv", "--no-bpf-event", "-N", "-o", tmp_path / "perf.data", "true"],
        env=os.environ | {"LD_PRELOAD": str(shim), "CPU_VENDOR": vendor},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    attrs = {}
    for block in TRIAL.sub("", done.stderr).split("perf_event_attr:\n")[1:]:
        attr = dict(re.findall(r"^  (?:\{.*, )?(\w+)(?: \})? +(\S+)", block, re.M))
        opens = re.findall(r"cpu (\d+) +group_fd (-?\d+)", block)
        attr["cpus"] = {int(cpu) for cpu, _ in opens}
        attr["grouped"] = any(leader != "-1" for _, leader in opens)
        key = int(attr.get("type", "0")), int(attr.get("config", "0"), 0)
        if key != (1, 9):  # perf's dummy event, for mmap records
            attrs[key] = attr
    return attrs


def assert_alike(plan, theirs, ldlat_slip):
    ours = {(probe.attr.type, probe.attr.config): probe for probe in plan.triggers}
    leaders = {(p.leader.type, p.leader.config) for p in plan.triggers if p.leader}
    assert {*ours} | leaders == {*theirs}
    for key, probe in ours.items():
        attr, perf = probe.attr, theirs[key]
        assert attr.sample_period == int(perf["sample_freq"])
        bits = {bit.name for bit in Sample if attr.sample_type & bit}
        assert bits == {*perf["sample_type"].split("|")} - OWN_READING
        assert attr.config2 == int(perf.get("config2", "0"), 0)
        assert bool(probe.leader) == perf["grouped"]
        assert probe.cpus in (None, perf["cpus"])
        assert {name for name in FLAGS if attr.flags & Flag[name.upper()]} == FLAGS & {*perf}
        # The differences that are meant:
        assert attr.precise_ip == min(int(perf.get("precise_ip", "0")), 2)
        assert int(perf.get("config1", "0"), 0) in (attr.config1, attr.config1 | ldlat_slip)
        assert (attr.wakeup_events, attr.flags & Flag.WATERMARK) == (1, 0)


@pytest.fixture
def use(tmp_path, monkeypatch):
    monkeypatch.setattr(features, "flags_sample_fields", lambda: True)

    def use_machine(machine):
        monkeypatch.setenv("SYSFS_PATH", str(sysfs.build(tmp_path, machine)))
        return "AuthenticAMD" if machine.startswith("zen") else "GenuineIntel"

    return use_machine


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize(
    ("options", "sampling", "more"),
    [
        ("record", Sampling(), set()),
        ("--phys-data --data-page-size record", Sampling(), {"phys_addr", "page_size"}),
        ("record -c 4096 --code-page-size", Sampling(period=4096), {"code_page_size"}),
        ("record -F 999", Sampling(freq=999), set()),
    ],
    ids=["default", "pages", "period", "freq"],
)
def test_attrs_are_perf_mems(tmp_path, use, machine, options, sampling, more):
    theirs = perf_attrs(tmp_path, use(machine), ["mem", *options.split()])
    plan = hardware.plan(SOURCES["hardware"], sampling, DEFAULT | more)
    assert_alike(plan, theirs, ldlat_slip=3)  # perf ORs the threshold with the alias's own 3
    assert max(probe.attr.config1 for probe in plan.triggers) == (0 if machine == "zen3" else 30)


@pytest.mark.parametrize("machine", MACHINES[:3])
@pytest.mark.parametrize(
    ("options", "sampling", "wanted"),
    [
        ("-t load record --ldlat 3", Sampling(ops=frozenset({"load"}), ldlat=3), DEFAULT),
        ("-t store record", Sampling(ops=frozenset({"store"})), DEFAULT - {"local_weight"}),
        ("record --ldlat 67 --all-user", Sampling(ldlat=67, kernel=False), DEFAULT),
        ("record --ldlat 3 --all-kernel", Sampling(ldlat=3, user=False), DEFAULT),
    ],
    ids=["loads", "stores", "user", "kernel"],
)
def test_intel_options_are_perf_mems(tmp_path, use, machine, options, sampling, wanted):
    theirs = perf_attrs(tmp_path, use(machine), ["mem", *options.split()])
    assert_alike(hardware.plan(SOURCES["hardware"], sampling, wanted), theirs, ldlat_slip=0)


@pytest.mark.parametrize(
    ("machine", "event"),
    [
        ("skylake", "cpu/mem-loads,ldlat=127/P,cpu/mem-stores/pp"),
        ("skylake", "cpu/event=0xd1,umask=0x20,cmask=2,inv,period=10007/upp"),
        ("skylake", "cpu/config=0x1cd,config1=64,freq=123,name=slow/kp"),
        ("sapphire_rapids", "{cpu/mem-loads-aux/,cpu/mem-loads,ldlat=31/}:P"),
        ("zen5", "ibs_op/cnt_ctl=1,l3missonly,ldlat=256/"),
    ],
)
def test_spelling_means_what_it_does_to_perf(tmp_path, use, machine, event):
    theirs = perf_attrs(tmp_path, use(machine), ["record", "-d", "-W", "-e", event])
    assert_alike(hardware.plan(SOURCES["hardware"], Sampling(event), DEFAULT), theirs, ldlat_slip=0)
