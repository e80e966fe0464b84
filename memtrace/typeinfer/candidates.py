"""Candidate types for an address, and how one answer is chosen among them.

Each piece of evidence that `pointers` finds is a TypeCandidate: "the address is at this offset in
an object of this type". Candidates often differ and are still all true, as a struct and its first
member are. `resolve` drops those that do not fit the access, and picks the outermost record that no
other contradicts. `meet` combines the candidates of a value that arrives along several paths.
"""

from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import NamedTuple

from memtrace.dwarf.types import DataType, TypeKind
from memtrace.typeinfer.containers import Pointee, pointees
from memtrace.typeinfer.paths import (
    MemberPath,
    OperandUse,
    StridedOffset,
    find_paths,
    has_array,
    is_exact,
    root_index,
)
from memtrace.typeinfer.values import Iteration, LinearValue

POINTER_USE = OperandUse(8)
_UNBOUNDED = 1 << 62
_MIN_VECTOR_BYTES = 16
_MAX_UNROLL = 8  # elements that one iteration of an unrolled loop is taken to cover


class Confidence(IntEnum):
    """How strong the evidence for a candidate is."""

    POSSIBLE = 0  # It holds on some control-flow paths to the access, and is false on others.
    LIKELY = 1  # It holds elsewhere in the function, or nothing is known about some paths.
    SURE = 2  # It follows from the pointer's origin, or it held on every path to the access.
    STATED = 3  # A variable's DWARF location says so at this very instruction.


class TypeCandidate(NamedTuple):
    """The claim that an address lies at `position` from the start of an object of `type`."""

    type: DataType
    position: StridedOffset
    confidence: Confidence
    is_element: bool = False  # The object is known to be an element of an array.
    bounds: tuple[int, int] | None = None  # The claim covers only the offsets in this range.
    is_interior: bool = False  # It comes from a pointer into something that may be larger.

    def at_most(self, confidence: Confidence) -> "TypeCandidate":
        """The same claim, with its confidence capped."""
        return self._replace(confidence=min(self.confidence, confidence))

    def moved(self, distance: LinearValue) -> "TypeCandidate":
        """The claim for an address `distance` further on. Its symbolic terms become strides."""
        offset, strides, is_attained = self.position
        if distance.terms:
            strides |= {abs(factor) * term.multiple for term, factor in distance.terms}
            is_attained = is_attained and all(
                isinstance(term, Iteration) for term, _ in distance.terms
            )
            # `i % n` is compiled as `i - n * q`, in which the initial value of `i` is irrelevant.
            if any(
                not isinstance(term, Iteration) and factor < -1 for term, factor in distance.terms
            ):
                counts = ((term, n) for term, n in distance.terms if isinstance(term, Iteration))
                offset -= sum(round(count.skipped * factor) for count, factor in counts)
        position = StridedOffset(offset + distance.constant, strides, is_attained)
        return self._replace(position=position)


def candidate_for(pointee: Pointee, confidence: Confidence) -> TypeCandidate:
    """The candidate for the address that a pointer holds."""
    bounds = {-1: (-_UNBOUNDED, 0), 0: None, 1: (0, _UNBOUNDED)}[pointee.side]
    return TypeCandidate(pointee.type, StridedOffset(0), confidence, pointee.is_element, bounds)


def pointees_of_paths(paths: Iterable[MemberPath]) -> list[Pointee]:
    """The targets of those paths that end at a pointer."""
    found: dict[Pointee, None] = {}
    for *outer, last in paths:
        if last.type.kind is TypeKind.POINTER and last.position.offset == 0:
            holders = [step.type for step in outer if step.member]
            found.update(dict.fromkeys(pointees(last.type, holders)))
    return list(found)


class CandidateMatch(NamedTuple):
    """A candidate that fits an access. With no paths, the type is known but the member is not."""

    candidate: TypeCandidate
    paths: list[MemberPath]
    is_neighbor: bool  # The address is in another element of the candidate object's array.

    @property
    def is_record(self) -> bool:
        """Whether the access is to a member of a record, and not to a lone scalar."""
        return not self.paths or any(step.member for step in self.paths[0])


