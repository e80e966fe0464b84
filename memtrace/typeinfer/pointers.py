"""What the pointers of one function point to.

A pointer has its type from a variable that holds it, or from where it came from: a member, a
call, a static variable, or several of those. Only what a question needs is worked out.
"""

import bisect
from collections.abc import Callable, Iterator
from functools import cached_property

from iced_x86 import Instruction, OpKind

from memtrace.dwarf.constants import At, Tag
from memtrace.dwarf.functions import Function
from memtrace.dwarf.libdw import Die, Range
from memtrace.dwarf.program import Program
from memtrace.dwarf.types import Shape
from memtrace.typeinfer.candidates import (
    WORD,
    Trust,
    Verdict,
    View,
    meet,
    pointees_along,
    view_of,
    weigh,
)
from memtrace.typeinfer.containers import NODE_TO_NODE, OPERATOR_NEW, Pointee
from memtrace.typeinfer.inlines import allocated, indexed, written
from memtrace.typeinfer.locations import IMAGE_BASE, THREAD_BLOCK, pieces
from memtrace.typeinfer.paths import Position, Use, descend
from memtrace.typeinfer.values import (
    FRAME,
    IMAGE,
    THREAD,
    External,
    Loaded,
    Merged,
    Passed,
    Returned,
    Rounded,
    Turns,
    Unknown,
    Value,
    just,
)
from memtrace.typeinfer.variables import Fact, Facts, views_from
from memtrace.typeinfer.x86.blocks import Block, Graph
from memtrace.typeinfer.x86.calls import ARGUMENTS, NO_RETURN, called_symbol
from memtrace.typeinfer.x86.interpreter import Copy
from memtrace.x86.registers import RDI

_ROUNDS = 3  # for a pointer that is loaded through itself, as in a list
_MAX_COPIES = 8  # of one pointer, that are asked for its type
_MAX_VIEWS = 32  # of one merged value
_MAX_WAYS = 32
_RETURNED_IN_REGISTERS = 16  # bytes; a larger result goes where the first argument points
_NEAR_BLOCKS = 3  # on the way to an access, in which its accessor is looked for
_BEFORE_ARRAY = 64  # bytes by which code may aim below a static array


