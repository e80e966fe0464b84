"""Stand-ins for the sysfs of machines that have a PMU, for SYSFS_PATH."""

from pathlib import Path

INTEL_FORMAT = {
    "event": "config:0-7",
    "umask": "config:8-15",
    "edge": "config:18",
    "pc": "config:19",
    "inv": "config:23",
    "cmask": "config:24-31",
    "ldlat": "config1:0-15",
    "offcore_rsp": "config1:0-63",
}
LOADS = "event=0xcd,umask=0x1,ldlat=3"
GOLDEN_COVE = {
    "mem-loads": LOADS,
    "mem-stores": "event=0xcd,umask=0x2",
    "mem-loads-aux": "event=0x03,umask=0x82",
}
GRACEMONT = {"mem-loads": "event=0xd0,umask=0x5,ldlat=3", "mem-stores": "event=0xd0,umask=0x6"}
FAULTS_AS_ACCESSES = {"mem-loads": "event=5,ldlat=3", "mem-stores": "event=6"}
AMD_CORE = {
    "type": 4,
    "format": {"event": "config:0-7,32-35", "umask": "config:8-15"},
    "caps": {"max_precise": 0},
}


def intel(name, events, max_precise=3, **more):
    caps = {"max_precise": max_precise, "pmu_name": name}
    return {"type": 4, "format": INTEL_FORMAT, "events": events, "caps": caps} | more


def power(name, loads, stores):
    events = {"mem-loads": f"event={loads:#x}", "mem-stores": f"event={stores:#x}"}
    formats = {"event": "config:0-49"}
    return {"type": 4, "format": formats, "events": events, "caps": {"pmu_name": name}}


# The hybrid's CPUs are 0 and 1, so that perf finds them on the machine that runs the tests.
MACHINES = {
    "nehalem": {"cpu": intel("nehalem", {"mem-loads": "event=0x0b,umask=0x10,ldlat=3"}, 2)},
    "skylake": {
        "cpu": intel("skylake", {"mem-loads": LOADS, "mem-stores": "event=0xd0,umask=0x82"})
    },
    "sapphire_rapids": {"cpu": intel("sapphire_rapids", GOLDEN_COVE)},
    "granite_rapids": {
        "cpu": intel("granite_rapids", {"mem-loads": LOADS, "mem-stores": "event=0xcd,umask=0x2"})
    },
    "hybrid": {
        "cpu_core": intel("alderlake_hybrid", GOLDEN_COVE, cpus="0"),
        "cpu_atom": intel("alderlake_hybrid", GRACEMONT, cpus="1", type=8),
    },
    "hybrid_without_pebs": {
        "cpu_core": intel("alderlake_hybrid", GOLDEN_COVE, 0, cpus="0"),
        "cpu_atom": intel("alderlake_hybrid", GRACEMONT, 0, cpus="1", type=8),
    },
    "zen3": {"cpu": AMD_CORE, "ibs_op": {"type": 11, "format": {"cnt_ctl": "config:19"}}},
    "zen5": {
        "cpu": AMD_CORE,
        "ibs_op": {
            "type": 11,
            "format": {"cnt_ctl": "config:19", "l3missonly": "config:16", "ldlat": "config1:0-11"},
        },
    },
    "power9": {"cpu": power("POWER9", 0x34340401E0, 0x343C0401E0)},
    "power10": {"cpu": power("POWER10", 0x35340401E0, 0x353C0401E0)},
    "amd_guest": {"cpu": AMD_CORE},
    "spe": {"armv8_pmuv3_0": {"type": 8, "cpus": "0-1"}, "arm_spe_0": {"type": 9}},
    "no_pmu": {},
    # Its loads are minor faults, so that any kernel runs the hardware source's code.
    "pretend_pebs": {"cpu": intel("skylake", {"mem-loads": "event=5,ldlat=3"}, type=1)},
    # Likewise, with major faults for stores.
    "pretend_stores": {"cpu": intel("granite_rapids", FAULTS_AS_ACCESSES, type=1)},
    "pretend_power": {"cpu": power("POWER10", 5, 6) | {"type": 1}},
    # Its samples are those of the cpu-clock event.
    "pretend_ibs": {"cpu": AMD_CORE, "ibs_op": {"type": 1, "format": {"cnt_ctl": "config:19"}}},
}


def _write(path, content):
    if isinstance(content, dict):
        path.mkdir(parents=True, exist_ok=True)
        for name, inner in content.items():
            _write(path / name, inner)
    else:
        path.write_text(f"{content}\n")


def build(folder, machine):
    """Write the tree of one of MACHINES under `folder`, and return its root."""
    root = folder / f"sys-{machine}"
    pmus = {"software": {"type": 1}} | MACHINES[machine]
    _write(root / "devices", pmus)
    (root / "devices/system").symlink_to("/sys/devices/system")
    (root / "bus/event_source/devices").mkdir(parents=True)
    for name in pmus:
        (root / "bus/event_source/devices" / name).symlink_to(Path("../../../devices", name))
    return root


def hiding(folder):
    """The start of a command line for which `folder` is empty."""
    return ("unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', folder)
