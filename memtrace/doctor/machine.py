"""Checks of the machine: the requirements for sampling, and settings that affect the results."""

import platform
import re
from collections.abc import Iterator
from pathlib import Path

from memtrace.doctor.check import Check, CheckStatus
from memtrace.kernel import privilege
from memtrace.kernel.bpf import btf
from memtrace.kernel.bpf.bcc import load_bcc
from memtrace.kernel.privilege import Capability
from memtrace.kernel.proc import cgroups, tasks
from memtrace.kernel.topology import online_cpus, read_topology
from memtrace.model.errors import MemtraceError
from memtrace.sources.hardware import DEFAULT_FREQ

# What does not work without each optional capability.
_WITHOUT_CAPABILITY = {
    Capability.SYS_ADMIN: "no page walk, which the timer's page sizes and physical addresses need",
    Capability.SYS_PTRACE: "no names for other users' processes",
    Capability.SYSLOG: "no kernel symbols",
    Capability.IPC_LOCK: "rings no larger than `ulimit -l` allows",
}


def _read(path: str) -> str:
    """The text of a file in /proc or /sys, or "" if it is absent or unreadable."""
    try:
        return Path(path).read_text()
    except OSError:
        return ""


def _selected_option(path: str) -> str:
    """The selected option in a sysfs file such as "always [madvise] never"."""
    return "".join(re.findall(r"\[(\w+)\]", _read(path)))


def _check_privilege() -> Check:
    try:
        privilege.require_sampling()
    except MemtraceError as error:
        return Check(CheckStatus.NO, "privilege", f"{error}; run: sudo memtrace doctor")
    losses = [
        f"no CAP_{c.name}: {loss}"
        for c, loss in _WITHOUT_CAPABILITY.items()
        if not privilege.has(c)
    ]
    if losses:
        return Check(CheckStatus.NOTE, "privilege", "; ".join(losses) + "; sudo gives them all")
    return Check(CheckStatus.OK, "privilege", "every capability that memtrace can use")


def _check_bcc() -> Check:
    try:
        bcc = load_bcc()
    except MemtraceError as error:
        return Check(CheckStatus.NO, "bcc", str(error))
    return Check(CheckStatus.OK, "bcc", f"{bcc.__version__} in {Path(bcc.__file__).parent}")


def _has_atomics() -> bool:
    """Whether BPF has atomic instructions.

    BTF does not describe instructions, so this looks for a member that was also added in 5.12.
    """
    return "misses" in btf.kernel_btf().members("bpf_prog_stats")


def _check_kernel() -> Check:
    name = f"Linux {platform.release()} on {platform.machine()}"
    if _selected_option("/sys/kernel/security/lockdown") == "confidentiality":
        fix = "boot with lockdown=integrity"
        return Check(CheckStatus.NO, "kernel", f"lockdown bars BPF from kernel memory; {fix}")
    try:
        if not _has_atomics():
            text = f"{name} lacks BPF's atomic instructions; boot 5.12 or later"
            return Check(CheckStatus.NO, "kernel", text)
    except MemtraceError as error:
        return Check(CheckStatus.NO, "kernel", str(error))
    return Check(CheckStatus.OK, "kernel", f"{name}, with BTF")


def _check_namespace() -> Iterator[Check]:
    try:
        if tasks.pid_namespace():
            yield Check(
                CheckStatus.NOTE, "namespace", "the whole system is this pid namespace only"
            )
    except MemtraceError as error:
        yield Check(CheckStatus.NO, "namespace", str(error))


def requirements() -> list[Check]:
    """Check the prerequisites. Nothing can be sampled if any result is NO."""
    return [_check_privilege(), _check_bcc(), _check_kernel(), *_check_namespace()]


def settings() -> Iterator[Check]:
    """Report the properties and settings of this machine that affect how to read a profile."""
    nodes = len({*read_topology().cpu_nodes.values()})
    summary = f"{len(online_cpus())} CPUs on {nodes} NUMA node{'s' if nodes > 1 else ''}"
    if re.search(r"^flags\b.* hypervisor\b", _read("/proc/cpuinfo"), re.M):
        text = f"{summary}; a virtual machine, so physical addresses are the guest's"
        yield Check(CheckStatus.NOTE, "machine", text)
    else:
        yield Check(CheckStatus.OK, "machine", summary)
    if _selected_option("/sys/kernel/mm/transparent_hugepage/enabled") in ("never", ""):
        text = "transparent ones are off; see /sys/kernel/mm/transparent_hugepage/enabled"
        yield Check(CheckStatus.NOTE, "huge pages", text)
    if not cgroups.mount_point():
        text = "--cgroup and the cgroup key need v2: mount -t cgroup2 none /sys/fs/cgroup"
        yield Check(CheckStatus.NOTE, "cgroups", text)
    if _read("/proc/sys/kernel/kptr_restrict").strip() == "2":
        text = "the kernel's are hidden even from root; sysctl kernel.kptr_restrict=1"
        yield Check(CheckStatus.NOTE, "symbols", text)
    if (rate := int(_read("/proc/sys/kernel/perf_event_max_sample_rate") or 0)) < DEFAULT_FREQ:
        text = f"at most {rate} Hz; sysctl kernel.perf_event_max_sample_rate=100000"
        yield Check(CheckStatus.NOTE, "sample rate", text)
