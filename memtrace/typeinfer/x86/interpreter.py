"""Abstract interpretation of a function: the value of each register before each instruction.

This is one pass over the basic blocks in reverse postorder, much like the construction of SSA form.
Where paths join, differing values become phi functions. At a loop header every value becomes one,
and its input from the back edge is added at the end, so there is no iteration to a fixed point.
Stack slots are tracked like registers, so that a pointer keeps its identity when it is spilled.

The aim is to follow pointers, not to compute exact results, so overflow and truncation are ignored.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import iced_x86
from iced_x86 import Instruction, MemorySizeExt, Mnemonic, OpKind

from memtrace.elf.file import Elf
from memtrace.typeinfer.values import (
    FRAME,
    IMAGE,
    THREAD,
    ZERO,
    AlignedTerm,
    EntryValue,
    ExternalAddress,
    IntegerTerm,
    LinearValue,
    LoadedTerm,
    Phi,
    ReturnValue,
    Term,
    term_value,
)
from memtrace.x86.blocks import BasicBlock, FunctionGraph
from memtrace.x86.decode import mnemonics, signed
from memtrace.x86.effects import GPR, REGISTER_BYTES, outputs
from memtrace.x86.registers import GPR_COUNT, RAX, RBP, RDI, RDX, RSP

_GLOB_DAT, _RELATIVE, _DTPMOD64, _TPOFF64 = 6, 8, 16, 18  # the R_X86_64_* relocation types
_MAX_TERMS = 8  # A longer sum is replaced by a new term.
_MAX_SLOTS = 256
_SMALL_VARIABLE = 24  # bytes that a callee is assumed to overwrite, given an address in the frame
# Once the stack pointer has been aligned, its distance from the CFA is unknown. The frame is then
# assumed to continue this far below, where it cannot collide with known slots.
_REALIGNED = 1 << 32
_FRAME_TERMS, _IMAGE_TERMS = term_value(FRAME).terms, term_value(IMAGE).terms


class MemoryCopy(NamedTuple):
    """At `ip`, the word at `address` is known to hold `value`."""

    value: LinearValue
    address: LinearValue
    ip: int


class _BlockState(NamedTuple):
    """The state at the end of a basic block."""

    registers: list[LinearValue]
    slots: dict[int, LinearValue]  # by their offset from the CFA


class FunctionInterpreter:
    """Interprets a function on construction, and keeps the results."""

    def __init__(self, graph: FunctionGraph, elf: Elf) -> None:
        self._elf = elf
        self.before: dict[int, tuple[LinearValue, ...]] = {}  # by an instruction's address
        self.phis: list[Phi] = []
        self.copies: list[MemoryCopy] = []
        self.calls: list[Instruction] = []
        self.escaped: set[int] = set()  # the offsets of the slots whose addresses are taken
        self._registers: list[LinearValue] = []
        self._slots: dict[int, LinearValue] = {}
        self._after: dict[BasicBlock, _BlockState] = {}
        self._loop_headers: list[tuple[BasicBlock, dict[int, Phi], dict[int, Phi]]] = []
        for block in graph.blocks:
            self._enter(block, block is graph.entry)
            for instruction in block.instructions:
                self.before[instruction.ip] = tuple(self._registers)
                _HANDLERS.get(instruction.mnemonic, FunctionInterpreter._clobber)(self, instruction)
            self._after[block] = _BlockState(self._registers, self._slots)
        self._close_loops()

    def most_common_value(self, register: int) -> LinearValue:
        """A register's most common value. For RSP and RBP, it is that after the prologue."""
        return Counter(each[register] for each in self.before.values()).most_common(1)[0][0]

    def _new_phi(self, values: list[LinearValue], ips: list[int]) -> Phi:
        self.phis.append(phi := Phi(list(zip(values, ips, strict=True))))
        return phi

    def _enter(self, block: BasicBlock, is_entry: bool) -> None:
        """Set up the state at the start of a block, from the predecessors already visited."""
        earlier = [each for each in block.predecessors if each.order < block.order]
        states = [self._after[each] for each in earlier]
        ips = [_last_ip(each) for each in earlier]
        if not states:
            registers = [term_value(Term()) for _ in range(GPR_COUNT)]
            if is_entry:
                registers = [term_value(EntryValue(register)) for register in range(GPR_COUNT)]
                registers[RSP] = term_value(FRAME, -8)
            elif self.before:  # a landing pad, or the target of a jump that was not resolved
                registers[RSP] = next(reversed(self._after.values())).registers[RSP]
            states, ips = [_BlockState(registers, {})], [_last_ip(block)]
        self._registers, self._slots = list(states[0].registers), dict(states[0].slots)
        if len(states) > 1:
            self._join(states, ips)
        if len(earlier) < len(block.predecessors):
            self._open_loop(block, ips[0])

    def _join(self, states: list[_BlockState], ips: list[int]) -> None:
        columns = zip(*(state.registers for state in states), strict=True)
        for register, values in enumerate(columns):
            if values.count(values[0]) < len(values) and register != RSP:
                self._registers[register] = term_value(self._new_phi(list(values), ips))
        for offset, value in states[0].slots.items():
            held = [state.slots[offset] for state in states if offset in state.slots]
            if len(held) < len(states):
                del self._slots[offset]
            elif held.count(value) < len(held):
                self._slots[offset] = term_value(self._new_phi(held, ips))

    def _open_loop(self, block: BasicBlock, ip: int) -> None:
        """The back edges are not known yet, so make a phi function of all but RSP and the frame."""
        registers: dict[int, Phi] = {}
        for register, value in enumerate(self._registers):
            is_frame_pointer = register == RBP and value == term_value(FRAME, -16)
            if register != RSP and not is_frame_pointer:
                registers[register] = self._new_phi([value], [ip])
                self._registers[register] = term_value(registers[register])
        slots = {offset: self._new_phi([value], [ip]) for offset, value in self._slots.items()}
        self._slots = {offset: term_value(phi) for offset, phi in slots.items()}
        self._loop_headers.append((block, registers, slots))

    def _close_loops(self) -> None:
        """Give the phi functions of each loop header their inputs from the back edges."""
        for block, registers, slots in self._loop_headers:
            for latch in (each for each in block.predecessors if each.order >= block.order):
                state, ip = self._after[latch], _last_ip(latch)
                for register, phi in registers.items():
                    phi.inputs.append((state.registers[register], ip))
                for offset, phi in slots.items():
                    value = state.slots.get(offset) or term_value(
                        LoadedTerm(term_value(FRAME, offset), ip)
                    )
                    phi.inputs.append((value, ip))

    def _address(self, instruction: Instruction, registers: Sequence[LinearValue]) -> LinearValue:
        displacement = signed(instruction.memory_displacement)
        if instruction.is_ip_rel_memory_operand:
            return LinearValue(_IMAGE_TERMS, displacement)
        base, index = instruction.memory_base, instruction.memory_index
        value = (
            registers[GPR[base]].shifted(displacement) if base else LinearValue((), displacement)
        )
        if index:  # In a gather, this is a vector register.
            scaled = registers[GPR[index]] if index in GPR else term_value(IntegerTerm())
            value = value.plus(scaled, instruction.memory_index_scale)
        if instruction.segment_prefix == iced_x86.Register.FS:
            return value.plus(term_value(THREAD, self._elf.thread_block_size))
        return value

    def address_of(self, instruction: Instruction) -> LinearValue:
        """The address of an instruction's memory operand."""
        return self._address(instruction, self.before[instruction.ip])

    def _from_got(self, address: int) -> LinearValue | None:
        """What the dynamic linker stores in a slot of the GOT: an address, or a TLS offset."""
        relocation = self._elf.relocation(address) if self._elf.is_got(address) else None
        if relocation and relocation.kind in (_GLOB_DAT, _RELATIVE):
            if relocation.value is None:
                return term_value(ExternalAddress(relocation.name))
            return term_value(IMAGE, relocation.value)
        if relocation and relocation.kind == _TPOFF64:
            if relocation.value is None:
                external = term_value(
                    ExternalAddress(relocation.name), -self._elf.thread_block_size
                )
                return external.plus(term_value(THREAD), -1)
            return ZERO.shifted(relocation.value - self._elf.thread_block_size)
        return None

    def _load(self, instruction: Instruction) -> LinearValue:
        address = self._address(instruction, self._registers)
        size = MemorySizeExt.size(instruction.memory_size)
        if address.terms == _FRAME_TERMS and (held := self._slots.get(address.constant)):
            if size == 8:
                self.copies.append(MemoryCopy(held, address, instruction.ip))
            return held if size >= 4 else term_value(IntegerTerm())
        if size != 8:
            return term_value(IntegerTerm())
        if address.terms == _IMAGE_TERMS and (linked := self._from_got(address.constant)):
            return linked
        if address == term_value(THREAD, self._elf.thread_block_size):  # fs:0 points to itself.
            return address
        return term_value(LoadedTerm(address, instruction.ip))

    def _read(self, instruction: Instruction, position: int) -> LinearValue:
        kind = instruction.op_kind(position)
        if kind == OpKind.REGISTER:
            register = instruction.op_register(position)
            if register in GPR and REGISTER_BYTES[register] >= 4:
                return self._registers[GPR[register]]
            return term_value(IntegerTerm())
        if kind == OpKind.MEMORY:
            return self._load(instruction)
        return LinearValue((), signed(instruction.immediate(position)))

    def _store(self, address: LinearValue, size: int, value: LinearValue | None) -> None:
        """Only stores to the frame are tracked. None means that the value is unknown."""
        if address.terms == _FRAME_TERMS:
            for offset in range(address.constant & -4, address.constant + size, 4):
                self._slots.pop(offset, None)
            if value and size >= 4 and len(self._slots) < _MAX_SLOTS:
                self._slots[address.constant] = value

    def _write(self, instruction: Instruction, value: LinearValue) -> None:
        """Assign a result to the instruction's first operand."""
        if len(value.terms) > _MAX_TERMS or value.constant.bit_length() > 64:
            value = term_value(Term())
        register = instruction.op0_register
        if register in GPR:
            if REGISTER_BYTES[register] < 4:
                value = term_value(IntegerTerm())
            elif value.terms[:1] == _FRAME_TERMS and GPR[register] != RSP:
                self.escaped.add(value.constant)
            self._registers[GPR[register]] = value
        elif instruction.op0_kind == OpKind.MEMORY:
            address = self._address(instruction, self._registers)
            size = MemorySizeExt.size(instruction.memory_size)
            self._store(address, size, value)
            if size == 8 and value.terms:
                self.copies.append(MemoryCopy(value, address, instruction.ip))

    def _clobber(self, instruction: Instruction) -> None:
        """An instruction that is not modelled makes whatever it writes unknown."""
        written, stores = outputs(instruction)
        if stores and self._slots:
            size = MemorySizeExt.size(instruction.memory_size)
            self._store(self._address(instruction, self._registers), size, None)
        is_wide = REGISTER_BYTES[instruction.op0_register] == 8
        for register in written:
            if register != RSP:
                self._registers[register] = term_value(Term() if is_wide else IntegerTerm())

    def _skip(self, instruction: Instruction) -> None:
        """For common instructions that change no tracked value."""

    def _move(self, instruction: Instruction) -> None:
        self._write(instruction, self._read(instruction, 1))

    def _lea(self, instruction: Instruction) -> None:
        self._write(instruction, self._address(instruction, self._registers))

    def _add(self, instruction: Instruction) -> None:
        if instruction.op0_register == iced_x86.Register.RSP and instruction.op1_register:
            return  # This allocates a variable-length array, and the frame is assumed to stay.
        sign = 1 if instruction.mnemonic in (Mnemonic.ADD, Mnemonic.INC) else -1
        step = self._read(instruction, 1) if instruction.op_count == 2 else LinearValue((), 1)
        self._write(instruction, self._read(instruction, 0).plus(step, sign))

    def _negate(self, instruction: Instruction) -> None:
        value = self._read(instruction, 0).times(-1)
        self._write(
            instruction, value.shifted(-1) if instruction.mnemonic == Mnemonic.NOT else value
        )

    def _multiply(self, instruction: Instruction) -> None:
        count = instruction.op_count
        if count == 1:
            self._clobber(instruction)
            return
        left, right = self._read(instruction, count - 2), self._read(instruction, count - 1)
        if left.terms and right.terms:
            self._write(
                instruction, term_value(IntegerTerm()).times(_divisor(left) * _divisor(right))
            )
        elif left.terms:
            self._write(instruction, left.times(right.constant))
        else:
            self._write(instruction, right.times(left.constant))

    def _shift_left(self, instruction: Instruction) -> None:
        if instruction.op1_kind == OpKind.IMMEDIATE8:
            self._write(
                instruction, self._read(instruction, 0).times(1 << instruction.immediate8 % 64)
            )
        else:
            self._write(instruction, term_value(IntegerTerm()))

    def _and(self, instruction: Instruction) -> None:
        left, right = self._read(instruction, 0), self._read(instruction, 1)
        if instruction.op0_register == iced_x86.Register.RSP:
            self._registers[RSP] = left.shifted(-_REALIGNED)
        elif (
            not right.terms and right.constant < 0 and REGISTER_BYTES[instruction.op0_register] == 8
        ):
            rounded = AlignedTerm(left, instruction.ip, right.constant & -right.constant)
            self._write(instruction, term_value(rounded))
        else:
            self._write(
                instruction,
                term_value(IntegerTerm()).times(max(_alignment(left), _alignment(right))),
            )

    def _or(self, instruction: Instruction) -> None:
        """Compilers add with `or` where the low bits are known to be clear."""
        left, right = self._read(instruction, 0), self._read(instruction, 1)
        if not right.terms and 0 <= right.constant < _alignment(left):
            self._write(instruction, left.shifted(right.constant))
        else:
            self._clobber(instruction)

    def _xor(self, instruction: Instruction) -> None:
        if instruction.op0_register and instruction.op0_register == instruction.op1_register:
            self._write(instruction, ZERO)
        else:
            self._clobber(instruction)

    def _conditional_move(self, instruction: Instruction) -> None:
        values = [self._read(instruction, 0), self._read(instruction, 1)]
        self._write(instruction, term_value(self._new_phi(values, [instruction.ip] * 2)))

    def _exchange(self, instruction: Instruction) -> None:
        if instruction.op1_register not in GPR:
            return
        first, second = self._read(instruction, 0), self._read(instruction, 1)
        self._write(instruction, second)
        self._registers[GPR[instruction.op1_register]] = first

    def _push(self, instruction: Instruction) -> None:
        self._registers[RSP] = self._registers[RSP].shifted(-8)
        self._store(self._registers[RSP], 8, None)

    def _pop(self, instruction: Instruction) -> None:
        if instruction.op0_register in GPR:
            self._registers[GPR[instruction.op0_register]] = term_value(Term())
        self._registers[RSP] = self._registers[RSP].shifted(8)

    def _leave(self, instruction: Instruction) -> None:
        self._registers[RSP] = self._registers[RBP].shifted(8)

    def _thread_local(self, argument: LinearValue) -> LinearValue | None:
        """The result of __tls_get_addr, if `argument` points to a module and offset in the GOT."""
        if argument.terms != _IMAGE_TERMS or not self._elf.is_got(at := argument.constant):
            return None
        if not (module := self._elf.relocation(at)) or module.kind != _DTPMOD64:
            return None
        if not (offset := self._elf.relocation(at + 8)):
            return term_value(THREAD, int.from_bytes(self._elf.read(at + 8, 8), "little"))
        return (
            term_value(ExternalAddress(offset.name))
            if offset.value is None
            else term_value(THREAD, offset.value)
        )

    def _call(self, instruction: Instruction) -> None:
        """Only RAX and RDX change: code reads another register only if the callee preserves it."""
        self.calls.append(instruction)
        returned = self._thread_local(self._registers[RDI])
        self._registers[RAX] = returned or term_value(ReturnValue(instruction.ip, 0))
        self._registers[RDX] = term_value(ReturnValue(instruction.ip, 1))
        for start in self.escaped if self._slots else ():
            # The callee may write to a variable of any size at `start`. Pointers further up can
            # stay, since a replacement would have the same type. Constants are dropped, since a
            # null pointer would say nothing about the type of its replacement.
            for offset, value in list(self._slots.items()):
                if offset >= start and (offset < start + _SMALL_VARIABLE or not value.terms):
                    del self._slots[offset]


