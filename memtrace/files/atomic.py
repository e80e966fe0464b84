"""Atomic file writes: a file gets its name only once its contents are complete.

Every output file and cache entry is written through `PendingFile`. Directories are given as open
descriptors, so the caller decides which path is trusted and nobody can swap it afterwards.
"""

import contextlib
import os
from collections.abc import Iterable

TEMPORARY_PREFIX = ".memtrace-"


class PendingFile:
    """A new file in a directory, open as `fd`. Closing it before `commit` discards it.

    It is created with O_TMPFILE, so not even SIGKILL leaves anything behind. Where that is not
    possible, as on NFS, it has a hidden temporary name.
    """

    def __init__(self, directory: int, mode: int) -> None:
        self._directory, self._name = directory, TEMPORARY_PREFIX + os.urandom(8).hex()
        self._is_linked = False
        if os.path.isdir("/proc/self/fd"):  # `link` needs this to give the file a name.
            with contextlib.suppress(OSError):
                self.fd = os.open(".", os.O_RDWR | os.O_TMPFILE, mode, dir_fd=directory)
                return
        self.fd = os.open(self._name, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode, dir_fd=directory)
        self._is_linked = True

    def link(self) -> str:
        """Make sure that the file has its temporary name, and return that name."""
        if not self._is_linked:
            path = f"/proc/self/fd/{self.fd}"
            os.link(path, self._name, dst_dir_fd=self._directory, follow_symlinks=True)
            self._is_linked = True
        return self._name

    def commit(self, name: str) -> None:
        """Rename the file to `name`, replacing any file of that name."""
        os.replace(self.link(), name, src_dir_fd=self._directory, dst_dir_fd=self._directory)

    def close(self) -> None:
        """Close the descriptor, and remove the temporary name if the file still has it."""
        with contextlib.suppress(OSError):
            os.unlink(self._name, dir_fd=self._directory)
        os.close(self.fd)


def write_atomically(directory: int, name: str, chunks: Iterable[bytes]) -> None:
    """Create or replace a file that only its owner can read. Raises OSError."""
    with contextlib.closing(PendingFile(directory, 0o600)) as pending:
        with open(pending.fd, "wb", closefd=False) as stream:
            stream.writelines(chunks)
        pending.commit(name)
