"""Translates the call frame information (CFI) in .eh_frame and .debug_frame into unwind rules.

elfutils' libdw runs the CFI programs, and gives each register's rule as a DWARF expression. This
module reduces those expressions to the form in `rules`. It runs in an unprivileged worker process,
because libdw is not hardened against hostile files; `cfi_client` is the other end.
"""

import ctypes
import functools
import struct
from ctypes import c_uint64, c_void_p
from typing import Any

from memtrace.dwarf.libdw import Dwarf
from memtrace.dwarf.libdw import library as _lib
from memtrace.dwarf.worker.protocol import DwarfQuery
from memtrace.dwarf.worker.server import serve_with
from memtrace.unwind.rules import (
    NO_RULE,
    OUTERMOST,
    SAME_BP,
    SAME_BX,
    FrameKind,
    FrameSlot,
    RegisterRule,
    RuleRuns,
    UnwindRule,
)
from memtrace.x86.registers import GPRS, PT_REGS_SLOT, RBP, RBX, RSP, Register

_lib.elf_begin.restype = _lib.dwarf_getcfi_elf.restype = _lib.dwarf_getcfi.restype = c_void_p
_ELF_C_READ, _EV_CURRENT = 1, 1

_SLOTS = [int(PT_REGS_SLOT[register]) for register in GPRS]  # Indexed by DWARF register number.
# These are DW_OP_* constants.
_DEREF, _AND, _PLUS, _PLUS_UCONST, _SHL, _GE = 0x06, 0x1A, 0x22, 0x23, 0x24, 0x2A
_LIT0, _BREG0, _REGX, _BREGX, _CALL_FRAME_CFA, _STACK_VALUE = 0x30, 0x70, 0x90, 0x92, 0x9C, 0x9F
_DWARF_OP, _MAX_OPERATIONS = struct.Struct("=B7xqq8x"), 16
# Linkers give a whole PLT one expression: CFA = rsp + 8 + ((rip & 15) >= N ? 8 : 0), where N is the
# offset in each stub at which its push has run. This is that expression without the literal N.
_PLT_CFA = [_BREG0 + RSP, _BREG0 + Register.RIP, _LIT0 + 15, _AND, _GE, _LIT0 + 3, _SHL, _PLUS]
_PLT_STUB_SIZE, _PLT_LITERAL_INDEX = 16, 4

_Operation = tuple[int, int, int]  # An opcode and its two operands.
# These are the output arguments of libdw's functions, allocated once for speed.
_Word = c_uint64 * 1
_frame, _end, _operations, _count, _is_signal = (_Word() for _ in range(5))
_operations_buffer = (c_uint64 * 12)()  # libdw may synthesise up to three operations here.


def _returned_expression() -> bytes:
    """Copy the expression that libdw has just returned."""
    return ctypes.string_at(_operations[0], _DWARF_OP.size * min(_count[0], _MAX_OPERATIONS))


def _base_value(opcode: int, first: int, second: int) -> RegisterRule:
    """Translate an operation that pushes the CFA, or a register plus an offset."""
    if opcode == _CALL_FRAME_CFA:
        return RegisterRule(FrameSlot.CFA)
    if opcode in (_BREGX, _REGX) and 0 <= first < len(_SLOTS):
        return RegisterRule(_SLOTS[first], second if opcode == _BREGX else 0)
    if 0 <= opcode - _BREG0 < len(_SLOTS):
        return RegisterRule(_SLOTS[opcode - _BREG0], first)
    return RegisterRule()


def _reduce(expression: list[_Operation]) -> RegisterRule:
    """Reduce an expression to a RegisterRule, which is unknown if the expression is too complex."""
    rule = _base_value(*expression[0]) if expression else RegisterRule()
    for opcode, operand, _ in expression[1:]:
        if opcode == _DEREF and not rule.loads:
            rule = rule._replace(loads=True)
        elif opcode == _PLUS_UCONST and rule.loads:
            rule = rule._replace(addend=rule.addend + operand)
        elif opcode == _PLUS_UCONST:
            rule = rule._replace(offset=rule.offset + operand)
        else:
            return RegisterRule()
    fits = abs(rule.offset) < 1 << 31 and abs(rule.addend) < 1 << 15
    return rule if fits and rule.base != FrameSlot.UNKNOWN else RegisterRule()


def _callers_value(packed: bytes) -> RegisterRule | None:
    """Translate the location of a register in the caller. Returns None if the CFI gives none."""
    expression = list(_DWARF_OP.iter_unpack(packed))
    if not expression:
        return None
    if expression[-1][0] == _STACK_VALUE:
        expression.pop()
    elif expression[0][0] != _REGX:
        expression.append((_DEREF, 0, 0))
    # libdw pushes the CFA before every expression, even one that starts from a register.
    if len(expression) > 1 and _base_value(*expression[1]) != RegisterRule():
        del expression[0]
    return _reduce(expression)


