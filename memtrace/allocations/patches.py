"""Detects functions that a process has patched in its own memory, and finds their replacements.

Probes are planned from a file's bytes, but libraries such as Open MPI and UCX overwrite the start
of munmap with a jump to a function of their own. The kernel would write its breakpoint into the
middle of that jump, and then run the file's instruction in its place. So a function is probed only
if the process's copy equals the file's. If it does not, the target of the jump is probed instead.
"""

import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

from iced_x86 import Mnemonic, OpKind

from memtrace.allocations.probe_points import ProbedFunction
from memtrace.kernel.proc import tasks
from memtrace.model.perf.records import Mmap
from memtrace.x86.branches import is_indirect_jump, is_return
from memtrace.x86.decode import ReadCode, decode_one
from memtrace.x86.effects import GPR

_BREAKPOINT = 0xCC
_MAX_TRAMPOLINE = 16  # instructions


@contextmanager
def process_memory(pid: int) -> Iterator[ReadCode]:
    """Yield a function that reads up to a page of a process, or less where nothing is mapped."""
    fd = os.open(f"{tasks.folder(pid)}/mem", os.O_RDONLY)

    @cache
    def two_pages(page: int) -> bytes:
        with suppress(OSError, OverflowError):
            return os.pread(fd, 2 * mmap.PAGESIZE, page * mmap.PAGESIZE)
        return b""

    def read(address: int, size: int) -> bytes:
        page, start = divmod(address, mmap.PAGESIZE)
        return two_pages(page)[start : start + size]

    try:
        yield read
    finally:
        os.close(fd)


def address_in(mappings: list[Mmap], offset: int) -> Iterator[int]:
    """Yield each address at which some mappings of one file show an offset of it."""
    for each in mappings:
        if 0 <= offset - each.offset < each.length:
            yield each.start + offset - each.offset


def is_patched(function: ProbedFunction, mappings: list[Mmap], read: ReadCode) -> bool:
    """Whether the code that a function's probes rely on differs from the file's.

    A breakpoint is no difference: it is one of ours, inherited by a fork, or another tracer's.
    """
    return any(
        found not in (expected, _BREAKPOINT)
        for offset, code in function.code.items()
        for address in address_in(mappings, offset)
        for found, expected in zip(read(address, len(code)), code, strict=False)
    )


def jump_targets(address: int, read: ReadCode) -> Iterator[int]:
    """Yield the target of each jump, while the code at an address does nothing but jump.

    This recognises `jmp target`, `jmp [rip + slot]`, `mov reg, target` with `jmp reg`, and
    `push target` with `ret`, in a patch or in a trampoline that the patch leads to.
    """
    constants: dict[int | None, int] = {}  # by register; None stands for the top of the stack
    for _ in range(_MAX_TRAMPOLINE):
        instruction = decode_one(read, address)
        mnemonic, register = instruction.mnemonic, GPR.get(instruction.op0_register)
        last_kind = instruction.op_kind(max(instruction.op_count - 1, 0))
        is_immediate = OpKind.IMMEDIATE8 <= last_kind <= OpKind.IMMEDIATE32TO64
        address = instruction.next_ip
        if is_immediate and (
            mnemonic == Mnemonic.PUSH or (mnemonic == Mnemonic.MOV and register is not None)
        ):
            constants[register] = instruction.immediate(instruction.op_count - 1)
        elif instruction.is_jmp_short_or_near:
            yield (address := instruction.near_branch_target)
        elif is_indirect_jump(instruction) and instruction.is_ip_rel_memory_operand:
            yield (address := int.from_bytes(read(instruction.memory_displacement, 8), "little"))
        elif (is_indirect_jump(instruction) or is_return(instruction)) and register in constants:
            yield (address := constants.pop(register))
        elif mnemonic not in (Mnemonic.ENDBR64, Mnemonic.NOP):
            return
