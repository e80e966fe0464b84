"""Choosing the bytecode from which an instruction of a compiled method came.

anchors.py gives the known positions before and after the instruction, which can be several lines
apart. If the instruction accesses the heap, its operand narrows that down: a load of 8 bytes at
offset 16 can only come from a `getfield` of a `long` at that offset. So the bytecode is searched
outwards from the anchors, through inlined calls, for the nearest instruction that fits.
"""

import heapq
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

from iced_x86 import Instruction, MemorySizeExt, Register

from memtrace.model.perf.datasrc import LOAD, STORE
from memtrace.runtimes.hotspot.anchors import Anchor, AnchoredCode, is_poll
from memtrace.runtimes.hotspot.bytecode import Bytecode, Effect
from memtrace.runtimes.hotspot.classes import JavaClass
from memtrace.runtimes.hotspot.code_cache import NMethod, Position
from memtrace.runtimes.hotspot.heap import JavaHeap
from memtrace.runtimes.hotspot.methods import JavaMethod
from memtrace.x86.branches import is_call
from memtrace.x86.decode import signed
from memtrace.x86.effects import memory_accesses

_MAX_VISITS = 400  # bytecodes in one search
_SMALL_METHOD = 35  # bytes of bytecode, up to which the compilers inline any call
_MAX_DEPTH = 24
# The cost of a step of the search. An access most likely lies between the two anchors. Failing
# that, the compiler has delayed it past the first; least likely, it has moved it up.
_BETWEEN, _DELAYED, _HOISTED = 1, 6, 8
# The extra cost of a call whose inlined code is unknown, of leaving a loop, and of a bytecode that
# accounts for another instruction.
_HIDDEN, _LOOP_EXIT, _TAKEN = 40, 50, 100
_ARRIVED = 0  # in place of a step: the search ends when such an entry is the cheapest
_CALLS = (Effect.STATIC_CALL, Effect.VIRTUAL_CALL)
_ELEMENT_ACCESSES = (Effect.GET_ELEMENT, Effect.PUT_ELEMENT)
_NOT_HEAP = (Register.RSP, Register.R15, Register.RIP)  # the stack, the thread, and constants


class HeapOperand(NamedTuple):
    """What a machine instruction shows about its access to the heap."""

    kind: int  # LOAD, STORE or both
    size: int
    displacement: int
    is_indexed: bool

    def is_like(self, other: "HeapOperand") -> bool:
        """Whether the same bytecodes fit both. An array access can have any displacement."""
        return self == (
            other._replace(displacement=self.displacement) if self.is_indexed else other
        )


def heap_operand(instruction: Instruction, heap: JavaHeap) -> HeapOperand | None:
    """The instruction's access, unless it has none or that cannot be to an object."""
    accesses = memory_accesses(instruction)
    base, index = instruction.memory_base, instruction.memory_index
    if not accesses or base in _NOT_HEAP or not (base or index):
        return None
    # `[r12 + reg*8 + offset]` decodes a compressed reference, with the heap's base in r12.
    decodes = heap.reference_size == 4 and base in (Register.R12, Register.NONE)
    size = MemorySizeExt.size(instruction.memory_size)
    displacement = signed(instruction.memory_displacement)
    return HeapOperand(accesses[0].kind, size, displacement, bool(index) and not decodes)


def _bytecode(position: Position) -> Bytecode | None:
    method, bci = position[-1]
    return method.body.instructions.get(bci)


def _leaves_loop(source: Position, target: Position) -> bool:
    """Whether a step within one method goes from inside a loop to outside it."""
    (method, bci), (other, other_bci) = source[-1], target[-1]
    loops = method.body.loops if method is other else ()
    return bool(loops) and any(bci in it and other_bci not in it for it in loops)


