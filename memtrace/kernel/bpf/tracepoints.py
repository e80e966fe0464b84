"""Attaches BPF programs to raw tracepoints, which unlike ordinary ones need no tracefs."""

import ctypes
import struct

from memtrace.kernel.bpf import syscall as bpf
from memtrace.model.errors import MemtraceError

_RAW_TRACEPOINT_OPEN = 17


def attach(tracepoint: str, program: int) -> int:
    """Attach a RAW_TRACEPOINT program. It stays attached until the returned fd is closed."""
    name = ctypes.create_string_buffer(tracepoint.encode())
    try:
        return bpf.call(_RAW_TRACEPOINT_OPEN, struct.pack("=QI4x", ctypes.addressof(name), program))
    except OSError as error:
        raise MemtraceError(
            f"cannot attach to the tracepoint {tracepoint}: {error.strerror}"
        ) from None
