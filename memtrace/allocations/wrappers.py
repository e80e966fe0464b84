"""Decides from its machine code whether a function is only a wrapper around an allocation.

A wrapper takes the block's size from its caller, and returns the block as it received it. It may
check the block, count it, clear it or put a header before it. It does not fill it in or store it.

This is a forward dataflow analysis. For each register and stack slot, it tracks which of the
function's arguments the value depends on, and whether it points into the block or the stack.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from iced_x86 import Instruction, Mnemonic, OpKind

from memtrace.elf.file import Elf
from memtrace.x86.branches import is_call, is_return
from memtrace.x86.cfg import ControlFlowGraph
from memtrace.x86.decode import decode_reachable, signed
from memtrace.x86.effects import DWARF_NUMBER, IcedRegister, input_operands, outputs, registers_used
from memtrace.x86.registers import ARGUMENT_REGISTERS, CALLER_SAVED, RAX, RBP, RDI, RSP

MAX_STEPS = 4000  # A function that needs more is no wrapper.
_STACK, _BLOCK = "stack", "block"
_IMMEDIATES = (OpKind.IMMEDIATE8TO64, OpKind.IMMEDIATE32TO64)


@dataclass(frozen=True)
class _Provenance:
    """The abstract value of a register or a stack slot."""

    arguments: frozenset[int] = frozenset()  # the argument registers that it is computed from
    base: str | None = None  # what it may point into
    offset: int | None = None  # from the block's start or the initial stack pointer, if known

    def plus(self, amount: int | None) -> "_Provenance":
        """Add a constant, or with None, an unknown amount."""
        if self.offset is None or amount is None:
            return replace(self, offset=None)
        return replace(self, offset=self.offset + amount)

    def join(self, other: "_Provenance") -> "_Provenance":
        """Return a value that may be either. A pointer into the block takes precedence."""
        pointers = [each for each in (self, other) if each.base == _BLOCK]
        pointers = pointers or [each for each in (self, other) if each.base]
        offsets = {each.offset for each in pointers}
        base = pointers[0].base if pointers else None
        offset = offsets.pop() if len(offsets) == 1 else None
        return _Provenance(self.arguments | other.arguments, base, offset)

    @property
    def stack_slot(self) -> tuple[int] | None:
        """The key in a state of the stack slot that it points to."""
        return (self.offset,) if self.base == _STACK and self.offset is not None else None


_UNRELATED = _Provenance()
_State = dict[int | tuple[int] | None, _Provenance]  # by register, or by a slot's (offset,)

# Tells whether a call is of memset or a similar function, which returns its first argument.
ReturnsArgument = Callable[[Instruction], bool]


class SizeConvention(NamedTuple):
    """How a call passes the size to its callee, and receives the block."""

    size_registers: frozenset[int]
    by_reference: bool = False  # whether the first argument receives it, as in posix_memalign


class BlockFlow(NamedTuple):
    """What a function does around one call that allocates."""

    returns_block: bool  # unchanged, and without keeping it
    size_arguments: frozenset[int]  # the registers in which its own caller passes the size


def _register(state: _State, register: IcedRegister) -> _Provenance:
    return state.get(DWARF_NUMBER.get(register), _UNRELATED)


def _address(state: _State, instruction: Instruction) -> _Provenance:
    base = _register(state, instruction.memory_base)
    if not instruction.memory_index:
        return base.plus(signed(instruction.memory_displacement))
    return base.join(_register(state, instruction.memory_index)).plus(None)


def _operand(state: _State, instruction: Instruction, position: int) -> _Provenance:
    kind = instruction.op_kind(position)
    if kind == OpKind.REGISTER:
        return _register(state, instruction.op_register(position))
    slot = _address(state, instruction).stack_slot if kind == OpKind.MEMORY else None
    return state.get(slot, _UNRELATED)


def _join_states(known: _State, new: _State) -> _State:
    return {key: known.get(key, _UNRELATED).join(new.get(key, _UNRELATED)) for key in known | new}


class _BlockTracer:
    """The transfer function, which also collects what happens to the block on any path."""

    def __init__(
        self,
        graph: ControlFlowGraph,
        call: int,
        convention: SizeConvention,
        returns_argument: ReturnsArgument,
    ) -> None:
        self._graph, self._call = graph, call
        self._convention, self._returns_argument = convention, returns_argument
        self.size_arguments: frozenset[int] = frozenset()
        self.returned: set[int | None] = set()  # Both sets hold offsets in the block.
        self.written: set[int | None] = set()
        self.escapes = self.is_aligned = False

    def _store(self, state: _State, address: _Provenance, value: _Provenance) -> None:
        if address.stack_slot:
            state[address.stack_slot] = value
        elif address.base == _BLOCK:
            self.written.add(address.offset)
        elif value.base == _BLOCK and address.base != _STACK:
            self.escapes = True

    def _evaluate(self, state: _State, instruction: Instruction) -> _Provenance:
        mnemonic = instruction.mnemonic
        if mnemonic == Mnemonic.MOV:
            return _operand(state, instruction, 1)
        if mnemonic == Mnemonic.LEA:
            return _address(state, instruction)
        if mnemonic in (Mnemonic.ADD, Mnemonic.SUB) and instruction.op1_kind in _IMMEDIATES:
            amount = signed(instruction.immediate(1)) * (1 if mnemonic == Mnemonic.ADD else -1)
            return _operand(state, instruction, 0).plus(amount)
        if mnemonic == Mnemonic.XOR and instruction.op0_register == instruction.op1_register:
            return _UNRELATED
        value = state.get(RAX, _UNRELATED) if mnemonic == Mnemonic.MUL else _UNRELATED
        for position in input_operands(instruction):
            value = value.join(_operand(state, instruction, position))
        self.is_aligned |= mnemonic == Mnemonic.AND and value.base == _BLOCK
        selects_an_input = instruction.condition_code or mnemonic == Mnemonic.XCHG
        return value if selects_an_input else value.plus(None)

    def _apply_call(self, state: _State, instruction: Instruction) -> None:
        first = state.get(RDI, _UNRELATED)
        is_forwarded = first.base == _BLOCK and self._returns_argument(instruction)
        result = first if is_forwarded else _UNRELATED
        if instruction.ip == self._call:
            for register in self._convention.size_registers:
                self.size_arguments |= state.get(register, _UNRELATED).arguments
            result = _Provenance(base=_BLOCK, offset=0)
            if self._convention.by_reference and first.stack_slot:
                state[first.stack_slot], result = result, _UNRELATED
        for register in CALLER_SAVED:
            state.pop(register, None)
        state[RAX] = result

    def _apply_return(self, state: _State) -> None:
        if (result := state.get(RAX, _UNRELATED)).base == _BLOCK:
            self.returned.add(result.offset)

    def transfer(self, before: _State, instruction: Instruction) -> _State:
        """Return the state after an instruction."""
        state, mnemonic, top = dict(before), instruction.mnemonic, before.get(RSP, _UNRELATED)
        if mnemonic == Mnemonic.PUSH:
            state[RSP] = top.plus(-8)
            if slot := state[RSP].stack_slot:
                state[slot] = _operand(before, instruction, 0)
        elif mnemonic == Mnemonic.POP:
            if (register := DWARF_NUMBER.get(instruction.op0_register)) is not None:
                state[register] = state.get(top.stack_slot, _UNRELATED)
            state[RSP] = top.plus(8)
        elif mnemonic == Mnemonic.LEAVE:
            state[RSP] = state.get(RBP, _UNRELATED).plus(8)
        elif is_call(instruction):
            self._apply_call(state, instruction)
        elif is_return(instruction):
            self._apply_return(state)
        elif self._graph.may_be_tail_call(instruction):
            self._apply_call(state, instruction)
            self._apply_return(state)
            return before  # for the path on which a conditional jump is not taken
        else:
            value = self._evaluate(state, instruction)
            if outputs(instruction).memory:
                self._store(state, _address(state, instruction), value)
            state.update(dict.fromkeys(registers_used(instruction)[1], value))
        return state


def trace_block(
    elf: Elf, call: int, convention: SizeConvention, returns_argument: ReturnsArgument
) -> BlockFlow:
    """Analyse the function that contains `call`, the address of a call that allocates."""
    extent = elf.function_extent(call)
    graph = ControlFlowGraph(decode_reachable(elf.read, extent.start, extent, MAX_STEPS + 1))
    tracer = _BlockTracer(graph, call, convention, returns_argument)
    initial: _State = {each: _Provenance(frozenset({each})) for each in ARGUMENT_REGISTERS}
    initial[RSP] = _Provenance(base=_STACK, offset=0)
    if graph.solve_forward(extent.start, initial, tracer.transfer, _join_states, MAX_STEPS) is None:
        return BlockFlow(False, frozenset())
    if not tracer.returned:
        returns_block = False
    elif tracer.returned == {0}:
        returns_block = not tracer.written and not tracer.escapes
    elif None in tracer.returned:  # It aligns the block, and may store the true start before it.
        returns_block = tracer.is_aligned and not tracer.escapes and len(tracer.written) <= 1
    else:  # It may write a header, and link that into a list.
        header_size = max(offset or 0 for offset in tracer.returned)
        returns_block = all(each is not None and each < header_size for each in tracer.written)
    return BlockFlow(returns_block, tracer.size_arguments)
