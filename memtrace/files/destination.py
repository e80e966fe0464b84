"""Output files: writing to a path that the user named, without damaging what is already there.

A regular file is written as a `PendingFile` in the same directory, and replaces the old one only in
`publish`. A pipe, a device or an open descriptor is treated as a stream: it is written directly and
never truncated.
"""

import contextlib
import errno
import fcntl
import itertools
import os
import stat
from collections.abc import Iterable

from memtrace.files.atomic import PendingFile
from memtrace.files.paths import DirectoryEntry, UntrustedSymlink, resolve_path
from memtrace.model.errors import MemtraceError, UsageError

Owner = tuple[int, int]  # the uid and gid of the user who ran sudo

_NEW = os.O_RDWR | os.O_CREAT | os.O_EXCL
_APPEND = os.O_WRONLY | os.O_APPEND | os.O_NOCTTY
_ACL = "system.posix_acl_access"
_OLD = ".old"


def _error(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def is_among(status: os.stat_result | None, inputs: Iterable[str | None]) -> bool:
    """Whether a file is one of `inputs`, under any name. "-" is standard input."""
    if status and stat.S_ISREG(status.st_mode):
        for path in filter(None, inputs):
            with contextlib.suppress(OSError):
                if os.path.samestat(status, os.stat(0 if path == "-" else path)):
                    return True
    return False


def _duplicate(fd: int) -> int:
    """Duplicate a writable descriptor.

    Unlike reopening it, this keeps the offset and O_APPEND, and works for a socket.
    """
    if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
        raise _error(errno.EBADF)
    return os.dup(fd)


def _open_stream(entry: DirectoryEntry) -> int | None:
    """Open a pipe, device or /proc descriptor link. Return None for a regular or missing file."""
    status = entry.lstat()
    if not status or stat.S_ISREG(status.st_mode):
        return None
    if stat.S_ISLNK(status.st_mode):  # `resolve_path` leaves only /proc's links unresolved.
        own = (os.stat(f"/proc/{name}/fd") for name in ("self", "thread-self"))
        if any(os.path.samestat(os.fstat(entry.directory), folder) for folder in own):
            return _duplicate(int(entry.name))
        return os.open(entry.name, _APPEND, dir_fd=entry.directory)
    if stat.S_ISDIR(status.st_mode) or stat.S_ISBLK(status.st_mode):
        raise OSError(errno.EISDIR, "it is a directory or a disk")
    fd = entry.open(_APPEND)
    if not os.path.samestat(status, os.fstat(fd)):
        os.close(fd)
        raise OSError(errno.EAGAIN, "it was replaced while it was being opened")
    return fd


class Destination:
    """An output, open as `fd`. Calling `close` without `publish` leaves the old file untouched."""

    _mode = 0o666

    def __init__(
        self,
        path: str,
        owner: Owner | None = None,
        inputs: Iterable[str | None] = (),
        grows: bool = False,
    ) -> None:
        """Open `path`, or standard output for "-", refusing to overwrite any of `inputs`.

        With `grows`, a new or empty file is written in place, so that `tail -f` can follow it.
        """
        self.name = "standard output" if path == "-" else path
        self.is_stream = self.is_published = self.replaces = False
        self._owner, self._inputs = owner, tuple(inputs)
        self._stack = contextlib.ExitStack()
        self._pending: PendingFile | None = None
        self._is_in_place = False
        try:
            self._open(path, grows)
        except BaseException as error:
            self._stack.close()
            if isinstance(error, OSError):
                raise MemtraceError(f"{self.failure(error)}; choose another file") from None
            raise

    def failure(self, error: OSError) -> str:
        """The start of a message about a failed write."""
        return f"cannot write {self.name}: {error.strerror}"

    def _resolve(self, path: str, follows_last: bool = True) -> DirectoryEntry:
        entry = resolve_path(path, self._owner[0] if self._owner else None, follows_last)
        self._stack.callback(entry.close)
        return entry

    def _locate(self, path: str) -> int | None:
        """Resolve the path, and return a descriptor if it names a stream."""
        self._entry = self._resolve(path)
        return _open_stream(self._entry)

    def _refuse_input(self, status: os.stat_result | None) -> None:
        if is_among(status, self._inputs):
            raise UsageError(f"{self.name} is also the input; write to another file")

    def _open(self, path: str, grows: bool) -> None:
        stream = _duplicate(1) if path == "-" else self._locate(path)
        if stream is not None:
            self._adopt(stream)
            self.is_stream = True
            self._refuse_input(os.fstat(stream))
            return
        old = self._entry.lstat()
        self.replaces = bool(old and old.st_size)
        if old:
            self._check_replaceable(old)
        if grows and not old:
            self._adopt(self._entry.open(_NEW, self._mode))
            self._is_in_place = True
            self._stack.callback(self._remove_if_unpublished)
        elif grows and old and self._may_write_in_place(old):
            self._adopt(self._entry.open(os.O_WRONLY | os.O_NONBLOCK))
            if not os.path.samestat(old, os.fstat(self.fd)):
                raise _error(errno.EAGAIN)
            self._is_in_place = True
            return
        else:
            self._open_pending(old)
        with contextlib.suppress(OSError):  # We are not root, or the file system has no owners.
            self._set_permissions(old)

    def _adopt(self, fd: int) -> None:
        self.fd = fd
        self._stack.callback(os.close, fd)

    def _check_replaceable(self, old: os.stat_result) -> None:
        self._refuse_input(old)
        if not os.access(self._entry.name, os.W_OK, dir_fd=self._entry.directory):
            raise _error(errno.EACCES)

    def _may_write_in_place(self, old: os.stat_result) -> bool:
        """Whether the old file is empty, as mktemp makes it, and has no other hard link."""
        return not old.st_size and old.st_nlink == 1

    def _set_permissions(self, old: os.stat_result | None) -> None:
        """Copy the old file's mode, ACL and owner. A new file goes to the user who ran sudo."""
        if not old:
            if self._owner:
                os.fchown(self.fd, *self._owner)
            return
        os.fchmod(self.fd, old.st_mode & 0o777)
        with contextlib.suppress(OSError):
            path = f"/proc/self/fd/{self._entry.directory}/{self._entry.name}"
            os.setxattr(self.fd, _ACL, os.getxattr(path, _ACL, follow_symlinks=False))
        os.fchown(self.fd, old.st_uid if os.geteuid() == 0 else -1, old.st_gid)

    def _open_pending(self, old: os.stat_result | None) -> None:
        try:
            self._pending = PendingFile(self._entry.directory, 0o600 if old else self._mode)
        except OSError as error:
            if not (old and error.errno in (errno.EACCES, errno.EROFS)):
                raise
            self._open_in_temp_directory(error)
        else:
            self.fd = self._pending.fd
            self._stack.callback(self._pending.close)

    def _open_in_temp_directory(self, _cause: OSError) -> None:
        """Buffer the output elsewhere, for a writable file in a read-only directory."""
        import tempfile  # This is slow to import and rarely needed.

        self.fd = self._stack.enter_context(tempfile.TemporaryFile()).fileno()  # noqa: SIM115

    def _remove(self, name: str) -> None:
        with contextlib.suppress(OSError):
            os.unlink(name, dir_fd=self._entry.directory)

    def _remove_if_unpublished(self) -> None:
        status = self._entry.lstat()
        if not self.is_published and status and os.path.samestat(status, os.fstat(self.fd)):
            self._remove(self._entry.name)

    def _commit(self) -> None:
        if self._pending:
            self._pending.link()
            try:
                self._pending.commit(self._entry.name)
                return
            except OSError as error:
                # A file that is bind-mounted into a container gives EBUSY, and another user's file
                # in /tmp gives EPERM. Both can still be overwritten.
                if error.errno not in (errno.EBUSY, errno.EPERM):
                    raise
        self._overwrite_in_place()

    def _overwrite_in_place(self) -> None:
        """Reserve the space, copy the output over the old file, and continue writing there."""
        size = os.fstat(self.fd).st_size
        old = self._entry.open(os.O_WRONLY | os.O_NONBLOCK)
        try:
            old_size = os.fstat(old).st_size
            if size > old_size:
                try:
                    os.posix_fallocate(old, old_size, size - old_size)
                except OSError:
                    os.ftruncate(old, old_size)
                    raise
            copied = 0
            while copied < size:
                copied += os.sendfile(old, self.fd, copied, size - copied)
            os.ftruncate(old, size)
            os.dup2(old, self.fd, inheritable=False)
        finally:
            os.close(old)

    def publish(self) -> None:
        """Put what has been written under the final name. Writing may continue. Raises OSError."""
        if not (self.is_published or self.is_stream or self._is_in_place):
            if self.replaces and self._pending:
                os.fsync(self.fd)  # Some file systems report a full disk only at this point.
            self._commit()
        self.is_published = True

    def close(self) -> None:
        """Close all descriptors, and discard the file if it was never published."""
        self._stack.close()


class RecordingDestination(Destination):
    """The output of `record`, readable only by its owner.

    As in perf, whatever had the name before, even a symbolic link, is kept as NAME.old.
    """

    _mode = 0o600
    _displaced = ""  # the former NAME.old's temporary name, until the recording is complete

    def _locate(self, path: str) -> int | None:
        with contextlib.suppress(UntrustedSymlink, FileNotFoundError):
            if (stream := super()._locate(path)) is not None:
                return stream
        self._entry = self._resolve(path, follows_last=False)
        return None

    def _check_replaceable(self, old: os.stat_result) -> None:
        older = self._entry.lstat(_OLD) if self.replaces else None
        if older and stat.S_ISDIR(older.st_mode):
            raise OSError(errno.EISDIR, f"{self.name}{_OLD} is a directory")
        if is_among(older, self._inputs) and not is_among(old, self._inputs):
            raise UsageError(
                f"{self.name}{_OLD} is the input, and {self.name} would take its place; "
                "write to another file"
            )

    def _may_write_in_place(self, old: os.stat_result) -> bool:
        return False  # Another user may already have the empty file open.

    def _set_permissions(self, old: os.stat_result | None) -> None:
        super()._set_permissions(None)

    def _open_in_temp_directory(self, cause: OSError) -> None:
        raise cause

    def _commit(self) -> None:
        """Rotate NAME.old, NAME and the new file, undoing the renames if one fails."""
        entry = self._entry
        assert self._pending
        moves = [(self._pending.link(), entry.name)]
        displaced = ""
        if (old := entry.lstat()) and old.st_size:
            moves.insert(0, (entry.name, entry.name + _OLD))
            if entry.lstat(_OLD):
                suffixes = (f"{_OLD}.{number}" for number in itertools.count(1))
                displaced = entry.name + next(s for s in suffixes if not entry.lstat(s))
                moves.insert(0, (entry.name + _OLD, displaced))
        with contextlib.ExitStack() as undo:
            for source, target in moves:
                entry.rename(source, target)
                undo.callback(entry.rename, target, source)
            undo.pop_all()
        self._displaced = displaced

    def complete(self) -> None:
        """Publish the finished recording, and only then delete the former NAME.old."""
        self.publish()
        if self._displaced:
            os.fsync(self.fd)
            self._remove(self._displaced)
