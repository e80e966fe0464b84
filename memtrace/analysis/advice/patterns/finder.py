"""Runs the rules of this package on each address space, so that one cause gets one finding."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from memtrace.analysis.advice.finding import Finding
from memtrace.analysis.advice.patterns import (
    cache_conflicts,
    column_walks,
    java_objects,
    missing_prefetch,
    pointer_chasing,
    python_objects,
    sparse_lines,
    struct_padding,
)
from memtrace.analysis.advice.patterns.accesses import AccessScope, hot_accesses
from memtrace.analysis.advice.spaces import by_address_space
from memtrace.analysis.result import EventRows
from memtrace.model.samples import distinct_values
from memtrace.model.stream import Info

# The rules of one stage all see the same instructions. Those that they explain are not offered to
# later stages: a column walk that only suffers from conflicts needs no second finding, and neither
# does the bucket array of a chained hash table.
_STAGES = (
    (("cache_conflicts", cache_conflicts.find),),
    (("sparse_lines", column_walks.find),),
    tuple(
        ("pointer_chasing", each.find) for each in (pointer_chasing, python_objects, java_objects)
    ),
    (
        ("missing_prefetch", missing_prefetch.find),
        ("struct_padding", struct_padding.find),
        ("sparse_lines", sparse_lines.find),
    ),
)
PATTERN_KINDS = frozenset(kind for stage in _STAGES for kind, _ in stage)


def find(info: Info, event: EventRows, kinds: Collection[str]) -> Iterator[Finding]:
    """Yield the findings of some kinds. The rows must have been probed."""
    for rows in by_address_space(event, event.rows) if "wait_ns" in event.rows else ():
        scope = AccessScope(info, event, rows, list(hot_accesses(rows)))
        for stage in _STAGES:
            findings = [each for kind, rule in stage if kind in kinds for each in rule(scope)]
            yield from findings
            explained = {
                ip for each in findings for ip in distinct_values(each.rows["ip"]).tolist()
            }
            scope = replace(scope, accesses=[a for a in scope.accesses if a.ip not in explained])
