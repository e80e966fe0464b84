"""Access to BPF hash maps through bpf(2).

While one of these calls runs, the kernel silently drops perf samples on its CPU
(bpf_disable_instrumentation). Data that is read often therefore lives in mmapped arrays instead.
"""

import contextlib
import ctypes
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from memtrace.kernel.bpf import syscall as bpf

_LOOKUP, _UPDATE, _DELETE, _LOOKUP_BATCH, _DELETE_BATCH = 1, 2, 3, 24, 27
_NO_EXIST = 1
_BATCH_SIZE = 1 << 15
_COUNT_OFFSET = 32  # of `count` in a batch request, where the kernel writes its result


def _element_command(command: int, fd: int, key: bytes, value: int = 0, flags: int = 0) -> None:
    buffer = ctypes.create_string_buffer(key)
    bpf.call(command, struct.pack("=I4xQQQ", fd, ctypes.addressof(buffer), value, flags))


def lookup(fd: int, key: bytes, value: np.dtype[Any]) -> NDArray[Any] | None:
    """Return the value of `key` as a 0-dimensional array, or None if the key is absent."""
    found = np.zeros((), value)
    try:
        _element_command(_LOOKUP, fd, key, found.ctypes.data)
    except FileNotFoundError:
        return None
    return found


def insert(fd: int, key: bytes, value: bytes) -> None:
    """Add an element. Raises FileExistsError if the key exists, and OSError if the map is full."""
    buffer = ctypes.create_string_buffer(value)
    _element_command(_UPDATE, fd, key, ctypes.addressof(buffer), _NO_EXIST)


def delete(fd: int, key: bytes) -> None:
    """Remove an element. Raises FileNotFoundError if the key is absent."""
    _element_command(_DELETE, fd, key)


def items(
    fd: int, key: np.dtype[Any], value: np.dtype[Any]
) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
    """Yield all of the map's keys and values, as pairs of arrays of up to _BATCH_SIZE elements."""
    cursor, is_first, is_last = ctypes.c_uint64(), True, False
    while not is_last:
        keys, values = np.empty(_BATCH_SIZE, key), np.empty(_BATCH_SIZE, value)
        cursor_ptr = ctypes.addressof(cursor)
        pointers = (0 if is_first else cursor_ptr, cursor_ptr, keys.ctypes.data, values.ctypes.data)
        request = ctypes.create_string_buffer(struct.pack("=4QII16x", *pointers, _BATCH_SIZE, fd))
        try:
            bpf.call_in_place(_LOOKUP_BATCH, request)
        except FileNotFoundError:
            is_last = True
        (count,), is_first = struct.unpack_from("=I", request, _COUNT_OFFSET), False
        yield keys[:count], values[:count]


def delete_all(fd: int, keys: NDArray[Any]) -> None:
    """Remove elements in one call. The kernel stops at the first key that is absent."""
    keys = np.ascontiguousarray(keys)
    with contextlib.suppress(FileNotFoundError):
        bpf.call(_DELETE_BATCH, struct.pack("=16xQ8xII16x", keys.ctypes.data, len(keys), fd))
