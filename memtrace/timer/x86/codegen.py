"""Generating and timing the machine code of microbenchmarks, in memtrace's own process.

The code is assembled from the fixed instructions below and from numbers. No byte of the target's
code is ever run. Each function is `void run(long count, const u32 *offsets, char *memory)`, and
reads its offsets into `memory` from the table in order.
"""

import ctypes
import mmap
import struct
import time

import numpy as np
from numpy.typing import NDArray

from memtrace.model.perf.datasrc import LOAD, PREFETCH, STORE
from memtrace.timer.waiting.code import LINE, LoopModel, ModelAccess
from memtrace.timer.waiting.words import LoopKind
from memtrace.timer.x86.dataflow import LOAD_CYCLES

Offsets = NDArray[np.uint32]

# The encodings. N stands for a 32-bit number, which follows them.
INSTRUCTIONS = {
    "mov eax,[rsi+N]": "8b86",  # RAX is the offset of the current access.
    "add rsi,N": "4881c6",
    "add rax,N": "4805",
    "mov ecx,N": "b9",  # ECX counts the iterations of a strided run.
    # Accesses are of one byte, so that none overlaps the last or crosses a line, at any stride.
    "movzx r8d,byte ptr [rdx+rax+N]": "440fb68402",  # R8 takes what is loaded.
    "mov [rdx+rax+N],r11b": "44889c02",
    "add [rdx+rax+N],r11b": "44009c02",
    "lock add [rdx+rax+N],r11b": "f044009c02",
    "prefetcht0 [rdx+rax+N]": "0f188c02",
    "clflush [rdx+rax+N]": "0faebc02",
    "lea rax,[rax+r8+N]": "4a8d8400",
    "add rax,r8": "4c01c0",
    "add r9,r8": "4d01c1",  # R9 is the dependency chain that loads feed.
    "add r9,r9": "4d01c9",
    "imul r9,r9": "4d0fafc9",
    "add r8,r8": "4d01c0",
    "imul r8,r8": "4d0fafc0",
    "add r10,r10": "4d01d2",  # R10 is the chain that they do not feed. It is always zero.
    "imul r10,r10": "4d0fafd2",
    "add rax,r10": "4c01d0",
    "lea r11,[rsi+rdi]": "4c8d1c3e",  # This stands for any other instruction.
    "lea rdi,[rdx+rax]": "488d3c02",
    "lea rsi,[rdx+rax+N]": "488db402",
    "rep movsb [rdi],[rsi]": "f3a4",
    "rep stosb [rdi]": "f3aa",
    "push rsi": "56",
    "push rdi": "57",
    "pop rdi": "5f",
    "pop rsi": "5e",
    "xor r8d,r8d": "4531c0",
    "xor r10d,r10d": "4531d2",
    "dec ecx": "ffc9",
    "dec rdi": "48ffcf",
    "mfence": "0faef0",
    "ret": "c3",
}
LOAD_BYTE = "movzx r8d,byte ptr [rdx+rax+N]"
_FILLER = "lea r11,[rsi+rdi]"
_ACCESSES = {
    LOAD: LOAD_BYTE,
    STORE: "mov [rdx+rax+N],r11b",
    LOAD | STORE: "add [rdx+rax+N],r11b",
    PREFETCH: "prefetcht0 [rdx+rax+N]",
}
_JUMP_IF_NOT_ZERO = bytes.fromhex("0f85")
_MULTIPLY_CYCLES = 3
PREFETCH_DISTANCE = 16  # A model's prefetched line is loaded this many table entries later.
# PYFUNCTYPE keeps the interpreter's lock, which could take milliseconds to get back.
_SIGNATURE = ctypes.PYFUNCTYPE(None, ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p)


def encode(text: str, number: int = 0) -> bytes:
    """One of the INSTRUCTIONS."""
    return bytes.fromhex(INSTRUCTIONS[text]) + (struct.pack("<i", number) if "N" in text else b"")


def _repeated(body: list[bytes], counter: str) -> bytes:
    code = b"".join(body) + encode(f"dec {counter}") + _JUMP_IF_NOT_ZERO
    return code + struct.pack("<i", -len(code) - 4)


def _dependency_chain(register: str, cycles: int) -> list[bytes]:
    multiplications, additions = divmod(max(cycles, 0), _MULTIPLY_CYCLES)
    multiply, add = (encode(f"{name} {register},{register}") for name in ("imul", "add"))
    return [multiply] * multiplications + [add] * additions


