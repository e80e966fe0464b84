"""Decoding a method's bytecode into a control-flow graph, with the heap access of each instruction.

The bytecode is as HotSpot keeps it, not as the class file has it: opcodes above 202 are faster
forms of standard ones, and the operand of a field access or a call is a little-endian index in the
constant pool's cache.
"""

import struct
from collections import defaultdict
from enum import Enum, auto
from typing import NamedTuple

from memtrace.runtimes.memory import BadMemory


class Effect(Enum):
    """What an instruction does, as far as that shows in the memory accesses of compiled code."""

    NONE = auto()
    GET_FIELD = auto()
    PUT_FIELD = auto()
    GET_ELEMENT = auto()
    PUT_ELEMENT = auto()
    ARRAY_LENGTH = auto()
    TYPE_CHECK = auto()
    ALLOCATE = auto()
    MONITOR = auto()
    STATIC_CALL = auto()
    VIRTUAL_CALL = auto()
    RETURN = auto()


def _table(default: int, values: dict[int, tuple[int, ...]]) -> list[int]:
    by_opcode = {opcode: value for value, opcodes in values.items() for opcode in opcodes}
    return [by_opcode.get(opcode, default) for opcode in range(256)]


_TABLE_SWITCH, _LOOKUP_SWITCHES, _WIDE, _IINC = 170, (171, 228, 229), 196, 132
_SHORT_BRANCHES, _LONG_BRANCHES = frozenset((*range(153, 169), 198, 199)), (200, 201)
_MAX_LOOPS = 64
_NO_FALL_THROUGH = frozenset((167, 169, *range(172, 178), 191, 200, 232))
_FAST_FORMS = (*range(203, 220), 227, 231, 233, 234, 235)  # of those with a 16-bit operand
_LENGTHS = _table(
    1,
    {
        2: (16, 18, *range(21, 26), *range(54, 59), 169, 188, 224, 225, 226, 230, 237),
        3: (17, 19, 20, 132, *_SHORT_BRANCHES, *range(178, 185), 187, 189, 192, 193, *_FAST_FORMS),
        4: (197,),
        5: (185, 186, 200, 201),
    },
)
_EFFECTS = {
    opcode: effect
    for effect, opcodes in {
        Effect.GET_FIELD: (178, 180, *range(203, 211), 234),
        Effect.PUT_FIELD: (179, 181, *range(211, 220), 235),
        Effect.GET_ELEMENT: range(46, 54),
        Effect.PUT_ELEMENT: range(79, 87),
        Effect.ARRAY_LENGTH: (190,),
        Effect.TYPE_CHECK: (192, 193),
        Effect.ALLOCATE: (187, 188, 189, 197),
        Effect.MONITOR: (194, 195),
        Effect.STATIC_CALL: (183, 184),
        Effect.VIRTUAL_CALL: (182, 185, 227),
        Effect.RETURN: (*range(172, 178), 232),
    }.items()
    for opcode in opcodes
}
# The element type of each array load and store, as a field's signature.
_ELEMENTS = {first + at: kind for first in (46, 79) for at, kind in enumerate("IJFDLBCS")}


class Bytecode(NamedTuple):
    """One instruction."""

    effect: Effect
    operand: int  # of a field access or a call
    element: str  # of an array access
    successors: tuple[int, ...]


def _switch(code: bytes, bci: int) -> tuple[int, tuple[int, ...]]:
    """The end of a switch instruction, and the distances to its targets."""
    start = bci + 4 & ~3
    if code[bci] == _TABLE_SWITCH:
        default, low, high = struct.unpack_from(">3i", code, start)
        start, words, targets = start + 12, high - low + 1, slice(None)
    else:
        default, pairs = struct.unpack_from(">2i", code, start)
        start, words, targets = start + 8, 2 * pairs, slice(1, None, 2)
    if not 0 <= words <= len(code):
        raise BadMemory("the size of a switch is not valid")
    return start + 4 * words, (default, *struct.unpack_from(f">{words}i", code, start)[targets])


def _decode(code: bytes, bci: int) -> tuple[Bytecode, int]:
    """The instruction at an index, and the index of the next."""
    opcode = code[bci]
    end, falls_through = bci + _LENGTHS[opcode], opcode not in _NO_FALL_THROUGH
    jumps: tuple[int, ...] = ()
    if opcode in _SHORT_BRANCHES:
        jumps = struct.unpack_from(">h", code, bci + 1)
    elif opcode in _LONG_BRANCHES:
        jumps = struct.unpack_from(">i", code, bci + 1)
    elif opcode == _TABLE_SWITCH or opcode in _LOOKUP_SWITCHES:
        (end, jumps), falls_through = _switch(code, bci), False
    elif opcode == _WIDE:
        end = bci + (6 if code[bci + 1] == _IINC else 4)
    successors = [end] * falls_through + [bci + distance for distance in jumps]
    operand = int.from_bytes(code[bci + 1 : bci + 3], "little")
    effect, element = _EFFECTS.get(opcode, Effect.NONE), _ELEMENTS.get(opcode, "")
    return Bytecode(effect, operand, element, tuple(dict.fromkeys(successors))), end


class MethodBody:
    """The instructions of a method by their bytecode index. Exception handlers are not linked."""

    def __init__(self, code: bytes) -> None:
        self.instructions: dict[int, Bytecode] = {}
        self.predecessors: dict[int, list[int]] = defaultdict(list)
        bci = 0
        try:
            while bci < len(code):
                self.instructions[bci], bci = _decode(code, bci)
        except (struct.error, IndexError):
            raise BadMemory("a method's bytecode ends within an instruction") from None
        for bci, instruction in self.instructions.items():
            for successor in instruction.successors:
                self.predecessors[successor].append(bci)
        self.loops = [
            range(head, max(sources) + 1)
            for head, sources in self.predecessors.items()
            if max(sources) >= head
        ][:_MAX_LOOPS]
        self.returns = [at for at, it in self.instructions.items() if it.effect is Effect.RETURN]
