"""Derives unwind rules from the machine code of a function that has no call frame information.

This is a forward dataflow analysis over the function's control-flow graph. At the entry, the CFA is
8 bytes above the stack pointer. Each instruction's effect on that distance is then tracked, along
with any frame pointer and the places where rbp and rbx are saved. Whatever cannot be tracked
becomes unknown, and an instruction with an unknown CFA gets no rule.
"""

from functools import lru_cache
from typing import NamedTuple

from iced_x86 import Instruction, Mnemonic, OpKind
from iced_x86 import Register as IcedRegister

from memtrace.unwind.rules import (
    SAME_BP,
    SAME_BX,
    FrameKind,
    FrameSlot,
    RegisterRule,
    UnwindRule,
    saved_at,
)
from memtrace.x86.branches import is_call
from memtrace.x86.cfg import ControlFlowGraph
from memtrace.x86.decode import decode_reachable, signed
from memtrace.x86.effects import outputs
from memtrace.x86.registers import RBP, RBX, RSP

_MAX_INSTRUCTIONS = 20_000
_IN_REGISTER = 0  # The caller's value has been neither saved nor overwritten.
_IMMEDIATES = (OpKind.IMMEDIATE8TO64, OpKind.IMMEDIATE32TO64)


class _FrameState(NamedTuple):
    """Distances in bytes below the CFA before an instruction runs. None means unknown."""

    sp: int | None = 8  # Where rsp points.
    bp: int | None = None  # Where rbp points.
    saved_bp: int | None = _IN_REGISTER  # Where the caller's rbp is.
    saved_bx: int | None = _IN_REGISTER


def _plus(distance: int | None, change: int) -> int | None:
    return None if distance is None else distance + change


def _stack_address(state: _FrameState, instruction: Instruction) -> int | None:
    """Return the distance below the CFA of the value that an instruction puts in a register."""
    known = {IcedRegister.RSP: state.sp, IcedRegister.RBP: state.bp}
    mnemonic = instruction.mnemonic
    if mnemonic == Mnemonic.MOV:
        return known.get(instruction.op1_register)
    if mnemonic == Mnemonic.LEA and not instruction.memory_index:
        return _plus(known.get(instruction.memory_base), -signed(instruction.memory_displacement))
    if mnemonic in (Mnemonic.ADD, Mnemonic.SUB) and instruction.op1_kind in _IMMEDIATES:
        sign = 1 if mnemonic == Mnemonic.SUB else -1
        return _plus(known.get(instruction.op0_register), sign * signed(instruction.immediate(1)))
    return None


def _transfer(state: _FrameState, instruction: Instruction) -> _FrameState:
    if is_call(instruction):  # The callee restores rsp, rbp and rbx.
        return state
    sp, bp, saved_bp, saved_bx = state
    mnemonic, register = instruction.mnemonic, instruction.op0_register
    written = outputs(instruction).gprs
    increment = instruction.stack_pointer_increment
    if mnemonic == Mnemonic.LEAVE:  # This is `mov rsp, rbp` followed by `pop rbp`.
        sp, mnemonic, register, increment = bp, Mnemonic.POP, IcedRegister.RBP, 8

    def saved_after(saved: int | None, own: int, is_written: bool) -> int | None:
        if register == own and mnemonic == Mnemonic.PUSH and saved == _IN_REGISTER:
            return _plus(sp, 8)
        if register == own and mnemonic == Mnemonic.POP and saved and saved == sp:
            return _IN_REGISTER
        return None if is_written and saved == _IN_REGISTER else saved

    saved_bp = saved_after(saved_bp, IcedRegister.RBP, RBP in written)
    saved_bx = saved_after(saved_bx, IcedRegister.RBX, RBX in written)
    if RBP in written:
        bp = _stack_address(state, instruction) if register == IcedRegister.RBP else None
    if register == IcedRegister.RSP and RSP in written and mnemonic != Mnemonic.PUSH:
        sp = _stack_address(state, instruction)
    elif RSP in written:
        sp = _plus(sp, -increment) if increment else None
    return _FrameState(sp, bp, saved_bp, saved_bx)


def _join(known: _FrameState, new: _FrameState) -> _FrameState:
    return _FrameState(*(a if a == b else None for a, b in zip(known, new, strict=True)))


def _saved_rule(saved: int | None, unchanged: RegisterRule) -> RegisterRule:
    return saved_at(saved) if saved else RegisterRule() if saved is None else unchanged


@lru_cache(4)  # A function that spans pages is asked for once for each.
def analyze_function(code: bytes, entry: int, must_return: bool) -> list[tuple[range, UnwindRule]]:
    """Return the address range and the rule of each instruction whose CFA can be derived.

    The result holds only if the code is entered by a call. As a check of that, the list is empty
    if any `ret` finds the stack unbalanced or, with `must_return`, if no `ret` finds it balanced.
    """

    def read(address: int, size: int) -> bytes:
        return code[address - entry : address - entry + size]

    extent = range(entry, entry + len(code))
    graph = ControlFlowGraph(decode_reachable(read, entry, extent, _MAX_INSTRUCTIONS))
    states = graph.solve_forward(entry, _FrameState(), _transfer, _join, 8 * _MAX_INSTRUCTIONS)
    if not states or len(graph.instructions) == _MAX_INSTRUCTIONS:
        return []
    at_returns = {states[each.ip].sp for each in graph.returns() if each.ip in states}
    if at_returns - {8, None} or (must_return and 8 not in at_returns):
        return []
    rules = []
    for address, (sp, bp, saved_bp, saved_bx) in states.items():
        base, distance = (FrameSlot.BP, bp) if sp is None else (FrameSlot.SP, sp)
        if distance is not None and 8 <= distance < 1 << 31:
            saved = _saved_rule(saved_bp, SAME_BP), _saved_rule(saved_bx, SAME_BX)
            rule = UnwindRule(FrameKind.CALL, RegisterRule(base, distance), saved_at(8), *saved)
            rules.append((range(address, graph.instructions[address].next_ip), rule))
    return rules
