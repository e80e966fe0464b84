"""Resolving an output path without following other users' symbolic links.

memtrace writes as root, often in directories where other users can plant a link to a system file.
The path is therefore resolved one component at a time through directory descriptors, so it cannot
be changed between the check and the write.
"""

import errno
import os
import stat
from dataclasses import dataclass

from memtrace.model.errors import MemtraceError

_MAX_SYMLINKS = 40  # the kernel's own limit
_DIRECTORY = os.O_PATH | os.O_DIRECTORY


class UntrustedSymlink(MemtraceError):
    """The path goes through another user's link into a directory that this user does not own."""


@dataclass
class DirectoryEntry:
    """A name in an open directory. No file needs to have the name yet."""

    directory: int
    name: str

    def lstat(self, suffix: str = "") -> os.stat_result | None:
        """The status of the name plus `suffix`, or None if it does not exist."""
        try:
            return os.lstat(self.name + suffix, dir_fd=self.directory)
        except FileNotFoundError:
            return None

    def open(self, flags: int, mode: int = 0) -> int:
        """Open the file. This fails if it has been replaced by a symbolic link."""
        return os.open(self.name, flags | os.O_NOFOLLOW, mode, dir_fd=self.directory)

    def rename(self, old: str, new: str) -> None:
        """Rename a file within the directory."""
        os.replace(old, new, src_dir_fd=self.directory, dst_dir_fd=self.directory)

    @property
    def is_in_proc(self) -> bool:
        """Whether it is in /proc, whose magic links to open files only the kernel can follow."""
        device = os.fstat(self.directory).st_dev
        return os.path.ismount("/proc") and device == os.stat("/proc").st_dev

    def enter(self, name: str, flags: int = 0) -> None:
        """Change to another directory."""
        inner = os.open(name, _DIRECTORY | flags, dir_fd=self.directory)
        os.close(self.directory)
        self.directory = inner

    def close(self) -> None:
        """Close the directory."""
        os.close(self.directory)


def _read_link(entry: DirectoryEntry) -> tuple[str, int]:
    """Return a link's target and owner, read through one descriptor to rule out a swap."""
    link = entry.open(os.O_PATH)
    try:
        return os.readlink("", dir_fd=link), os.fstat(link).st_uid
    finally:
        os.close(link)


def _checks_link_owner(entry: DirectoryEntry) -> bool:
    """Root checks every link. Others check those in directories like /tmp, as the kernel does."""
    shared = stat.S_ISVTX | stat.S_IWOTH
    return os.geteuid() == 0 or os.fstat(entry.directory).st_mode & shared == shared


def _walk(entry: DirectoryEntry, path: str, follows_last: bool) -> set[int]:
    """Move `entry` along `path`, and return the owners of the checked links that were followed."""
    owners = set()
    components, links = path.split("/")[::-1], 0
    while components:
        entry.name = components.pop() or "."
        status = entry.lstat()
        is_link = status is not None and stat.S_ISLNK(status.st_mode)
        if is_link and not entry.is_in_proc and (components or follows_last):
            links += 1
            if links > _MAX_SYMLINKS:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
            target, owner = _read_link(entry)
            if _checks_link_owner(entry):
                owners.add(owner)
            components += target.split("/")[::-1]
            if target.startswith("/"):
                entry.enter("/")
        elif components:
            entry.enter(entry.name, 0 if entry.is_in_proc else os.O_NOFOLLOW)
    return owners


def resolve_path(path: str, sudo_uid: int | None, follows_last: bool = True) -> DirectoryEntry:
    """Resolve `path`, trusting the links of root, of our own user and of the user who ran sudo.

    Any other user's link may only lead into a directory of their own, where they could write
    anyway. `follows_last` says whether a link in the last component is followed.
    """
    entry = DirectoryEntry(os.open("/" if path.startswith("/") else ".", _DIRECTORY), "")
    try:
        untrusted = _walk(entry, path, follows_last) - {0, os.geteuid(), sudo_uid}
        if not entry.is_in_proc:
            untrusted.discard(os.fstat(entry.directory).st_uid)
        if untrusted:
            raise UntrustedSymlink(
                f"cannot write {path}: it goes through a symbolic link of user {min(untrusted)} "
                "to a folder that is not theirs; give the real path if you mean it"
            )
    except BaseException:
        entry.close()
        raise
    return entry
