"""The Python side of bpf/unwind.c during a live run.

When BPF needs a page of rules that it does not have, it sends a copy of the rest of the stack.
This module finishes that stack, and uploads the page so that later samples stay in the kernel.
"""

import os
import shutil
from collections.abc import Callable, Iterable
from typing import Protocol

import numpy as np

from memtrace.kernel.bpf.bcc import Module
from memtrace.kernel.proc import tasks
from memtrace.model.groupby import groups
from memtrace.model.perf.records import KERNEL_PID, PROT_EXEC, Cgroup, Mmap, Record
from memtrace.model.perf.stackcopies import StackCopies
from memtrace.model.samples import NA, Column, Samples
from memtrace.model.structs import Structs
from memtrace.process.binary import Binary
from memtrace.process.image import Mapping
from memtrace.process.spaces import AddressSpaces
from memtrace.symbolize.binaries.live import LiveBinaries
from memtrace.unwind.live.layout import STACK_COPY
from memtrace.unwind.live.preload import preload
from memtrace.unwind.live.rule_cache import BpfRuleCache
from memtrace.unwind.rules import PAGE, FrameSlot
from memtrace.unwind.tables import RulePage, Tables
from memtrace.unwind.walk import StackWalker, file_offsets

_MAX_COPY_DELAY_NS = 1_000_000_000  # A copy reaches its buffer well within this of its timestamp.
_SELF_TEST_FAILED = (
    "call stacks follow frame pointers, and are short or wrong without them: this kernel's page "
    "tables or mappings are not laid out as memtrace expects"
)


class MappingFeed(Protocol):
    """The source of the target's mmap, comm and task records. `capture` provides one."""

    listener: Callable[[list[Record]], None] | None

    def read_ahead(self) -> None:
        """Pass the records up to now to `listener`."""

    def snapshot(self, pid: int, at: int = 0) -> list[Record]:
        """Make records, with the time `at`, from what /proc says of a process now."""


def _is_user_code(record: Record) -> bool:
    return isinstance(record, Mmap) and bool(record.prot & PROT_EXEC) and record.pid != KERNEL_PID


