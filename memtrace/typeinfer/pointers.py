"""Collecting the candidate types of an address in one function.

An address is a linear value, such as `base + 8 * i + 16`. Its base pointer gets candidates from the
variables that hold it, from the memory that it is stored to, and from its origin: a load of a
member, the result of a call, an argument, a static variable, or a phi of several of those. The
analysis is demand-driven, so it follows only the origins that a sampled access depends on.
"""

import bisect
from collections.abc import Callable, Iterator
from functools import cached_property

from iced_x86 import Instruction, OpKind

from memtrace.dwarf.constants import DwAt, DwTag
from memtrace.dwarf.functions import DwarfFunction
from memtrace.dwarf.libdw import Die, Range
from memtrace.dwarf.locations import IMAGE_BASE, TLS_BASE, evaluate_pieces
from memtrace.dwarf.program import DebugInfo
from memtrace.dwarf.types import TypeKind
from memtrace.typeinfer import inlines
from memtrace.typeinfer.candidates import (
    POINTER_USE,
    Confidence,
    TypeCandidate,
    TypeResolution,
    candidate_for,
    meet,
    pointees_of_paths,
    resolve,
)
from memtrace.typeinfer.containers import OPERATOR_NEW, TREE_ITERATOR_STEPS, Pointee
from memtrace.typeinfer.paths import OperandUse, StridedOffset, find_paths
from memtrace.typeinfer.values import (
    FRAME,
    IMAGE,
    THREAD,
    AlignedTerm,
    EntryValue,
    ExternalAddress,
    Iteration,
    LinearValue,
    LoadedTerm,
    Phi,
    ReturnValue,
    Term,
    term_value,
)
from memtrace.typeinfer.variables import FunctionBindings, VariableBinding, candidates_from_variable
from memtrace.typeinfer.x86.calls import NO_RETURN, called_symbol
from memtrace.typeinfer.x86.interpreter import MemoryCopy
from memtrace.x86.blocks import BasicBlock, FunctionGraph
from memtrace.x86.registers import ARGUMENT_REGISTERS, RDI

_MAX_ROUNDS = 3  # of the fixed-point iteration in `candidates`
_MAX_USES = 8  # stores or calls that are consulted for the type of one pointer
_MAX_PHI_CANDIDATES = 32
_MAX_PHI_INPUTS = 32
_MAX_REGISTER_RESULT = 16  # bytes. A larger result is written where the first argument points.
_ACCESSOR_BLOCKS = 3  # the dominators of an access, its own block included, searched for accessors
_MAX_ARRAY_UNDERRUN = 64  # bytes by which a displacement may point below a static array
_SHARED_BASES = (FRAME, IMAGE, THREAD)  # Many unrelated objects lie at offsets from these.

Candidates = list[TypeCandidate]


def _candidates_for(pointees: list[Pointee], confidence: Confidence) -> Candidates:
    """Several pointees come from a union, of whose pointers only one can be meant."""
    if len(pointees) > 1 and not any(pointee.side for pointee in pointees):
        confidence = min(confidence, Confidence.LIKELY)
    return [candidate_for(pointee, confidence) for pointee in pointees]


def _type_keys(pointees: list[Pointee]) -> frozenset[object]:
    return frozenset(pointee.type.key for pointee in pointees)


def _distance(known: LinearValue, address: LinearValue) -> LinearValue | None:
    """`address - known`, or None if the two need not point into the same object."""
    if known.terms == address.terms:
        return LinearValue((), address.constant - known.constant)
    unshared = [term for term in known.terms if term not in address.terms]
    distance = address.plus(known, -1)
    if unshared and (distance.constant < 0 or any(abs(factor) == 1 for _, factor in unshared)):
        return None
    return distance


