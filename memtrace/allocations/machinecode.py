"""The x86-64 code of an ELF file, by the linker's addresses: its instructions and its calls."""

from collections.abc import Callable
from functools import cache, cached_property

import numpy as np
from iced_x86 import (
    Decoder,
    FlowControl,
    Instruction,
    InstructionInfoFactory,
    Mnemonic,
    OpAccess,
    RegisterExt,
)
from iced_x86 import OpKind as Operand
from iced_x86 import Register as Reg

from memtrace.elf import old_plt
from memtrace.elf.file import Elf
from memtrace.elf.headers import SYMTAB
from memtrace.model.samples import Column
from memtrace.symbolize.binaries.elf_symbols import function_starts

ARGUMENTS = (Reg.RDI, Reg.RSI, Reg.RDX, Reg.RCX, Reg.R8, Reg.R9)
WRITES = (OpAccess.WRITE, OpAccess.COND_WRITE, OpAccess.READ_WRITE, OpAccess.READ_COND_WRITE)
FUNCTION = 2  # the type of a symbol
_LONGEST_INSTRUCTION = 15
_LONGEST_PROLOGUE = 24  # instructions
_MAX_WALK = 20_000  # instructions
_MAX_TEXT = 256 << 20
_CALL_OR_JUMP = 0xE9  # A call's opcode lacks only the lowest bit.
_SHORT_JUMPS = range(-128, 129, 8)  # where one of two bytes can come from
_ENDBR64, _RETURN_FIRST = bytes.fromhex("f30f1efa"), bytes.fromhex("4889f8c3")  # mov rax, rdi; ret
_INFO = InstructionInfoFactory()


def _written(instruction: Instruction) -> set[int]:
    used = _INFO.info(instruction).used_registers()
    return {RegisterExt.full_register(each.register) for each in used if each.access in WRITES}


def _is_emulated(instruction: Instruction) -> bool:
    """Whether the kernel does its work in the probe's trap, and needs no second one to step it."""
    if instruction.mnemonic == Mnemonic.PUSH:
        return instruction.op0_kind == Operand.REGISTER
    return instruction.is_jcc_short_or_near or instruction.is_jmp_short_or_near