def _is_in_array(candidate: TypeCandidate, others: Sequence[TypeCandidate]) -> bool:
    """Whether an offset beyond the object is in a neighboring element.

    Without evidence of an array, it could also be in a larger struct that starts with this one.
    """
    size, (offset, strides, _) = candidate.type.size, candidate.position
    if candidate.is_element or candidate.type.kind is not TypeKind.RECORD:
        return True
    if any(stride % size == 0 for stride in strides):
        return True
    return any(
        other.type.key == candidate.type.key
        and (other.position.offset - offset) % size == 0
        and (other.position.offset != offset or other.is_element or other.position.strides)
        for other in others
    )


def _paths_at(holder: DataType, position: StridedOffset, use: OperandUse) -> list[MemberPath]:
    if paths := find_paths(holder, position, use):
        return paths
    # A compiler may turn an index into a byte offset, which looks like a stride of 1.
    if 1 in position.strides and not position.is_attained:
        paths = find_paths(holder, position._replace(strides=position.strides - {1}), use)
        if has_array(holder):
            paths = [path for path in paths if any(s.type.kind is TypeKind.ARRAY for s in path)]
        return [path for path in paths if is_exact(path, use) or use.size >= _MIN_VECTOR_BYTES]
    return []


def _fits_use(path: MemberPath, use: OperandUse, is_neighbor: bool) -> bool:
    leaf = path[-1].type
    if use.kind is TypeKind.FLOAT and leaf.kind in (TypeKind.INTEGER, TypeKind.POINTER):
        return False
    is_scalar = path[0].type.size == 1 or not any(step.member for step in path)
    if is_scalar and leaf.size == 1:  # A wider access to bytes means that they were cast.
        return use.size <= 1 or (use.size >= _MIN_VECTOR_BYTES and leaf.name != "u8")
    covers_leaf = path[-1].position.offset == 0 and use.size > leaf.size
    return not is_neighbor or not use.size or is_exact(path, use) or covers_leaf


def _match(
    candidate: TypeCandidate, use: OperandUse, others: Sequence[TypeCandidate]
) -> CandidateMatch | None:
    """None if the access cannot be to the object that the candidate claims."""
    holder, position, size = candidate.type, candidate.position, candidate.type.size
    if candidate.bounds and not candidate.bounds[0] <= position.offset < candidate.bounds[1]:
        return None
    if holder.flexible_array or (holder.kind is TypeKind.ARRAY and not size):
        is_neighbor = False
        if position.offset < 0:
            return None
    elif not size:
        return None
    else:
        is_neighbor = not 0 <= position.offset < size
        if is_neighbor and not _is_in_array(candidate, others):
            return None
        is_far = abs(position.offset) > _MAX_UNROLL * size
        position = position.in_element(size)
        if position.strides and not position.is_attained and is_far:
            return None  # The constant may belong to the index of an array inside the object.
    if paths := [p for p in _paths_at(holder, position, use) if _fits_use(p, use, is_neighbor)]:
        return CandidateMatch(candidate, paths, is_neighbor)
    # A small stride that fits no array selects among members, as `less ? n->left : n->right` does.
    if position.strides and holder.kind is TypeKind.RECORD and not is_neighbor:
        selects_member = all(1 < stride < size for stride in position.strides)
        if selects_member and find_paths(holder, StridedOffset(position.offset), use):
            return CandidateMatch(candidate, [], False)
    return None


def _member_chain(path: MemberPath) -> list[tuple[object, str]]:
    return [(step.type.key, step.member.name) for step in path if step.member]


def _ends_with(outer: MemberPath, inner: MemberPath) -> bool:
    """Whether `inner` is a suffix of `outer`, ignoring library wrappers around the user's type."""
    if chain := _member_chain(inner[root_index(inner) :]):
        return _member_chain(outer)[-len(chain) :] == chain
    return bool(_member_chain(inner)) and outer[root_index(outer)].type.key == inner[-1].type.key


