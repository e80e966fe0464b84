"""Rules that are loaded before the run, for a source that fires faster than Python can answer."""

import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from memtrace.kernel import disk_cache
from memtrace.model.perf.records import PROT_EXEC, Mmap, Record
from memtrace.process import procfs
from memtrace.process.binary import Binary
from memtrace.symbolize.binaries.live import LiveBinaries
from memtrace.unwind.live.rule_table import CodePages
from memtrace.unwind.rules import PAGE, Rule, rule_from
from memtrace.unwind.tables import Page, Tables, code_pages

MAX_FILE_PAGES, MAX_PAGES, MAX_FILES = 1024, 2048, 32
_FORMAT = "unwinding rules 2"  # change it with what is stored, or with how rules are worked out
_IN_EVERY_PROGRAM = ("libc.so", "ld-linux")


def _packed(tables: Tables, pages: Page) -> list[object]:
    """The distinct rules; and for each run of bytes with one rule, which it is and its length."""
    numbers = pages.ravel()
    starts = np.flatnonzero(np.append(True, numbers[1:] != numbers[:-1]))
    distinct, choices = np.unique(numbers[starts], return_inverse=True)
    rules: list[Rule] = [tables.rules[number] for number in distinct.tolist()]
    return [rules, choices.tolist(), np.diff(starts, append=len(numbers)).tolist()]


def _unpacked(tables: Tables, packed: Any) -> Page:
    rules, choices, lengths = packed
    numbers = np.array([tables.number(rule_from(rule)) for rule in rules], np.uint16)
    return np.repeat(numbers[choices], lengths).reshape(-1, PAGE)


def _rules(
    tables: Tables, binary: Binary, pages: list[int], is_stopped: Callable[[], bool]
) -> Page | None:
    """What an earlier run has worked out, if the file is still the same. None after a stop."""
    assert binary.mapped
    identity = disk_cache.identity(f"/proc/self/fd/{binary.mapped.fd}")
    key = [_FORMAT, binary.mapped.status.st_dev, identity, pages[0], len(pages)]
    if packed := disk_cache.fetch(key):
        return _unpacked(tables, packed)
    worked_out = [tables.page_of(binary, page) for page in pages if not is_stopped()]
    if len(worked_out) < len(pages):
        return None
    rules = np.stack(worked_out)
    if not tables.reader.notes:
        disk_cache.keep(key, _packed(tables, rules))
    return rules


def _likely_code(program: str | None, records: Iterable[Record]) -> Iterator[Mmap]:
    own = procfs.mappings(os.getpid())
    yield from (each for each in own if os.path.basename(each.path).startswith(_IN_EVERY_PROGRAM))
    if program:
        path = os.path.realpath(program)
        inode = (disk_cache.identity(path) or [0])[0]
        yield Mmap(0, os.getpid(), os.getpid(), 0, 0, 0, path, inode=inode)
    yield from (record for record in records if isinstance(record, Mmap))


def preload(
    tables: Tables,
    shared: CodePages,
    program: str | None,
    records: Iterable[Record],
    is_stopped: Callable[[], bool],
) -> None:
    """Load the C library, a program that is to run, and what `records` map, as far as they fit.

    That can take seconds, so it ends as soon as the run `is_stopped`.
    """
    binaries, room = LiveBinaries(hold=True), MAX_PAGES
    code = (each for each in _likely_code(program, records) if each.prot & PROT_EXEC and each.inode)
    for record in list({(each.path, each.inode): each for each in code}.values())[:MAX_FILES]:
        binary = binaries.of(record)
        extents = code_pages(binary) if binary and binary.mapped else []
        if binary and 0 < sum(extent.stop - extent.start for extent in extents) <= min(
            room, MAX_FILE_PAGES
        ):
            pages = [page for extent in extents for page in extent]
            room -= len(pages)
            of_pages = _rules(tables, binary, pages, is_stopped)
            if of_pages is None:
                return
            for page, rules in zip(pages, of_pages, strict=True):
                shared.add(binary, page, rules)