class MachineCode:
    """Anything here may raise Corrupt."""

    def __init__(self, elf: Elf) -> None:
        self._elf = elf
        self.callees = cache(self._callees)
        self.jumps_out = cache(self._jumps_out)

    def offset_of(self, address: int) -> int | None:
        """Where some code is in the file."""
        for load in self._elf.loads:
            if load.is_code and 0 <= address - load.address < load.file_size:
                return address - load.address + load.offset
        return None

    def _bytes(self, address: int, most: int) -> bytes:
        for load in self._elf.loads:
            if load.is_code and 0 <= (at := address - load.address) < load.file_size:
                return self._elf.bytes_at(load.offset + at, min(most, load.file_size - at))
        return b""

    def at(self, address: int) -> Instruction:
        """An invalid one if there is no code."""
        return Decoder(64, self._bytes(address, _LONGEST_INSTRUCTION), ip=address).decode()

    @cached_property
    def stubs(self) -> dict[int, str]:
        """The name of the function that each entry of the PLT leads to."""
        stubs = old_plt.stubs(self._elf, lambda _: None)
        return {start: name.removesuffix("@plt") for start, _, name in stubs}

    def cheapest_entry(self, start: int, arguments: int = 0) -> int:
        """Where to probe a function: every call passes it, with its stack and arguments intact.

        To step over an instruction takes the kernel a second trap, which in a virtual machine can
        cost ten times the first.
        """
        address = start
        for _ in range(_LONGEST_PROLOGUE):
            instruction = self.at(address)
            if _is_emulated(instruction):
                return address
            is_plain = instruction.flow_control == FlowControl.NEXT
            if not is_plain or _written(instruction) & {*ARGUMENTS[:arguments], Reg.RSP}:
                break
            address = instruction.next_ip
        # The kernel may refuse to probe this marker, or leave an indirect call with none.
        first = self.at(start)
        return first.next_ip if first.mnemonic == Mnemonic.ENDBR64 else start

    def is_identity(self, start: int) -> bool:
        """Whether a function only returns its first argument, to tell a compiler a size."""
        return self._bytes(start, 8).removeprefix(_ENDBR64).startswith(_RETURN_FIRST)

    @cached_property
    def starts(self) -> Column:
        """Those of all functions, named or not, in order."""
        starts = function_starts(self._elf)
        if len(starts) or not (section := self._elf.first(SYMTAB)):
            return starts
        symbols, _ = self._elf.symbols(section)  # A static program has no index of its functions.
        return np.unique(symbols["value"][symbols["info"] & 15 == FUNCTION]).astype(np.uint64)

    def extent(self, address: int) -> range:
        """The function that holds an address, up to the next; empty if that cannot be told."""
        after = int(self.starts.searchsorted(np.uint64(address), side="right"))
        if not after:
            return range(0)
        end = int(self.starts[after]) if after < len(self.starts) else address + 4096
        return range(int(self.starts[after - 1]), end)

    def exits(self, start: int, defined: Callable[[str], int | None]) -> set[int]:
        """The `ret` instructions of a function, and of those in this file that it jumps to."""
        found, seen, ahead = set[int](), set[int](), [start]
        while ahead and len(seen) < _MAX_WALK:
            address = ahead.pop()
            if address in self.stubs:
                ahead += filter(None, [defined(self.stubs[address])])
                continue
            extent = self.extent(address)
            # What follows a call that never returns may be data, where a probe would do harm.
            while address in extent and address not in seen:
                seen.add(address)
                instruction = self.at(address)
                flow = instruction.flow_control
                if flow == FlowControl.RETURN:
                    found.add(address)
                if instruction.is_jcc_short_or_near or instruction.is_jmp_short_or_near:
                    ahead.append(instruction.near_branch_target)
                if not falls_through(instruction):
                    break
                address = instruction.next_ip
        return found

    @cached_property
    def _calls(self) -> tuple[Column, Column]:
        """The place and the target of what looks like a call of, or a jump to, a function."""
        places, targets = [np.empty(0, np.uint64)], [np.empty(0, np.uint64)]
        entries = np.concatenate([self.starts, np.array([*self.stubs], np.uint64)])
        for load in self._elf.loads:
            if load.is_code and 5 <= load.file_size <= _MAX_TEXT:
                data = self._elf.bytes_at(load.offset, load.file_size)
                at = np.flatnonzero(np.frombuffer(data, np.uint8)[:-4] | 1 == _CALL_OR_JUMP)
                distances = np.ndarray(len(data) - 4, "<i4", data, 1, (1,))[at]
                target = (at + distances + 5).astype(np.uint64) + np.uint64(load.address)
                real = np.isin(target, entries)
                places.append(at[real].astype(np.uint64) + np.uint64(load.address))
                targets.append(target[real])
        return np.concatenate(places), np.concatenate(targets)

    def calls_of(self, start: int) -> list[int]:
        """Where other functions call one directly, or jump to it."""
        places, targets = self._calls
        own = self.extent(start)
        found = {place for place in places[targets == start].tolist() if place not in own}
        for near in {self.extent(max(start + step, 0)) for step in _SHORT_JUMPS}:
            found |= {place for place, target in self.jumps_out(near) if target == start}
        return sorted(found)

    def _callees(self, extent: range) -> list[int]:
        """The functions and stubs that one calls directly, or jumps to."""
        places, targets = self._calls
        inside = (places >= extent.start) & (places < extent.stop)
        return sorted({*targets[inside].tolist(), *(to for _, to in self.jumps_out(extent))})

    def _jumps_out(self, extent: range) -> list[tuple[int, int]]:
        """The place and the target of each direct jump that leaves a function."""
        data = self._bytes(extent.start, min(len(extent), _MAX_WALK))
        return [
            (each.ip, each.near_branch_target)
            for each in Decoder(64, data, ip=extent.start)
            if (each.is_jmp_short_or_near or each.is_jcc_short_or_near)
            and each.near_branch_target not in extent
        ]


def falls_through(instruction: Instruction) -> bool:
    """Whether the next instruction can run after it."""
    return instruction.flow_control in (
        FlowControl.NEXT,
        FlowControl.CONDITIONAL_BRANCH,
        FlowControl.CALL,
        FlowControl.INDIRECT_CALL,
    )
