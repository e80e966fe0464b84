"""Opening the place that a recording goes to, without harm to what is there."""

import contextlib
import os
import stat

from memtrace.model.errors import MemtraceError


def _is_stream(path: str) -> bool:
    """Whether to write into what is there: a pipe, /dev/null, or one of our own descriptors."""
    if not os.path.exists(path):
        return False
    mode = os.stat(path).st_mode
    if stat.S_ISDIR(mode) or stat.S_ISBLK(mode):
        raise MemtraceError(f"{path} is a directory or a disk; give -o the name of a file")
    folder = os.path.realpath(os.path.dirname(path))
    is_descriptor = os.path.islink(path) and (folder == "/dev" or folder.startswith("/proc/"))
    return is_descriptor or not stat.S_ISREG(mode)


def _create(path: str, owner: tuple[int, int] | None) -> int:
    """A new private file. A link of that name is set aside like a file, and never followed."""
    with contextlib.suppress(FileNotFoundError):
        if os.lstat(path).st_size:
            os.replace(path, path + ".old")
        else:
            os.unlink(path)
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    if owner:
        with contextlib.suppress(PermissionError):  # a file system without owners
            os.fchown(fd, *owner)
    return fd


def open_output(path: str, owner: tuple[int, int] | None) -> tuple[int, bool]:
    """A descriptor, and whether it is a stream. "-" is standard output."""
    try:
        if path != "-" and not _is_stream(path):
            return _create(path, owner), False
        fd = os.dup(1) if path == "-" else os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NOCTTY)
    except OSError as error:
        raise MemtraceError(f"cannot write {path}: {error.strerror}; choose another -o") from None
    if os.isatty(fd):
        os.close(fd)
        raise MemtraceError("a recording is binary; pipe it to a program, or give -o a file")
    return fd, True