@functools.lru_cache(1 << 14)
def _translate(kind: FrameKind, *packed: bytes) -> tuple[UnwindRule, ...]:
    """Translate the expressions of the CFA, rip, rbp and rbx.

    The result is one rule or, for a PLT, one rule for each byte of a stub.
    """
    expression = list(_DWARF_OP.iter_unpack(packed[0]))
    opcodes = [opcode for opcode, _, _ in expression]
    cfas = [_reduce(expression)]
    if opcodes[:_PLT_LITERAL_INDEX] + opcodes[_PLT_LITERAL_INDEX + 1 :] == _PLT_CFA:
        pushed_at, offset = opcodes[_PLT_LITERAL_INDEX] - _LIT0, expression[0][1]
        offsets = (offset + 8 if byte >= pushed_at else offset for byte in range(_PLT_STUB_SIZE))
        cfas = [_reduce([(opcodes[0], each, 0)]) for each in offsets]
    return_address, bp, bx = map(_callers_value, packed[1:])
    if return_address is None:
        return (OUTERMOST,)
    if FrameSlot.UNKNOWN in (cfas[0].base, return_address.base) or cfas[0].base == FrameSlot.CFA:
        return (NO_RULE,)
    # Both registers are callee-saved, although libdw calls rbx undefined if the CFI omits it.
    return tuple(
        UnwindRule(kind, cfa, return_address, bp or SAME_BP, bx or SAME_BX) for cfa in cfas
    )


def _rule_of_frame(frame: c_void_p, address: int) -> tuple[UnwindRule, int]:
    """Return the rule in a Dwarf_Frame, and the address at which it stops applying."""
    return_register = _lib.dwarf_frame_info(frame, None, _end, _is_signal)
    if return_register != Register.RIP or _lib.dwarf_frame_cfa(frame, _operations, _count):
        return NO_RULE, _end[0]
    packed = [_returned_expression()]
    for register in (Register.RIP, RBP, RBX):
        if _lib.dwarf_frame_register(frame, register, _operations_buffer, _operations, _count):
            return NO_RULE, _end[0]
        packed.append(_returned_expression())
    rules = _translate(FrameKind.SIGNAL if _is_signal[0] else FrameKind.CALL, *packed)
    return rules[address % len(rules)], _end[0] if len(rules) == 1 else address + 1


def _blank_discarded_fdes(section: memoryview, code_start: int) -> None:
    """Give a length of zero to each FDE in .debug_frame whose function the linker discarded.

    With --gc-sections, such an FDE is left at address 0. A long one then overlaps the code of a
    position-independent binary, and libdw would use it in place of the real FDEs.
    """
    offset = 0
    while offset + 4 <= len(section):
        (length,) = struct.unpack_from("<I", section, offset)
        offset, id_size = offset + 4, 4
        if length == 0xFFFFFFFF and offset + 8 <= len(section):  # This marks 64-bit DWARF.
            (length,) = struct.unpack_from("<Q", section, offset)
            offset, id_size = offset + 8, 8
        entry = section[offset : offset + length]
        is_fde = len(entry) >= id_size + 16 and entry[:id_size] != b"\xff" * id_size
        if is_fde and struct.unpack_from("<q", entry, id_size)[0] < code_start:
            struct.pack_into("<Q", entry, id_size + 8, 0)
        offset += length


class _CallFrameInformation:
    """The CFI of one binary."""

    def __init__(self, fds: list[int]) -> None:
        """`fds` holds the binary and, if there is one, the file that has its .debug_frame."""
        _lib.elf_version(_EV_CURRENT)
        eh_frame = _lib.dwarf_getcfi_elf(c_void_p(_lib.elf_begin(fds[0], _ELF_C_READ, None)))
        self._tables = [c_void_p(eh_frame)] if eh_frame else []
        self._unopened = fds[1:]

    def _open_debug_frame(self, code_start: int) -> None:
        self._dwarf = Dwarf(self._unopened.pop())
        _blank_discarded_fdes(self._dwarf.sections.make_writable(".debug_frame"), code_start)
        if debug_frame := _lib.dwarf_getcfi(self._dwarf.handle):
            self._tables.append(c_void_p(debug_frame))

    def _rule_at(self, address: int) -> tuple[UnwindRule | None, int]:
        for table in self._tables:
            if not _lib.dwarf_cfi_addrframe(table, c_uint64(address), _frame):
                frame = c_void_p(_frame[0])
                found = _rule_of_frame(frame, address)
                _lib.free(frame)
                return found
        return None, address + 1

    def _runs(self, start: int, end: int, fde_starts: list[int] | None) -> RuleRuns:
        """Without a list of where FDEs start, the end of a gap must be sought byte by byte."""
        if not self._tables:
            return [(end - start, None)]
        runs: RuleRuns = []
        while start < end:
            rule, stop = self._rule_at(start)
            if rule is None and fde_starts is not None:
                stop = next((each for each in fde_starts if each > start), end)
            length = min(max(stop, start + 1), end) - start
            start += length
            if runs and runs[-1][1] == rule:
                length += runs.pop()[0]
            runs.append((length, rule))
        return runs

    def answer(self, query: DwarfQuery, item: Any) -> object:
        """Return the distinct rules of a range, and each run's length and index among them."""
        if query is not DwarfQuery.RULES:
            return None
        start, end, code_start, fde_starts = item
        if self._unopened:
            self._open_debug_frame(code_start)
        indexes: dict[UnwindRule | None, int] = {}
        found = self._runs(start, end, fde_starts)
        runs = [(length, indexes.setdefault(rule, len(indexes))) for length, rule in found]
        return list(indexes), runs


def serve() -> None:
    """Answer requests until memtrace closes the connection."""
    serve_with(_CallFrameInformation)
