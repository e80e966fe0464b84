"""Symbolic execution of straight-line code, which relates the registers before and after it.

Integer arithmetic of 32 and 64 bits is modelled exactly, because a recipe must reproduce the
address that the CPU computed. The result of any other instruction is opaque.
"""

import iced_x86
from iced_x86 import Instruction, MemorySizeExt, Mnemonic, OpKind, RegisterExt

from memtrace.model.perf.datasrc import STORE
from memtrace.timer.recipe import Operation
from memtrace.timer.x86.values import (
    ZERO_VALUE,
    Atom,
    SymbolicValue,
    combine,
    number,
    opaque,
    truncate,
)
from memtrace.x86 import effects
from memtrace.x86.branches import runs_other_code
from memtrace.x86.decode import mnemonics
from memtrace.x86.effects import GPR, REGISTER_BYTES, IcedRegister, MemoryOperand
from memtrace.x86.registers import CALLER_SAVED, RAX, RBP, RDX, RSP, Register

_INITIAL = {
    register: opaque(frozenset([register]))
    for register in (*GPR.values(), Register.RIP, Register.FS, Register.GS)
}
_HIGH_BYTES = {getattr(iced_x86.Register, name) for name in ("AH", "BH", "CH", "DH")}
_BITWISE = {Mnemonic.AND: Operation.AND, Mnemonic.OR: Operation.OR, Mnemonic.XOR: Operation.XOR}
_SIGNS = {Mnemonic.ADD: 1, Mnemonic.INC: 1, Mnemonic.SUB: -1, Mnemonic.DEC: -1}
_MOVES, _SIGN_EXTENSIONS = mnemonics("mov movzx"), mnemonics("movsx movsxd")
_MODELLED = {*_BITWISE, *_SIGNS, *_MOVES, *_SIGN_EXTENSIONS, *mnemonics("shl sal shr sar lea imul")}


def _sign_extend(value: SymbolicValue, bits: int) -> SymbolicValue:
    return value if value.bits < bits else combine(Operation.SIGN_EXTEND, value, number(64 - bits))


def _may_alias(loaded: SymbolicValue, stored: SymbolicValue, size: int) -> bool:
    """Whether a store may overlap a loaded word. It is assumed not to without a common base."""
    if loaded.terms == stored.terms:
        return -8 < loaded.constant - stored.constant < size
    return any(factor == 1 == stored.terms.get(atom) for atom, factor in loaded.terms.items())


