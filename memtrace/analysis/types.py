"""Sums samples by data type and, within a type, by member and source line.

This is the analysis behind `memtrace types`. `TypeCounts` tallies the batches of a run, and turns
the tally into a `TypeProfile` for each event, which `render/types` prints.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from memtrace.analysis.result import EventRows, by_event
from memtrace.analysis.tally import Tally, overhead
from memtrace.model.program.layouts import LAYOUTS, Layout, Part
from memtrace.model.program.runtimes import with_runtime_lines
from memtrace.model.samples import NA, Samples
from memtrace.model.stream import Info
from memtrace.model.text import LABELS

KEYS = ("layout", "member", "typeoff", "srcline", "op")
FIELDS = (*KEYS, "runtime_line")

# Identifies a part of a layout: its index in the type, then its index within that part, and so on.
PartIndex = tuple[int, ...]


@dataclass
class AccessTotals:
    """The totals of some samples. An access that loads and stores counts as both."""

    samples: int = 0
    overhead: int = 0  # see tally.overhead
    wait_ns: int = 0
    loads: int = 0
    stores: int = 0

    def add(self, other: "AccessTotals") -> None:
        """Add the totals of `other` in place."""
        for name, amount in vars(other).items():
            setattr(self, name, getattr(self, name) + amount)


def indexed_parts(
    parts: tuple[Part, ...], outer: PartIndex = ()
) -> Iterator[tuple[PartIndex, Part]]:
    """Yield every part at any depth with its index, in preorder."""
    for at, part in enumerate(parts):
        yield (*outer, at), part
        yield from indexed_parts(part.parts, (*outer, at))


def _contains(part: Part, offset: int | None) -> bool:
    return offset is not None and part.offset <= offset < part.offset + part.size


@dataclass
class HotType:
    """A type that has samples. A part's totals include those of the parts nested in it."""

    layout: Layout
    total: AccessTotals = field(default_factory=AccessTotals)
    unplaced: AccessTotals = field(default_factory=AccessTotals)  # in no known member
    members: dict[PartIndex, AccessTotals] = field(default_factory=dict)
    # By the values of `srcline` and `member`.
    lines: dict[tuple[str | None, str | None], AccessTotals] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._by_path: dict[str, list[tuple[PartIndex, Part]]] = defaultdict(list)
        for place, part in indexed_parts(self.layout.parts):
            if part.kind != "hole":
                self._by_path[part.path].append((place, part))

    def _index_of(self, member: str | None, offset: int | None) -> PartIndex:
        """Find the part that a sample hit, or return () if that is unknown.

        The member's path is shortened until it names a part of the layout. The offset then chooses
        between parts of the same name, and leads on into anonymous structs and unions.
        """
        path = member or ""
        while path and path not in self._by_path:
            path = path[: max(path.rfind("."), path.rfind("["), 0)]
        named = self._by_path.get(path, []) if path else []
        if len(named) > 1:  # A class and its base both have a member of that name.
            named = [(place, part) for place, part in named if _contains(part, offset)]
        place = named[0][0] if len(named) == 1 else ()
        # The path ends before an anonymous union, but the offset still identifies that part.
        while True:
            unnamed = self._by_path.get("", ())
            inner = [at for at, part in unnamed if at[:-1] == place and _contains(part, offset)]
            if len(inner) != 1:
                return place
            place = inner[0]

    def add(
        self, member: str | None, offset: int | None, line: str | None, row: AccessTotals
    ) -> None:
        """Add the totals of the samples with these values of `member`, `typeoff` and `srcline`."""
        self.total.add(row)
        self.lines.setdefault((line, member), AccessTotals()).add(row)
        place = self._index_of(member, offset)
        if self.layout.parts and not place:
            self.unplaced.add(row)
        for depth in range(len(place)):
            self.members.setdefault(place[: depth + 1], AccessTotals()).add(row)


@dataclass
class TypeProfile:
    """The types of one event, the hottest first."""

    rows: EventRows
    types: list[HotType]
    total: AccessTotals
    untyped: AccessTotals
    has_ops: bool  # whether loads and stores can be told apart

    @property
    def is_probed(self) -> bool:
        """Whether the run had probes, so that `wait_ns` is meaningful."""
        return "wait_ns" in self.rows.rows

    def share(self, totals: AccessTotals) -> float:
        """The share of the event's whole overhead that these samples have."""
        return totals.overhead / (self.total.overhead or 1)

    def share_of_waiting(self, totals: AccessTotals) -> float | None:
        """Their share of all the waiting time, or None if there was no waiting."""
        return totals.wait_ns / self.total.wait_ns if self.total.wait_ns else None

    def rank(self, totals: AccessTotals) -> tuple[int, int]:
        """A sort key that puts the hottest first."""
        return -totals.wait_ns if self.rows.by_wait else 0, -totals.overhead

    def lines_of(self, hot: HotType) -> list[tuple[str | None, str | None, AccessTotals]]:
        """Each line with each member that it touched, the hottest first."""
        listed = [(line, member, totals) for (line, member), totals in hot.lines.items()]
        return sorted(listed, key=lambda row: (self.rank(row[2]), row[0] or "", row[1] or ""))


def _text(code: int) -> str | None:
    return None if code == NA else LABELS[code]


def _profile(event_rows: EventRows) -> TypeProfile:
    rows, profile = (
        event_rows.rows,
        TypeProfile(event_rows, [], AccessTotals(), AccessTotals(), has_ops=False),
    )
    waits = rows["wait_ns"].tolist() if profile.is_probed else [0] * len(rows)
    columns = [rows[name].tolist() for name in (*KEYS, "samples")]
    amounts = overhead(rows, event_rows.overhead_is_weight).tolist()
    types: dict[int, HotType] = {}
    for layout, member, offset, line, op, samples, amount, wait_ns in zip(
        *columns, amounts, waits, strict=True
    ):
        loads, stores = (samples if word in (_text(op) or "") else 0 for word in ("LOAD", "STORE"))
        row = AccessTotals(samples, amount, wait_ns, loads, stores)
        profile.total.add(row)
        profile.has_ops |= op != NA
        if layout == NA:
            profile.untyped.add(row)
            continue
        if layout not in types:
            types[layout] = HotType(LAYOUTS[layout])
        types[layout].add(_text(member), None if offset == NA else offset, _text(line), row)
    profile.types = sorted(types.values(), key=lambda t: (profile.rank(t.total), t.layout.name))
    return profile


class TypeCounts:
    """Tallies a run's batches, which must have the FIELDS."""

    def __init__(self) -> None:
        self._tally = Tally(KEYS)
        self.rows = self._tally.rows

    def add(self, samples: Samples) -> None:
        """Add a batch."""
        self._tally.add(with_runtime_lines(samples))

    def profiles(self, info: Info, by_wait: bool = False) -> list[TypeProfile]:
        """Build a profile for each event that has samples."""
        events = by_event(info, self.rows())
        return [
            _profile(EventRows(event_rows.event, event_rows.rows, by_wait)) for event_rows in events
        ]
