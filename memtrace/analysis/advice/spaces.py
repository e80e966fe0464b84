"""Splits samples into address spaces, so that memory common to several processes is judged once.

Here an address space is either one shared object, whichever processes map it, or the private
memory of all the processes that were forked from one parent. A shared object can lie at a
different address in each process, so its rows are rebased to the addresses of its busiest user.
They then have two extra columns: `reference_pid`, and the `shift` that was added.
"""

from collections.abc import Iterator

import numpy as np

from memtrace.analysis.advice.finding import Finding, is_significant, most_common, top_functions
from memtrace.analysis.result import EventRows
from memtrace.model.groupby import groups
from memtrace.model.samples import NA, Column, Samples, constant

_ADDRESS_COLUMNS = ("page", "addr", "map_start", "map_end")


def _shifted(rows: Samples, shift: Column) -> dict[str, Column]:
    return rows.columns | {name: rows[name] + shift for name in _ADDRESS_COLUMNS if name in rows}


def _rebased(rows: Samples) -> Samples:
    pid = most_common(rows, "pid")
    start = most_common(rows.take(rows["pid"] == pid), "object_start")
    shift = np.uint64(start) - rows["object_start"]
    extra = {"shift": shift, "reference_pid": constant(pid, len(rows))}
    return Samples(_shifted(rows, shift) | extra)


def is_shared_object(rows: Samples) -> bool:
    """Whether rows from `by_address_space` are those of a shared object."""
    return "reference_pid" in rows


def address_shifts(rows: Samples) -> Column:
    """Return what `by_address_space` has added to each row's addresses, modulo 2**64."""
    return np.where(rows.get("shift") == NA, np.uint64(0), rows.get("shift"))


def with_original_addresses(rows: Samples) -> Samples:
    """Undo the rebasing, giving the addresses that each process really used."""
    return Samples(_shifted(rows, -address_shifts(rows)))


def by_address_space(
    event: EventRows, rows: Samples, merge_forks: bool = True
) -> Iterator[Samples]:
    """Yield the rows of each address space that has a significant share of the event."""
    rows = rows.take(rows["page" if "page" in rows else "addr"] >> 63 == 0)  # user addresses only
    is_shared = rows.get("object_is_shared") == 1
    shared, private = rows.take(is_shared), rows.take(~is_shared)
    for _, chosen in groups(shared.get("object")):
        if is_significant(event, space := shared.take(chosen)):
            yield _rebased(space)
    is_merged = (private["family"] != NA) & merge_forks
    for _, chosen in groups(np.where(is_merged, private["family"], private["pid"])):
        if is_significant(event, space := private.take(chosen)):
            yield space


def by_mapping(event: EventRows, space: Samples) -> Iterator[Samples]:
    """Yield the rows of each mapping name in an address space that has a significant share."""
    if is_shared_object(space):  # It is one mapping, though each process may name it differently.
        yield space
        return
    for _, chosen in groups(space["mapping"]):
        if is_significant(event, mapping := space.take(chosen)):
            yield mapping


def _are_siblings(one: Finding, other: Finding) -> bool:
    """Whether two findings say the same about different processes that were forked from one."""

    def traits(finding: Finding) -> tuple[object, ...]:
        family, function = most_common(finding.rows, "family"), finding.code[0]["sym"]
        return family, finding.kind, finding.event, finding.mapping, finding.remedy, function

    is_other_process = set(one.pids).isdisjoint(other.pids)
    return is_other_process and traits(one) == traits(other) and traits(one)[0] != NA


def _are_remappings(one: Finding, other: Finding) -> bool:
    """Whether both advise huge pages for one function's buffer, which is mapped again and again."""
    is_alike = (one.kind, one.event, one.pids) == (other.kind, other.event, other.pids)
    if not (is_alike and one.kind == "huge_pages" and one.code[0]["sym"] == other.code[0]["sym"]):
        return False
    obstacles = {each.details.get("obstacle") for each in (one, other)} - {None}
    is_other_mapping = most_common(one.rows, "map_time") != most_common(other.rows, "map_time")
    overlaps = one.start < other.end and other.start < one.end
    return is_other_mapping and overlaps and len(obstacles) < 2


def merge_equivalent(findings: list[Finding]) -> list[Finding]:
    """Merge the findings that have one cause. The busiest one supplies the evidence."""
    kept: list[Finding] = []
    for finding in sorted(findings, key=lambda finding: -finding.samples):
        alike = (e for e in kept if _are_siblings(e, finding) or _are_remappings(e, finding))
        if not (first := next(alike, None)):
            kept.append(finding)
            continue
        first.rows = Samples.concatenate([first.rows, finding.rows])
        first.pids = sorted({*first.pids, *finding.pids})
        first.samples += finding.samples
        first.share += finding.share
        first.code = top_functions(first.rows)
        if first.saving and finding.saving:
            first.saving += finding.saving
    return kept
