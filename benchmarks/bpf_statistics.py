"""The kernel's own count of how often BPF programs run, and for how long."""

import contextlib
import os
import re
import struct
from collections.abc import Iterator
from pathlib import Path

from memtrace.kernel.bpf import syscall as bpf

_ENABLE_STATS = 32


@contextlib.contextmanager
def enabled() -> Iterator[None]:
    """The kernel keeps the statistics within this block."""
    descriptor = bpf.call(_ENABLE_STATS, struct.pack("=I", 0))
    try:
        yield
    finally:
        os.close(descriptor)


def objects_of(pid: int, kind: str) -> list[dict[str, int]]:
    """The numbers in the fdinfo of each "prog" or "map" that a process has open."""
    found = {}
    for path in Path(f"/proc/{pid}/fdinfo").iterdir():
        with contextlib.suppress(FileNotFoundError):  # It opens and closes files as it runs.
            pairs = re.findall(r"^(\w+):\s*(\d+)$", path.read_text(), re.M)
            numbers = {name: int(value) for name, value in pairs}
            if f"{kind}_type" in numbers:
                found[numbers[f"{kind}_id"]] = numbers
    return list(found.values())
