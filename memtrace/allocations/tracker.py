"""--allocations as a capture sees it: its work during a run."""

import re
import shutil
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from memtrace.allocations import tables
from memtrace.allocations.blocks import Blocks
from memtrace.allocations.cost import trap_ns
from memtrace.allocations.follower import Follower
from memtrace.allocations.sites import Sites
from memtrace.kernel.bpf.bcc import Module
from memtrace.kernel.proc import tasks
from memtrace.kernel.topology import cpu_limit
from memtrace.model.program.allocations import Allocations
from memtrace.model.query import Target
from memtrace.model.samples import NA, Samples
from memtrace.symbolize.symbolizer import Namer

_COUNTED_IN_KERNEL = (
    *("calls", "blocks", "blocks_past_cap", "bytes_past_cap", "blocks_without_stack"),
    *("samples_with_address", "samples_without_block"),
)


def _anonymous_bytes(pid: int) -> int:
    with suppress(OSError):
        if found := re.search(
            rb"^RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_bytes(), re.M
        ):
            return int(found[1]) << 10
    return 0


class Tracker:
    """Probes the target's allocators, and names the owners of the blocks that samples hit."""

    def __init__(self, module: Module, min_size: int, max_blocks: int, stack: ExitStack) -> None:
        self._probes = stack.enter_context(ExitStack())
        self._blocks = Blocks(module, max_blocks)
        self._follower = Follower(module, self._blocks, self._probes)
        self._counts = module.shared("probe_counts", tables.PROBE_COUNTS, cpu_limit())
        self._lineage = module.shared("lineages", tables.LINEAGE)
        self._sites = Sites(self._blocks)
        self._trap_ns = 0.0
        self._has_stopped = False
        self._late_with_address = self._late_without_block = 0
        self.totals = Allocations(min_size)

    def _count(self, name: str) -> int:
        return int(self._counts[name].sum())

    @property
    def notes(self) -> list[str]:
        """Warnings for the user."""
        notes, totals = self._follower.notes, self.totals
        if totals.blocks_past_cap:
            notes.append(
                f"{totals.blocks_past_cap:,} blocks found the table full, and are N/A; raise "
                "--max-blocks, or leave out small ones as with --allocations=1K"
            )
        if totals.blocks_without_stack:
            notes.append(
                f"{totals.blocks_without_stack:,} blocks have no site, as there were too many new "
                "call stacks; raise --ring-size, or leave out small ones as with --allocations=1K"
            )
        if late := self._count("late_children"):
            notes.append(
                f"{late:,} forked processes ran before they had probes, so the blocks that they "
                "inherited are N/A"
            )
        if late := self._count("late_loads"):
            notes.append(
                f"a process went on {late:,} times before its new code had probes, so its first "
                "blocks may be N/A; memtrace was too slow, as it can be on a busy machine"
            )
        elif self._has_stopped and not self._follower.probed.found_malloc:
            notes.append("no malloc was found in the target; a static program needs its symbols")
        return notes

    def start(self, target: Target) -> None:
        """Attach to the target, which is a command that has yet to exec, or processes."""
        self._trap_ns = trap_ns(self._follower.probed)
        if target.command:
            self._follower.add_command(target.pids[0], shutil.which(target.command[0]) or "")
        else:
            owners = set(filter(None, map(tasks.process_of, target.tids))) - set(target.pids)
            pids = self._follower.add_processes(owners, descendants=False)
            pids += self._follower.add_processes(target.pids, descendants=bool(target.pids))
            self.totals.bytes_before_attach = sum(map(_anonymous_bytes, set(pids)))
        self._follower.start()

    def stop(self) -> None:
        """Take the probes off."""
        self._probes.close()
        self._has_stopped = True

    def stacks_were_read(self, since: int) -> None:
        """Let the threads go on whose stacks had gone up by that time."""
        self._lineage["stacks_read_at"] = since

    def find_blocks(self, samples: Samples) -> None:
        """Give their blocks to samples whose addresses the kernel did not know."""
        samples["alloc_origin"], samples["alloc_size"] = self._blocks.find(samples)
        has_address = samples["addr"] != NA
        self._late_with_address += int(has_address.sum())
        self._late_without_block += int((has_address & (samples["alloc_size"] == NA)).sum())

    def settle(self, samples: Samples, namer: Namer, stack_code: Callable[[int], int]) -> None:
        """Name a batch's origins, and bring the totals up to date."""
        self._follower.check()
        if "alloc_origin" in samples and len(samples):
            samples["alloc_origin"] = self._sites.codes(samples, namer, stack_code)
        totals = self.totals
        for name in _COUNTED_IN_KERNEL:
            setattr(totals, name, self._count(name))
        totals.samples_with_address += self._late_with_address
        totals.samples_without_block += self._late_without_block
        program_ns = self._count("timed_ns") / max(self._count("timed_hits"), 1)
        totals.probe_ns = int(self._count("hits") * (self._trap_ns + program_ns))
        totals.held_ns = self._follower.held_ns
        self._blocks.sweep(totals.blocks)
