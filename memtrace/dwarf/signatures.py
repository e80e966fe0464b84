"""Evidence from DWARF that a function is a wrapper around an allocator.

`--allocations` attributes a block to the first function on the stack that is not such a wrapper.
Inlined code has no arguments or result of its own to examine, so for an inlined function the only
evidence is how it is declared, and which functions it is inlined into.
"""

from collections import defaultdict
from functools import lru_cache

from memtrace.dwarf.constants import FLOAT_ENCODINGS, DwAt, DwTag
from memtrace.dwarf.libdw import Die

_MAX_TYPEDEFS = 32  # in one chain
_HEADER_SUFFIXES = (".h", ".hh", ".hpp", ".hxx")
_CACHED_UNITS = 256

_Declaration = tuple[int | None, int | None, str]  # a function's file, line and name


def _underlying_type(die: Die) -> Die | None:
    """An entry's type without typedefs and qualifiers. None stands for void."""
    found = die.reference(DwAt.TYPE)
    for _ in range(_MAX_TYPEDEFS):
        if not found or not (found.tag == DwTag.TYPEDEF or found.tag in DwTag.QUALIFIERS):
            break
        found = found.reference(DwAt.TYPE)
    return found


def _is_integer_parameter(die: Die) -> bool:
    found = _underlying_type(die) if die.tag == DwTag.FORMAL_PARAMETER else None
    if not found or found.tag != DwTag.BASE_TYPE:
        return False
    return found.constant(DwAt.ENCODING) not in FLOAT_ENCODINGS


def _is_like_malloc(function: Die) -> bool:
    """Whether it takes an integer, and returns a pointer to bytes or to a template's argument."""
    result = _underlying_type(function)
    if not result or result.tag != DwTag.POINTER_TYPE:
        return False
    target = _underlying_type(result)
    is_raw = not target or (target.tag == DwTag.BASE_TYPE and target.constant(DwAt.BYTE_SIZE) == 1)
    takes_integer = any(map(_is_integer_parameter, function.abstract_origin.children()))
    return takes_integer and (is_raw or "<" in function.name)


def _declaration(function: Die) -> _Declaration:
    """An identity that all instances of a template share."""
    name = function.name.partition("<")[0]
    return function.constant(DwAt.DECL_FILE), function.constant(DwAt.DECL_LINE), name


@lru_cache(_CACHED_UNITS)
def _inlining_callers(unit: Die) -> dict[_Declaration, set[_Declaration]]:
    """For each malloc-like function of a unit, the functions that it is directly inlined into."""
    callers: dict[_Declaration, set[_Declaration]] = defaultdict(set)
    is_like_malloc = lru_cache(None)(_is_like_malloc)
    pending = [(function, function) for function in unit.functions() if function.ranges()]
    while pending:
        scope, caller = pending.pop()
        for child in scope.children():
            if child.tag == DwTag.LEXICAL_BLOCK:
                pending.append((child, caller))
            elif child.tag == DwTag.INLINED_SUBROUTINE:
                pending.append((child, child))
                if is_like_malloc(child.abstract_origin):
                    callers[_declaration(child)].add(_declaration(caller))
    return dict(callers)


def allocator_signature(function: Die) -> tuple[bool, bool, int]:
    """The fields of an AllocatorSignature, for a function or an inlined call."""
    if not _is_like_malloc(function):
        return False, False, 0
    if function.tag != DwTag.INLINED_SUBROUTINE:
        return True, False, 0
    file = function.abstract_origin.unit.file_name(function.constant(DwAt.DECL_FILE) or 0)
    if file.endswith(_HEADER_SUFFIXES):
        return True, True, 0
    by_function = _inlining_callers(function.unit)
    callers = by_function.get(_declaration(function), set())
    return True, len(callers) > 1, sum(others == callers for others in by_function.values())