class _BytecodeSearch:
    """One search for the bytecode that fits an operand."""

    def __init__(self, heap: JavaHeap, operand: HeapOperand, anchors: list[Anchor]) -> None:
        self._heap, self._operand = heap, operand
        # The anchors show which method a virtual call was found to reach, and was inlined.
        self._inlined = {method.selector: method for each in anchors for method, _ in each.position}
        self._calls = {each.position for each in anchors if each.is_call}
        self._callees: dict[Position, JavaMethod | None] = {}

    def fits(self, position: Position) -> bool:
        """Whether the bytecode at a position can have been compiled to the operand."""
        bytecode, operand, heap = _bytecode(position), self._operand, self._heap
        if not bytecode or (effect := bytecode.effect) is Effect.NONE:
            return False
        if effect in _ELEMENT_ACCESSES:
            if operand == (LOAD, 4, heap.header_size, False):  # the length, for the range check
                return True
            size = heap.size_of(bytecode.element)
            is_right_size = operand.size == size or operand.size > 8  # It may be vectorized.
            is_right_kind = operand.kind & (LOAD if effect is Effect.GET_ELEMENT else STORE)
            return bool(is_right_size and is_right_kind and operand.is_indexed)
        if operand.is_indexed:
            return False
        if effect in (Effect.GET_FIELD, Effect.PUT_FIELD):
            if not operand.kind & (LOAD if effect is Effect.GET_FIELD else STORE):
                return False
            field = position[-1][0].field(bytecode.operand)
            place = field and (field.offset, heap.size_of(field.signature))
            return place == (operand.displacement, operand.size)
        if effect is Effect.ARRAY_LENGTH:
            return operand == (LOAD, 4, heap.header_size, False)
        is_header = 0 <= operand.displacement < heap.header_size
        if effect is Effect.ALLOCATE:
            return not operand.kind & LOAD and (is_header or operand.kind != STORE)  # or a prefetch
        if effect is Effect.MONITOR:
            return operand.displacement == 0
        is_type_check = effect in (Effect.TYPE_CHECK, Effect.VIRTUAL_CALL)
        return is_type_check and is_header and operand.kind == LOAD

    def _inlined_callee(self, position: Position) -> JavaMethod | None:
        """The method that the bytecode at a position calls, if that was probably inlined."""
        if position not in self._callees:
            self._callees[position] = self._find_inlined_callee(position)
        return self._callees[position]

    def _find_inlined_callee(self, position: Position) -> JavaMethod | None:
        bytecode = _bytecode(position)
        if not bytecode or bytecode.effect not in _CALLS:
            return None
        if position in self._calls or len(position) >= _MAX_DEPTH:
            return None
        selector, named = position[-1][0].callee(bytecode.operand)
        is_small = named is not None and 0 < named.code_size <= _SMALL_METHOD
        if bytecode.effect is Effect.STATIC_CALL:
            return named if is_small or named in self._inlined.values() else None
        return self._inlined.get(selector, named if is_small else None)

    def _following(self, position: Position) -> Iterator[Position]:
        if callee := self._inlined_callee(position):
            yield (*position, (callee, 0))
            return
        bytecode = _bytecode(position)
        if bytecode and bytecode.effect is Effect.RETURN and len(position) > 1:
            position = position[:-1]
            bytecode = _bytecode(position)
        for bci in bytecode.successors if bytecode else ():
            yield (*position[:-1], (position[-1][0], bci))

    def _preceding(self, position: Position) -> Iterator[Position]:
        callers, (method, bci) = position[:-1], position[-1]
        if bci == 0 and callers:
            yield callers
        for earlier in method.body.predecessors.get(bci, ()):
            call = (*callers, (method, earlier))
            if callee := self._inlined_callee(call):
                yield from ((*call, (callee, end)) for end in callee.body.returns)
            else:
                yield call

    def _is_length(self, position: Position) -> bool:
        """Whether a bytecode fits only because it reads an array's length."""
        bytecode = _bytecode(position)
        is_of_array = bytecode and bytecode.effect in (Effect.ARRAY_LENGTH, *_ELEMENT_ACCESSES)
        return bool(is_of_array) and not self._operand.is_indexed

    def _may_hide_access(self, position: Position) -> bool:
        """Whether it is a call that may have been inlined, of a method that is not known."""
        bytecode = _bytecode(position)
        if not bytecode or bytecode.effect not in _CALLS or position in self._calls:
            return False
        return not self._inlined_callee(position)

    def nearest(
        self, start: Position, end: Position | None, taken: set[Position]
    ) -> Position | None:
        """The fitting bytecode that is cheapest to reach from `start`, by Dijkstra's algorithm.

        Those in `taken` account for other instructions already, and so cost more.
        """
        order = count()
        pending = [(0, next(order), start, _BETWEEN), (0, next(order), start, _DELAYED)]
        if end:
            pending.append((8 * _DELAYED, next(order), end, _DELAYED))
        seen: set[tuple[Position, bool]] = set()
        while pending and len(seen) < _MAX_VISITS:
            cost, _, position, step = heapq.heappop(pending)
            is_backwards = step == _DELAYED
            if step == _ARRIVED:
                return position
            if (position, is_backwards) in seen:
                continue
            seen.add((position, is_backwards))
            if self.fits(position):
                # The load of a length is usually moved out of a loop, or is itself the anchor.
                if position not in taken and not (cost and self._is_length(position)):
                    return position
                heapq.heappush(pending, (cost + _TAKEN, next(order), position, _ARRIVED))
            elif self._may_hide_access(position):
                heapq.heappush(pending, (cost + _HIDDEN, next(order), position, _ARRIVED))
            if position in self._calls and position != (end if is_backwards else start):
                continue
            if position == end and cost and not is_backwards:
                step = _HOISTED
            for neighbour in (self._preceding if is_backwards else self._following)(position):
                total = cost + step + _LOOP_EXIT * _leaves_loop(position, neighbour)
                heapq.heappush(pending, (total, next(order), neighbour, step))
        return None


