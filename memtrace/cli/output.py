"""The destination of a command's result: stdout, or the file that -o names.

A file is written under a temporary name and then renamed, so a failed run leaves the old one
intact.
"""

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator
from typing import TextIO

from memtrace.cli.status import erase_status_for
from memtrace.files.destination import Destination, is_among
from memtrace.kernel.privilege import sudo_user
from memtrace.model.errors import MemtraceError, UsageError

MAX_COLUMNS, MAX_LINES = 1000, 1000


def terminal_size() -> os.terminal_size:
    """Return COLUMNS and LINES, or else the terminal's size, capped at plausible values."""
    import shutil  # It is slow to import, and a file or a pipe does not need it.

    columns, lines = shutil.get_terminal_size((100, 24))
    return os.terminal_size((min(columns, MAX_COLUMNS), min(lines, MAX_LINES)))


class Output:
    """A text stream for a result. An existing file keeps its contents until `publish`."""

    def __init__(self, stream: TextIO, destination: Destination | None = None) -> None:
        self.stream, self._destination = stream, destination

    @property
    def width(self) -> int | None:
        """The width to fit lines to. It is None for a file or a pipe, unless COLUMNS is set."""
        has_width = self.stream.isatty() or os.environ.get("COLUMNS")
        return terminal_size().columns if has_width else None

    @contextlib.contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            raise
        except OSError as error:
            name = self._destination.name if self._destination else "stdout"
            raise MemtraceError(f"cannot write {name}: {error.strerror}") from None

    def write(self, pieces: Iterable[str]) -> None:
        """Write pieces of text, and flush."""
        erase_status_for(self.stream)
        with self._reporting_errors():
            self.stream.writelines(pieces)
            self.stream.flush()

    def write_lines(self, lines: Iterable[str]) -> None:
        """Write lines that have no newline yet, and flush."""
        self.write(line + "\n" for line in lines)

    def write_bytes(self, data: bytes) -> None:
        """Write binary data, and flush."""
        with self._reporting_errors():
            self.stream.buffer.write(data)
            self.stream.flush()

    @property
    def replaces(self) -> bool:
        """Whether publishing would overwrite an existing file."""
        return bool(self._destination and self._destination.replaces)

    def publish(self) -> None:
        """Rename the file into place, as it is now a valid result. More may be appended."""
        if self._destination:
            with self._reporting_errors():
                self._destination.publish()


def names_stdout(path: str | None) -> bool:
    """Whether the value of -o refers to standard output, under any of its names."""
    if path is None or path == "-":
        return True
    try:
        return os.path.samestat(os.stat(path), os.fstat(1)) and path != os.devnull
    except OSError:
        return False


def partial_result_error(path: str) -> MemtraceError:
    """Return the error for an incomplete result that would have overwritten a file."""
    return MemtraceError(f"interrupted before the end of the input, so {path} is unchanged")


@contextlib.contextmanager
def open_output(path: str | None, *inputs: str | None, grows: bool = False) -> Iterator[Output]:
    """Open the destination. This fails at once if `path` is unwritable or is one of `inputs`.

    The file is published at the end, unless there is an error. With `grows`, a new file appears
    immediately, so that it can be followed as it is written.
    """
    if path is None or path == "-":
        with contextlib.suppress(OSError):  # stdout may have no descriptor, as under pytest.
            if is_among(os.fstat(sys.stdout.fileno()), inputs):
                raise UsageError("standard output is also the input; write to another file")
        yield Output(sys.stdout)
        return
    with contextlib.closing(Destination(path, sudo_user(), inputs, grows)) as destination:
        stream = open(  # noqa: SIM115
            destination.fd, "w", encoding="utf-8", errors="backslashreplace", closefd=False
        )
        try:
            output = Output(stream, destination)
            yield output
            output.publish()
        finally:
            with contextlib.suppress(OSError):  # `write` has already reported the error.
                stream.close()
