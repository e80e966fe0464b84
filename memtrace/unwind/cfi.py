"""The rules that elfutils' libdw finds in a file's .eh_frame. This runs in a worker process."""

import ctypes
import functools
import struct
from ctypes import c_uint64, c_void_p
from typing import Any

from memtrace.dwarf.libdw import library as _lib
from memtrace.dwarf.worker.protocol import DwarfQuery
from memtrace.dwarf.worker.server import serve_with
from memtrace.unwind.rules import AT_ENTRY, NO_RULE, Kind, Place, Rule, Runs, Slot

_lib.elf_begin.restype = _lib.dwarf_getcfi_elf.restype = c_void_p
_ELF_READ, _ELF_VERSION = 1, 1

# By DWARF's numbers for the registers.
_NAMES = ("AX", "DX", "CX", "BX", "SI", "DI", "BP", "SP", *(f"R{n}" for n in range(8, 16)))
_SLOTS = [Slot[name] for name in _NAMES]
_BX, _BP, _IP = 3, 6, 16
_DEREF, _AND, _PLUS, _PLUS_CONSTANT, _SHL, _GE = 0x06, 0x1A, 0x22, 0x23, 0x24, 0x2A
_LITERAL_0, _BASE_0, _REGISTER_X, _BASE_X, _CFA, _IS_VALUE = 0x30, 0x70, 0x90, 0x92, 0x9C, 0x9F
_OPERATION, _MAX_OPERATIONS = struct.Struct("=B7xqq8x"), 16  # a Dwarf_Op
# What linkers write for a PLT: rsp + 8, and 8 more in the bytes of each entry that follow its push.
_PLT_ENTRY, _PLT_THRESHOLD = 16, 4
_PLT = [_BASE_0 + 7, _BASE_0 + _IP, _LITERAL_0 + 15, _AND, _GE, _LITERAL_0 + 3, _SHL, _PLUS]

Operation = tuple[int, int, int]  # a DW_OP and its operands
_Word = c_uint64 * 1
_frame, _end, _operations, _count, _is_signal = (_Word() for _ in range(5))
_room = (c_uint64 * 12)()  # for the three operations that libdw may make up


def _take() -> bytes:
    """The expression that libdw has just given."""
    return ctypes.string_at(_operations[0], _OPERATION.size * min(_count[0], _MAX_OPERATIONS))


def _expression(packed: bytes) -> list[Operation]:
    return list(_OPERATION.iter_unpack(packed))


def _start(operation: int, first: int, second: int) -> Place:
    if operation == _CFA:
        return Place(Slot.CFA)
    if operation in (_BASE_X, _REGISTER_X) and 0 <= first < len(_SLOTS):
        return Place(_SLOTS[first], second if operation == _BASE_X else 0)
    if 0 <= operation - _BASE_0 < len(_SLOTS):
        return Place(_SLOTS[operation - _BASE_0], first)
    return Place()


def _place(expression: list[Operation]) -> Place:
    """The value of an expression; unknown if it does more than a Place can."""
    place = _start(*expression[0]) if expression else Place()
    for operation, operand, _ in expression[1:]:
        if operation == _DEREF and not place.loads:
            place = place._replace(loads=True)
        elif operation == _PLUS_CONSTANT and place.loads:
            place = place._replace(addend=place.addend + operand)
        elif operation == _PLUS_CONSTANT:
            place = place._replace(offset=place.offset + operand)
        else:
            return Place()
    fits = abs(place.offset) < 1 << 31 and abs(place.addend) < 1 << 15
    return place if fits and place.base != Slot.UNKNOWN else Place()


def _saved(packed: bytes) -> Place | None:
    """The caller's value of a register; None if the rules do not say where it is."""
    expression = _expression(packed)
    if not expression:
        return None
    if expression[-1][0] == _IS_VALUE:
        expression.pop()
    elif expression[0][0] != _REGISTER_X:
        expression.append((_DEREF, 0, 0))
    # libdw puts the CFA before every expression, also before one that starts from a register.
    if len(expression) > 1 and _start(*expression[1]) != Place():
        del expression[0]
    return _place(expression)


@functools.lru_cache(1 << 14)
def _translated(kind: Kind, *packed: bytes) -> tuple[Rule, ...]:
    """The rule for the expressions of the CFA, rip, rbp and rbx; or one for each byte of a PLT."""
    expression = _expression(packed[0])
    operations = [operation for operation, _, _ in expression]
    frames = [_place(expression)]
    if operations[:_PLT_THRESHOLD] + operations[_PLT_THRESHOLD + 1 :] == _PLT:
        pushed_at, offset = operations[_PLT_THRESHOLD] - _LITERAL_0, expression[0][1]
        offsets = (offset + 8 if at >= pushed_at else offset for at in range(_PLT_ENTRY))
        frames = [_place([(operations[0], each, 0)]) for each in offsets]
    return_address, bp, bx = map(_saved, packed[1:])
    if return_address is None:
        return (AT_ENTRY,)
    if frames[0].base in (Slot.UNKNOWN, Slot.CFA) or return_address.base == Slot.UNKNOWN:
        return (NO_RULE,)
    # A function keeps these two for its caller, though libdw calls an unmentioned rbx undefined.
    bp, bx = bp or Place(Slot.BP), bx or Place(Slot.BX)
    return tuple(Rule(kind, cfa, return_address, bp, bx) for cfa in frames)


def _rule(frame: c_void_p, address: int) -> tuple[Rule, int]:
    """The rule at an address, and the address where it stops holding."""
    return_register = _lib.dwarf_frame_info(frame, None, _end, _is_signal)
    if return_register != _IP or _lib.dwarf_frame_cfa(frame, _operations, _count):
        return NO_RULE, _end[0]
    packed = [_take()]
    for register in (_IP, _BP, _BX):
        if _lib.dwarf_frame_register(frame, register, _room, _operations, _count):
            return NO_RULE, _end[0]
        packed.append(_take())
    rules = _translated(Kind.SIGNAL if _is_signal[0] else Kind.CALL, *packed)
    return rules[address % len(rules)], _end[0] if len(rules) == 1 else address + 1


class _FrameInformation:
    """That of one open file, which must stay open."""

    def __init__(self, fds: list[int]) -> None:
        _lib.elf_version(_ELF_VERSION)
        elf = c_void_p(_lib.elf_begin(fds[0], _ELF_READ, None))
        self._handle = c_void_p(_lib.dwarf_getcfi_elf(elf))

    def _runs(self, start: int, end: int) -> Runs:
        """The rules of the code between two of the linker's addresses."""
        if not self._handle:
            return [(end - start, None)]
        runs: Runs = []
        while start < end:
            rule, stop = None, start + 1
            if not _lib.dwarf_cfi_addrframe(self._handle, c_uint64(start), _frame):
                frame = c_void_p(_frame[0])
                rule, stop = _rule(frame, start)
                _lib.free(frame)
            length = min(max(stop, start + 1), end) - start
            start += length
            if runs and runs[-1][1] == rule:
                length += runs.pop()[0]
            runs.append((length, rule))
        return runs

    def answer(self, question: DwarfQuery, item: Any) -> object:
        """The distinct rules; and for each run, its length and which of them it has."""
        if question is not DwarfQuery.RULES:
            return None
        rules: dict[Rule | None, int] = {}
        runs = [(length, rules.setdefault(rule, len(rules))) for length, rule in self._runs(*item)]
        return list(rules), runs


def serve() -> None:
    """Answer until memtrace has gone."""
    serve_with(_FrameInformation)
