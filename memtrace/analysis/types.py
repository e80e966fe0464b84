"""Adding samples up by type, and inside a type by member."""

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

Place = tuple[int, ...]  # of a part: its position in the type, then in that part, and so on


@dataclass
class AccessTotals:
    """What some samples add up to. An access that loads and stores counts as both."""

    samples: int = 0
    overhead: int = 0  # see tally.overhead
    wait_ns: int = 0
    loads: int = 0
    stores: int = 0

    def add(self, other: "AccessTotals") -> None:
        """Count another's samples in."""
        for name, amount in vars(other).items():
            setattr(self, name, getattr(self, name) + amount)


def places(parts: tuple[Part, ...], outer: Place = ()) -> Iterator[tuple[Place, Part]]:
    """Every part at any depth, each before those that are in it."""
    for at, part in enumerate(parts):
        yield (*outer, at), part
        yield from places(part.parts, (*outer, at))


def _spans(part: Part, offset: int | None) -> bool:
    return offset is not None and part.offset <= offset < part.offset + part.size


@dataclass
class HotType:
    """A type that has samples. A part's figures include those of the parts in it."""

    layout: Layout
    total: AccessTotals = field(default_factory=AccessTotals)
    unplaced: AccessTotals = field(
        default_factory=AccessTotals
    )  # in the type, but in no known member
    members: dict[Place, AccessTotals] = field(default_factory=dict)
    # By the values of `srcline` and `member`.
    lines: dict[tuple[str | None, str | None], AccessTotals] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._by_path: dict[str, list[tuple[Place, Part]]] = defaultdict(list)
        for place, part in places(self.layout.parts):
            if part.kind != "hole":
                self._by_path[part.path].append((place, part))

    def _place_of(self, member: str | None, offset: int | None) -> Place:
        path = member or ""
        while path and path not in self._by_path:
            path = path[: max(path.rfind("."), path.rfind("["), 0)]
        named = self._by_path.get(path, []) if path else []
        if len(named) > 1:  # a class and its base both have a member of that name
            named = [(place, part) for place, part in named if _spans(part, offset)]
        place = named[0][0] if len(named) == 1 else ()
        # A name stops short at a union that has none. The offset still leads there.
        while True:
            unnamed = self._by_path.get("", ())
            inner = [at for at, part in unnamed if at[:-1] == place and _spans(part, offset)]
            if len(inner) != 1:
                return place
            place = inner[0]

    def add(
        self, member: str | None, offset: int | None, line: str | None, row: AccessTotals
    ) -> None:
        """Count in some samples, which have those values of `member`, `typeoff` and `srcline`."""
        self.total.add(row)
        self.lines.setdefault((line, member), AccessTotals()).add(row)
        place = self._place_of(member, offset)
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
        """Whether the figures have `wait_ns`."""
        return "wait_ns" in self.rows.rows

    def share(self, figures: AccessTotals) -> float:
        """Of the event's whole overhead."""
        return figures.overhead / (self.total.overhead or 1)

    def share_of_waiting(self, figures: AccessTotals) -> float | None:
        """Of all the waiting that was found. None if there is none."""
        return figures.wait_ns / self.total.wait_ns if self.total.wait_ns else None

    def rank(self, figures: AccessTotals) -> tuple[int, int]:
        """A key that sorts the hottest first."""
        return -figures.wait_ns if self.rows.by_wait else 0, -figures.overhead

    def lines_of(self, hot: HotType) -> list[tuple[str | None, str | None, AccessTotals]]:
        """Each line with each member that it touched, the hottest first."""
        listed = [(line, member, figures) for (line, member), figures in hot.lines.items()]
        return sorted(listed, key=lambda row: (self.rank(row[2]), row[0] or "", row[1] or ""))


def _text(code: int) -> str | None:
    return None if code == NA else LABELS[code]


def _profile(own: EventRows) -> TypeProfile:
    rows, profile = own.rows, TypeProfile(own, [], AccessTotals(), AccessTotals(), has_ops=False)
    waits = rows["wait_ns"].tolist() if profile.is_probed else [0] * len(rows)
    columns = [rows[name].tolist() for name in (*KEYS, "samples")]
    amounts = overhead(rows, own.goes_by_weight).tolist()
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
    """Takes batches that have the FIELDS."""

    def __init__(self) -> None:
        self._tally = Tally(KEYS)
        self.rows = self._tally.rows

    def add(self, samples: Samples) -> None:
        """Count a batch in."""
        self._tally.add(with_runtime_lines(samples))

    def profiles(self, info: Info, by_wait: bool = False) -> list[TypeProfile]:
        """One for each event that has samples."""
        events = by_event(info, self.rows())
        return [_profile(EventRows(own.event, own.rows, by_wait)) for own in events]


Figures = AccessTotals  # OBSOLETE


Profile = TypeProfile  # OBSOLETE
