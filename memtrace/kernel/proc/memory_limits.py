"""How much more memory a process can take before the machine or one of its cgroups runs short.

`advise --try` checks this first, because collapsing memory into huge pages can enlarge it.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_RESERVE = 0.05  # the share of each limit that is kept free
# By cgroup filesystem type: the files that hold limits, the file that holds the usage, and the
# memory.stat entry for page cache that can be reclaimed at once.
_CGROUP_FILES = {
    "cgroup2": (("memory.max", "memory.high"), "memory.current", "inactive_file"),
    "cgroup": (("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_inactive_file"),
}


class Headroom(NamedTuple):
    """The bytes left under a limit, and a description of that limit for the user."""

    size: int
    where: str


def _field(text: str, name: str) -> int:
    """A number from a file of "name value" lines, such as meminfo, or 0 if it is absent."""
    found = re.search(rf"^{name}:? +(\d+)", text, re.M)
    return int(found[1]) if found else 0


def _memory_cgroups(pid: int, proc: Path) -> Iterator[tuple[str, Path]]:
    """Yield the filesystem type and folder of the process's memory cgroups and their ancestors."""
    paths = {}
    for line in os.fsdecode((proc / str(pid) / "cgroup").read_bytes()).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in os.fsdecode((proc / "self" / "mountinfo").read_bytes()).splitlines():
        mount, _, source = line.partition(" - ")
        (root, mount_point), kind = mount.split()[3:5], source.split()[0]
        if kind in paths and paths[kind].is_relative_to(root):
            relative = paths[kind].relative_to(root)
            yield from ((kind, mount_point / each) for each in (relative, *relative.parents))


def _headrooms(pid: int, proc: Path) -> Iterator[Headroom]:
    meminfo = (proc / "meminfo").read_text()
    available, total = (_field(meminfo, name) << 10 for name in ("MemAvailable", "MemTotal"))
    yield Headroom(available - int(_RESERVE * total), "the machine")
    for kind, folder in _memory_cgroups(pid, proc):
        limits, usage, cache = _CGROUP_FILES[kind]
        for file in (folder / name for name in limits if (folder / name).exists()):
            if (limit := file.read_text().strip()) != "max":
                used = int((folder / usage).read_text())
                used -= _field((folder / "memory.stat").read_text(), cache)
                yield Headroom(int((1 - _RESERVE) * int(limit)) - used, f"the cgroup {folder}")


def headroom_for(pid: int, proc: Path = Path("/proc")) -> Headroom:
    """The headroom under the tightest limit that applies to the process."""
    size, where = min(_headrooms(pid, proc))
    return Headroom(max(size, 0), where)
