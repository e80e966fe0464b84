"""The Python end of unwind.c: it finishes the stacks that lacked rules, and supplies those."""

import os
import shutil
from collections.abc import Callable, Iterable

import numpy as np

from memtrace.capture.sideband.reader import Sideband
from memtrace.kernel.bpf.bcc import Module
from memtrace.model.groupby import groups
from memtrace.model.perf.records import KERNEL_PID, PROT_EXEC, Cgroup, Mmap, Record
from memtrace.model.perf.stackcopies import StackCopies
from memtrace.model.samples import NA, Column, Samples
from memtrace.model.structs import Structs
from memtrace.process import procfs
from memtrace.process.binary import Binary
from memtrace.process.image import Mapping
from memtrace.process.spaces import AddressSpaces
from memtrace.symbolize.binaries.live import LiveBinaries
from memtrace.unwind.live.layout import STACK_COPY
from memtrace.unwind.live.preload import preload
from memtrace.unwind.live.rule_table import CodePages
from memtrace.unwind.rules import PAGE, Slot
from memtrace.unwind.tables import Page, Tables
from memtrace.unwind.walk import Walker, file_offsets

_COMMIT_NS = 1_000_000_000  # ample time for a copy to get from its timestamp into a ring
_NOT_PROVED = (
    "call stacks follow frame pointers, and are short or wrong without them: this kernel's page "
    "tables or mappings are not laid out as memtrace expects"
)


def _is_code(record: Record) -> bool:
    return isinstance(record, Mmap) and bool(record.prot & PROT_EXEC) and record.pid != KERNEL_PID


class Unwinder:
    """It runs in the collector's thread, and so keeps its own view of the processes' code."""

    def __init__(self, module: Module, sideband: Sideband, walks_pages: bool) -> None:
        self._tables = Tables()
        self._tables.reader.start()
        self._pages = CodePages(module, self._tables)
        self._is_proved = walks_pages and self._pages.prove()
        self._sideband = sideband
        sideband.listener = self._learn
        self._spaces, self._binaries = AddressSpaces(), LiveBinaries(hold=True)
        self._walker = Walker(self._spaces, self._tables, self._supply)
        self._opened: dict[Mmap, Binary | None] = {}  # for the copies at hand
        self._supplied: dict[tuple[Mmap, int], Page] = {}
        self._latest = self._settled = 0  # the newest record's time: now, and at the last `finish`

    @property
    def notes(self) -> list[str]:
        """Warnings for the user."""
        return self._tables.reader.notes if self._is_proved else [_NOT_PROVED]

    def close(self) -> None:
        """End its worker."""
        self._tables.reader.close()

    def preload(
        self, command: str | None, records: Iterable[Record], is_stopped: Callable[[], bool]
    ) -> None:
        """Supply at once the rules that a command, or the processes of `records`, will need."""
        program = shutil.which(command) if command else None
        preload(self._tables, self._pages, program, records, is_stopped)

    def _learn(self, records: Iterable[Record]) -> None:
        for record in records:
            self._latest = max(self._latest, record.time)
            if isinstance(record, Mmap):
                if _is_code(record):
                    self._spaces.map(record, None)
            elif not isinstance(record, Cgroup):
                self._spaces.follow(record)

    def _supply(self, mapping: Mapping, page: int) -> Page:
        """The rules of a page, which the program gets too."""
        record = mapping.record
        if record not in self._opened:
            self._opened[record] = self._binaries.of(record)
        if (record, page) not in self._supplied:
            binary = self._opened[record]
            self._supplied[record, page] = self._tables.page(record, binary, page)
            if binary:
                self._pages.add(binary, page, self._supplied[record, page])
        return self._supplied[record, page]

    def _mapping_of(self, head: Structs) -> Mapping | None:
        """The mapping that a copy stopped in, if we know it as the program did."""
        ip, time = head["registers"][:, Slot.IP], head["time"]
        view = self._spaces.image(int(head["pid"][0]), int(time[0])).view
        position = int(view.find(ip, time, time)[0])
        if position >= 0 and file_offsets(view.mappings[position].record, ip) == head["offset"]:
            return view.mappings[position]
        return None

    def _catch_up(self, heads: Structs) -> None:
        """Learn the mappings of these copies. /proc stands in for records that were lost."""
        self._sideband.read_ahead()
        columns = {"pid": heads["pid"], "time": heads["time"], "ip": heads["registers"][:, Slot.IP]}
        strays = heads[self._spaces.uncovered(Samples.single(columns, len(heads)), "ip")]
        for pid, rows in groups(strays["pid"]):
            found = self._sideband.snapshot(pid, int(strays["time"][rows].min()))
            self._learn(filter(_is_code, found))

    def _answer(self, heads: Structs) -> None:
        """Supply each missing page by the program's own key, as we may not have its file."""
        keys, firsts = np.unique(heads["page_key"], return_index=True)
        for key, row in zip(keys.tolist(), firsts.tolist(), strict=True):
            if mapping := self._mapping_of(heads[row : row + 1]):
                rules = self._supply(mapping, int(heads["offset"][row]) // PAGE)
                # The file of a process that has gone may yet be had through another.
                if os.path.exists(procfs.folder(int(heads["pid"][row])) + "/exe"):
                    self._pages.add_by_key(key, rules)

    def finish(self, messages: list[bytes], codes: Callable[[Column], Column]) -> dict[int, int]:
        """The code in FRAMES for the id of each copy. `codes` gives those of their inner frames."""
        self._spaces.forget_before(self._settled - _COMMIT_NS)
        self._settled = self._latest
        if not messages:
            return {}
        head_size = STACK_COPY.dtype.itemsize
        heads = np.frombuffer(b"".join(each[:head_size] for each in messages), STACK_COPY.dtype)
        words = np.frombuffer(b"".join(each[: len(each) & -8] for each in messages), np.uint64)
        lengths = (heads["size"] // 8).astype(np.intp)
        positions = np.cumsum(lengths + head_size // 8) - lengths
        registers = {slot.name: heads["registers"][:, slot] for slot in Slot if slot < Slot.CFA}
        inner = codes(heads["inner_frames"])
        copies = StackCopies(registers, inner, heads["start"], positions, lengths, words)
        rows = np.flatnonzero(inner != NA)
        self._catch_up(heads)
        self._answer(heads)
        heads = heads[rows]
        found = self._walker.finish(
            copies.take(rows), heads["pid"], heads["time"], heads["frames_left"]
        )
        self._opened.clear()
        self._supplied.clear()
        return dict(zip(heads["id"].tolist(), found.tolist(), strict=True))
