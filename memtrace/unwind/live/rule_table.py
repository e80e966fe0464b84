"""The table in which bpf/unwind.c finds rules, written through shared memory.

A page's key is cleared, its rules written, and its key set; the program reads the key before and
after a rule. Neither side has a barrier, because x86-64 keeps stores in order and loads in order.
"""

import itertools
import mmap
import os
import struct
from weakref import WeakKeyDictionary

import numpy as np

from memtrace.files.untrusted import File
from memtrace.kernel.bpf import syscall as bpf
from memtrace.kernel.bpf.bcc import Module
from memtrace.model.samples import NA
from memtrace.process import procfs
from memtrace.process.binary import Binary
from memtrace.symbolize.binaries.live import VDSO
from memtrace.unwind.live import layout
from memtrace.unwind.rules import PAGE
from memtrace.unwind.tables import MAX_RULES, RULE, Page, Tables

_PROG_TEST_RUN = 10


def _page_key(file_key: int, page: int) -> int:
    """As in rule_number()."""
    mixed = (file_key ^ page) * 0x9E3779B97F4A7C15 & NA
    return mixed ^ mixed >> 29 | 1


class CodePages:
    """A cache. When it is full, the page that came first goes."""

    def __init__(self, module: Module, tables: Tables) -> None:
        self._tables = tables
        self._control = module.shared("unwinder_controls", layout.CONTROL)
        self._rules = module.shared("unwind_rules", RULE, MAX_RULES)
        self._pages = module.shared("code_pages", layout.CODE_PAGE, layout.CODE_PAGES)
        buckets = module.shared("page_buckets", layout.PAGE_BUCKET, layout.PAGE_BUCKETS)
        self._buckets = buckets["slots"]
        self._identifier = module.load("identify_mapping", "RAW_TRACEPOINT")
        self._file_keys: WeakKeyDictionary[Binary, int] = WeakKeyDictionary()
        self._next_slot = itertools.cycle(range(layout.CODE_PAGES))
        self._rules_shared = 0
        self._share_rules()

    def _share_rules(self) -> None:
        new = slice(self._rules_shared, len(self._tables.rules))
        self._rules[new], self._rules_shared = self._tables.packed[new], new.stop

    def _key_at(self, address: int, offset: int) -> int:
        """The key that the program gives a mapping of ours; 0 if it does not find it as it is."""
        found = self._control["mapping"]
        self._control["address"], found["start"], found["key"] = address, 0, 0
        bpf.call(_PROG_TEST_RUN, struct.pack("=I", self._identifier))
        is_right = int(found["start"]) == address and int(found["offset"]) == offset
        return int(found["key"]) if is_right else 0

    def _key_of_file(self, fd: int, offset: int = 0) -> int:
        try:
            with mmap.mmap(fd, 1, mmap.MAP_SHARED, mmap.PROT_READ, offset=offset) as mapped:
                return self._key_at(np.frombuffer(mapped, np.uint8).ctypes.data, offset)
        except (OSError, ValueError):
            return 0

    def prove(self) -> bool:
        """Let the program unwind, if it finds its way in this kernel's tree of mappings."""
        file = File.in_memory([bytes(2 * PAGE)])
        keys = {self._key_of_file(file.fd, offset) for offset in (0, PAGE)}
        self._control["is_proved"] = is_proved = len(keys) == 1 and 0 not in keys
        return is_proved

    def _file_key(self, binary: Binary) -> int:
        if binary.path == VDSO:
            own = (each.start for each in procfs.mappings(os.getpid()) if each.path == VDSO)
            return self._key_at(next(own, 0), 0)
        return self._key_of_file(binary.mapped.fd) if binary.mapped else 0

    def add(self, binary: Binary, page: int, rules: Page) -> None:
        """Give the program the rules of a page of a binary."""
        if binary not in self._file_keys:
            self._file_keys[binary] = self._file_key(binary)
        if self._file_keys[binary]:
            self.add_by_key(_page_key(self._file_keys[binary], page), rules)

    def add_by_key(self, key: int, rules: Page) -> None:
        """The same, for a page that the program has asked for."""
        number = (key >> 32) % layout.PAGE_BUCKETS
        bucket, keys = self._buckets[number], self._pages["key"]
        if (keys[bucket] == key).any():
            return
        self._share_rules()
        slot = next(self._next_slot)
        keys[slot] = 0
        self._pages["rules"][slot] = rules
        keys[slot] = key
        # The ways take turns, so the oldest goes. A sample that comes meanwhile only misses.
        bucket[:] = [slot, *bucket[:-1].tolist()]
