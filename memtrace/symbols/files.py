"""Opening files whose names and contents somebody else chose."""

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

_OPENAT2 = 437
_NO_MAGIC_LINKS, _NO_SYMLINKS, _IN_ROOT = 2, 4, 16
_GET_GENERATION = 0x80087601  # FS_IOC_GETVERSION
_EMPTY_PATH, _BIRTH_TIME = 0x1000, 0x800  # for statx
_MEMFD_CLOEXEC = 1
_PIECE = 1 << 20

_libc = ctypes.CDLL(None, use_errno=True)


class File:
    """A regular file, which stays readable when it is deleted or its mount namespace ends."""

    def __init__(self, fd: int) -> None:
        """`fd` stays open for as long as this object lives, and is closed with it."""
        self.fd = fd
        self.status = os.fstat(fd)
        self.keepers = frozenset({self.status.st_uid})  # see `note_keepers`
        weakref.finalize(self, os.close, fd)

    @classmethod
    def in_memory(cls, pieces: Iterable[bytes]) -> "File":
        """A file with no name that holds these bytes."""
        fd = _libc.memfd_create(b"memtrace", _MEMFD_CLOEXEC)  # conda's Python lacks os.memfd_create
        if fd < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        with open(fd, "wb") as stream:
            stream.writelines(pieces)
            stream.flush()  # A write after the File has taken its status would count as a rewrite.
            return cls(os.dup(fd))

    @property
    def size(self) -> int:
        """Its size now."""
        return os.fstat(self.fd).st_size

    @property
    def is_rewritten(self) -> bool:
        """Whether it has been written to since it was opened."""
        return os.fstat(self.fd).st_mtime_ns != self.status.st_mtime_ns

    @property
    def generation(self) -> int:
        """What tells it from earlier files with its inode number; 0 if the file system hides it."""
        try:
            return int(struct.unpack_from("=I", fcntl.ioctl(self.fd, _GET_GENERATION, bytes(8)))[0])
        except OSError:
            return 0

    def read(self, offset: int, size: int) -> bytes:
        """Fewer bytes than `size` if the file ends first."""
        return os.pread(self.fd, size, offset)

    def pieces(self, start: int = 0, end: int | None = None) -> Iterator[bytes]:
        """Its contents, a little at a time."""
        end = self.size if end is None else end
        for offset in range(start, end, _PIECE):
            yield self.read(offset, min(_PIECE, end - offset))

    @cached_property
    def digest(self) -> bytes:
        """What stands in for a build id where there is none."""
        return digest_of(self.pieces())

    def note_keepers(self, path: str, root: str) -> None:
        """Find the users who keep it from others, by its own mode or a folder's above it.

        A public file has no keepers. Until this is called, its owner counts as one.
        """
        keepers = set() if self.status.st_mode & stat.S_IROTH else {self.status.st_uid}
        try:
            with ExitStack() as stack:
                if not os.path.samestat(os.fstat(_locate(path, root, True, stack)), self.status):
                    return
                real = os.readlink(f"/proc/self/fd/{self.fd}")
                for folder in {*PurePath(path).parents, *PurePath(real).parents}:
                    status = os.fstat(_locate(str(folder), root, True, stack))
                    if not status.st_mode & stat.S_IXOTH:
                        keepers.add(status.st_uid)
        except OSError:
            return
        self.keepers = frozenset(keepers)


class Folder:
    """A folder, which stays reachable by `path` when its mount namespace ends."""

    def __init__(self, path: str, root: str) -> None:
        """Raises OSError. The path starts at `root`, and may have no links."""
        with ExitStack() as stack:
            fd = os.dup(_locate(path, root, False, stack))
        weakref.finalize(self, os.close, fd)
        self.path = f"/proc/self/fd/{fd}"


def birth_time(fd: int) -> int:
    """When an open file was made, in nanoseconds; its last change if that is not known."""
    answer = ctypes.create_string_buffer(256)
    if _libc.statx(fd, b"", _EMPTY_PATH, _BIRTH_TIME, answer) == 0:
        given, seconds, nanoseconds = struct.unpack_from("=I76xqI", answer)
        if given & _BIRTH_TIME:
            return int(seconds * 10**9 + nanoseconds)
    return os.fstat(fd).st_mtime_ns


def digest_of(pieces: Iterable[bytes]) -> bytes:
    """A hash that is as long as a build id."""
    import hashlib  # which is slow to load

    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return digest.digest()[:20]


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
