"""Resolves the messages of a runtime's BPF program, and joins the results to their samples.

A message and its sample leave the kernel separately, and share an id. Messages are resolved within
milliseconds, while what they refer to is still alive. Their samples may come a second later.
"""

import struct
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

from memtrace.clock import kernel_time
from memtrace.model.groupby import GroupBy
from memtrace.model.program.layouts import LAYOUTS
from memtrace.model.program.runtimes import RUNTIME_CODE, RUNTIME_DATA, RuntimeData
from memtrace.model.samples import NA, Column, Index, Samples
from memtrace.model.structs import Struct, Structs
from memtrace.runtimes.interface import MemberResolver, Resolver
from memtrace.runtimes.memory import BadMemory

_MAX_PENDING = 2_000_000  # results that wait for a consumer that has fallen behind
# An object that a sample may have accessed, in the message with this id.
_OBJECT = Struct(
    "candidate", id="u64", start="u64", size="u64", layout="u64", items_at="u64", item_size="u64"
).dtype
_CODE = Struct("resolved_code", id="u64", code="u64").dtype
T = TypeVar("T")


class Resolved(NamedTuple):
    """The names for some messages."""

    time: int  # All their samples were taken before this.
    code: Structs
    objects: Structs
    members: Structs  # codes in RUNTIME_DATA, for the samples whose address is lost


def _distinct(words: Structs) -> tuple[Structs, Index]:
    """The distinct structs in an array, and the index of each element among them."""
    table = np.ascontiguousarray(words).view(np.uint64).reshape(len(words), -1)
    varying = np.ascontiguousarray(table[:, (table != table[0]).any(axis=0)])
    first_with: dict[bytes, int] = {}  # A sort by so many columns would be slower.
    firsts = [first_with.setdefault(each.tobytes(), row) for row, each in enumerate(varying)]
    rows = np.array(list(first_with.values()))
    return words[rows], rows.searchsorted(firsts)


def _or_none(resolve: Callable[[np.void], T | None], words: np.void) -> T | None:
    """Call a resolver. What it parses is untrusted, and may end early or hold any number."""
    try:
        return resolve(words)
    except (BadMemory, LookupError, ValueError, OverflowError, struct.error):
        return None


def _resolve_code(resolver: Resolver, messages: Structs) -> Structs:
    messages = messages[messages["request"]["wants_code"] != 0]
    result = np.empty(len(messages), _CODE)
    if len(messages):
        distinct, which = _distinct(messages["code"])
        found = [_or_none(resolver.code, words) for words in distinct]
        codes = [RUNTIME_CODE.code(each, evictable=True) if each else NA for each in found]
        result["id"], result["code"] = messages["request"]["id"], np.array(codes, np.uint64)[which]
    return result


def _resolve_objects(resolver: Resolver, messages: Structs) -> Structs:
    rows, columns = np.nonzero(messages["objects"]["start"])
    objects, result = messages["objects"][rows, columns], np.empty(len(rows), _OBJECT)
    if not len(rows):
        return result
    result["id"], result["start"] = messages["request"]["id"][rows], objects["start"]
    sizes = objects["size"].copy()
    objects["start"] = objects["size"] = 0
    distinct, which = _distinct(objects)
    described = np.zeros((len(distinct), 4), np.uint64)
    for at, words in enumerate(distinct):
        if found := _or_none(resolver.object, words):
            numbers = (found.layout.size, found.items_at, found.item_size)
            described[at] = (LAYOUTS.code(found.layout), *(number & NA for number in numbers))
    result["layout"], usual_sizes, result["items_at"], result["item_size"] = described[which].T
    result["size"] = np.where(sizes != 0, sizes, usual_sizes)
    return np.compress(usual_sizes != 0, result)


