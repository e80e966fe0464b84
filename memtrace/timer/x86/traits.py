"""Finding the `AccessTraits` of an instruction, on which the advice bases its choice of a fix.

The analysis works on the shortest cycle in the control-flow graph that passes through the access,
written out so that the access comes last. Unlike the loops of the estimate of waiting, such a cycle
may contain calls, and its blocks may lie in any order, as they do after Go's bounds checks.
"""

from collections.abc import Callable, Iterator, Sequence

from iced_x86 import Instruction, MemorySizeExt, Mnemonic, OpKind

from memtrace.model.perf.datasrc import LOAD, PREFETCH, STORE
from memtrace.model.program.traits import UNKNOWN_STRIDE, AccessTraits, AddressForm
from memtrace.timer.recipe import Operation
from memtrace.timer.waiting.code import LINE, PAGE, CodeRegion
from memtrace.timer.x86.dataflow import analyze_dataflow
from memtrace.timer.x86.footprints import element_offsets
from memtrace.timer.x86.strides import InductionVariables
from memtrace.timer.x86.values import SymbolicValue
from memtrace.x86 import effects
from memtrace.x86.branches import runs_other_code
from memtrace.x86.cfg import ControlFlowGraph, graph_of_window
from memtrace.x86.decode import mnemonics
from memtrace.x86.effects import GPR
from memtrace.x86.registers import PT_REGS_SLOT, Register

_CONTEXT = 40  # instructions to examine before an access that is not in a loop
_PREFETCH_REACH, _SIBLING_REACH = 320, 48  # bytes of code
_MAX_UNROLL_FACTOR = 16
_MAX_COLUMN_OFFSET = 1 << 22  # A larger addend is taken for the address of a table.
_MIXING = mnemonics("mul mulx div idiv xor rol ror rorx crc32")
_FROM_FLAGS = mnemonics("adc sbb seta setae setb setbe setg setge setl setle")
_WORD = 8


def _kind(instruction: Instruction) -> int:
    return next((access.kind for access in effects.memory_accesses(instruction)), 0)


def _backward_slice(
    code: Sequence[Instruction], registers: set[Register], follows: Callable[[Instruction], bool]
) -> Iterator[Instruction]:
    """The instructions of straight-line code from which some registers get their final values."""
    for instruction in reversed(code):
        read, written = effects.gprs_used(instruction)
        if written & registers:
            yield instruction
            registers = registers - written
            if follows(instruction) and not _kind(instruction):
                registers |= read
            elif follows(instruction) and 0 in effects.input_operands(instruction):
                registers |= written  # `add rax, [rdi]` has rax in its result, but not rdi.


def _copies(instruction: Instruction) -> bool:
    """Whether its result is one of its inputs, give or take a constant."""
    if instruction.mnemonic == Mnemonic.LEA:
        return not instruction.memory_index
    if instruction.mnemonic in (Mnemonic.ADD, Mnemonic.AND):
        return instruction.op1_kind not in (OpKind.REGISTER, OpKind.MEMORY)
    return instruction.mnemonic == Mnemonic.MOV or bool(instruction.condition_code)


def _loads_pointer(instruction: Instruction) -> bool:
    is_word = MemorySizeExt.size(instruction.memory_size) == _WORD
    return is_word and _kind(instruction) == LOAD and _copies(instruction)


def _has_sibling_links(graph: ControlFlowGraph, code: list[Instruction]) -> bool:
    """Whether the code near an access can follow either of two links, such as `left` or `right`."""
    at, node = code[-1].ip, code[-1].memory_base
    nearby = [each for each in graph.instructions.values() if abs(each.ip - at) < _SIBLING_REACH]
    copied = {each.op1_register for each in nearby if _copies(each) and each.op0_register == node}
    offsets = {
        load.memory_displacement
        for load in filter(_loads_pointer, nearby)
        if load.memory_base == node and load.op0_register in (node, *copied)
    }
    return len(offsets) > 1


