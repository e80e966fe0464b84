"""Adds the BPF code of `--allocations` to a source's plan, where the machine supports it."""

import platform
from dataclasses import replace

from memtrace.allocations import tables
from memtrace.kernel.perf import uprobes
from memtrace.model.errors import UsageError
from memtrace.model.program.allocations import BLOCK_FIELDS
from memtrace.model.query import Target
from memtrace.sources.plan import Plan

_UNAVAILABLE = "tracking allocations needs x86-64, and Linux 6.1 or later with uprobes"


def with_allocations(plan: Plan, target: Target, min_size: int, max_blocks: int) -> Plan:
    """Return the plan with the code that keeps the table of blocks and looks samples up in it."""
    if not (target.pids or target.tids or target.follows_command):
        raise UsageError(
            "--allocations and the alloc_ keys need a command or -p PID: probes on a whole "
            "system would slow every process"
        )
    if platform.machine() != "x86_64" or not uprobes.are_available():
        missing = plan.missing | dict.fromkeys(BLOCK_FIELDS, _UNAVAILABLE)
        return replace(plan, fields=plan.fields - BLOCK_FIELDS, missing=missing)
    return replace(
        plan,
        defines=plan.defines | tables.defines(min_size, max_blocks),
        structs=(*plan.structs, *tables.STRUCTS),
        files=(*plan.files, *tables.C_FILES),
        needs=(*plan.needs, "pid", "time", "addr", "alloc_size"),
    )
