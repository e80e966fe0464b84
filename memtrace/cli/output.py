"""Where results go: stdout, or the file that -o names."""

import contextlib
import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from typing import TextIO

from memtrace.kernel.privilege import sudo_user
from memtrace.model.errors import MemtraceError, UsageError


class Output:
    """A stream whose old contents stay until there is a result to put in their place."""

    def __init__(self, stream: TextIO, path: str | None = None) -> None:
        self.stream, self._path = stream, path
        self.is_written = False

    @property
    def width(self) -> int | None:
        """The terminal's, or COLUMNS; None for a file or pipe, in which nothing is cut."""
        known = self.stream.isatty() or os.environ.get("COLUMNS")
        return shutil.get_terminal_size((100, 24)).columns if known else None

    def write(self, pieces: Iterable[str]) -> None:
        """Write and flush."""
        if self._path and not self.is_written and os.path.isfile(self._path):
            self.stream.truncate(0)
        self.is_written = True
        try:
            self.stream.writelines(pieces)
            self.stream.flush()
        except BrokenPipeError:
            raise
        except OSError as error:
            raise MemtraceError(
                f"cannot write {self._path or 'stdout'}: {error.strerror}"
            ) from None

    def write_lines(self, lines: Iterable[str]) -> None:
        """The same, for lines that lack their newline."""
        self.write(line + "\n" for line in lines)


@contextlib.contextmanager
def open_output(path: str | None, *inputs: str | None) -> Iterator[Output]:
    """Fails at once if `path` cannot be written, or is one of `inputs`."""
    if path in (None, "-"):
        yield Output(sys.stdout)
        return
    assert path
    existed = os.path.lexists(path)
    if os.path.exists(path) and any(
        i and os.path.exists(i) and os.path.samefile(i, path) for i in inputs
    ):
        raise UsageError(f"{path} is also the input; write to another file")
    try:
        stream = open(path, "a", encoding="utf-8")  # noqa: SIM115
    except OSError as error:
        raise MemtraceError(f"cannot write {path}: {error.strerror}; choose another file") from None
    output = Output(stream, path)
    try:
        if not existed and (user := sudo_user()):
            with contextlib.suppress(PermissionError):  # a file system without owners
                os.fchown(stream.fileno(), *user)
        yield output
    finally:
        with contextlib.suppress(OSError):  # `write` has reported it
            stream.close()
        if not (existed or output.is_written):
            os.unlink(path)
