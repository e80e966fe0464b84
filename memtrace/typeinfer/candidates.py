"""Views: each says of an address that it lies in some type. Several are weighed into one answer."""

from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import NamedTuple

from memtrace.dwarf.types import Shape, Type
from memtrace.typeinfer.containers import Pointee, pointees
from memtrace.typeinfer.paths import Path, Position, Use, descend, has_array, is_exact, root_of
from memtrace.typeinfer.values import Turns, Value

WORD = Use(8)
_ENDLESS = 1 << 62
_VECTOR = 16  # bytes
_FAR = 8  # elements, which is as far as compilers unroll a loop


class Trust(IntEnum):
    """How good the reason for a view is."""

    POSSIBLE = 0  # it holds for some of the ways here, and not for others
    LIKELY = 1  # it holds somewhere else in the function, or nothing is known of some ways here
    SURE = 2  # it follows from where the pointer came from, or held on every way here
    STATED = 3  # a variable says so at this very instruction


class View(NamedTuple):
    """An address is at `position` from the start of a `type`."""

    type: Type
    position: Position
    trust: Trust
    is_element: bool = False
    bounds: tuple[int, int] | None = None  # the only offsets that it speaks of
    is_interior: bool = False  # it is from a pointer into something that may be larger

    def moved(self, distance: Value) -> "View":
        """The view of an address that much further on."""
        offset, strides, is_first = self.position
        if distance.terms:
            strides |= {abs(factor) * each.multiple for each, factor in distance.terms}
            is_first = is_first and all(isinstance(each, Turns) for each, _ in distance.terms)
            # In `i % n`, which is `i - n * q`, it no longer matters what `i` started from.
            if any(not isinstance(each, Turns) and factor < -1 for each, factor in distance.terms):
                turns = ((each, n) for each, n in distance.terms if isinstance(each, Turns))
                offset -= sum(round(each.skipped * factor) for each, factor in turns)
        return self._replace(position=Position(offset + distance.constant, strides, is_first))


def view_of(pointee: Pointee, trust: Trust) -> View:
    """The view of a pointer's own value."""
    bounds = {-1: (-_ENDLESS, 0), 0: None, 1: (0, _ENDLESS)}[pointee.side]
    return View(pointee.type, Position(0), trust, pointee.is_element, bounds)


def pointees_along(paths: Iterable[Path]) -> list[Pointee]:
    """What the pointers at the ends of some paths lead to."""
    found: dict[Pointee, None] = {}
    for *outer, last in paths:
        if last.type.shape is Shape.POINTER and last.position.offset == 0:
            holders = [step.type for step in outer if step.member]
            found.update(dict.fromkeys(pointees(last.type, holders)))
    return list(found)


class Hit(NamedTuple):
    """A view that suits an access. With no paths, the type is known but the member is not."""

    view: View
    paths: list[Path]
    is_outside: bool  # it took the address to be in a neighbour of the object that it knew

    @property
    def is_record(self) -> bool:
        """Whether it names a member, and not only a plain type."""
        return not self.paths or any(step.member for step in self.paths[0])


def _is_in_array(view: View, others: Sequence[View]) -> bool:
    """An offset beyond a struct may be in the next one, but also in a larger one that it begins."""
    size, (offset, strides, _) = view.type.size, view.position
    if view.is_element or view.type.shape is not Shape.RECORD:
        return True
    if any(stride % size == 0 for stride in strides):
        return True
    return any(
        other.type.key == view.type.key
        and (other.position.offset - offset) % size == 0
        and (other.position.offset != offset or other.is_element or other.position.strides)
        for other in others
    )


def _paths(view: View, position: Position, use: Use) -> list[Path]:
    if paths := descend(view.type, position, use):
        return paths
    # A compiler may keep an offset in bytes, where the program has an index.
    if 1 in position.strides and not position.is_first:
        paths = descend(view.type, position._replace(strides=position.strides - {1}), use)
        if has_array(view.type):
            paths = [path for path in paths if any(s.type.shape is Shape.ARRAY for s in path)]
        return [path for path in paths if is_exact(path, use) or use.size >= _VECTOR]
    return []


def _suits(path: Path, use: Use, is_outside: bool) -> bool:
    leaf = path[-1].type
    if use.shape is Shape.FLOAT and leaf.shape in (Shape.INTEGER, Shape.POINTER):
        return False
    is_plain = path[0].type.size == 1 or not any(step.member for step in path)
    if is_plain and leaf.size == 1:  # bytes, cast to anything
        return use.size <= 1 or (use.size >= _VECTOR and leaf.name != "u8")
    is_whole = path[-1].position.offset == 0 and use.size > leaf.size
    return not is_outside or not use.size or is_exact(path, use) or is_whole


