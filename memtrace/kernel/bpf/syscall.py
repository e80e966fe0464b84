"""The bpf(2) system call: creating maps, and loading and running programs, without libbpf.

Each request is the leading part of a `union bpf_attr`, packed with the struct module.
"""

import contextlib
import ctypes
import errno
import resource
import signal
import struct
from collections.abc import Iterator
from typing import NamedTuple

from memtrace.kernel.syscalls import syscall
from memtrace.model.errors import MemtraceError, NotPrivileged

_MAP_CREATE, _MAP_UPDATE_ELEM, _PROG_LOAD, _OBJ_GET_INFO_BY_FD = 0, 2, 5, 15
_PROG_TEST_RUN, _SLEEPABLE = 10, 1 << 4
# Values of enum bpf_prog_type. A uprobe's program has the type KPROBE.
PROGRAM_TYPES = {"KPROBE": 2, "TRACEPOINT": 5, "PERF_EVENT": 7, "RAW_TRACEPOINT": 17}
INSTRUCTION_SIZE = 8
_LOG_SIZE, _LOG_LINES = 16 << 20, 12
_LOAD_RETRIES = 20  # The verifier fails with EAGAIN if the process is stopped or frozen.
# In Linux 6.13 to 7.2, a uprobe's program runs on a per-CPU private stack, although another run of
# it can preempt it. The two then overwrite each other's pointers, which crashes the kernel. A
# program that contains a tail call stays on the task's stack, even if the call is never reached, so
# this prologue is put in front of every such program.
_UNREACHABLE_TAIL_CALL = b"".join(
    struct.pack("=BBhi", opcode, 0, offset, immediate)
    for opcode, offset, immediate in (
        (0xB7, 0, 0),  # r0 = 0
        (0x15, 1, 0),  # if r0 == 0, skip the next instruction
        (0x85, 0, 12),  # call bpf_tail_call
    )
)


class MapShape(NamedTuple):
    """The attributes of BPF_MAP_CREATE, in the order of `union bpf_attr`."""

    kind: int
    key_size: int
    value_size: int
    entries: int
    flags: int


class LoadOptions(NamedTuple):
    """The attributes of BPF_PROG_LOAD that only some programs need."""

    attach_type: int = 0
    may_sleep: bool = False


def call(command: int, request: bytes) -> int:
    """Run a bpf(2) command and return its result. Raises OSError."""
    return call_in_place(command, ctypes.create_string_buffer(request, len(request)))


def call_in_place(command: int, request: "ctypes.Array[ctypes.c_char]") -> int:
    """Like `call`, for a command that writes its results back into the request."""
    return syscall("bpf", command, request, len(request))


def _call_raising_memlock(command: int, request: bytes) -> int:
    """Create a map or a program. On EPERM, raise RLIMIT_MEMLOCK and try again.

    Before Linux 5.11, maps and programs are charged to that limit.
    """
    try:
        return call(command, request)
    except PermissionError as error:
        if error.errno != errno.EPERM:
            raise
    hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
    for limit in (hard, resource.RLIM_INFINITY):
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_MEMLOCK, (limit, limit))
    return call(command, request)


def shape_of(fd: int) -> MapShape:
    """Ask the kernel for the attributes of an existing map."""
    info = (ctypes.c_uint32 * 6)()
    call(_OBJ_GET_INFO_BY_FD, struct.pack("=IIQ", fd, ctypes.sizeof(info), ctypes.addressof(info)))
    kind, _id, *rest = info
    return MapShape(kind, *rest)


def create_map(name: str, shape: MapShape) -> int:
    """Create a map and return its file descriptor."""
    try:
        return _call_raising_memlock(_MAP_CREATE, struct.pack("=5I8x15sx", *shape, name.encode()))
    except OSError as error:
        raise MemtraceError(
            f"cannot create BPF map {name}: {error.strerror}; try a smaller --map-entries or "
            "`memtrace doctor`"
        ) from None


def update(fd: int, key: bytes, value: bytes) -> None:
    """Set an element of a map. Raises OSError."""
    buffers = [ctypes.create_string_buffer(data) for data in (key, value)]
    call(_MAP_UPDATE_ELEM, struct.pack("=I4xQQ8x", fd, *map(ctypes.addressof, buffers)))


def run(program: int, arguments: bytes) -> int:
    """Run a RAW_TRACEPOINT program once in the calling thread, and return its return value.

    `arguments` are the tracepoint's 64-bit arguments. This is BPF_PROG_TEST_RUN. Raises OSError.
    """
    context = ctypes.create_string_buffer(arguments)
    packed = struct.pack("=I36xI4xQ", program, len(arguments), ctypes.addressof(context))
    request = ctypes.create_string_buffer(packed, len(packed))
    call_in_place(_PROG_TEST_RUN, request)
    return int(struct.unpack_from("=4xI", request)[0])


@contextlib.contextmanager
def _signals_blocked() -> Iterator[None]:
    """Block all signals, because a pending one makes the verifier abort with EAGAIN."""
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def _load(
    name: str, kind: str, code: bytes, license_: str, options: LoadOptions, log: bytearray
) -> int:
    """Call BPF_PROG_LOAD. The verifier writes to `log` unless that is empty."""
    buffers = [ctypes.create_string_buffer(data) for data in (code, license_.encode())]
    request = struct.pack("=II", PROGRAM_TYPES[kind], len(code) // INSTRUCTION_SIZE)
    request += struct.pack("=QQ", *map(ctypes.addressof, buffers))
    log_address = ctypes.addressof(ctypes.c_char.from_buffer(log)) if log else 0
    request += struct.pack("=IIQ4x", 1 if log else 0, len(log), log_address)
    flags = _SLEEPABLE if options.may_sleep else 0
    request += struct.pack("=I15sx4xI", flags, name.encode(), options.attach_type)
    with _signals_blocked():
        for _ in range(_LOAD_RETRIES):
            with contextlib.suppress(BlockingIOError):
                return _call_raising_memlock(_PROG_LOAD, request)
        return _call_raising_memlock(_PROG_LOAD, request)


def load_program(name: str, kind: str, code: bytes, license_: str, options: LoadOptions) -> int:
    """Load a program and return its file descriptor.

    A verifier log is slow to produce, so it is requested only after a first attempt has failed. The
    error then quotes its last lines.
    """
    if kind == "KPROBE":
        code = _UNREACHABLE_TAIL_CALL + code
    with contextlib.suppress(OSError):
        return _load(name, kind, code, license_, options, bytearray())
    log = bytearray(_LOG_SIZE)
    try:
        return _load(name, kind, code, license_, options, log)
    except OSError as error:
        if error.errno == errno.EPERM:
            raise NotPrivileged from None
        lines = log.partition(b"\0")[0].decode(errors="replace").splitlines()[-_LOG_LINES:]
        heading = f"the kernel refused the program {name}: {error.strerror}"
        raise MemtraceError("\n".join([heading, *lines])) from None
