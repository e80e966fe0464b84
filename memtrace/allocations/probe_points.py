"""Chooses the instructions of a function that get uprobes, and computes their cookies.

No return probe is used, so a function's result is read by probes at its exits. Their places decide
the cost. The kernel emulates a jump or a `push` inside the breakpoint's trap. It has to single-step
any other instruction, `ret` included, and in a virtual machine that second trap can cost ten times
the first. So an entry probe moves forwards to the first instruction that is emulated, and an exit
probe moves backwards from the `ret` to the last branch on each path that leads there.
"""

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from iced_x86 import Instruction, Mnemonic, OpKind

from memtrace.allocations.functions import Prototype, Role
from memtrace.allocations.tables import CONDITION_ALWAYS, Notification, Operation
from memtrace.elf.file import Elf
from memtrace.x86.branches import is_direct_jump, is_indirect_jump, is_return, is_sequential
from memtrace.x86.cfg import ControlFlowGraph
from memtrace.x86.decode import decode_all, decode_one, decode_reachable, mnemonics, signed
from memtrace.x86.effects import GPR, REGISTER_BYTES, outputs
from memtrace.x86.jump_tables import JumpTables
from memtrace.x86.registers import ARGUMENT_REGISTERS, PT_REGS_SLOT, RAX, RBP, RDI, RSP, Register

ENTRY_PROGRAM, EXIT_PROGRAM = "on_allocator_entry", "on_allocator_exit"
HOOK_PROGRAM = "on_process_hook"
RETURNS_FIRST_ARGUMENT = re.compile(r"_*(mem(set|cpy|move)|strn?cpy)")
_MAX_PROLOGUE, _MAX_EPILOGUE, _MAX_INSTRUCTIONS = 24, 64, 20_000
_MAX_OFFSET = 1 << 15  # in an exit cookie
_IMMEDIATES = (OpKind.IMMEDIATE8TO64, OpKind.IMMEDIATE32TO64)
# The kernel refuses to probe some instructions and prefixes, so only plain ones are chosen.
_STEPPABLE = mnemonics("mov lea add sub xor test cmp pop leave ret")


class ProbePoint(NamedTuple):
    """One uprobe."""

    program: str
    offset: int  # in the file
    cookie: int


@dataclass(frozen=True, eq=False)
class ProbedFunction:
    """The probes of one function, and the code that they rely on."""

    name: str
    role: Role
    offset: int  # of its first instruction in the file
    points: tuple[ProbePoint, ...]
    code: dict[int, bytes]  # the file's bytes at the prologue and at each probe, by their offsets


class _Location(NamedTuple):
    """A value that equals a register plus a constant."""

    register: Register
    offset: int = 0


def _is_emulated(instruction: Instruction) -> bool:
    if instruction.mnemonic == Mnemonic.PUSH:
        return instruction.op0_kind == OpKind.REGISTER
    return instruction.is_jcc_short_or_near or instruction.is_jmp_short_or_near


def _entry_instruction(elf: Elf, start: int, argument_count: int) -> Instruction:
    """Return an instruction that every call reaches with its stack and its arguments intact."""
    instruction = first = decode_one(elf.read, start)
    needed = {*ARGUMENT_REGISTERS[:argument_count], RSP}
    for _ in range(_MAX_PROLOGUE):
        if _is_emulated(instruction):
            return instruction
        if not is_sequential(instruction) or needed.intersection(outputs(instruction).gprs):
            break
        instruction = decode_one(elf.read, instruction.next_ip)
    # The kernel may refuse to probe endbr64, or leave an indirect call without one to land on.
    return decode_one(elf.read, first.next_ip) if first.mnemonic == Mnemonic.ENDBR64 else first