def hit_for(view: View, use: Use, others: Sequence[View] = ()) -> Hit | None:
    """None if the access cannot be to what the view says."""
    position, size = view.position, view.type.size
    if view.bounds and not view.bounds[0] <= position.offset < view.bounds[1]:
        return None
    if view.type.tail or (view.type.shape is Shape.ARRAY and not size):
        is_outside = False
        if position.offset < 0:
            return None
    elif not size:
        return None
    else:
        is_outside = not 0 <= position.offset < size
        if is_outside and not _is_in_array(view, others):
            return None
        position = position.in_element(size)
        if position.strides and not position.is_first and abs(view.position.offset) > _FAR * size:
            return None  # the constant may belong to the index of an array inside
    paths = [path for path in _paths(view, position, use) if _suits(path, use, is_outside)]
    if paths:
        return Hit(view, paths, is_outside)
    if position.strides and view.type.shape is Shape.RECORD and not is_outside:
        is_among_members = all(1 < stride < size for stride in position.strides)
        if is_among_members and descend(view.type, Position(position.offset), use):
            return Hit(view, [], False)
    return None


def _trail(path: Path) -> list[tuple[object, str]]:
    return [(step.type.key, step.member.name) for step in path if step.member]


def _ends_as(outer: Path, inner: Path) -> bool:
    """The nodes and wrappers that a library puts around the user's type need not be the same."""
    if trail := _trail(inner[root_of(inner) :]):
        return _trail(outer)[-len(trail) :] == trail
    return bool(_trail(inner)) and outer[root_of(outer)].type.key == inner[-1].type.key


def _through(outer: Hit, inner: Hit) -> list[Path]:
    """The paths of `outer` that end as one of `inner` does."""
    return [path for path in outer.paths if any(_ends_as(path, each) for each in inner.paths)]


def _covers(outer: Hit, inner: Hit) -> bool:
    """Whether `outer` says all that `inner` does."""
    if not outer.paths or not inner.paths:
        return not inner.paths and (not outer.paths or outer.view.type.key == inner.view.type.key)
    if _through(outer, inner):
        return True
    # C programs start several structs with the same members, and cast between them.
    names = [[name for _, name in _trail(hit.paths[0]) if name] for hit in (outer, inner)]
    same_place = outer.paths[0][0].position.offset == inner.paths[0][0].position.offset
    return names[0] == names[1] and same_place and outer.view.type.size > inner.view.type.size


def _outermost(hits: list[Hit]) -> Hit | None:
    """The largest that no other contradicts."""
    for hit in sorted(hits, key=lambda hit: (not hit.paths, -hit.view.type.size)):
        if all(other is hit or _covers(hit, other) or _covers(other, hit) for other in hits):
            for other in hits if len(hit.paths) > 1 else ():  # which may choose in a union
                hit = hit._replace(paths=_through(hit, other) or hit.paths)
            return hit
    return None


def _splits_a_number(hit: Hit, use: Use) -> bool:
    """Whether the access takes only a part of the member. That is rare, though not impossible."""
    return all(0 < use.size < path[-1].type.size and not is_exact(path, use) for path in hit.paths)


def _one_record(hits: list[Hit], use: Use) -> Hit | None:
    whole = [hit for hit in hits if hit.paths] or hits
    inside = [hit for hit in whole if not hit.is_outside] or whole
    aligned = [hit for hit in inside if not _splits_a_number(hit, use)] or inside
    stated = [hit for hit in aligned if hit.view.trust is Trust.STATED]
    return _outermost(hits) or _outermost(inside) or _outermost(aligned) or _outermost(stated)


def _one_plain(hits: list[Hit], use: Use) -> Hit | None:
    hits = [hit for hit in hits if is_exact(hit.paths[0], use)] or hits
    best = max((hit.view.trust, not hit.is_outside) for hit in hits)
    hits = [hit for hit in hits if (hit.view.trust, not hit.is_outside) == best]
    typed = [hit for hit in hits if hit.paths[0][-1].type.key[0] != "void*"] or hits
    return typed[0] if len({hit.paths[0][-1].type.key for hit in typed}) == 1 else None


