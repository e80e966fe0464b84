"""NUMA topology: the node of each CPU and of each physical address."""

from dataclasses import dataclass, field

import numpy as np

from memtrace.model.samples import NA, Column, map_distinct


@dataclass(frozen=True)
class Topology:
    """A machine's NUMA layout. The node of anything that is not listed is N/A."""

    cpu_nodes: dict[int, int] = field(default_factory=dict)
    memory: tuple[tuple[int, int, int], ...] = ()  # (start, end, node), sorted and disjoint

    @property
    def nodes(self) -> set[int]:
        """The nodes that have CPUs or memory."""
        return {*self.cpu_nodes.values(), *(node for _, _, node in self.memory)}

    def node_of_cpu(self, cpu: Column) -> Column:
        """The node of each CPU."""
        return map_distinct(cpu, lambda number: self.cpu_nodes.get(number, NA))

    def node_of_address(self, phys_addr: Column) -> Column:
        """The node of each physical address."""
        starts, ends, nodes = np.array([(0, 0, NA), *self.memory], dtype=np.uint64).T
        index = np.searchsorted(starts, phys_addr, side="right") - 1
        return np.where(phys_addr < ends[index], nodes[index], np.uint64(NA))