def _location_before(instruction: Instruction, location: _Location) -> _Location | None:
    """Express a value in terms of the registers before an instruction, if that is possible."""
    if location.register not in outputs(instruction).gprs:
        return location
    mnemonic, source, change = instruction.mnemonic, None, 0
    if location.register == RSP and mnemonic in (Mnemonic.POP, Mnemonic.LEAVE):
        source, change = RSP if mnemonic == Mnemonic.POP else RBP, 8
    elif REGISTER_BYTES[instruction.op0_register] != 8:
        return None
    elif mnemonic == Mnemonic.MOV and instruction.op1_kind == OpKind.REGISTER:
        source = GPR.get(instruction.op1_register)
    elif mnemonic == Mnemonic.LEA and not instruction.memory_index:
        source, change = GPR.get(instruction.memory_base), signed(instruction.memory_displacement)
    elif mnemonic in (Mnemonic.ADD, Mnemonic.SUB) and instruction.op1_kind in _IMMEDIATES:
        source = location.register
        change = signed(instruction.immediate(1)) * (1 if mnemonic == Mnemonic.ADD else -1)
    if source is None or abs(location.offset + change) >= _MAX_OFFSET:
        return None
    return _Location(source, location.offset + change)


def _exit_cookie(result: _Location, sp: _Location, condition: int = CONDITION_ALWAYS) -> int:
    slots = PT_REGS_SLOT[result.register], PT_REGS_SLOT[sp.register]
    packed = struct.pack("<2h3B", result.offset, sp.offset, *slots, condition)
    return int.from_bytes(packed, "little")


def _condition(jump: Instruction, is_taken: bool) -> int:
    """The x86 condition code under which a jump goes that way. The decoder's codes start at 1."""
    return (jump.condition_code - 1) ^ (not is_taken) if jump.condition_code else CONDITION_ALWAYS


@lru_cache(maxsize=1)
def _copying_functions(elf: Elf) -> set[int]:
    return {address for _, address in elf.find_functions(("memset", "memcpy", "memmove"))}


