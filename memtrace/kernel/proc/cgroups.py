"""The cgroup v2 hierarchy: paths and ids. A cgroup's id is the inode number of its folder."""

import contextlib
import os
from pathlib import Path

from memtrace.model.errors import MemtraceError


def mount_point() -> Path | None:
    """Where the cgroup v2 hierarchy is mounted, or None."""
    mounts = (line.split() for line in os.fsdecode(Path("/proc/mounts").read_bytes()).splitlines())
    return next((Path(mount[1]) for mount in mounts if mount[2:3] == ["cgroup2"]), None)


def relative(name: str) -> str:
    """A cgroup's path within the hierarchy. `name` may include the mount point."""
    path, root = Path("/", name), mount_point()
    return str("/" / path.relative_to(root) if root and path.is_relative_to(root) else path)


def folder(name: str) -> Path:
    """The folder of a cgroup. Raises MemtraceError if there is none."""
    root = mount_point()
    if not root:
        raise MemtraceError("cgroup v2 is not mounted; mount -t cgroup2 none /sys/fs/cgroup")
    path = root / relative(name).lstrip("/")
    if not os.path.isdir(path):
        raise MemtraceError(f"no such cgroup: {path}; /proc/PID/cgroup names a process's")
    return path


def paths_by_id() -> dict[int, str]:
    """The path of every cgroup that exists now, by its id."""
    root, found = mount_point(), {}
    if root:
        for path, _, _ in os.walk(root):
            with contextlib.suppress(FileNotFoundError):
                found[os.stat(path).st_ino] = path.removeprefix(str(root)) or "/"
    return found
