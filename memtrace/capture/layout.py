"""Decides what the BPF program keeps of each sample: the key, and the row that counts by it.

The resulting structs are declared in the C program and are also the numpy types that read them.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from memtrace.model.fields import FIELDS, named_inputs, sampled_inputs
from memtrace.model.query import Query
from memtrace.model.structs import Struct

WAYS = 4
BUCKET = Struct("bucket", rows=("u32", WAYS))  # Each way is a row's index plus one, or 0.
_VALUES = ("samples", "period", "weight", "weighted_samples", "time", "last_time")


def index_buckets(map_entries: int) -> int:
    """The number of buckets in count.c's index: a power of two, with about two ways per row."""
    return 1 << max(map_entries - 1, 2047).bit_length() - 1


def kernel_key(names: Iterable[str], available: frozenset[str]) -> list[str]:
    """The fields that BPF must group by so that Python can derive the fields in `names`.

    A field with a C expression is used as it is. Any other is replaced by its inputs.
    """
    key: list[str] = []
    for name in names:
        entry = FIELDS[name]
        if sampled_inputs([name], optional=False) <= available:
            key += [name] if entry.c else kernel_key(entry.inputs + entry.optional, available)
    return list(dict.fromkeys(key))


@dataclass(frozen=True)
class KeyLayout:
    """The key and the row of one run."""

    key: tuple[str, ...]
    emits: bool  # Send every sample to Python, instead of aggregating.
    weights: bool
    times: bool  # Keep each row's first and last time, which decide how it is symbolized.

    @classmethod
    def for_query(cls, query: Query, available: frozenset[str]) -> "KeyLayout":
        """The layout that answers `query`, given the fields that the source provides."""
        weights = query.weight and "local_weight" in available
        if query.each:
            names = ("event", "time", "period", *query.all_fields)
            return cls(tuple(kernel_key(names, available - {"image"})), True, weights, True)
        key = kernel_key(("event", *query.fields), available - {"time", "period"})
        times = "time" in query.fields or bool(named_inputs(query.fields).keys() - key)
        return cls(tuple(key), False, weights, times)

    @property
    def values(self) -> tuple[str, ...]:
        """The members of a row other than its key."""
        weights = ("weight", "weighted_samples") if self.weights else ()
        times = ("time", "last_time") if self.times else ()
        return () if self.emits else ("samples", "period", *weights, *times)

    @cached_property
    def key_struct(self) -> Struct:
        """`struct key`. Each field takes one 64-bit word, except a comm, which takes two."""
        sizes = {name: len(FIELDS[name].c) for name in self.key}
        return Struct("key", **{name: ("u64", n) if n > 1 else "u64" for name, n in sizes.items()})

    @cached_property
    def row(self) -> Struct:
        """`struct row`. A value is an array of one word, or of none if the run does not need it."""
        values = {name: ("u64", 1 if name in self.values else 0) for name in _VALUES}
        return Struct("row", cpu_tag="u64", key=self.key_struct, **values)
