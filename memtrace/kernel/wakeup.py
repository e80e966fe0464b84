"""`Wakeup`, an eventfd with which one thread ends another's poll() early."""

import os
import sys
from contextlib import suppress


class Wakeup:
    """Register it with a poller. `set` is safe in a signal handler, and even after `close`."""

    def __init__(self) -> None:
        # A file object, unlike a bare descriptor, knows that it has been closed.
        fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._file = open(fd, "r+b", buffering=0)  # noqa: SIM115
        self.fileno, self.close = self._file.fileno, self._file.close

    def set(self) -> None:
        """Make it readable."""
        with suppress(ValueError, OSError):
            self._file.write((1).to_bytes(8, sys.byteorder))

    def clear(self) -> None:
        """Undo `set`."""
        self._file.read(8)
