"""`AllocationTracker`, the interface through which a capture runs `--allocations`."""

import re
import shutil
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from memtrace.allocations import tables
from memtrace.allocations.blocks import BlockTable
from memtrace.allocations.cost import measure_trap_ns
from memtrace.allocations.follower import ProcessFollower
from memtrace.allocations.sites import SiteResolver
from memtrace.kernel.bpf.bcc import Module
from memtrace.kernel.proc import tasks
from memtrace.kernel.topology import cpu_limit
from memtrace.model.program.allocations import Allocations
from memtrace.model.query import Target
from memtrace.model.samples import NA, Samples
from memtrace.symbolize.symbolizer import Symbolizer

_COUNTED_IN_KERNEL = (
    *("calls", "blocks", "blocks_past_cap", "bytes_past_cap", "blocks_without_stack"),
    *("samples_with_address", "samples_without_block"),
)
_WARNING_THRESHOLD = 0.05  # the share of calls with no exit; a few are in progress at any time
_SMALL_BLOCKS_HINT = "leave out small ones as with --allocations=1K"


def _resident_anonymous_bytes(pid: int) -> int:
    with suppress(OSError):
        status = Path(f"/proc/{pid}/status").read_bytes()
        if found := re.search(rb"^RssAnon:\s*(\d+)", status, re.M):
            return int(found[1]) << 10
    return 0


class AllocationTracker:
    """Probes the target's allocators, and names the owners of the blocks that samples hit."""

    def __init__(self, module: Module, min_size: int, max_blocks: int, stack: ExitStack) -> None:
        self._cleanup = stack.enter_context(ExitStack())
        self._blocks = BlockTable(module, max_blocks)
        self._follower = ProcessFollower(module, self._blocks, self._cleanup)
        self._counts = module.shared("probe_counts", tables.PROBE_COUNTS, cpu_limit())
        self._state = module.shared("follower_states", tables.FOLLOWER_STATE)
        self._sites = SiteResolver(self._blocks)
        self._trap_ns = 0.0
        self._has_stopped = False
        self._deferred_with_address = self._deferred_without_block = 0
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
                f"--max-blocks, or {_SMALL_BLOCKS_HINT}"
            )
        if totals.blocks_without_stack:
            notes.append(
                f"{totals.blocks_without_stack:,} blocks have no site, as there were too many new "
                f"call stacks; {_SMALL_BLOCKS_HINT}"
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
        if not self._has_stopped:
            return notes
        if not late and not self._follower.probes.found_malloc:
            notes.append("no malloc was found in the target; a static program needs its symbols")
        entries = self._count("entries")
        if (unseen := entries - self._count("exits")) > _WARNING_THRESHOLD * entries:
            notes.append(
                f"{unseen:,} of {entries:,} allocations are N/A, as no probe saw them return: they "
                "threw an exception, or ended in a tail call of a function that is not an allocator"
            )
        return notes + self._sites.notes

    def start(self, target: Target) -> None:
        """Attach to the target: either a command that has yet to exec, or running processes."""
        self._trap_ns = measure_trap_ns(self._follower.probes)
        if target.command:
            self._follower.add_command(target.pids[0], shutil.which(target.command[0]) or "")
        else:
            processes = set(filter(None, map(tasks.process_of, target.tids))) - set(target.pids)
            pids = self._follower.add_processes(processes, descendants=False)
            pids += self._follower.add_processes(target.pids, descendants=bool(target.pids))
            self.totals.bytes_before_attach = sum(map(_resident_anonymous_bytes, set(pids)))
        self._follower.start()

    def stop(self) -> None:
        """Remove the probes."""
        self._cleanup.close()
        self._has_stopped = True

    def stacks_were_read(self, since: int) -> None:
        """Release the threads that are held for stacks which they had sent by that time."""
        self._state["stacks_read_at"], self._state["pending_copies"] = since, 0

    def find_blocks(self, samples: Samples) -> None:
        """Look up the blocks of deferred samples, whose addresses the kernel did not know."""
        samples["alloc_origin"], samples["alloc_size"] = self._blocks.find(samples)
        has_address = samples["addr"] != NA
        self._deferred_with_address += int(has_address.sum())
        self._deferred_without_block += int((has_address & (samples["alloc_size"] == NA)).sum())

    def settle(
        self, samples: Samples, symbolizer: Symbolizer, stack_code: Callable[[int], int]
    ) -> None:
        """Resolve a batch's origins to sites, and bring the totals up to date."""
        self._follower.raise_failure()
        if "alloc_origin" in samples and len(samples):
            samples["alloc_origin"] = self._sites.resolve(samples, symbolizer, stack_code)
        totals = self.totals
        for name in _COUNTED_IN_KERNEL:
            setattr(totals, name, self._count(name))
        totals.samples_with_address += self._deferred_with_address
        totals.samples_without_block += self._deferred_without_block
        program_ns = self._count("timed_ns") / max(self._count("timed_hits"), 1)
        totals.probe_ns = int(self._count("hits") * (self._trap_ns + program_ns))
        totals.held_ns = self._follower.held_ns
        self._blocks.collect_garbage(totals.blocks)
