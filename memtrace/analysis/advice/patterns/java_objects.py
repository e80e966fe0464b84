"""The `pointer_chasing` finding for Java: waiting for many small objects that could be arrays.

The classes of the accessed objects show which container is the cause, even if the access is deep in
the JDK. So the samples are grouped by the application's function, and not by instruction.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from memtrace.analysis.advice.finding import Finding, most_common
from memtrace.analysis.advice.gain import Saving, speedup_without
from memtrace.analysis.advice.languages import Container
from memtrace.analysis.advice.owners import SampledMapping
from memtrace.analysis.advice.patterns.accesses import AccessScope, cpu_time, data_size, wait_share
from memtrace.model.fields import PATTERNS
from memtrace.model.groupby import GroupBy
from memtrace.model.program.layouts import LAYOUTS
from memtrace.model.program.software import Software
from memtrace.model.samples import NA, Samples, map_distinct
from memtrace.model.units import format_size

_MIN_OWN_WAIT_SHARE, _MIN_WAIT_SHARE = 0.3, 0.1  # of the function's time, and of all CPU time
_MIN_SIZE = 1 << 20
_MIN_PART = 0.1  # of a function's accesses, for a class to count as part of the cause
_BOXES = r"java\.lang\.(Integer|Long|Double|Float|Short|Character)"
_OWN_CLASSES = r"(?!(java|javax|jdk|sun)\.|Class<).*[^\]]"


class _JavaRemedy(NamedTuple):
    container: Container
    classes: tuple[str, ...]  # patterns, each of which must match a part of the accesses
    speedup: float  # the least that `tools/bench runtimes` has measured for the same change
    cause: str
    text: str


# The first that matches applies. The remedies for maps were measured with boxed keys only.
_REMEDIES = (
    _JavaRemedy(
        Container.HASH_TABLE,
        (r"java\.util\.(HashMap\$Node|LinkedHashMap\$Entry)(\[\])?", _BOXES),
        4.0,
        "A look-up reads the table, a node and a boxed key or value, each a cache miss.",
        "Replace the HashMap with a map of primitives that has open addressing, such as "
        "fastutil's Int2IntOpenHashMap, or with a plain array if the keys are dense.",
    ),
    _JavaRemedy(
        Container.TREE,
        (r"java\.util\.TreeMap\$Entry", _BOXES),
        4.0,
        "Each level of the tree is a node and a boxed key, and their cache misses cannot overlap.",
        "Replace the TreeMap with a sorted primitive array of keys and an array of values, and "
        "search with Arrays.binarySearch. That suits a map that seldom changes.",
    ),
    _JavaRemedy(
        Container.LIST,
        (r"java\.util\.LinkedList\$Node",),
        4.0,
        "Each node's address comes from the node before, so the cache misses cannot overlap.",
        "Replace the LinkedList with an ArrayList, or with an ArrayDeque if it is a queue.",
    ),
    _JavaRemedy(
        Container.POINTER_ARRAY,
        (_BOXES,),
        4.0,
        "Each number is boxed in an object of its own, so reading it is one more cache miss.",
        "Use primitives in place of the boxed values: a long[] or an int[] for a List<Long> or an "
        "Integer[], and a primitive field for a boxed one.",
    ),
    _JavaRemedy(
        Container.POINTER_ARRAY,
        (_OWN_CLASSES,),
        4.0,
        "Each element is an object behind a reference of its own, so each is a cache miss.",
        "Keep the fields that this code reads in primitive arrays, one for each field, indexed as "
        "the objects are now.",
    ),
)


def _of_classes(rows: Samples, pattern: str) -> Samples:
    def matches(layout: int) -> bool:
        return bool(re.fullmatch(pattern, LAYOUTS[layout].name))

    return rows.take(map_distinct(rows["layout"], matches) == 1)


def _is_linked(rows: Samples) -> bool:
    """Whether the objects are reached from one another. Arrays of fields would not change that."""
    is_dependent = most_common(rows, "pattern_code") == PATTERNS["dependent"]
    layout = LAYOUTS[most_common(rows, "layout")]
    return is_dependent and any(part.type == layout.name for part in layout.parts)


def _finding(scope: AccessScope, function: Samples, remedy: _JavaRemedy) -> Finding | None:
    parts = [_of_classes(function, pattern) for pattern in remedy.classes]
    if any(part.total() < _MIN_PART * function.total() for part in parts):
        return None
    rows = Samples.concatenate(parts)
    if wait_share(rows) < _MIN_OWN_WAIT_SHARE or not scope.matters(rows, _MIN_WAIT_SHARE):
        return None
    if data_size(rows) < _MIN_SIZE or (remedy.classes == (_OWN_CLASSES,) and _is_linked(rows)):
        return None
    name = LAYOUTS[most_common(parts[0], "layout")].name.removesuffix("[]")
    finding = scope.new_finding("pointer_chasing", rows)
    finding.details = {"container": remedy.container.value, "type": name}
    spread = f"The {name} objects are spread over {format_size(data_size(rows))}."
    finding.evidence, finding.remedy = [remedy.cause, spread], remedy.text
    speedup = min(remedy.speedup, speedup_without(wait_share(rows)))
    finding.saving = Saving.by_speedup(cpu_time(rows), speedup).open_ended()
    return finding


def find(scope: AccessScope) -> Iterator[Finding]:
    """Yield a finding for each Java function that spends much of the time on such objects."""
    if Software.JVM not in SampledMapping.of(scope.rows).software:
        return
    # The collector's own threads have no Java frame.
    is_known = [scope.rows.get(key) != NA for key in ("runtime_code", "layout")]
    rows = scope.rows.take(np.logical_and(*is_known))
    for indices in GroupBy(rows["app_sym"]).rows() if len(rows) else ():
        if scope.matters(function := rows.take(indices), _MIN_WAIT_SHARE):
            findings = (_finding(scope, function, remedy) for remedy in _REMEDIES)
            if finding := next(filter(None, findings), None):
                yield finding
