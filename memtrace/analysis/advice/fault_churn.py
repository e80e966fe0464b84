"""The `fault_churn` finding: memory that is given back to the kernel and faulted in repeatedly.

It needs the faults source. The usual culprit is an allocator that returns large blocks at once,
so the remedy is the setting that makes it keep them.
"""

from collections.abc import Iterator

import numpy as np

from memtrace.analysis.advice import ranges
from memtrace.analysis.advice.finding import Finding, Remedy, is_significant, new_finding
from memtrace.analysis.advice.gain import Saving
from memtrace.analysis.advice.owners import (
    MemoryOwner,
    SampledMapping,
    allocator_of,
    jemalloc_variable,
    owner_of,
)
from memtrace.analysis.advice.spaces import by_address_space, by_mapping
from memtrace.analysis.result import EventRows
from memtrace.analysis.tally import group
from memtrace.model.program.software import Software
from memtrace.model.samples import Samples
from memtrace.model.stream import Info
from memtrace.model.units import format_duration

MIN_FAULTS = 4  # per page. A read, a write and a write after a fork make three without any churn.
MIN_TIME_SHARE = 0.005  # of the period during which the range was faulting
# A healthy garbage collector returns a little memory all the time, and the remedy costs memory.
MIN_SPEEDUP = 1.05
# The assumed saving, in multiples of the faults' measured time. That time includes neither the
# exception itself nor the unmapping before it.
_SAVED_FACTOR = 1.6
# Never serve a block with mmap, never trim the main heap, and never delete a thread's empty heap.
_GLIBC_SETTING = (
    "GLIBC_TUNABLES=glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=1099511627776"
    ":glibc.malloc.top_pad=67108864"
)
_THREAD_HEAP_LIMIT = 63 << 20  # A larger block fits no thread's heap, so glibc still maps it.


def _allocator_setting(software: Software, needs_main_arena: bool) -> str | None:
    match allocator_of(software):
        case Software.JEMALLOC:
            return f"{jemalloc_variable(software)}=dirty_decay_ms:-1,muzzy_decay_ms:-1"
        case Software.TCMALLOC:
            return "TCMALLOC_RELEASE_RATE=0 TCMALLOC_AGGRESSIVE_DECOMMIT=false"
        case Software.GLIBC:
            return _GLIBC_SETTING + (":glibc.malloc.arena_max=1" if needs_main_arena else "")
    return None


def _remedy(rows: Samples, size: int) -> Remedy:
    """The mappings are short-lived, so whether malloc made them is usually not known."""
    general = (
        "Keep the memory and use it again, in place of munmap or MADV_DONTNEED and a new touch. If "
        "the program does not free it, look for forks, reclaim under a memory limit, or "
        "kernel.numa_balancing."
    )
    mapping = SampledMapping.of(rows)
    owner, software = owner_of(mapping, None, False), mapping.software
    needs_main_arena = size >= _THREAD_HEAP_LIMIT and bool((rows["tid"] != rows["pid"]).any())
    who, setting = "malloc", _allocator_setting(software, needs_main_arena)
    if owner is MemoryOwner.GO_HEAP:
        who, setting = "Go's heap", "GODEBUG=madvdontneed=0"
    elif not setting or not mapping.may_be_heap:
        return Remedy(general)
    elif owner is MemoryOwner.JAVA_HEAP:
        who = "the Java heap or malloc"
        setting += " JAVA_TOOL_OPTIONS=-XX:MaxHeapFreeRatio=100"
    elif owner is MemoryOwner.PYTHON_HEAP:
        who, uses_mimalloc = "CPython or malloc", Software.FREE_THREADED_CPYTHON in software
        setting += " MIMALLOC_PURGE_DELAY=-1" if uses_mimalloc else " PYTHONMALLOC=malloc"
    cost = "The resident size then stays at its peak."
    if "arena_max" in setting:
        cost += " All threads then share one arena and its lock, as no other holds such blocks."
    return Remedy(
        f"{general} If it comes from {who}, the command keeps it with no change of code. {cost}",
        (f"{setting} COMMAND",),
    )


def _finding(info: Info, event: EventRows, rows: Samples, start: int, end: int) -> Finding | None:
    """Return None if the faults took too little time to matter."""
    # With -c, counts and times are scaled up from the faults that were sampled.
    faults, pages = rows.total("period"), len(group(rows, ["pid", "page"]))
    timed = rows.total("weighted_samples")
    span_ns = int(rows["until"].max() - rows["since"].min())
    time_ns = rows.total("weight") * faults // timed if timed else None
    if time_ns is not None and time_ns < MIN_TIME_SHARE * span_ns:
        return None
    finding = new_finding("fault_churn", info, event, rows, start, end)
    finding.details = {"faults": faults, "pages": pages, "time_ns": time_ns}
    finding.saving = Saving(_SAVED_FACTOR * time_ns, is_in_kernel=True) if time_ns else None
    about = "" if faults == rows.total() else "about "
    took = f"{about}{format_duration(time_ns or 0)} in a span of {format_duration(span_ns)}"
    finding.evidence = [
        f"{pages:,} pages had {about}{faults:,} faults, {faults / pages:,.0f} each.",
        f"They took {took}." if time_ns else "Their duration was not recorded.",
    ]
    finding.remedy, finding.commands = _remedy(rows, end - start)
    return finding


def find(info: Info, event: EventRows) -> Iterator[Finding]:
    """Yield a finding for each run of neighbouring pages that fault repeatedly."""
    for space in by_address_space(event, event.rows):
        for rows in by_mapping(event, space):
            rows = rows.take(np.argsort(rows["page"]))
            pages = group(rows, ["pid", "page", "page_size"])  # Each process takes its own faults.
            pages = pages.take(pages["samples"] >= MIN_FAULTS)
            pages = pages.take(np.argsort(pages["page"]))
            for run in ranges.runs(pages["page"], ranges.BLOCK) if len(pages) else ():
                if is_significant(event, refaulted := pages.take(run)):
                    start, end = int(refaulted["page"][0]), ranges.end_of(refaulted)
                    inside = slice(
                        *np.searchsorted(rows["page"], np.array([start, end], np.uint64))
                    )
                    if finding := _finding(info, event, rows.take(inside), start, end):
                        yield finding
