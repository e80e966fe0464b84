"""Safe reading of files whose names and contents somebody else chose.

memtrace runs as root and opens paths that come from other users' processes. So a path is resolved
inside a given root, only regular files are opened, and a file stays open once it has been found.
"""

import ctypes
import fcntl
import os
import stat
import struct
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import cached_property
from pathlib import PurePath

_SYS_OPENAT2 = 437
_RESOLVE_NO_MAGICLINKS, _RESOLVE_NO_SYMLINKS, _RESOLVE_IN_ROOT = 2, 4, 16
_FS_IOC_GETVERSION = 0x80087601
_AT_EMPTY_PATH, _STATX_BTIME = 0x1000, 0x800
_MFD_CLOEXEC = 1
_CHUNK_BYTES = 1 << 20

_libc = ctypes.CDLL(None, use_errno=True)


class File:
    """An open regular file, which stays readable after it is deleted or its mount goes away."""

    def __init__(self, fd: int) -> None:
        """Take ownership of `fd`, which is closed when this object is collected."""
        self.fd = fd
        self.status = os.fstat(fd)
        self.identity = (self.status.st_dev, self.status.st_ino)
        self.private_to = frozenset({self.status.st_uid})  # See `check_privacy`.
        weakref.finalize(self, os.close, fd)

    @classmethod
    def in_memory(cls, chunks: Iterable[bytes]) -> "File":
        """Create a memfd that holds these bytes."""
        fd = _libc.memfd_create(b"memtrace", _MFD_CLOEXEC)  # conda's Python lacks os.memfd_create.
        if fd < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        with open(fd, "wb") as stream:
            stream.writelines(chunks)
            stream.flush()  # A write after the File has taken its status would count as a rewrite.
            return cls(os.dup(fd))

    @property
    def path(self) -> str:
        """The file's present path, as the kernel reports it."""
        return os.readlink(f"/proc/self/fd/{self.fd}").removesuffix(" (deleted)")

    @property
    def size(self) -> int:
        """The file's present size."""
        return os.fstat(self.fd).st_size

    @property
    def is_rewritten(self) -> bool:
        """Whether the file has been written to since it was opened."""
        return os.fstat(self.fd).st_mtime_ns != self.status.st_mtime_ns

    @property
    def generation(self) -> int:
        """The inode's generation, which changes when its number is reused; or 0 if unknown."""
        try:
            answer = fcntl.ioctl(self.fd, _FS_IOC_GETVERSION, bytes(8))
        except OSError:
            return 0
        return int(struct.unpack_from("=I", answer)[0])

    def read(self, offset: int, size: int) -> bytes:
        """Read `size` bytes, or fewer if the file ends first."""
        return os.pread(self.fd, size, offset)

    def pieces(self, start: int = 0, end: int | None = None) -> Iterator[bytes]:
        """Yield the contents in chunks, so that a large file is never in memory at once."""
        end = self.size if end is None else end
        for offset in range(start, end, _CHUNK_BYTES):
            yield self.read(offset, min(_CHUNK_BYTES, end - offset))

    @cached_property
    def digest(self) -> bytes:
        """A hash of the contents, which stands in for a missing build id."""
        return digest_of(self.pieces())

    def check_privacy(self, path: str, root: str) -> None:
        """Set `private_to`, the users who hide the file by its mode or by a directory above it.

        The set is empty for a file that anyone can read. Until this is called, the file is taken
        to be private to its owner. The build-id cache uses this to decide who may get a copy.
        """
        users = set() if self.status.st_mode & stat.S_IROTH else {self.status.st_uid}
        try:
            with ExitStack() as stack:
                if not os.path.samestat(os.fstat(_resolve(path, root, True, stack)), self.status):
                    return
                for directory in {*PurePath(path).parents, *PurePath(self.path).parents}:
                    status = os.fstat(_resolve(str(directory), root, True, stack))
                    if not status.st_mode & stat.S_IXOTH:
                        users.add(status.st_uid)
        except OSError:
            return
        self.private_to = frozenset(users)


class OpenDirectory:
    """An open directory, which stays reachable through `path` after its mount namespace ends."""

    def __init__(self, path: str, root: str) -> None:
        """Resolve `path` inside `root`, without following symbolic links. Raises OSError."""
        with ExitStack() as stack:
            fd = os.dup(_resolve(path, root, False, stack))
        weakref.finalize(self, os.close, fd)
        self.path = f"/proc/self/fd/{fd}"


def birth_time(fd: int) -> int:
    """Return when an open file was created, in nanoseconds, or its mtime if that is unknown."""
    statx = ctypes.create_string_buffer(256)
    if _libc.statx(fd, b"", _AT_EMPTY_PATH, _STATX_BTIME, statx) == 0:
        mask, seconds, nanoseconds = struct.unpack_from("=I76xqI", statx)
        if mask & _STATX_BTIME:
            return int(seconds * 10**9 + nanoseconds)
    return os.fstat(fd).st_mtime_ns


def digest_of(chunks: Iterable[bytes]) -> bytes:
    """Return the SHA-256 of some data, truncated to the length of a build id."""
    import hashlib  # It is slow to load.

    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.digest()[:20]


def _resolve(path: str, root: str | None, links: bool, stack: ExitStack) -> int:
    """Return an O_PATH descriptor, which has no side effect even on a FIFO or a device."""
    if root is None:
        fd = os.open(path, os.O_PATH)
    else:
        root_fd = os.open(root, os.O_PATH)
        stack.callback(os.close, root_fd)
        resolve = _RESOLVE_IN_ROOT | (_RESOLVE_NO_MAGICLINKS if links else _RESOLVE_NO_SYMLINKS)
        how = struct.pack("=QQQ", os.O_PATH | os.O_CLOEXEC, 0, resolve)
        fd = _libc.syscall(_SYS_OPENAT2, root_fd, os.fsencode(path), how, ctypes.c_size_t(len(how)))
        if fd < 0:
            raise FileNotFoundError(path)
    stack.callback(os.close, fd)
    return fd


def open_regular(path: str, root: str | None = None, links: bool = True) -> File | None:
    """Open a regular file, or return None. A FIFO or a device is never opened.

    With `root`, neither the path nor its symbolic links can lead out of that directory, and
    `links` says whether they are followed at all.
    """
    try:
        with ExitStack() as stack:
            fd = _resolve(path, root, links, stack)
            if not stat.S_ISREG(os.fstat(fd).st_mode):
                return None
            return File(os.open(f"/proc/self/fd/{fd}", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return None
