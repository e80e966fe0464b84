"""The top level of type inference: from a sampled x86 instruction to the member that it touches.

The function around the instruction is interpreted once (`interpreter`), which gives the access a
symbolic address. `pointers` collects candidate types for that address, `candidates` chooses one,
and `naming` spells out the member. Memory that has no source type gets a name in brackets.
"""

from functools import lru_cache

from iced_x86 import Instruction, Mnemonic, Register

from memtrace.dwarf.functions import DwarfFunction
from memtrace.dwarf.missing import MissingCause
from memtrace.dwarf.program import CACHED_FUNCTIONS, DebugInfo
from memtrace.dwarf.types import DataType, TypeKind
from memtrace.dwarf.worker.protocol import SampleSkid
from memtrace.typeinfer.callers import CallerInference
from memtrace.typeinfer.candidates import CandidateMatch, TypeCandidate
from memtrace.typeinfer.naming import AccessName, name_paths
from memtrace.typeinfer.paths import OperandUse
from memtrace.typeinfer.pointers import PointerInference
from memtrace.typeinfer.values import FRAME, IMAGE, AlignedTerm, LinearValue, LoadedTerm
from memtrace.typeinfer.x86.uses import has_operand, use_of
from memtrace.x86.blocks import MAX_FUNCTION_BYTES, FunctionGraph
from memtrace.x86.branches import is_sequential
from memtrace.x86.decode import decode_one
from memtrace.x86.effects import GPR, memory_accesses

_CANARY_OFFSET = 0x28  # from the thread pointer
_TOO_LARGE = MissingCause(
    "types", f"functions with over {MAX_FUNCTION_BYTES >> 10}K of code are not analyzed"
)


def _pseudo_type(name: str) -> AccessName:
    """A name for memory that the compiler or the linker uses for its own purposes."""
    return AccessName(DataType(TypeKind.OPAQUE, name), None, name)


SAVED_REGISTER = _pseudo_type("[saved register]")
RETURN_ADDRESS = _pseudo_type("[return address]")
STACK_CANARY = _pseudo_type("[stack canary]")
STACK_SLOT = _pseudo_type("[stack slot]")
JUMP_TABLE = _pseudo_type("[jump table]")
CONSTANT = _pseudo_type("[constant]")
GOT = _pseudo_type("[GOT]")
_IMPLICIT_ACCESSES = {
    **dict.fromkeys((Mnemonic.PUSH, Mnemonic.POP, Mnemonic.LEAVE), SAVED_REGISTER),
    **dict.fromkeys((Mnemonic.CALL, Mnemonic.RET), RETURN_ADDRESS),
}


def _name_match(match: CandidateMatch) -> AccessName:
    return name_paths(match.paths) if match.paths else AccessName(match.candidate.type, None, None)


def _is_probably_member(candidate: TypeCandidate) -> bool:
    """A lone scalar at an offset in an unknown object is probably a member of an unknown struct."""
    is_scalar = candidate.type.kind is not TypeKind.RECORD or candidate.type.is_library
    is_word = is_scalar and 1 < candidate.type.size <= 8
    return is_word and candidate.is_interior and not candidate.is_element


def _accessing_instruction(graph: FunctionGraph, ip: int, skid: SampleSkid) -> Instruction | None:
    """The instruction that made a sample's access, or None if that cannot be told."""
    current = graph.instructions.get(ip)
    # A string instruction is interrupted while it is still running.
    if skid is SampleSkid.AT or (current and current.is_string_instruction):
        return current
    previous = graph.instruction_before(ip)
    if not previous or not is_sequential(previous):
        return None
    block = graph.block_at(ip)
    is_join = block.extent[0] == ip and len(block.predecessors) > 1
    return None if is_join and skid is SampleSkid.INTERRUPTED else previous


def _is_too_large(function: DwarfFunction) -> bool:
    return sum(end - start for start, end in function.scope.ranges) > MAX_FUNCTION_BYTES


