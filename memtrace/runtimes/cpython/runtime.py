"""The RuntimeModule for CPython: checks a process's version, and resolves what bpf/cpython.c read.

Everything is found from exported symbols, so a stripped interpreter works like any other.
"""

import struct
import time
from collections.abc import Iterator

import numpy as np

from memtrace.model.program.runtimes import RuntimeCode, RuntimeFrame
from memtrace.model.structs import Struct
from memtrace.model.text import UNKNOWN
from memtrace.runtimes.cpython import classes, versions
from memtrace.runtimes.cpython.code import CodeObject, read_code_object
from memtrace.runtimes.cpython.versions import VERSIONS, Version
from memtrace.runtimes.interface import (
    NotARuntime,
    NotReady,
    ObjectType,
    Process,
    RuntimeProgram,
    Unsupported,
)
from memtrace.runtimes.memory import BadMemory, ProcessMemory

EVALUATOR = "_PyEval_EvalFrameDefault"
_KNOWN = "memtrace knows CPython 3.10 to 3.14"
_SYMBOLS = (
    "_PyRuntime",
    "Py_Version",
    "PyAIter_Check",
    "PyCode_Type",
    "PySet_Type",
    "PyFrozenSet_Type",
)
_FRAMES, _FRAMES_WITH_STACKS = 64, 128  # powers of two, so that a mask bounds an index
_MAX_CACHED = 1 << 15  # code objects, and likewise types, for each process
# A class can gain attributes, so it is read again: after the first of these seconds, and then after
# twice as long each time, up to the second.
_TYPE_SECONDS, _LONGEST_TYPE_SECONDS = 1.0, 16.0
_RELEASE_CANDIDATE = 0xC  # From this release level on, a version's structures are frozen.
# The start of _Py_DebugOffsets: cookie, free_threaded, interpreters_head and threads_head.
_DEBUG_OFFSETS = "=8s8xQ16xQ24xQ"
_PTHREAD_BYTES = 0x600  # the part of a struct pthread that holds thread-specific data
# Its pointers to more such data: in musl, and in glibc for the keys from 32 to 127.
_PTHREAD_TABLES = (0x80, 0x518, 0x520, 0x528)

_OFFSETS = (
    *("minor", "thread_id", "thread_frame", "cframe_frame", "frame_previous", "frame_code"),
    *("frame_instruction", "frame_kind", "co_filename", "co_code_adaptive", "ht_cached_keys"),
    *("ascii_header", "compact_header"),
)
_SETTINGS = Struct(
    "settings",
    type_type="u64",  # the address of `type`
    set_type="u64",
    frozenset_type="u64",
    state_table="u64",  # the offset in struct pthread of a table that holds `state_offset`, or 0
    state_offset="u64",  # where the pointer to the thread's PyThreadState is
    **dict.fromkeys(_OFFSETS, "u64"),
)
_FRAME = Struct("python_frame", code="u64", offset="s32", fingerprint="u16", is_entry="u16")
_OBJECT = Struct("object_words", start="u64", size="u64", storage="u64", type="u64", name="u64")


def program(stacks: bool) -> RuntimeProgram:
    """The declarations of bpf/cpython.c."""
    frames = _FRAMES_WITH_STACKS if stacks else _FRAMES
    code = Struct("code_words", depth="u32", is_cut="u32", frames=(_FRAME, frames))
    defines = {name: value for name, value in vars(versions).items() if type(value) is int}
    defines |= {f"STORAGE_{each.name}": each.value for each in classes.Storage}
    return RuntimeProgram(_SETTINGS, code, _OBJECT, {**defines, "FRAMES": frames}, (_FRAME,))


def _version_of(process: Process, symbols: dict[str, int]) -> Version:
    if not process.elf.wide:
        raise Unsupported("it is a 32-bit build")
    if "Py_Version" not in symbols:  # It is new in 3.11, and PyAIter_Check in 3.10.
        if "PyAIter_Check" not in symbols:
            raise Unsupported(f"it is older than 3.10, and {_KNOWN}")
        return VERSIONS[10]
    stored = process.elf.read(symbols["Py_Version"] - process.bias, 4)
    release, _micro, minor, major = stored.ljust(4, b"\0")
    if major != 3 or minor not in VERSIONS:
        raise Unsupported(f"it is version {major}.{minor}, and {_KNOWN}")
    if release >> 4 < _RELEASE_CANDIDATE:
        raise Unsupported(f"it is an alpha or beta of 3.{minor}, whose structures may differ")
    return VERSIONS[minor]


def _with_debug_offsets(process: Process, version: Version, runtime: int) -> Version:
    if version.minor < 13:
        return version
    stored = process.elf.read(runtime - process.bias, struct.calcsize(_DEBUG_OFFSETS))
    if not stored.startswith(b"xdebugpy"):
        raise Unsupported("its table of offsets is missing")
    _, is_free_threaded, interpreters_head, threads_head = struct.unpack(_DEBUG_OFFSETS, stored)
    if is_free_threaded:
        raise Unsupported("it is a free-threaded build, whose objects memtrace cannot read")
    return version._replace(interpreters_head=interpreters_head, threads_head=threads_head)


