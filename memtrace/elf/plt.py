"""Recognises the stubs in a procedure linkage table (PLT).

A call to another library goes to a stub, which jumps through a slot of the global offset table
(GOT). Linkers agree on neither the size nor the order of the stubs, so each one is decoded to find
its slot. The relocation of that slot then names the function.
"""

import re
import struct
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from memtrace.elf.headers import AARCH64, I386, X86_64, ElfHeaders, Section

MAX_PLT_BYTES = 4 << 20  # A larger section is ignored.
_SECTIONS = (b".plt", b".plt.sec", b".plt.got", b".plt.bnd", b".iplt")
_MAX_STUB_SIZE = {X86_64: 16, I386: 16, AARCH64: 24}

_X86_STUB = re.compile(
    rb"""(?:\xf3\x0f\x1e[\xfa\xfb])?                   # endbr
    (?:(?:\x41\xbb|\xb9)....)?                         # mold moves an index into a register
    (?: (?:\xf2?\xff\x25|\x4c\x8b\x1d) (?P<slot>....)  # jmp *slot, or a retpoline's load of it
      | \xf2?\xff\xa3 (?P<from_got>....)               # jmp *slot(%ebx)
      | \x68 (?P<pushed>....) \xf2?\xe9                # push and jmp, used only for lazy binding
    )""",
    re.DOTALL | re.VERBOSE,
)
_ARM64_BTI = 0xD503245F


class PltStub(NamedTuple):
    """One stub, by link-time addresses."""

    start: int
    end: int
    slot: int  # The address of its GOT slot.
    frameless_end: int  # Up to this address, the stub has not moved the stack pointer.


_Decoded = tuple[int, int, int]  # The start, slot and frameless_end of a stub.


def _lazy_binding_slots(elf: ElfHeaders) -> dict[int, int]:
    """Map each number that a stub may push for the dynamic linker to its GOT slot."""
    tables = elf.find_sections(b".rela.plt", b".rel.plt")
    if not tables:
        return {}
    slots = elf.array(tables[0], "slot:u8 rest:V16", "slot:u4 rest:V4")["slot"]
    step = 1 if elf.wide else 8  # x86-64 pushes an index, and i386 an offset in the table.
    return {index * step: slot for index, slot in enumerate(slots[: MAX_PLT_BYTES // 8].tolist())}


def _decode_x86(elf: ElfHeaders, section: Section) -> Iterator[_Decoded]:
    code, lazy_slots = elf.contents(section), _lazy_binding_slots(elf)
    got = elf.find_sections(b".got.plt", b".got")
    offset = 0
    while offset < len(code):
        match = _X86_STUB.match(code, offset)
        if not match or not match.lastgroup:
            offset += 8
            continue
        operand = int.from_bytes(match[match.lastgroup], "little", signed=True)
        if match["pushed"]:
            slot = lazy_slots.get(operand, 0)
        elif match["from_got"]:
            slot = got[0].address + operand if got else 0
        elif elf.machine == X86_64:
            slot = section.address + match.end() + operand
        else:
            slot = operand & 0xFFFFFFFF
        yield section.address + offset, slot, section.address + match.end(match.lastgroup)
        offset = match.end() + 7 & ~7


def _decode_arm64(elf: ElfHeaders, section: Section) -> Iterator[_Decoded]:
    """A stub starts with `adrp x16, page` and `ldr x17, [x16, offset]`, perhaps after `bti c`."""
    words = struct.unpack_from(f"<{section.size // 4}I", elf.contents(section))
    for index, (adrp, ldr) in enumerate(pairwise(words)):
        if adrp & 0x9F00001F == 0x90000010 and ldr & 0xFFC003FF == 0xF9400211:
            address = section.address + 4 * index
            pages = (adrp >> 5 & 0x7FFFF) << 2 | adrp >> 29 & 3
            if pages >> 20:
                pages -= 1 << 21
            slot = ((address >> 12) + pages << 12) + 8 * (ldr >> 10 & 0xFFF)
            has_bti = index and words[index - 1] == _ARM64_BTI
            yield address - 4 if has_bti else address, slot, address + 8


def find_stubs(elf: ElfHeaders) -> Iterator[PltStub]:
    """Yield the stubs of every PLT section of an x86 or arm64 file."""
    if elf.machine not in _MAX_STUB_SIZE:
        return
    decode = _decode_arm64 if elf.machine == AARCH64 else _decode_x86
    for section in elf.find_sections(*_SECTIONS):
        if section.size <= MAX_PLT_BYTES and section.address < 1 << 63:
            decoded = [*decode(elf, section), (section.address + section.size, 0, 0)]
            for (start, slot, frameless_end), (following, _, _) in pairwise(decoded):
                end = min(start + _MAX_STUB_SIZE[elf.machine], following)
                yield PltStub(start, end, slot, frameless_end)
