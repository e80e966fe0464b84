"""Data that is used mostly from another node's CPUs."""

from collections.abc import Iterator

from memtrace.model.samples import NA, groups
from memtrace.model.stream import Info
from memtrace.reports.advice import ranges
from memtrace.reports.advice.finding import (
    MIN_SAMPLES,
    Finding,
    by_mapping,
    found,
    is_significant,
    leaders,
)
from memtrace.reports.result import EventRows

MOSTLY = 2 / 3  # clear of the half that data shared by two nodes gets wherever it lies


def find(info: Info, own: EventRows) -> Iterator[Finding]:
    """A range is judged by all its samples, so interleaved memory is not reported."""
    known = own.rows.take((own.rows["node"] != NA) & (own.rows["cpu_node"] != NA))
    for mapping in by_mapping(own, known):
        far = mapping.take(mapping["node"] != mapping["cpu_node"])
        for node, on_node in groups(far["node"]):
            for remote in ranges.dense_parts(far.take(on_node), MIN_SAMPLES):
                start, end = int(remote["page"][0]), ranges.end_of(remote)
                rows = ranges.inside(mapping, start, end)
                part = remote.total() / rows.total()
                if part < MOSTLY or not is_significant(own, remote):
                    continue
                finding = found("remote_node", info, own, rows, start, end)
                user = leaders(remote, ["cpu_node"], 1)[0]["cpu_node"]
                finding.details = {"node": node, "cpu_node": user, "remote_share": part}
                finding.evidence.append(
                    f"{part:.0%} of its {rows.total():,} samples reached memory on node {node} "
                    f"from another node's CPUs, most of them from node {user}."
                )
                finding.remedy = (
                    f"Put the range on node {user}: mbind() it, or first touch it from a thread "
                    f"there. `migratepages {finding.pid} {node} {user}` moves the whole process's "
                    f"pages now. Or run the threads on node {node} (numactl --cpunodebind={node})."
                )
                yield finding
