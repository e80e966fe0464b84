"""The reader of /proc/PID/smaps: how much of each mapping is resident, and on huge pages.

The kernel walks the process's page tables on every read, so callers should read it rarely.
"""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from memtrace.clock import kernel_time
from memtrace.kernel.proc import glibc_blocks, tasks
from memtrace.model.program.residence import SmapsEntry, SmapsHistory, SmapsSnapshot

_MAX_EXAMINED = 64  # Only this many of a process's largest mappings are searched for malloc chunks.
_ENTRY = re.compile(rb"^(\w+)-(\w+) (\S+) \S+ (\S+) (\d+) *(.*)\n((?:[A-Z].*\n)+)", re.M)
_COUNTER = re.compile(rb"^(\w+): +(\d+) kB$", re.M)
_HUGETLB = (b"Shared_Hugetlb", b"Private_Hugetlb")  # Rss and Pss do not include these.
_RESIDENT, _PROPORTIONAL = (b"Rss", *_HUGETLB), (b"Pss", b"Private_Hugetlb")
_HUGE = (b"AnonHugePages", b"ShmemPmdMapped", b"FilePmdMapped", *_HUGETLB)


def parse_smaps(text: bytes) -> list[SmapsEntry]:
    """Parse every entry, in address order."""
    entries = []
    for start, end, permissions, device, inode, path, details in _ENTRY.findall(text):
        counters = {name: int(size) << 10 for name, size in _COUNTER.findall(details)}
        resident, huge, pss = (
            sum(counters.get(name, 0) for name in names)
            for names in (_RESIDENT, _HUGE, _PROPORTIONAL)
        )
        flags = frozenset(details.partition(b"VmFlags:")[2].decode().split())
        is_anonymous = inode == b"0"
        is_shared = permissions.endswith(b"s") or not (is_anonymous or b"w" in permissions)
        file = (device, inode, path) if is_shared else None
        bounds = int(start, 16), int(end, 16)
        entries.append(SmapsEntry(*bounds, resident, huge, flags, is_anonymous, 0, pss, file))
    return entries


def read_smaps(pid: int) -> list[SmapsEntry]:
    """Read every entry of a process. Raises OSError if it is gone or may not be read."""
    return parse_smaps(Path(tasks.folder(pid), "smaps").read_bytes())


def _worth_examining(entries: Sequence[SmapsEntry]) -> list[SmapsEntry]:
    """The largest of the anonymous mappings that have over 1 MB on small pages."""
    candidates = [e for e in entries if e.is_anonymous and e.resident - e.huge > 1 << 20]
    return sorted(candidates, key=lambda entry: -entry.resident)[:_MAX_EXAMINED]


def _with_malloc_ends(
    proc: Path, entries: list[SmapsEntry], earlier: Sequence[SmapsEntry]
) -> list[SmapsEntry]:
    """Fill in `malloc_end` for the mappings that are worth examining.

    That takes many reads, so a mapping that is unchanged since `earlier` is not searched again.
    """
    known = {(e.start, e.end, e.resident, e.huge): e.malloc_end for e in _worth_examining(earlier)}
    ends = {}
    with (
        contextlib.suppress(OSError),  # This needs ptrace access, and the process may have exited.
        open(proc / "mem", "rb", buffering=0) as memory,
        open(proc / "pagemap", "rb", buffering=0) as pagemap,
    ):
        for entry in _worth_examining(entries):
            if (end := known.get((entry.start, entry.end, entry.resident, entry.huge))) is None:
                end = glibc_blocks.malloc_end(memory.fileno(), pagemap.fileno(), entry)
            ends[entry] = end
    return [replace(e, malloc_end=ends[e]) if e in ends else e for e in entries]


def read(pid: int, earlier: Sequence[SmapsEntry] = ()) -> SmapsSnapshot:
    """Take a snapshot of the mappings that have resident pages. Raises OSError.

    `earlier` has the entries of the process's last snapshot.
    """
    proc = Path(tasks.folder(pid))
    status = (proc / "status").read_bytes()
    thp_disabled = bool(re.search(rb"^VmRSS:.*^THP_enabled:\s0", status, re.M | re.S))
    now = kernel_time()
    entries = [entry for entry in read_smaps(pid) if entry.resident]
    return SmapsSnapshot(now, _with_malloc_ends(proc, entries, earlier), thp_disabled)


def read_into(residence: SmapsHistory, pid: int) -> None:
    """Add a snapshot to the history, unless the process has exited."""
    try:
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            earlier = residence.readings[pid][-1].areas if pid in residence.readings else []
            residence.add(pid, read(pid, earlier))
    except PermissionError:
        residence.obstacle = "reading its smaps needs CAP_SYS_PTRACE"
