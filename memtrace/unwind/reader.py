"""Asking a worker process for a binary's rules."""

from weakref import WeakKeyDictionary

from memtrace.dwarf.worker.client import WorkerBinary, WorkerClient, WorkerKind
from memtrace.dwarf.worker.protocol import DwarfQuery
from memtrace.symbolize.binaries.binary import Binary
from memtrace.unwind.rules import NO_RULE, Runs, rule_from

_JOB = WorkerKind(
    "memtrace.unwind.cfi",
    "the unwinding rules of {} are damaged or cannot be read ({}), so call stacks there are cut",
    "call stacks are cut: unwinding them needs elfutils' libdw.so.1 (Debian: libdw1)",
)


class RuleReader(WorkerClient):
    """Where it cannot answer, the code has NO_RULE and `notes` says why."""

    def __init__(self) -> None:
        super().__init__(_JOB)
        self._subjects: WeakKeyDictionary[Binary, WorkerBinary] = WeakKeyDictionary()

    def runs(self, binary: Binary, start: int, end: int) -> Runs:
        """The rules of the code between two of the linker's addresses."""
        if binary.file:
            subject = self._subjects.setdefault(binary, WorkerBinary(binary.path, [binary.file]))
            if answer := self.ask(subject, DwarfQuery.RULES, [(start, end)])[0]:
                rules = [rule_from(each) if each else None for each in answer[0]]
                return [(length, rules[choice]) for length, choice in answer[1]]
        return [(end - start, NO_RULE)]