def _starts_at_bucket(graph: ControlFlowGraph, code: list[Instruction]) -> bool:
    """Whether the code before a loop loads its pointer from a table, just after making a hash."""
    first, pointer = min(each.ip for each in code), code[-1].memory_base
    before = [each for each in graph.instructions.values() if each.ip < first][-_CONTEXT // 2 :]
    for position, load in enumerate(before):
        if _loads_pointer(load) and load.memory_index and load.op0_register == pointer:
            return any(_mixes(each) or runs_other_code(each) for each in before[:position])
    return False


def _mixes(instruction: Instruction) -> bool:
    if instruction.mnemonic == Mnemonic.IMUL:  # A small constant is the size of an element.
        return instruction.op_count < 3 or instruction.immediate(2) > PAGE
    return instruction.mnemonic in _MIXING and instruction.op0_register != instruction.op1_register


def _halves(instruction: Instruction) -> bool:
    is_shift = instruction.mnemonic in (Mnemonic.SHR, Mnemonic.SAR)
    return is_shift and instruction.op1_kind == OpKind.IMMEDIATE8 and instruction.immediate8 == 1


def _doubles(instruction: Instruction) -> bool:
    if instruction.mnemonic == Mnemonic.LEA:
        base, index = instruction.memory_base, instruction.memory_index
        return bool(index) and instruction.memory_index_scale + (base == index) == 2
    is_addition = instruction.mnemonic == Mnemonic.ADD
    return is_addition and instruction.op0_register == instruction.op1_register


def _form_by_slice(before: Sequence[Instruction], access: Instruction, moving: set[int]) -> int:
    """`before` runs just before the access. `moving` has the loads whose own address varies."""
    operand = effects.memory_accesses(access)[0].operand
    base, index = ({GPR[each]} if each in GPR else set() for each in (operand.base, operand.index))
    copies = list(_backward_slice(before, base, _copies))
    links = [each for each in copies if each.ip in moving and _loads_pointer(each)]
    if links:
        # An indexed load chooses a child if it indexes the node, and not if it indexes a table.
        indexes_node = any(e.memory_index and GPR.get(e.memory_base) in base for e in links)
        chooses = indexes_node or any(each.condition_code for each in copies)
        return AddressForm.CHOSEN_POINTER if chooses else AddressForm.POINTER
    steps = list(_backward_slice(before, base | index, bool))
    if any(map(_mixes, steps)):
        return AddressForm.HASH
    bisects = any(_halves(each) or each.mnemonic in _FROM_FLAGS for each in steps)
    # Doubling a loaded index only scales it.
    bisects |= any(map(_doubles, steps)) and moving.isdisjoint(each.ip for each in steps)
    return AddressForm.BISECTION if bisects else AddressForm.OTHER


class _Cycle:
    """One iteration of the loop around an access, which is its last instruction."""

    def __init__(self, code: list[Instruction], region: CodeRegion) -> None:
        self.code, self.access = code, code[-1]
        # Registers may hold other things in an outer loop, so only samples in this one are used.
        first, last = min(each.ip for each in code), max(each.ip for each in code)
        snapshots = [
            {register: values[slot] for register, slot in PT_REGS_SLOT.items()}
            for offset, values in region.snapshots
            if first <= offset <= last
        ]
        self.variables = InductionVariables(code, snapshots)
        self._others = [each for each in code[:-1] if each.ip in self.variables.addresses]

    def stride_of(self, address: SymbolicValue) -> int:
        if (step := self.variables.step_of(address)) is None:
            return 0
        if not step.terms:
            return abs(step.constant)
        values = sorted(map(abs, self.variables.values_of(step)))
        return values[len(values) // 2] if values else UNKNOWN_STRIDE

    def _stride_at(self, instruction: Instruction) -> int:
        return self.stride_of(self.variables.addresses[instruction.ip])

    def _distance_to(self, other: Instruction) -> int | None:
        addresses = self.variables.addresses
        distance = addresses[other.ip].plus(addresses[self.access.ip], -1)
        values = self.variables.values_of(distance) if distance.terms else [distance.constant]
        return values[0] if values else None

    def form_by_pointer_table(self, access: Instruction) -> int | None:
        """Tell `objects[i]->member` from `rows[i][j]`, by what is added to the loaded pointer."""
        address = self.variables.raw_addresses[access.ip]
        for atom, factor in address.terms.items():
            if factor == 1 and atom.operation == Operation.LOAD and atom.left:
                added = address.plus(SymbolicValue({atom: 1}), -1)
                if not 0 < self.stride_of(atom.left) < PAGE or not self.variables.is_fixed(added):
                    continue
                if not added.terms:
                    return AddressForm.POINTER_ARRAY if abs(added.constant) < PAGE else None
                offsets = self.variables.values_of(added)
                is_small = bool(offsets) and abs(offsets[0]) < _MAX_COLUMN_OFFSET
                if is_small or 1 not in added.terms.values():
                    return AddressForm.ROW_TABLE
        return None

    def unroll_factor(self, form: int, stride: int) -> int:
        """How many rows of a matrix one iteration visits."""
        alike = [each for each in self._others if _kind(each) == _kind(self.access)]
        if form == AddressForm.ROW_TABLE:
            return 1 + sum(self.form_by_pointer_table(each) == form for each in alike)
        distances = [self._distance_to(each) for each in alike if self._stride_at(each) == stride]
        parts = {each % stride for each in distances if each and abs(each) < 2 * stride}
        factors = [stride // each for each in parts if each >= LINE and stride % each == 0]
        return max((each for each in factors if each <= _MAX_UNROLL_FACTOR), default=1)

    def _sequential(self, unroll_factor: int = _MAX_UNROLL_FACTOR) -> list[Instruction]:
        return [each for each in self._others if 0 < self._stride_at(each) <= 16 * unroll_factor]

    def is_copy(self, unroll_factor: int) -> bool:
        """Whether values flow between this access and one that goes through memory in order."""
        sequential = self._sequential(unroll_factor)
        if not _kind(self.access) & STORE:
            return any(_kind(each) & STORE for each in sequential)
        # The loads of a table of rows are sequential too, but they give addresses and bounds.
        size = MemorySizeExt.size(self.access.memory_size)
        return any(
            _kind(each) == LOAD and self._stride_at(each) <= size * unroll_factor
            for each in sequential
            if not self._gives_address(each)
        )

    def _gives_address(self, load: Instruction) -> bool:
        operand = effects.memory_accesses(self.access)[0].operand
        registers = {GPR[each] for each in (operand.base, operand.index) if each in GPR}
        return any(each is load for each in _backward_slice(self.code[:-1], registers, bool))

    def same_set_streams(self) -> int:
        """Count the arrays that the loop steps through at the same offset within a page."""
        distances = (self._distance_to(each) for each in self._sequential())
        aliases = {
            (each + LINE // 2) // PAGE
            for each in distances
            if each is not None and (each + LINE // 2) % PAGE < LINE
        }
        return len(aliases | {0})


def _hole_bytes(offsets: set[int], size: int) -> int:
    """The unused bytes of an element, if they are in several gaps that are each under a word."""
    used = sorted(offset % size for offset in offsets)
    gaps = [end - start - 1 for start, end in zip(used, [*used[1:], used[0] + size], strict=True)]
    is_padded = size >= 2 * _WORD and sum(map(bool, gaps)) > 1 and max(gaps) < _WORD
    return sum(gaps) if is_padded else 0


def _loop_traits(cycle: _Cycle) -> AccessTraits:
    access, code = cycle.access, cycle.code
    dataflow, address = analyze_dataflow(code), cycle.variables.addresses[access.ip]
    stride = cycle.stride_of(address)
    form = cycle.form_by_pointer_table(access)
    if form is None:
        before = [*code, *code[:-1]]  # The address may come from the iteration before.
        moving = set(dataflow.addresses)
        form = AddressForm.OTHER if stride else _form_by_slice(before, access, moving)
    is_wide = form == AddressForm.ROW_TABLE or LINE < stride < UNKNOWN_STRIDE
    factor = cycle.unroll_factor(form, stride) if is_wide else 1
    traits = AccessTraits(
        form,
        stride // factor,
        trip_count=(cycle.variables.trip_count() or 0) * factor,
        is_copy=cycle.is_copy(factor),
        feeds_branch=any(access.ip in each.loads for each in dataflow.conditions.values()),
        has_calls=any(map(runs_other_code, code)),
        same_set_streams=cycle.same_set_streams() if 0 < stride <= 2 * LINE else 0,
    )
    if 0 < stride < PAGE and not traits.has_calls and _kind(access) != PREFETCH:
        return traits._replace(hole_bytes=_hole_bytes(*element_offsets(code, access.ip, stride)))
    return traits


def access_traits(region: CodeRegion) -> AccessTraits | None:
    """The traits of the instruction at `region.anchor`, if it makes one ordinary access."""
    graph = graph_of_window(region.code, region.anchor)
    access = graph.instructions.get(region.anchor)
    if not access or len(effects.memory_accesses(access)) != 1 or effects.is_rep_string(access):
        return None
    if code := graph.shortest_path(access.next_ip, access.ip):
        traits = _loop_traits(_Cycle(code, region))
        if traits.form == AddressForm.POINTER and _has_sibling_links(graph, code):
            traits = traits._replace(form=AddressForm.CHOSEN_POINTER)
        elif traits.form == AddressForm.POINTER and _starts_at_bucket(graph, code):
            traits = traits._replace(form=AddressForm.BUCKET_CHAIN)
    else:
        before = graph.run_before(access, _CONTEXT)
        # With no loop to show which loads vary, a base with an index is taken for a fixed table.
        loads = set() if access.memory_index else {each.ip for each in before if _kind(each)}
        traits = AccessTraits(_form_by_slice(before, access, loads), is_outside_loop=True)
    nearby = (e for e in graph.instructions.values() if abs(e.ip - access.ip) < _PREFETCH_REACH)
    return traits._replace(
        has_prefetch=any(each.mnemonic in effects.PREFETCHES for each in nearby),
        loads_word=_kind(access) == LOAD and MemorySizeExt.size(access.memory_size) == _WORD,
    )
