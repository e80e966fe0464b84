"""The waiting that no finding explains, and the lines at which it happens."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from memtrace.analysis.advice.finding import Finding
from memtrace.analysis.tally import group
from memtrace.model.fields import value_of
from memtrace.model.groupby import GroupBy
from memtrace.model.samples import NA, Samples
from memtrace.model.waiting import Waiting

_MAX_LISTED, _MIN_LISTED_SHARE = 3, 0.05
_PLACE = ("pid", "ip", "app_sym", "app_line")


@dataclass(frozen=True)
class Unexplained:
    """In both lists, a `share` is a share of this waiting, and the largest comes first."""

    wait_share: float  # of the CPU time
    app_lines: list[dict[str, Any]]
    app_syms: list[dict[str, Any]]


def _largest(rows: Samples, key: str) -> list[dict[str, Any]]:
    sums, total = group(rows.take(rows[key] != NA), [key]), max(rows.total("wait_ns"), 1)
    return [
        {key: value_of(key, int(sums[key][row])), "share": share}
        for row in np.argsort(~sums["wait_ns"], kind="stable")[:_MAX_LISTED]
        if (share := int(sums["wait_ns"][row]) / total) >= _MIN_LISTED_SHARE
    ]


def unexplained_waiting(
    rows: Samples, findings: list[Finding], waiting: Waiting | None
) -> Unexplained | None:
    """Subtract, for each instruction, the most waiting that any one kind of finding explains.

    Huge pages explain only the waiting for address translation.
    """
    if not waiting or waiting.wait_share is None or "wait_ns" not in rows:
        return None
    parts = [group(each, _PLACE) for each in (rows, *(finding.rows for finding in findings))]
    places, kinds = Samples.concatenate(parts), [None, *(finding.kind for finding in findings)]
    by_place = GroupBy(*map(places.get, _PLACE))
    kind_of_row = np.repeat(np.array(kinds, object), list(map(len, parts)))

    def total(kind: str | None) -> Any:
        measure = "tlb_wait_ns" if kind == "huge_pages" else "wait_ns"
        return by_place.sum(np.where(kind_of_row == kind, places.get(measure), np.uint64(0)))

    left = waits = total(None)
    for kind in set(kinds[1:]):
        left = np.minimum(left, waits - np.minimum(total(kind), waits))
    rest = places.take(by_place.first_rows)
    rest["wait_ns"] = left
    share = waiting.wait_share * rest.total("wait_ns") / max(rows.total("wait_ns"), 1)
    return Unexplained(share, _largest(rest, "app_line"), _largest(rest, "app_sym"))
