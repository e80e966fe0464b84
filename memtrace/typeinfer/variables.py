"""Binding a function's source variables to the symbolic values of its machine code.

DWARF says "variable v is in register r from here to there", and the abstract interpreter says what
r holds at each instruction. Together they say "this value is v". That stays true wherever the value
is copied, even after DWARF has stopped tracking the variable.
"""

import bisect
from collections.abc import Iterator
from functools import cache, cached_property
from typing import NamedTuple

from memtrace.dwarf.constants import DwAt
from memtrace.dwarf.functions import DwarfFunction, LiveRange, live_ranges
from memtrace.dwarf.libdw import Die, Range
from memtrace.dwarf.locations import (
    CFA,
    FRAME_BASE,
    IMAGE_BASE,
    RegisterSum,
    VariableLocation,
    evaluate_pieces,
)
from memtrace.dwarf.types import DataType, PointerType, TypeKind
from memtrace.elf.file import Elf
from memtrace.typeinfer.candidates import (
    POINTER_USE,
    Confidence,
    TypeCandidate,
    candidate_for,
    pointees_of_paths,
)
from memtrace.typeinfer.induction import InductionAnalysis
from memtrace.typeinfer.paths import StridedOffset, find_paths
from memtrace.typeinfer.values import FRAME, IMAGE, ZERO, LinearValue, Term, term_value
from memtrace.typeinfer.x86.interpreter import FunctionInterpreter
from memtrace.x86.blocks import FunctionGraph
from memtrace.x86.registers import GPR_COUNT, RBP, RSP

_UNKNOWN_SIZE = 1 << 32  # the extent assumed for a variable such as a variable-length array


class VariableBinding(NamedTuple):
    """While the code in `ranges` runs, `value` is the value or the address of a variable."""

    value: LinearValue
    variable: Die
    location: VariableLocation
    ranges: list[Range]
    is_whole_scope: bool


def candidates_from_variable(declared: DataType, location: VariableLocation) -> list[TypeCandidate]:
    """What a variable's declared type says of the sum in one of its locations."""
    position, stated = StridedOffset(location.offset), Confidence.STATED
    if location.derefs == 1:  # The sum is the variable's address.
        end = location.offset + (location.size or declared.size or _UNKNOWN_SIZE)
        return [TypeCandidate(declared, position, stated, bounds=(location.offset, end))]
    if location.derefs == 2:  # The sum is the address of a pointer to the variable.
        pointer = PointerType(lambda: declared)
        return [] if location.size else [TypeCandidate(pointer, position, stated, bounds=(0, 8))]
    if declared.kind in (TypeKind.INTEGER, TypeKind.FLOAT):
        return []
    paths = find_paths(declared, position, POINTER_USE)
    return [candidate_for(pointee, stated) for pointee in pointees_of_paths(paths)]


class FunctionBindings:
    """The result of interpreting a function, and its variables indexed by their base terms."""

    def __init__(self, function: DwarfFunction, graph: FunctionGraph, elf: Elf) -> None:
        self._function, self._graph, self._elf = function, graph, elf
        self.interpreter = FunctionInterpreter(graph, elf)
        self.induction = InductionAnalysis(self.interpreter.phis)
        self._registers = self.interpreter.before
        self._most_common = cache(self.interpreter.most_common_value)
        self._changes: dict[int, tuple[list[int], list[LinearValue]]] = {}
        self.by_base: dict[Term, list[VariableBinding]] = {}
        for variable, scope in function.variables:
            for live in live_ranges(variable, scope):
                self._bind(variable, live)

    def _bind(self, variable: Die, live: LiveRange) -> None:
        for raw, ranges in self._values(live):
            value = self.induction.simplify(raw)
            binding = VariableBinding(value, variable, live.location, ranges, live.is_whole_scope)
            for base in value.bases:
                self.by_base.setdefault(base, []).append(binding)

    @cached_property
    def _frame_base(self) -> LinearValue | None:
        for _, operations in self._function.die.locations(DwAt.FRAME_BASE)[:1]:
            for (terms, constant), *_ in evaluate_pieces(operations):
                if terms == ((CFA, 1),):
                    return term_value(FRAME, constant)
                if terms in (((RSP, 1),), ((RBP, 1),)):
                    return self._most_common(terms[0][0]).shifted(constant)
        return None

    def _value_changes(self, register: int) -> tuple[list[int], list[LinearValue]]:
        """The addresses at which a register's value changes, and its value from each one on."""
        if register not in self._changes:
            starts: list[int] = []
            values: list[LinearValue] = []
            for address in sorted(self._registers):
                value = self._registers[address][register]
                if not values or value is not values[-1]:
                    starts.append(address)
                    values.append(value)
            self._changes[register] = starts, values
        return self._changes[register]

    def _evaluate(self, expression: RegisterSum, address: int | None) -> LinearValue | None:
        """A sum's value at an instruction. With no address, it must be the same everywhere."""
        total = ZERO.shifted(expression.constant)
        for register, factor in expression.terms:
            if register == FRAME_BASE:
                value = self._frame_base
            elif register in (CFA, IMAGE_BASE):
                value = term_value(FRAME if register == CFA else IMAGE)
            elif address is None:
                value = self._most_common(register) if register in (RSP, RBP) else None
            elif 0 <= register < GPR_COUNT and address in self._registers:
                value = self._registers[address][register]
            else:
                value = None
            if value is None:
                return None
            total = total.plus(value, factor)
        return total

    def _usable_ranges(self, ranges: list[Range]) -> Iterator[Range]:
        """Widen each empty range to the instruction at which it holds.

        One at a join in the control flow is dropped, as it may hold for only one predecessor.
        """
        for start, end in ranges:
            if start < end:
                yield start, end
            elif start in self._registers:
                block = self._graph.block_at(start)
                if block.extent[0] != start or len(block.predecessors) < 2:
                    yield start, start + 1

    def _values(self, live: LiveRange) -> Iterator[tuple[LinearValue, list[Range]]]:
        """Each symbolic value that a location takes, with the code in which it has that value."""
        expression, ranges = live.location.sum, self._usable_ranges(live.ranges)
        if expression.terms == ((IMAGE_BASE, 1),) and not self._elf.in_section(expression.constant):
            return  # a static variable that the linker discarded
        registers = [register for register, _ in expression.terms if register >= 0]
        is_in_frame = live.is_whole_scope and live.location.derefs and registers in ([RSP], [RBP])
        if not registers or is_in_frame:
            if expression.terms and (value := self._evaluate(expression, None)):
                yield value, list(ranges)
        elif len(expression.terms) > 1:
            for extent in ranges:
                if value := self._evaluate(expression, extent[0]):
                    yield value, [extent]
        elif registers[0] < GPR_COUNT and expression.terms[0][1] == 1:
            starts, values = self._value_changes(registers[0])
            for start, end in ranges:
                first = max(bisect.bisect(starts, start) - 1, 0)
                for at in range(first, bisect.bisect_left(starts, end)):
                    until = min(starts[at + 1], end) if at + 1 < len(starts) else end
                    yield values[at].shifted(expression.constant), [(max(starts[at], start), until)]
