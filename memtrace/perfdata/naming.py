"""Infers an event's name, source and weight unit from its attr, for files that perf wrote."""

import re
from collections.abc import Sequence

from memtrace.model.perf import attr as abi
from memtrace.model.perf.attr import Attr, Flag, Sample
from memtrace.model.sources import SOURCES, Source

_GENERIC_NAMES = {
    abi.TYPE_HARDWARE: (
        *("cycles", "instructions", "cache-references", "cache-misses", "branches"),
        *("branch-misses", "bus-cycles", "stalled-cycles-frontend", "stalled-cycles-backend"),
        "ref-cycles",
    ),
    abi.TYPE_SOFTWARE: (
        *("cpu-clock", "task-clock", "page-faults", "context-switches", "cpu-migrations"),
        *("minor-faults", "major-faults", "alignment-faults", "emulation-faults", "dummy"),
        "bpf-output",
    ),
}
_PRIVILEGE_MODIFIERS = {"k": Flag.EXCLUDE_KERNEL, "u": Flag.EXCLUDE_USER, "h": Flag.EXCLUDE_HV}
_MEMORY_EVENT = re.compile(r"mem|ibs_op|load|store", re.IGNORECASE)
WEIGHTS = Sample.WEIGHT | Sample.WEIGHT_STRUCT
SYNTHESIZED_ID_OFFSET = 1_000_000_000  # from the id of a trace event to the first one made from it
_SPE_FIELDS = Sample.IP | Sample.TID | Sample.PERIOD | Sample.DATA_SRC
_OPENED_EVENT_FLAGS = Flag.DISABLED | Flag.INHERIT | Flag.FREQ | Flag.MMAP | Flag.COMM


def default_name(attr: Attr) -> str:
    """A name in perf's style, such as cycles:upp or raw 0x1cd."""
    generic = _GENERIC_NAMES.get(attr.type, ())
    if attr.config < len(generic):
        name = generic[attr.config]
    elif attr.type == abi.TYPE_BREAKPOINT:
        access = "".join(letter for bit, letter in enumerate("rwx") if attr.bp_type >> bit & 1)
        name = f"mem:{attr.config1:#x}:{access}"
    else:
        kinds = {abi.TYPE_RAW: "raw", abi.TYPE_TRACEPOINT: "tracepoint"}
        name = f"{kinds.get(attr.type, f'type {attr.type}')} {attr.config:#x}"
    levels = "".join(
        letter for letter, flag in _PRIVILEGE_MODIFIERS.items() if not attr.flags & flag
    )
    modifiers = (levels if len(levels) < 3 else "") + "p" * attr.precise_ip
    return f"{name}:{modifiers}" if modifiers else name


def is_from_arm_spe(attr: Attr, ids: Sequence[int]) -> bool:
    """Whether `perf inject` synthesized the event from an Arm SPE trace.

    Nothing in the file says so, but arm_spe_synth_events() in perf's util/arm-spe.c leaves a
    signature: a generic hardware event with the fields of a memory sample, a single made-up id,
    and none of the flags that perf sets to open a real event.
    """
    return (
        attr.type == abi.TYPE_HARDWARE
        and attr.sample_type & _SPE_FIELDS == _SPE_FIELDS
        and not attr.flags & _OPENED_EVENT_FLAGS
        and len(ids) == 1
        and ids[0] >= SYNTHESIZED_ID_OFFSET
    )


def is_dummy(attr: Attr) -> bool:
    """Whether it is the dummy event, which has sideband records but no samples."""
    return (attr.type, attr.config) == (abi.TYPE_SOFTWARE, abi.SW_DUMMY)


def _on_pmu(attr: Attr) -> bool:
    return attr.type not in (abi.TYPE_SOFTWARE, abi.TYPE_TRACEPOINT, abi.TYPE_BREAKPOINT)


def source_of(attr: Attr, name: str) -> Source | None:
    """The source of memtrace that the event is equivalent to, if any.

    DATA_SRC alone does not make it a memory event: perf's -d and --call-graph dwarf set that on any
    event.
    """
    if attr.counts_faults:
        return SOURCES["faults"]
    if attr.type == abi.TYPE_BREAKPOINT:
        return SOURCES["watchpoint"]
    is_pmu_specific = _on_pmu(attr) and attr.type != abi.TYPE_HARDWARE
    is_about_memory = attr.sample_type & WEIGHTS or _MEMORY_EVENT.search(name)
    if is_pmu_specific and is_about_memory and attr.sample_type & Sample.DATA_SRC:
        return SOURCES["hardware"]
    return None


def weight_unit(attr: Attr) -> str | None:
    """The unit of the event's weights. Only a PMU fills them in."""
    return "cycles" if attr.sample_type & WEIGHTS and _on_pmu(attr) else None
