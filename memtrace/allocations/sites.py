"""Turns the origins that samples carry into allocation sites, and explains those that are N/A.

Each origin is resolved once, in the first batch that has it, while its code is still known.
"""

from collections import Counter
from collections.abc import Callable

import numpy as np

from memtrace.allocations.blocks import BlockTable
from memtrace.allocations.functions import PROTOTYPE_BY_COOKIE
from memtrace.allocations.owners import NO_SITE, FrameClassifier, ReturnAddress, find_owner
from memtrace.allocations.tables import ORIGIN_FRAMES
from memtrace.dwarf.registry import DebugInfoRegistry
from memtrace.elf.headers import ElfError
from memtrace.model.groupby import GroupBy
from memtrace.model.program.allocations import SITES, Site
from memtrace.model.samples import NA, Column, Samples
from memtrace.model.text import CUT_FRAME, RAW_STACKS
from memtrace.process.binary import Binary
from memtrace.symbolize.symbolizer import Symbolizer

MAX_CLASSIFIERS = 256  # binaries whose analysis is cached
_WARNING_THRESHOLD = 0.05  # as a share of the samples that are in a known block


def _why_no_site(site: Site | None, stack: list[ReturnAddress], is_truncated: bool) -> str:
    """Explain a result of `find_owner` that names no function. It is "" if nothing is wrong."""
    if site and site.place:
        file_name = site.place.rpartition("+")[0]
        return "" if site.function else f"{file_name} has no symbol for the function that allocated"
    if not (last := stack[-1]) or (site and None in stack):
        return "they were allocated by code that is in no readable ELF file, such as a JIT's"
    if site or not is_truncated:  # The allocator or the C library allocated them for its own use.
        return ""
    if len(stack) >= ORIGIN_FRAMES:
        return (
            f"the {ORIGIN_FRAMES} innermost frames of their call stacks are libraries or wrappers"
        )
    return (
        f"their call stacks are cut in {last[0].file_name}, where the code has no unwind tables "
        "(.eh_frame)"
    )


class SiteResolver:
    """Maps the kernel's origin ids to codes in SITES."""

    def __init__(self, blocks: BlockTable) -> None:
        self._blocks = blocks
        # Each origin's code, and why it names no function. The kernel's MAX_ORIGINS bounds this.
        self._resolved: dict[int, tuple[int, str]] = {}
        self._classifiers: dict[Binary, FrameClassifier] = {}
        self._samples_by_reason: Counter[str] = Counter()

    @property
    def notes(self) -> list[str]:
        """Warnings for the user."""
        total = self._samples_by_reason.total()
        return [
            f"alloc_site is N/A for {count / total:.0%} of the samples in known blocks: {reason}"
            for reason, count in self._samples_by_reason.most_common()
            if reason and count > _WARNING_THRESHOLD * total
        ]

    def _classifier(self, symbolizer: Symbolizer, binary: Binary) -> FrameClassifier:
        if binary not in self._classifiers:
            if len(self._classifiers) >= MAX_CLASSIFIERS:
                self._classifiers.clear()
            self._classifiers[binary] = FrameClassifier(
                binary, lambda: DebugInfoRegistry.of(symbolizer).binary(binary)
            )
        return self._classifiers[binary]

    def _resolve(
        self,
        origin: int,
        pid: int,
        time: int,
        symbolizer: Symbolizer,
        stack_code: Callable[[int], int],
    ) -> tuple[int, str]:
        stack_id, caller, first_seen, cookie = self._blocks.origin(origin)
        if (code := stack_code(stack_id)) == NA:
            return NA, "their call stacks were lost, as there were too many"
        # The first frame is the caller's call or, by frame pointers, the allocator. In that case
        # only newer kernels give the caller next.
        outer = [frame for frame in RAW_STACKS[code][1:] if frame != CUT_FRAME]
        returns = np.array(outer if outer[:1] == [caller] else [caller, *outer], np.uint64)
        times = np.full(len(returns), first_seen, np.uint64)
        stack: list[ReturnAddress] = [None] * len(returns)
        image = symbolizer.spaces.image(pid, time)
        for rows, _, mapping, bias in symbolizer.addresses(
            pid, image, returns - 1, times, times
        ).code:
            if mapping.binary and bias is not None:
                classifier = self._classifier(symbolizer, mapping.binary)
                for at in np.arange(len(returns))[rows].tolist():
                    stack[at] = classifier, int(returns[at]) - bias & NA
        try:
            site = find_owner(stack, PROTOTYPE_BY_COOKIE[cookie])
        except ElfError:
            return NA, "a file on their call stacks is damaged, or has been rewritten"
        reason = _why_no_site(site, stack, CUT_FRAME in RAW_STACKS[code])
        return SITES.code(site) if site and site != NO_SITE else NA, reason

    def resolve(
        self, samples: Samples, symbolizer: Symbolizer, stack_code: Callable[[int], int]
    ) -> Column:
        """Return the new `alloc_origin` column. `stack_code` maps a stack's id into RAW_STACKS."""
        groups = GroupBy(samples["alloc_origin"])
        pids, times = (samples[name][groups.first_rows].tolist() for name in ("pid", "time"))
        counts = groups.sum(samples["samples"]).tolist()
        codes = np.full(len(groups), NA, np.uint64)
        for at, origin in enumerate(groups.keys[0].tolist()):
            if origin == NA:
                continue
            if origin not in self._resolved:
                self._resolved[origin] = self._resolve(
                    origin, pids[at], times[at], symbolizer, stack_code
                )
            codes[at], reason = self._resolved[origin]
            self._samples_by_reason[reason] += counts[at]
        return codes[groups.ids]
