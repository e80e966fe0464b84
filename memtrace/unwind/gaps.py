"""Code in a file that .eh_frame says nothing of.

A frame pointer is followed only where the code shows that it keeps one. Elsewhere the register may
still hold an outer function's, and following that would leave callers out.
"""

import re

import numpy as np

from memtrace.elf.file import Elf
from memtrace.model.samples import NA, Column, Mask, map_distinct
from memtrace.model.text import LABELS
from memtrace.process.binary import Binary
from memtrace.unwind.rules import AT_ENTRY, BY_FRAME_POINTER, IN_GO, NO_RULE, WITHOUT_FRAME, Rule

# push rbp, and mov rbp, rsp. A compiler may put other instructions between the two.
_PROLOGUE = re.compile(rb"\x55[^\x55]{0,24}?\x48(?:\x89\xe5|\x8b\xec)", re.DOTALL)
_RETURN = re.compile(rb"(?<=[\x5d\xc9])\xc3")  # after pop rbp or leave
_LONGEST_START, _HALT = 128, b"\xf4"
_V8_BUILTIN = "Builtins_"  # Many of these run in a frame that another has set up.


def _start_length(code: bytes) -> int:
    """The length of the entry point's code, given all from there to the end of its gap."""
    if len(code) <= _LONGEST_START and not _PROLOGUE.search(code):
        return len(code)
    return code.find(_HALT, 0, _LONGEST_START // 2) + 1


def _keeps_frame_pointer(binary: Binary, elf: Elf, code: bytes, base: int, at: Column) -> Mask:
    """Whether a prologue has run by each position in `code`, which starts at the address `base`."""
    spans = np.array([(0, NA), *(found.span() for found in _PROLOGUE.finditer(code))], np.uint64)
    begins, ends = spans[spans[:, 0].searchsorted(at, side="right") - 1].T
    keeps: Mask = at >= ends
    if keeps.any() and elf.has_symtab:
        names, offsets = binary.symbols.find(at + np.uint64(base))
        shares_frame = map_distinct(names, lambda name: LABELS[name].startswith(_V8_BUILTIN))
        keeps &= (at - begins <= offsets) | (shares_frame == 1)
    returns = [found.start() for found in _RETURN.finditer(code)]
    return keeps & ~np.isin(at, np.array(returns, np.uint64))


def _in_stubs(elf: Elf, code: bytes, base: int) -> Mask:
    """The bytes of `code` that a call through the PLT runs. Only GNU ld writes rules for them."""
    is_stub = np.zeros(len(code), bool)
    for stub in elf.plt_stubs.values():
        if stub.frameless_end > base and stub.start - base < len(code):
            is_stub[max(stub.start - base, 0) : stub.frameless_end - base] = True
    return is_stub


def rules_in_gap(
    binary: Binary, elf: Elf, shift: int, gap_start: int, start: int, end: int
) -> list[tuple[Rule, Mask | slice]]:
    """Rules for parts of the code from `start` to `end`. Each overrides those before it.

    These are the linker's addresses, which are `shift` above the file's offsets. The gap that they
    are in begins at `gap_start`. Raises Corrupt.
    """
    if elf.is_go:
        return [(IN_GO, slice(None))]
    code = elf.bytes_at(gap_start - shift, end - gap_start)
    rules: list[tuple[Rule, Mask | slice]] = [(NO_RULE, slice(None))]
    if _PROLOGUE.search(code):
        at = np.arange(start - gap_start, end - gap_start, dtype=np.uint64)
        rules.append((BY_FRAME_POINTER, _keeps_frame_pointer(binary, elf, code, gap_start, at)))
    rules.append((WITHOUT_FRAME, _in_stubs(elf, code, gap_start)[start - gap_start :]))
    entry = elf.entry_point
    if gap_start <= entry < end:  # The dynamic linker's has no rules.
        stop = entry + _start_length(code[entry - gap_start :])
        rules.append((AT_ENTRY, slice(max(entry - start, 0), max(stop - start, 0))))
    return rules