class Verdict(NamedTuple):
    """What the views of an address come to."""

    best: Hit | None
    plain: Hit | None = None  # the plain type there, even if it is in a record that is not known
    rivals: Sequence[Hit] = ()  # the records among which `best` was chosen, or could not be


def _is_misplaced(view: View, others: Sequence[View]) -> bool:
    """Whether a variable puts an element of an array where none can start.

    When LLVM moves a loop's pointer into the element, it may leave the variable at that pointer.
    """
    if view.is_element or view.type.shape is not Shape.RECORD or not (size := view.type.size):
        return False
    offsets = {
        other.position.offset % size
        for other in others
        if other.is_element
        and other.trust >= Trust.SURE
        and other.type.key == view.type.key
        and other.position.strides
        and other.position.is_first
        and not any(stride % size for stride in other.position.strides)
    }
    return len(offsets) == 1 and view.position.offset % size not in offsets


def weigh(views: Sequence[View], use: Use) -> Verdict:
    """Prefer a record to a plain type, the sure to the likely, and the outer to the inner."""
    distinct: dict[object, View] = {}
    for view in sorted(views, key=lambda view: (-view.trust, view.is_interior)):
        distinct.setdefault((view.type, view.position, view.is_element, view.bounds), view)
    views = list(distinct.values())
    views = [view for view in views if not _is_misplaced(view, views)]
    hits = [hit for view in views if (hit := hit_for(view, use, views))]
    plains = [hit for hit in hits if not hit.is_record and hit.view.trust > Trust.POSSIBLE]
    plain = _one_plain(plains, use) if plains else None
    records = [hit for hit in hits if hit.is_record]
    if plain and plain.view.trust >= Trust.SURE:  # which says more than a doubtful type alone
        records = [hit for hit in records if hit.paths or hit.view.trust != Trust.LIKELY]
    for least in (Trust.SURE, Trust.LIKELY):
        if trusted := [hit for hit in records if hit.view.trust >= least]:
            return Verdict(_one_record(trusted, use), plain, trusted)
    return Verdict(None if records else plain, plain)


def _implies(outer: View, inner: View) -> bool:
    """Whether there is an `inner.type` where `inner` says, if `outer` is right."""
    if not outer.type.size or not inner.type.size:
        return outer.type.key == inner.type.key
    offset = outer.position.offset - inner.position.offset
    if outer.type.key == inner.type.key:
        return offset % outer.type.size == 0
    start = Position(offset, outer.position.strides, outer.position.is_first)
    paths = descend(outer.type, start.in_element(outer.type.size), Use())
    steps = (step for path in paths for step in path)
    return any(step.type.key == inner.type.key and not step.position.offset for step in steps)


def _is_sentinel(views: list[View], node: View) -> bool:
    """A container ends its list or tree with a bare node, whose element is never used."""
    if not (node.type.is_library and node.type.members and node.type.members[0].is_base):
        return False
    return any(_implies(view, node._replace(type=node.type.members[0].type)) for view in views)


def meet(ways: list[list[View]]) -> list[View]:
    """What holds whichever way a value came. A way of which nothing is known only adds doubt."""
    known = [views for views in ways if views]
    met: dict[object, View] = {}
    for view in (view for views in known for view in views):
        if (key := (view.type.key, view.position.offset, view.bounds)) in met:
            continue
        trust, (offset, strides, is_first) = Trust.SURE, view.position
        is_element = view.is_element
        for views in known:
            same = [each for each in views if each.type.key == view.type.key]
            if same:
                nearest = min(
                    same, key=lambda each: (abs(each.position.offset - offset), -each.trust)
                )
                strides |= {*nearest.position.strides, abs(nearest.position.offset - offset)} - {0}
                is_first = is_first and nearest.position.is_first
                trust, is_element = min(trust, nearest.trust), is_element or nearest.is_element
            elif outer := [each.trust for each in views if _implies(each, view)]:
                trust = min(trust, max(outer))
            elif _is_sentinel(views, view):
                trust = min(trust, Trust.LIKELY)
            elif any(each.type.size > 1 for each in views):
                trust = Trust.POSSIBLE
            else:
                trust = min(trust, Trust.LIKELY)
        if len(known) < len(ways):
            trust = min(trust, Trust.LIKELY)
        met[key] = View(
            view.type, Position(offset, strides, is_first), trust, is_element, view.bounds
        )
    return sorted(met.values(), key=lambda view: -view.trust)
