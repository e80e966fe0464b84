"""Uploads unwind rules before the run starts, for allocations and exhaustive sources.

Page faults, watchpoints and allocations can come faster than Python can finish the stacks that miss
the cache. So the binaries that the target is likely to run are loaded whole. That takes seconds,
and the result is kept on disk for later runs.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from memtrace.kernel import disk_cache
from memtrace.model.perf.records import PROT_EXEC, Mmap, Record
from memtrace.process import procfs
from memtrace.process.binary import Binary
from memtrace.symbolize.binaries.live import LiveBinaries
from memtrace.unwind.live.rule_cache import BpfRuleCache
from memtrace.unwind.rules import PAGE, rule_from_json
from memtrace.unwind.tables import RulePage, Tables, code_pages

MAX_FILE_PAGES, MAX_PAGES, MAX_FILES = 1024, 2048, 32
_FORMAT = "unwinding rules 3"  # Change this whenever the encoding or the computed rules change.
_IN_EVERY_PROGRAM = ("libc.so", "ld-linux")


def _encode(tables: Tables, pages: RulePage) -> list[object]:
    """Run-length encode pages as their distinct rules, each run's rule, and each run's length."""
    numbers = pages.ravel()
    starts = np.flatnonzero(np.append(True, numbers[1:] != numbers[:-1]))
    distinct, indexes = np.unique(numbers[starts], return_inverse=True)
    rules = [tables.rules[number] for number in distinct.tolist()]
    return [rules, indexes.tolist(), np.diff(starts, append=len(numbers)).tolist()]


def _decode(tables: Tables, encoded: Any) -> RulePage:
    rules, indexes, lengths = encoded
    numbers = np.array([tables.intern(rule_from_json(rule)) for rule in rules], np.uint16)
    return np.repeat(numbers[indexes], lengths).reshape(-1, PAGE)


def _load_or_compute(
    tables: Tables, binary: Binary, pages: list[int], is_stopped: Callable[[], bool]
) -> RulePage | None:
    """Return the rules of these pages, from disk if possible, or None if the run was stopped."""
    # The rules also depend on the debug files, which may have been installed since the last run.
    debug_files = [each.file for each in binary.debug_files.local] if binary.debug_files else []
    files = filter(None, [binary.mapped, *debug_files, tables.reader.debug_frame_file(binary)])
    versions = [(*f.identity, f.status.st_size, f.status.st_ctime_ns) for f in files]
    key = [_FORMAT, versions, pages[0], len(pages)]
    if encoded := disk_cache.fetch(key):
        return _decode(tables, encoded)
    computed = [tables.page_of(binary, page) for page in pages if not is_stopped()]
    if len(computed) < len(pages):
        return None
    rules = np.stack(computed)
    if not tables.reader.notes:
        disk_cache.keep(key, _encode(tables, rules))
    return rules


def _likely_mappings(program: str | None, records: Iterable[Record]) -> Iterator[Mmap]:
    own = procfs.mappings(os.getpid())
    yield from (each for each in own if os.path.basename(each.path).startswith(_IN_EVERY_PROGRAM))
    if program:
        path = os.path.realpath(program)
        inode = (disk_cache.identity(path) or [0])[0]
        yield Mmap(0, os.getpid(), os.getpid(), 0, 0, 0, path, inode=inode)
    yield from (record for record in records if isinstance(record, Mmap))


def preload(
    tables: Tables,
    cache: BpfRuleCache,
    program: str | None,
    records: Iterable[Record],
    is_stopped: Callable[[], bool],
) -> None:
    """Upload the C library, the program to be run and whatever `records` map, within the caps."""
    binaries, budget = LiveBinaries(hold=True), MAX_PAGES
    code = (m for m in _likely_mappings(program, records) if m.prot & PROT_EXEC and m.inode)
    for record in list({(each.path, each.inode): each for each in code}.values())[:MAX_FILES]:
        binary = binaries.of(record)
        extents = code_pages(binary) if binary and binary.mapped else []
        count = sum(extent.stop - extent.start for extent in extents)
        if binary and 0 < count <= min(budget, MAX_FILE_PAGES):
            pages = [page for extent in extents for page in extent]
            budget -= count
            if (rule_pages := _load_or_compute(tables, binary, pages, is_stopped)) is None:
                return
            for page, rules in zip(pages, rule_pages, strict=True):
                cache.add(binary, page, rules)
