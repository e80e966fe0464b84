"""Naming the origins that samples carry, each once, while its code is still known."""

from collections.abc import Callable

import numpy as np

from memtrace.allocations.blocks import Blocks
from memtrace.allocations.owners import NOBODY, Caller, Judge, owner
from memtrace.dwarf.registry import Describer
from memtrace.elf.headers import Corrupt
from memtrace.model.program.allocations import SITES, Site
from memtrace.model.samples import NA, Column, Samples
from memtrace.model.text import CUT_FRAME, FRAMES
from memtrace.process.image import Image
from memtrace.symbolize.binaries.binary import Binary
from memtrace.symbolize.symbolizer import Namer

MAX_JUDGES = 256  # binaries whose verdicts are remembered


class Sites:
    """Turns the kernel's origins into codes in SITES."""

    def __init__(self, blocks: Blocks) -> None:
        self._blocks = blocks
        self._codes: dict[int, int] = {NA: NA}  # There are no more than the kernel's MAX_ORIGINS.
        self._judges: dict[Binary, Judge] = {}

    def _judge(self, namer: Namer, binary: Binary) -> Judge:
        if binary not in self._judges:
            if len(self._judges) >= MAX_JUDGES:
                self._judges.clear()
            self._judges[binary] = Judge(binary, lambda: Describer.of(namer).binary(binary))
        return self._judges[binary]

    def _site(
        self, namer: Namer, image: Image, pid: int, stack: int, time: int, action: int
    ) -> Site:
        # The first frame is the allocator's.
        returns = np.array([it for it in FRAMES[stack][1:] if it != CUT_FRAME], np.uint64)
        times = np.full(len(returns), time, np.uint64)
        callers: list[Caller] = [None] * len(returns)
        for rows, _, mapping, bias in namer.addresses(pid, image, returns - 1, times, times).code:
            if mapping.binary and bias is not None:
                for at in np.arange(len(returns))[rows].tolist():
                    callers[at] = self._judge(namer, mapping.binary), int(returns[at]) - bias & NA
        try:
            return owner(callers, action)
        except Corrupt:
            return NOBODY

    def codes(self, samples: Samples, namer: Namer, stack_code: Callable[[int], int]) -> Column:
        """The new `alloc_origin` column. `stack_code` gives the code in FRAMES of a stack's id."""
        origins, rows, inverse = np.unique(
            samples["alloc_origin"], return_index=True, return_inverse=True
        )
        examples = (column.tolist() for column in (samples["pid"][rows], samples["time"][rows]))
        for origin, pid, time in zip(origins.tolist(), *examples, strict=True):
            if origin in self._codes:
                continue
            stack_id, first_seen, action = self._blocks.origin(origin)
            site = NOBODY
            if (stack := stack_code(stack_id)) != NA:
                image = namer.spaces.image(pid, time)
                site = self._site(namer, image, pid, stack, first_seen, action)
            self._codes[origin] = NA if site == NOBODY else SITES.code(site)
        return np.array([self._codes[origin] for origin in origins.tolist()], np.uint64)[inverse]
