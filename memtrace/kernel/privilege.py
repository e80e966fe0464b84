"""Checks for the capabilities that sampling needs, and identifies the user behind sudo."""

import errno
import os
import re
from enum import IntEnum
from pathlib import Path

from memtrace.kernel.perf.perf_event import open_event
from memtrace.model.errors import NotPrivileged
from memtrace.model.perf.attr import SW_DUMMY, TYPE_SOFTWARE, Attr, Flag

_PARANOID = Path("/proc/sys/kernel/perf_event_paranoid")
_STRICTEST_UPSTREAM = 2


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
    """Whether the capability is in this process's effective set."""
    (effective,) = re.findall(rb"^CapEff:\s*(\w+)", Path("/proc/self/status").read_bytes(), re.M)
    return bool(int(effective, 16) >> capability & 1)


def _refuses_every_event() -> bool:
    """Whether the kernel denies even a dummy user-mode event on this thread."""
    harmless = Attr(TYPE_SOFTWARE, config=SW_DUMMY, flags=Flag.DISABLED | Flag.EXCLUDE_KERNEL)
    try:
        os.close(open_event(harmless, tid=0))
    except OSError as error:
        return error.errno == errno.EACCES
    return False


def require_sampling() -> None:
    """Raise NotPrivileged unless this process may load BPF programs and open perf events."""
    if has(Capability.SYS_ADMIN):
        return
    # Debian's paranoid level 3 and Ubuntu's 4 ignore CAP_PERFMON. Other kernels treat them as 2.
    if _refuses_every_event() and (level := int(_PARANOID.read_text())) > _STRICTEST_UPSTREAM:
        raise NotPrivileged(
            f"sampling needs root or CAP_SYS_ADMIN while kernel.perf_event_paranoid is {level} "
            f"(after `sysctl kernel.perf_event_paranoid={_STRICTEST_UPSTREAM}`, CAP_BPF and "
            "CAP_PERFMON are enough)"
        )
    if not (has(Capability.BPF) and has(Capability.PERFMON)):
        raise NotPrivileged


def sudo_user() -> tuple[int, int] | None:
    """The uid and gid of the user who ran memtrace through sudo, or None."""
    uid, gid = os.environ.get("SUDO_UID", ""), os.environ.get("SUDO_GID", "")
    return (int(uid), int(gid)) if os.geteuid() == 0 and uid.isdigit() and gid.isdigit() else None
