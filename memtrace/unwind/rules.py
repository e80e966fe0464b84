"""Unwind rules: how to get from a frame's registers to its caller's.

A rule is a row of the DWARF call frame information (CFI), reduced to a fixed form that both BPF and
numpy can evaluate. As in DWARF, the canonical frame address (CFA) is the value that the stack
pointer had in the caller, just before the call.
"""

from enum import IntEnum
from typing import Any, NamedTuple

PAGE = 4096  # Rules are computed and cached for this many bytes of code at a time.
MAX_FRAME_SIZE = 8 << 20  # A value further than this above the stack pointer is no frame pointer.
UNKNOWN_VALUE = 1 << 63  # This is not a valid address, whatever offset is added to it.

# The unwinder's register file: the kernel's struct pt_regs, then the four results of a rule.
FrameSlot = IntEnum(
    "FrameSlot",
    "R15 R14 R13 R12 BP BX R11 R10 R9 R8 AX CX DX SI DI SYSCALL IP CS FLAGS SP SS "
    "CFA RETURN CALLERS_BP CALLERS_BX UNKNOWN",
    start=0,
)
REGISTER_SLOTS = 32


class FrameKind(IntEnum):
    """What kind of frame a rule describes."""

    NONE = 0  # There is no rule, so the stack is cut here.
    CALL = 1
    SIGNAL = 2  # A signal frame. Its caller was interrupted, and may be on another stack.
    ENTRY = 3  # The outermost frame of a thread.
    FRAME_POINTER = 4  # There is no CFI, but the code keeps a frame pointer.
    GO = 5  # The same, but the chain may switch stacks, and ends with a null pointer.


class RegisterRule(NamedTuple):
    """How to compute one value: `base + offset`, or with `loads`, `*(base + offset) + addend`."""

    base: int = FrameSlot.UNKNOWN
    offset: int = 0
    loads: bool = False
    addend: int = 0


class UnwindRule(NamedTuple):
    """How to unwind one frame.

    Of the callee-saved registers, only rbp and rbx are restored. They are the ones from which
    compilers and the dynamic linker's resolver compute a CFA.
    """

    kind: int
    cfa: RegisterRule = RegisterRule()
    return_address: RegisterRule = RegisterRule()
    bp: RegisterRule = RegisterRule()
    bx: RegisterRule = RegisterRule()


def saved_at(distance: int) -> RegisterRule:
    """Return the rule for a value that is stored this many bytes below the CFA."""
    return RegisterRule(FrameSlot.CFA, -distance, True)


SAME_BP, SAME_BX = RegisterRule(FrameSlot.BP), RegisterRule(FrameSlot.BX)
NO_RULE, OUTERMOST = UnwindRule(FrameKind.NONE), UnwindRule(FrameKind.ENTRY)
FRAMELESS = UnwindRule(FrameKind.CALL, RegisterRule(FrameSlot.SP, 8), saved_at(8), SAME_BP, SAME_BX)
BY_FRAME_POINTER = UnwindRule(
    FrameKind.FRAME_POINTER, RegisterRule(FrameSlot.BP, 16), saved_at(8), saved_at(16)
)

# The rules of a range of code, run-length encoded as (bytes, rule). None means there is no CFI.
RuleRuns = list[tuple[int, UnwindRule | None]]


def rule_from_json(stored: Any) -> UnwindRule:
    """Rebuild a rule from the nested lists that JSON makes of it."""
    kind, *registers = stored
    return UnwindRule(kind, *(RegisterRule(*register) for register in registers))