class PointerInference:
    """Finds the candidate types of any address in one function."""

    def __init__(
        self,
        function: DwarfFunction,
        info: DebugInfo,
        from_callers: Callable[[DwarfFunction, int], Candidates],
    ) -> None:
        """`from_callers` gives the candidates for a register at the calls of a function."""
        self._function, self._info, self._from_callers = function, info, from_callers
        self._elf, self._types = info.elf, info.types
        self.graph = FunctionGraph(info.elf, function.scope.ranges, self._call_returns)
        self._bindings = FunctionBindings(function, self.graph, info.elf)
        self.interpreter = self._bindings.interpreter
        self.simplify = self._bindings.induction.simplify
        self._by_variable: dict[tuple[Die, int, int | None, int], Candidates] = {}
        self._dominators: dict[BasicBlock, list[Range]] = {}
        self._by_origin: dict[Term | MemoryCopy, Candidates] = {}
        self._previous_round: dict[Term | MemoryCopy, Candidates] = {}
        self._in_progress: set[Term | MemoryCopy] = set()
        self._met_cycle = False

    def _call_returns(self, call: Instruction) -> bool:
        if callee := self._function.callee(call.next_ip):
            return not callee.has(DwAt.NORETURN)
        return not NO_RETURN.search(called_symbol(call, self._elf))

    def _dominating_code(self, ip: int) -> list[Range]:
        """The sorted extents of an instruction's block and of all the blocks that dominate it."""
        block = self.graph.block_at(ip)
        if block not in self._dominators:
            extents = []
            dominator: BasicBlock | None = block
            while dominator:
                extents.append(dominator.extent)
                dominator = dominator.dominator
            self._dominators[block] = sorted(extents)
        return self._dominators[block]

    def _confidence(self, ranges: list[Range], ip: int) -> Confidence:
        """How far something that is true in `ranges` can be relied on at `ip`."""
        if any(start <= ip < end for start, end in ranges):
            return Confidence.STATED
        dominating = self._dominating_code(ip)
        for start, end in ranges:
            if (at := bisect.bisect_left(dominating, (end, 0))) and dominating[at - 1][1] > start:
                return Confidence.SURE
        return Confidence.LIKELY

    def _binding_candidates(self, binding: VariableBinding) -> Candidates:
        location = binding.location
        key = binding.variable, location.offset, location.size, location.derefs
        if key not in self._by_variable:
            declared = self._types.type_of(binding.variable)
            self._by_variable[key] = candidates_from_variable(declared, location)
        return self._by_variable[key]

    def _from_variables(self, base: Term, address: LinearValue, ip: int) -> Iterator[TypeCandidate]:
        """Evidence from the variables whose value has the same base."""
        is_shared = base in _SHARED_BASES
        for binding in self._bindings.by_base.get(base, ()):
            value, distance = binding.value, _distance(binding.value, address)
            if distance is None or (is_shared and distance.constant < 0):
                continue
            confidence = self._confidence(binding.ranges, ip)
            if is_shared and confidence is not Confidence.STATED:
                # Outside its live range, a variable's stack slot may be reused by another.
                if base is not FRAME or not (
                    binding.is_whole_scope or binding.location.derefs == 0
                ):
                    continue
                confidence = Confidence.LIKELY
            is_interior = not is_shared and len(value.terms) == 1 and value.constant > 0
            for each in self._binding_candidates(binding):
                if is_shared and not each.bounds:
                    each = each._replace(bounds=(0, each.type.size))
                yield each._replace(confidence=confidence, is_interior=is_interior).moved(distance)

    @cached_property
    def _copies_by_base(self) -> dict[Term, list[MemoryCopy]]:
        """Where each pointer is stored to memory, or is reloaded from the stack."""
        copies: dict[Term, list[MemoryCopy]] = {}
        for value, address, ip in self.interpreter.copies:
            value = self.simplify(value)
            for base in value.bases:
                copies.setdefault(base, []).append(MemoryCopy(value, address, ip))
        return copies

    def _from_copies(self, base: Term, address: LinearValue, ip: int) -> Iterator[TypeCandidate]:
        """Evidence from the declared type of the memory that a pointer is copied to or from."""
        copies = [
            (self._confidence([(copy.ip, copy.ip + 1)], ip), distance, copy)
            for copy in self._copies_by_base.get(base, ())
            if (distance := _distance(copy.value, address)) is not None
        ]
        copies.sort(key=lambda each: (-each[0], abs(each[2].ip - ip)))
        for confidence, distance, copy in copies[:_MAX_USES]:
            for candidate in self._from_origin(copy):
                yield candidate.at_most(confidence).moved(distance)

    def _callee_definition(self, call: Instruction) -> Die | None:
        """The entry of a called function's code, which unlike a declaration has locations."""
        is_direct = call.op0_kind == OpKind.NEAR_BRANCH64
        return self._info.function_entry_at(call.near_branch_target) if is_direct else None

    def _from_parameter(self, call: Instruction, register: int) -> Iterator[TypeCandidate]:
        """The candidates of the callee's parameter that is in a register at its entry point."""
        callee = self._callee_definition(call)
        children = callee.children() if callee else ()
        for parameter in (child for child in children if child.tag == DwTag.FORMAL_PARAMETER):
            for extent, operations in parameter.locations(DwAt.LOCATION)[:3]:
                is_at_entry = not extent or extent[0] == call.near_branch_target
                for location in evaluate_pieces(operations) if is_at_entry else ():
                    if location.sum == (((register, 1),), 0):
                        yield from candidates_from_variable(
                            self._types.type_of(parameter), location
                        )

    @cached_property
    def _arguments_by_base(self) -> dict[Term, list[tuple[LinearValue, Instruction, int]]]:
        """The value, the call and the register of every argument that the function passes."""
        arguments: dict[Term, list[tuple[LinearValue, Instruction, int]]] = {}
        for call in self.interpreter.calls:
            for register in ARGUMENT_REGISTERS:
                value = self.simplify(self.interpreter.before[call.ip][register])
                for base in value.bases:
                    arguments.setdefault(base, []).append((value, call, register))
        return arguments

    def _from_callees(self, address: LinearValue, ip: int) -> Iterator[TypeCandidate]:
        """Evidence from the parameter types of the functions that a pointer is passed to."""
        for base in address.bases:
            uses = () if base in _SHARED_BASES else self._arguments_by_base.get(base, ())
            nearest = sorted(uses, key=lambda use: abs(use[1].ip - ip))[:_MAX_USES]
            for value, call, register in nearest:
                if (distance := _distance(value, address)) is not None:
                    confidence = self._confidence([(call.ip, call.next_ip)], ip)
                    for candidate in self._from_parameter(call, register):
                        yield candidate.at_most(min(confidence, Confidence.SURE)).moved(distance)

    def _from_static(self, base: int, address: LinearValue) -> Iterator[TypeCandidate]:
        """The static variable at `address`, which is relative to IMAGE_BASE or TLS_BASE."""
        offset, strides = address.constant, [abs(factor) for _, factor in address.terms]
        found = self._info.globals.static_at(base, offset, self._function)
        # In `array[i - 1]`, the displacement points into whatever variable precedes the array.
        if strides and not all(isinstance(term, Iteration) for term, _ in address.terms):
            step = min(max(strides), _MAX_ARRAY_UNDERRUN)
            following = self._info.globals.static_at(base, offset + step, self._function)
            if following and following.type.kind is TypeKind.ARRAY and following.start > offset:
                starts_array = found and found.type.kind is TypeKind.ARRAY and found.start == offset
                found = found if starts_array else following
        if found:
            position = StridedOffset(-found.start)
            yield TypeCandidate(found.type, position, Confidence.STATED).moved(address)

    def _from_call_result(self, result: ReturnValue) -> Candidates:
        call = self.graph.instructions[result.ip]
        symbol = "" if result.word else called_symbol(call, self._elf)
        if symbol.startswith(TREE_ITERATOR_STEPS):
            return self._collect(self.interpreter.before[call.ip][RDI], call.ip)
        if symbol.startswith(OPERATOR_NEW):
            return inlines.from_allocator(self._function, call.ip, self._types)
        if not (callee := self._function.callee(call.next_ip) or self._callee_definition(call)):
            return []
        returned, offset = self._types.type_of(callee), 8 * result.word
        if not (offset < returned.size <= _MAX_REGISTER_RESULT and returned.is_integer_class):
            return []
        paths = find_paths(returned, StridedOffset(offset), POINTER_USE)
        return _candidates_for(pointees_of_paths(paths), Confidence.SURE)

    def _from_argument(self, argument: EntryValue) -> Candidates:
        """Evidence for an argument of this function that no variable gives a type to."""
        bindings = self._bindings.by_base.get(argument, ())
        for binding in bindings:
            is_number = self._types.type_of(binding.variable).kind in (
                TypeKind.INTEGER,
                TypeKind.FLOAT,
            )
            if self._binding_candidates(binding) or (
                is_number and binding.value == term_value(argument)
            ):
                return []
        if argument.register not in ARGUMENT_REGISTERS:
            return []
        if candidates := self._from_callers(self._function, argument.register):
            return candidates
        # A large result is returned through a hidden first argument.
        result = self._types.type_of(self._function.die)
        if argument.register == RDI and not bindings and result.size > _MAX_REGISTER_RESULT:
            symbol = self._elf.symbol_at(self._function.entry)
            if symbol and "." not in symbol.name:  # A compiler's clone may have dropped its result.
                return [TypeCandidate(result, StridedOffset(0), Confidence.LIKELY)]
        return []

    def _from_memory(self, address: LinearValue, ip: int) -> Candidates:
        """The candidates of the pointer that is stored at an address."""
        best, scalar, rivals = resolve(self._collect(address, ip), POINTER_USE)
        if rivals and not best:
            # Rival records may agree on the pointer's type, as a list's head and its nodes do.
            targets = [pointees_of_paths(match.paths) for match in rivals]
            if targets[0] and len(set(map(_type_keys, targets))) == 1:
                confidences = (match.candidate.confidence for match in rivals)
                return _candidates_for(targets[0], min(Confidence.SURE, *confidences))
        if best and not best.paths:
            # So may the two members that the code selects between, such as `left` and `right`.
            holder, (offset, strides, _) = best.candidate.type, best.candidate.position
            first, second = (
                pointees_of_paths(find_paths(holder, StridedOffset(at), POINTER_USE))
                for at in (offset, offset + min(strides))
            )
            if first and _type_keys(first) == _type_keys(second):
                return _candidates_for(first, Confidence.LIKELY)
        candidates: Candidates = []
        for match in filter(None, (best, scalar if scalar is not best else None)):
            confidence = min(match.candidate.confidence, Confidence.SURE)
            candidates += _candidates_for(pointees_of_paths(match.paths), confidence)
        return candidates

    def _from_spills(self, slot: LinearValue) -> Candidates:
        """For a stack slot that is no variable: what holds for every value stored in it."""
        stores = [copy for copy in self.interpreter.copies if copy.address == slot]
        candidates = meet([self._collect(copy.value, copy.ip) for copy in stores[:_MAX_PHI_INPUTS]])
        return [candidate.at_most(Confidence.LIKELY) for candidate in candidates]

    def _from_phi(self, phi: Phi) -> Candidates:
        """What holds for all the initial values of a phi, moved by the steps of its loop."""
        initial, strides = self._bindings.induction.sources.get(phi, ([], set()))
        inputs = [
            [each for each in self._collect(value, ip) if each.confidence > Confidence.POSSIBLE]
            for value, ip in initial[:_MAX_PHI_INPUTS]
            if value.terms or self._is_absolute_address(value)  # A null pointer says nothing.
        ]
        if len(initial) > _MAX_PHI_INPUTS:
            inputs.append([])
        steps = LinearValue(tuple((Iteration(), stride) for stride in strides))
        return [candidate.moved(steps) for candidate in meet(inputs)[:_MAX_PHI_CANDIDATES]]

    def _infer_origin(self, origin: Term | MemoryCopy) -> Candidates:
        if isinstance(origin, MemoryCopy):
            return self._from_memory(origin.address, origin.ip)
        if isinstance(origin, LoadedTerm):
            candidates = self._from_memory(origin.address, origin.ip)
            if not candidates and origin.address.terms == term_value(FRAME).terms:
                return self._from_spills(origin.address)
            return candidates
        if isinstance(origin, ReturnValue):
            return self._from_call_result(origin)
        if isinstance(origin, EntryValue):
            return self._from_argument(origin)
        if isinstance(origin, Phi):
            return self._from_phi(origin)
        if isinstance(origin, AlignedTerm) and origin.stays_near and not origin.value.constant:
            return [c.at_most(Confidence.LIKELY) for c in self._collect(origin.value, origin.ip)]
        if isinstance(origin, ExternalAddress):
            self._info.globals.add_unit(self._function.die.unit)
            if declared := self._info.globals.declared_type(origin.symbol):
                return [TypeCandidate(declared, StridedOffset(0), Confidence.SURE)]
        return []

    def _from_origin(self, origin: Term | MemoryCopy) -> Candidates:
        """A memoized `_infer_origin`. On a cycle, it gives the result of the previous round."""
        if origin in self._in_progress:
            self._met_cycle = True
            return self._previous_round.get(origin, [])
        if origin not in self._by_origin:
            self._in_progress.add(origin)
            try:
                self._by_origin[origin] = self._infer_origin(origin)
            finally:
                self._in_progress.remove(origin)
        return self._by_origin[origin]

    def _is_absolute_address(self, value: LinearValue) -> bool:
        """Whether a value's constant is an address, as it can be in code that is not PIC."""
        return self._elf.is_fixed and self._elf.holds(value.constant)

    def _collect(self, address: LinearValue, ip: int) -> Candidates:
        """One round of gathering the evidence about each base of an address."""
        address = self.simplify(address)
        if not address.bases and self._is_absolute_address(address):
            address = address.plus(term_value(IMAGE))
        candidates: Candidates = []
        for base in address.bases:
            rest = address.plus(term_value(base), -1)
            if base in (IMAGE, THREAD):
                candidates += self._from_static(IMAGE_BASE if base is IMAGE else TLS_BASE, rest)
            elif base is not FRAME:
                candidates += [candidate.moved(rest) for candidate in self._from_origin(base)]
                candidates += self._from_copies(base, address, ip)
            candidates += self._from_variables(base, address, ip)
        return candidates

    def candidates(self, address: LinearValue, ip: int) -> Candidates:
        """All the candidates for an address, as the instruction at `ip` sees it.

        A pointer can depend on itself, as in `node = node->next`. A round that meets such a cycle
        is repeated with its own results as the first guess, until they stop changing.
        """
        settled = len(self._by_origin)
        for _ in range(_MAX_ROUNDS - 1):
            self._met_cycle = False
            candidates = self._collect(address, ip)
            if not self._met_cycle:
                return candidates
            results = dict(self._by_origin.popitem() for _ in range(len(self._by_origin) - settled))
            if results == self._previous_round:
                self._by_origin.update(results)
                return candidates
            self._previous_round = results
        return self._collect(address, ip)

    def resolve_access(self, address: LinearValue, ip: int, use: OperandUse) -> TypeResolution:
        """Choose the type of an access. Weaker evidence is consulted only if no record is found."""
        candidates = self.candidates(address, ip)
        resolution = resolve(candidates, use)
        if resolution.best and resolution.best.is_record:
            return resolution
        address, function, types = self.simplify(address), self._function, self._types
        more = list(self._from_callees(address, ip))
        is_untyped = all(each.type.size <= 1 for each in candidates)  # Bytes may have been cast.
        if is_untyped and not more:
            more += inlines.from_ptr_write(function, ip, address, types)
        block: BasicBlock | None = self.graph.block_at(ip)
        for _ in range(_ACCESSOR_BLOCKS):
            if block and is_untyped and not more:
                more += inlines.from_accessors(function, block.extent, address, types)
                block = block.dominator
        return resolve(candidates + more, use) if more else resolution