def _last_ip(block: BasicBlock) -> int:
    """The address of its last instruction, or of a jump to it if it is a dispatcher."""
    while not block.instructions:
        block = block.predecessors[0]
    return block.instructions[-1].ip


def _divisor(value: LinearValue) -> int:
    """The largest number that a value is known to be a multiple of."""
    return math.gcd(value.constant, *(factor for _, factor in value.terms)) or 1


def _alignment(value: LinearValue) -> int:
    """The largest power of two that a value is known to be a multiple of."""
    divisor = _divisor(value)
    return divisor & -divisor


_CMOVS = " ".join(name for name in vars(Mnemonic) if name.startswith("CMOV"))
_HANDLERS: dict[int, Callable[[FunctionInterpreter, Instruction], None]] = {
    mnemonic: handler
    for names, handler in {
        "cmp test nop cdqe jmp je jne ret": FunctionInterpreter._skip,
        "mov movzx movsx movsxd": FunctionInterpreter._move,
        "lea": FunctionInterpreter._lea,
        "add sub inc dec": FunctionInterpreter._add,
        "neg not": FunctionInterpreter._negate,
        "imul": FunctionInterpreter._multiply,
        "shl sal": FunctionInterpreter._shift_left,
        "and": FunctionInterpreter._and,
        "or": FunctionInterpreter._or,
        "xor": FunctionInterpreter._xor,
        _CMOVS: FunctionInterpreter._conditional_move,
        "xchg": FunctionInterpreter._exchange,
        "push": FunctionInterpreter._push,
        "pop": FunctionInterpreter._pop,
        "leave": FunctionInterpreter._leave,
        "call": FunctionInterpreter._call,
    }.items()
    for mnemonic in mnemonics(names)
}
