"""The unwind tables: a rule for each byte of code, computed one page at a time.

Each distinct rule is stored once and numbered, and a page is an array of those numbers. A page is
computed when a stack first passes through it, so a large binary costs no more than a small one.
"""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from memtrace.elf.file import Elf
from memtrace.elf.headers import ElfError, Segment
from memtrace.model.perf.records import Mmap
from memtrace.model.structs import Struct
from memtrace.process.binary import Binary
from memtrace.unwind.cfi_client import CfiClient
from memtrace.unwind.fallback import CfiGap, rules_in_gap
from memtrace.unwind.rules import BY_FRAME_POINTER, NO_RULE, PAGE, UnwindRule

MAX_RULES = 1 << 16  # Code that needs a further distinct rule gets none.
MAX_PAGES = 4096  # Beyond this many, the least recently used page is evicted.
_MAX_LOOK_BACK = 16  # The number of earlier pages that are searched for the start of a gap.
_ANONYMOUS = ("//anon", "[anon", "[heap]", "[stack", "/dev/zero", "/anon_huge", "/SYSV", "/memfd:")

REGISTER_RULE = Struct("register_rule", offset="s32", addend="s16", base="u8", loads="u8")
RULE = Struct("unwind_rule", kind="u64", registers=(REGISTER_RULE, len(UnwindRule._fields) - 1))
RulePage = NDArray[np.uint16]  # The rule number of each byte.
NO_RULE_NUMBER, JIT_RULE_NUMBER = 0, 1
_NO_RULES: RulePage = np.full(PAGE, NO_RULE_NUMBER, np.uint16)
_JIT_RULES: RulePage = np.full(PAGE, JIT_RULE_NUMBER, np.uint16)


@dataclass(eq=False)
class _BinaryEntry:
    """Stands for a binary in the page cache without keeping its file open."""

    # By the address of a page, how many bytes just before it have no CFI.
    gap_lengths: dict[int, int] = field(default_factory=dict)


def code_pages(binary: Binary) -> list[range]:
    """Return the numbers of the pages of the mapped file that hold code."""
    if not (elf := binary.elf):
        return []
    extents = ((elf.base + load.offset, load.file_size) for load in elf.loads if load.is_code)
    return [range(start // PAGE, -(-(start + size) // PAGE)) for start, size in extents]


def _local_symbol_file(binary: Binary, elf: Elf) -> Elf:
    """Return the file with the most symbols that can be had without a download."""
    debug_files = binary.debug_files.local if binary.debug_files and not elf.has_symtab else []
    return next((each for each in debug_files if each.has_symtab), elf)


class Tables:
    """The numbered rules, and a cache of pages."""

    def __init__(
        self, is_live: bool = True, is_overdue: Callable[[], bool] = lambda: False
    ) -> None:
        """Once `is_overdue()`, no new page is computed, so stacks end where they would need one."""
        self._is_overdue = is_overdue
        self.reader = CfiClient(is_live)
        self.rules: list[UnwindRule] = []
        self.packed = np.zeros(MAX_RULES, RULE.dtype)  # The same rules, as BPF reads them.
        self._numbers: dict[UnwindRule, int] = {}
        self._binaries: WeakKeyDictionary[Binary, _BinaryEntry] = WeakKeyDictionary()
        self._pages: OrderedDict[tuple[_BinaryEntry, int], RulePage] = OrderedDict()
        for rule in (NO_RULE, BY_FRAME_POINTER):
            self.intern(rule)

    def intern(self, rule: UnwindRule) -> int:
        """Return a rule's number, assigning one if the rule is new."""
        if rule not in self._numbers and len(self.rules) < MAX_RULES:
            registers = [(each.offset, each.addend, each.base, each.loads) for each in rule[1:]]
            self.packed[len(self.rules)] = rule.kind, registers
            self._numbers[rule] = len(self.rules)
            self.rules.append(rule)
        return self._numbers.get(rule, NO_RULE_NUMBER)

    def page_of_mapping(self, record: Mmap, binary: Binary | None, page: int) -> RulePage:
        """Return the rules of a page of any mapping. JIT code is assumed to keep frame pointers."""
        if binary and binary.elf:
            return self.page_of(binary, page)
        is_jit_code = record.path.startswith(_ANONYMOUS) or (binary and binary.mapped)
        return _JIT_RULES if is_jit_code else _NO_RULES

    def page_of(self, binary: Binary, page: int) -> RulePage:
        """Return the rules of a page of an ELF file. `page` counts from the start of the file."""
        key = self._binaries.setdefault(binary, _BinaryEntry()), page
        if key not in self._pages:
            if self._is_overdue():
                return _NO_RULES
            try:
                self._pages[key] = self._compute_page(binary, page)
            except ElfError:
                self._pages[key] = _NO_RULES
            if len(self._pages) > MAX_PAGES:
                self._pages.popitem(last=False)
        self._pages.move_to_end(key)
        return self._pages[key]

    def _compute_page(self, binary: Binary, page: int) -> RulePage:
        elf, numbers = binary.elf, _NO_RULES.copy()
        if not (elf and elf.is_x86_64):
            return _NO_RULES
        offset = page * PAGE - elf.base
        for load in elf.loads:
            start, end = max(offset, load.offset), min(offset + PAGE, load.offset + load.file_size)
            if load.is_code and start < end and load.address + load.file_size < 1 << 63:
                address = start - load.offset + load.address
                self._fill(numbers[start - offset : end - offset], binary, elf, load, address)
        return numbers

    def _fill(self, numbers: RulePage, binary: Binary, elf: Elf, load: Segment, start: int) -> None:
        """Write the rule numbers of the code that starts at the link-time address `start`."""
        address = start
        for length, rule in self.reader.runs(binary, elf, start, start + len(numbers)):
            run = numbers[address - start :][:length]
            if rule:
                run[:] = self.intern(rule)
            else:
                origin = self._gap_origin(binary, elf, load, start) if address == start else address
                gap = CfiGap(address, address + length, origin)
                for part, derived in rules_in_gap(elf, _local_symbol_file(binary, elf), gap):
                    run[part] = self.intern(derived)
            address += length

    def _gap_origin(self, binary: Binary, elf: Elf, load: Segment, address: int) -> int:
        """Find where a gap in the CFI begins, given that it reaches the start of a page."""
        lengths = self._binaries[binary].gap_lengths
        for _ in range(_MAX_LOOK_BACK):
            if address <= load.address:
                break
            if address not in lengths:
                earlier = max(address - PAGE, load.address)
                length, rule = self.reader.runs(binary, elf, earlier, address)[-1]
                lengths[address] = 0 if rule else length
            length = lengths[address]
            address -= length
            if length < PAGE:
                break
        return address
