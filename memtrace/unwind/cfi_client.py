"""Asks the worker process in `cfi` for the call frame information (CFI) of a binary.

It also decides which file supplies .debug_frame. That section holds the CFI of code that was built
with -g and -fno-asynchronous-unwind-tables, and stripping moves it to the separate debug file.
"""

from weakref import WeakKeyDictionary

import numpy as np

from memtrace.dwarf.worker.client import WorkerBinary, WorkerClient, WorkerKind
from memtrace.dwarf.worker.protocol import DwarfQuery
from memtrace.elf.file import Elf
from memtrace.elf.headers import SHF_EXECINSTR
from memtrace.files.untrusted import File
from memtrace.process.binary import Binary
from memtrace.unwind.rules import NO_RULE, RuleRuns, rule_from_json

_WORKER = WorkerKind(
    "memtrace.unwind.cfi",
    "the call frame information of {} {}, so call stacks there are cut",
    "call stacks are cut: unwinding them needs elfutils' libdw.so.1 (Debian: libdw1)",
)
# Start-up code and the PLT have FDEs in .eh_frame even if a program's own functions have none.
_STARTUP_FDES = 8


class CfiClient(WorkerClient):
    """If the worker cannot answer, the code gets NO_RULE and `notes` says why."""

    def __init__(self, is_live: bool) -> None:
        """A download holds up a live run, so there it is tried only if .eh_frame is near empty."""
        super().__init__(_WORKER)
        self._is_live = is_live
        self._worker_binaries: WeakKeyDictionary[Binary, WorkerBinary] = WeakKeyDictionary()

    def debug_frame_file(self, binary: Binary) -> File | None:
        """Return the file that has a binary's .debug_frame, if any."""
        elf, debug_files = binary.elf, binary.debug_files
        # Go's .debug_frame does not lead across its stack switches, whereas its frame pointers do.
        if not (elf and debug_files) or elf.is_go:
            return None
        if elf.has_debug_section(b"frame"):
            return binary.file
        if elf.has_dwarf:
            return None
        is_sparse = bool(elf.file) and len(elf.function_starts) <= _STARTUP_FDES
        for debug in debug_files if is_sparse or not self._is_live else debug_files.local:
            if debug.has_debug_section(b"frame"):
                return debug.file
            if debug.has_dwarf:
                break
        return None

    def runs(self, binary: Binary, elf: Elf, start: int, end: int) -> RuleRuns:
        """Return the rules of the code between two link-time addresses. Raises ElfError."""
        if binary.file:
            if binary not in self._worker_binaries:
                files = [binary.file, *filter(None, [self.debug_frame_file(binary)])]
                self._worker_binaries[binary] = WorkerBinary(binary.path, files)
            code_start = min(
                (s.address for s in elf.sections if s.flags & SHF_EXECINSTR), default=1
            )
            subject, starts, fde_starts = self._worker_binaries[binary], elf.function_starts, None
            if len(starts) and len(subject.files) == 1:  # .eh_frame_hdr then lists every FDE.
                first, last = starts.searchsorted(np.array([start, end], np.uint64))
                fde_starts = starts[first:last].tolist()
            # A damaged .debug_frame fails the first request only, and .eh_frame then still serves.
            for _ in subject.files:
                request = (start, end, code_start, fde_starts)
                (answer,) = self.ask(subject, DwarfQuery.RULES, [request])
                if answer:
                    rules = [rule_from_json(each) if each else None for each in answer[0]]
                    return [(length, rules[index]) for length, index in answer[1]]
        return [(end - start, NO_RULE)]
