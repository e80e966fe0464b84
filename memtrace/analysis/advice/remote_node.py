"""The `remote_node` finding: data that is accessed mostly from the CPUs of another NUMA node."""

from collections.abc import Iterator

from memtrace.analysis.advice import ranges
from memtrace.analysis.advice.finding import (
    MIN_SAMPLES,
    Finding,
    is_significant,
    most_common,
    new_finding,
)
from memtrace.analysis.advice.gain import Saving
from memtrace.analysis.advice.spaces import by_address_space, by_mapping
from memtrace.analysis.result import EventRows
from memtrace.model.groupby import groups
from memtrace.model.samples import NA, Samples
from memtrace.model.stream import Info

# Data that two nodes share is half remote wherever it lies, so the threshold is well above that.
MIN_REMOTE_SHARE = 2 / 3
# The share of a remote access's time that a local one would save, with its bounds. Remote memory
# is assumed, not measured, to be 1.6 times as slow, and between 1.2 and 2.2 times.
_SAVED_SHARE = (1 - 1 / 1.6, 1 - 1 / 1.2, 1 - 1 / 2.2)


def _finding(info: Info, event: EventRows, rows: Samples, remote: Samples, node: int) -> Finding:
    finding = new_finding("remote_node", info, event, rows, *ranges.extents(rows)[0])
    waiting = Saving.of(remote, "wait_ns", "wait_error_ns")
    finding.saving = waiting and waiting.scaled(*_SAVED_SHARE)
    cpu_node, share = most_common(remote, "cpu_node"), remote.total() / rows.total()
    finding.details = {"node": node, "cpu_node": cpu_node, "remote_share": share}
    finding.evidence.append(
        f"{share:.0%} of its {rows.total():,} samples reached memory on node {node} "
        f"from another node's CPUs, most of them from node {cpu_node}."
    )
    finding.remedy = (
        f"Put the range on node {cpu_node}: mbind() it, or first touch it from a thread "
        f"there. `migratepages {finding.pid} {node} {cpu_node}` moves the whole process's "
        f"pages now. Or run the threads on node {node} (numactl --cpunodebind={node})."
    )
    return finding


def find(info: Info, event: EventRows) -> Iterator[Finding]:
    """Local samples count against a range, so interleaved memory is not reported."""
    known = event.rows.take((event.rows["node"] != NA) & (event.rows["cpu_node"] != NA))
    spaces = by_address_space(event, known, merge_forks=False)  # Workers may use different nodes.
    for mapping in (each for space in spaces for each in by_mapping(event, space)):
        all_remote = mapping.take(mapping["node"] != mapping["cpu_node"])
        for node, chosen in groups(all_remote["node"]):
            for remote in ranges.dense_parts(all_remote.take(chosen), MIN_SAMPLES):
                rows = ranges.inside(mapping, int(remote["page"][0]), ranges.end_of(remote))
                is_mostly_remote = remote.total() / rows.total() >= MIN_REMOTE_SHARE
                if is_mostly_remote and is_significant(event, remote):
                    yield _finding(info, event, rows, remote, node)
