"""Why some code has no line or type, although its binary has debug information.

These functions run in the worker. `registry` adds up the samples of each cause, and warns of those
that matter.
"""

from typing import NamedTuple

from memtrace.dwarf.constants import DwAt, DwLang, DwTag
from memtrace.dwarf.libdw import Die
from memtrace.dwarf.program import DebugInfo

_TYPE_TAGS = {DwTag.BASE_TYPE, DwTag.TYPEDEF, *DwTag.POINTERS, *DwTag.RECORDS}


class MissingCause(NamedTuple):
    """The parts of the warning "no WHAT for FILE: WHY"."""

    what: str
    why: str


NOT_DESCRIBED = MissingCause(
    "lines or types", "that part of its code has no debug information; compile all of it with -g"
)
FOLDED = MissingCause(
    "lines or types",
    "identical functions were folded into one there, so a sample could be in any of them; link "
    "with --icf=none, and compile with -fno-ipa-icf (gcc)",
)
SPLIT = MissingCause(
    "types or inlined functions", "they are in .dwo files; compile without -gsplit-dwarf"
)
LINES_ONLY = MissingCause(
    "types",
    "that code has line tables only; compile with -g, not -g1 or -gline-tables-only (in Cargo, "
    "set debug = true)",
)


def why_no_line(info: DebugInfo, address: int) -> MissingCause | None:
    """None if no general cause applies, as when the compiler gave one instruction no line."""
    if info.units.unit_at(address):
        return FOLDED if info.folded.is_folded(address) else None
    # The user cannot recompile the PLT, which has no symbols, or startup code such as _start.
    name = symbol.name if (symbol := info.elf.symbol_at(address)) else "_"
    return NOT_DESCRIBED if not name.startswith("_") or name.startswith(("_Z", "_R")) else None


def why_no_frames(info: DebugInfo, address: int) -> MissingCause | None:
    """Why the functions that are inlined at an address are not known."""
    return why_no_line(info, address) or (SPLIT if info.is_split(address) else None)


def _has_types(info: DebugInfo, unit: Die) -> bool:
    # Assembly has no types to describe, and Go keeps them all in one unit.
    if unit.constant(DwAt.LANGUAGE) in (DwLang.ASSEMBLY, DwLang.GO):
        return True
    return any(entry.tag in _TYPE_TAGS for entry in info.units.global_entries(unit))


def why_no_type(info: DebugInfo, address: int) -> MissingCause | None:
    """None if no general cause applies, as when type inference just found no answer."""
    unit = info.units.unit_at(address)
    if (cause := why_no_frames(info, address)) or not unit:
        return cause
    if function := info.function_at(address):
        if function.variables:
            return None
        unit = function.die.abstract_origin.unit  # With LTO, the types are in this other unit.
    return None if _has_types(info, unit) else LINES_ONLY
