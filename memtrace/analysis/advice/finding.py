"""The `Finding` record, and the helpers that every kind of finding uses to build one."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from memtrace.analysis.advice.gain import Gain, Saving
from memtrace.analysis.result import EventRows
from memtrace.analysis.tally import group
from memtrace.model.fields import value_of
from memtrace.model.groupby import GroupBy
from memtrace.model.samples import NA, Samples, distinct_values
from memtrace.model.stream import Info

# To be worth a finding, a range needs this many samples, and this share of its event's samples
# or of its event's weight.
MIN_SAMPLES, MIN_SHARE = 50, 0.05
# A finding lists this many functions, source lines and allocation sites, each with at least this
# share of its samples.
_MAX_LISTED, _MIN_LISTED_SHARE = 3, 0.05


class Remedy(NamedTuple):
    """What to change. In `commands`, the word COMMAND stands for the program's command line."""

    text: str
    commands: tuple[str, ...] = ()


@dataclass
class Finding:
    """One problem in one range of memory. render/advice/json.py chooses the members for JSON."""

    kind: str
    source: str | None
    event: str
    pid: int
    comm: str | None
    start: int
    end: int
    mapping: str | None
    samples: int
    share: float  # of the event's samples
    rows: Samples  # the aggregated samples behind the finding
    code: list[dict[str, Any]]  # the top functions: `sym`, `app_sym`, `share` and maybe `stack`
    pids: list[int] = field(default_factory=list)  # all affected processes, including `pid`
    runtime: str | None = None  # the runtime or allocator that owns the memory
    saving: Saving | None = None  # The advisor converts this into `gain`.
    gain: Gain | None = None
    evidence: list[str] = field(default_factory=list)
    remedy: str = ""
    listing: list[str] = field(default_factory=list)  # source code that goes with the remedy
    commands: tuple[str, ...] = ()  # shell commands that apply the remedy
    details: dict[str, Any] = field(default_factory=dict)  # JSON members specific to the kind

    def duplicates(self, other: "Finding") -> bool:
        """Whether both give the same advice about overlapping memory."""
        same = (self.kind, self.pid, self.remedy) == (other.kind, other.pid, other.remedy)
        return same and self.start < other.end and other.start < self.end

    def top_known(self, *keys: str) -> list[dict[str, Any]]:
        """Like `top_values` for this finding's samples, but skips rows whose first key is N/A."""
        known = self.rows.take(self.rows.get(keys[0]) != NA)
        scale = known.total() / self.rows.total()
        top = [e | {"share": e["share"] * scale} for e in top_values(known, keys, _MAX_LISTED)]
        return [each for each in top if each["share"] >= _MIN_LISTED_SHARE]


def top_values(rows: Samples, keys: Sequence[str], count: int) -> list[dict[str, Any]]:
    """Return the most frequent values of `keys` as JSON objects, each with its `share`."""
    sums = group(rows, keys)
    return [
        {key: value_of(key, int(sums[key][row])) for key in keys}
        | {"share": int(sums["samples"][row]) / rows.total()}
        for row in np.argsort(~sums["samples"], kind="stable")[:count]
    ]


def most_common(rows: Samples, key: str) -> int:
    """Return the raw value of a column that the most samples have."""
    values = GroupBy(rows.get(key))
    return int(values.keys[0][values.sum(rows["samples"]).argmax()])


def effective_count(groups: Samples) -> float:
    """Estimate how many equally hot pages or lines these act like, by the inverse Simpson index.

    That is one over the probability that two samples fall in the same one.
    """
    counts = groups["samples"].astype(float)
    return float(counts.sum() * (counts.sum() - 1) / max((counts * (counts - 1)).sum(), 1))


def is_significant(event: EventRows, rows: Samples) -> bool:
    """Whether `rows` are a large enough part of their event, by count or by weight."""
    if rows.total() < MIN_SAMPLES:
        return False
    return bool(max(rows.total() / event.rows.total(), event.shares(rows).sum()) >= MIN_SHARE)


def top_functions(rows: Samples) -> list[dict[str, Any]]:
    """Return the value of a finding's `code`. The first function is listed whatever its share."""
    keys: tuple[str, ...] = ("sym", "stack") if (rows["stack"] != NA).any() else ("sym",)
    code = top_values(rows, ("app_sym", *keys) if "app_sym" in rows else keys, _MAX_LISTED)
    return code[:1] + [each for each in code[1:] if each["share"] >= _MIN_LISTED_SHARE]


def new_finding(
    kind: str, info: Info, event: EventRows, rows: Samples, start: int, end: int
) -> Finding:
    """Start a finding about some of an event's rows, attributed to their busiest process.

    The default saving assumes that the remedy removes all their waiting.
    """
    reference = most_common(rows, "reference_pid")  # See spaces.py.
    own_rows = rows.take(rows["pid"] == reference)
    keys = ("pid", "process_comm", "mapping")
    (busiest,) = top_values(own_rows if len(own_rows) else rows, keys, 1)
    return Finding(
        kind,
        info.source.name or None,
        event.event.name,
        busiest["pid"] if reference == NA else reference,
        busiest["process_comm"],
        start,
        end,
        busiest["mapping"],
        rows.total(),
        rows.total() / event.rows.total(),
        rows,
        top_functions(rows),
        pids=distinct_values(rows["pid"]).tolist(),
        saving=Saving.of(rows, "wait_ns", "wait_error_ns"),
    )
