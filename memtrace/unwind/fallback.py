"""Unwind rules for a gap, which is a range of code that has no call frame information (CFI).

A function whose start is known from a symbol is analysed by `frame_analysis`. Elsewhere, the frame
pointer is followed, but only after a prologue that sets one up: in other code rbp may still hold an
outer function's frame, and following it would skip callers. PLT stubs, signal trampolines and the
entry point are recognised separately.
"""

import re
from collections.abc import Iterator
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np

from memtrace.elf.file import Elf
from memtrace.model.samples import NA, Mask
from memtrace.unwind.rules import (
    BY_FRAME_POINTER,
    FRAMELESS,
    OUTERMOST,
    FrameKind,
    FrameSlot,
    RegisterRule,
    UnwindRule,
)

# This matches `push rbp` and `mov rbp, rsp`. A compiler may put other instructions between them.
_PROLOGUE = re.compile(rb"\x55[^\x55]{0,24}?\x48(?:\x89\xe5|\x8b\xec)", re.DOTALL)
_RET_AFTER_EPILOGUE = re.compile(rb"(?<=[\x5d\xc9])\xc3")  # `ret` after `pop rbp` or `leave`
# This matches rt_sigreturn, and the byte before it, by which its return address is looked up.
_SIGNAL_TRAMPOLINE = re.compile(rb".(?:\x48\xc7\xc0|\xb8)\x0f\0\0\0\x0f\x05", re.DOTALL)
# There, rsp points to a ucontext_t. These are the offsets of its rsp, rip, rbp and rbx.
_SIGNAL_FRAME = UnwindRule(
    FrameKind.SIGNAL, *(RegisterRule(FrameSlot.SP, offset, True) for offset in (160, 168, 120, 128))
)
_GO_FRAME = BY_FRAME_POINTER._replace(kind=FrameKind.GO)
# Go sets up a frame with `lea rbp, [rsp + N]` or, from Go 1.21, with `push rbp` and `mov rbp, rsp`.
_GO_PROLOGUE = re.compile(rb"\x48\x8d[\x2c\x6c\xac]\x24|\x55\x48\x89\xe5")
_MAX_GO_PROLOGUE_BYTES = 64
_MAX_FUNCTION_BYTES = 1 << 20
_HAS_DECODER = bool(find_spec("iced_x86"))  # It is installed only on x86-64 machines.
_MAX_START_BYTES, _HLT = 128, b"\xf4"
_V8_BUILTIN = "Builtins_"  # Many of these run in a frame that other code has set up.


class CfiGap(NamedTuple):
    """The part of a gap that lies in one page, by link-time addresses."""

    start: int
    end: int
    origin: int  # Where the gap begins, which may be in an earlier page.

    def select(self, start: int, end: int) -> slice:
        """Convert a range of addresses to a slice of this part."""
        return slice(max(start - self.start, 0), max(end - self.start, 0))


def _functions(symbols: Elf, gap: CfiGap) -> Iterator[tuple[range, str]]:
    """Yield the extent and name of each function in a gap. One with no size has no name here."""
    starts = symbols.function_boundaries
    first, last = starts.searchsorted(np.array([gap.start, gap.end - 1], np.uint64), "right")
    for start in starts[max(first - 1, 0) : last].tolist():
        symbol = symbols.symbol_at(start)
        if symbol and symbol.start == start:
            extent, name = range(start, start + symbol.size), symbol.name
        else:
            extent, name = symbols.function_extent(start), ""
        if start >= gap.origin and extent.stop > gap.start:
            yield extent, name


def _after_prologue(code: bytes, gap: CfiGap, functions: list[tuple[range, str]]) -> Mask:
    """Mark the bytes that follow a prologue, unless a known function starts in between."""
    positions = np.arange(gap.start - gap.origin, gap.end - gap.origin, dtype=np.uint64)
    spans = np.array([(0, NA), *(match.span() for match in _PROLOGUE.finditer(code))], np.uint64)
    begins, ends = spans[spans[:, 0].searchsorted(positions, side="right") - 1].T
    has_frame: Mask = positions >= ends
    for extent, name in functions:
        if not name.startswith(_V8_BUILTIN):
            part = gap.select(extent.start, extent.stop)
            has_frame[part] &= begins[part] >= extent.start - gap.origin
    returns = [match.start() for match in _RET_AFTER_EPILOGUE.finditer(code)]
    return has_frame & ~np.isin(positions, np.array(returns, np.uint64))


def _start_size(code: bytes) -> int:
    """Estimate the size of `_start`, given the code from there to the end of its gap."""
    if len(code) <= _MAX_START_BYTES and not _PROLOGUE.search(code):
        return len(code)
    return code.find(_HLT, 0, _MAX_START_BYTES // 2) + 1


def _is_frameless_go_leaf(elf: Elf, extent: range) -> bool:
    """Whether a Go function has no frame, like runtime.memmove, and leaves rbp to its caller.

    Those with no frame that make calls are the ones that switch stacks, and need the frame pointer.
    """
    if _GO_PROLOGUE.search(elf.read(extent.start, min(len(extent), _MAX_GO_PROLOGUE_BYTES))):
        return False
    from iced_x86 import Mnemonic  # It loads slowly.

    from memtrace.x86.decode import decode_all

    code = decode_all(elf.read, extent.start, min(len(extent), _MAX_FUNCTION_BYTES))
    return not any(each.mnemonic in (Mnemonic.CALL, Mnemonic.PUSH) for each in code)


def rules_in_gap(elf: Elf, symbols: Elf, gap: CfiGap) -> Iterator[tuple[Mask | slice, UnwindRule]]:
    """Yield parts of a gap with their rules. A later part overrides an earlier one.

    `symbols` is the binary or its debug file, whichever names more functions. Raises ElfError.
    """
    if elf.is_go:
        yield slice(None), _GO_FRAME
        for extent, name in _functions(symbols, gap) if _HAS_DECODER else ():
            if name and _is_frameless_go_leaf(elf, extent):
                yield gap.select(extent.start, extent.stop), FRAMELESS
        return
    code, functions = elf.read(gap.origin, gap.end - gap.origin), list(_functions(symbols, gap))
    if _PROLOGUE.search(code):
        yield _after_prologue(code, gap, functions), BY_FRAME_POINTER
    for extent, name in functions:
        if not name.startswith(_V8_BUILTIN) and _HAS_DECODER:
            from memtrace.unwind.frame_analysis import analyze_function  # iced-x86 loads slowly.

            # The cold part of a function is entered by a jump, and often never returns.
            must_return = not name or ".cold" in name
            body = elf.read(extent.start, min(extent.stop - extent.start, _MAX_FUNCTION_BYTES))
            for addresses, rule in analyze_function(body, extent.start, must_return):
                yield gap.select(addresses.start, addresses.stop), rule
    # Only GNU ld writes CFI for PLT stubs. They are 8-byte aligned, and at most 16 bytes long.
    for stub in filter(None, map(elf.plt_stubs.get, range(gap.start - 8 & -8, gap.end, 8))):
        yield gap.select(stub.start, stub.frameless_end), FRAMELESS
    for match in _SIGNAL_TRAMPOLINE.finditer(code):
        yield gap.select(gap.origin + match.start(), gap.origin + match.end()), _SIGNAL_FRAME
    if gap.origin <= (entry := elf.entry_point) < gap.end:  # The dynamic linker's has no CFI.
        yield gap.select(entry, entry + _start_size(code[entry - gap.origin :])), OUTERMOST