def _paths_through(outer: CandidateMatch, inner: CandidateMatch) -> list[MemberPath]:
    """The paths of `outer` that end with one of the paths of `inner`."""
    return [path for path in outer.paths if any(_ends_with(path, each) for each in inner.paths)]


def _subsumes(outer: CandidateMatch, inner: CandidateMatch) -> bool:
    """Whether `outer` implies everything that `inner` says."""
    outer_type, inner_type = outer.candidate.type, inner.candidate.type
    if not outer.paths or not inner.paths:
        return not inner.paths and (not outer.paths or outer_type.key == inner_type.key)
    if _paths_through(outer, inner):
        return True
    # C programs start several structs with the same members, and cast between them.
    names = [[name for _, name in _member_chain(m.paths[0]) if name] for m in (outer, inner)]
    is_same_offset = outer.paths[0][0].position.offset == inner.paths[0][0].position.offset
    return names[0] == names[1] and is_same_offset and outer_type.size > inner_type.size


def _outermost(matches: list[CandidateMatch]) -> CandidateMatch | None:
    """The match of the largest type that is consistent with all the others."""
    for match in sorted(matches, key=lambda each: (not each.paths, -each.candidate.type.size)):
        if all(m is match or _subsumes(match, m) or _subsumes(m, match) for m in matches):
            for other in matches if len(match.paths) > 1 else ():  # It may decide a union.
                match = match._replace(paths=_paths_through(match, other) or match.paths)
            return match
    return None


def _is_partial(match: CandidateMatch, use: OperandUse) -> bool:
    """Whether the access covers only a part of the member, which is rare but possible."""
    return all(
        0 < use.size < path[-1].type.size and not is_exact(path, use) for path in match.paths
    )


def _best_record(matches: list[CandidateMatch], use: OperandUse) -> CandidateMatch | None:
    """While the matches contradict each other, drop the next least plausible kind."""
    with_member = [match for match in matches if match.paths] or matches
    inside = [match for match in with_member if not match.is_neighbor] or with_member
    whole = [match for match in inside if not _is_partial(match, use)] or inside
    stated = [match for match in whole if match.candidate.confidence is Confidence.STATED]
    return _outermost(matches) or _outermost(inside) or _outermost(whole) or _outermost(stated)


def _best_scalar(matches: list[CandidateMatch], use: OperandUse) -> CandidateMatch | None:
    matches = [match for match in matches if is_exact(match.paths[0], use)] or matches
    best = max((m.candidate.confidence, not m.is_neighbor) for m in matches)
    matches = [m for m in matches if (m.candidate.confidence, not m.is_neighbor) == best]
    typed = [match for match in matches if match.paths[0][-1].type.key[0] != "void*"] or matches
    return typed[0] if len({match.paths[0][-1].type.key for match in typed}) == 1 else None


class TypeResolution(NamedTuple):
    """The outcome of choosing among the candidates for an address."""

    best: CandidateMatch | None
    scalar: CandidateMatch | None = None  # the scalar there, even if its record is not known
    rivals: Sequence[CandidateMatch] = ()  # the records that competed to be `best`


def _is_misaligned(candidate: TypeCandidate, others: Sequence[TypeCandidate]) -> bool:
    """Whether a candidate puts an array element at an address where none can start.

    When LLVM biases a loop's pointer to the middle of the element, it may leave the variable's
    location at that pointer.
    """
    size = candidate.type.size
    if candidate.is_element or candidate.type.kind is not TypeKind.RECORD or not size:
        return False
    offsets = {
        other.position.offset % size
        for other in others
        if other.is_element
        and other.confidence >= Confidence.SURE
        and other.type.key == candidate.type.key
        and other.position.strides
        and other.position.is_attained
        and not any(stride % size for stride in other.position.strides)
    }
    return len(offsets) == 1 and candidate.position.offset % size not in offsets