def _resolve_members(resolver: Resolver, messages: Structs) -> Structs:
    """A load that overwrites its own base register loses its address, but not its meaning."""
    requests = messages["request"]
    messages = messages[(requests["addr"] == NA) & (requests["wants_data"] != 0)]
    if not len(messages) or not isinstance(resolver, MemberResolver):
        return np.empty(0, _CODE)
    distinct, which = _distinct(messages["code"])
    codes, result = np.full(len(distinct), NA, np.uint64), np.empty(len(messages), _CODE)
    for at, words in enumerate(distinct):
        if found := _or_none(resolver.accessed_member, words):
            data = RuntimeData(LAYOUTS.code(found[0].layout), found[1])
            codes[at] = RUNTIME_DATA.code(data, evictable=True)
    result["id"], result["code"] = messages["request"]["id"], codes[which]
    return result


def resolve_messages(resolver: Resolver, messages: Structs) -> Resolved:
    """Resolve the messages of one process, calling `resolver` once for each distinct value."""
    resolver.begin_messages()
    steps = (_resolve_code, _resolve_objects, _resolve_members)
    return Resolved(kernel_time(), *(step(resolver, messages) for step in steps))


def _matches(sample_ids: Column, result_ids: Column) -> tuple[Index, Index]:
    """The pairs of a row of the samples and a result that have the same id."""
    order = np.argsort(sample_ids)
    rows = order[np.minimum(sample_ids[order].searchsorted(result_ids), len(order) - 1)]
    results = np.flatnonzero(sample_ids[rows] == result_ids)
    return rows[results], results


def _code_column(ids: Column, code: Structs) -> Column:
    column = np.full(len(ids), NA, np.uint64)
    rows, results = _matches(ids, code["id"])
    column[rows] = code["code"][results]
    return column


def _data_column(ids: Column, addresses: Column, objects: Structs) -> Column:
    column = np.full(len(ids), NA, np.uint64)
    rows, results = _matches(ids, objects["id"])
    objects = objects[results]
    offsets = addresses[rows] - objects["start"]
    is_inside = (offsets < objects["size"]) & (addresses[rows] != NA)
    rows, objects, offsets = rows[is_inside], objects[is_inside], offsets[is_inside]
    if not len(rows):
        return column
    items_at, item_size = objects["items_at"], objects["item_size"]
    in_first_item = items_at + (offsets - items_at) % np.maximum(item_size, 1)
    offsets = np.where((item_size != 0) & (offsets >= items_at), in_first_item, offsets)
    places = GroupBy(objects["layout"], offsets, method="hash")
    pairs = zip(*(key.tolist() for key in places.keys), strict=True)
    codes = [RUNTIME_DATA.code(RuntimeData(*pair), evictable=True) for pair in pairs]
    column[rows] = np.array(codes, np.uint64)[places.ids]
    return column


class PendingResults:
    """The results whose samples have yet to be seen."""

    def __init__(self) -> None:
        self._pending: list[Resolved] = []
        self._count = 0

    def add(self, resolved: Resolved) -> None:
        """Keep some results, unless too many are waiting already."""
        if self._count < _MAX_PENDING:
            self._pending.append(resolved)
            self._count += len(resolved.code) + len(resolved.objects)

    def complete(self, samples: Samples) -> None:
        """Replace the ids in `runtime_code` and `runtime_data` by the codes of their results."""
        if "runtime_code" in samples:
            code = np.concatenate([np.empty(0, _CODE), *(each.code for each in self._pending)])
            samples["runtime_code"] = _code_column(samples["runtime_code"], code)
        if "runtime_data" in samples:
            found = np.concatenate([np.empty(0, _OBJECT), *(r.objects for r in self._pending)])
            ids = samples["runtime_data"]
            members = np.concatenate([np.empty(0, _CODE), *(r.members for r in self._pending)])
            by_address = _data_column(ids, samples.get("addr"), found)
            is_lost = samples.get("addr") == NA
            samples["runtime_data"] = np.where(is_lost, _code_column(ids, members), by_address)

    def evict_before(self, time: int) -> None:
        """Drop the results of the samples that were taken before `time`."""
        self._pending = [each for each in self._pending if each.time >= time]
        self._count = sum(len(each.code) + len(each.objects) for each in self._pending)
