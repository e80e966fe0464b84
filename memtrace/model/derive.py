"""The providers of the `Computed` fields in the field table.

Each has a numpy function. Those with a C expression too can be counted and filtered in the kernel.
"""

from collections.abc import Callable

import numpy as np

from memtrace.model.field import Computed, Context
from memtrace.model.perf import datasrc
from memtrace.model.samples import NA, Column, Samples, map_distinct
from memtrace.model.text import label


def _round_down(address: Column, size: Column | int) -> Column:
    return np.where(address == NA, address, address & ~(np.asarray(size, np.uint64) - np.uint64(1)))


def aligned(size: int) -> Computed:
    """The data address, rounded down to a power of two."""
    c = f"round_down_to(s->addr, {size})"
    return Computed(lambda samples, _: _round_down(samples["addr"], size), ("addr",), (c,))


def page_of(address: str) -> Computed:
    """The field `address`, rounded down to --bucket or else to its page size (4K if unknown)."""

    def derive(samples: Samples, context: Context) -> Column:
        size = samples.get("page_size")
        return _round_down(samples[address], context.bucket or np.where(size == NA, 4096, size))

    c = f"round_down_to(s->{address}, BUCKET ?: s->page_size == NA ? 4096 : s->page_size)"
    return Computed(derive, (address,), (c,), optional=("page_size",))


def label_of(describe: Callable[[int], str | None], name: str = "data_src") -> Computed:
    """A text field whose value is `describe` applied to the numeric field `name`."""

    def code(value: int) -> int:
        text = describe(value)
        return NA if text is None else label(text)

    return Computed(lambda samples, _: map_distinct(samples[name], code), (name,))


def part_of_data_src(part: datasrc.Component) -> Computed:
    """A numeric field that is decoded from data_src."""
    inputs = ("data_src",)
    return Computed(lambda samples, _: part.evaluate(samples["data_src"]), inputs, (part.c(),))


def _node(samples: Samples, context: Context) -> Column:
    return context.topology.node_of_address(samples["phys_addr"])


def _cpu_node(samples: Samples, context: Context) -> Column:
    return context.topology.node_of_cpu(samples["cpu"])


def _remote(samples: Samples, _: Context) -> Column:
    node, cpu_node = samples["node"], samples["cpu_node"]
    return np.where((node == NA) | (cpu_node == NA), np.uint64(NA), node != cpu_node)


def _object_offset(samples: Samples, context: Context) -> Column:
    start = samples["object_start"]
    offset = np.where(start == NA, start, samples["addr"] - start)
    return _round_down(offset, context.bucket or 1)


def _weight_bucket(samples: Samples, _: Context) -> Column:
    """Round the weight down to a power of two, by smearing its top bit into the lower ones."""
    weight = samples["local_weight"]
    filled = weight.copy()
    for shift in (1, 2, 4, 8, 16, 32):
        filled |= filled >> shift
    return np.where(weight == NA, weight, filled ^ filled >> 1)


NODE = Computed(_node, ("phys_addr",), ("NODE_OF(s->phys_addr)",))
CPU_NODE = Computed(_cpu_node, ("cpu",), ("s->cpu_node",))
REMOTE = Computed(_remote, ("node", "cpu_node"), ("differ(NODE_OF(s->phys_addr), s->cpu_node)",))
OBJECT_OFFSET = Computed(_object_offset, ("addr", "object_start"))
WEIGHT_BUCKET = Computed(_weight_bucket, ("local_weight",), ("power_of_two(s->local_weight)",))
