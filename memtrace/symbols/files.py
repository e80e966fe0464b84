"""Opening files whose names and contents somebody else chose."""

import ctypes
import os
import stat
import struct
import weakref
from contextlib import ExitStack

_OPENAT2 = 437
_NO_MAGIC_LINKS, _NO_SYMLINKS, _IN_ROOT = 2, 4, 16

_libc = ctypes.CDLL(None)


class File:
    """A regular file, which stays readable when it is deleted or its mount namespace ends."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self.status = os.fstat(fd)
        weakref.finalize(self, os.close, fd)

    @property
    def size(self) -> int:
        """Its size now."""
        return os.fstat(self._fd).st_size

    @property
    def is_rewritten(self) -> bool:
        """Whether it has been written to since it was opened."""
        return os.fstat(self._fd).st_mtime_ns != self.status.st_mtime_ns

    def read(self, offset: int, size: int) -> bytes:
        """Fewer bytes than `size` if the file ends first."""
        return os.pread(self._fd, size, offset)


def _locate(path: str, root: str | None, links: bool, stack: ExitStack) -> int:
    if root is None:
        fd = os.open(path, os.O_PATH)
    else:
        top = os.open(root, os.O_PATH)
        stack.callback(os.close, top)
        resolve = _IN_ROOT | (_NO_MAGIC_LINKS if links else _NO_SYMLINKS)
        how = struct.pack("=QQQ", os.O_PATH | os.O_CLOEXEC, 0, resolve)
        fd = _libc.syscall(_OPENAT2, top, os.fsencode(path), how, ctypes.c_size_t(len(how)))
        if fd < 0:
            raise FileNotFoundError(path)
    stack.callback(os.close, fd)
    return fd


def open_regular(path: str, root: str | None = None, links: bool = True) -> File | None:
    """None unless it is a regular file that we may read; a FIFO or device is never opened.

    With `root`, the path and its links cannot lead out of that folder.
    """
    try:
        with ExitStack() as stack:
            fd = _locate(path, root, links, stack)
            if not stat.S_ISREG(os.fstat(fd).st_mode):
                return None
            return File(os.open(f"/proc/self/fd/{fd}", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return None
