"""Whether a function is declared as an allocator is, and who it is inlined into.

Inlined code has no arguments or result of its own, so this is all that tells a wrapper there.
"""

from collections import defaultdict

from memtrace.dwarf.constants import FLOAT_ENCODINGS, At, Tag
from memtrace.dwarf.libdw import Die

_DECL_FILE, _DECL_LINE = 0x3A, 0x3B  # DW_AT_*
_MAX_CHAIN = 32  # typedefs and origins
_HEADERS = (".h", ".hh", ".hpp", ".hxx")

_Declaration = tuple[int | None, int | None, str]
_KEPT_UNITS = 256
_HOSTS: dict[int, dict[_Declaration, set[_Declaration]]] = {}  # by the place of a unit


def _bare_type(die: Die) -> Die | None:
    """Past typedefs and qualifiers; None for void."""
    found = die.refers(At.TYPE)
    for _ in range(_MAX_CHAIN):
        if not found or not (found.tag == Tag.TYPEDEF or found.tag in Tag.QUALIFIERS):
            break
        found = found.refers(At.TYPE)
    return found


def _origin(die: Die) -> Die:
    for _ in range(_MAX_CHAIN):
        if not die.has(At.ABSTRACT_ORIGIN):
            break
        die = die.refers(At.ABSTRACT_ORIGIN) or die
    return die


def _is_number(parameter: Die) -> bool:
    of = _bare_type(parameter)
    return bool(of and of.tag == Tag.BASE and of.number(At.ENCODING) not in FLOAT_ENCODINGS)


def _is_generic(function: Die) -> bool:
    """Whether it takes a number, and returns a pointer to bytes or to whatever type is asked."""
    result = _bare_type(function)
    if not result or result.tag != Tag.POINTER:
        return False
    target, children = _bare_type(result), _origin(function).children()
    is_raw = not target or (target.tag == Tag.BASE and target.number(At.BYTE_SIZE) == 1)
    takes_number = any(child.tag == Tag.PARAMETER and _is_number(child) for child in children)
    return takes_number and (is_raw or "<" in function.name)


def _declaration(function: Die) -> _Declaration:
    """The same for all instances of a template."""
    name = function.name.partition("<")[0]
    return function.number(_DECL_FILE), function.number(_DECL_LINE), name


def _hosts(unit: Die) -> dict[_Declaration, set[_Declaration]]:
    """For each generic function of a unit, those that it is inlined into directly."""
    hosts: dict[_Declaration, set[_Declaration]] = defaultdict(set)
    is_generic: dict[int, bool] = {}
    ahead = [(function, function) for function in unit.functions() if function.ranges()]
    while ahead:
        scope, host = ahead.pop()
        for child in scope.children():
            if child.tag == Tag.BLOCK:
                ahead.append((child, host))
            elif child.tag == Tag.INLINED:
                ahead.append((child, child))
                if (origin := _origin(child)).place not in is_generic:
                    is_generic[origin.place] = _is_generic(origin)
                if is_generic[origin.place]:
                    hosts[_declaration(child)].add(_declaration(host))
    return dict(hosts)


def signature_of(function: Die) -> tuple[bool, bool, int]:
    """The members of described.Signature, for a function or an inlined call."""
    if not _is_generic(function):
        return False, False, 0
    if function.tag != Tag.INLINED:
        return True, False, 0
    if _origin(function).unit.file_name(function.number(_DECL_FILE) or 0).endswith(_HEADERS):
        return True, True, 0
    if (unit := function.unit).place not in _HOSTS:
        if len(_HOSTS) >= _KEPT_UNITS:
            _HOSTS.clear()
        _HOSTS[unit.place] = _hosts(unit)
    everyone = _HOSTS[unit.place]
    hosts = everyone.get(_declaration(function), set())
    return True, len(hosts) > 1, sum(others == hosts for others in everyone.values())
