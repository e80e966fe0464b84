"""Finishing the stacks that a recording holds copies of."""

from collections.abc import Iterable

from memtrace.model.perf.stackcopies import MAX_FRAMES, StackCopies
from memtrace.model.samples import NA, Index, constant
from memtrace.model.stream import Batch
from memtrace.process.image import Mapping
from memtrace.process.spaces import AddressSpaces
from memtrace.unwind.tables import Page, Tables
from memtrace.unwind.walk import Walker


class RecordedUnwinder:
    """It takes the rules from the files that names come from."""

    def __init__(self, spaces: AddressSpaces) -> None:
        self._tables = Tables()
        self._walker = Walker(spaces, self._tables, self._page)

    @property
    def notes(self) -> list[str]:
        """Warnings for the user."""
        return self._tables.reader.notes

    def close(self) -> None:
        """End its worker."""
        self._tables.reader.close()

    def _page(self, mapping: Mapping, page: int) -> Page:
        return self._tables.page(mapping.record, mapping.binary, page)

    def finish(self, batch: Batch, held: Iterable[tuple[Index, StackCopies]]) -> None:
        """Put the whole stack in `frames`, for the rows that have a copy."""
        samples = batch.samples
        frames = samples["frames"].copy()
        for rows, copies in held:
            pids, times = samples.get("pid")[rows], samples["time"][rows]
            frames[rows] = self._walker.finish(copies, pids, times, constant(MAX_FRAMES, len(rows)))
            batch.accounting.lost_stacks += int((frames[rows] == NA).sum())
        samples["frames"] = frames