class _ExitFinder:
    """Finds the exits of a function, including those of the functions that it tail-calls.

    A tail call to another file is not followed. If it reaches a probed function, that function's
    exit has the same stack pointer, and so completes the call.
    """

    def __init__(self, elf: Elf, start: int, entry: Instruction) -> None:
        self._elf, self._prologue = elf, range(start, entry.next_ip)
        self._roots = {start}  # instructions that are reached by an edge that the graph lacks
        self._copying_calls: list[Instruction] = []  # tail calls of memset and similar functions
        found: dict[int, Instruction] = {}
        pending = [start]
        while pending and len(found) < _MAX_INSTRUCTIONS:
            if (address := pending.pop()) not in found:
                # The extent matters, as what follows a call that never returns may be data.
                extent = elf.function_extent(address)
                for each in decode_reachable(elf.read, address, extent, _MAX_INSTRUCTIONS):
                    if each.ip not in found:
                        found[each.ip] = each
                        pending += self._further_targets(each, extent)
        self._graph = ControlFlowGraph(found[address] for address in sorted(found))

    def _further_targets(self, jump: Instruction, extent: range) -> list[int]:
        """Return the targets of a jump that a recursive descent in `extent` does not follow."""
        elf, target = self._elf, jump.near_branch_target
        if is_direct_jump(jump) and target in elf.plt_stubs:
            slot = elf.plt_stubs[target].slot
        elif is_direct_jump(jump) and target not in extent:
            if target not in _copying_functions(elf):
                return [target]
            self._copying_calls.append(jump)
            return []
        elif not is_indirect_jump(jump):
            return []
        elif jump.is_ip_rel_memory_operand:
            slot = jump.memory_displacement
        else:
            code = list(decode_all(elf.read, extent.start, min(len(extent), _MAX_INSTRUCTIONS)))
            cases = [case for table in JumpTables(elf, code).cases.values() for case in table]
            self._roots.update(cases)
            return cases
        if not elf.is_got(slot) or not (relocation := elf.relocation(slot)):
            return []
        # A nameless slot is an IFUNC, which the C library uses for its string functions.
        if not relocation.name or RETURNS_FIRST_ARGUMENT.match(relocation.name):
            self._copying_calls.append(jump)
        elif relocation.value:
            self._roots.add(relocation.value)
            return [relocation.value]
        return []

    def _before_return(self, ret: Instruction) -> Iterator[tuple[Instruction, int]]:
        """Cover every path into a `ret` with a probe, searching backwards for its last branch.

        The search tracks which registers will become RAX and RSP. Where it loses one, or meets a
        call, that path gets a single-stepped probe instead, as early as possible so that other
        paths do not pay for it.
        """
        result, sp = _Location(RAX), _Location(RSP)
        pending = [(ret, result, sp, (ret, _exit_cookie(result, sp)), 0)]
        while pending:
            instruction, result, sp, fallback, length = pending.pop()
            has_prefix = instruction.has_lock_prefix or instruction.segment_prefix
            if instruction.mnemonic in _STEPPABLE and not has_prefix:
                fallback = instruction, _exit_cookie(result, sp)
            if instruction.ip in self._roots or length == _MAX_EPILOGUE:
                yield fallback
                continue
            for source, is_taken in self._graph.edges_into(instruction.ip):
                if source.ip in self._prologue:  # An exit probe must fire after the entry probe.
                    yield fallback
                elif is_direct_jump(source) and _is_emulated(source):
                    yield source, _exit_cookie(result, sp, _condition(source, is_taken))
                elif (
                    is_sequential(source)
                    and (earlier_result := _location_before(source, result))
                    and (earlier_sp := _location_before(source, sp))
                ):
                    pending.append((source, earlier_result, earlier_sp, fallback, length + 1))
                else:
                    yield fallback

    def exits(self, prototype: Prototype) -> Iterator[tuple[Instruction, int]]:
        """Yield each instruction to probe, with its cookie."""
        for jump in self._copying_calls:
            yield jump, _exit_cookie(_Location(RDI), _Location(RSP), _condition(jump, True))
        for ret in self._graph.returns():
            if "r" in prototype.arguments or prototype.operation == Operation.DUPLICATE:
                # The probe reads memory that the function may write after its last branch.
                yield ret, _exit_cookie(_Location(RAX), _Location(RSP))
            else:
                yield from self._before_return(ret)


def _fork_exits(elf: Elf, start: int) -> list[Instruction]:
    """Return the instructions that leave fork. Its result is not needed, so a tail call will do."""
    extent = elf.function_extent(start)
    return [
        each
        for each in decode_reachable(elf.read, start, extent, _MAX_INSTRUCTIONS)
        if is_return(each) or (each.is_jmp_short_or_near and each.near_branch_target not in extent)
    ]


def plan_probes(elf: Elf, name: str, start: int, role: Role) -> ProbedFunction | None:
    """Return the probes for the function at an address, or None if no code is there."""
    entry = _entry_instruction(
        elf, start, len(role.arguments) if isinstance(role, Prototype) else 2
    )
    if (offset := elf.code_offset(start)) is None or not entry:
        return None
    if role is Notification.FORKED:
        probes = [(HOOK_PROGRAM, each, int(role)) for each in _fork_exits(elf, start)]
    elif isinstance(role, Notification):
        probes = [(HOOK_PROGRAM, entry, int(role))]
    else:
        probes = [(ENTRY_PROGRAM, entry, role.cookie)]
        if role.operation > Operation.FREE_ARENA:
            probes += [(EXIT_PROGRAM, *each) for each in _ExitFinder(elf, start, entry).exits(role)]
    points, code = [], {}
    for program, instruction, cookie in probes:
        if (at := elf.code_offset(instruction.ip)) is not None:
            points.append(ProbePoint(program, at, cookie))
            code[at] = elf.read(instruction.ip, instruction.len)
    code[offset] = elf.read(start, entry.next_ip - start)
    return ProbedFunction(name, role, offset, tuple(dict.fromkeys(points)), code)
