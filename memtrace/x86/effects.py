"""The effects of a single instruction: the memory that it accesses and the registers that it uses.

iced-x86 has a number for every width of a register (AL, AX, EAX and RAX). Operands keep those
numbers, because their width matters. Everything else here uses the numbering of `registers`.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

import iced_x86
from iced_x86 import Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, RegisterExt

from memtrace.model.perf.datasrc import LOAD, PREFETCH, STORE
from memtrace.x86.decode import mnemonics
from memtrace.x86.registers import GPR_COUNT, GPRS, Register

if TYPE_CHECKING:
    from iced_x86 import _iced_x86_py

    IcedRegister = _iced_x86_py.Register
else:
    IcedRegister = int

_ICED = {name: number for name, number in vars(iced_x86.Register).items() if name.isupper()}
_DWARF_BY_NAME: dict[str, int] = {
    **{register.name: register for register in GPRS},
    **{f"ZMM{n}": 17 + n if n < 16 else 51 + n for n in range(32)},
    **{f"ST{n}": 33 + n for n in range(8)},
    **{f"MM{n}": 41 + n for n in range(8)},
    **{f"K{n}": 118 + n for n in range(8)},
    **{f"TMM{n}": 256 + n for n in range(8)},  # These numbers are ours, past all of DWARF's.
}
_DWARF_BY_FULL = {_ICED[name]: number for name, number in _DWARF_BY_NAME.items()}

# The three tables below take iced's number for a register of any width.
# The number of the whole register, for every register that holds data:
DWARF_NUMBER = {
    number: _DWARF_BY_FULL[full]
    for number in _ICED.values()
    if (full := RegisterExt.full_register(number)) in _DWARF_BY_FULL
}
# The same, for the general-purpose registers only:
GPR = {iced: GPRS[number] for iced, number in DWARF_NUMBER.items() if number < GPR_COUNT}
# The width in bytes, which is 0 for iced's "no register":
REGISTER_BYTES = {number: RegisterExt.size(number) for number in _ICED.values()}

PREFETCHES = mnemonics(
    "prefetch prefetchnta prefetcht0 prefetcht1 prefetcht2 prefetchw prefetchwt1"
)
_SEGMENTS = {iced_x86.Register.FS: Register.FS, iced_x86.Register.GS: Register.GS}
_KINDS = {
    **dict.fromkeys((OpAccess.READ, OpAccess.COND_READ), LOAD),
    **dict.fromkeys((OpAccess.WRITE, OpAccess.COND_WRITE), STORE),
    **dict.fromkeys((OpAccess.READ_WRITE, OpAccess.READ_COND_WRITE), LOAD | STORE),
}
_WRITES = {access for access, kind in _KINDS.items() if kind & STORE}
# A conditional write, as of `cmov`, may keep the old value, and so counts as a read too.
_READS = {access for access, kind in _KINDS.items() if kind & LOAD} | {OpAccess.COND_WRITE}
_INFO = InstructionInfoFactory()
# Several analyses visit each instruction, and asking iced-x86 about one takes microseconds. Two
# instructions compare equal if they differ only in their addresses, which the effects ignore.
_CACHED_INSTRUCTIONS = 4096


@dataclass(frozen=True)
class MemoryOperand:
    """The address `segment + base + index * scale + displacement`. An absent register is 0."""

    segment: Register | None
    base: IcedRegister
    index: IcedRegister
    scale: int
    displacement: int  # If `is_rip_relative`, the decoder has already added the next address.
    is_rip_relative: bool = False


class MemoryAccess(NamedTuple):
    """One access that an instruction makes."""

    kind: int  # LOAD, STORE, both, or PREFETCH, as in perf's data_src
    operand: MemoryOperand
    is_locked: bool = False


class Outputs(NamedTuple):
    """What an instruction may overwrite."""

    gprs: tuple[Register, ...]
    memory: bool  # whether its first operand is in memory, and is written


@lru_cache(_CACHED_INSTRUCTIONS)
def has_memory_operand(instruction: Instruction) -> bool:
    """Whether it has an operand in brackets. `lea` and `nop` have one, but do not access it."""
    return any(instruction.op_kind(i) == OpKind.MEMORY for i in range(instruction.op_count))


def memory_operand(instruction: Instruction) -> MemoryOperand:
    """Its operand in brackets."""
    is_rip_relative = instruction.is_ip_rel_memory_operand
    return MemoryOperand(
        _SEGMENTS.get(instruction.memory_segment),
        iced_x86.Register.NONE if is_rip_relative else instruction.memory_base,
        instruction.memory_index,
        instruction.memory_index_scale,
        instruction.memory_displacement,
        is_rip_relative,
    )


@lru_cache(_CACHED_INSTRUCTIONS)
def memory_accesses(instruction: Instruction) -> tuple[MemoryAccess, ...]:
    """The accesses that can stall an instruction. Only `movs` and `cmps` have two.

    An instruction such as `push [x]` accesses both its operand and the stack. Only the operand is
    reported, since the top of the stack is nearly always in the cache.
    """
    if instruction.mnemonic in PREFETCHES:
        return (MemoryAccess(PREFETCH, memory_operand(instruction)),)
    used = [each for each in _INFO.info(instruction).used_memory() if each.access in _KINDS]
    if not used:
        return ()
    if has_memory_operand(instruction):
        kind = STORE if instruction.mnemonic == Mnemonic.POP else _KINDS[used[0].access]
        is_locked = instruction.has_lock_prefix or instruction.mnemonic == Mnemonic.XCHG
        return (MemoryAccess(kind, memory_operand(instruction), is_locked),)
    return tuple(
        MemoryAccess(
            _KINDS[each.access],
            MemoryOperand(_SEGMENTS.get(each.segment), each.base, each.index, 1, each.displacement),
        )
        for each in used[:2]
    )


def is_rep_string(instruction: Instruction) -> bool:
    """Whether it is a string instruction with a `rep` prefix, such as `rep movsb`."""
    repeats = instruction.has_rep_prefix or instruction.has_repne_prefix
    return repeats and instruction.is_string_instruction


@lru_cache(_CACHED_INSTRUCTIONS)
def registers_used(instruction: Instruction) -> tuple[frozenset[int], frozenset[int]]:
    """The registers that it may read and those that it may write, vector registers included."""
    read: set[int] = set()
    written: set[int] = set()
    for each in _INFO.info(instruction).used_registers():
        if (register := DWARF_NUMBER.get(each.register)) is not None:
            if each.access in _WRITES:
                written.add(register)
            if each.access in _READS:
                read.add(register)
    return frozenset(read), frozenset(written)


@lru_cache(_CACHED_INSTRUCTIONS)
def gprs_used(instruction: Instruction) -> tuple[frozenset[Register], frozenset[Register]]:
    """The general-purpose registers that it may read, and those that it may write."""
    read, written = (
        frozenset(GPRS[number] for number in numbers if number < GPR_COUNT)
        for numbers in registers_used(instruction)
    )
    return read, written


def input_operands(instruction: Instruction) -> list[int]:
    """The positions of the operands whose values can affect its result."""
    info = _INFO.info(instruction)
    return [at for at in range(instruction.op_count) if info.op_access(at) != OpAccess.WRITE]


_outputs_cache: dict[tuple[int, ...], Outputs] = {}  # bounded by the forms of the instruction set


def outputs(instruction: Instruction) -> Outputs:
    """What it may overwrite. This is cached, for analyses that visit whole functions."""
    key = instruction.code, instruction.op0_register, instruction.op1_register, instruction.op0_kind
    # A string instruction also writes RCX if it has a `rep` prefix, which is not in the key.
    if key not in _outputs_cache or instruction.is_string_instruction:
        info = _INFO.info(instruction)
        written = (each.register for each in info.used_registers() if each.access in _WRITES)
        stores = instruction.op0_kind == OpKind.MEMORY and info.op0_access in _WRITES
        _outputs_cache[key] = Outputs(tuple(GPR[each] for each in written if each in GPR), stores)
    return _outputs_cache[key]


def uses_result_of(consumer: Instruction, producer: Instruction) -> bool:
    """Whether `consumer` always reads the register that is the first operand of `producer`."""
    result = RegisterExt.full_register(producer.op0_register)
    used = _INFO.info(consumer).used_registers()
    read = (each.register for each in used if _KINDS.get(each.access, 0) & LOAD)
    return result in map(RegisterExt.full_register, read)
