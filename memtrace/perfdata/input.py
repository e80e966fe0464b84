"""Reads the bytes of a recording, from a seekable file or from a stream such as a pipe."""

import os
import select
import shutil
import stat
import time

from memtrace.model.errors import MemtraceError
from memtrace.perfdata.format import CorruptRecording

_STREAM_WAIT_SECONDS = 0.2  # how long a partial chunk waits for more data
_MAX_SECTION = 64 << 20


class RecordingInput:
    """An open recording. `size` is None for a stream.

    A file is read and never mapped: a mapping would count as our memory, and would raise SIGBUS if
    the file shrank.
    """

    def __init__(self, path: str) -> None:
        self.name = "standard input" if path == "-" else path
        try:
            self._fd = os.dup(0) if path == "-" else os.open(path, os.O_RDONLY)
        except OSError as error:
            advice_by_error = {
                FileNotFoundError: "make one with `memtrace record`, or name another with -i",
                PermissionError: "recordings are private: read it as its owner, or with sudo",
            }
            advice = advice_by_error.get(type(error), "name a perf.data file with -i")
            raise MemtraceError(f"cannot open {self.name}: {error.strerror}; {advice}") from None
        status = os.fstat(self._fd)
        self.size = status.st_size if stat.S_ISREG(status.st_mode) else None
        self.position = 0
        if stat.S_ISDIR(status.st_mode):
            self.close()
            raise MemtraceError(f"{self.name} is a directory that holds no recording")
        if os.isatty(self._fd):
            self.close()
            raise MemtraceError(f"{self.name} is a terminal; pipe a recording in, or name a file")

    def read(self, limit: int) -> bytes:
        """Read up to `limit` bytes: none at the end, and fewer if a stream is slow."""
        if self.size is not None:
            data = os.pread(self._fd, limit, self.position)
            # This is the end, which moves if the file is being changed.
            if data and len(data) < limit:
                self.size = self.position + len(data)
        else:
            pieces = [os.read(self._fd, min(limit, 1 << 20))]
            deadline = time.monotonic() + _STREAM_WAIT_SECONDS
            poller = select.poll()
            poller.register(self._fd, select.POLLIN)
            while pieces[-1] and (limit := limit - len(pieces[-1])):
                wait = deadline - time.monotonic()
                if wait < 0 or not poller.poll(1000 * wait):
                    break
                pieces.append(os.read(self._fd, min(limit, 1 << 20)))
            data = b"".join(pieces)
        self.position += len(data)
        return data

    def read_exactly(self, count: int) -> bytes:
        """Read `count` bytes, or all that are left."""
        data = b""
        while len(data) < count and (more := self.read(count - len(data))):
            data += more
        return data

    def spool(self, start: bytes) -> None:
        """Make a stream seekable by copying it to a temporary file. `start` was already read."""
        import tempfile

        with tempfile.TemporaryFile() as copy, open(self._fd, "rb", closefd=False) as stream:
            copy.write(start)
            shutil.copyfileobj(stream, copy)
            copy.flush()
            self.size = copy.tell()
            os.dup2(copy.fileno(), self._fd, inheritable=False)

    def holds(self, offset: int, size: int) -> bool:
        """Whether this range lies within the file."""
        return offset + size <= (self.size or 0)

    def section(self, offset: int, size: int, what: str) -> bytes:
        """Read a section that the header points to. `what` names it in an error."""
        if not size:
            return b""
        if not self.holds(offset, size):
            raise CorruptRecording(
                f"its {what} would end at byte {offset + size}, outside the file"
            )
        if size > _MAX_SECTION:
            raise CorruptRecording(f"its {what} would take {size} bytes, and the limit is 64 MiB")
        return os.pread(self._fd, size, offset)

    def close(self) -> None:
        """Close the file."""
        if self._fd >= 0:
            os.close(self._fd)
            self._fd = -1
