"""A cache on disk for what is slow to compute at start-up, such as compiled BPF programs.

The entries are loaded into the kernel, so they are trusted only in a directory that nobody but root
can write. Each holds its full key and a checksum, and is written atomically. A damaged or foreign
entry is a cache miss, and so is any problem with the directory.
"""

import contextlib
import json
import os
import re
import stat
import zlib
from collections.abc import Iterator
from typing import Any

from memtrace.files.atomic import TEMPORARY_PREFIX, write_atomically

FOLDER_VARIABLE, DEFAULT_FOLDER = "MEMTRACE_CACHE", "/var/cache/memtrace"
MAX_ENTRIES, MAX_ENTRY_SIZE = 128, 1 << 20
_OWN_FILE_NAME = re.compile(rf"[0-9a-f]{{8}}\.entry|{re.escape(TEMPORARY_PREFIX)}[0-9a-f]{{16}}")
_OTHERS_WRITE = stat.S_IWGRP | stat.S_IWOTH


def _only_root_can_write(status: os.stat_result) -> bool:
    return status.st_uid == 0 and not status.st_mode & _OTHERS_WRITE


@contextlib.contextmanager
def _open_directory(creates: bool) -> Iterator[int]:
    """Open the cache. Raises OSError if anybody but root could change it or a parent of it."""
    path = os.environ.get(FOLDER_VARIABLE, DEFAULT_FOLDER)
    if not os.path.isabs(path):
        raise FileNotFoundError(path)
    names = [name for name in os.path.realpath(path).split("/") if name]
    with contextlib.ExitStack() as stack:
        directory = None
        for depth, name in enumerate(["/", *names]):
            is_last = depth == len(names)
            if is_last and creates and os.geteuid() == 0:
                with contextlib.suppress(FileExistsError):
                    os.mkdir(name, 0o700, dir_fd=directory)
            directory = os.open(
                name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=directory
            )
            stack.callback(os.close, directory)
            status = os.fstat(directory)
            is_sticky = status.st_uid == 0 and status.st_mode & stat.S_ISVTX and not is_last
            if not (_only_root_can_write(status) or is_sticky):
                raise PermissionError(path)
        assert directory is not None
        yield directory


def _file_name_and_header(key: object) -> tuple[str, bytes]:
    header = json.dumps(key).encode() + b"\n"
    return f"{zlib.crc32(header):08x}.entry", header


def _checksum(body: bytes) -> bytes:
    return b"%08x" % zlib.crc32(body)


def fetch(key: object) -> Any:
    """Return the value stored under `key`, or None. Keys and values are anything JSON can hold."""
    name, header = _file_name_and_header(key)
    with contextlib.suppress(OSError, ValueError), _open_directory(creates=False) as directory:
        fd = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=directory)
        try:
            if not _only_root_can_write(os.fstat(fd)):
                return None
            data = os.read(fd, MAX_ENTRY_SIZE)
            with contextlib.suppress(OSError):
                os.utime(fd)  # Eviction removes the least recently used entries.
        finally:
            os.close(fd)
        checksum, body = data[:8], data[8:]
        if checksum == _checksum(body) and body.startswith(header):
            return json.loads(body[len(header) :])
    return None


def _evict(directory: int) -> None:
    used = []
    for name in filter(_OWN_FILE_NAME.fullmatch, os.listdir(directory)):
        with contextlib.suppress(FileNotFoundError):  # Another run may be evicting too.
            used.append((os.lstat(name, dir_fd=directory).st_mtime_ns, name))
    for _, name in sorted(used, reverse=True)[MAX_ENTRIES:]:
        with contextlib.suppress(OSError):
            os.unlink(name, dir_fd=directory)


def keep(key: object, value: object) -> None:
    """Store `value` for later runs. Failure is ignored."""
    name, header = _file_name_and_header(key)
    body = header + json.dumps(value).encode()
    data = _checksum(body) + body
    if len(data) > MAX_ENTRY_SIZE:
        return
    with contextlib.suppress(OSError), _open_directory(creates=True) as directory:
        write_atomically(directory, name, [data])
        _evict(directory)


def identity(path: str | os.PathLike[str]) -> list[int] | None:
    """A part of a key that changes whenever the file does. It is None for a missing file."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def kernel_identity() -> list[str]:
    """A part of a key that identifies the running kernel's build and its possible CPUs."""
    system = os.uname()
    found = [system.release, system.version, system.machine]
    for path in ("/sys/kernel/notes", "/sys/devices/system/cpu/possible"):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            found.append(file.read().hex())
    return found