class Unwinder:
    """It runs in the collector's thread, so it tracks address spaces apart from the symbolizer."""

    def __init__(
        self,
        module: Module,
        feed: MappingFeed,
        can_walk_pages: bool,
        is_overdue: Callable[[], bool],
    ) -> None:
        self._tables = Tables(is_overdue=is_overdue)
        self._tables.reader.start()
        self._cache = BpfRuleCache(module, self._tables)
        self._is_enabled = can_walk_pages and self._cache.self_test()
        self._feed = feed
        feed.listener = self._add_records
        self._spaces, self._binaries = AddressSpaces(), LiveBinaries(hold=True)
        self._walker = StackWalker(self._spaces, self._tables, self._find_and_upload)
        # These two last for one call of `finish`.
        self._opened: dict[Mmap, Binary | None] = {}
        self._uploaded: dict[tuple[Mmap, int], RulePage] = {}
        self._newest_time = self._newest_time_at_last_finish = 0  # Both are times of records.

    @property
    def notes(self) -> list[str]:
        """Warnings for the user."""
        return self._tables.reader.notes if self._is_enabled else [_SELF_TEST_FAILED]

    def wait_until_ready(self) -> None:
        """Call this before sampling, or buffers can overflow while the worker process starts."""
        self._tables.reader.wait_until_ready()

    def close(self) -> None:
        """End the worker process."""
        self._tables.reader.close()

    def preload(
        self, command: str | None, records: Iterable[Record], is_stopped: Callable[[], bool]
    ) -> None:
        """Upload the rules that a command, or the processes in `records`, are likely to need."""
        program = shutil.which(command) if command else None
        preload(self._tables, self._cache, program, records, is_stopped)

    def _add_records(self, records: Iterable[Record]) -> None:
        for record in records:
            self._newest_time = max(self._newest_time, record.time)
            if isinstance(record, Mmap):
                if _is_user_code(record):
                    self._spaces.map(record, None)
            elif not isinstance(record, Cgroup):
                self._spaces.follow(record)

    def _find_and_upload(self, mapping: Mapping, page: int) -> RulePage:
        """Return the rules of a page, and give them to BPF too."""
        record = mapping.record
        if record not in self._opened:
            self._opened[record] = self._binaries.of(record)
        if (record, page) not in self._uploaded:
            binary = self._opened[record]
            self._uploaded[record, page] = self._tables.page_of_mapping(record, binary, page)
            if binary:
                self._cache.add(binary, page, self._uploaded[record, page])
        return self._uploaded[record, page]

    def _mapping_of(self, header: Structs) -> Mapping | None:
        """Return the mapping in which BPF stopped, if our records agree with the VMA it saw."""
        ip, time = header["registers"][:, FrameSlot.IP], header["time"]
        view = self._spaces.image(int(header["pid"][0]), int(time[0])).view
        position = int(view.find(ip, time, time)[0])
        if position >= 0 and file_offsets(view.mappings[position].record, ip) == header["offset"]:
            return view.mappings[position]
        return None

    def _update_mappings(self, headers: Structs) -> None:
        """Read the records that these copies need, and fall back on /proc for any that are lost."""
        self._feed.read_ahead()
        ips = headers["registers"][:, FrameSlot.IP]
        samples = Samples.single(
            {"pid": headers["pid"], "time": headers["time"], "ip": ips}, len(ips)
        )
        unmapped = headers[self._spaces.uncovered(samples, "ip")]
        for pid, rows in groups(unmapped["pid"]):
            records = self._feed.snapshot(pid, int(unmapped["time"][rows].min()))
            self._add_records(filter(_is_user_code, records))

    def _upload_missing_pages(self, headers: Structs) -> None:
        """Upload each page under BPF's own key, which works even if we cannot open the file."""
        keys, first_rows = np.unique(headers["page_key"], return_index=True)
        for key, row in zip(keys.tolist(), first_rows.tolist(), strict=True):
            if mapping := self._mapping_of(headers[row : row + 1]):
                rules = self._find_and_upload(mapping, int(headers["offset"][row]) // PAGE)
                # If the process has exited, do not cache a failure: another may still map the file.
                if os.path.exists(tasks.folder(int(headers["pid"][row])) + "/exe"):
                    self._cache.add_by_key(key, rules)

    def finish(self, messages: list[bytes], codes: Callable[[Column], Column]) -> dict[int, int]:
        """Unwind some copies, and map the id of each to its code in RAW_STACKS.

        `codes` gives the codes of the inner frames that BPF had already unwound.
        """
        self._spaces.evict_before(self._newest_time_at_last_finish - _MAX_COPY_DELAY_NS)
        self._newest_time_at_last_finish = self._newest_time
        if not messages:
            return {}
        header_size = STACK_COPY.dtype.itemsize
        headers = np.frombuffer(b"".join(each[:header_size] for each in messages), STACK_COPY.dtype)
        words = np.frombuffer(b"".join(each[: len(each) & -8] for each in messages), np.uint64)
        lengths = (headers["size"] // 8).astype(np.intp)
        positions = np.cumsum(lengths + header_size // 8) - lengths
        registers = {s.name: headers["registers"][:, s] for s in FrameSlot if s < FrameSlot.CFA}
        inner = codes(headers["inner_frames"])
        copies = StackCopies(registers, inner, headers["start"], positions, lengths, words)
        self._update_mappings(headers)
        self._upload_missing_pages(headers)
        rows = np.flatnonzero(inner != NA)
        headers = headers[rows]
        found = self._walker.unwind(
            copies.take(rows), headers["pid"], headers["time"], headers["frames_left"]
        )
        self._opened.clear()
        self._uploaded.clear()
        return dict(zip(headers["id"].tolist(), found.tolist(), strict=True))
