"""The cache of rule pages in which bpf/unwind.c looks, written through memory-mapped BPF arrays.

BPF identifies a page by a hash of its file's inode and its offset. The hash selects a bucket, whose
few slots point into one array of pages.

There is no lock. To replace a page, Python clears its key, writes the rules and sets the new key,
while BPF reads the key both before and after it reads a rule. Neither side needs a barrier, because
x86-64 reorders neither stores with stores nor loads with loads.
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
from memtrace.unwind.tables import MAX_RULES, RULE, RulePage, Tables

_BPF_PROG_TEST_RUN = 10


def _page_key(file_key: int, page: int) -> int:
    """Compute the same key as look_up_rule() in bpf/unwind.c."""
    mixed = (file_key ^ page) * 0x9E3779B97F4A7C15 & NA
    return mixed ^ mixed >> 29 | 1


class BpfRuleCache:
    """Python's side of the cache. When it is full, the oldest page is evicted."""

    def __init__(self, module: Module, tables: Tables) -> None:
        self._tables = tables
        self._control = module.shared("unwinder_controls", layout.CONTROL)
        self._rules = module.shared("unwind_rules", RULE, MAX_RULES)
        self._pages = module.shared("rule_pages", layout.RULE_PAGE, layout.RULE_PAGES)
        buckets = module.shared("page_buckets", layout.PAGE_BUCKET, layout.PAGE_BUCKETS)
        self._buckets = buckets["slots"]
        self._identify_mapping = module.load("identify_mapping", "RAW_TRACEPOINT")
        self._file_keys: WeakKeyDictionary[Binary, int] = WeakKeyDictionary()
        self._next_slot = itertools.cycle(range(layout.RULE_PAGES))
        self._uploaded_rules = 0
        self._upload_new_rules()

    def _upload_new_rules(self) -> None:
        new = slice(self._uploaded_rules, len(self._tables.rules))
        self._rules[new], self._uploaded_rules = self._tables.packed[new], new.stop

    def _key_at(self, address: int, offset: int) -> int:
        """Ask BPF for the file key of one of our own mappings. Returns 0 if its answer is wrong."""
        vma = self._control["vma"]
        self._control["address"], vma["start"], vma["key"] = address, 0, 0
        bpf.call(_BPF_PROG_TEST_RUN, struct.pack("=I", self._identify_mapping))
        is_correct = int(vma["start"]) == address and int(vma["offset"]) == offset
        return int(vma["key"]) if is_correct else 0

    def _key_of_file(self, fd: int, offset: int = 0) -> int:
        """The key is made from kernel pointers, so we learn it by mapping the file ourselves."""
        try:
            with mmap.mmap(fd, 1, mmap.MAP_SHARED, mmap.PROT_READ, offset=offset) as mapped:
                return self._key_at(np.frombuffer(mapped, np.uint8).ctypes.data, offset)
        except (OSError, ValueError):
            return 0

    def self_test(self) -> bool:
        """Check that BPF can search this kernel's tree of VMAs, and if so, enable unwinding."""
        file = File.in_memory([bytes(2 * PAGE)])
        keys = {self._key_of_file(file.fd, offset) for offset in (0, PAGE)}
        self._control["is_enabled"] = has_passed = len(keys) == 1 and 0 not in keys
        return has_passed

    def _key_of_binary(self, binary: Binary) -> int:
        if binary.path == VDSO:
            own = (each.start for each in procfs.mappings(os.getpid()) if each.path == VDSO)
            return self._key_at(next(own, 0), 0)
        return self._key_of_file(binary.mapped.fd) if binary.mapped else 0

    def add(self, binary: Binary, page: int, rules: RulePage) -> None:
        """Upload the rules of a page of a binary."""
        if binary not in self._file_keys:
            self._file_keys[binary] = self._key_of_binary(binary)
        if self._file_keys[binary]:
            self.add_by_key(_page_key(self._file_keys[binary], page), rules)

    def add_by_key(self, key: int, rules: RulePage) -> None:
        """Upload the rules of a page under the key with which BPF asked for it."""
        bucket, keys = self._buckets[(key >> 32) % layout.PAGE_BUCKETS], self._pages["key"]
        if (keys[bucket] == key).any():
            return
        self._upload_new_rules()
        slot = next(self._next_slot)
        keys[slot] = 0
        self._pages["rules"][slot] = rules
        keys[slot] = key
        # This shifts out the bucket's oldest entry. A concurrent look-up can at worst miss.
        bucket[:] = [slot, *bucket[:-1].tolist()]
