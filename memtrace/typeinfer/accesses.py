"""The type and member that an x86 instruction touches."""

from functools import lru_cache

from iced_x86 import Decoder, FlowControl, Instruction, Mnemonic, Register

from memtrace.dwarf.functions import Function
from memtrace.dwarf.program import KEPT_FUNCTIONS, Program
from memtrace.dwarf.types import Shape, Type
from memtrace.dwarf.worker.protocol import Arrival
from memtrace.typeinfer.callers import Callers
from memtrace.typeinfer.candidates import View
from memtrace.typeinfer.naming import Named, name_hit, name_paths
from memtrace.typeinfer.paths import Use
from memtrace.typeinfer.pointers import Pointers
from memtrace.typeinfer.values import FRAME, IMAGE, Loaded, Rounded, Value
from memtrace.typeinfer.x86.blocks import MAX_FUNCTION, Graph
from memtrace.typeinfer.x86.interpreter import GENERAL, INFO
from memtrace.typeinfer.x86.uses import has_operand, use_of

_LONGEST_INSTRUCTION = 15
_CANARY = 0x28  # its offset from the thread pointer


def _bookkeeping(name: str) -> Named:
    """Memory that the compiler or linker uses for its own ends, and that has no type."""
    return Named(Type(Shape.OPAQUE, name), None, name)


SAVED_REGISTER = _bookkeeping("[saved register]")
RETURN_ADDRESS = _bookkeeping("[return address]")
STACK_CANARY = _bookkeeping("[stack canary]")
STACK_SLOT = _bookkeeping("[stack slot]")
JUMP_TABLE = _bookkeeping("[jump table]")
CONSTANT = _bookkeeping("[constant]")
GOT = _bookkeeping("[GOT]")
_IMPLICIT = {
    **dict.fromkeys((Mnemonic.PUSH, Mnemonic.POP, Mnemonic.LEAVE), SAVED_REGISTER),
    **dict.fromkeys((Mnemonic.CALL, Mnemonic.RET), RETURN_ADDRESS),
}


class Accesses:
    """Those of one program or library."""

    def __init__(self, program: Program) -> None:
        self._program, self._image = program, program.image
        self._pointers = lru_cache(KEPT_FUNCTIONS)(self._analyse)
        self._callers = Callers(program, self._views_at)

    def _analyse(self, function: Function) -> Pointers | None:
        if sum(end - start for start, end in function.scope.ranges) > MAX_FUNCTION:
            return None
        return Pointers(function, self._program, self._callers.passed)

    def _views_at(self, function: Function, ip: int, register: int) -> list[View] | None:
        if not (pointers := self._pointers(function)):
            return []
        registers = pointers.facts.machine.before.get(ip)
        return pointers.views(registers[register], ip) if registers else None

    def _without_function(self, instruction: Instruction) -> Named | None:
        """What an instruction says by itself."""
        if not has_operand(instruction):
            return _IMPLICIT.get(instruction.mnemonic)
        displacement = instruction.memory_displacement
        if instruction.is_ip_rel_memory_operand and self._image.is_got(displacement):
            return GOT
        if instruction.segment_prefix == Register.FS and displacement == _CANARY:
            return STACK_CANARY
        return None

    def _untyped(self, pointers: Pointers, address: Value, ip: int) -> Named | None:
        machine = pointers.facts.machine
        address = pointers.facts.loops.simple(address)
        if address.bases in ([IMAGE], []) and address.constant in pointers.graph.tables:
            return JUMP_TABLE
        is_static = address.terms == ((IMAGE, 1),) and not self._image.symbol_at(address.constant)
        if is_static and self._image.is_constant(address.constant):
            return CONSTANT
        if address.terms == ((FRAME, 1),):
            for value, slot, _ in machine.copies:
                origin = value.bases[0] if value.bases else None
                if slot == address and isinstance(origin, Loaded):
                    source = pointers.graph.instruction_at(origin.ip)
                    if source and self._without_function(source) is STACK_CANARY:
                        return STACK_CANARY
            return STACK_SLOT
        return None

    def _string_access(self, pointers: Pointers, instruction: Instruction) -> Named | None:
        """These run over many members, and a copy over two objects, so only a type can be told."""
        found = []
        for operand in INFO.info(instruction).used_memory():
            start = pointers.facts.machine.before[instruction.ip][GENERAL[operand.base]]
            if (
                start.bases
                and isinstance(rounded := start.bases[0], Rounded)
                and rounded.stays_near
            ):
                start = rounded.value
            best = pointers.weigh(start, instruction.ip, Use()).best
            if not (best and best.paths):
                return None
            found.append(name_paths(best.paths).type)
        if len({each.key for each in found}) != 1:
            return None
        return Named(found[0], None, None if found[0].shape is Shape.RECORD else found[0].name)

    def _explicit_access(self, pointers: Pointers, instruction: Instruction) -> Named | None:
        ip, machine = instruction.ip, pointers.facts.machine
        address = machine.address_of(instruction)
        use = use_of(instruction, pointers.graph.block_at(ip).instructions, machine.address_of)
        best, _, rivals = pointers.weigh(address, ip, use)
        if not best:
            return self._untyped(pointers, address, ip)
        named = name_hit(best)
        # A smart pointer that is one of two members of the user's type is not the whole story.
        holders = [hit for hit in rivals if not hit.paths and not hit.view.type.is_library]
        if named.type.is_library and len({hit.view.type.key for hit in holders}) == 1:
            return name_hit(holders[0])
        return None if _may_be_member(best.view) else named

    def at(self, ip: int, arrival: Arrival) -> Named | None:
        """What a sample's instruction touches."""
        if not self._image.is_x86_64:
            return None
        function = self._program.function_at(ip if arrival is Arrival.AT else ip - 1)
        pointers = self._pointers(function) if function else None
        if not pointers:
            code = self._image.read(ip, _LONGEST_INSTRUCTION) if arrival is Arrival.AT else b""
            return self._without_function(Decoder(64, code, ip=ip).decode())
        instruction = _instruction(pointers.graph, ip, arrival)
        if not instruction:
            return None
        if named := self._without_function(instruction):
            return named
        if instruction.is_string_instruction:
            return self._string_access(pointers, instruction)
        return self._explicit_access(pointers, instruction) if has_operand(instruction) else None


def _may_be_member(view: View) -> bool:
    """A lone number some way into an unknown object is likelier a member than a plain type."""
    is_scalar = view.type.shape is not Shape.RECORD or view.type.is_library
    return view.is_interior and is_scalar and 1 < view.type.size <= 8 and not view.is_element


def _instruction(graph: Graph, ip: int, arrival: Arrival) -> Instruction | None:
    """The one that made the access."""
    if arrival is Arrival.AT:
        return graph.instruction_at(ip)
    here, last = graph.instruction_at(ip), graph.instruction_before(ip)
    if here and here.is_string_instruction:  # these are interrupted part of the way through
        return here
    if not last or last.flow_control != FlowControl.NEXT:
        return None
    block = graph.block_at(ip)
    is_join = block.extent[0] == ip and len(block.predecessors) > 1
    return None if is_join and arrival is Arrival.INTERRUPTED else last
