"""This machine's CPUs, NUMA nodes, caches and physical memory ranges, from /sys and /proc."""

import mmap
import re
from collections import Counter
from pathlib import Path

from memtrace.model.machine.topology import Topology
from memtrace.model.units import parse_cpus

SYSTEM = Path("/sys/devices/system")


def online_cpus() -> list[int]:
    """The CPUs that are online, in ascending order."""
    return sorted(parse_cpus((SYSTEM / "cpu/online").read_text()))


def is_online(cpu: int) -> bool:
    """Whether a CPU is online. During a hotplug operation the read blocks until that completes."""
    try:
        return (SYSTEM / f"cpu/cpu{cpu}/online").read_text().strip() == "1"
    except OSError:  # The CPU has been removed, or does not support hotplug.
        return cpu in online_cpus()


def cpu_limit() -> int:
    """The highest possible CPU number plus one (the kernel's nr_cpu_ids)."""
    return max(parse_cpus((SYSTEM / "cpu/possible").read_text())) + 1


def zones() -> list[tuple[int, int, int]]:
    """The (start, end, node) that each memory zone spans. Zones of two nodes can overlap."""
    found = []
    for zone in Path("/proc/zoneinfo").read_text().split("Node ")[1:]:
        if match := re.search(r"^(\d+),.*?spanned +(\d+).*?start_pfn: +(\d+)", zone, re.S):
            node, pages, start = map(int, match.groups())
            found.append((start * mmap.PAGESIZE, (start + pages) * mmap.PAGESIZE, node))
    return found


def system_ram() -> list[tuple[int, int]]:
    """The (start, end) of each range of physical addresses that is RAM.

    Without CAP_SYS_ADMIN, /proc/iomem shows zeros. The spans of the zones are used then, although
    they include holes.
    """
    listed = re.findall(r"^(\w+)-(\w+) : System RAM", Path("/proc/iomem").read_text(), re.M)
    ranges = [(int(first, 16), int(last, 16) + 1) for first, last in listed if int(last, 16)]
    return ranges or [(start, end) for start, end, _ in zones()]


def cache_bytes(level: int) -> int | None:
    """The size of a core's data cache at a level, or None if it is absent or not reported."""
    for cache in SYSTEM.glob(f"cpu/cpu{online_cpus()[0]}/cache/index*/size"):
        number, kind = (cache.with_name(name).read_text().strip() for name in ("level", "type"))
        if int(number) == level and kind != "Instruction":
            return int(cache.read_text().strip().removesuffix("K")) << 10
    return None


def _memory_blocks(nodes: dict[int, Path]) -> list[tuple[int, int, int]]:
    """The (start, end, node) of each hotplug memory block. These are more exact than zones."""
    size_file = SYSTEM / "memory/block_size_bytes"
    if not size_file.exists():  # no CONFIG_MEMORY_HOTPLUG
        return []
    size = int(size_file.read_text(), 16)
    starts = [
        (int(block.name.removeprefix("memory")) * size, node)
        for node, folder in nodes.items()
        for block in folder.glob("memory[0-9]*")
    ]
    return [(start, start + size, node) for start, node in starts]


def disjoint(ranges: list[tuple[int, int, int]]) -> tuple[tuple[int, int, int], ...]:
    """Merge adjacent (start, end, node) ranges of a node, and drop what two nodes both claim.

    It sweeps over the sorted range boundaries, counting the open ranges of each node.
    """
    edges = sorted(
        (address, step, node)
        for start, end, node in ranges
        for address, step in ((start, 1), (end, -1))
    )
    open_ranges: Counter[int] = Counter()
    merged: list[tuple[int, int, int]] = []
    start = 0
    for address, step, node in edges:
        if address > start and len(+open_ranges) == 1:
            (owner,) = +open_ranges
            if merged and merged[-1][1:] == (start, owner):
                start = merged.pop()[0]
            merged.append((start, address, owner))
        open_ranges[node] += step
        start = address
    return tuple(merged)


def read_topology() -> Topology:
    """The node of each CPU and of each range of physical memory."""
    nodes = {int(folder.name[4:]): folder for folder in SYSTEM.glob("node/node[0-9]*")}
    cpu_nodes = {
        cpu: node
        for node, folder in nodes.items()
        for cpu in parse_cpus((folder / "cpulist").read_text())
    }
    # A kernel without NUMA has one node, and no folder for it.
    return Topology(
        cpu_nodes or dict.fromkeys(online_cpus(), 0), disjoint(_memory_blocks(nodes) or zones())
    )