class AccessInference:
    """Infers the types of the accesses in one x86-64 binary."""

    def __init__(self, info: DebugInfo) -> None:
        self._info, self._elf = info, info.elf
        self._pointers_in = lru_cache(CACHED_FUNCTIONS)(self._analyze)
        self._callers = CallerInference(info, self._register_candidates)

    def _analyze(self, function: DwarfFunction) -> PointerInference | None:
        if _is_too_large(function):
            return None
        return PointerInference(function, self._info, self._callers.argument_candidates)

    def _register_candidates(
        self, function: DwarfFunction, ip: int, register: int
    ) -> list[TypeCandidate] | None:
        if not (pointers := self._pointers_in(function)):
            return []
        registers = pointers.interpreter.before.get(ip)
        return pointers.candidates(registers[register], ip) if registers else None

    def _by_instruction_alone(self, instruction: Instruction) -> AccessName | None:
        """The accesses that can be recognized without analyzing the function."""
        if not has_operand(instruction):
            return _IMPLICIT_ACCESSES.get(instruction.mnemonic)
        displacement = instruction.memory_displacement
        if instruction.is_ip_rel_memory_operand and self._elf.is_got(displacement):
            return GOT
        if instruction.segment_prefix == Register.FS and displacement == _CANARY_OFFSET:
            return STACK_CANARY
        return None

    def _untyped_access(
        self, pointers: PointerInference, address: LinearValue
    ) -> AccessName | None:
        """A pseudo-type for an address that has no usable candidate."""
        address = pointers.simplify(address)
        if address.bases in ([IMAGE], []) and address.constant in pointers.graph.jump_tables.cases:
            return JUMP_TABLE
        is_unnamed = address.terms == ((IMAGE, 1),) and not self._elf.symbol_at(address.constant)
        if is_unnamed and self._elf.is_constant(address.constant):
            return CONSTANT
        if address.terms != ((FRAME, 1),):
            return None
        for value, slot, _ in pointers.interpreter.copies:
            if slot == address and value.bases and isinstance(origin := value.bases[0], LoadedTerm):
                load = pointers.graph.instructions.get(origin.ip)
                if load and self._by_instruction_alone(load) is STACK_CANARY:
                    return STACK_CANARY
        return STACK_SLOT

    def _string_access(
        self, pointers: PointerInference, instruction: Instruction
    ) -> AccessName | None:
        """`rep stos` and `rep movs` cover many members, so only a type can be told.

        The source and the destination of a copy must agree on it.
        """
        types = []
        for access in memory_accesses(instruction):
            start = pointers.interpreter.before[instruction.ip][GPR[access.operand.base]]
            if start.bases and isinstance(base := start.bases[0], AlignedTerm) and base.stays_near:
                start = base.value
            best = pointers.resolve_access(start, instruction.ip, OperandUse()).best
            if not (best and best.paths):
                return None
            types.append(name_paths(best.paths).type)
        if len({each.key for each in types}) != 1:
            return None
        return AccessName(
            types[0], None, None if types[0].kind is TypeKind.RECORD else types[0].name
        )

    def _operand_access(
        self, pointers: PointerInference, instruction: Instruction
    ) -> AccessName | None:
        ip, address_of = instruction.ip, pointers.interpreter.address_of
        address = address_of(instruction)
        use = use_of(instruction, pointers.graph.block_at(ip).instructions, address_of)
        best, _, rivals = pointers.resolve_access(address, ip, use)
        if not best:
            return self._untyped_access(pointers, address)
        name = _name_match(best)
        # If the code selects between two smart pointers in the user's type, name that type.
        holders = [each for each in rivals if not each.paths and not each.candidate.type.is_library]
        if name.type.is_library and len({each.candidate.type.key for each in holders}) == 1:
            return _name_match(holders[0])
        return None if _is_probably_member(best.candidate) else name

    def access_at(self, ip: int, skid: SampleSkid) -> AccessName | None:
        """What the access of a sample touched."""
        function = self._info.function_at(ip if skid is SampleSkid.AT else ip - 1)
        if not (pointers := self._pointers_in(function) if function else None):
            is_exact = skid is SampleSkid.AT
            return self._by_instruction_alone(decode_one(self._elf.read, ip)) if is_exact else None
        if not (instruction := _accessing_instruction(pointers.graph, ip, skid)):
            return None
        if name := self._by_instruction_alone(instruction):
            return name
        if instruction.is_string_instruction:
            return self._string_access(pointers, instruction)
        return self._operand_access(pointers, instruction) if has_operand(instruction) else None

    def why_not_analyzed(self, ip: int) -> MissingCause | None:
        """The cause, if the function at an address is skipped."""
        function = self._info.function_at(ip)
        return _TOO_LARGE if function and _is_too_large(function) else None
