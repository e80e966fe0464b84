"""Deleted once its importers use memtrace.elf.file.Elf."""

import os

from memtrace.elf.file import Elf
from memtrace.elf.headers import ReadFunction

Image = Elf


def read_elf(fd: int) -> ReadFunction:
    """Use Elf.from_fds."""
    return lambda offset, size: os.pread(fd, size, offset)
