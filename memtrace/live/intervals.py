"""Summing the batches of a run into a set of tables for each of memtop's refresh intervals."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from memtrace.analysis.program_names import with_invoked_names
from memtrace.analysis.tally import Tally
from memtrace.model import fields
from memtrace.model.machine.topology import Topology
from memtrace.model.samples import NA, Samples, distinct_values
from memtrace.model.stream import Accounting, Batch
from memtrace.model.text import LABELS, Pin, evict_names

MAX_ROWS = 50_000  # the cap on each table of an interval, except the table of processes
_PLACEMENT = ("page_size", "remote")
# The keys of each table. They are separate so that a flood of pages cannot crowd out other rows.
TABLES = {
    "processes": ("pid", "node", *_PLACEMENT),
    "mappings": ("pid", "mapping", "map_start", "map_end", *_PLACEMENT),
    "functions": ("pid", "map_start", "sym", "dso", *_PLACEMENT),
    "pages": ("pid", "map_start", "page", "phys_page", "node", "sym", *_PLACEMENT),
    "physical": ("pid", "node", "block"),
    "lines": ("pid", "app_line", "member", "app_sym", "sym", "pattern", *_PLACEMENT),
}
# These need DWARF, so they are resolved only on demand.
_LINE_FIELDS = ("app_line", "app_sym", "member")
_NOT_QUERIED = ("block", *_LINE_FIELDS)
# The fields that memtop's query asks for.
FIELDS = (
    *("process_comm", "runtime_line", "runtime_member"),
    *{k: 0 for keys in TABLES.values() for k in keys if k not in _NOT_QUERIED},
)


@dataclass(frozen=True)
class IntervalSummary:
    """The samples of one refresh interval. Each sample of a run is in exactly one."""

    tables: dict[str, Samples]
    names: dict[int, int]  # the latest command name of each pid, interned
    accounting: Accounting
    seconds: float
    own_cpu: float  # the share of one core that memtop itself used
    pin: Pin | None = None  # keeps its interned names from being evicted while memtop is paused


def block_size(topology: Topology) -> int:
    """The bytes in a row of the physical table: 2M, or more to keep within 4,096 rows."""
    memory = sum(end - start for start, end, _ in topology.memory)
    return max(2 << 20, 1 << (memory >> 12).bit_length())


def with_lines(
    batches: Iterable[Batch],
    resolve: Callable[[Samples, Iterable[str]], None],
    is_wanted: Callable[[], bool],
) -> Iterator[Batch]:
    """Resolve source lines and members in the batches that arrive while `is_wanted()` is true."""
    for batch in batches:
        if is_wanted():
            resolve(batch.samples, _LINE_FIELDS)
        yield batch


def intervals(batches: Iterable[Batch], topology: Topology) -> Iterator[IntervalSummary]:
    """Yield a summary at the end of each interval. `batches` must have the columns in FIELDS."""
    mask = np.uint64(NA - block_size(topology) + 1)
    stream = iter(batches)
    cpu_before = time.process_time_ns()
    while True:
        tallies = {
            name: Tally(keys) if name == "processes" else Tally(keys, MAX_ROWS)
            for name, keys in TABLES.items()
        }
        names: dict[int, int] = {}
        accounting, span = Accounting(), 1
        for batch in stream:
            # The batches' own times keep the rates right even if memtop falls behind.
            span += batch.span[1] - batch.span[0]
            accounting.add(batch.accounting)
            if len(samples := with_invoked_names(batch.samples)):
                physical = samples["phys_page"]
                samples["block"] = np.where(physical == NA, physical, physical & mask)
                has_lines = all(name in samples for name in _LINE_FIELDS)
                for name, tally in tallies.items():
                    if name != "lines" or has_lines:
                        tally.add(samples)
                names |= _latest_names(samples)
            if batch.ends_interval:
                break
        else:
            return
        cpu = time.process_time_ns()
        tables = {name: tally.rows() for name, tally in tallies.items()}
        pin = LABELS.pin([*names.values(), *_labels_in(tables)])
        evict_names(batch.time)
        yield IntervalSummary(tables, names, accounting, span / 1e9, (cpu - cpu_before) / span, pin)
        cpu_before = cpu


def _labels_in(tables: dict[str, Samples]) -> Iterator[int]:
    """The codes of all interned strings in some tables."""
    for name, table in tables.items():
        for key in TABLES[name]:
            if key in fields.FIELDS and fields.FIELDS[key].kind.is_text:
                yield from distinct_values(table[key]).tolist()


def _latest_names(samples: Samples) -> dict[int, int]:
    """The command name in the newest sample of each pid."""
    order = np.argsort(samples.columns.get("last_time", samples["time"]))[::-1]
    pids, newest = np.unique(samples["pid"][order], return_index=True)
    return dict(zip(pids.tolist(), samples["process_comm"][order[newest]].tolist(), strict=True))
