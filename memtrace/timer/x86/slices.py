"""Backward slicing of an address: is it computed, loaded, or a link of a data structure?

Starting from the registers in an access's address, this follows reaching definitions backwards
through the control-flow graph, through stack slots and global variables, and into the known callers
of the function. A load that is reached again from its own address is a *link*, as in
`node = node->next`. Any other load that the address depends on is a *feeder*. Whether a feeder
misses the cache only its samples can tell, so the result says where the feeders are.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from iced_x86 import Instruction, MemorySizeExt, Mnemonic, OpKind

from memtrace.model.perf.datasrc import LOAD, STORE
from memtrace.timer.waiting.code import CodeRegion
from memtrace.timer.waiting.words import AddressOrigin, OriginKind
from memtrace.x86 import effects
from memtrace.x86.branches import is_call
from memtrace.x86.cfg import ControlFlowGraph, graph_of_window
from memtrace.x86.decode import signed
from memtrace.x86.effects import GPR, MemoryOperand
from memtrace.x86.registers import (
    ARGUMENT_REGISTERS,
    CALLER_SAVED,
    RAX,
    RBP,
    RBX,
    RDI,
    RSI,
    RSP,
    Register,
)

FindCallers = Callable[[int, int], list[CodeRegion]]
_Variable = Register | MemoryOperand
_MAX_NODES, _MAX_REGIONS = 48, 6  # in one slice
# Most Go functions start by comparing the stack pointer, or a copy in r12, with [r14 + 16].
_GO_STACK_CHECKS = (b"\x49\x3b\x66\x10", b"\x4d\x3b\x66\x10")


class _SliceNode(NamedTuple):
    """An instruction, and the decoded code that it is in."""

    graph: ControlFlowGraph
    base: int  # the address of the graph's offset 0
    offset: int

    @property
    def instruction(self) -> Instruction:
        return self.graph.instructions[self.offset]

    @property
    def address(self) -> int:
        return self.base + self.offset

    def at(self, instruction: Instruction) -> "_SliceNode":
        return _SliceNode(self.graph, self.base, instruction.ip)


def _is_variable(operand: MemoryOperand) -> bool:
    """Whether an operand is a stack slot or a global, which is followed like a register."""
    base = GPR.get(operand.base)
    is_in_frame = base == RSP or (base == RBP and signed(operand.displacement) < 0)
    return not operand.index and (is_in_frame or not operand.base)


def _pointer_operand(instruction: Instruction) -> MemoryOperand | None:
    """The operand through which it accesses memory, unless that is only a variable."""
    accesses = effects.memory_accesses(instruction) if not is_call(instruction) else []
    return accesses[0].operand if accesses and not _is_variable(accesses[0].operand) else None


def _address_registers(operand: MemoryOperand) -> list[_Variable]:
    return [GPR[each] for each in (operand.base, operand.index) if GPR.get(each, RSP) != RSP]


def _defines(instruction: Instruction, variable: _Variable) -> bool:
    if isinstance(variable, MemoryOperand):
        is_elsewhere = instruction.memory_displacement != variable.displacement
        if is_elsewhere and not instruction.is_stack_instruction:  # This is only a shortcut.
            return False
        accesses = effects.memory_accesses(instruction)
        return any(each.kind & STORE and each.operand == variable for each in accesses)
    return variable in ([RAX] if is_call(instruction) else effects.outputs(instruction).gprs)


def _inputs(instruction: Instruction) -> list[_Variable]:
    """What its result is computed from. A call is taken to use its first two arguments."""
    if is_call(instruction):
        return [RDI, RSI]
    read = sorted(effects.gprs_used(instruction)[0] - {RSP})
    accesses = effects.memory_accesses(instruction)
    if not (accesses and _is_variable(accesses[0].operand)):
        return [*read]
    slot = accesses[0].operand
    registers = [each for each in read if each != GPR.get(slot.base)]
    return [*registers, slot] if accesses[0].kind & LOAD else [*registers]


def _copies_pointer(instruction: Instruction) -> bool:
    """Whether its result is one of its inputs, give or take a constant."""
    if instruction.mnemonic == Mnemonic.LEA:
        return not instruction.memory_index
    if instruction.mnemonic in (Mnemonic.ADD, Mnemonic.SUB, Mnemonic.AND):
        return instruction.op1_kind not in (OpKind.REGISTER, OpKind.MEMORY)
    return instruction.mnemonic == Mnemonic.MOV or bool(instruction.condition_code)


def _later_stores(load: _SliceNode) -> list[_SliceNode]:
    """The stores that update the global or the member that `load` reads, further on in its code.

    The next call of the function reads what they store, as in `this->state = table[this->state]`.
    """
    accesses = effects.memory_accesses(load.instruction)
    if not accesses or not accesses[0].kind & LOAD or is_call(load.instruction):
        return []
    operand, graph = accesses[0].operand, load.graph
    if operand.index or (operand.base and _is_variable(operand)):
        return []
    stores = (each for each in graph.instructions.values() if _defines(each, operand))
    return [load.at(each) for each in stores if graph.shortest_path(load.offset, each.ip)]


def _starts_go_function(instruction: Instruction) -> bool:
    """A function whose stack had to grow jumps back here, so this entry has a predecessor."""
    operands = (GPR.get(instruction.op0_register), GPR.get(instruction.memory_base))
    if instruction.mnemonic == Mnemonic.LEA:
        return operands == (Register.R12, RSP) and signed(instruction.memory_displacement) < 0
    return instruction.mnemonic == Mnemonic.CMP and operands == (RSP, Register.R14)


class _Slicer:
    def __init__(self, region: CodeRegion, find_callers: FindCallers) -> None:
        self._pid, self._find_callers = region.pid, find_callers
        self._is_go = any(each in region.code for each in _GO_STACK_CHECKS)
        # Go passes arguments in rbx, and in all the registers that C does not preserve but rdx.
        self._arguments = CALLER_SAVED | {RBX} if self._is_go else frozenset(ARGUMENT_REGISTERS)
        self._regions: dict[int, _SliceNode] = {}
        self._sources: dict[_SliceNode, list[_SliceNode]] = {}
        self._definitions: dict[tuple[_SliceNode, _Variable], list[_SliceNode]] = {}
        self.is_incomplete = False  # whether some value came from code that was not seen

    def enter(self, region: CodeRegion) -> _SliceNode | None:
        """The node at a region's anchor, unless the slice has grown too large."""
        address = region.address + region.anchor
        if address not in self._regions and len(self._regions) < _MAX_REGIONS:
            graph = graph_of_window(region.code, region.anchor)
            if region.anchor in graph.instructions:
                self._regions[address] = _SliceNode(graph, region.address, region.anchor)
        return self._regions.get(address)

    def definitions(self, use: _SliceNode, variable: _Variable) -> list[_SliceNode]:
        """The instructions whose value of a variable can reach `use`."""
        if (use, variable) not in self._definitions:
            self._definitions[use, variable] = self._search_backwards(use, variable)
        return self._definitions[use, variable]

    def _search_backwards(self, use: _SliceNode, variable: _Variable) -> list[_SliceNode]:
        found: list[_SliceNode] = []
        pending, seen = [use], {use}
        while pending:
            node = pending.pop()
            is_entry = self._is_go and _starts_go_function(node.instruction)
            edges = [] if is_entry else node.graph.edges_into(node.offset)
            onwards: list[_SliceNode] = []
            for source, _ in edges:
                (found if _defines(source, variable) else onwards).append(node.at(source))
            if not edges and variable in self._arguments:
                callers = map(self.enter, self._find_callers(self._pid, node.address))
                onwards = [call for call in callers if call]
                self.is_incomplete |= not onwards
            for each in onwards:
                if each not in seen:
                    seen.add(each)
                    pending.append(each)
        return list(dict.fromkeys(found))

    def address_sources(self, node: _SliceNode) -> list[_SliceNode]:
        """The definitions of the registers in an access's address."""
        operand = _pointer_operand(node.instruction)
        registers = _address_registers(operand) if operand else []
        return [source for each in registers for source in self.definitions(node, each)]

    def _sources_of(self, node: _SliceNode) -> list[_SliceNode]:
        if node not in self._sources:
            inputs = _inputs(node.instruction)
            found = [each for it in inputs for each in self.definitions(node, it)]
            self._sources[node] = found + _later_stores(node)
        return self._sources[node]

    def walk(
        self, start: list[_SliceNode], follows: Callable[[Instruction], bool] = bool
    ) -> Iterator[_SliceNode]:
        """The slice from some nodes, nearest first, through the instructions that it `follows`."""
        nodes = list(dict.fromkeys(start))
        for node in nodes:
            yield node
            if follows(node.instruction) and len(nodes) < _MAX_NODES:
                nodes += [
                    each for each in dict.fromkeys(self._sources_of(node)) if each not in nodes
                ]

    def pointer_sources(self, start: list[_SliceNode]) -> Iterator[_SliceNode]:
        """The slice through plain copies, which ends at the loads and calls that gave a pointer."""
        return self.walk(start, lambda each: _copies_pointer(each) and not _pointer_operand(each))

    def is_link(self, node: _SliceNode) -> bool:
        """Whether it is a load, or a call such as an iterator's, that takes its own last result."""
        if is_call(node.instruction):
            return node in self.pointer_sources(self.definitions(node, RDI))
        is_load = bool(_pointer_operand(node.instruction))
        return is_load and node in self.walk(self.address_sources(node))

    def first_touch(self, load: _SliceNode) -> _SliceNode:
        """The first access to the object that a load reads, which is the one that misses."""
        sources = self.address_sources(load)
        earlier = [each for each in load.graph.instructions.values() if each.ip < load.offset]
        accesses = map(load.at, filter(_pointer_operand, earlier[-_MAX_NODES:]))
        return next((each for each in accesses if self.address_sources(each) == sources), load)