def _access(access: ModelAccess, stream_gap: int) -> bytes:
    text = "lock add [rdx+rax+N],r11b" if access.is_locked else _ACCESSES[access.kind]
    return encode(text, access.stream * stream_gap + access.offset)


def _with_work(model: LoopModel, body: list[bytes]) -> list[bytes]:
    """Add the loop's two dependency chains, and fill up to its number of instructions."""
    shape = model.shape
    if shape.fed_cycles and shape.kind == LoopKind.INDEPENDENT:
        body += [encode("add r9,r8"), *_dependency_chain("r9", shape.fed_cycles - 1)]
    if shape.free_cycles > 1:
        body += _dependency_chain("r10", shape.free_cycles)
    return body + [encode(_FILLER)] * (shape.instructions - 1 - len(body))


def random_loop(model: LoopModel, streams: int) -> list[bytes]:
    """One iteration of a loop with irregular addresses. Each stream takes one table entry."""
    body = []
    for stream in range(streams):
        body += [encode("mov eax,[rsi+N]", 4 * (stream + PREFETCH_DISTANCE)), encode("add rax,r10")]
        accesses = [each for each in model.accesses if each.stream == stream]
        body += [_access(each, 0) for each in accesses]
        if any(each.kind == PREFETCH for each in accesses):
            body += [encode("mov eax,[rsi+N]", 4 * stream), encode(LOAD_BYTE)]
    return _with_work(model, [*body, encode("add rsi,N", 4 * streams)])


def strided_loop(model: LoopModel, stride: int, iterations: int, stream_gap: int) -> list[bytes]:
    """A run of iterations with a constant stride, which starts at the next table entry."""
    start = [encode("mov eax,[rsi+N]", 4 * PREFETCH_DISTANCE), encode("add rsi,N", 4)]
    if model.is_rep_string:
        operands = [encode("lea rdi,[rdx+rax]"), encode("lea rsi,[rdx+rax+N]", stream_gap)]
        name = "rep movsb [rdi],[rsi]" if len(model.accesses) > 1 else "rep stosb [rdi]"
        copy = [*operands, encode("mov ecx,N", iterations * LINE), encode(name)]
        save, restore = ("push rsi", "push rdi"), ("pop rdi", "pop rsi")
        return [*start, *map(encode, save), *copy, *map(encode, restore)]
    body = [_access(each, stream_gap) for each in model.accesses]
    if model.shape.kind == LoopKind.INDEPENDENT:
        body.append(encode("add rax,N", stride))
    else:  # The loaded value is zero, but the CPU must wait for it to find that out.
        body += _dependency_chain("r8", model.shape.fed_cycles - LOAD_CYCLES - 1)
        body.append(encode("lea rax,[rax+r8+N]", stride))
    return [*start, encode("mov ecx,N", iterations), _repeated(_with_work(model, body), "ecx")]


def one_per_entry(*texts: str) -> list[bytes]:
    """A body that runs some instructions once for each table entry."""
    entry = encode("mov eax,[rsi+N]", 4 * PREFETCH_DISTANCE)
    return [entry, *map(encode, texts), encode("add rsi,N", 4)]


def address_of(memory: mmap.mmap) -> int:
    """Where a mapping is."""
    return int(np.frombuffer(memory, np.uint8).ctypes.data)


class TimedLoop:
    """Executable code that repeats a body. Raises PermissionError where that is forbidden."""

    def __init__(self, body: list[bytes]) -> None:
        start, end = ("xor r8d,r8d", "xor r10d,r10d"), ("mfence", "ret")
        code = b"".join([*map(encode, start), _repeated(body, "rdi"), *map(encode, end)])
        rights = mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC
        self._code = mmap.mmap(-1, len(code), mmap.MAP_PRIVATE, rights)
        self._code.write(code)
        self._function = _SIGNATURE(address_of(self._code))

    def run(self, count: int, table: Offsets, memory: int) -> int:
        """The nanoseconds for `count` repetitions. `table` is as `padded` makes it."""
        function, offsets = self._function, table.ctypes.data
        began = time.perf_counter_ns()
        function(count, offsets, memory)
        return time.perf_counter_ns() - began


def padded(offsets: NDArray[np.integer]) -> Offsets:
    """A table of offsets, after the entries that the first prefetching iterations load from."""
    return np.concatenate([np.full(PREFETCH_DISTANCE, offsets[0]), offsets]).astype(np.uint32)
