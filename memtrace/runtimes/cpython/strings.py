"""Reads the str and bytes objects of another process."""

from memtrace.runtimes.cpython.versions import IS_BYTES, IS_STR, OB_TYPE, TP_FLAGS, Version
from memtrace.runtimes.memory import BadMemory, ProcessMemory

_MAX_CHARACTERS = 4096
_BYTES_HEADER = 32
_COMPACT, _ASCII = 1 << 5, 1 << 6  # bits of PyASCIIObject.state
_ENCODINGS = {1: "latin-1", 2: "utf-16-le", 4: "utf-32-le"}  # by the bytes in a character


def require_flag(memory: ProcessMemory, type_address: int, flag: int) -> None:
    """Raise BadMemory unless a type has a bit of tp_flags."""
    if not memory.u64(type_address + TP_FLAGS) & flag:
        raise BadMemory


def read_str(memory: ProcessMemory, version: Version, address: int) -> str:
    """Read a name or a path. Those are always compact: their characters follow their header."""
    type_address, length, _hash, state = memory.unpack("=QQQI", address + OB_TYPE)
    require_flag(memory, type_address, IS_STR)
    width = state >> 2 & 7
    if not state & _COMPACT or length > _MAX_CHARACTERS or width not in _ENCODINGS:
        raise BadMemory
    header = version.ascii_header if state & _ASCII else version.compact_header
    data = memory.read(address + header, length * width)
    # A path that is not UTF-8 holds lone surrogates, which stand for its bytes.
    text = data.decode(_ENCODINGS[width], "surrogatepass")
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


def read_bytes(memory: ProcessMemory, address: int, limit: int) -> bytes:
    """Read a bytes object of at most `limit` bytes."""
    type_address, length = memory.unpack("=QQ", address + OB_TYPE)
    require_flag(memory, type_address, IS_BYTES)
    if length > limit:
        raise BadMemory
    return memory.read(address + _BYTES_HEADER, length)