class PositionFinder:
    """Finds the positions of the instructions of one compiled method."""

    def __init__(self, nmethod: NMethod, heap: JavaHeap) -> None:
        self._code, self._heap = AnchoredCode(nmethod), heap
        self._entry: Position = ((nmethod.method, nmethod.entry_bci),)
        self._size = len(nmethod.code)
        self._found: dict[int, Position] = {}

    def position_at(self, offset: int) -> Position | None:
        """The position of the instruction that covers an offset, or None outside the code."""
        instruction = self._instruction_at(offset)
        return None if instruction is None else self._position_of(instruction)

    def is_other_than_call(self, offset: int) -> bool:
        """Whether an offset is in an instruction that is not a call."""
        instruction = self._instruction_at(offset)
        return instruction is not None and not is_call(instruction)

    def _instruction_at(self, offset: int) -> Instruction | None:
        if not 0 <= offset < self._size:
            return None
        while offset not in self._code.instructions:
            offset -= 1
        return self._code.instructions[offset]

    def field_at(self, offset: int) -> tuple[JavaClass, int] | None:
        """The class and the offset of the instance field that the instruction there accesses."""
        instruction = self._instruction_at(offset)
        if instruction is None or not (operand := heap_operand(instruction, self._heap)):
            return None
        position = self._position_of(instruction)
        bytecode, method = _bytecode(position), position[-1][0]
        if not bytecode or bytecode.effect not in (Effect.GET_FIELD, Effect.PUT_FIELD):
            return None
        field = method.field(bytecode.operand)
        if (
            field
            and not field.is_static
            and _BytecodeSearch(self._heap, operand, []).fits(position)
        ):
            return method.field_owner(bytecode.operand), field.offset
        return None

    def _position_of(self, instruction: Instruction) -> Position:
        if instruction.ip not in self._found:
            self._found[instruction.ip] = self._find(instruction)
        return self._found[instruction.ip]

    def _earlier_lookalikes(self, access: Instruction, operand: HeapOperand) -> list[Instruction]:
        """The accesses since the last anchor that the same bytecodes would fit, latest first."""
        earlier = (
            (each, heap_operand(each, self._heap)) for each in self._code.run_before(access.ip)
        )
        return [each for each, other in earlier if other and other.is_like(operand)]

    def _find(self, instruction: Instruction) -> Position:
        code, operand = self._code, heap_operand(instruction, self._heap)
        own = code.anchor_at(instruction.ip)
        if own and (not operand or is_poll(instruction)):
            return own.position
        if not operand:
            at = instruction.ip
            nearest = (
                (is_call(instruction) and code.before(at)) or code.after(at) or code.before(at)
            )
            return nearest.position if nearest else self._entry
        if operand.is_indexed:
            own = own or code.range_check_of(instruction)
        before, after = own or code.before(instruction.ip), code.after(instruction.ip)
        start, end = before.position if before else self._entry, after and after.position
        taken = set()
        if not own:
            # A check of another index, or of another array, belongs to another access.
            is_other = before and before.instruction.memory_base != instruction.memory_base
            if before and is_other and operand.is_indexed:
                taken.add(before.position)
            for earlier in self._earlier_lookalikes(instruction, operand):
                # The copies of an access in an unrolled loop share their array's register.
                if operand.is_indexed and earlier.memory_base == instruction.memory_base:
                    return self._position_of(earlier)
                taken.add(self._position_of(earlier))
        anchors = [each for each in (before, after) if each]
        # An array access has no index register if its index is constant, or is in its base.
        for variant in dict.fromkeys([operand, operand._replace(is_indexed=True)]):
            if found := _BytecodeSearch(self._heap, variant, anchors).nearest(start, end, taken):
                return found
        return start if own else end or start