class SymbolicExecutor:
    """The contents of the registers, in terms of what they held before the first instruction."""

    def __init__(self, ip: int) -> None:
        """`ip` is the sample's offset in the window. RIP stands for that address throughout."""
        self._ip = ip
        self.registers = dict(_INITIAL)
        self._loads: list[Atom] = []

    def _read_register(self, register: IcedRegister) -> SymbolicValue:
        if register not in GPR or register in _HIGH_BYTES:  # such as the vector index of a gather
            return opaque(frozenset())
        return truncate(self.registers[GPR[register]], 8 * REGISTER_BYTES[register])

    def _effective_address(self, operand: MemoryOperand) -> SymbolicValue:
        """The address without its segment, as `lea` computes it."""
        value = number(operand.displacement)
        if operand.is_rip_relative:
            return value.plus(_INITIAL[Register.RIP]).plus(number(-self._ip))
        for register, scale in ((operand.base, 1), (operand.index, operand.scale)):
            if register:
                value = value.plus(self._read_register(register), scale)
        is_32_bit = RegisterExt.is_gpr32(operand.base or operand.index)
        return truncate(value, 32) if is_32_bit else value

    def address(self, operand: MemoryOperand) -> SymbolicValue:
        """The address that an operand refers to in the current state."""
        value = self._effective_address(operand)
        return value.plus(_INITIAL[operand.segment]) if operand.segment else value

    def _load(self, instruction: Instruction) -> SymbolicValue:
        """A recipe can repeat a load, provided that its address is in ordinary RAM."""
        address = self.address(effects.memory_operand(instruction))
        load = Atom(address.origins, Operation.LOAD, address, ZERO_VALUE)
        self._loads.append(load)
        return truncate(SymbolicValue({load: 1}), 8 * MemorySizeExt.size(instruction.memory_size))

    def _read_operand(self, instruction: Instruction, position: int) -> SymbolicValue:
        kind = instruction.op_kind(position)
        if kind == OpKind.REGISTER:
            return self._read_register(instruction.op_register(position))
        if kind == OpKind.MEMORY:
            return self._load(instruction)
        return number(instruction.immediate(position))

    def _arithmetic(self, instruction: Instruction) -> SymbolicValue | None:
        """The result of a modelled instruction, before it is truncated to the destination."""
        mnemonic, count = instruction.mnemonic, instruction.op_count
        if mnemonic == Mnemonic.LEA:
            return self._effective_address(effects.memory_operand(instruction))
        right = self._read_operand(instruction, count - 1) if count > 1 else number(1)
        if mnemonic in _MOVES:
            return right
        if mnemonic in _SIGN_EXTENSIONS:
            if instruction.op1_kind == OpKind.MEMORY:
                return _sign_extend(right, 8 * MemorySizeExt.size(instruction.memory_size))
            return _sign_extend(right, 8 * REGISTER_BYTES[instruction.op1_register])
        left = self._read_operand(instruction, max(count - 2, 0))
        if mnemonic in _SIGNS:
            return left.plus(right, _SIGNS[mnemonic])
        if mnemonic == Mnemonic.XOR and instruction.op0_register == instruction.op1_register:
            return ZERO_VALUE
        source = GPR.get(instruction.op1_register) if count == 2 else None
        if source is not None and mnemonic in (*_BITWISE, Mnemonic.IMUL):
            # The result will be truncated, so the source need not be, and then it fits in one step.
            right = self.registers[source]
        if mnemonic in _BITWISE:
            bits = (min if mnemonic == Mnemonic.AND else max)(left.bits, right.bits)
            return combine(_BITWISE[mnemonic], left, right, bits)
        if mnemonic == Mnemonic.IMUL:
            if right.terms:
                return combine(Operation.MUL, left, right)
            return ZERO_VALUE.plus(left, right.constant)
        if right.terms:  # a shift by a variable count
            return None
        width = 8 * REGISTER_BYTES[instruction.op0_register]
        shift = right.constant % width
        if mnemonic == Mnemonic.SAR:
            return _sign_extend(combine(Operation.SHR, left, number(shift)), width - shift)
        if mnemonic == Mnemonic.SHR:
            return combine(Operation.SHR, left, number(shift), max(left.bits - shift, 0))
        return ZERO_VALUE.plus(left, 1 << shift)

    def _known_results(self, instruction: Instruction) -> dict[Register, SymbolicValue]:
        """The new contents of those registers whose change is modelled."""
        registers, mnemonic = self.registers, instruction.mnemonic
        if mnemonic in _MODELLED and instruction.op0_register in GPR:
            bits = 8 * REGISTER_BYTES[instruction.op0_register]
            widens = mnemonic == Mnemonic.IMUL and instruction.op_count == 1
            if bits >= 32 and not widens and (result := self._arithmetic(instruction)) is not None:
                return {GPR[instruction.op0_register]: truncate(result, bits)}
        elif mnemonic == Mnemonic.DIV and registers[RDX] == ZERO_VALUE:  # as in `hash % buckets`
            if RegisterExt.is_gpr64(instruction.op0_register):
                divisor = self._read_register(instruction.op0_register)
                return {RDX: combine(Operation.REMAINDER, registers[RAX], divisor)}
        elif mnemonic == Mnemonic.CDQE:
            return {RAX: _sign_extend(registers[RAX], 32)}
        elif mnemonic == Mnemonic.LEAVE:
            return {RSP: registers[RBP].plus(number(8))}
        elif runs_other_code(instruction):
            return {RSP: registers[RSP]}
        elif increment := instruction.stack_pointer_increment:
            if mnemonic != Mnemonic.POP or GPR.get(instruction.op0_register) != RSP:
                return {RSP: registers[RSP].plus(number(increment))}
        elif instruction.is_string_instruction:
            # Only the last element is modelled, and the direction flag is assumed to be clear.
            size = number(MemorySizeExt.size(instruction.memory_size))
            pointers = (GPR[each.operand.base] for each in effects.memory_accesses(instruction))
            return {pointer: registers[pointer].plus(size) for pointer in pointers}
        return {}

    def execute(self, instruction: Instruction) -> None:
        """Apply the effects of one instruction."""
        read, written = effects.gprs_used(instruction)
        results = self._known_results(instruction)
        if runs_other_code(instruction):
            written |= CALLER_SAVED
        if self._loads:
            for access in effects.memory_accesses(instruction):
                if access.kind & STORE:
                    size = MemorySizeExt.size(instruction.memory_size)  # This is 0 for a push.
                    self._invalidate_loads(self.address(access.operand), max(size, 8))
        if unknown := written - results.keys():
            origins = frozenset().union(*(self.registers[each].origins for each in read))
            results |= {register: opaque(origins) for register in unknown}
        self.registers |= results

    def _invalidate_loads(self, stored: SymbolicValue, size: int) -> None:
        """Make earlier loads opaque if a store may have overwritten what they read."""
        for load in self._loads:
            if load.left and _may_alias(load.left, stored, size):
                load.operation = None
