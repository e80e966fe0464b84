"""Reads and writes perf's build-id cache, so that a recording's names outlive its binaries.

The cache is ~/.debug. A copy is stored as PATH/BUILD_ID/elf, and .build-id/xx/yyyy links to that
directory. memtrace writes here as root, and copies other people's files. So a copy is readable only
by the cache's owner, goes only to an owner who could read the original, and is written with that
owner's permissions.
"""

import contextlib
import ctypes
import errno
import os
import pwd
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import PurePath

from memtrace.files.atomic import write_atomically
from memtrace.files.untrusted import File, open_regular

MAX_FILE = 1 << 30  # bytes
MAX_TOTAL = 4 << 30  # bytes, for one recording
_RESERVED_DISK_BYTES = 256 << 20
_INDEX = ".build-id"

# A recording lists a file that has no build id under its path plus this suffix, with a hash. Under
# the plain path, perf would take the hash for a build id and refuse the file for not having it.
BY_CONTENTS = " (contents)"
UNKNOWN_BUILD = bytes(20)

_libc = ctypes.CDLL(None)


def _home_directory(uid: int) -> str | None:
    """Under sudo, HOME may be either root's or the caller's, so its owner is checked."""
    homes = [os.environ.get("HOME", "")]
    with contextlib.suppress(KeyError):
        homes.append(pwd.getpwuid(uid).pw_dir)
    return next((h for h in homes if os.path.isdir(h) and os.stat(h).st_uid == uid), None)


def _configured_directory(perfconfig: File) -> str:
    """Return the setting `buildid.dir`, or ""."""
    import configparser  # Few users have a .perfconfig.

    settings = configparser.ConfigParser(
        strict=False, interpolation=None, allow_no_value=True, inline_comment_prefixes="#;"
    )
    with contextlib.suppress(configparser.Error, AttributeError):
        settings.read_file(map(str.strip, os.fsdecode(perfconfig.read(0, 1 << 16)).splitlines()))
    return (settings.get("buildid", "dir", fallback="") or "").strip('"')


def _cache_directory(home: str) -> str:
    perfconfig = open_regular(".perfconfig", home)
    return os.path.join(home, (perfconfig and _configured_directory(perfconfig)) or ".debug")


class BuildIdCache:
    """One user's build-id cache."""

    def __init__(self, directory: str, uid: int, gid: int) -> None:
        self.directory, self._uid, self._gid = directory, uid, gid
        self._budget = MAX_TOTAL

    @contextlib.contextmanager
    def _as_owner(self) -> Iterator[None]:
        """Make the kernel check this thread's file accesses against the owner's permissions."""
        gid, uid = _libc.setfsgid(self._gid), _libc.setfsuid(self._uid)
        try:
            if _libc.setfsuid(self._uid) != self._uid:
                raise PermissionError(errno.EPERM, "cannot act as its owner")
            yield
        finally:
            _libc.setfsuid(uid)
            _libc.setfsgid(gid)

    def find(self, build_id: bytes, kind: str) -> File | None:
        """Open a build's "elf", "debug", "vdso" or "jit" entry. The caller must verify it."""
        # Old perf pads a short build id with zeros.
        for digits in dict.fromkeys([build_id.hex(), build_id.hex().removesuffix("00" * 4)]):
            entry = f"{_INDEX}/{digits[:2]}/{digits[2:]}"
            # Before perf 4.8, the link led to the binary itself.
            for path in (f"{entry}/{kind}", entry) if kind == "elf" else (f"{entry}/{kind}",):
                if file := open_regular(path, self.directory):
                    return file
        return None

    def may_hold(self, private_to: frozenset[int]) -> bool:
        """Whether the cache's owner could read a file that these users keep private."""
        return self._uid == os.geteuid() or private_to <= {self._uid}

    def _open_directory(self, name: str, parent: int | None, stack: ExitStack) -> int:
        """Open or create a directory of the owner's. Only the cache itself may be a link."""
        with contextlib.suppress(FileExistsError):
            os.mkdir(name, 0o700, dir_fd=parent)
        is_own_link = parent is None and os.lstat(name).st_uid == self._uid
        fd = os.open(name, os.O_DIRECTORY | (0 if is_own_link else os.O_NOFOLLOW), dir_fd=parent)
        stack.callback(os.close, fd)
        if os.fstat(fd).st_uid != self._uid:
            raise PermissionError(errno.EPERM, "a folder in it is another user's")
        return fd

    def _open_subdirectory(self, names: Iterable[str], stack: ExitStack) -> int:
        fd = self._open_directory(self.directory, None, stack)
        for name in names:
            fd = self._open_directory(name, fd, stack)
        return fd

    def add(
        self, path: str, build_id: bytes, kind: str, size: int, read: Callable[[], Iterable[bytes]]
    ) -> None:
        """Store the `size` bytes that `read` yields as an entry for `path`. Raises OSError."""
        if size > min(MAX_FILE, self._budget):
            raise OSError(errno.EFBIG, "the limits are 1 GiB a file and 4 GiB a recording")
        digits = build_id.hex()
        parts = [part for part in PurePath(path.lstrip("/")).parts if part not in ("..", _INDEX)]
        with self._as_owner(), ExitStack() as stack:
            index = self._open_subdirectory([_INDEX, digits[:2]], stack)
            disk = os.fstatvfs(index)
            if disk.f_bavail * disk.f_frsize < size + _RESERVED_DISK_BYTES:
                raise OSError(errno.ENOSPC, "its disk is nearly full")
            try:  # The same build may already be cached under another path.
                target = os.readlink(digits[2:], dir_fd=index)
            except FileNotFoundError:
                target = os.path.join("../..", *parts, digits)
                with contextlib.suppress(FileExistsError):
                    os.symlink(target, digits[2:], dir_fd=index)
            names = PurePath(target.removeprefix("../../")).parts
            if not target.startswith("../../") or {"..", "/"} & {*names}:
                raise PermissionError(errno.EPERM, "a link in it leads elsewhere")
            write_atomically(self._open_subdirectory(names, stack), kind, read())
        self._budget -= size


def caches() -> list[BuildIdCache]:
    """Return our own cache and, under sudo, the caller's, who may read the recording later."""
    if chosen := os.environ.get("PERF_BUILDID_DIR"):  # perf sets this for its own scripts.
        return [BuildIdCache(chosen, os.geteuid(), os.getegid())]
    users = {os.geteuid(): os.getegid()}
    caller = os.environ.get("SUDO_UID", ""), os.environ.get("SUDO_GID", "")
    if os.geteuid() == 0 and all(number.isdecimal() for number in caller):
        users.setdefault(int(caller[0]), int(caller[1]))
    found = []
    for uid, gid in users.items():
        if (home := _home_directory(uid)) and (directory := _cache_directory(home)) != os.devnull:
            found.append(BuildIdCache(directory, uid, gid))
    return found
