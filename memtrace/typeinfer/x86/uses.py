"""What an instruction reveals about its memory operand: size, kind of number and bit mask.

These choose between members that share an address, such as those of a union or several bit-fields.
The mask of a bit-field is recognised from the shifts and masks around the load or store.
"""

from collections.abc import Callable

from iced_x86 import Instruction, MemorySize, MemorySizeExt, Mnemonic, OpKind

from memtrace.dwarf.types import TypeKind
from memtrace.typeinfer.paths import OperandUse
from memtrace.typeinfer.values import LinearValue
from memtrace.x86.decode import mnemonics
from memtrace.x86.effects import GPR, PREFETCHES, has_memory_operand
from memtrace.x86.registers import Register

_MOVES = mnemonics("mov movzx movsx")
_ARITHMETIC = mnemonics("add sub adc sbb imul mul idiv div inc dec cmp and or xor test xadd movsxd")
_FLOATS = (MemorySize.FLOAT32, MemorySize.FLOAT64, MemorySize.FLOAT80)
# Compilers also use these floating-point moves to copy data of other types.
_FLOAT_MOVES = mnemonics(
    "movss movsd vmovss vmovsd vbroadcastss vbroadcastsd movddup vmovddup insertps"
)
_NOT_IMMEDIATE = (OpKind.REGISTER, OpKind.MEMORY)
_SHIFTS = mnemonics("shr sar")
_MAX_DISTANCE = 10  # the most instructions between a bit-field's load and its store

AddressOf = Callable[[Instruction], LinearValue]


def has_operand(instruction: Instruction) -> bool:
    """Whether it accesses memory through an operand in brackets."""
    only_computes = instruction.mnemonic in (Mnemonic.LEA, Mnemonic.NOP)
    return not only_computes and has_memory_operand(instruction)


def _immediate(instruction: Instruction) -> int | None:
    if instruction.op_count != 2 or instruction.op1_kind in _NOT_IMMEDIATE:
        return None
    return instruction.immediate(1)


def _same_address(one: Instruction, other: Instruction, address_of: AddressOf) -> bool:
    return has_operand(one) and has_operand(other) and address_of(one) == address_of(other)


def _all_bits(instruction: Instruction) -> int:
    return (1 << 8 * MemorySizeExt.size(instruction.memory_size)) - 1


def _changed_bits(load: Instruction, between: list[Instruction], store: Instruction) -> int:
    """The bits that a read-modify-write sequence changes, or 0 if that cannot be told.

    Code writes a bit-field by loading only the other bits, or by clearing or setting its own.
    """
    if unloaded := _all_bits(store) & ~_all_bits(load):
        return unloaded
    register = GPR.get(load.op0_register)
    for instruction in between:
        mask = _immediate(instruction)
        if mask is not None and GPR.get(instruction.op0_register) == register:
            if instruction.mnemonic == Mnemonic.AND:
                return ~mask & _all_bits(store)
            if instruction.mnemonic == Mnemonic.OR:
                return mask & _all_bits(store)
    return 0


def _read_bits(following: list[Instruction], register: Register | None) -> int:
    """The bits of a loaded register that shifts and a mask extract, before any other use of it."""
    shift = 0
    for instruction in following:
        operands = map(instruction.op_register, range(instruction.op_count))
        used = (*operands, instruction.memory_base, instruction.memory_index)
        if register not in map(GPR.get, used):
            continue
        number = _immediate(instruction)
        if number is not None and instruction.mnemonic in _SHIFTS:
            shift += number % 64
        elif number is not None and instruction.mnemonic in (Mnemonic.AND, Mnemonic.TEST):
            return number << shift
        else:
            break
    return -1 << shift if shift else 0


def _bit_mask(instruction: Instruction, block: list[Instruction], address_of: AddressOf) -> int:
    """The mask of the bits that an access is meant for, or 0 if it may be meant for all."""
    if (mask := _immediate(instruction)) is not None:
        if instruction.mnemonic in (Mnemonic.TEST, Mnemonic.OR, Mnemonic.XOR):
            return mask & _all_bits(instruction)
        return ~mask & _all_bits(instruction) if instruction.mnemonic == Mnemonic.AND else 0
    if instruction.mnemonic not in _MOVES:
        return 0
    at = next(at for at, each in enumerate(block) if each is instruction)
    if instruction.op0_kind == OpKind.MEMORY:
        for earlier in reversed(range(max(at - _MAX_DISTANCE, 0), at)):
            load = block[earlier]
            if load.op0_register and _same_address(load, instruction, address_of):
                return _changed_bits(load, block[earlier + 1 : at], instruction)
        return 0
    following, register = block[at + 1 : at + _MAX_DISTANCE], GPR.get(instruction.op0_register)
    for later, store in enumerate(following):
        if store.op0_kind == OpKind.MEMORY and _same_address(store, instruction, address_of):
            return _changed_bits(instruction, following[:later], store)
    return _read_bits(following, register) & _all_bits(instruction)


def use_of(instruction: Instruction, block: list[Instruction], address_of: AddressOf) -> OperandUse:
    """Describe the access of an instruction with a memory operand. `block` is its basic block."""
    if instruction.mnemonic in PREFETCHES:
        return OperandUse()
    size, kind = MemorySizeExt.size(instruction.memory_size), None
    if instruction.memory_size in _FLOATS and instruction.mnemonic not in _FLOAT_MOVES:
        kind = TypeKind.FLOAT
    elif instruction.mnemonic in _ARITHMETIC:
        kind = TypeKind.INTEGER
    bits = _bit_mask(instruction, block, address_of) if size <= 8 else 0
    return OperandUse(size, kind, bits, instruction.mnemonic in _FLOAT_MOVES)
