"""Reads the directory that `perf record --threads` writes.

It has a file `data` with the header, and a part `data.N` for each of perf's threads. The parts have
no FINISHED_ROUND records, and the CPUs that share one can lag far behind each other. So a first
pass finds the earliest time in every block, and a second reads the blocks in that order.
"""

import heapq
import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import accumulate, pairwise

from memtrace.model.errors import MemtraceError
from memtrace.model.samples import NA
from memtrace.perfdata.blocks import CHUNK, read_blocks
from memtrace.perfdata.framing import RecordBlock
from memtrace.perfdata.header import FileHeader
from memtrace.perfdata.input import RecordingInput

_SMALLEST_CHUNK = 128 << 10  # larger than any record


def header_file(path: str) -> str:
    """The file with the header: `path` itself, unless it is such a directory."""
    inside = os.path.join(path, "data")
    return inside if path != "-" and os.path.isfile(inside) else path


class DirectoryParts:
    """The data.N files next to the file with the header."""

    def __init__(self, header_path: str, header: FileHeader, stack: ExitStack) -> None:
        folder = os.path.dirname(header_path) or "."
        names = sorted(name for name in os.listdir(folder) if re.fullmatch(r"data\.\d+", name))
        self.inputs = []
        if os.path.basename(header_path) == "data":
            for name in names:
                self.inputs.append(RecordingInput(os.path.join(folder, name)))
                stack.callback(self.inputs[-1].close)
                if self.inputs[-1].size is None:
                    raise MemtraceError(f"{self.inputs[-1].name} is not a regular file")
        self._header = header
        self._chunk = max(CHUNK // max(len(self.inputs), 1), _SMALLEST_CHUNK)

    def _blocks(self, part: RecordingInput, notes: list[str]) -> Iterator[RecordBlock]:
        part.position = 0
        return read_blocks(part, replace(self._header, data_size=None, notes=notes), self._chunk)

    def in_any_order(self) -> Iterator[RecordBlock]:
        """Yield the blocks of one part after another."""
        for part in self.inputs:
            yield from self._blocks(part, self._header.notes)

    def in_time_order(
        self, earliest: Callable[[RecordBlock], int]
    ) -> Iterator[tuple[RecordBlock, int]]:
        """Yield each block with a watermark: a time that nothing in a later block precedes."""
        schedules = []
        for number, part in enumerate(self.inputs):
            times = [earliest(block) for block in self._blocks(part, [])]
            suffix_minima = reversed([*accumulate(reversed(times), min)])
            schedules.append([(time, number) for time in suffix_minima])
        order = [*heapq.merge(*schedules), (NA, 0)]
        readers = [self._blocks(part, self._header.notes) for part in self.inputs]
        for (_, number), (watermark, _) in pairwise(order):
            if block := next(readers[number], None):
                yield block, watermark
        # A part may have grown, or may have yet to report that it is truncated.
        for reader in readers:
            yield from ((block, NA) for block in reader)