def address_origin(region: CodeRegion, find_callers: FindCallers) -> AddressOrigin:
    """Where the address of the access at `region.anchor` comes from."""
    slicer = _Slicer(region, find_callers)
    if not (access := slicer.enter(region)):
        return AddressOrigin()
    instruction = access.instruction
    loads_pointer = int(
        instruction.mnemonic == Mnemonic.MOV
        and instruction.op0_register in GPR
        and MemorySizeExt.size(instruction.memory_size) == 8
    )
    sources = slicer.address_sources(access)
    nearest = list(slicer.walk(sources, lambda each: not _pointer_operand(each)))
    is_incomplete = slicer.is_incomplete
    # A pointer that a call returned may have come from any load in the callee.
    is_incomplete |= any(is_call(each.instruction) for each in slicer.pointer_sources(sources))
    if slicer.is_link(access) or any(map(slicer.is_link, slicer.pointer_sources(sources))):
        return AddressOrigin(OriginKind.LINKED, loads_pointer)
    loads = [each for each in nearest if _pointer_operand(each.instruction) and each != access]
    feeders = [*map(slicer.first_touch, loads[:2]), *loads]
    distances = tuple(dict.fromkeys(each.address - access.address for each in feeders))
    kind = OriginKind.LOADED if loads else OriginKind.COMPUTED
    return AddressOrigin(OriginKind.UNKNOWN if is_incomplete else kind, loads_pointer, distances)
