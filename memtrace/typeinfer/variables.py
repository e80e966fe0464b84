"""What a function's variables say of the values in its registers."""

import bisect
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from memtrace.dwarf.constants import At
from memtrace.dwarf.functions import Function, Placing, placings
from memtrace.dwarf.libdw import Die, Range
from memtrace.dwarf.types import Pointer, Shape, Types
from memtrace.typeinfer.candidates import WORD, Trust, View, pointees_along, view_of
from memtrace.typeinfer.image import Image
from memtrace.typeinfer.induction import Loops
from memtrace.typeinfer.locations import CALL_FRAME, FRAME_BASE, IMAGE_BASE, Location, Sum, pieces
from memtrace.typeinfer.paths import Position, descend
from memtrace.typeinfer.values import FRAME, IMAGE, ZERO, Unknown, Value, just
from memtrace.typeinfer.x86.blocks import Graph
from memtrace.typeinfer.x86.interpreter import REGISTERS, Machine
from memtrace.x86.registers import RBP, RSP


class Fact(NamedTuple):
    """While the code in `ranges` runs, `value` is a variable's value or address."""

    value: Value
    variable: Die
    location: Location
    ranges: list[Range]
    is_fixed: bool


def views_from(variable: Die, location: Location, types: Types) -> list[View]:
    """What a variable's type says of the sum in one of its locations."""
    whole, trust = types.of(variable), Trust.STATED
    if location.loads == 1:
        bounds = location.offset, location.offset + (location.size or whole.size or 1 << 32)
        return [View(whole, Position(location.offset), trust, bounds=bounds)]
    if location.loads == 2:
        return (
            []
            if location.size
            else [View(Pointer(lambda: whole), Position(0), trust, bounds=(0, 8))]
        )
    if whole.shape in (Shape.INTEGER, Shape.FLOAT):
        return []
    paths = descend(whole, Position(location.offset), WORD)
    return [view_of(pointee, trust) for pointee in pointees_along(paths)]


class Facts:
    """A function's code, run once, and its variables by the unknowns in their values."""

    def __init__(self, function: Function, graph: Graph, image: Image, types: Types) -> None:
        self._function, self._graph, self._types = function, graph, types
        self._placings = [
            (variable, placing)
            for variable, scope in function.variables
            for placing in placings(variable, scope)
        ]
        self.machine = Machine(graph, image)
        self.loops = Loops(self.machine.merges)
        self._addresses = sorted(self.machine.before)
        self._runs: dict[int, tuple[list[int], list[Value]]] = {}
        self._usual: dict[int, Value] = {}
        self.about: dict[Unknown, list[Fact]] = {}
        for variable, placing in self._placings:
            for value, ranges in self._values(placing):
                value = self.loops.simple(value)
                fact = Fact(value, variable, placing.location, ranges, placing.is_fixed)
                for base in value.bases:
                    self.about.setdefault(base, []).append(fact)

    def _usual_value(self, register: int) -> Value:
        if register not in self._usual:
            self._usual[register] = self.machine.usual(register)
        return self._usual[register]

    @cached_property
    def _frame_base(self) -> Value | None:
        for _, operations in self._function.die.locations(At.FRAME_BASE)[:1]:
            for (terms, constant), *_ in pieces(operations):
                if terms == ((CALL_FRAME, 1),):
                    return just(FRAME, constant)
                if terms in (((RSP, 1),), ((RBP, 1),)):
                    return self._usual_value(terms[0][0]).shifted(constant)
        return None

    def _changes(self, register: int) -> tuple[list[int], list[Value]]:
        """The addresses at which a register's value differs from that at the one before."""
        if register not in self._runs:
            starts: list[int] = []
            values: list[Value] = []
            last, before = None, self.machine.before
            for address in self._addresses:
                if (value := before[address][register]) is not last:
                    starts.append(address)
                    values.append(last := value)
            self._runs[register] = starts, values
        return self._runs[register]

    def _sum_at(self, expression: Sum, address: int | None) -> Value | None:
        """With no address, only what is the same throughout the function can be added up."""
        total = ZERO.shifted(expression.constant)
        for name, factor in expression.terms:
            if name == FRAME_BASE:
                value = self._frame_base
            elif name in (CALL_FRAME, IMAGE_BASE):
                value = just(FRAME if name == CALL_FRAME else IMAGE)
            elif address is None:
                value = self._usual_value(name) if name in (RSP, RBP) else None
            elif 0 <= name < REGISTERS and address in self.machine.before:
                value = self.machine.before[address][name]
            else:
                value = None
            if value is None:
                return None
            total = total.plus(value, factor)
        return total

    def _usable(self, ranges: list[Range]) -> Iterator[Range]:
        """An empty range holds for an instant. Where ways join, that may be on any one of them."""
        for start, end in ranges:
            if start < end:
                yield start, end
            elif start in self.machine.before:
                block = self._graph.block_at(start)
                if block.extent[0] != start or len(block.predecessors) < 2:
                    yield start, start + 1

    def _values(self, placing: Placing) -> Iterator[tuple[Value, list[Range]]]:
        expression = placing.location.sum
        registers = [name for name, _ in expression.terms if name >= 0]
        is_in_frame = placing.is_fixed and placing.location.loads and registers in ([RSP], [RBP])
        if not registers or is_in_frame:
            if expression.terms and (value := self._sum_at(expression, None)):
                yield value, list(self._usable(placing.ranges))
        elif len(expression.terms) > 1:
            for extent in self._usable(placing.ranges):
                if value := self._sum_at(expression, extent[0]):
                    yield value, [extent]
        elif registers[0] < REGISTERS and expression.terms[0][1] == 1:
            starts, values = self._changes(registers[0])
            for start, end in self._usable(placing.ranges):
                first = max(bisect.bisect(starts, start) - 1, 0)
                for at in range(first, bisect.bisect_left(starts, end)):
                    until = min(starts[at + 1], end) if at + 1 < len(starts) else end
                    yield values[at].shifted(expression.constant), [(max(starts[at], start), until)]
