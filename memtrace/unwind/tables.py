"""The rule for each byte of a page of code, worked out when a stack first passes through it."""

from collections import OrderedDict
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from memtrace.elf.file import Elf
from memtrace.elf.headers import X86_64, ElfError, Segment
from memtrace.model.perf.records import Mmap
from memtrace.model.structs import Struct
from memtrace.process.binary import Binary
from memtrace.unwind.gaps import rules_in_gap
from memtrace.unwind.reader import RuleReader
from memtrace.unwind.rules import BY_FRAME_POINTER, NO_RULE, PAGE, Rule

MAX_RULES = 1 << 16  # distinct ones; code that needs another has none
MAX_PAGES = 4096  # past this many, the longest unused is worked out again when it is needed
_LOOK_BACK = 16  # pages in which the start of a gap is looked for
_ANONYMOUS = ("//anon", "[anon", "[heap]", "[stack", "/dev/zero", "/anon_huge", "/SYSV", "/memfd:")

PLACE = Struct("place", offset="s32", addend="s16", base="u8", loads="u8")
RULE = Struct("rule", kind="u64", places=(PLACE, len(Rule._fields) - 1))
Page = NDArray[np.uint16]  # the number of each byte's rule
NO_RULE_NUMBER, JIT_RULE_NUMBER = 0, 1
NO_RULES: Page = np.full(PAGE, NO_RULE_NUMBER, np.uint16)
JIT_RULES: Page = np.full(PAGE, JIT_RULE_NUMBER, np.uint16)


@dataclass(eq=False)
class _Known:
    """What has been learnt of a binary."""

    gap_lengths: dict[int, int] = field(default_factory=dict)  # at the end of each page


def code_pages(binary: Binary) -> list[range]:
    """The pages of the mapped file that hold its code."""
    if not (elf := binary.elf):
        return []
    extents = ((elf.base + load.offset, load.file_size) for load in elf.loads if load.is_code)
    return [range(start // PAGE, -(-(start + size) // PAGE)) for start, size in extents]


class Tables:
    """Rules by their numbers, and pages of those numbers."""

    def __init__(self) -> None:
        self.reader = RuleReader()
        self.rules: list[Rule] = []
        self.packed = np.zeros(MAX_RULES, RULE.dtype)
        self._numbers: dict[Rule, int] = {}
        self._known: WeakKeyDictionary[Binary, _Known] = WeakKeyDictionary()
        self._pages: OrderedDict[tuple[_Known, int], Page] = OrderedDict()
        for rule in (NO_RULE, BY_FRAME_POINTER):
            self.number(rule)

    def number(self, rule: Rule) -> int:
        """The number of a rule, which is given one if it is new."""
        if rule not in self._numbers and len(self.rules) < MAX_RULES:
            places = [(each.offset, each.addend, each.base, each.loads) for each in rule[1:]]
            self.packed[len(self.rules)] = rule.kind, places
            self._numbers[rule] = len(self.rules)
            self.rules.append(rule)
        return self._numbers.get(rule, NO_RULE_NUMBER)

    def page(self, record: Mmap, binary: Binary | None, page: int) -> Page:
        """The rules of a page of the file that `record` maps."""
        if binary and binary.elf:
            return self.page_of(binary, page)
        is_jit_code = record.path.startswith(_ANONYMOUS) or (binary and binary.mapped)
        return JIT_RULES if is_jit_code else NO_RULES

    def page_of(self, binary: Binary, page: int) -> Page:
        """The same, where the file is known to be ELF."""
        key = self._known.setdefault(binary, _Known()), page
        if key not in self._pages:
            try:
                self._pages[key] = self._work_out(binary, page)
            except ElfError:
                self._pages[key] = NO_RULES
            if len(self._pages) > MAX_PAGES:
                self._pages.popitem(last=False)
        self._pages.move_to_end(key)
        return self._pages[key]

    def _work_out(self, binary: Binary, page: int) -> Page:
        elf, numbers = binary.elf, NO_RULES.copy()
        if not (elf and elf.machine == X86_64 and elf.wide):
            return NO_RULES
        offset = page * PAGE - elf.base
        for load in elf.loads:
            start, end = max(offset, load.offset), min(offset + PAGE, load.offset + load.file_size)
            if load.is_code and start < end and not load.address + load.file_size >> 63:
                address = start - load.offset + load.address
                self._fill(numbers[start - offset : end - offset], binary, elf, load, address)
        return numbers

    def _fill(self, numbers: Page, binary: Binary, elf: Elf, load: Segment, start: int) -> None:
        """Write the rules of the code from the linker's address `start` on."""
        address, shift = start, load.address - load.offset
        for length, rule in self.reader.runs(binary, start, start + len(numbers)):
            part, end = numbers[address - start :][:length], address + length
            if rule:
                part[:] = self.number(rule)
            else:
                gap_start = self._gap_start(binary, load, start) if address == start else address
                for guide, chosen in rules_in_gap(binary, elf, shift, gap_start, address, end):
                    part[chosen] = self.number(guide)
            address = end

    def _gap_start(self, binary: Binary, load: Segment, address: int) -> int:
        """Where the code without rules begins that goes on at the start of a page."""
        lengths = self._known[binary].gap_lengths
        for _ in range(_LOOK_BACK):
            if address <= load.address:
                break
            if address not in lengths:
                length, rule = self.reader.runs(binary, max(address - PAGE, load.address), address)[
                    -1
                ]
                lengths[address] = 0 if rule else length
            length = lengths[address]
            address -= length
            if length < PAGE:
                break
        return address
