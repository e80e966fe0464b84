"""Unwinds the copies of stacks in a recording from `perf record --call-graph dwarf`."""

from collections.abc import Iterable

from memtrace.model.perf.stackcopies import MAX_FRAMES, StackCopies
from memtrace.model.samples import NA, Index, constant
from memtrace.model.stream import Batch
from memtrace.process.image import Mapping
from memtrace.process.spaces import AddressSpaces
from memtrace.unwind.tables import RulePage, Tables
from memtrace.unwind.walk import StackWalker


class RecordedUnwinder:
    """It shares the symbolizer's address spaces, so rules and names come from the same files."""

    def __init__(self, spaces: AddressSpaces) -> None:
        self._tables = Tables(is_live=False)
        self._walker = StackWalker(spaces, self._tables, self._find_page)

    @property
    def notes(self) -> list[str]:
        """Warnings for the user."""
        return self._tables.reader.notes

    def close(self) -> None:
        """End the worker process."""
        self._tables.reader.close()

    def _find_page(self, mapping: Mapping, page: int) -> RulePage:
        return self._tables.page_of_mapping(mapping.record, mapping.binary, page)

    def finish(self, batch: Batch, pending: Iterable[tuple[Index, StackCopies]]) -> None:
        """Replace `frames` with the complete stack in each row that has a copy."""
        samples = batch.samples
        frames = samples["frames"].copy()
        for rows, copies in pending:
            pids, times = samples.get("pid")[rows], samples["time"][rows]
            frames[rows] = self._walker.unwind(copies, pids, times, constant(MAX_FRAMES, len(rows)))
            batch.accounting.lost_stacks += int((frames[rows] == NA).sum())
        samples["frames"] = frames
