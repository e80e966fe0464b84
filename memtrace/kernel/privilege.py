"""Capabilities, resource limits, and the user behind sudo."""

import contextlib
import os
import re
import resource
from enum import IntEnum
from pathlib import Path

from memtrace.model.errors import NotPrivileged


class Capability(IntEnum):
    """The capabilities that memtrace can use."""

    NET_ADMIN = 12
    IPC_LOCK = 14
    SYS_PTRACE = 19
    SYS_ADMIN = 21
    SYSLOG = 34
    PERFMON = 38
    BPF = 39


def has(capability: Capability) -> bool:
    """Whether the capability is in effect."""
    (effective,) = re.findall(rb"^CapEff:\s*(\w+)", Path("/proc/self/status").read_bytes(), re.M)
    return bool(int(effective, 16) >> capability & 1)


def require_sampling() -> None:
    """Raise unless we may load BPF programs and open perf events."""
    if not (has(Capability.SYS_ADMIN) or (has(Capability.BPF) and has(Capability.PERFMON))):
        raise NotPrivileged


def sudo_user() -> tuple[int, int] | None:
    """The uid and gid of whoever ran us through sudo."""
    uid, gid = os.environ.get("SUDO_UID", ""), os.environ.get("SUDO_GID", "")
    return (int(uid), int(gid)) if os.geteuid() == 0 and uid.isdigit() and gid.isdigit() else None


def allow_many_descriptors() -> None:
    """Raise our own limit as far as we may: each thread of a target takes a few."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    for limit in (hard, max(hard, 1 << 20)):  # the second needs CAP_SYS_RESOURCE
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
