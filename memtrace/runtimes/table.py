"""The table of runtimes, and the declarations that the main BPF program needs to call them.

Every run imports this module. A runtime's own module is imported, and its BPF program is compiled
and loaded, only once a process maps its binary.
"""

import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from memtrace.model.fields import closure
from memtrace.model.perf.records import PROT_EXEC, Mmap, Record
from memtrace.model.structs import Struct


class Runtime(NamedTuple):
    """One runtime. Its code is runtimes/NAME/runtime.py and bpf/NAME.c; see interface.py."""

    name: str
    language: str  # for messages
    binary: str  # a regular expression for the name of the file that holds it
    command: str  # likewise for the commands that are known to start it
    generates_code: bool  # whether it names machine code, and so is needed for `sym` alone


RUNTIMES = (
    Runtime("cpython", "Python", r"(lib|platform-)?python[\d.]*\w?(\.so.*)?", r"python.*", False),
    Runtime("hotspot", "Java", r"libjvm\.so", "java", True),
)

PROCESS_SLOTS, PROCESS_WAYS = 2048, 4
# `key` identifies an exec, and is inherited by forked children. `runtime` is an index in RUNTIMES.
PROCESS = Struct("runtime_process", key="u64", runtime="u64")
# What the main program passes to a runtime's program.
REQUEST = Struct(
    "runtime_request",
    id="u64",  # the value of the sample's runtime_code and runtime_data, until they are resolved
    key="u64",
    slot="u32",
    pid="u32",
    ip="u64",
    addr="u64",
    runtime="u16",
    wants_code="u16",
    wants_data="u16",
    is_deferred="u16",  # whether Python has yet to work out the address
)
DEFINES = {"PROCESS_SLOTS": PROCESS_SLOTS, "PROCESS_WAYS": PROCESS_WAYS, "RUNTIMES": len(RUNTIMES)}
_SYMBOL_FIELDS = frozenset({"sym", "sym_or_place"})


def runtimes_for(fields: Iterable[str]) -> tuple[Runtime, ...]:
    """The runtimes that have something to say about these fields."""
    others = closure(name for name in fields if name not in _SYMBOL_FIELDS)
    needs_all = "runtime_code" in others or "runtime_data" in others
    return tuple(runtime for runtime in RUNTIMES if needs_all or runtime.generates_code)


def runtime_mapped_by(record: Record, runtimes: Iterable[Runtime]) -> Runtime | None:
    """The runtime whose code a record maps, to judge by the name of the file."""
    if not isinstance(record, Mmap) or not record.prot & PROT_EXEC:
        return None
    name = os.path.basename(record.path).removesuffix(" (deleted)")
    return next((runtime for runtime in runtimes if re.fullmatch(runtime.binary, name)), None)


def runtime_started_by(command: str, runtimes: Iterable[Runtime]) -> Runtime | None:
    """The runtime that a command is known to start."""
    name = os.path.basename(command)
    return next((runtime for runtime in runtimes if re.fullmatch(runtime.command, name)), None)