def _thread_states(memory: ProcessMemory, version: Version, runtime: int) -> Iterator[int]:
    """Some of the threads of the newest interpreter."""
    state = memory.u64(memory.u64(runtime + version.interpreters_head) + version.threads_head)
    for _ in range(16):
        yield state
        state = memory.u64(state + 8)  # `next`; after the last, this raises BadMemory


def _find_word(memory: ProcessMemory, start: int, size: int, value: int) -> int | None:
    try:
        words = memory.unpack(f"={size // 8}Q", start)
    except BadMemory:
        return None
    return 8 * words.index(value) if value in words else None


def _locate_thread_state(memory: ProcessMemory, version: Version, runtime: int) -> tuple[int, int]:
    """Find where each thread keeps its PyThreadState, as `state_table` and `state_offset`.

    Every version stores it as pthread-specific data, whose place depends on the C library and on
    the key. It is the same in each thread, so we search one whose state we know.
    """
    for state in _thread_states(memory, version, runtime):
        pthread = memory.u64(state + version.thread_id)
        if offset := _find_word(memory, pthread, _PTHREAD_BYTES, state):
            return 0, offset
        for table in _PTHREAD_TABLES if pthread else ():
            offset = _find_word(memory, memory.u64(pthread + table), 512, state)
            if offset is not None:
                return table, offset
    raise NotReady


class PythonResolver:
    """The Resolver of one CPython process."""

    def __init__(
        self, process: Process, version: Version, code_type: int, settings: dict[str, int]
    ) -> None:
        self.settings = settings
        self._process, self._version, self._code_type = process, version, code_type
        self._code: dict[tuple[int, int], CodeObject] = {}
        self._types: dict[tuple[int, ...], tuple[float, float, ObjectType]] = {}

    def begin_messages(self) -> None:
        """Nothing is needed, since each message says which code object or type is at an address."""

    def _code_object(self, address: int, fingerprint: int) -> CodeObject:
        if not (code := self._code.get((address, fingerprint))):
            if len(self._code) >= _MAX_CACHED:
                self._code.clear()
            code = self._code[address, fingerprint] = read_code_object(
                self._process.memory, self._version, self._code_type, address, fingerprint
            )
        if code.is_app:
            self._process.mark_app_code(address ^ fingerprint << 48)
        return code

    def _frame(self, address: int, offset: int, fingerprint: int, is_entry: int) -> RuntimeFrame:
        try:
            function, file, lines, is_app = self._code_object(address, fingerprint)
            return RuntimeFrame(function, file, lines.line_at(offset), is_app, bool(is_entry))
        except (BadMemory, ValueError, struct.error):
            # The code has been freed. It may have been the program's, so no caller stands in.
            return RuntimeFrame(UNKNOWN, "", 0, True, bool(is_entry))

    def code(self, words: np.void) -> RuntimeCode | None:
        """The frames. There are none in a thread that has never run Python code."""
        frames = [self._frame(*each) for each in words["frames"][: words["depth"]].tolist()]
        # From 3.13, the interpreter pushes a frame of its own under a call of __init__.
        frames = [frame for frame in frames if frame.file != "__init__"]
        if not frames:
            return None
        # The code of `python -c` and generated code, such as a dataclass's, have the same name.
        if frames[-1].file == "<string>" and not words["is_cut"]:
            frames = [f._replace(is_app=f.is_app or f.file == "<string>") for f in frames]
        return RuntimeCode(tuple(frames), evaluator=EVALUATOR, is_cut=bool(words["is_cut"]))

    def object(self, words: np.void) -> ObjectType | None:
        """The class, or the table of a container."""
        storage, type_address, name = key = tuple(
            int(words[n]) for n in ("storage", "type", "name")
        )
        read_at, lifetime, described = self._types.get(key) or (0, _TYPE_SECONDS / 2, None)
        if described and time.monotonic() - read_at < lifetime:
            return described
        try:
            described = classes.describe(
                self._process.memory, self._version, classes.Storage(storage), type_address, name
            )
        except BadMemory:
            return described
        if len(self._types) >= _MAX_CACHED:
            self._types.clear()
        self._types[key] = time.monotonic(), min(2 * lifetime, _LONGEST_TYPE_SECONDS), described
        return described


def attach(process: Process) -> PythonResolver:
    """Check the version and the build, and find the threads' states."""
    memory, symbols = process.memory, process.symbols(_SYMBOLS)
    if "PyCode_Type" not in symbols:
        raise NotARuntime  # The program of a build with a shared libpython is only a launcher.
    version = _version_of(process, symbols)
    version = _with_debug_offsets(process, version, symbols["_PyRuntime"])
    code_type = symbols["PyCode_Type"]
    # Py_TRACE_REFS makes every object larger, and so moves tp_basicsize.
    stored_size = process.elf.read(code_type - process.bias + versions.TP_BASICSIZE, 8)
    if not version.co_linetable < int.from_bytes(stored_size, "little") <= 256:
        raise Unsupported("its objects have an unknown layout, as with --with-trace-refs")
    state_table, state_offset = _locate_thread_state(memory, version, symbols["_PyRuntime"])
    settings = {
        "type_type": memory.u64(code_type + versions.OB_TYPE),
        "set_type": symbols["PySet_Type"],
        "frozenset_type": symbols["PyFrozenSet_Type"],
        "state_table": state_table,
        "state_offset": state_offset,
        **{name: getattr(version, name) for name in _OFFSETS},
    }
    return PythonResolver(process, version, code_type, settings)
