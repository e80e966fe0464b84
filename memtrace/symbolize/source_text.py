"""The text of source lines, for reports that quote them.

Debug information can name any path, and memtrace usually runs as root. So a line is quoted only if
all of these hold:

- Its file is a regular file of modest size, in the mount namespace of the process that ran it.
- The file has not been modified since the binary was built, so that its line numbers still apply.
- The user who ran memtrace, through sudo or not, can reach and read that very file.
"""

import os
import pwd
import stat
from functools import lru_cache
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakSet

from memtrace.files.untrusted import File, open_regular
from memtrace.kernel.privilege import sudo_user
from memtrace.kernel.proc import tasks
from memtrace.model.text import printable
from memtrace.process.binary import Binary
from memtrace.symbolize.symbolizer import Symbolizer

MAX_FILES = 16384  # whose origin is remembered
MAX_FILE_BYTES = 16 << 20
MAX_LINE = 200  # characters
_CACHED_FILES = 8
_TIMEOUT_SECONDS = 2


class _SourceFile(NamedTuple):
    """A file as it was when its line was first sampled."""

    root: str
    version: tuple[int, int, int]


def _version(file: File) -> tuple[int, int, int]:
    return (*file.identity, file.status.st_mtime_ns)


def _root_holding(binary: Binary) -> str | None:
    """The root directory in which the binary's path still leads to the file that was sampled."""
    for root in (f"{tasks.folder(binary.record.pid)}/root", "/"):
        file = open_regular(binary.path, root)
        if file and binary.mapped and file.identity == binary.mapped.identity:
            return root
    return None


def _user_can_read(file: File, path: str) -> bool:
    """Ask the kernel, as the user behind sudo, whether `path` leads to `file`, and may be read."""
    if not (user := sudo_user()):
        return True
    import subprocess

    try:
        groups = os.getgrouplist(pwd.getpwuid(user[0]).pw_name, user[1])
    except KeyError:
        groups = []
    # Both conditions are about the open file, so replacing the path meanwhile gains nothing.
    command = ["/usr/bin/test", path, "-ef", "/proc/self/fd/0", "-a", "-r", "/proc/self/fd/0"]
    try:
        done = subprocess.run(
            command,
            stdin=file.fd,
            user=user[0],
            group=user[1],
            extra_groups=groups,
            env={},
            timeout=_TIMEOUT_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired):
        return False
    return done.returncode == 0


class SourceFiles:
    """The source files that the lines of one run are in."""

    def __init__(self) -> None:
        self._files: dict[str, _SourceFile | None] = {}  # None for one that must not be quoted
        self._binaries: dict[str, WeakSet[Binary]] = {}
        self._lines = lru_cache(_CACHED_FILES)(self._read_lines)

    @classmethod
    def of(cls, symbolizer: Symbolizer) -> "SourceFiles":
        """The source files of the run that a symbolizer serves."""
        if symbolizer not in _BY_SYMBOLIZER:
            _BY_SYMBOLIZER[symbolizer] = cls()
        return _BY_SYMBOLIZER[symbolizer]

    def add(self, path: str, root: str | None, built_ns: int, owner: int) -> None:
        """Note that code came from `path` inside `root`, as it was at the wall time `built_ns`.

        `owner` is the user who chose the path. Unless that is root, the file must be theirs or
        public. A path that turns out to name two different files is not quoted.
        """
        if path not in self._files and len(self._files) >= MAX_FILES:
            return
        source = None
        if root and path.startswith("/") and (file := open_regular(path, root)):
            status = file.status
            is_shared = owner in (0, status.st_uid) or status.st_mode & stat.S_IROTH
            if is_shared and status.st_mtime_ns <= built_ns and status.st_size <= MAX_FILE_BYTES:
                source = _SourceFile(root, _version(file))
        earlier = self._files.get(path, source)
        is_same = earlier and source and earlier.version == source.version
        self._files[path] = source if is_same else None

    def add_compiled(self, path: str, binary: Binary) -> None:
        """Note that a binary was compiled from `path`."""
        if binary.mapped and len(self._binaries) < MAX_FILES:
            seen = self._binaries.setdefault(path, WeakSet())
            if binary not in seen:
                seen.add(binary)
                status = binary.mapped.status
                self.add(path, _root_holding(binary), status.st_mtime_ns, status.st_uid)

    def _read_lines(self, path: str) -> list[bytes]:
        source = self._files.get(path)
        # The target's root may be gone or closed to the user, while the same file is also here.
        for root in dict.fromkeys(("/", source.root)) if source else ():
            file = open_regular(path, root)
            is_same = file and source and _version(file) == source.version
            if file and is_same and _user_can_read(file, root.rstrip("/") + path):
                try:
                    return file.read(0, min(file.status.st_size, MAX_FILE_BYTES)).splitlines()
                except OSError:
                    break
        return []

    def text(self, line: str | None) -> str | None:
        """The text of a value of `app_line`, trimmed and safe for a terminal, or else None."""
        path, _, number = (line or "").rpartition(":")
        lines = self._lines(path)
        if not (number.isdecimal() and 0 < int(number) <= len(lines)):
            return None
        text = lines[int(number) - 1].strip()[: 4 * MAX_LINE].decode("utf-8-sig", "replace")
        text = printable(text.replace("\t", " "))
        return (text if len(text) <= MAX_LINE else f"{text[: MAX_LINE - 3]}...") or None


_BY_SYMBOLIZER: WeakKeyDictionary[Symbolizer, SourceFiles] = WeakKeyDictionary()