class Pointers:
    """The views of any address in one function."""

    def __init__(
        self, function: Function, program: Program, passed: Callable[[Function, int], list[View]]
    ) -> None:
        """`passed` gives what a function's callers have in a register."""
        image, search = program.image, program.search
        self._function, self._image, self._search = function, image, search
        self._units, self._passed_by_callers = program.units, passed
        self.graph = Graph(image, function.scope.ranges, self._returns)
        self.facts = Facts(function, self.graph, image, search.types)
        self._simple = self.facts.loops.simple
        self._stated: dict[tuple[int, int, int | None, int], list[View]] = {}
        self._dominators: dict[Block, list[Range]] = {}
        self._known: dict[Unknown | Copy, list[View]] = {}
        self._guesses: dict[Unknown | Copy, list[View]] = {}
        self._open: set[Unknown | Copy] = set()
        self._is_circular = False

    def _returns(self, call: Instruction) -> bool:
        if callee := self._function.callee(call.next_ip):
            return not callee.flag(At.NORETURN)
        return not NO_RETURN.search(called_symbol(call, self._image))

    def _passed(self, ip: int) -> list[Range]:
        """The code that every way to an instruction runs through, with the rest of its block."""
        block = self.graph.block_at(ip)
        if block not in self._dominators:
            extents = []
            earlier: Block | None = block
            while earlier:
                extents.append(earlier.extent)
                earlier = earlier.dominator
            self._dominators[block] = sorted(extents)
        return self._dominators[block]

    def _trust(self, ranges: list[Range], ip: int) -> Trust:
        if any(start <= ip < end for start, end in ranges):
            return Trust.STATED
        passed = self._passed(ip)
        for start, end in ranges:
            if (at := bisect.bisect_left(passed, (end, 0))) and passed[at - 1][1] > start:
                return Trust.SURE
        return Trust.LIKELY

    def _views_in(self, fact: Fact) -> list[View]:
        location = fact.location
        key = fact.variable.place, location.offset, location.size, location.loads
        if key not in self._stated:
            self._stated[key] = views_from(fact.variable, location, self._search.types)
        return self._stated[key]

    def _from_variables(self, base: Unknown, address: Value, ip: int) -> Iterator[View]:
        is_shared = base in (FRAME, IMAGE, THREAD)  # by many objects, and in the frame by turns
        for fact in self.facts.about.get(base, ()):
            distance = _distance(fact.value, address)
            if distance is None or (is_shared and distance.constant < 0):
                continue
            trust = self._trust(fact.ranges, ip)
            if is_shared and trust is not Trust.STATED:
                if base is not FRAME or not (fact.is_fixed or fact.location.loads == 0):
                    continue
                trust = Trust.LIKELY
            is_interior = not is_shared and len(fact.value.terms) == 1 and fact.value.constant > 0
            for view in self._views_in(fact):
                if is_shared and not view.bounds:
                    view = view._replace(bounds=(0, view.type.size))
                yield view._replace(trust=trust, is_interior=is_interior).moved(distance)

    @cached_property
    def _copies(self) -> dict[Unknown, list[Copy]]:
        """Where each pointer is stored, or is read back from the frame."""
        copies: dict[Unknown, list[Copy]] = {}
        for value, address, ip in self.facts.machine.copies:
            value = self._simple(value)
            for base in value.bases:
                copies.setdefault(base, []).append(Copy(value, address, ip))
        return copies

    def _from_copies(self, base: Unknown, address: Value, ip: int) -> Iterator[View]:
        copies = [
            (self._trust([(copy.ip, copy.ip + 1)], ip), distance, copy)
            for copy in self._copies.get(base, ())
            if (distance := _distance(copy.value, address)) is not None
        ]
        copies.sort(key=lambda each: (-each[0], abs(each[2].ip - ip)))
        for trust, distance, copy in copies[:_MAX_COPIES]:
            for view in self._remembered(copy):
                yield view._replace(trust=min(view.trust, trust)).moved(distance)

    def _callee(self, call: Instruction) -> Die | None:
        """A function's own entry, where it has code, tells more than its declaration."""
        if call.op0_kind == OpKind.NEAR_BRANCH64:
            return self._units.function_at(call.near_branch_target)
        return None

    def _parameters(self, call: Instruction, register: int) -> Iterator[View]:
        callee = self._callee(call)
        for parameter in callee.children() if callee else ():
            for extent, operations in parameter.locations(At.LOCATION)[:3]:
                if parameter.tag == Tag.PARAMETER and (
                    not extent or extent[0] == call.near_branch_target
                ):
                    for location in pieces(operations):
                        if location.sum == (((register, 1),), 0):
                            yield from views_from(parameter, location, self._search.types)

    @cached_property
    def _arguments(self) -> dict[Unknown, list[tuple[Value, Instruction, int]]]:
        arguments: dict[Unknown, list[tuple[Value, Instruction, int]]] = {}
        for call in self.facts.machine.calls:
            for register in ARGUMENTS:
                value = self._simple(self.facts.machine.before[call.ip][register])
                for base in value.bases:
                    arguments.setdefault(base, []).append((value, call, register))
        return arguments

    def _from_calls(self, address: Value, ip: int) -> Iterator[View]:
        """What the functions that are given a pointer take it for."""
        for base in address.bases:
            calls = () if base in (FRAME, IMAGE, THREAD) else self._arguments.get(base, ())
            for value, call, register in sorted(calls, key=lambda c: abs(c[1].ip - ip))[
                :_MAX_COPIES
            ]:
                if (distance := _distance(value, address)) is not None:
                    trust = min(self._trust([(call.ip, call.next_ip)], ip), Trust.SURE)
                    for view in self._parameters(call, register):
                        yield view._replace(trust=trust).moved(distance)

    def _static(self, base: int, address: Value) -> Iterator[View]:
        """`address` is from the start of the image or of the thread's block."""
        offset, strides = address.constant, [abs(factor) for _, factor in address.terms]
        found = self._search.static_at(base, offset, self._function)
        if strides and not all(isinstance(each, Turns) for each, _ in address.terms):
            step = min(max(strides), _BEFORE_ARRAY)
            after = self._search.static_at(base, offset + step, self._function)
            if after and after.type.shape is Shape.ARRAY and after.start > offset:
                is_rival = found and found.type.shape is Shape.ARRAY and found.start == offset
                found = found if is_rival else after
        if found:
            start = View(found.type, Position(-found.start), Trust.STATED)
            yield start.moved(address)

    def _returned(self, result: Returned) -> list[View]:
        call = self.graph.instruction_at(result.ip)
        assert call
        symbol = "" if result.word else called_symbol(call, self._image)
        if symbol.startswith(NODE_TO_NODE):
            return self._views(self.facts.machine.before[call.ip][RDI], call.ip)
        if symbol.startswith(OPERATOR_NEW):
            return allocated(self._function, call.ip, self._search.types)
        if not (callee := self._function.callee(call.next_ip) or self._callee(call)):
            return []
        returned = self._search.types.of(callee)
        if (
            not 8 * result.word < returned.size <= _RETURNED_IN_REGISTERS
            or not returned.is_plain_words
        ):
            return []
        paths = descend(returned, Position(8 * result.word), WORD)
        return _pointing_to(pointees_along(paths), Trust.SURE)

    def _argument(self, passed: Passed) -> list[View]:
        """For one that no variable gives a type."""
        facts, types = self.facts.about.get(passed, ()), self._search.types
        for fact in facts:
            is_number = types.of(fact.variable).shape in (Shape.INTEGER, Shape.FLOAT)
            if self._views_in(fact) or (is_number and fact.value == just(passed)):
                return []
        if passed.register not in ARGUMENTS:
            return []
        if views := self._passed_by_callers(self._function, passed.register):
            return views
        result = types.of(self._function.die)
        if passed.register == RDI and not facts and result.size > _RETURNED_IN_REGISTERS:
            symbol = self._image.symbol_at(self._function.entry)
            if symbol and "." not in symbol.name:  # a compiler's copy may have lost its result
                return [View(result, Position(0), Trust.LIKELY)]
        return []

    def _stored_at(self, address: Value, ip: int) -> list[View]:
        """The views of the pointer that is in memory there."""
        best, plain, rivals = weigh(self._views(address, ip), WORD)
        if rivals and not best:  # as with the head of a list, which also passes for a node
            ways = [pointees_along(hit.paths) for hit in rivals]
            if ways[0] and len({frozenset(each.type.key for each in way) for way in ways}) == 1:
                return _pointing_to(ways[0], min(Trust.SURE, *(hit.view.trust for hit in rivals)))
        if best and not best.paths:  # one of two members, such as `left` and `right`
            offset, strides, _ = best.view.position
            places = (offset, offset + min(strides))
            ways = [pointees_along(descend(best.view.type, Position(at), WORD)) for at in places]
            if ways[0] and {each.type.key for each in ways[0]} == {e.type.key for e in ways[1]}:
                return _pointing_to(ways[0], Trust.LIKELY)
        views: list[View] = []
        for hit in filter(None, (best, plain if plain is not best else None)):
            views += _pointing_to(pointees_along(hit.paths), min(hit.view.trust, Trust.SURE))
        return views

    def _spilled(self, address: Value) -> list[View]:
        """For a slot of the frame that is no variable: whatever is ever stored in it."""
        stores = [copy for copy in self.facts.machine.copies if copy.address == address]
        views = meet([self._views(copy.value, copy.ip) for copy in stores[:_MAX_WAYS]])
        return [view._replace(trust=min(view.trust, Trust.LIKELY)) for view in views]

    def _merged(self, merge: Merged) -> list[View]:
        starts, strides = self.facts.loops.sources.get(merge, ([], set()))
        ways = [
            [view for view in self._views(value, ip) if view.trust > Trust.POSSIBLE]
            for value, ip in starts[:_MAX_WAYS]
            if value.terms or (self._image.is_fixed and self._image.holds(value.constant))
        ]
        if len(starts) > _MAX_WAYS:
            ways.append([])
        steps = Value(tuple((Turns(), stride) for stride in strides))
        return [view.moved(steps) for view in meet(ways)[:_MAX_VIEWS]]

    def _work_out(self, origin: Unknown | Copy) -> list[View]:
        if isinstance(origin, Copy):
            return self._stored_at(origin.address, origin.ip)
        if isinstance(origin, Loaded):
            views = self._stored_at(origin.address, origin.ip)
            if not views and origin.address.terms == just(FRAME).terms:
                return self._spilled(origin.address)
            return views
        if isinstance(origin, Returned):
            return self._returned(origin)
        if isinstance(origin, Passed):
            return self._argument(origin)
        if isinstance(origin, Merged):
            return self._merged(origin)
        if isinstance(origin, Rounded) and origin.stays_near and not origin.value.constant:
            views = self._views(origin.value, origin.ip)
            return [view._replace(trust=min(view.trust, Trust.LIKELY)) for view in views]
        if isinstance(origin, External):
            self._search.read_unit(self._function.die.unit)
            if declared := self._search.declared(origin.symbol):
                return [View(declared, Position(0), Trust.SURE)]
        return []

    def _remembered(self, origin: Unknown | Copy) -> list[View]:
        if origin in self._open:
            self._is_circular = True
            return self._guesses.get(origin, [])
        if origin not in self._known:
            self._open.add(origin)
            try:
                self._known[origin] = self._work_out(origin)
            finally:
                self._open.remove(origin)
        return self._known[origin]

    def _views(self, address: Value, ip: int) -> list[View]:
        address = self._simple(address)
        if self._image.is_fixed and self._image.holds(address.constant) and not address.bases:
            address = address.plus(just(IMAGE))
        views: list[View] = []
        for base in address.bases:
            rest = address.plus(just(base), -1)
            if base in (IMAGE, THREAD):
                views += self._static(IMAGE_BASE if base is IMAGE else THREAD_BLOCK, rest)
            elif base is not FRAME:
                views += [view.moved(rest) for view in self._remembered(base)]
                views += self._from_copies(base, address, ip)
            views += self._from_variables(base, address, ip)
        return views

    def views(self, address: Value, ip: int) -> list[View]:
        """Everything that is said of an address, as the instruction at `ip` finds it."""
        settled = len(self._known)
        for _ in range(_ROUNDS - 1):
            self._is_circular = False
            views = self._views(address, ip)
            if not self._is_circular:
                return views
            guesses = dict(self._known.popitem() for _ in range(len(self._known) - settled))
            if guesses == self._guesses:
                self._known.update(guesses)
                return views
            self._guesses = guesses
        return self._views(address, ip)

    def weigh(self, address: Value, ip: int, use: Use) -> Verdict:
        """What an access is to."""
        views = self.views(address, ip)
        verdict = weigh(views, use)
        if verdict.best and verdict.best.is_record:
            return verdict
        address = self._simple(address)
        more = list(self._from_calls(address, ip))
        block: Block | None = self.graph.block_at(ip)
        is_untyped = all(view.type.size <= 1 for view in views)  # bytes, that are cast
        if is_untyped and not more:
            more += written(self._function, ip, address, self._search.types)
        for _ in range(_NEAR_BLOCKS):
            if block and is_untyped and not more:
                more += indexed(self._function, block.extent, address, self._search.types)
                block = block.dominator
        return weigh(views + more, use) if more else verdict


def _pointing_to(pointees: list[Pointee], trust: Trust) -> list[View]:
    """The pointers in a union cannot all be the one that is meant."""
    if len(pointees) > 1 and not any(pointee.side for pointee in pointees):
        trust = min(trust, Trust.LIKELY)
    return [view_of(pointee, trust) for pointee in pointees]


def _distance(known: Value, address: Value) -> Value | None:
    """From one to the other, unless `known` says nothing of `address`."""
    if known.terms == address.terms:
        return Value((), address.constant - known.constant)
    lacking = [term for term in known.terms if term not in address.terms]
    distance = address.plus(known, -1)
    if lacking and (distance.constant < 0 or any(abs(factor) == 1 for _, factor in lacking)):
        return None
    return distance