def resolve(candidates: Sequence[TypeCandidate], use: OperandUse) -> TypeResolution:
    """Prefer a record to a scalar, a sure claim to a likely one, and an outer type to an inner."""
    distinct: dict[object, TypeCandidate] = {}
    for each in sorted(candidates, key=lambda each: (-each.confidence, each.is_interior)):
        distinct.setdefault((each.type, each.position, each.is_element, each.bounds), each)
    candidates = list(distinct.values())
    candidates = [each for each in candidates if not _is_misaligned(each, candidates)]
    matches = [match for each in candidates if (match := _match(each, use, candidates))]
    scalars = [
        m for m in matches if not m.is_record and m.candidate.confidence >= Confidence.LIKELY
    ]
    scalar = _best_scalar(scalars, use) if scalars else None
    records = [match for match in matches if match.is_record]
    # A sure scalar says more than a likely record with no member.
    if scalar and scalar.candidate.confidence >= Confidence.SURE:
        records = [m for m in records if m.paths or m.candidate.confidence != Confidence.LIKELY]
    for least in (Confidence.SURE, Confidence.LIKELY):
        if trusted := [match for match in records if match.candidate.confidence >= least]:
            return TypeResolution(_best_record(trusted, use), scalar, trusted)
    return TypeResolution(None if records else scalar, scalar)


def _implies(outer: TypeCandidate, inner: TypeCandidate) -> bool:
    """Whether `inner` must be true if `outer` is, because its object is a part of that one."""
    if not outer.type.size or not inner.type.size:
        return outer.type.key == inner.type.key
    offset = outer.position.offset - inner.position.offset
    if outer.type.key == inner.type.key:
        return offset % outer.type.size == 0
    start = outer.position._replace(offset=offset).in_element(outer.type.size)
    steps = (step for path in find_paths(outer.type, start, OperandUse()) for step in path)
    return any(step.type.key == inner.type.key and not step.position.offset for step in steps)


def _is_sentinel(candidates: list[TypeCandidate], node: TypeCandidate) -> bool:
    """Whether the candidates describe the base node with which a container ends a list or tree."""
    if not (node.type.is_library and node.type.members and node.type.members[0].is_base):
        return False
    return any(_implies(each, node._replace(type=node.type.members[0].type)) for each in candidates)


def _meet_one(candidate: TypeCandidate, inputs: list[list[TypeCandidate]]) -> TypeCandidate:
    """Weaken a candidate until it holds for every input. Differences in offset become strides."""
    confidence, (offset, strides, is_attained) = Confidence.SURE, candidate.position
    is_element = candidate.is_element
    for others in inputs:
        if same := [each for each in others if each.type.key == candidate.type.key]:
            nearest = min(same, key=lambda c: (abs(c.position.offset - offset), -c.confidence))
            strides |= {*nearest.position.strides, abs(nearest.position.offset - offset)} - {0}
            is_attained = is_attained and nearest.position.is_attained
            is_element = is_element or nearest.is_element
            confidence = min(confidence, nearest.confidence)
        elif enclosing := [each.confidence for each in others if _implies(each, candidate)]:
            confidence = min(confidence, max(enclosing))
        elif _is_sentinel(others, candidate) or all(each.type.size <= 1 for each in others):
            confidence = min(confidence, Confidence.LIKELY)  # Neither contradicts the candidate.
        else:
            confidence = Confidence.POSSIBLE
    position = StridedOffset(offset, strides, is_attained)
    return TypeCandidate(candidate.type, position, confidence, is_element, candidate.bounds)


def meet(inputs: list[list[TypeCandidate]]) -> list[TypeCandidate]:
    """The dataflow meet: the candidates for a value that may be any one of several inputs.

    An input with no candidates contradicts nothing, but it lowers the confidence.
    """
    known = [candidates for candidates in inputs if candidates]
    cap = Confidence.SURE if len(known) == len(inputs) else Confidence.LIKELY
    met: dict[object, TypeCandidate] = {}
    for each in (candidate for candidates in known for candidate in candidates):
        if (key := (each.type.key, each.position.offset, each.bounds)) not in met:
            met[key] = _meet_one(each, known).at_most(cap)
    return sorted(met.values(), key=lambda each: -each.confidence)
